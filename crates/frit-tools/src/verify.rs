//! Runs cases in the ONNX test layout: `CASE/model.onnx` and `CASE/test_data_set_N/{input,output}_K.pb`.

use std::path::{Path, PathBuf};

use frit_ir::{Context, ErrorKind, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::compare::{Tolerance, difference};
use crate::feed::{Feed, entries, numbered, numbered_files, read_proto};
use crate::runner::{Runner, Settings};

const MODEL: &str = "model.onnx";
const DATA_SET: &str = "test_data_set_";

/// How a case ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// Every output of every data set is right.
    Passed,
    /// It ran, and an output is not the expected one.
    Wrong,
    /// Frit gave an error.
    Refused,
    /// Frit broke one of its own rules, or the process died.
    Crashed,
}

/// The result of one case.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// The name of its folder.
    pub case: String,
    /// How it ended.
    pub status: Status,
    /// Why, unless it passed.
    pub message: String,
}

impl Outcome {
    /// The outcome of the case in `folder`.
    pub fn new(folder: &Path, status: Status, message: String) -> Self {
        let case = folder.file_name().unwrap_or(folder.as_os_str()).to_string_lossy().into_owned();
        Self { case, status, message }
    }
}

/// The cases that `paths` name: each is one, or a folder of them.
pub fn find_cases(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    // One that has lost its model must fail, and not be overlooked.
    let is_case = |path: &PathBuf| path.join(MODEL).exists() || path.join(format!("{DATA_SET}0")).exists();
    let mut cases = Vec::new();
    for path in paths {
        let found =
            if is_case(path) { vec![path.clone()] } else { entries(path)?.into_iter().filter(is_case).collect() };
        ensure!(!found.is_empty(), Invalid, "{} holds no {MODEL}, and no folder that does", path.display());
        cases.extend(found);
    }
    Ok(cases)
}

/// The model of a case, with its first data set if it has one. Any other path stands for itself.
pub fn model_and_inputs(path: &Path) -> (PathBuf, Option<PathBuf>) {
    match path.join(MODEL) {
        model if model.exists() => (model, Some(path.join(format!("{DATA_SET}0"))).filter(|set| set.exists())),
        _ => (path.to_owned(), None),
    }
}

/// Runs all the data sets of a case on one session.
pub fn verify(case: &Path, settings: &Settings, tolerance: Tolerance) -> Outcome {
    let (status, message) = match first_difference(case, settings, tolerance) {
        Ok(None) => (Status::Passed, String::new()),
        Ok(Some(difference)) => (Status::Wrong, difference),
        Err(error) if error.kind() == ErrorKind::Internal => (Status::Crashed, error.to_string()),
        Err(error) => (Status::Refused, error.to_string()),
    };
    Outcome::new(case, status, message)
}

fn first_difference(case: &Path, settings: &Settings, tolerance: Tolerance) -> Result<Option<String>> {
    let mut model = Runner::open(&case.join(MODEL), settings)?;
    let sets = numbered(case, DATA_SET, "")?;
    ensure!(!sets.is_empty(), Invalid, "there is no {DATA_SET}0");
    for (number, folder) in sets {
        if let Some(found) = run_set(&mut model, &folder, tolerance).context(|| format!("set {number}"))? {
            return Ok(Some(format!("set {number}: {found}")));
        }
    }
    Ok(None)
}

/// A file goes by the name in it, or else by its number: the cases of older tools hold names that the model lacks.
fn run_set(model: &mut Runner, folder: &Path, tolerance: Tolerance) -> Result<Option<String>> {
    let mut feed = Feed::default();
    for (position, file) in numbered_files(folder, "input")? {
        let (name, value) = read_proto(&file, model.inputs().get(position), |name| model.input(name))?;
        let Some(port) = model.input(&name).or(model.inputs().get(position)) else {
            bail!(Input, "the model has no input for input_{position}.pb")
        };
        feed.set(model, port, value)?;
    }
    feed.require_all(model)?;
    let outputs = model.run(&feed)?;

    let (ports, files) = (model.outputs(), numbered_files(folder, "output")?);
    ensure!(!files.is_empty(), Invalid, "there is no output_0.pb to compare with");
    let named = |name: &str| ports.iter().position(|port| port.name == name);
    for (position, file) in files {
        let (name, expected) = read_proto(&file, ports.get(position), |name| named(name).map(|at| &ports[at]))?;
        let position = named(&name).unwrap_or(position);
        ensure!(position < outputs.len(), Invalid, "the model has no output for output_{position}.pb");
        if let Some(found) = difference(&outputs[position], &expected, tolerance) {
            return Ok(Some(format!("output {:?}: {found}", ports[position].name)));
        }
    }
    Ok(None)
}
