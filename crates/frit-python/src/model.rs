//! A model before it is compiled.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use frit::{Axis, Port};
use frit_ort_core::{Code, Error, Loaded, Placement, Provider, SessionOptions, Source};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyDict};

use crate::call::released;
use crate::errors::Raise;
use crate::options::Settings;
use crate::program::Program;
use crate::{arrays, fork};

#[derive(IntoPyObject)]
pub enum Length {
    Fixed(usize),
    Named(String),
}

/// A port's name, the name of its element type, its axes, whether it is a sequence, whether it is optional, and
/// the name of the type of a map's keys.
pub type Described = (String, Option<&'static str>, Option<Vec<Option<Length>>>, bool, bool, Option<&'static str>);

pub fn describe(ports: &[Port]) -> PyResult<Vec<Described>> {
    let length = |axis| match axis {
        Axis::Fixed(length) => Some(Length::Fixed(length)),
        Axis::Named(name) => Some(Length::Named(name)),
        _ => None,
    };
    let describe = |port: &Port| {
        let dtype = port.dtype().map(arrays::name_of).transpose()?;
        let shape = port.shape().map(|axes| axes.into_iter().map(length).collect());
        let key = port.key_dtype().map(arrays::name_of).transpose()?;
        Ok((port.name().to_owned(), dtype, shape, port.is_sequence(), port.is_optional(), key))
    };
    ports.iter().map(describe).collect()
}

/// A provider's options.
type Options = BTreeMap<String, String>;

#[pyclass(frozen, module = "frit._native")]
pub struct Model {
    loaded: Loaded,
    options: SessionOptions,
}

#[pymethods]
impl Model {
    /// The file or folder that a `MODEL` argument of the command line names, downloaded if it is on the hub.
    #[staticmethod]
    fn locate(py: Python<'_>, name: PathBuf) -> PyResult<PathBuf> {
        released(py, || frit_tools::locate(&name))?.raise()
    }

    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf, settings: Settings<'_>) -> PyResult<Self> {
        use frit_tools::runner::{open_model, own_profile};
        let options = settings.into_options()?;
        let folder = || Ok(Loaded::built(open_model(&path)?, own_profile(&path)?));
        let open = || match path.is_dir() {
            true => folder().map_err(|error| Error::blaming(&error, Code::InvalidProtobuf)),
            false => Loaded::new(Source::Path(&path), &options),
        };
        Ok(Self { loaded: released(py, open)?.raise()?, options })
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, model: PyBackedBytes, settings: Settings<'_>) -> PyResult<Self> {
        let options = settings.into_options()?;
        Ok(Self { loaded: released(py, || Loaded::new(Source::Bytes(Arc::new(model)), &options))?.raise()?, options })
    }

    /// The contents of its ONNX file and of its external data, as they were when it was loaded.
    fn files<'py>(&self, py: Python<'py>) -> PyResult<Option<(Bound<'py, PyBytes>, Bound<'py, PyDict>)>> {
        let Some((model, parts)) = self.loaded.model().to_parts() else { return Ok(None) };
        // `PyBytes::new` panics where memory runs out.
        let copy = |from: &[u8]| {
            PyBytes::new_with(py, from.len(), |to| {
                to.copy_from_slice(from);
                Ok(())
            })
        };
        let external = PyDict::new(py);
        for (path, contents) in parts {
            external.set_item(path.to_string_lossy(), copy(contents)?)?;
        }
        Ok(Some((copy(model)?, external)))
    }

    fn inputs(&self) -> PyResult<Vec<Described>> {
        describe(self.loaded.model().inputs())
    }

    fn overridable_inputs(&self) -> PyResult<Vec<Described>> {
        describe(self.loaded.model().overridable_inputs())
    }

    /// The fields of `ModelMetadata`.
    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (metadata, fields) = (self.loaded.model().metadata().cloned().unwrap_or_default(), PyDict::new(py));
        fields.set_item("producer_name", metadata.producer_name)?;
        fields.set_item("graph_name", metadata.graph_name)?;
        fields.set_item("graph_description", metadata.graph_description)?;
        fields.set_item("domain", metadata.domain)?;
        fields.set_item("description", metadata.description)?;
        fields.set_item("version", metadata.model_version)?;
        fields.set_item("custom_metadata_map", metadata.custom)?;
        Ok(fields)
    }

    /// The program for one device, and the warnings about it.
    fn compile(&self, py: Python<'_>, device: &str, options: Options) -> PyResult<(Program, Vec<String>)> {
        let (placement, mut warnings) = (Placement { device: device.parse().raise()?, options }, Vec::new());
        fork::claim(placement.device).raise()?;
        let compile = || self.loaded.compile(placement, &self.options, &mut |warning| warnings.push(warning));
        Ok((Program::new(released(py, compile)?.raise()?), warnings))
    }

    /// The same for the first provider whose device opens.
    fn compile_on_first(&self, py: Python<'_>, providers: Vec<(String, Options)>) -> PyResult<(Program, Vec<String>)> {
        let providers: Vec<_> = providers.into_iter().map(|(name, options)| Provider { name, options }).collect();
        let mut warnings = Vec::new();
        let compile =
            || self.loaded.compile_on_first(&providers, &self.options, fork::claim, &mut |text| warnings.push(text));
        Ok((Program::new(released(py, compile)?.raise()?), warnings))
    }
}
