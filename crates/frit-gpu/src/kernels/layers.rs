//! Matmuls by small weights, one after another, in one kernel.
//!
//! A workgroup keeps a few rows in shared memory through all the layers. Each thread has a slice of K of a few
//! columns, and holds those weights in registers, where the next layer's arrive while it works. Reading the weights is
//! then all that a layer costs. Every group reads all of them, so many rows take a matmul for each layer instead.

use frit_compiler::{Epilogue, Step, View};
use frit_ir::{DType, Dim, Expr, Layer, Op, Result, TensorType};

use super::context::Context;
use super::operand::Operand;
use super::{Lowering, THREADS, dividing, gemm};
use crate::lang::{Memory, Value};

/// The most rows that stay on chip.
const MOST_ROWS: usize = 512;

/// The most elements of a weight. A larger one takes an SM longer to read than a launch does to start.
const MOST_WEIGHTS: usize = 32 << 10;

/// The most words of a weight that a thread holds. It has two layers' at once.
const MOST_WORDS: usize = 64;

/// The most slices of K. One thread adds up their sums.
const MOST_SLICES: usize = 32;

/// Whether a product of these types can be one of the layers.
pub fn suits(left: &TensorType, weight: &TensorType) -> bool {
    let Some(&[depth @ (1..), width @ 1..=THREADS]) = weight.static_shape().as_deref() else { return false };
    let are_few = left.shape[0].as_usize().is_none_or(|rows| rows <= MOST_ROWS);
    left.dtype == DType::F32 && are_few && depth * width <= MOST_WEIGHTS
}

/// One of the step's layers, and how a workgroup shares its weights.
struct Stack<'a> {
    layer: &'a Layer,
    weights: &'a View,
    /// Stretched to `[repeats, rows, width]`.
    operands: Vec<View>,
    repeats: usize,
    depth: usize,
    width: usize,
    storage: DType,
    /// The columns of a thread.
    lanes: usize,
    /// The depth of a thread.
    slice: usize,
}

/// What a workgroup works with.
struct Group<'a, 'k> {
    cx: &'a Context<'k>,
    first_row: Value<'k>,
    rows: usize,
    /// The rows between layers, `pitch` apart.
    current: Memory<'k>,
    pitch: usize,
    /// `[slices, rows, width]`.
    sums: Memory<'k>,
}

pub fn layers(l: &mut Lowering<'_>, layers: &[Layer]) -> Result<()> {
    let (inputs, capabilities) = (&l.step.inputs, l.capabilities);
    let rows = &inputs[0].shape[0];
    let stacks: Vec<_> = Layer::with_inputs(layers, &inputs[1..]).map(|parts| Stack::new(l, parts)).collect();
    let pitch = stacks.iter().map(|stack| (stack.slices() * stack.slice).max(stack.width)).max().unwrap_or(0);
    let sums = stacks.iter().map(|stack| stack.slices() * stack.width).max().unwrap_or(0);
    let [pitch, sums] = [pitch, sums].map(|count| count.next_multiple_of(4));
    let fitting = [4, 2, 1].into_iter().find(|own| l.can_share(own * (pitch + sums)));
    let has_room =
        inputs.len() + 2 <= capabilities.buffers && stacks.iter().all(|stack| stack.words() <= 2 * MOST_WORDS);
    let Some(most) = fitting.filter(|_| has_room) else { return separately(l, &stacks) };
    l.choose(rows, capabilities.multiprocessors.min(MOST_ROWS), |l, are_few| match are_few {
        true => together(l, &stacks, 1, [pitch, sums]),
        false => l.choose(rows, MOST_ROWS, |l, fit| match fit {
            true => together(l, &stacks, most, [pitch, sums]),
            false => separately(l, &stacks),
        }),
    })
}

impl<'a> Stack<'a> {
    fn new(l: &Lowering<'_>, (layer, weights, operands): (&'a Layer, &'a View, &[View])) -> Self {
        let [repeats, depth, width] = [0, 1, 2].map(|axis| weights.shape[axis].as_usize().unwrap_or(1));
        let shape = vec![repeats.into(), l.step.inputs[0].shape[0].clone(), width.into()];
        let operands = operands.iter().map(|view| View { shape: shape.clone(), ..view.clone() }).collect();
        let storage = l.storage(weights);
        let lanes = dividing(&width.into(), 16 / storage.size());
        let slice = depth.div_ceil((THREADS * lanes / width).clamp(1, MOST_SLICES));
        Self { layer, weights, operands, repeats, depth, width, storage, lanes, slice }
    }

    fn slices(&self) -> usize {
        self.depth.div_ceil(self.slice)
    }

    /// Whether a register holds two weights. They are unpacked as they are used, so that nothing waits for their load.
    fn is_packed(&self) -> bool {
        self.storage.size() == 2 && self.lanes > 1
    }

    /// The registers that a thread's weights take.
    fn words(&self) -> usize {
        self.slice * self.lanes / if self.is_packed() { 2 } else { 1 }
    }

    fn memory<'k>(&self, cx: &Context<'k>) -> Memory<'k> {
        match self.is_packed() {
            true => cx.memory(self.weights, DType::U32, self.lanes / 2),
            false => cx.memory(self.weights, self.storage, self.lanes),
        }
    }

    /// This thread's slice, and which run of columns it has. Spare threads have the last slice again.
    fn place<'k>(&self, cx: &Context<'k>) -> (Value<'k>, Value<'k>) {
        let runs = self.width / self.lanes;
        ((cx.k.thread() / runs).min(self.slices() - 1), cx.k.thread() % runs)
    }

    /// Starts reading this thread's weights of one repeat.
    fn fetch<'k>(&self, cx: &Context<'k>, memory: Memory<'k>, repeat: Value<'k>) -> Vec<Value<'k>> {
        let (slice, run) = self.place(cx);
        let read = |step: usize| {
            let depth = slice * self.slice + step;
            let depth = if self.depth.is_multiple_of(self.slice) { depth } else { depth.min(self.depth - 1) };
            memory.load((repeat * self.depth + depth) * (self.width / self.lanes) + run)
        };
        (0..self.slice).flat_map(read).collect()
    }

    fn unpack<'k>(&self, words: &[Value<'k>]) -> Vec<Value<'k>> {
        let halves = |&word: &Value<'k>| [word, word >> 16].map(|half| half.cast(DType::U16).bitcast(self.storage));
        let weights = if self.is_packed() { words.iter().flat_map(halves).collect() } else { words.to_vec() };
        weights.into_iter().map(|weight| weight.cast(DType::F32)).collect()
    }
}

fn together(l: &mut Lowering<'_>, stacks: &[Stack<'_>], rows: usize, [pitch, sums]: [usize; 2]) -> Result<()> {
    let (x, output) = (&l.step.inputs[0], &l.step.outputs[0]);
    l.launch(&format!("layers on chip, {rows} rows for each group"), THREADS, |cx| {
        let [current, sums] = [pitch, sums].map(|count| cx.k.shared(DType::F32, rows * count));
        let (k, group) = (cx.k, Group { cx, first_row: cx.k.group() * rows, rows, current, pitch, sums });
        let memories: Vec<_> = stacks.iter().map(|stack| stack.memory(cx)).collect();
        let fetch =
            |at: usize, repeat| stacks.get(at).map_or(Vec::new(), |stack| stack.fetch(cx, memories[at], repeat));
        let mut words = fetch(0, k.index(0));
        cx.await_earlier_launches();

        let source = cx.operand(x, 1);
        for (is_own, row, column) in group.elements(stacks.first().map_or(0, |stack| stack.depth)) {
            let position = [(0..1, group.real_row(row)), (1..2, column)];
            k.when(is_own, || current.store(row * pitch + column, &source.read(&position)));
        }
        k.barrier();
        for (at, stack) in stacks.iter().enumerate() {
            let operands: Vec<_> = stack.operands.iter().map(|view| cx.operand(view, 1)).collect();
            if stack.repeats > 1 {
                let held: Vec<_> = words.iter().map(|&word| k.variable(word)).collect();
                let read = || held.iter().map(|word| word.get()).collect::<Vec<_>>();
                k.repeat(0, stack.repeats - 1, 1, |repeat| {
                    let next = fetch(at, repeat + 1);
                    group.apply(stack, &read(), &operands, repeat);
                    held.iter().zip(next).for_each(|(word, next)| word.set(next));
                });
                words = read();
            }
            let next = fetch(at + 1, k.index(0));
            group.apply(stack, &words, &operands, k.index(stack.repeats - 1));
            words = next;
        }
        let target = cx.output(1);
        for (is_own, row, column) in group.elements(output.shape[1].as_usize().unwrap_or(0)) {
            k.when(is_own & cx.is_inside(group.first_row + row, &x.shape[0], rows), || {
                target.write(&[(0..1, group.first_row + row), (1..2, column)], &current.load(row * pitch + column));
            });
        }
        x.shape[0].div_ceil(rows)
    })
}

impl<'k> Group<'_, 'k> {
    /// This thread's elements of rows of this width: whether it has one, the row in the workgroup, and the column.
    fn elements(&self, width: usize) -> Vec<(Value<'k>, Value<'k>, Value<'k>)> {
        let (k, count) = (self.cx.k, self.rows * width);
        let element = |start: usize| {
            let at = k.thread() + start;
            let is_own = if start + THREADS <= count { k.constant(true) } else { at.lt(count) };
            (is_own, at / width % self.rows, at % width)
        };
        (0..count).step_by(THREADS).map(element).collect()
    }

    /// Which row of the tensor a row of the workgroup is. Those past the last repeat it.
    fn real_row(&self, row: Value<'k>) -> Value<'k> {
        (self.first_row + row).min(self.cx.size(&(&self.cx.lowering.step.inputs[0].shape[0] - Dim::ONE)))
    }

    /// Takes the rows through one repeat of a layer.
    fn apply(&self, stack: &Stack<'_>, words: &[Value<'k>], operands: &[Operand<'_, 'k>], repeat: Value<'k>) {
        let (cx, k, elements) = (self.cx, self.cx.k, self.elements(stack.width));
        let read = |&(_, row, column): &(_, _, _)| -> Vec<_> {
            let position = [(0..1, repeat), (1..2, self.real_row(row)), (2..3, column)];
            operands.iter().map(|operand| operand.read(&position)).collect()
        };
        let operands: Vec<_> = elements.iter().map(read).collect();
        self.multiply(stack, &stack.unpack(words));
        k.barrier();
        for ((is_own, row, column), operands) in elements.into_iter().zip(operands) {
            k.when(is_own, || {
                let term = |slice: usize| self.sums.get((row + slice * self.rows) * stack.width + column);
                let (sum, place) =
                    ((1..stack.slices()).fold(term(0), |sum, slice| sum + term(slice)), row * self.pitch + column);
                let left = if stack.layer.skips() { self.current.get(place) } else { sum };
                let args = [vec![vec![sum], vec![left]], operands].concat();
                self.current.store(place, &cx.evaluate(&stack.layer.finish, &args, 1));
            });
        }
        k.barrier();
    }

    /// Leaves the matmuls over this thread's slice in `sums`.
    fn multiply(&self, stack: &Stack<'_>, weights: &[Value<'k>]) {
        let (k, (slice, run)) = (self.cx.k, stack.place(self.cx));
        let (deep, broad) = (dividing(&stack.slice.into(), 4), stack.lanes.min(4));
        for row in 0..self.rows {
            let first = slice * stack.slice + row * self.pitch;
            let left = (0..stack.slice / deep).flat_map(|at| self.current.with_lanes(deep).load(first / deep + at));
            let mut sums = vec![k.constant(0f32); stack.lanes];
            for (step, (left, weights)) in left.zip(weights.chunks(stack.lanes)).enumerate() {
                let is_real = match (stack.slices() - 1) * stack.slice + step < stack.depth {
                    true => k.constant(true),
                    false => slice.lt(stack.slices() - 1),
                };
                sums.iter_mut()
                    .zip(weights)
                    .for_each(|(sum, &weight)| *sum = is_real.select(left.fma(weight, *sum), *sum));
            }
            let first = ((slice * self.rows + row) * stack.width + run * stack.lanes) / broad;
            let busy = stack.slices() * stack.width / stack.lanes;
            k.when(if busy == THREADS { k.constant(true) } else { k.thread().lt(busy) }, || {
                sums.chunks(broad)
                    .enumerate()
                    .for_each(|(at, sums)| self.sums.with_lanes(broad).store(first + at, sums));
            });
        }
    }
}

/// A matmul for each repeat of each layer, with the rows between them in scratch memory.
fn separately(l: &mut Lowering<'_>, stacks: &[Stack<'_>]) -> Result<()> {
    let mut left = l.step.inputs[0].clone();
    for (at, stack) in stacks.iter().enumerate() {
        let shape = [left.shape[0].clone(), stack.width.into()];
        let turns = [(); 2].map(|()| View { dtype: DType::F32, ..l.scratch(stack.storage, &shape) });
        for repeat in 0..stack.repeats {
            let matrix = |view: &View| {
                let offset = &view.offset + &view.strides[0] * repeat;
                View { offset, shape: view.shape[1..].to_vec(), strides: view.strides[1..].to_vec(), ..view.clone() }
            };
            let is_last = at + 1 == stacks.len() && repeat + 1 == stack.repeats;
            let result = if is_last { &l.step.outputs[0] } else { &turns[repeat % 2] };
            let skipped = stack.layer.skips().then(|| left.clone());
            let operands: Vec<_> = skipped.into_iter().chain(stack.operands.iter().map(matrix)).collect();
            let dtypes: Vec<_> = [DType::F32].into_iter().chain(operands.iter().map(|view| view.dtype)).collect();
            let expr = Expr::build(&dtypes, |builder, args| {
                let unused = if stack.layer.skips() { &[] } else { &args[..1] };
                builder.inline(&stack.layer.finish, &[unused, args].concat())
            })?;
            let step = Step::new(Op::MatMul, vec![left, matrix(stack.weights)], vec![result.clone()]);
            left = result.clone();
            l.part(&Step { epilogue: Some(Epilogue { expr, operands }), ..step }, gemm::matmul)?;
        }
    }
    Ok(())
}
