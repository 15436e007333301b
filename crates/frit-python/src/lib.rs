//! `frit._native`, the module under the Python package. `python/frit/_native.pyi` describes it.
//!
//! It moves values across the boundary, between the Python source and `frit-ort-core`.

mod arrays;
mod call;
mod dlpack;
mod errors;
mod fork;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
mod gpu;
mod model;
mod objects;
mod options;
mod program;
mod text;

use std::ffi::OsString;
use std::process::Command;

use pyo3::prelude::*;

use crate::errors::Raise;

/// Each device's name and description.
#[pyfunction]
fn devices(py: Python<'_>) -> PyResult<Vec<(String, String)>> {
    let devices = py.detach(frit::devices).raise()?;
    Ok(devices.into_iter().map(|info| (info.device.to_string(), info.description)).collect())
}

/// The providers that this machine can use. This opens no device.
#[pyfunction]
fn available_providers() -> &'static [&'static str] {
    frit_ort_core::available_providers()
}

/// Runs the `frit` command, and gives its exit status. `interpreter` with `options` starts it again.
#[pyfunction]
fn command(py: Python<'_>, words: Vec<OsString>, interpreter: OsString, options: Vec<OsString>) -> u8 {
    let relaunch = || {
        let mut process = Command::new(&interpreter);
        process.args(&options);
        Ok(process)
    };
    py.detach(|| frit_cli::main(&words, &relaunch))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    call::collect_warnings();
    #[cfg(feature = "gpu")]
    frit_cuda::set_python_path(module.py().import("sys")?.getattr("path")?.extract().unwrap_or_default());
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("ONNXRUNTIME_VERSION", frit_ort_core::VERSION)?;
    module.add("BUILD_INFO", frit_ort_core::build_info())?;
    module.add_class::<options::RunOptions>()?;
    module.add_class::<model::Model>()?;
    module.add_class::<program::Program>()?;
    module.add_class::<text::LanguageModel>()?;
    module.add_class::<text::Stream>()?;
    module.add_class::<text::Tokenizer>()?;
    module.add_class::<text::TextEncoder>()?;
    module.add_class::<gpu::DeviceArray>()?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(devices, module)?)?;
    module.add_function(wrap_pyfunction!(available_providers, module)?)?;
    module.add_function(wrap_pyfunction!(options::set_seed, module)?)?;
    module.add_function(wrap_pyfunction!(dlpack::from_dlpack, module)?)?;
    module.add_function(wrap_pyfunction!(dlpack::to_dlpack, module)?)?;
    module.add_function(wrap_pyfunction!(gpu::cuda_stream, module)?)?;
    module.add_function(wrap_pyfunction!(fork::note_fork, module)?)
}
