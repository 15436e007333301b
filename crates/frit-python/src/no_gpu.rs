//! What stands in for `gpu.rs` in a build with no GPU: every way to get a `DeviceArray` says what is missing.

use frit_ir::error;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::Raise;

fn refuse(device: &str) -> PyResult<()> {
    Err(error!(Device, "this build of Frit has no device {device}: build it with its default features")).raise()
}

#[pyclass(frozen, module = "frit._native")]
pub struct DeviceArray;

#[pymethods]
impl DeviceArray {
    #[staticmethod]
    fn upload(device: &str, _array: &Bound<'_, PyAny>) -> PyResult<()> {
        refuse(device)
    }

    #[staticmethod]
    #[pyo3(signature = (device, *_place))]
    fn at_address(device: &str, _place: &Bound<'_, PyTuple>) -> PyResult<()> {
        refuse(device)
    }
}

#[pyfunction]
pub fn cuda_stream(device: &str) -> PyResult<()> {
    refuse(device)
}
