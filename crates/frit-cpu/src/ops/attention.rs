//! Flash attention.

use frit_compiler::Step;
use frit_ir::{AttentionOperands, DType, Result};
use frit_simd::attention::{Attention, AttentionSpec};
use frit_simd::{Kernel, Layout};

use super::matmul::{repeated, with_batch_of};
use super::{Bound, Prepared, storage_of};

pub fn prepare(step: &Step, settings: frit_ir::Attention) -> Option<Box<dyn Prepared>> {
    let storages =
        [&step.inputs[0], &step.inputs[1], &step.inputs[2], &step.outputs[0]].map(|view| storage_of(view.dtype));
    let bind = move |bound: &Bound<'_>| -> Result<Box<dyn Kernel>> {
        let (out, AttentionOperands { q, k, v, bias, starts, ends }) =
            (&bound.outputs[0], settings.operands(bound.inputs)?);
        let [q, k, v] = &[q, k, v].map(|input| with_batch_of(input, out));
        let by_query = |input: Option<&Layout>, columns| {
            input.map(|input| repeated(input, &[&out.shape[..out.rank() - 1], &[columns]].concat()))
        };
        let others = [by_query(bias, k.shape[out.rank() - 2]), by_query(starts, 1), by_query(ends, 1)];
        let inputs = settings.operands([q, k, v].into_iter().chain(others.iter().flatten()))?;
        let spec = AttentionSpec { settings, inputs, storages, out, allows_bf16: bound.machine.allows_bf16 };
        Ok(Box::new(Attention::new(bound.machine.isa, &spec, bound.machine.threads())))
    };
    let has_wide_bias = !settings.has_bias || step.inputs[3].dtype == DType::F32;
    (matches!(step.inputs[0].dtype, DType::F32 | DType::BF16) && has_wide_bias).then(|| Box::new(bind) as _)
}

#[cfg(test)]
mod tests {
    use frit_ir::{Attention, DType, Graph, Op, TensorType};
    use rand::SeedableRng;
    use rand::rngs::SmallRng;

    use crate::testing::{assert_matches_reference, random};

    #[test]
    fn heads_and_biases_broadcast() {
        let mut rng = SmallRng::seed_from_u64(3);
        for (queries, keys, bias) in [(1, 300, Some([2, 1, 1, 300])), (37, 21, Some([1, 3, 37, 1])), (20, 0, None)] {
            let shapes = [[2, 3, queries, 24], [2, 1, keys, 24], [2, 1, keys, 10]];
            let inputs: Vec<_> = shapes.iter().chain(&bias).map(|shape| random(&mut rng, DType::F32, shape)).collect();
            let mut graph = Graph::new();
            let declare = |(tensor, name)| graph.input(name, TensorType::of(tensor)).unwrap();
            let values: Vec<_> = inputs.iter().zip(["q", "k", "v", "bias"]).map(declare).collect();
            let result = graph
                .apply(Op::Attention(Attention { has_bias: bias.is_some(), ..Attention::new(0.3) }), &values)
                .unwrap();
            graph.output("y", result);
            assert_eq!(assert_matches_reference(&graph, &inputs).steps.len(), 1);
        }
    }
}
