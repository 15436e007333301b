//! Values that are made of Python objects: arrays of strings, and dicts.

use frit::{Data, Tensor};
use numpy::{PyArray1, PyArrayDescrMethods, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};

use crate::arrays::{Dense, from_tensor};
use crate::errors::Raise;

/// Bytes are taken as UTF-8. Any other object stands for its `str`, as it does in onnxruntime.
fn text(item: &Bound<'_, PyAny>) -> PyResult<PyBackedStr> {
    if item.is_instance_of::<PyBytes>() { item.call_method0("decode")?.extract() } else { item.str()?.try_into() }
}

fn to_tensor(value: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let Some(array) = value.cast::<PyUntypedArray>().ok().filter(|array| array.dtype().kind() == b'O') else {
        return Dense::require(value)?.view().and_then(|view| view.to_tensor()).raise();
    };
    let shape = array.shape().to_vec();
    let strings: Vec<_> = array.getattr("flat")?.try_iter()?.map(|item| text(&item?)).collect::<PyResult<_>>()?;
    Tensor::from_strings(&shape, strings).raise()
}

/// A copy of an array, a list of arrays, or a map's keys and values.
pub fn to_data(value: &Bound<'_, PyAny>) -> PyResult<Data> {
    if let Ok(list) = value.cast::<PyList>() {
        return list.iter().map(|item| to_tensor(&item)).collect::<PyResult<_>>().map(Data::Sequence);
    }
    let Ok(pair) = value.cast::<PyTuple>() else { return to_tensor(value).map(Data::Tensor) };
    let (keys, values) = (to_tensor(&pair.get_item(0)?)?, to_tensor(&pair.get_item(1)?)?);
    Ok(if values.shape().len() == 2 { Data::Maps { keys, values } } else { Data::Map { keys, values } })
}

/// An array of `str` objects.
pub fn from_strings<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    let strings = tensor.strings().raise()?.map(|text| PyString::new(py, text).into_any().unbind());
    Ok(PyArray1::from_iter(py, strings).reshape(tensor.shape())?.into_any())
}

/// A dict for a vector of values, or a list of dicts for a matrix.
pub fn from_maps(py: Python<'_>, keys: Tensor, values: Tensor) -> PyResult<Bound<'_, PyAny>> {
    let is_sequence = values.shape().len() == 2;
    let as_list = |tensor| PyResult::Ok(from_tensor(py, tensor)?.call_method0("tolist")?.cast_into::<PyList>()?);
    let (keys, values) = (as_list(keys)?, as_list(values)?);
    let as_dict = |row: Bound<'_, PyList>| {
        let dict = PyDict::new(py);
        keys.iter().zip(row).try_for_each(|(key, value)| dict.set_item(key, value)).map(|()| dict)
    };
    if !is_sequence {
        return Ok(as_dict(values)?.into_any());
    }
    let dicts: Vec<_> = values.iter().map(|row| as_dict(row.cast_into()?)).collect::<PyResult<_>>()?;
    Ok(PyList::new(py, dicts)?.into_any())
}
