//! A model before it is compiled.

use std::collections::HashMap;
use std::path::PathBuf;

use frit::{Axis, Port, Profile};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyDict};

use crate::call::released;
use crate::errors::Raise;
use crate::program::Program;
use crate::{arrays, fork};

#[derive(IntoPyObject)]
enum Length {
    Fixed(usize),
    Named(String),
}

/// A port's name, the name of its element type, its axes, whether it is a sequence, whether it is optional, and
/// the name of the type of a map's keys.
type Described = (String, Option<&'static str>, Option<Vec<Option<Length>>>, bool, bool, Option<&'static str>);

fn describe(ports: &[Port]) -> PyResult<Vec<Described>> {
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

/// A number of bytes, or a text such as `2GiB`.
#[derive(FromPyObject)]
enum Size {
    Bytes(usize),
    Text(String),
}

#[pyclass(frozen, module = "frit._native")]
pub struct Model {
    model: frit::Model,
    /// The profile that comes with it.
    profile: Profile,
}

#[pymethods]
impl Model {
    /// The file or folder that a `MODEL` argument of the command line names, downloaded if it is on the hub.
    #[staticmethod]
    fn locate(py: Python<'_>, name: PathBuf) -> PyResult<PathBuf> {
        released(py, None, || frit_tools::locate(&name))?.raise()
    }

    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        use frit_tools::runner::{open_model, own_profile};
        let open = || Ok(Self { model: open_model(&path)?, profile: own_profile(&path)? });
        released(py, None, open)?.raise_blaming("InvalidProtobuf")
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, model: PyBackedBytes, external: HashMap<String, PyBackedBytes>) -> PyResult<Self> {
        let model = released(py, None, || frit::Model::from_parts(model, external))?;
        Ok(Self { model: model.raise_blaming("InvalidProtobuf")?, profile: Profile::default() })
    }

    /// The contents of its ONNX file and of its external data, as they were when it was loaded.
    fn files<'py>(&self, py: Python<'py>) -> PyResult<Option<(Bound<'py, PyBytes>, Bound<'py, PyDict>)>> {
        let Some((model, parts)) = self.model.to_parts() else { return Ok(None) };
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
        describe(self.model.inputs())
    }

    fn overridable_inputs(&self) -> PyResult<Vec<Described>> {
        describe(self.model.overridable_inputs())
    }

    fn outputs(&self) -> PyResult<Vec<Described>> {
        describe(self.model.outputs())
    }

    /// The fields of `ModelMetadata`.
    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (metadata, fields) = (self.model.metadata().cloned().unwrap_or_default(), PyDict::new(py));
        fields.set_item("producer_name", metadata.producer_name)?;
        fields.set_item("graph_name", metadata.graph_name)?;
        fields.set_item("graph_description", metadata.graph_description)?;
        fields.set_item("domain", metadata.domain)?;
        fields.set_item("description", metadata.description)?;
        fields.set_item("version", metadata.model_version)?;
        fields.set_item("custom_metadata_map", metadata.custom)?;
        Ok(fields)
    }

    /// A setting that is `None` is left to the model's own profile.
    fn compile(
        &self,
        py: Python<'_>,
        device: &str,
        precision: Option<&str>,
        threads: Option<usize>,
        fusion: bool,
        memory_limit: Option<Size>,
    ) -> PyResult<Program> {
        let (device, mut profile) = (device.parse().raise()?, self.profile.clone());
        profile.precision = precision.map_or(Ok(profile.precision), str::parse).raise()?;
        profile.threads = threads.or(profile.threads);
        profile.fusion &= fusion;
        profile.memory_limit = match memory_limit {
            Some(Size::Bytes(bytes)) => Some(bytes),
            Some(Size::Text(text)) => Some(frit_ir::parse_size(&text).raise()?),
            None => profile.memory_limit,
        };
        fork::claim(device).raise()?;
        released(py, None, || self.model.compile(device, profile))?.raise_blaming("InvalidGraph").map(Program::new)
    }
}
