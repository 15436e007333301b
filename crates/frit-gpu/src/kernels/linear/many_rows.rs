//! A linear layer on many rows, by the ordinary GEMM. Quantized weights are decoded into scratch memory first, as llama.cpp
//! does for cuBLAS.

use std::ops::Range;

use frit_compiler::{Epilogue, Precision, Step, View};
use frit_ir::{DType, Dim, Expr, Op, Result};

use super::Layer;
use super::weights::{COLUMNS, Source};
use crate::kernels::{Lowering, gemm, library, map, rows};

/// The most weights that are decoded at once.
const SLAB: usize = 16 << 20;

/// Some columns of one matrix, and where their results go.
struct Piece<'a> {
    source: &'a Source<'a>,
    columns: Range<usize>,
    output: View,
    epilogue: Option<Epilogue>,
}

pub fn lower(l: &mut Lowering<'_>, layer: &Layer<'_>) -> Result<()> {
    let asked = l.precision;
    // Where activations may have 8 bits, `bf16` loses nothing that counts.
    if layer.settings.allows_int8 && asked != Precision::F16 {
        l.precision = Precision::Bf16;
    }
    let outcome = multiply(l, layer);
    l.precision = asked;
    outcome
}

fn floats(l: &mut Lowering<'_>, dtype: DType, shape: &[Dim]) -> View {
    View { dtype: DType::F32, ..l.scratch(dtype, shape) }
}

/// The rows, normalized and stored as `dtype`.
fn prepare(l: &mut Lowering<'_>, layer: &Layer<'_>, dtype: DType) -> Result<View> {
    if layer.gain.is_none() && l.storage(layer.x) == dtype {
        return Ok(layer.x.clone());
    }
    let (inputs, prepared) = (vec![layer.x.clone()], floats(l, dtype, &layer.x.shape));
    if let Some((epsilon, gain)) = layer.settings.norm.zip(layer.gain) {
        let gain =
            View { shape: layer.x.shape.clone(), strides: vec![Dim::ZERO, gain.strides[0].clone()], ..gain.clone() };
        let epilogue = Some(Epilogue {
            expr: Expr::build(&[DType::F32; 2], |e, args| e.mul(args[0], args[1]))?,
            operands: vec![gain],
        });
        let norm = Step::new(Op::Normalize { axes: vec![1], epsilon, center: false }, inputs, vec![prepared.clone()]);
        l.part(&Step { epilogue, ..norm }, |l| rows::normalize(l, &[1], epsilon, false))?;
    } else {
        map::map(l, &Expr::identity(DType::F32), &inputs, &prepared)?;
    }
    Ok(prepared)
}

fn multiply(l: &mut Lowering<'_>, layer: &Layer<'_>) -> Result<()> {
    let (step, dtype, depth) = (l.step, l.matrix_type().unwrap_or(DType::F32), layer.sources[0].depth);
    let x = prepare(l, layer, dtype)?;
    let halves = layer.settings.gate.as_ref().map(|_| [(); 2].map(|()| floats(l, dtype, &step.outputs[0].shape)));
    let slab = (SLAB / depth / 256).max(1) * 256;
    // The library and the tensor cores' pipeline want both sides in one type.
    let is_decoded = |source: &Source<'_>| {
        source.is_quantized() || l.storage(source.view()) != dtype && l.capabilities.has_matrix_units()
    };
    let (mut pieces, mut decoded_columns, mut first) = (Vec::new(), 0, 0);
    for (at, source) in layer.sources.iter().enumerate() {
        let most = if is_decoded(source) { slab } else { source.columns };
        for columns in (0..source.columns).step_by(most).map(|start| start..source.columns.min(start + most)) {
            let part =
                |view: &View, first: usize| view.slice(1, &(first + columns.start).into(), &columns.len().into(), 1);
            let sliced = |epilogue: &Epilogue| Epilogue {
                expr: epilogue.expr.clone(),
                operands: epilogue.operands.iter().map(|view| part(view, first)).collect(),
            };
            let (output, epilogue) = match &halves {
                Some(halves) => (part(&halves[at], 0), None),
                None => (part(&step.outputs[0], first), step.epilogue.as_ref().map(sliced)),
            };
            decoded_columns = decoded_columns.max(if is_decoded(source) { columns.len() } else { 0 });
            pieces.push((is_decoded(source), Piece { source, columns, output, epilogue }));
        }
        first += source.columns;
    }

    let scratch = floats(l, dtype, &[decoded_columns.into(), depth.into()]);
    let product = |l: &mut Lowering<'_>, (is_decoded, piece): &(bool, Piece<'_>)| -> Result<Step> {
        let weights = match is_decoded {
            true => decode(l, piece, scratch.slice(0, &Dim::ZERO, &piece.columns.len().into(), 1))?,
            false => View { dtype: DType::F32, ..piece.source.view().clone() },
        };
        let plain = Step::new(Op::MatMul, vec![x.clone(), weights.transpose(&[1, 0])], vec![piece.output.clone()]);
        Ok(Step { epilogue: piece.epilogue.clone(), ..plain })
    };
    match &pieces[..] {
        [only] => product(l, only).and_then(|step| l.finish_as(&step, |l| library::or_generated(l, gemm::matmul)))?,
        // Candidates for each piece would multiply.
        _ => l.candidates(1 + usize::from(l.capabilities.library_gemms.is_some()), |l, index| {
            let write = |l: &mut Lowering<'_>| if index == 0 { gemm::matmul(l) } else { library::product(l, 0) };
            pieces.iter().try_for_each(|piece| product(l, piece).and_then(|step| l.part(&step, write)))
        })?,
    }
    let Some((gate, halves)) = layer.settings.gate.as_ref().zip(halves) else { return Ok(()) };
    let lanes = l.row_lanes(&halves[0]);
    l.for_each("gate", (&Dim::product(&halves[0].shape), lanes), |cx, at| {
        let results = halves.each_ref().map(|half| cx.operand(half, lanes).read_flat(at));
        cx.output(lanes).write_flat(at, &cx.evaluate(gate, &results, lanes));
    })
}

/// Fills `target` with a piece's weights, and gives it back.
fn decode(l: &mut Lowering<'_>, Piece { source, columns, .. }: &Piece<'_>, target: View) -> Result<View> {
    let grid = [&columns.len().div_ceil(COLUMNS).into(), &(source.depth / source.lanes).into()];
    l.for_each(&format!("decoding {} weights", source.name()), (&Dim::product(grid), 1), |cx, at| {
        let ([panel, step], reader, written) =
            (cx.split(at, grid), source.reader(cx), cx.operand(&target, source.lanes));
        let (first, at) = (cx.parameter(&(columns.start / COLUMNS).into()), step * source.lanes);
        for (lane, weights) in reader.decode(at, &reader.fetch(cx.k.index(0), first + panel, at)).iter().enumerate() {
            let column = panel * COLUMNS + lane;
            cx.k.when(cx.is_inside(column, &target.shape[0], COLUMNS), || {
                written.write(&[(0..1, column), (1..2, at)], weights)
            });
        }
    })?;
    Ok(target)
}
