//! The options of sessions and runs.

use std::collections::BTreeMap;
use std::path::PathBuf;

use frit::{Data, Loader};
use frit_ort_core::Error;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::errors::Raise;
use crate::objects;

/// A number of bytes, or a text such as `2GiB`.
#[derive(FromPyObject)]
enum Size {
    Bytes(usize),
    Text(String),
}

/// The dict that `SessionOptions._settings` makes.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings<'py> {
    threads: usize,
    disables_optimization: bool,
    is_parallel: bool,
    is_deterministic: bool,
    profile_prefix: Option<PathBuf>,
    optimized_model_path: Option<PathBuf>,
    entries: BTreeMap<String, String>,
    named_lengths: BTreeMap<String, usize>,
    denoted_lengths: BTreeMap<String, usize>,
    files: BTreeMap<String, PyBackedBytes>,
    initializers: BTreeMap<String, Bound<'py, PyAny>>,
    precision: Option<String>,
    memory_limit: Option<Size>,
}

impl Settings<'_> {
    pub fn into_options(self) -> PyResult<frit_ort_core::SessionOptions> {
        let mut loader = Loader::default();
        for (name, length) in self.named_lengths {
            loader.fix_axis(&name, length);
        }
        for (denotation, length) in self.denoted_lengths {
            loader.fix_denoted_axis(&denotation, length);
        }
        for (name, bytes) in self.files {
            loader.external_file(&name, bytes);
        }
        for (name, array) in self.initializers {
            let Data::Tensor(tensor) = objects::to_data(&array)? else {
                return Err(Error::invalid(format!("initializer {name:?} must be a tensor"))).raise();
            };
            loader.initializer(&name, tensor);
        }
        Ok(frit_ort_core::SessionOptions {
            loader,
            intra_op_threads: self.threads,
            disables_optimization: self.disables_optimization,
            is_parallel: self.is_parallel,
            is_deterministic: self.is_deterministic,
            profile_prefix: self.profile_prefix,
            optimized_model_path: self.optimized_model_path,
            entries: self.entries,
            precision: self.precision.as_deref().map(str::parse).transpose().raise()?,
            memory_limit: match self.memory_limit {
                Some(Size::Bytes(bytes)) => Some(bytes),
                Some(Size::Text(text)) => Some(frit_ir::parse_size(&text).raise()?),
                None => None,
            },
        })
    }
}

#[pyclass(frozen, module = "frit._native")]
pub struct RunOptions(pub frit_ort_core::RunOptions);

#[pymethods]
impl RunOptions {
    #[new]
    fn new() -> Self {
        Self(Default::default())
    }

    fn terminate(&self) -> bool {
        self.0.terminate()
    }

    fn set_terminate(&self, terminate: bool) {
        self.0.set_terminate(terminate);
    }

    fn entry(&self, key: &str) -> PyResult<String> {
        self.0.entry(key).raise()
    }

    fn set_entry(&self, key: &str, value: &str) {
        self.0.set_entry(key, value);
    }
}

/// Makes the random operators repeatable in the models that are loaded from now on.
#[pyfunction]
pub fn set_seed(seed: i64) {
    frit_ort_core::set_seed(seed);
}
