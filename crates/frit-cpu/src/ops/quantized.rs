//! Block-quantized weights: matmuls with them, and decoding them.

use frit_compiler::{Program, Step};
use frit_ir::quant::QuantFormat;
use frit_ir::{DType, Op, Result, bail};
use frit_simd::gemm::{Gemm, InterleavedWords, QuantizedMatrix, Rhs};
use frit_simd::{Fault, Kernel, Task};

use super::{Bound, Prepared};
use crate::weights::{Elements, Loader};
use crate::{Machine, out_of_memory};

/// The weights that one task decodes.
const TASK_WEIGHTS: usize = 16 << 10;

/// A linear layer of one matrix in any format, on the GEMM driver.
pub fn prepare_matmul(
    program: &Program,
    step: &Step,
    format: &'static QuantFormat,
    loader: &mut Loader<'_>,
) -> Result<Option<Box<dyn Prepared>>> {
    let (Machine { isa, pool, .. }, weights) = (loader.machine, &step.inputs[1..]);
    let [groups, more] = [1, 2].map(|position| weights.get(position).and_then(|grid| grid.shape[1].as_usize()));
    if groups != more && ![groups, more].contains(&Some(1)) {
        return Ok(None);
    }
    let mut packed = Vec::new();
    for view in weights {
        let words = loader.pack(program, view, format.name(), |Elements { dtype, bytes, offset, layout }| {
            let (columns, row) = (layout.shape[0], layout.shape[1] * dtype.size());
            let bytes = &bytes[offset * dtype.size()..][..columns * row];
            let words = match dtype {
                DType::U8 => InterleavedWords::of_blocks(isa, bytes, columns, format, pool),
                _ => InterleavedWords::of_floats(isa, bytes, columns, pool),
            };
            let words = words.map_err(out_of_memory)?;
            let size = words.bytes();
            Ok((words, size))
        })?;
        let Some(words) = words else { return Ok(None) };
        packed.push(words);
    }
    let blocks = packed.remove(0);
    Ok(Some(Box::new(QuantizedMatrix::new(isa, format, blocks, packed.try_into().ok()))))
}

impl Prepared for QuantizedMatrix {
    fn bind(&self, bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
        let (machine, a, out) = (bound.machine, &bound.inputs[0], &bound.outputs[0]);
        let b = Rhs::Quantized(self.clone());
        Ok(Box::new(Gemm::new(machine.isa, a, b, out, bound.epilogue()?, machine.threads())))
    }

    fn holds(&self, position: usize) -> bool {
        position > 0
    }
}

/// Decodes dense blocks into a dense tensor.
struct Dequantize {
    format: &'static QuantFormat,
    blocks: usize,
    task_blocks: usize,
}

pub fn bind_dequantize(bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
    let (step, is_dense) = (bound.step, bound.step.views().all(|view| view.is_dense()));
    let (&Op::Dequantize(format), true) = (&step.op, is_dense) else {
        bail!(Internal, "{} does not decode dense blocks", step.op)
    };
    let blocks = bound.inputs[0].shape.iter().product::<usize>() / format.bytes();
    Ok(Box::new(Dequantize { format, blocks, task_blocks: TASK_WEIGHTS.div_ceil(format.block()) }))
}

// SAFETY: each task decodes blocks of its own.
unsafe impl Kernel for Dequantize {
    fn tasks(&self, _: usize) -> usize {
        self.blocks.div_ceil(self.task_blocks)
    }

    fn describe(&self) -> String {
        format!("{} blocks", self.format)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (first, bytes, block) = (task.index * self.task_blocks, self.format.bytes(), self.format.block());
        let count = self.task_blocks.min(self.blocks - first);
        // SAFETY: the operands are dense and apart, with `self.blocks` blocks and their weights. The output is aligned,
        // and only this task has this part of it.
        let (blocks, weights) = unsafe {
            (
                std::slice::from_raw_parts(task.operands[0].add(first * bytes), count * bytes),
                std::slice::from_raw_parts_mut(task.operands[1].cast::<f32>().add(first * block), count * block),
            )
        };
        self.format.decode(blocks, weights);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use frit_ir::quant::{FORMATS, QuantFormat};
    use frit_ir::{Binary, DType, Graph, Tensor, TensorType, Unary};
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use crate::testing::{assert_matches_reference, random};

    /// `[rows, k]` weights of moderate size.
    fn random_blocks(rng: &mut SmallRng, format: &QuantFormat, [rows, k]: [usize; 2]) -> Tensor {
        let (mut bytes, mut weights) = (Vec::new(), vec![0.0f32; format.block()]);
        while bytes.len() < rows * k / format.block() * format.bytes() {
            let block: Vec<u8> = (0..format.bytes()).map(|_| rng.random()).collect();
            format.decode(&block, &mut weights);
            if weights.iter().all(|weight| weight.abs() < 256.0) {
                bytes.extend(block);
            }
        }
        Tensor::new(&[rows, bytes.len() / rows], bytes).unwrap()
    }

    #[test]
    fn a_table_that_is_multiplied_and_gathered_stays_quantized() {
        let rng = &mut SmallRng::seed_from_u64(3);
        for format in FORMATS {
            let (mut g, indices) = (Graph::new(), Tensor::new(&[1, 3], vec![4i64, -1, 0]).unwrap());
            let ids = g.input("ids", TensorType::of(&indices)).unwrap();
            let blocks = g.constant(random_blocks(rng, format, [19, 256])).unwrap();
            let table = g.dequantize(blocks, format).unwrap();
            let (rows, columns) = (g.gather(table, ids, 0).unwrap(), g.transpose(table, &[1, 0]).unwrap());
            let logits = g.matmul(rows, columns).and_then(|logits| g.unary(Unary::Neg, logits)).unwrap();
            g.output("logits", logits);
            let steps = assert_matches_reference(&g, &[indices]).steps;
            let names: Vec<_> = steps.iter().filter_map(|step| step.operation.split(' ').next()).collect();
            assert_eq!(names, ["gather", "dequantize", "linear"], "{format}");
        }
    }

    #[test]
    fn weights_that_are_inputs_are_decoded_on_each_run() {
        let (rng, format) = (&mut SmallRng::seed_from_u64(4), QuantFormat::named("u4").unwrap());
        let inputs = [random(rng, DType::F32, &[48]), random_blocks(rng, format, [7, 48])];
        let mut g = Graph::new();
        let [x, blocks] = [0, 1].map(|at| g.input(format!("x{at}"), TensorType::of(&inputs[at])).unwrap());
        let grid = [[7, 1], [7, 3]].map(|shape| g.constant(random(rng, DType::F32, &shape)).unwrap());
        let fixed = g.constant(inputs[1].clone()).unwrap();
        let [decoded, packed] =
            [blocks, fixed].map(|blocks| g.quantized_matmul(x, (blocks, format), Some(grid), false).unwrap());
        let difference = g.binary(Binary::Sub, decoded, packed).unwrap();
        g.output("difference", difference);
        assert_matches_reference(&g, &inputs);
        let outputs = frit_ir::eval::evaluate(&g, &inputs, &frit_ir::Limits::default()).unwrap();
        assert_eq!(*outputs[0].values::<f32>().unwrap(), [0.0; 7]);
    }
}
