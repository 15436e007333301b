//! Tests of the importer, on models that are written as text.

mod control;
mod layers;
mod loading;
mod notation;
mod sizes;
mod strings;

use std::collections::{BTreeMap, HashSet};

use frit_ir::eval::evaluate;
use frit_ir::{Limits, Result, Scalar, Tensor};

use super::{CustomOperators, Import, Imported, Needs, OnnxModel, OnnxValue, Specialization};
use crate::file::InMemory;

fn load(bytes: Vec<u8>) -> Result<OnnxModel> {
    OnnxModel::from_memory(InMemory::share(bytes), &Default::default())
}

fn model(text: &str) -> OnnxModel {
    load(notation::encode(text)).unwrap()
}

/// The import with no pins, which must not need any.
fn import(text: &str) -> Result<Imported> {
    match load(notation::encode(text))?.import(
        &Specialization::default(),
        &CustomOperators::default(),
        &Limits::default(),
    )? {
        Import::Ready(imported) => Ok(imported),
        Import::Needs(needs) => panic!("it needs {needs:?}"),
    }
}

fn refusal(text: &str) -> String {
    import(text).unwrap_err().to_string()
}

/// Runs a model as the `frit` crate does, and also gives what had to be pinned.
fn run_values(model: &OnnxModel, values: &[OnnxValue]) -> Result<(Vec<OnnxValue>, Needs)> {
    run_noting(model, values, &mut HashSet::new())
}

/// The same, and adds the pins of each graph that it runs to `compiled`.
fn run_noting(
    model: &OnnxModel,
    values: &[OnnxValue],
    compiled: &mut HashSet<Specialization>,
) -> Result<(Vec<OnnxValue>, Needs)> {
    let inputs: Vec<_> = model.inputs().iter().map(|port| port.name.as_str()).zip(values).collect();
    let (mut search, limits) = (model.search(&inputs)?, Limits::default());
    loop {
        match model.import(search.pins(), &CustomOperators::default(), &limits) {
            Ok(Import::Needs(more)) => search.meet(&more)?,
            Ok(Import::Ready(imported)) => {
                imported.graph.verify().unwrap();
                compiled.insert(search.pins().clone());
                let run =
                    |flat: &[Tensor]| imported.assemble_outputs(evaluate(&imported.graph, flat, &limits)?, &limits);
                match imported.with_inputs(&inputs, &limits, run) {
                    Ok(outputs) => return Ok((outputs, search.needs().clone())),
                    Err(error) => search.recover(Some(&imported), error)?,
                }
            }
            Err(error) => search.recover(None, error)?,
        }
    }
}

/// Needs for just these lengths.
fn lengths(places: &[(&str, usize)]) -> Needs {
    Needs { lengths: places.iter().map(|&(name, axis)| (name.to_owned(), axis)).collect(), ..Needs::default() }
}

/// The tensors in a run's outputs as text, and what had to be pinned.
fn run(text: &str, inputs: &[Tensor]) -> (String, Needs) {
    let values: Vec<_> = inputs.iter().cloned().map(OnnxValue::from).collect();
    let (outputs, needs) = run_values(&model(text), &values).unwrap();
    let tensors: Vec<_> = outputs.iter().flat_map(OnnxValue::tensors).map(|tensor| format!("{tensor:?}")).collect();
    (tensors.join(" "), needs)
}

/// As [`run`], for a run that must need no pins.
fn run_unpinned(text: &str, inputs: &[Tensor]) -> String {
    let (outputs, needs) = run(text, inputs);
    assert_eq!(needs, Needs::default());
    outputs
}

/// The `i64` numbers 0, 1, 2, ... in this shape.
fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_fn(frit_ir::DType::I64, shape, &Limits::default(), |index| Ok(Scalar::from(index as i64))).unwrap()
}

#[test]
fn the_operator_page_is_current() {
    // Rewrite it with `UPDATE_EXPECT=1 cargo test -p frit-formats operator_page`.
    expect_test::expect_file!["../../../../../docs/operators.md"].assert_eq(&super::operator_page());
}

#[test]
fn no_operator_has_two_rows() {
    let mut names: Vec<_> = super::ops::all().map(|operator| (operator.domain, operator.name)).collect();
    names.sort_unstable();
    assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
}
