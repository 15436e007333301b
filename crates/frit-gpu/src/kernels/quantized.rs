//! Block-quantized weights, which stay in their format in the device's memory.
//!
//! With few rows, as in decoding a language model, reading the weights is all the work, and a matrix-vector kernel decodes
//! them as it loads them. With more, they are decoded into scratch memory for the ordinary GEMM, as llama.cpp does for
//! cuBLAS. Both use the shared decoder of [`frit_ir::quant`].

use frit_compiler::{Step, View};
use frit_ir::quant::{Affine, Decoder, GROUP_UNIT, QuantFormat};
use frit_ir::{DType, Dim, Op, Result, ensure};

use super::context::Context;
use super::operand::Operand;
use super::team::Teams;
use super::{Lowering, THREADS, dividing, gemm, library};
use crate::lang::{Memory, Value};

/// Up to this many rows, decoding the weights for each costs less than writing them out once.
const FEW_ROWS: usize = 4;

pub fn dequantize(l: &mut Lowering<'_>, format: &'static QuantFormat) -> Result<()> {
    let (step, count) = (l.step, Dim::product(&l.step.outputs[0].shape));
    check_layout(&step.inputs[0])?;
    l.for_each(&format!("{format} blocks"), (&count, 4), |cx, at| {
        cx.output(4).write_flat(at, &Weights::new(cx, format, &step.inputs).read(at, 4));
    })
}

pub fn matmul(l: &mut Lowering<'_>, format: &'static QuantFormat) -> Result<()> {
    let (a, blocks) = (&l.step.inputs[0], &l.step.inputs[1]);
    check_layout(blocks)?;
    let rows = Dim::product(&a.shape[..a.rank() - 1]);
    l.choose(&rows, FEW_ROWS, |l, are_few| if are_few { gemv(l, format, &rows) } else { gemm(l, format) })
}

fn check_layout(blocks: &View) -> Result<()> {
    ensure!(blocks.is_dense() && blocks.offset == 0, Unsupported, "quantized blocks must fill their buffer");
    Ok(())
}

/// A team of threads takes one row of A times one or two rows of weights.
fn gemv(l: &mut Lowering<'_>, format: &'static QuantFormat, rows: &Dim) -> Result<()> {
    let (step, last) = (l.step, l.step.inputs[0].rank() - 1);
    let (a, n, depth) = (&step.inputs[0], &step.outputs[0].shape[last], &step.inputs[0].shape[last]);
    let lanes = dividing(n, 2);
    let grid = [&n.div_floor(lanes), rows];
    let count = Dim::product(grid);
    let teams = Teams::new(&count, &depth.div_floor(GROUP_UNIT), true, l.capabilities.multiprocessors);
    l.launch(&format!("{format} matrix-vector, {} threads for each sum", teams.size), THREADS, |cx| {
        let (k, team) = (cx.k, teams.join(cx, &count));
        let [columns, row] = cx.split(team.row, grid);
        let (left, weights) = (cx.operand(a, GROUP_UNIT), Weights::new(cx, format, &step.inputs[1..]));
        let sums: Vec<_> = (0..lanes).map(|_| k.variable(k.constant(0f32))).collect();
        k.repeat(team.member * GROUP_UNIT, cx.size(depth), teams.size * GROUP_UNIT, |at| {
            let factors = left.read(&[(0..last, row), (last..last + 1, at)]);
            for (lane, sum) in sums.iter().enumerate() {
                let weights = weights.read((columns * lanes + lane) * cx.size(depth) + at, GROUP_UNIT);
                sum.set(factors.iter().zip(weights).fold(sum.get(), |sum, (a, b)| a.cast(DType::F32).fma(b, sum)));
            }
        });
        let sums = team.exchange.reduce(sums.iter().map(|sum| sum.get()).collect(), |a, b| a + b);
        k.when(team.is_leader(), || {
            cx.output(lanes).write(&[(0..last, row), (last..last + 1, columns * lanes)], &sums);
        });
        teams.groups(&count)
    })
}

fn gemm(l: &mut Lowering<'_>, format: &'static QuantFormat) -> Result<()> {
    let (step, rank) = (l.step, l.step.inputs[0].rank());
    let (a, mut shape, mut order) = (&step.inputs[0], vec![Dim::ONE; rank - 2], Vec::from_iter(0..rank));
    shape.extend([step.inputs[1].shape[0].clone(), a.shape[rank - 1].clone()]);
    order.swap(rank - 2, rank - 1);
    let decoded = View { dtype: DType::F32, ..l.scratch(l.matrix_type().unwrap_or(DType::F32), &shape) };
    l.for_each(&format!("{format} blocks"), (&Dim::product(&shape), GROUP_UNIT), |cx, at| {
        let weights = Weights::new(cx, format, &step.inputs[1..]).read(at, GROUP_UNIT);
        cx.operand(&decoded, GROUP_UNIT).write_flat(at, &weights);
    })?;
    let plain = Step::new(Op::MatMul, vec![a.clone(), decoded.transpose(&order)], step.outputs.clone());
    l.finish_as(&Step { epilogue: step.epilogue.clone(), ..plain }, |l| library::or_generated(l, gemm::matmul))
}

/// A dense tensor of quantized weights in a kernel.
struct Weights<'a, 'k> {
    cx: &'a Context<'k>,
    format: &'static QuantFormat,
    /// In the widest unsigned integers that every block's quants are aligned to.
    memory: Memory<'k>,
    /// Any zero points and scales, each with the weights that share one.
    grid: Vec<(Operand<'a, 'k>, Dim)>,
}

impl<'a, 'k> Weights<'a, 'k> {
    /// `views` are the blocks, and then any zero points and scales.
    fn new(cx: &'a Context<'k>, format: &'static QuantFormat, views: &[View]) -> Self {
        let unit = match (format.bytes() | format.alignment_padding()).trailing_zeros() {
            0 => DType::U8,
            1 => DType::U16,
            _ => DType::U32,
        };
        let depth = views[0].shape[views[0].rank() - 1].div_floor(format.bytes()) * format.block();
        let grid = views[1..].iter().map(|view| (cx.operand(view, 1), depth.div_floor(&view.shape[1]))).collect();
        Self { cx, format, memory: cx.memory(&views[0], unit, 1), grid }
    }

    /// `count` weights of one group, from a row-major position that is a multiple of `count`, which is 4 or 8.
    fn read(&self, first: Value<'k>, count: usize) -> Vec<Value<'k>> {
        let format = self.format;
        let block = |at: Value<'k>| Block { memory: self.memory, start: at / format.block() * format.bytes() };
        let mut affine = format.affine(&block(first), first % format.block());
        if let [zero, scale] = &self.grid[..] {
            let [zero, scale] = [zero, scale].map(|(parameters, group)| parameters.get(first / self.cx.divisor(group)));
            affine = Affine { zero, scale, ..affine };
        }
        let four = |at: Value<'k>| {
            let block = block(at);
            let quants = format.quants(&block, at % format.block());
            [0, 1, 2, 3].map(|byte| format.weight(&block, quants, byte, &affine))
        };
        (0..count).step_by(4).flat_map(|step| four(first + step)).collect()
    }
}

/// The block that a thread decodes.
struct Block<'k> {
    memory: Memory<'k>,
    /// In bytes.
    start: Value<'k>,
}

macro_rules! arithmetic {
    ($($name:ident($($argument:ident),*) = $body:expr;)*) => {$(
        fn $name(&self, $($argument: Value<'k>),*) -> Value<'k> {
            $body
        }
    )*};
}

impl<'k> Decoder for Block<'k> {
    type Index = Value<'k>;
    type Word = Value<'k>;
    type Float = Value<'k>;

    fn load(&self, offset: Value<'k>, bytes: usize) -> Value<'k> {
        let (address, unit) = (self.start + offset, self.memory.dtype().size());
        let part = |index: usize| self.memory.get(address / unit + index).cast(DType::U32);
        match bytes < unit {
            true => part(0) >> (address % unit * 8),
            false => (1..bytes / unit).fold(part(0), |word, index| word | part(index) << (8 * unit * index)),
        }
    }

    fn index(&self, value: usize) -> Value<'k> {
        self.start.like(value)
    }

    fn word(&self, value: u32) -> Value<'k> {
        self.start.like(value)
    }

    fn shl(&self, a: Value<'k>, count: usize) -> Value<'k> {
        a << count
    }

    /// A tree of selections, with a level for each bit of the quant.
    fn look_up(&self, a: Value<'k>, table: &'static [f32; 16]) -> Value<'k> {
        let mut choices = table.map(|level| a.builder().constant(level)).to_vec();
        for bit in [1, 2, 4, 8] {
            let is_clear = (a & bit).eq(0);
            choices = choices.chunks(2).map(|pair| is_clear.select(pair[0], pair[1])).collect();
        }
        choices[0]
    }

    arithmetic! {
        and(a, b) = a & b;
        or(a, b) = a | b;
        xor(a, b) = a ^ b;
        add(a, b) = a + b;
        shr(a, count) = a >> count;
        to_float(a) = a.cast(DType::F32);
        bits_to_f32(a) = a.bitcast(DType::F32);
        bits_to_f16(a) = a.cast(DType::U16).bitcast(DType::F16).cast(DType::F32);
        sub(a, b) = a - b;
        mul(a, b) = a * b;
        mul_add(a, b, c) = a.fma(b, c);
    }
}
