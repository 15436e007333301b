//! Steps that move elements to places that indices or padding choose.

use frit_compiler::Step;
use frit_ir::{DType, Op, Result, bail};
use frit_simd::Kernel;
use frit_simd::moves::{
    CacheUpdate, CacheUpdateSpec, CheckIndices, Gather, Indexing, Iota, Pad, Resample, can_scatter, scatter,
};

use super::Bound;

/// Whether [`bind`] has a kernel for the step.
pub fn takes(step: &Step) -> bool {
    match step.op {
        Op::Iota(_) | Op::CheckIndices(_) | Op::Gather(_) | Op::GatherElements(_) | Op::Pad { .. } => true,
        Op::Scatter { combine, .. } | Op::ScatterElements { combine, .. } => can_scatter(step.inputs[0].dtype, combine),
        Op::CacheUpdate { .. } => true,
        Op::Resample(_) => step.inputs[0].dtype == DType::F32,
        _ => false,
    }
}

pub fn bind(bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
    let Bound { step, machine, inputs, sizes, .. } = *bound;
    let (isa, threads, output) = (machine.isa, machine.threads(), &bound.outputs[0]);
    let dtype = |position: usize| step.inputs[position].dtype;
    let elements = matches!(step.op, Op::GatherElements(_) | Op::ScatterElements { .. });
    let indexing = |axis| Indexing {
        dtype: dtype(0),
        table: &inputs[0],
        axis,
        index_type: dtype(1),
        indices: &inputs[1],
        elements,
    };
    Ok(match step.op {
        Op::Iota(_) => Box::new(Iota::new(output, threads)),
        Op::CheckIndices(ref len) => {
            Box::new(CheckIndices::new(dtype(0), sizes.length(len)?, &inputs[0], output, threads))
        }
        Op::Gather(axis) | Op::GatherElements(axis) => Box::new(Gather::new(isa, &indexing(axis), output, threads)),
        Op::Scatter { axis, combine } | Op::ScatterElements { axis, combine } => {
            scatter(isa, &indexing(axis), combine, &inputs[2], output, threads)?
        }
        Op::Pad { ref pads, mode } => {
            let before: Vec<_> = pads.iter().map(|(before, _)| sizes.length(before)).collect::<Result<_>>()?;
            Box::new(Pad::new(isa, mode, &before, dtype(0), &inputs[0], output, threads))
        }
        Op::CacheUpdate { axis, truncates, .. } => {
            let (layouts, is_in_place) =
                ([&inputs[0], &inputs[1], &inputs[2], output], step.inputs[0] == step.outputs[0]);
            let spec = CacheUpdateSpec { dtype: dtype(0), axis, truncates, is_in_place, layouts };
            Box::new(CacheUpdate::new(isa, &spec, threads))
        }
        Op::Resample(axis) => {
            Box::new(Resample::new(isa, axis, dtype(1), [&inputs[0], &inputs[1], &inputs[2], output], threads))
        }
        ref op => bail!(Internal, "{op} moves no elements"),
    })
}

#[cfg(test)]
mod tests {
    use frit_ir::{Graph, PadMode, Reduction, Tensor, TensorType, Unary};
    use rand::SeedableRng;
    use rand::rngs::SmallRng;

    use super::*;
    use crate::testing::{assert_matches_reference, random};

    #[test]
    fn moves_match_the_reference() -> Result<()> {
        let mut rng = SmallRng::seed_from_u64(1);
        let inputs = [
            random(&mut rng, DType::F32, &[20, 7]),
            Tensor::new(&[3, 2], vec![6, -7, 0, 3, 3, -1])?,
            random(&mut rng, DType::F32, &[3, 2]),
        ];
        let mut graph = Graph::new();
        let [x, at, weights] = [0, 1, 2].map(|at| graph.input(at.to_string(), TensorType::of(&inputs[at])).unwrap());
        let (turned, fill) = (graph.transpose(x, &[1, 0])?, graph.scalar(2.5f32)?);
        let (rows, pads) = (graph.gather(turned, at, 0)?, vec![(2.into(), 0.into()), (1.into(), 30.into())]);
        // Nothing else reads this table, so the scatter runs in place.
        let temporary = graph.unary(Unary::Tanh, x)?;
        let cases = [
            (Op::CheckIndices(7.into()), vec![at]),
            (Op::Gather(1), vec![x, at]),
            (Op::GatherElements(0), vec![turned, at]),
            (Op::Scatter { axis: 0, combine: Some(Reduction::Sum) }, vec![turned, at, rows]),
            (Op::ScatterElements { axis: 1, combine: None }, vec![temporary, at, weights]),
            (Op::Pad { pads: pads.clone(), mode: PadMode::Constant }, vec![x, fill]),
            (Op::Pad { pads, mode: PadMode::Reflect }, vec![turned]),
            (Op::Resample(1), vec![x, at, weights]),
        ];
        for (number, (op, operands)) in cases.into_iter().enumerate() {
            let result = graph.apply(op, &operands)?;
            let result = graph.unary(Unary::Neg, result)?;
            graph.output(format!("y{number}"), result);
        }
        assert_matches_reference(&graph, &inputs);
        Ok(())
    }
}
