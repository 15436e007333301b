//! Steps that combine or compare the elements along some axes.

use frit_ir::{DType, Expr, Op, Result, bail, error};
use frit_simd::Kernel;
use frit_simd::rows::{ArgAcross, ByRows, DynamicQuantize, Normalization, Rank, Reduce, Scan, normalize, softmax};

use super::Bound;

pub fn bind(bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
    let Bound { step, machine, inputs, operands, .. } = *bound;
    let (isa, threads, dtype) = (machine.isa, machine.threads(), step.inputs[0].dtype);
    let (input, output, identity) = (&inputs[0], &bound.outputs[0], &Expr::identity(dtype));
    Ok(match step.op {
        Op::Reduce { kind, ref axes } => Box::new(Reduce::new(isa, kind, axes, identity, inputs, output, threads)?),
        Op::Scan { kind, axis } => Box::new(Scan::new(isa, kind, axis, dtype, input, output, threads)?),
        Op::TopK { axis, largest, .. } => Box::new(Rank::top(isa, axis, largest, dtype, input, output, threads)?),
        Op::ArgReduce { axis, largest, last } => {
            match ArgAcross::new(isa, axis, [largest, last], [input, output], threads).filter(|_| dtype == DType::F32) {
                Some(kernel) => Box::new(kernel),
                None => Box::new(Rank::top(isa, axis, largest, dtype, input, output, threads)?.preferring_nan(last)),
            }
        }
        Op::DynamicQuantize => Box::new(DynamicQuantize::new(isa, input.count(), threads)),
        Op::Softmax { axis, log } => softmax(isa, axis, log, dtype, input, output, threads)?,
        Op::Normalize { ref axes, epsilon, center } => {
            let epilogue = step.epilogue.as_ref().map_or(identity, |epilogue| &epilogue.expr);
            let epsilon = epsilon.to_f64() as f32;
            normalize(isa, &Normalization { dtype, input, axes, epsilon, center, epilogue, operands, output }, threads)?
        }
        Op::Custom { ref operator, .. } => {
            let operator = operator.by_rows().ok_or_else(|| error!(Internal, "{} has no rows", operator.name()))?;
            let row_bytes = [input.shape[1] * dtype.size(), output.shape[1] * step.outputs[0].dtype.size()];
            Box::new(ByRows::new(operator, dtype, input.shape[0], row_bytes, threads))
        }
        ref op => bail!(Internal, "{op} is not a row operator"),
    })
}

#[cfg(test)]
mod tests {
    use frit_ir::{Graph, Reduction, Tensor, TensorType, Unary};
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::testing::{assert_matches_reference, random};

    #[test]
    fn row_operators_match_the_reference() -> Result<()> {
        let mut rng = SmallRng::seed_from_u64(1);
        for (axis, order) in [(2, [0, 1, 2]), (1, [0, 1, 2]), (2, [0, 2, 1]), (0, [2, 0, 1])] {
            let (mut graph, tensor) = (Graph::new(), random(&mut rng, DType::F32, &[5, 19, 37]));
            let x = graph.input("x", TensorType::of(&tensor))?;
            let ops = [
                Op::Reduce { kind: Reduction::Mean, axes: vec![axis] },
                Op::Scan { kind: Reduction::Sum, axis },
                Op::TopK { axis, k: 3.into(), largest: false },
                Op::ArgReduce { axis, largest: true, last: true },
                Op::Softmax { axis, log: axis == 1 },
                Op::Normalize { axes: vec![axis], epsilon: 1e-5f32.into(), center: axis != 1 },
            ];
            for (op, number) in ops.into_iter().zip(1..) {
                // Maps on both sides let the step run in place, and give it an epilogue where it takes one.
                let scaled = graph.map(&[x], |e, x| e.mul(x[0], f64::from(1 << number)))?;
                let turned = graph.transpose(scaled, &order)?;
                let result = graph.apply(op, &[turned])?;
                let result = graph.unary(Unary::Neg, result)?;
                graph.output(number.to_string(), result);
            }
            assert_matches_reference(&graph, &[tensor]);
        }
        Ok(())
    }

    #[test]
    fn short_and_long_lines_keep_their_order_of_ties_and_nans() -> Result<()> {
        let (mut rng, awkward) = (SmallRng::seed_from_u64(3), [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0]);
        for (shape, axis) in
            [([1, 1031, 2], 2), ([2, 21, 531], 1), ([3, 70, 5], 2), ([2, 1, 3000], 2), ([1, 600, 1], 2)]
        {
            let mut value = |_| awkward.get(rng.random_range(0..60)).copied().unwrap_or(rng.random_range(-9..9) as f32);
            let tensor = Tensor::new(&shape, (0..shape.iter().product()).map(&mut value).collect())?;
            let mut graph = Graph::new();
            let x = graph.input("x", TensorType::of(&tensor))?;
            let mut ops = [Reduction::Sum, Reduction::Max].map(|kind| Op::Reduce { kind, axes: vec![axis] }).to_vec();
            for largest in [false, true] {
                ops.extend([false, true].map(|last| Op::ArgReduce { axis, largest, last }));
                ops.push(Op::TopK { axis, k: shape[axis].div_ceil(12).into(), largest });
            }
            for op in ops {
                let result = graph.apply(op, &[x])?;
                graph.output(result.to_string(), result);
            }
            assert_matches_reference(&graph, &[tensor]);
        }
        Ok(())
    }

    #[test]
    fn dynamic_quantization_gives_the_codes_of_the_reference() -> Result<()> {
        let mut rng = SmallRng::seed_from_u64(4);
        for count in [0, 1, 31, 1027, 70_001] {
            let ranges = [(-3.0, 5.0), (2.0, 9.0), (-1e-38, 0.0), (0.0, 0.0), (-3e38, 3e38)];
            let specials = [0.0, 255.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
            for ((low, high), special) in
                ranges.map(|range| (range, 0.0)).into_iter().chain(specials.map(|x| ((0.0, 99.0), x)))
            {
                let mut value = |_| (rng.random_range(0..=198) as f64 / 198.0 * (high - low) + low) as f32;
                let mut values = Vec::from_iter((0..count).map(&mut value));
                values.iter_mut().skip(count * 2 / 3).take(1).for_each(|value| *value = special);
                let (mut graph, tensor) = (Graph::new(), Tensor::vector(values));
                let x = graph.input("x", TensorType::of(&tensor))?;
                for result in Vec::from_iter(graph.add(Op::DynamicQuantize, &[x])?.outputs()) {
                    graph.output(result.to_string(), result);
                }
                assert_matches_reference(&graph, &[tensor]);
            }
        }
        Ok(())
    }

    #[test]
    fn an_integer_division_is_not_taken_as_an_epilogue() -> Result<()> {
        let (mut graph, tensor) = (Graph::new(), random(&mut SmallRng::seed_from_u64(2), DType::F32, &[3, 8]));
        let x = graph.input("x", TensorType::of(&tensor))?;
        let y = graph.apply(Op::Normalize { axes: vec![1], epsilon: 1e-5f32.into(), center: true }, &[x])?;
        let y = graph.map(&[y], |e, y| {
            let whole = e.mul(y[0], 9.0).map(|y| e.cast(y, DType::I32))?;
            e.div(whole, 3.0).map(|y| e.cast(y, DType::F32))
        })?;
        graph.output("y", y);
        assert_eq!(assert_matches_reference(&graph, &[tensor]).steps.len(), 2);
        Ok(())
    }
}
