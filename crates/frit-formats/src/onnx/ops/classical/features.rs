//! Prepares numeric features.

use std::sync::Arc;

use frit_ir::{Binary, DType, Graph, Reduction, Result, Scalar, Unary, Value, ensure};

use super::{DOMAIN, ON_HOST, one_list, vector};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::normalize::{divide_unless_zero, vector_norms};
use frit_nn::compose::Compose;
use frit_ops::distance::PairwiseDistances;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::one("ArrayFeatureExtractor", array_feature_extractor).domain(DOMAIN),
    Operator::one("Binarizer", binarizer).domain(DOMAIN),
    Operator::one("CDist", distances).domain("com.microsoft").note(ON_HOST),
    Operator::one("FeatureVectorizer", feature_vectorizer).domain(DOMAIN),
    Operator::one("Imputer", imputer).domain(DOMAIN),
    Operator::one("Normalizer", normalizer).domain(DOMAIN).note("`MAX` is the largest magnitude, as in scikit-learn"),
    Operator::one("Scaler", scaler).domain(DOMAIN),
];

fn array_feature_extractor(cx: &mut Context) -> Result<Value> {
    let (x, indices, g) = (cx.input(0)?, cx.input(1)?, &mut cx.graph);
    let (x, indices) = (g.raise_rank(x, 2)?, g.along(indices, 0, 1)?);
    g.gather(x, indices, g.rank(x) - 1)
}

fn binarizer(cx: &mut Context) -> Result<Value> {
    let (x, threshold, g) = (cx.input(0)?, cx.attribute_or("threshold", 0.0f64)?, &mut cx.graph);
    let (dtype, wide) = (g.dtype(x), if g.dtype(x).is_float() { x } else { g.cast(x, DType::F64)? });
    g.map(&[wide], |e, args| e.lt(threshold, args[0]).map(|is_above| e.cast(is_above, dtype)))
}

fn scaler(cx: &mut Context) -> Result<Value> {
    let (offsets, scales) = (cx.attribute_or::<&[f32]>("offset", &[0.0])?, cx.attribute_or::<&[f32]>("scale", &[1.0])?);
    let (x, offsets, scales, g) = (cx.input(0)?, vector(cx, offsets)?, vector(cx, scales)?, &mut cx.graph);
    let wide = g.widen(x)?;
    g.map(&[wide, offsets, scales], |e, args| {
        let [offset, scale] = [args[1], args[2]].map(|arg| e.cast(arg, e.dtype(args[0])));
        e.sub(args[0], offset).and_then(|centered| e.mul(centered, scale)).map(|y| e.cast(y, DType::F32))
    })
}

fn normalizer(cx: &mut Context) -> Result<Value> {
    let (x, euclidean) = (cx.input(0)?, cx.choice("norm", &[("MAX", None), ("L1", Some(false)), ("L2", Some(true))])?);
    let g = &mut cx.graph;
    let (x, last) = (g.cast(x, DType::F32)?, g.rank(x).saturating_sub(1));
    let norms = match euclidean {
        Some(euclidean) => vector_norms(g, x, last, euclidean)?,
        None => g.unary(Unary::Abs, x).and_then(|magnitudes| g.reduce(Reduction::Max, magnitudes, &[last]))?,
    };
    divide_unless_zero(g, x, norms)
}

/// Whether the elements are equal, or both NaN.
fn same(graph: &mut Graph, a: Value, b: Value) -> Result<Value> {
    graph.map(&[a, b], |e, args| {
        let equal = e.eq(args[0], args[1])?;
        if !e.dtype(args[0]).is_float() {
            return Ok(equal);
        }
        let (a, b) = (e.unary(Unary::IsNan, args[0])?, e.unary(Unary::IsNan, args[1])?);
        e.binary(Binary::And, a, b).and_then(|both| e.binary(Binary::Or, equal, both))
    })
}

fn imputer(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0)?;
    let dtype = cx.graph.dtype(x);
    let stand_ins = one_list(cx, &["imputed_value_floats", "imputed_value_int64s"])?;
    let (float, integer) =
        (cx.attribute_or("replaced_value_float", 0f32)?, cx.attribute_or("replaced_value_int64", 0i64)?);
    let (missing, g) = (if stand_ins.dtype().is_float() { Scalar::from(float) } else { integer.into() }, &mut cx.graph);
    let stand_ins = g.constant(stand_ins).and_then(|stand_ins| g.cast(stand_ins, dtype))?;
    let missing = g.scalar(missing.cast(dtype))?;
    same(g, x, missing).and_then(|is_missing| g.select(is_missing, stand_ins, x))
}

/// Each input's samples side by side, cut or filled up with zeros to the widths that the node gives.
fn feature_vectorizer(cx: &mut Context) -> Result<Value> {
    let (inputs, widths, g) = (cx.inputs()?, cx.required::<Vec<usize>>("inputdimensions")?, &mut cx.graph);
    ensure!(widths.len() == inputs.len(), Invalid, "there are {} inputs, but {} widths", inputs.len(), widths.len());
    let part = |(x, width): (Value, usize)| {
        let x = g.cast(x, DType::F32).and_then(|x| g.raise_rank(x, 2))?;
        g.merge_axes(x, 1..g.rank(x)).and_then(|x| g.fit_axis(x, 1, &width.into(), 0.0))
    };
    let parts: Vec<_> = inputs.into_iter().zip(widths).map(part).collect::<Result<_>>()?;
    g.concat(&parts, 1)
}

fn distances(cx: &mut Context) -> Result<Value> {
    let (a, b, squared) =
        (cx.input(0)?, cx.input(1)?, cx.choice("metric", &[("sqeuclidean", true), ("euclidean", false)])?);
    let (dtype, g) = (cx.graph.dtype(a), &mut cx.graph);
    let fits = matches!(dtype, DType::F32 | DType::F64) && g.dtype(b) == dtype;
    ensure!(fits, Invalid, "the inputs must both be f32 or both be f64");
    let ([rows, width], [columns, other_width]) = (g.axes(a, "the first input")?, g.axes(b, "the second input")?);
    g.require_equal(&width, &other_width, "the points of the two inputs differ in their number of coordinates")?;
    Ok(cx.host(Arc::new(PairwiseDistances { squared }), &[a, b], vec![(dtype, vec![Some(rows), Some(columns)])])?[0])
}
