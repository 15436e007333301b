//! Block-quantized weights as a file stores them, through the shared decoder of [`frit_ir::quant`].

use frit_compiler::View;
use frit_ir::quant::{Affine, Decoder, QuantFormat};
use frit_ir::{DType, Dim, Result, ensure};

use super::Lowering;
use super::context::Context;
use super::operand::Operand;
use crate::lang::{Memory, Value};

pub fn dequantize(l: &mut Lowering<'_>, format: &'static QuantFormat) -> Result<()> {
    let (step, count) = (l.step, Dim::product(&l.step.outputs[0].shape));
    check_layout(&step.inputs[0])?;
    l.for_each(&format!("{format} blocks"), (&count, 4), |cx, at| {
        cx.output(4).write_flat(at, &Weights::new(cx, format, &step.inputs).read(at, 4));
    })
}

pub fn check_layout(blocks: &View) -> Result<()> {
    ensure!(blocks.is_dense() && blocks.offset == 0, Unsupported, "stored weights must fill their buffer");
    Ok(())
}

/// A dense tensor of quantized weights in a kernel.
pub struct Weights<'a, 'k> {
    cx: &'a Context<'k>,
    format: &'static QuantFormat,
    /// In the widest unsigned integers that every block's quants are aligned to.
    memory: Memory<'k>,
    /// Any zero points and scales, each with the weights that share one.
    grid: Vec<(Operand<'a, 'k>, Dim)>,
}

impl<'a, 'k> Weights<'a, 'k> {
    /// `views` are the blocks, and then any zero points and scales.
    pub fn new(cx: &'a Context<'k>, format: &'static QuantFormat, views: &[View]) -> Self {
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
    pub fn read(&self, first: Value<'k>, count: usize) -> Vec<Value<'k>> {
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
