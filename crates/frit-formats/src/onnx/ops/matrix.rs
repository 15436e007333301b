//! Matmuls and Einstein sums.

use frit_ir::{Binary, DType, Dim, Op, Reduction, Result, Value, bail, ensure, error};

use super::Operator;
use super::arithmetic::formula;
use crate::onnx::context::Context;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::one("Einsum", einsum),
    Operator::one("Gemm", gemm),
    Operator::one("MatMul", |cx| cx.graph.matmul(cx.input(0)?, cx.input(1)?)),
];

fn gemm(cx: &mut Context) -> Result<Value> {
    let (mut a, mut b) = (cx.input(0)?, cx.input(1)?);
    let rank = cx.graph.rank(a);
    ensure!(rank >= 1 && cx.graph.rank(b) == 2, Invalid, "the inputs must be matrices");
    if cx.attribute_or("transA", false)? && rank >= 2 {
        a = cx.graph.move_axis(a, rank - 1, rank - 2)?;
    }
    if cx.attribute_or("transB", false)? {
        b = cx.graph.transpose(b, &[1, 0])?;
    }
    let product = cx.graph.matmul(a, b)?;
    let shape = cx.graph.shape(product).to_vec();
    let product = scaled(cx, product, cx.attribute_or("alpha", 1.0)?)?;
    let beta = cx.attribute_or("beta", 1.0)?;
    let Some(addend) = cx.optional(2)?.filter(|_| beta != 0.0) else { return Ok(product) };
    let addend = scaled(cx, addend, beta)?;
    let sum = cx.graph.binary(Binary::Add, product, addend)?;
    // Only the addend may broadcast.
    cx.graph.reshape(sum, &shape)
}

fn scaled(cx: &mut Context, x: Value, factor: f64) -> Result<Value> {
    if factor == 1.0 {
        return Ok(x);
    }
    formula(cx, &[x], |e, args| {
        let x =
            if e.dtype(args[0]).is_integer() && factor.fract() != 0.0 { e.cast(args[0], DType::F64) } else { args[0] };
        e.mul(x, factor)
    })
}

/// What an axis is called in an equation. Those of an ellipsis are numbered from the back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Ellipsis(usize),
    Letter(char),
}

/// A tensor whose axes have different labels.
struct Term {
    value: Value,
    labels: Vec<Label>,
}

/// The labels in `text`, with `spare(letters)` axes for its ellipsis.
fn parse_term(text: &str, spare: impl Fn(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    let letters = |text: &str| {
        let letter = |c: char| c.is_ascii_alphabetic().then_some(Label::Letter(c));
        text.chars().map(letter).collect::<Option<Vec<_>>>().ok_or_else(|| error!(Invalid, "{text:?} is not a term"))
    };
    let (before, after) = (letters(before)?, letters(after)?);
    let count = if text.contains("...") { spare(before.len() + after.len()) } else { 0 };
    Ok([before, (0..count).rev().map(Label::Ellipsis).collect(), after].concat())
}

/// The labels of each input and of the output.
fn parse_equation(equation: &str, ranks: &[usize]) -> Result<(Vec<Vec<Label>>, Vec<Label>)> {
    let equation: String = equation.split_whitespace().collect();
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    ensure!(left.split(',').count() == ranks.len(), Invalid, "{equation:?} is not for {} inputs", ranks.len());
    let mut inputs = Vec::new();
    for (text, &rank) in left.split(',').zip(ranks) {
        let labels = parse_term(text, |letters| rank.saturating_sub(letters))?;
        ensure!(labels.len() == rank, Invalid, "the term {text:?} does not fit rank {rank}");
        inputs.push(labels);
    }
    let mut all = inputs.concat();
    all.sort_unstable();
    let runs = || all.chunk_by(PartialEq::eq);
    let spare = runs().filter(|run| matches!(run[0], Label::Ellipsis(_))).count();
    let output = match right {
        Some(text) => parse_term(text, |_| spare)?,
        None => {
            let single = runs().filter(|run| run.len() == 1 && matches!(run[0], Label::Letter(_))).map(|run| run[0]);
            (0..spare).rev().map(Label::Ellipsis).chain(single).collect()
        }
    };
    let is_valid = |(index, label): (usize, &Label)| all.contains(label) && !output[..index].contains(label);
    ensure!(
        output.iter().enumerate().all(is_valid),
        Invalid,
        "the output of {equation:?} has a new or repeated letter"
    );
    Ok((inputs, output))
}

fn einsum(cx: &mut Context) -> Result<Value> {
    let values = cx.inputs()?;
    ensure!(values.len() <= 64, Unsupported, "there are more than 64 inputs");
    let ranks: Vec<_> = values.iter().map(|&value| cx.graph.rank(value)).collect();
    let (inputs, output) = parse_equation(cx.required("equation")?, &ranks)?;
    let mut so_far: Option<Term> = None;
    for (index, (&value, labels)) in values.iter().zip(&inputs).enumerate() {
        let term = Term::new(cx, value, labels)?;
        let later = [&inputs[index + 1..].concat(), &output[..]].concat();
        so_far = Some(match so_far {
            Some(left) => left.contract(cx, term, &later)?,
            None => term,
        });
    }
    let Some(result) = so_far else { bail!(Invalid, "there are no inputs") };
    let groups: Vec<_> = output.chunks(1).collect();
    result.keep_only(cx, &output)?.arrange(cx, &groups)
}

impl Term {
    /// Drops the axes of length 1, which is how they broadcast, and takes the diagonal where a label repeats.
    fn new(cx: &mut Context, value: Value, labels: &[Label]) -> Result<Self> {
        let mut term = Self { value, labels: labels.to_vec() };
        for axis in (0..labels.len()).rev() {
            let ty = cx.graph.ty(term.value).clone();
            if ty.shape[axis] != 1 {
                let Some(twin) = labels[..axis].iter().position(|label| *label == labels[axis]) else { continue };
                cx.graph.require_equal(&ty.shape[twin], &ty.shape[axis], "a diagonal's two axes differ")?;
                let positions = cx.graph.iota(&ty.shape[twin], twin, ty.rank())?;
                let positions = cx.graph.broadcast(positions, &ty.with_axis(axis, 1).shape)?;
                term.value = cx.graph.apply(Op::GatherElements(axis), &[term.value, positions])?;
            }
            term.value = cx.graph.squeeze(term.value, &[axis])?;
            term.labels.remove(axis);
        }
        Ok(term)
    }

    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|own| own == label)
    }

    fn lengths(&self, cx: &Context, labels: &[Label]) -> Vec<Dim> {
        labels
            .iter()
            .filter_map(|label| self.axis(label))
            .map(|axis| cx.graph.shape(self.value)[axis].clone())
            .collect()
    }

    /// Sums over all other labels.
    fn keep_only(mut self, cx: &mut Context, kept: &[Label]) -> Result<Self> {
        let axes: Vec<_> = (0..self.labels.len()).filter(|&axis| !kept.contains(&self.labels[axis])).collect();
        let sum = cx.graph.reduce(Reduction::Sum, self.value, &axes)?;
        self.labels.retain(|label| kept.contains(label));
        Ok(Self { value: cx.graph.squeeze(sum, &axes)?, labels: self.labels })
    }

    /// With one axis for each group of labels, which between them have all of its own.
    fn arrange(&self, cx: &mut Context, groups: &[&[Label]]) -> Result<Value> {
        let order: Vec<_> = groups.iter().copied().flatten().filter_map(|label| self.axis(label)).collect();
        let shape: Vec<_> = groups.iter().map(|group| Dim::product(&self.lengths(cx, group))).collect();
        let ordered = cx.graph.transpose(self.value, &order)?;
        cx.graph.reshape(ordered, &shape)
    }

    /// The product, summed over the labels that are not needed `later`.
    fn contract(self, cx: &mut Context, other: Self, later: &[Label]) -> Result<Self> {
        let left = self.keep_only(cx, &[&other.labels, later].concat())?;
        let right = other.keep_only(cx, &[&left.labels, later].concat())?;
        let (shared, rows): (Vec<_>, Vec<_>) = left.labels.iter().partition(|label| right.labels.contains(label));
        let (batch, summed): (Vec<_>, Vec<_>) = shared.iter().partition(|label| later.contains(label));
        let columns: Vec<_> = right.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        for (a, b) in left.lengths(cx, &shared).iter().zip(right.lengths(cx, &shared)) {
            cx.graph.require_equal(a, &b, "axes with the same letter differ in length")?;
        }
        let leading: Vec<_> = batch.chunks(1).collect();
        let a = left.arrange(cx, &[&leading[..], &[&rows, &summed]].concat())?;
        let b = right.arrange(cx, &[&leading[..], &[&summed, &columns]].concat())?;
        let product = if summed.is_empty() { cx.graph.binary(Binary::Mul, a, b)? } else { cx.graph.matmul(a, b)? };
        let shape = [left.lengths(cx, &batch), left.lengths(cx, &rows), right.lengths(cx, &columns)].concat();
        Ok(Self { value: cx.graph.reshape(product, &shape)?, labels: [batch, rows, columns].concat() })
    }
}
