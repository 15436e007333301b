//! Support vector machines. One with no support vectors is a linear model.

use std::sync::Arc;

use frit_ir::{DType, Dim, Result, Tensor, Value, bail, ensure};

use super::models::{Transform, classify, linear_scores, samples, with_complement};
use super::{DOMAIN, ON_HOST, one_list};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::compose::Compose;
use frit_ops::distance::Points;
use frit_ops::svm::{Classifier, Kernel, Regressor};

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::many("SVMClassifier", classifier).domain(DOMAIN).note(ON_HOST),
    Operator::one("SVMRegressor", regressor).domain(DOMAIN).note(ON_HOST),
];

fn kernel(cx: &Context) -> Result<Kernel> {
    let [gamma, offset, degree] = match cx.attribute_or::<&[f32]>("kernel_params", &[])? {
        [] => [0.0; 3],
        &[gamma, offset, degree] => [gamma, offset, degree].map(f64::from),
        other => bail!(Invalid, "attribute \"kernel_params\" has {} values, but must have 3", other.len()),
    };
    let kernels = [
        ("LINEAR", Kernel::Linear),
        ("POLY", Kernel::Polynomial { gamma, offset, degree }),
        ("RBF", Kernel::Rbf { gamma }),
        ("SIGMOID", Kernel::Sigmoid { gamma, offset }),
    ];
    cx.choice("kernel_type", &kernels)
}

/// A list of `count` floats.
fn floats(cx: &Context, name: &str, count: usize) -> Result<Vec<f64>> {
    let values = cx.attribute_or::<&[f32]>(name, &[])?;
    ensure!(values.len() == count, Invalid, "attribute {name:?} has {} values, but must have {count}", values.len());
    Ok(values.iter().copied().map(f64::from).collect())
}

/// The node's `count` support vectors, if it has any.
fn support_vectors(cx: &Context, count: usize) -> Result<Option<Points>> {
    let values = cx.attribute_or::<&[f32]>("support_vectors", &[])?;
    let Some(dimension) = values.len().checked_div(count) else { return Ok(None) };
    let fits = dimension > 0 && values.len().is_multiple_of(count);
    ensure!(fits, Invalid, "{} numbers can't make up {count} support vectors", values.len());
    Points::new(&Tensor::new(&[count, dimension], values.to_vec())?, cx.limits()).map(Some)
}

/// The samples, which must be as long as the vectors, and their number.
fn samples_like(cx: &mut Context, vectors: &Points) -> Result<(Value, Dim)> {
    let x = samples(cx)?;
    let rows = cx.graph.shape(x)[0].clone();
    cx.graph.require_shape(x, &[rows.clone(), vectors.dimension.into()], "the input").map(|()| (x, rows))
}

fn regressor(cx: &mut Context) -> Result<Value> {
    let (kernel, intercept) = (kernel(cx)?, floats(cx, "rho", 1)?[0]);
    let mut scores = match support_vectors(cx, cx.attribute_or("n_supports", 0)?)? {
        None => linear_scores(cx, 1, &[intercept as f32])?,
        Some(vectors) => {
            let ((x, rows), coefficients) = (samples_like(cx, &vectors)?, floats(cx, "coefficients", vectors.count)?);
            let machine = Regressor { kernel, vectors, coefficients, intercept };
            cx.host(Arc::new(machine), &[x], vec![(DType::F32, vec![Some(rows), Some(Dim::ONE)])])?[0]
        }
    };
    if cx.attribute_or("one_class", false)? {
        scores =
            cx.graph.map(&[scores], |e, x| e.lt(0.0, x[0]).and_then(|is_inside| e.select(is_inside, 1.0, -1.0)))?;
    }
    Transform::of(cx)?.apply(&mut cx.graph, scores)
}

fn classifier(cx: &mut Context) -> Result<Vec<Value>> {
    let (kernel, labels) = (kernel(cx)?, one_list(cx, &["classlabels_ints", "classlabels_strings"])?);
    let (count, mut total) = (labels.count(), 0usize);
    let next_range = |size| {
        let start = total;
        total = total.saturating_add(size);
        start..total
    };
    let classes: Vec<_> = cx.attribute_or("vectors_per_class", Vec::new())?.into_iter().map(next_range).collect();
    let (slopes, offsets) = (cx.attribute_or::<&[f32]>("prob_a", &[])?, cx.attribute_or::<&[f32]>("prob_b", &[])?);
    let Some(vectors) = support_vectors(cx, total)? else {
        let intercept = cx.attribute_or::<&[f32]>("rho", &[])?.first().copied().unwrap_or(0.0);
        return linear_scores(cx, count, &vec![intercept; count]).and_then(|scores| classify(cx, scores, labels, 0.0));
    };
    ensure!(classes.len() == count, Invalid, "there are {count} labels, but vectors for {} classes", classes.len());
    let pairs = count * (count - 1) / 2;
    let sigmoids = match (slopes, offsets) {
        ([], []) => None,
        _ => Some(floats(cx, "prob_a", pairs)?.into_iter().zip(floats(cx, "prob_b", pairs)?).collect()),
    };
    let (coefficients, intercepts) = (floats(cx, "coefficients", (count - 1) * total)?, floats(cx, "rho", pairs)?);
    let (x, rows) = samples_like(cx, &vectors)?;
    let machine = Classifier { kernel, vectors, classes, coefficients, intercepts, sigmoids };
    let (width, transform) = (machine.width(), Transform::of(cx)?);
    let outputs = vec![(DType::I64, vec![Some(rows.clone())]), (DType::F32, vec![Some(rows), Some(width.into())])];
    let (found, g) = (cx.host(Arc::new(machine), &[x], outputs)?, &mut cx.graph);
    let scores = if count == 2 && width == 1 { with_complement(g, found[1], 0.0)? } else { found[1] };
    Ok(vec![g.constant(labels).and_then(|labels| g.gather(labels, found[0], 0))?, transform.apply(g, scores)?])
}
