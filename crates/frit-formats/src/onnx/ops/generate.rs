//! Operators whose elements are given, or follow from their positions.

use frit_ir::{Binary, DType, Dim, Op, Result, Scalar, Tensor, Unary, Value, bail, ensure, error};

use super::Operator;
use super::arithmetic::{formula, working_type};
use crate::onnx::context::Context;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::one("Constant", constant),
    Operator::one("ConstantOfShape", constant_of_shape),
    Operator::one("EyeLike", eye_like),
    Operator::one("OneHot", one_hot),
    Operator::one("Range", range),
    Operator::one("Trilu", trilu),
];

fn constant(cx: &mut Context) -> Result<Value> {
    let tensor = match cx.call.attributes.first().map(|attribute| attribute.0) {
        Some(name @ ("value" | "sparse_value")) => cx.tensor_attribute(name)?,
        Some(name @ "value_float") => cx.attribute::<f32>(name)?.map(Tensor::scalar),
        Some(name @ "value_int") => cx.attribute::<i64>(name)?.map(Tensor::scalar),
        Some(name @ "value_floats") => cx.attribute::<&[f32]>(name)?.map(|values| Tensor::vector(values.to_vec())),
        Some(name @ "value_ints") => cx.attribute::<&[i64]>(name)?.map(|values| Tensor::vector(values.to_vec())),
        Some(name @ "value_string") => Some(Tensor::from_strings(&[], [cx.required::<&str>(name)?], cx.limits())?),
        Some(name @ "value_strings") => {
            let strings: &[String] = cx.required(name)?;
            Some(Tensor::from_strings(&[strings.len()], strings, cx.limits())?)
        }
        _ => cx.tensor_attribute("value")?,
    };
    cx.graph.constant(tensor.ok_or_else(|| error!(Invalid, "it has no value"))?)
}

fn constant_of_shape(cx: &mut Context) -> Result<Value> {
    let value = cx.tensor_attribute("value")?.unwrap_or_else(|| Tensor::scalar(0f32));
    ensure!(value.count() == 1, Invalid, "the value has {} elements, but must have one", value.count());
    let shape = cx.lengths(cx.input(0)?)?;
    let value = cx.graph.constant(value.reshaped(&[])?)?;
    cx.graph.broadcast(value, &shape)
}

pub(super) fn range(cx: &mut Context) -> Result<Value> {
    let (start, limit) = (cx.single(cx.input(0)?)?, cx.single(cx.input(1)?)?);
    let dtype = cx.graph.dtype(start);
    // Only ONNX Runtime's own Range may leave it out.
    let delta = match cx.optional(2)? {
        Some(delta) => cx.single(delta)?,
        None => cx.graph.scalar(Scalar::from_i128(dtype, 1))?,
    };
    let [first, step] = [start, delta].map(|value| cx.constant(value).map(|tensor| tensor.get(0).to_f64()));
    ensure!(step != Some(0.0), Invalid, "the step is zero");
    let count = if dtype.is_integer() {
        let (distance, step) = (cx.dim(limit)? - cx.dim(start)?, cx.dim(delta)?);
        if Dim::ONE.is_at_most(&step) { distance.div_ceil(step) } else { -(-distance).div_floor(step) }
    } else {
        let count = cx.graph.map(&[start, limit, delta], |e, args| {
            let [start, limit] = [args[0], args[1]].map(|arg| e.cast(arg, working_type(dtype)));
            let distance = e.sub(limit, start)?;
            let [distance, step] = [distance, args[2]].map(|arg| e.cast(arg, DType::F64));
            let steps = e.div(distance, step)?;
            let whole = e.unary(Unary::Ceil, steps)?;
            Ok(e.cast(whole, DType::I64))
        })?;
        cx.dim(count)?
    };
    let count = if cx.is_negative(&count)? == Some(false) { count } else { count.maximum(0) };
    let count = cx.as_length(count)?;
    let positions = cx.graph.apply(Op::Iota(count), &[])?;
    if (first, step) == (Some(0.0), Some(1.0)) {
        return cx.graph.cast(positions, dtype);
    }
    formula(cx, &[start, delta, positions], |e, args| {
        let position = e.cast(args[2], working_type(dtype));
        let offset = e.mul(position, args[1])?;
        e.add(args[0], offset)
    })
}

/// For each element of the matrices in the last two axes of `x`, its column minus its row.
fn diagonals(cx: &mut Context, x: Value) -> Result<Value> {
    let [.., rows, columns] = &cx.graph.shape(x).to_vec()[..] else { bail!(Invalid, "the input must be a matrix") };
    let (row, column) = (cx.graph.iota(rows, 0, 2)?, cx.graph.iota(columns, 1, 2)?);
    cx.graph.binary(Binary::Sub, column, row)
}

fn eye_like(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0)?;
    ensure!(cx.graph.rank(x) == 2, Invalid, "the input must be a matrix");
    let (dtype, chosen) = (cx.attribute_or("dtype", cx.graph.dtype(x))?, cx.attribute_or("k", 0i64)?);
    let diagonal = diagonals(cx, x)?;
    cx.graph.map(&[diagonal], |e, args| {
        let chosen = e.constant(chosen);
        e.eq(args[0], chosen).map(|is_on| e.cast(is_on, dtype))
    })
}

pub(super) fn trilu(cx: &mut Context) -> Result<Value> {
    let (x, upper) = (cx.input(0)?, cx.attribute_or("upper", true)?);
    let edge = match cx.optional(1)? {
        Some(edge) => cx.single(edge)?,
        None => cx.graph.scalar(0i64)?,
    };
    let diagonal = diagonals(cx, x)?;
    cx.graph.map(&[x, diagonal, edge], |e, args| {
        let is_kept = if upper { e.le(args[2], args[1])? } else { e.le(args[1], args[2])? };
        let zero = e.constant(Scalar::from_bits(e.dtype(args[0]), 0));
        e.select(is_kept, args[0], zero)
    })
}

fn one_hot(cx: &mut Context) -> Result<Value> {
    let (indices, depth) = (cx.graph.cast(cx.input(0)?, DType::I64)?, cx.graph.cast(cx.input(1)?, DType::I64)?);
    let rank = cx.graph.rank(indices) + 1;
    let axis = cx.axis(-1, rank)?;
    let depth = cx.dim(depth)?;
    let depth = cx.as_length(depth)?;
    let values = cx.graph.reshape(cx.input(2)?, &[2.into()])?;
    let (off, on) = (cx.graph.slice(values, 0, 0, 1)?, cx.graph.slice(values, 0, 1, 1)?);
    let (indices, classes) = (cx.graph.unsqueeze(indices, axis)?, cx.graph.iota(&depth, axis, rank)?);
    let depth = cx.graph.size(&depth)?;
    cx.graph.map(&[indices, classes, depth, on, off], |e, args| {
        let from_back = e.sub(args[1], args[2])?;
        let (is_class, is_class_from_back) = (e.eq(args[0], args[1])?, e.eq(args[0], from_back)?);
        let is_on = e.binary(Binary::Or, is_class, is_class_from_back)?;
        e.select(is_on, args[3], args[4])
    })
}
