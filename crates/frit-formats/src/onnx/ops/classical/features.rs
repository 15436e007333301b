//! Prepares features.

use frit_ir::{Binary, DType, Dim, Graph, Op, Reduction, Result, Scalar, Tensor, Unary, Value, bail, ensure};

use super::{DOMAIN, refuse_strings, vector};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::compose::Compose;
use crate::onnx::ops::normalize::{divide_unless_zero, vector_norms};

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::one("ArrayFeatureExtractor", array_feature_extractor).domain(DOMAIN),
    Operator::one("Binarizer", binarizer).domain(DOMAIN),
    Operator::one("Imputer", imputer).domain(DOMAIN),
    Operator::one("LabelEncoder", label_encoder).domain(DOMAIN).note("numbers only"),
    Operator::one("Normalizer", normalizer).domain(DOMAIN),
    Operator::one("OneHotEncoder", one_hot_encoder).domain(DOMAIN).note("numbers only"),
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
        e.sub(args[0], offset).and_then(|centred| e.mul(centred, scale)).map(|y| e.cast(y, DType::F32))
    })
}

fn normalizer(cx: &mut Context) -> Result<Value> {
    let (x, euclidean) = (cx.input(0)?, cx.choice("norm", &[("MAX", None), ("L1", Some(false)), ("L2", Some(true))])?);
    let g = &mut cx.graph;
    let (x, last) = (g.cast(x, DType::F32)?, g.rank(x).saturating_sub(1));
    let norms = match euclidean {
        Some(euclidean) => vector_norms(g, x, last, euclidean)?,
        None => g.reduce(Reduction::Max, x, &[last])?,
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
    let (stand_ins, missing): (_, Scalar) = match dtype.is_float() {
        true => (
            vector::<f32>(cx, cx.required("imputed_value_floats")?)?,
            cx.attribute_or("replaced_value_float", 0f32)?.into(),
        ),
        false => (
            vector::<i64>(cx, cx.required("imputed_value_int64s")?)?,
            cx.attribute_or("replaced_value_int64", 0i64)?.into(),
        ),
    };
    let g = &mut cx.graph;
    let (stand_ins, missing) = (g.cast(stand_ins, dtype)?, g.scalar(missing.cast(dtype))?);
    same(g, x, missing).and_then(|is_missing| g.select(is_missing, stand_ins, x))
}

/// Whether each element is each of the `keys`, along a new last axis.
fn matches(graph: &mut Graph, x: Value, keys: Value) -> Result<Value> {
    let x = graph.unsqueeze(x, graph.rank(x)).and_then(|x| graph.cast(x, graph.dtype(keys)))?;
    same(graph, x, keys)
}

fn one_hot_encoder(cx: &mut Context) -> Result<Value> {
    refuse_strings(cx, "cats_strings")?;
    let (x, keys) = (cx.input(0)?, vector::<i64>(cx, cx.required("cats_int64s")?)?);
    ensure!(cx.attribute_or("zeros", true)?, Unsupported, "attribute \"zeros\" is not supported, unless it is 1");
    matches(&mut cx.graph, x, keys).and_then(|ones| cx.graph.cast(ones, DType::F32))
}

/// The numbers in whichever attribute has a name that starts with `prefix`.
fn numbers(cx: &mut Context, prefix: &str) -> Result<Value> {
    refuse_strings(cx, &format!("{prefix}_strings"))?;
    let tensor = match (
        cx.attribute::<&[i64]>(&format!("{prefix}_int64s"))?,
        cx.attribute::<&[f32]>(&format!("{prefix}_floats"))?,
    ) {
        (Some(integers), _) => Tensor::vector(integers.to_vec()),
        (_, Some(floats)) => Tensor::vector(floats.to_vec()),
        _ => match cx.tensor_attribute(&format!("{prefix}_tensor"))? {
            Some(tensor) => tensor.reshaped(&[tensor.count()])?,
            None => bail!(Unsupported, "it has no {prefix} that are numbers"),
        },
    };
    cx.graph.constant(tensor)
}

fn label_encoder(cx: &mut Context) -> Result<Value> {
    let (x, keys, values) = (cx.input(0)?, numbers(cx, "keys")?, numbers(cx, "values")?);
    let dtype = cx.graph.dtype(values);
    let default = match cx.tensor_attribute("default_tensor")?.and_then(|tensor| tensor.scalars().next()) {
        Some(default) => default,
        None if dtype.is_float() => cx.attribute_or("default_float", -0.0f32)?.into(),
        None => cx.attribute_or("default_int64", -1i64)?.into(),
    };
    let g = &mut cx.graph;
    let (count, axis) = (g.width(keys)?, g.rank(x));
    g.require_shape(values, &[count], "the values")?;
    // The default goes in front, as the value of a key that always matches. The last match wins.
    let (front, always, default) = ([(Dim::ONE, Dim::ZERO)], g.scalar(true)?, g.scalar(default.cast(dtype))?);
    let (hits, values) =
        (matches(g, x, keys).and_then(|hits| g.pad(hits, axis, &front, always))?, g.pad(values, 0, &front, default)?);
    let found = g.apply(Op::ArgReduce { axis, largest: true, last: true }, &[hits])?;
    g.squeeze(found, &[axis]).and_then(|found| g.gather(values, found, 0))
}
