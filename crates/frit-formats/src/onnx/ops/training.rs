//! Losses, and the update steps of optimizers.

use frit_ir::{Binary, DType, Graph, Op, Reduction, Result, Unary, Value, ensure};

use super::Operator;
use crate::onnx::context::Context;
use frit_nn::compose::Compose;

const TRAINING: &str = "ai.onnx.preview.training";

pub(super) const OPERATORS: &[Operator] = &[
    Operator::many("Adagrad", adagrad).domain(TRAINING),
    Operator::many("Adam", adam).domain(TRAINING),
    Operator::many("Momentum", momentum).domain(TRAINING),
    Operator::one("NegativeLogLikelihoodLoss", |cx| likelihood_loss(cx, cx.input(0)?)),
    Operator::many("SoftmaxCrossEntropyLoss", cross_entropy_loss),
];

fn cross_entropy_loss(cx: &mut Context) -> Result<Vec<Value>> {
    let (scores, g) = (cx.input(0)?, &mut cx.graph);
    let logarithms = g.widen(scores).and_then(|scores| g.apply(Op::Softmax { axis: 1, log: true }, &[scores]))?;
    Ok(vec![likelihood_loss(cx, logarithms)?, cx.graph.cast(logarithms, cx.graph.dtype(scores))?])
}

fn likelihood_loss(cx: &mut Context, logarithms: Value) -> Result<Value> {
    let (dtype, labels, weights) = (cx.graph.dtype(cx.input(0)?), cx.input(1)?, cx.optional(2)?);
    let reductions = [("mean", Some(Reduction::Mean)), ("sum", Some(Reduction::Sum)), ("none", None)];
    let (reduction, ignored) = (cx.choice("reduction", &reductions)?, cx.attribute::<i64>("ignore_index")?);
    let g = &mut cx.graph;
    let (logarithms, mut labels) = (g.widen(logarithms)?, g.cast(labels, DType::I64)?);
    let (classes, mut shape) = (g.ty(logarithms).axis(1)?.clone(), g.shape(logarithms).to_vec());
    shape.remove(1);
    g.require_shape(labels, &shape, "the labels")?;
    let is_ignored = match ignored {
        Some(label) => g.scalar(label).and_then(|label| g.binary(Binary::Eq, labels, label))?,
        None => g.fill(false, &shape)?,
    };
    let unless_ignored = |g: &mut Graph, x: Value| g.map(&[is_ignored, x], |e, args| e.select(args[0], 0.0, args[1]));
    labels = unless_ignored(g, labels)?;
    let weights = match weights {
        Some(weights) => {
            g.require_shape(weights, &[classes], "the weights").and_then(|()| g.gather(weights, labels, 0))?
        }
        None => g.scalar(1.0f32)?,
    };
    let weights = g.cast(weights, g.dtype(logarithms)).and_then(|weights| unless_ignored(g, weights))?;
    let chosen = g.unsqueeze(labels, 1).and_then(|labels| g.apply(Op::GatherElements(1), &[logarithms, labels]))?;
    let surprise = g.squeeze(chosen, &[1]).and_then(|chosen| g.unary(Unary::Neg, chosen))?;
    let losses = unless_ignored(g, surprise).and_then(|surprise| g.binary(Binary::Mul, surprise, weights))?;
    let mut total =
        |x: Value| g.reduce(Reduction::Sum, x, &Vec::from_iter(0..shape.len())).and_then(|sum| g.reshape(sum, &[]));
    let (sum, weight) = (total(losses)?, total(weights)?);
    let loss = match reduction {
        None => losses,
        Some(Reduction::Sum) => sum,
        Some(_) => g.binary(Binary::Div, sum, weight)?,
    };
    g.cast(loss, dtype)
}

/// What an optimizer knows when it updates one tensor. All have that tensor's type.
struct Update {
    rate: Value,
    /// The number of updates so far.
    count: Value,
    x: Value,
    /// With the pull of the regularizer.
    gradient: Value,
}

/// Applies `rule` to each tensor and its `N` running values, which gives the new tensor and the new running values.
fn optimize<const N: usize>(
    cx: &mut Context,
    rule: impl Fn(&mut Graph, Update, [Value; N]) -> Result<(Value, [Value; N])>,
) -> Result<Vec<Value>> {
    let (rate, count) =
        (cx.input(0).and_then(|rate| cx.single(rate))?, cx.input(1).and_then(|count| cx.single(count))?);
    let (inputs, pull) = (cx.inputs()?.split_off(2), cx.attribute_or("norm_coefficient", 0.0)?);
    ensure!(inputs.len() % (N + 2) == 0, Invalid, "each tensor needs a gradient and {N} running values");
    let (g, tensors) = (&mut cx.graph, inputs.len() / (N + 2));
    let mut outputs = inputs[..tensors * (N + 1)].to_vec();
    for (at, &x) in inputs[..tensors].iter().enumerate() {
        let gradient = blend(g, (pull, x), (1.0, inputs[tensors + at]))?;
        let update = Update { rate: g.cast(rate, g.dtype(x))?, count: g.cast(count, g.dtype(x))?, x, gradient };
        let (x, running) = rule(g, update, std::array::from_fn(|kind| inputs[(kind + 2) * tensors + at]))?;
        [x].into_iter().chain(running).enumerate().for_each(|(kind, value)| outputs[kind * tensors + at] = value);
    }
    Ok(outputs)
}

/// The sum of two weighted tensors.
fn blend(graph: &mut Graph, a: (f64, Value), b: (f64, Value)) -> Result<Value> {
    let (a, b) = (graph.with_number(Binary::Mul, a.1, a.0)?, graph.with_number(Binary::Mul, b.1, b.0)?);
    graph.binary(Binary::Add, a, b)
}

/// `x - rate * direction / (sqrt(energy) + epsilon)`.
fn descend(graph: &mut Graph, [x, rate, direction, energy]: [Value; 4], epsilon: f64) -> Result<Value> {
    graph.map(&[x, rate, direction, energy], |e, args| {
        let divisor = e.unary(Unary::Sqrt, args[3]).and_then(|root| e.add(root, epsilon))?;
        let step = e.mul(args[1], args[2]).and_then(|step| e.div(step, divisor))?;
        e.sub(args[0], step)
    })
}

fn adagrad(cx: &mut Context) -> Result<Vec<Value>> {
    let (decay, epsilon) = (cx.attribute_or("decay_factor", 0.0f64)?, cx.attribute_or("epsilon", 1e-6)?);
    optimize(cx, |g, Update { rate, count, x, gradient }, [energy]| {
        let rate = g.map(&[rate, count], |e, args| {
            let divisor = e.mul(args[1], decay).and_then(|decayed| e.add(decayed, 1.0))?;
            e.div(args[0], divisor)
        })?;
        let energy =
            g.binary(Binary::Mul, gradient, gradient).and_then(|square| g.binary(Binary::Add, energy, square))?;
        Ok((descend(g, [x, rate, gradient, energy], epsilon)?, [energy]))
    })
}

fn adam(cx: &mut Context) -> Result<Vec<Value>> {
    let (alpha, beta) = (cx.attribute_or("alpha", 0.9f64)?, cx.attribute_or("beta", 0.999f64)?);
    let (epsilon, shrink) = (cx.attribute_or("epsilon", 1e-6)?, cx.attribute_or("norm_coefficient_post", 0.0f64)?);
    optimize(cx, |g, Update { rate, count, x, gradient }, [velocity, energy]| {
        let square = g.binary(Binary::Mul, gradient, gradient)?;
        let velocity = blend(g, (alpha, velocity), (1.0 - alpha, gradient))?;
        let energy = blend(g, (beta, energy), (1.0 - beta, square))?;
        let rate = g.map(&[rate, count], |e, args| {
            let mut filled = |decay: f64| e.binary(Binary::Pow, decay, args[1]).and_then(|empty| e.sub(1.0, empty));
            let (of_velocity, of_energy) = (filled(alpha)?, filled(beta)?);
            let correction = e.unary(Unary::Sqrt, of_energy).and_then(|root| e.div(root, of_velocity))?;
            let correction = e.lt(0.0, args[1]).and_then(|has_begun| e.select(has_begun, correction, 1.0))?;
            e.mul(args[0], correction)
        })?;
        let x = descend(g, [x, rate, velocity, energy], epsilon)?;
        Ok((g.with_number(Binary::Mul, x, 1.0 - shrink)?, [velocity, energy]))
    })
}

fn momentum(cx: &mut Context) -> Result<Vec<Value>> {
    let (alpha, beta) = (cx.required::<f64>("alpha")?, cx.required::<f64>("beta")?);
    let looks_ahead = cx.choice("mode", &[("standard", false), ("nesterov", true)])?;
    optimize(cx, |g, Update { rate, count, x, gradient }, [velocity]| {
        let push = g.map(&[gradient, count], |e, args| {
            let (damped, has_begun) = (e.mul(args[0], beta)?, e.lt(0.0, args[1])?);
            e.select(has_begun, damped, args[0])
        })?;
        let velocity = blend(g, (alpha, velocity), (1.0, push))?;
        let direction = if looks_ahead { blend(g, (alpha, velocity), (1.0, gradient))? } else { velocity };
        let step = g.binary(Binary::Mul, rate, direction)?;
        Ok((g.binary(Binary::Sub, x, step)?, [velocity]))
    })
}
