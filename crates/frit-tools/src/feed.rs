//! Gathers a run's inputs from files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use frit_formats::file::{self, copy_to_huge_pages};
use frit_formats::matrix_market::Matrix;
use frit_formats::onnx::{Axis, read_value};
use frit_formats::tensors;
use frit_ir::{Context, DType, Result, Tensor, bail, ensure};

use crate::convert::convert;
use crate::runner::Runner;
use crate::{Port, Value, ValueType};

/// From this size on, an input that is copied gets huge pages, as NumPy's arrays do.
const LARGE_BYTES: usize = 4 << 20;
const CACHE_LINE: usize = 64;

/// The inputs of one run.
#[derive(Debug, Default)]
pub struct Feed {
    /// Each input's name and value.
    pub values: Vec<(String, Value)>,
    /// What the user should know about how they were read.
    pub notes: Vec<String>,
}

impl Feed {
    /// The value of the input called `name`, if it has one.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.values.iter().find(|(known, _)| known == name).map(|(_, value)| value)
    }

    /// Adds a folder of `input_K.pb`, or a file of named tensors. Those that the model has no input for are skipped.
    pub fn add_all(&mut self, model: &Runner, path: &Path) -> Result<()> {
        let values = if path.is_dir() {
            let files = numbered_files(path, "input")?;
            ensure!(!files.is_empty() || model.inputs().is_empty(), Input, "{} holds no input_0.pb", path.display());
            let read = |(position, file): (usize, PathBuf)| {
                let port = model.inputs().get(position);
                let (name, value) = read_proto(&file, port, |name| model.input(name))?;
                let unnamed = || port.map_or_else(|| format!("input_{position}.pb"), |port| port.name.clone());
                Ok((if name.is_empty() { unnamed() } else { name }, value))
            };
            files.into_iter().map(read).collect::<Result<_>>()?
        } else {
            read_file(model, path, model.inputs().first())?
        };
        for (name, value) in values {
            match model.input(&name) {
                Some(port) => self.set(model, port, value)?,
                None if name.is_empty() => self.set(model, only_input(model, path)?, value)?,
                None => self.notes.push(format!("skipped {name:?}: the model has no such input")),
            }
        }
        Ok(())
    }

    /// Adds one input from a file, in place of any value that it had. A model with one input needs no name.
    pub fn add_one(&mut self, model: &Runner, name: Option<&str>, path: &Path) -> Result<()> {
        let port = match name {
            None => only_input(model, path)?,
            Some(name) => match model.input(name) {
                Some(port) => port,
                None => bail!(Input, "the model has no input {name:?}: it takes {}", describe(model.inputs())),
            },
        };
        let mut values = read_file(model, path, Some(port))?;
        if values.len() > 1 {
            values.retain(|(name, _)| *name == port.name);
        }
        let Some((_, value)) = values.pop() else { bail!(Input, "{} holds no {:?}", path.display(), port.name) };
        self.set(model, port, value)
    }

    /// Gives `port` a value, converted if its element type is an accident.
    pub fn set(&mut self, model: &Runner, port: &Port, mut value: Value) -> Result<()> {
        if let (Value::Tensor(tensor), ValueType::Tensor { dtype, .. }) = (&value, &port.declared)
            && tensor.dtype() != *dtype
        {
            let converted = convert(&port.name, tensor, *dtype, &model.limits())?;
            self.notes.push(format!("converted input {:?} from {} to {dtype}", port.name, tensor.dtype()));
            value = converted.into();
        }
        // The elements in a `.pb` file lie anywhere. A session would copy them for every run, or read them slowly.
        if let Value::Tensor(tensor) = &mut value {
            let (mapped, is_large) = (tensor.clone(), tensor.bytes().len() >= LARGE_BYTES);
            let alignment = if is_large { CACHE_LINE } else { tensor.dtype().size() };
            if !mapped.bytes().as_ptr().addr().is_multiple_of(alignment) {
                *tensor = match is_large {
                    true => {
                        Tensor::from_storage(mapped.dtype(), mapped.shape(), copy_to_huge_pages(mapped.bytes())?, 0)?
                    }
                    false => Tensor::from_bytes(mapped.dtype(), mapped.shape(), mapped.bytes())?,
                };
                mapped.release();
            }
        }
        self.values.retain(|(name, _)| *name != port.name);
        self.values.push((port.name.clone(), value));
        Ok(())
    }

    /// Fails, with their names and types, if inputs that are not optional have no value.
    pub fn require_all(&self, model: &Runner) -> Result<()> {
        let missing = |port: &&Port| self.get(&port.name).is_none() && !matches!(port.declared, ValueType::Optional(_));
        match &model.inputs().iter().filter(missing).cloned().collect::<Vec<_>>()[..] {
            [] => Ok(()),
            ports @ [_] => bail!(Input, "an input is missing: {}", describe(ports)),
            ports => bail!(Input, "inputs are missing: {}", describe(ports)),
        }
    }
}

fn describe(ports: &[Port]) -> String {
    const SHOWN: usize = 12;
    let listed: Vec<_> = ports.iter().take(SHOWN).map(|port| format!("{:?} ({})", port.name, port.declared)).collect();
    match ports.len() {
        0 => "none".into(),
        1..=SHOWN => listed.join(", "),
        count => format!("{} and {} more", listed.join(", "), count - SHOWN),
    }
}

fn only_input<'a>(model: &'a Runner, path: &Path) -> Result<&'a Port> {
    let [port] = model.inputs() else {
        bail!(Input, "say which input {} is for: the model takes {}", path.display(), describe(model.inputs()))
    };
    Ok(port)
}

/// The named values in a file. A `.pb` file is taken to be for `port`.
fn read_file(model: &Runner, path: &Path, port: Option<&Port>) -> Result<Vec<(String, Value)>> {
    if path.extension().is_some_and(|extension| extension == "pb") {
        return Ok(vec![read_proto(path, port, |_| None)?]);
    }
    if Matrix::is_in(path) {
        return Ok(vec![(String::new(), read_matrix(model, path, port)?.into())]);
    }
    Ok(tensors::read(path, &model.limits())?.into_iter().map(|(name, tensor)| (name, tensor.into())).collect())
}

/// A Matrix Market file in the form that `port` takes: an edge list, a vector, or a dense matrix.
fn read_matrix(model: &Runner, path: &Path, port: Option<&Port>) -> Result<Tensor> {
    let Some(Port { name, declared: ValueType::Tensor { dtype, shape }, .. }) = port else {
        bail!(Input, "{} holds a matrix, so it can only feed a tensor", path.display())
    };
    let (matrix, limits) = (Matrix::open(path)?, model.limits());
    let tensor = match (shape.as_deref(), matrix.shape()) {
        (Some([Axis::Fixed(2), _]), _) if dtype.is_integer() => convert(name, &matrix.edge_list()?, *dtype, &limits),
        (Some([_]), [1, length] | [length, 1]) => {
            matrix.to_dense(*dtype, &limits).and_then(|dense| dense.reshaped(&[length]))
        }
        _ => matrix.to_dense(*dtype, &limits),
    };
    tensor.context(|| path.display())
}

/// Reads a `.pb` file. Its bytes don't say which message they are, so it is read as `port`'s kind of value, or as that
/// of the port that `find` gives for its name.
pub(crate) fn read_proto<'a>(
    path: &Path,
    port: Option<&Port>,
    find: impl Fn(&str) -> Option<&'a Port>,
) -> Result<(String, Value)> {
    let storage = file::open(path)?;
    let any_tensor = ValueType::Tensor { dtype: DType::F32, shape: None };
    let declared = port.map_or(&any_tensor, |port| &port.declared);
    let (name, value) = read_value(storage.clone(), declared).context(|| path.display())?;
    match find(&name).filter(|named| std::mem::discriminant(&named.declared) != std::mem::discriminant(declared)) {
        Some(named) => read_value(storage, &named.declared).context(|| path.display()),
        None => Ok((name, value)),
    }
}

/// The files `PREFIX_K.pb` in a folder, by K.
pub(crate) fn numbered_files(folder: &Path, prefix: &str) -> Result<BTreeMap<usize, PathBuf>> {
    numbered(folder, &format!("{prefix}_"), ".pb")
}

/// The entries of a folder whose names are a number between `prefix` and `suffix`.
pub(crate) fn numbered(folder: &Path, prefix: &str, suffix: &str) -> Result<BTreeMap<usize, PathBuf>> {
    let number = |path: &Path| path.file_name()?.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok();
    Ok(entries(folder)?.into_iter().filter_map(|path| Some((number(&path)?, path))).collect())
}

/// What a folder holds, in order of name.
pub(crate) fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = paths.context(|| format!("cannot read {}", folder.display()))?;
    paths.sort();
    Ok(paths)
}
