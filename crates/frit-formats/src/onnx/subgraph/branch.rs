//! Builds two-way branches: as an `If` where one graph can hold both sides, and otherwise as a guess.

use frit_ir::{DType, Error, ErrorKind, Op, Result, Value, ensure};

use super::Inner;
use crate::onnx::Needs;
use crate::onnx::context::Context;
use crate::onnx::form::Form;
use crate::onnx::item::Item;
use crate::onnx::sizes::sample;
use crate::onnx::specialization::guesses::backtracking;

/// The length that is taken for every axis, to guess which side ordinary inputs take.
const ORDINARY_LENGTH: i64 = 3840;

/// Adds the side for one value of the condition, given the operands.
pub(in crate::onnx) type Side<'a, 'm> = &'a dyn Fn(&mut Context<'m>, bool, &[Item]) -> Result<Vec<Item>>;

pub(in crate::onnx) struct Branch<'a, 'm> {
    /// A `bool` of rank zero.
    pub test: Value,
    /// What either side may read from the current scope.
    pub names: Vec<&'m str>,
    pub operands: Vec<Item>,
    pub side: Side<'a, 'm>,
}

/// A side in a graph of its own, and its results.
type Built<'m> = (Inner<'m>, Vec<Item>);

impl<'m> Branch<'_, 'm> {
    /// Adds the branch, and gives the results of the side that a run takes.
    pub fn add_to(&self, cx: &mut Context<'m>) -> Result<Vec<Item>> {
        if let Some(known) = cx.constant(self.test) {
            return (self.side)(cx, known.get(0).bits() != 0, &self.operands);
        }
        let test = cx.known_dims(self.test).map(|mut dims| dims.swap_remove(0));
        let usual = test.as_ref().is_none_or(|test| sample(test, ORDINARY_LENGTH) == Some(1));
        let may_vary = cx.scope.in_loop && test.as_ref().is_none_or(|test| test.depends_on_data());
        // A branch is often there because the other can't work for some sizes, and then only taking that one is an error.
        let is_misfit =
            |error: &Error| matches!(error.kind(), ErrorKind::Shape | ErrorKind::Input | ErrorKind::Invalid);
        let (likely, reason) = match (self.build(cx, true), self.build(cx, false)) {
            (Ok(then), Ok(otherwise)) => match joint_forms(&then, &otherwise, may_vary) {
                Ok(forms) => return add_if(cx, self.test, &forms, [then, otherwise]),
                Err(error) if error.kind() == ErrorKind::Unsupported => (usual, error),
                Err(error) => return Err(error),
            },
            (Ok(_), Err(error)) if is_misfit(&error) => (true, error),
            (Err(error), Ok(_)) if is_misfit(&error) => (false, error),
            (Err(error), _) | (_, Err(error)) if error.kind() != ErrorKind::Unsupported => return Err(error),
            (Err(error), _) | (_, Err(error)) if test.is_some() => (usual, error),
            (then, otherwise) => {
                let works = then.is_ok() || otherwise.is_ok();
                let (likely, error) = (then.is_ok(), then.and(otherwise).map(drop).expect_err("one side has failed"));
                // With its condition pinned or its loop written out, the side that is taken may do without the other.
                cx.need(cx.known.sources(self.test), "the condition");
                if !works || cx.scope.in_loop || *cx.job.needs.borrow() != Needs::default() {
                    return Err(error);
                }
                (likely, error)
            }
        };
        let number = cx.graph.cast(self.test, DType::I64)?;
        let (outcome, candidates) = (cx.dim(number)?, [likely, !likely].map(i64::from));
        let taken = cx.guess(0, &outcome, &candidates, &format!("this run takes a branch that can't be run: {reason}"));
        (self.side)(cx, taken != 0, &self.operands)
    }

    fn build(&self, cx: &mut Context<'m>, taken: bool) -> Result<Built<'m>> {
        backtracking(cx.job, &mut || {
            let mut inner = Inner::new(cx);
            inner.capture_names(cx, &self.names)?;
            let operands: Vec<_> = self.operands.iter().map(|item| inner.capture(cx, item)).collect::<Result<_>>()?;
            (self.side)(&mut inner.cx, taken, &operands).map(|items| (inner, items))
        })
    }
}

fn joint_forms((then, first): &Built, (otherwise, second): &Built, ranks_may_vary: bool) -> Result<Vec<Form>> {
    ensure!(first.len() == second.len(), Invalid, "the branches give {} and {} outputs", first.len(), second.len());
    let forms = first.iter().zip(second).map(|(a, b)| then.form(a).join(&otherwise.form(b)));
    let forms: Vec<_> = forms.collect::<Result<_>>()?;
    let is_fixed = !forms.iter().any(|form| matches!(form, Form::AnyRank(_)));
    ensure!(is_fixed || ranks_may_vary, Unsupported, "the branches give tensors of different ranks");
    Ok(forms)
}

fn add_if(cx: &mut Context, test: Value, forms: &[Form], mut sides: [Built; 2]) -> Result<Vec<Item>> {
    for (inner, items) in &mut sides {
        forms.iter().zip(items).try_for_each(|(form, item)| inner.output(form, item))?;
    }
    let [(then, _), (otherwise, _)] = sides;
    let inputs = [vec![test], then.captured].concat();
    let results = cx.declare(forms.iter().flat_map(Form::outlines).collect());
    let op = Op::If { then: then.cx.graph.into(), otherwise: otherwise.cx.graph.into(), results };
    let mut outputs = cx.graph.add(op, &inputs)?.outputs();
    forms.iter().map(|form| form.unflatten(cx, &mut outputs)).collect()
}
