//! The paged KV cache.

use frit_ir::{Op, Result, bail};
use frit_simd::Kernel;
use frit_simd::paged::{PagedAttention, WritePages};

use super::{Bound, storage_of};

pub fn bind(bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
    let (isa, threads, storage) = (bound.machine.isa, bound.machine.threads(), storage_of(bound.step.inputs[0].dtype));
    Ok(match bound.step.op {
        Op::WritePages(transform) => Box::new(WritePages::new(isa, transform, storage, bound.inputs, threads)),
        Op::PagedAttention { scale, transform } => {
            let (settings, layouts) = ((scale.to_f64() as f32, transform), (bound.inputs, &bound.outputs[0]));
            Box::new(PagedAttention::new(isa, settings, storage, layouts, threads))
        }
        ref op => bail!(Internal, "{op} has no paged cache"),
    })
}

#[cfg(test)]
mod tests {
    use frit_ir::{DType, Graph, HeadTransform, PAGE, Pairing, Tensor, TensorType};
    use rand::SeedableRng;
    use rand::rngs::SmallRng;

    use super::*;
    use crate::testing::{assert_matches_reference, random};

    fn check(ops: &[(Op, Vec<Tensor>)]) {
        let (mut graph, mut inputs) = (Graph::new(), Vec::new());
        for (op, operands) in ops {
            let declare = |tensor: &Tensor| {
                inputs.push(tensor.clone());
                graph.input(inputs.len().to_string(), TensorType::of(tensor)).unwrap()
            };
            let operands: Vec<_> = operands.iter().map(declare).collect();
            let result = graph.apply(op.clone(), &operands).unwrap();
            graph.output(op.name(), result);
        }
        assert_matches_reference(&graph, &inputs);
    }

    #[test]
    fn ragged_tokens_write_and_read_their_own_pages() {
        let rng = &mut SmallRng::seed_from_u64(5);
        let decoding = vec![(0, 600), (250, 257)];
        let mixed = (20..70).map(|end| (end - 19, end)).chain([(256, 900), (7, 7), (-3, 2000), (9, 4)]).collect();
        for (dtype, [heads, group, width], pairing, ranges) in [
            (DType::F32, [1, 3, 40], Some(Pairing::Halves), decoding),
            (DType::F16, [2, 4, 64], Some(Pairing::Neighbors), mixed),
            (DType::BF16, [3, 1, 6], None, vec![(31, 33)]),
        ] {
            let (tokens, transform) =
                (ranges.len(), HeadTransform { norm: pairing.map(|_| 0.01f32.into()), rotation: pairing });
            let cache = random(rng, dtype, &[31, heads, 2, PAGE * width]);
            let [keys, values, queries] =
                [1, 1, group].map(|times| random(rng, DType::F32, &[tokens, heads * times, width]));
            let extras = [&[width][..], &[tokens, 11], &[tokens, 11]].map(|shape| random(rng, DType::F32, shape));
            let extras = &extras[..if pairing.is_some() { 3 } else { 0 }];
            let numbers = |count: usize, step: i32, bound: i32| {
                Tensor::vector((0..count as i32).map(|at| at * step % bound).collect())
            };
            let (starts, ends): (Vec<i32>, Vec<i32>) = ranges.into_iter().unzip();
            let reads = [cache.clone(), queries, numbers(30, 7, 31), Tensor::vector(starts), Tensor::vector(ends)];
            check(&[(Op::PagedAttention { scale: 0.7f32.into(), transform }, [&reads, extras].concat())]);
            // A 16-bit key may round the other way than the reference's, which is computed in `f64`.
            let (transform, extras) = if dtype == DType::F32 { (transform, extras) } else { Default::default() };
            check(&[(Op::WritePages(transform), [&[cache, keys, values, numbers(tokens, 17, 991)], extras].concat())]);
        }
    }

    #[test]
    fn a_nan_reaches_only_the_tokens_that_see_it() {
        let rng = &mut SmallRng::seed_from_u64(6);
        let mut cache = random(rng, DType::F32, &[1, 1, 2, PAGE * 8]).values::<f32>().unwrap().into_owned();
        // The value of key 20, and key 25.
        (cache[20 * 8], cache[8 * PAGE + 25]) = (f32::NAN, f32::NAN);
        let [table, starts, ends] = [vec![0], vec![0; 32], (1..=32).collect()].map(Tensor::vector::<i32>);
        let inputs = vec![
            Tensor::new(&[1, 1, 2, PAGE * 8], cache).unwrap(),
            random(rng, DType::F32, &[32, 2, 8]),
            table,
            starts,
            ends,
        ];
        check(&[(Op::PagedAttention { scale: 1f32.into(), transform: HeadTransform::default() }, inputs)]);
    }
}
