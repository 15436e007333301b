//! Shows and saves a run's outputs.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use frit_formats::onnx::write_value;
use frit_formats::tensors::{self, Format, write_whole};
use frit_ir::{Context, DType, List, Result, bail, ensure};

use crate::{Port, Value};

/// Where outputs are saved.
#[derive(Clone, Debug)]
pub enum Destination {
    /// One file of named tensors.
    File(PathBuf, Format),
    /// A folder of `output_K.pb`.
    Folder(PathBuf),
}

impl Destination {
    /// What `path` stands for: a folder if it is one or ends in a slash, and otherwise the format of its extension.
    pub fn of(path: &Path) -> Result<Self> {
        if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) {
            return Ok(Self::Folder(path.to_owned()));
        }
        match Format::of(path) {
            Some(format) => Ok(Self::File(path.to_owned(), format)),
            None => bail!(Invalid, "it must end in .npz, .safetensors or .npy, or be a folder and end in /"),
        }
    }

    /// Fails if it is plain that a model with these outputs can't be saved here, so that no run is wasted.
    pub fn check(&self, ports: &[Port]) -> Result<()> {
        if let Self::File(path, Format::Npy) = self {
            let count = ports.len();
            ensure!(count == 1, Invalid, "{} can hold one output, but the model has {count}: use .npz", path.display());
        }
        Ok(())
    }

    /// Saves the outputs. Each file is written whole or not at all.
    pub fn write(&self, ports: &[Port], values: &[Value]) -> Result<()> {
        match self {
            Self::File(path, format) => {
                let mut named = Vec::new();
                for (Port { name, .. }, value) in ports.iter().zip(values) {
                    let Value::Tensor(tensor) = value else {
                        bail!(Unsupported, "output {name:?} is not a tensor, so only a folder of .pb files can hold it")
                    };
                    let is_text = tensor.dtype() == DType::String;
                    ensure!(
                        !is_text,
                        Unsupported,
                        "output {name:?} holds strings, which only a folder of .pb files can"
                    );
                    // A model may list one output twice.
                    if named.iter().all(|&(earlier, _)| earlier != name) {
                        named.push((name.as_str(), tensor));
                    }
                }
                tensors::write(path, *format, &named)
            }
            Self::Folder(folder) => {
                fs::create_dir_all(folder).context(|| format!("cannot make the folder {}", folder.display()))?;
                for (position, (port, value)) in ports.iter().zip(values).enumerate() {
                    let path = folder.join(format!("output_{position}.pb"));
                    write_whole(&path, |file| Ok(file.write_all(&write_value(&port.name, value))?))?;
                }
                Ok(())
            }
        }
    }
}

/// A value's type and shape.
pub fn type_of(value: &Value) -> String {
    match value {
        Value::Tensor(tensor) => format!("{}{}", tensor.dtype(), List(tensor.shape())),
        Value::Sequence(tensors) => format!("a sequence of {}", tensors.len()),
        Value::Map([_, values]) if values.rank() == 2 => format!("a sequence of {} maps", values.shape()[0]),
        Value::Map([keys, _]) => format!("a map of {} keys", keys.count()),
        Value::Optional(Some(inner)) => format!("an optional with {}", type_of(inner)),
        Value::Optional(None) => "an empty optional".into(),
    }
}

/// An output's name, type, shape and first values.
pub fn summary(name: &str, value: &Value) -> String {
    const SHOWN: usize = 8;
    let name = name.escape_debug();
    if let Value::Tensor(tensor) = value {
        return format!("{name}: {tensor:?}");
    }
    let tensors = value.tensors();
    let lines: String = tensors.iter().take(SHOWN).map(|tensor| format!("\n  {tensor:?}")).collect();
    format!("{name}: {}{lines}{}", type_of(value), if tensors.len() > SHOWN { "\n  ..." } else { "" })
}
