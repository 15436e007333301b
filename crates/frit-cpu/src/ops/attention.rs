//! Attention.

use frit_compiler::Step;
use frit_ir::{DType, Result, Scalar};
use frit_simd::Kernel;
use frit_simd::attention::{Attention, AttentionSpec};

use super::matmul::{repeated, with_batch_of};
use super::{Bound, Prepared};

pub fn prepare(step: &Step, scale: Scalar, zero_masked_rows: bool) -> Option<Box<dyn Prepared>> {
    let bind = move |bound: &Bound<'_>| -> Result<Box<dyn Kernel>> {
        let out = &bound.outputs[0];
        let [query, key, value] = &[0, 1, 2].map(|position| with_batch_of(&bound.inputs[position], out));
        let scores = [&out.shape[..out.rank() - 1], &[key.shape[out.rank() - 2]]].concat();
        let bias = bound.inputs.get(3).map(|bias| repeated(bias, &scores));
        let (bias, scale) = (bias.as_ref(), scale.to_f64() as f32);
        let allows_bf16 = bound.machine.allows_bf16;
        let spec = AttentionSpec { query, key, value, bias, out, scale, zero_masked_rows, allows_bf16 };
        Ok(Box::new(Attention::new(bound.machine.isa, &spec, bound.machine.threads())))
    };
    (step.inputs[0].dtype == DType::F32).then(|| Box::new(bind) as _)
}

#[cfg(test)]
mod tests {
    use frit_ir::{DType, Graph, Op, TensorType};
    use rand::SeedableRng;
    use rand::rngs::SmallRng;

    use crate::testing::{assert_matches_evaluator, random};

    #[test]
    fn heads_and_biases_broadcast() {
        let mut rng = SmallRng::seed_from_u64(3);
        for (queries, keys, bias) in [(1, 300, Some([2, 1, 1, 300])), (37, 21, Some([1, 3, 37, 1])), (20, 0, None)] {
            let shapes = [[2, 3, queries, 24], [2, 1, keys, 24], [2, 1, keys, 10]];
            let inputs: Vec<_> = shapes.iter().chain(&bias).map(|shape| random(&mut rng, DType::F32, shape)).collect();
            let mut graph = Graph::new();
            let declare = |(tensor, name)| graph.input(name, TensorType::of(tensor)).unwrap();
            let values: Vec<_> = inputs.iter().zip(["q", "k", "v", "bias"]).map(declare).collect();
            let result = graph.apply(Op::Attention { scale: 0.3f32.into(), zero_masked_rows: false }, &values).unwrap();
            graph.output("y", result);
            assert_eq!(assert_matches_evaluator(&graph, &inputs).steps.len(), 1);
        }
    }
}
