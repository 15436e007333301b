//! Runs a compiled program's steps on the reference interpreter.

use frit_compiler::{Home, Placement, Program, Step, View, plan};
use frit_ir::{Expr, Limits, Op, Result, Sizes, Tensor, error, eval};

/// The contents of a program's buffers, in their declared types.
#[derive(Clone)]
pub struct Shadow<'a> {
    program: &'a Program,
    buffers: Vec<Option<Tensor>>,
}

impl<'a> Shadow<'a> {
    pub fn new(program: &'a Program, inputs: &[Tensor]) -> Self {
        let input = |home: &Home| if let Home::Input(position) = home { Some(inputs[*position].clone()) } else { None };
        Self { program, buffers: program.buffers.iter().map(|buffer| input(&buffer.home)).collect() }
    }

    /// Computes the weights that `step` is the first to read.
    pub fn load_weights(&mut self, step: &Step, limits: &Limits) -> Result<()> {
        for view in step.reads() {
            if let (Some(weight), None) = (self.program.weight(view), &self.buffers[view.buffer.0]) {
                self.buffers[view.buffer.0] = eval::evaluate(&weight.graph()?, &[], limits)?.pop();
            }
        }
        Ok(())
    }

    /// Takes the weights that `step` reads from `other`, which has loaded them.
    pub fn share_weights(&mut self, other: &Self, step: &Step) {
        for view in step.reads().filter(|view| self.program.weight(view).is_some()) {
            self.buffers[view.buffer.0].clone_from(&other.buffers[view.buffer.0]);
        }
    }

    pub fn forget(&mut self, view: &View) {
        self.buffers[view.buffer.0] = None;
    }

    /// Dense copies of what `step` reads.
    pub fn operands(&self, step: &Step, sizes: &Sizes, limits: &Limits) -> Result<Vec<Tensor>> {
        step.reads().map(|view| self.read(view, sizes, limits)).collect()
    }

    fn read(&self, view: &View, sizes: &Sizes, limits: &Limits) -> Result<Tensor> {
        let placement = self.program.place(view, sizes)?;
        let Some(buffer) = self.buffers[view.buffer.0].as_ref().filter(|_| !placement.span.is_empty()) else {
            return Tensor::zeros(view.dtype, &placement.shape, limits);
        };
        if view.is_dense() && placement.span.len() == buffer.count() {
            return buffer.reshaped(&placement.shape);
        }
        let mut dense = Tensor::zeros(view.dtype, &placement.shape, limits)?;
        let size = view.dtype.size();
        for (element, at) in dense.bytes_mut()?.chunks_exact_mut(size).zip(positions(&placement)) {
            element.copy_from_slice(&buffer.bytes()[at * size..][..size]);
        }
        Ok(dense)
    }

    /// Stores the results of `step`, which have the types of its outputs.
    pub fn store(&mut self, step: &Step, results: &[Tensor], sizes: &Sizes, limits: &Limits) -> Result<()> {
        for (view, result) in step.outputs.iter().zip(results) {
            let (placement, count) =
                (self.program.place(view, sizes)?, sizes.length(&self.program.buffer(view).count)?);
            let slot = &mut self.buffers[view.buffer.0];
            if view.is_dense() && result.count() == count {
                *slot = Some(result.clone());
                continue;
            }
            let buffer = slot.take().map_or_else(|| Tensor::zeros(view.dtype, &[count], limits), Ok)?;
            let (bytes, size) = (slot.insert(buffer).bytes_mut()?, view.dtype.size());
            for (element, at) in result.bytes().chunks_exact(size).zip(positions(&placement)) {
                bytes[at * size..][..size].copy_from_slice(element);
            }
        }
        Ok(())
    }
}

/// The outputs of `program`, whose sizes may mention the `outer` ones. What it stores in 16 bits is rounded to those.
pub fn interpret(program: &Program, inputs: &[Tensor], outer: &Sizes, limits: &Limits) -> Result<Vec<Tensor>> {
    let (mut shadow, mut sizes, lifetimes) = (Shadow::new(program, inputs), outer.clone(), plan::lifetimes(program));
    program.learn_sizes(&mut sizes, &|position| inputs[position].shape(), &|_| &[])?;
    let as_stored = |(view, operand): (&View, Tensor)| match program.buffer(view).dtype {
        stored if stored == view.dtype => Ok(operand),
        stored => [stored, view.dtype].into_iter().try_fold(operand, |tensor, to| {
            let cast = Op::Map(Expr::build(&[tensor.dtype()], |e, args| Ok(e.cast(args[0], to)))?);
            Ok(eval::evaluate_op(&cast, &[tensor], &mut Sizes::default(), limits)?.remove(0))
        }),
    };
    for (position, step) in program.steps.iter().enumerate() {
        shadow.load_weights(step, limits)?;
        let operands =
            step.reads().zip(shadow.operands(step, &sizes, limits)?).map(as_stored).collect::<Result<_>>()?;
        let results = step.run_on_host(operands, &mut sizes, limits, |child, inputs, outer| {
            interpret(&step.subprograms[child], inputs, outer, limits)
        })?;
        shadow.store(step, &results, &sizes, limits)?;
        let dead = step.views().filter(|view| lifetimes[view.buffer.0].end == position + 1);
        dead.filter(|view| !matches!(program.buffer(view).home, Home::Output(_))).for_each(|view| shadow.forget(view));
    }
    program.outputs.iter().map(|output| shadow.read(&View::dense(output.buffer, &output.ty), &sizes, limits)).collect()
}

/// The results of `step`. The symbols that it defines get their values in `sizes`.
pub fn evaluate(step: &Step, operands: Vec<Tensor>, sizes: &mut Sizes, limits: &Limits) -> Result<Vec<Tensor>> {
    step.run_on_host(operands, sizes, limits, |position, inputs, outer| {
        let graph = step.op.subgraphs().nth(position).ok_or_else(|| error!(Internal, "a subgraph is missing"))?;
        eval::evaluate_nested(graph, inputs, outer, limits)
    })
}

/// Where a view's elements lie in its buffer, in row-major order and without end.
fn positions(Placement { offset, shape, strides, .. }: &Placement) -> impl Iterator<Item = usize> {
    let (mut index, mut at) = (vec![0; shape.len()], *offset as isize);
    std::iter::repeat_with(move || {
        let current = at as usize;
        for axis in (0..shape.len()).rev() {
            (index[axis], at) = (index[axis] + 1, at + strides[axis]);
            if index[axis] < shape[axis] {
                break;
            }
            (index[axis], at) = (0, at - strides[axis] * shape[axis] as isize);
        }
        current
    })
}
