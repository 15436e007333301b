//! NumPy arrays as tensors and back, without copies.

use std::ffi::{c_int, c_void};
use std::ptr;

use frit::{DType, Data, Tensor, TensorView};
use frit_ir::error;
use numpy::npyffi::{self, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyList};

use crate::errors::Raise;
use crate::objects;

/// Each type's name in NumPy. Those past the first [`BUILT_IN`] come from the `ml_dtypes` package.
const NAMES: [(DType, &str); 23] = [
    (DType::F32, "float32"),
    (DType::I64, "int64"),
    (DType::I32, "int32"),
    (DType::F16, "float16"),
    (DType::Bool, "bool"),
    (DType::U8, "uint8"),
    (DType::F64, "float64"),
    (DType::I8, "int8"),
    (DType::I16, "int16"),
    (DType::U16, "uint16"),
    (DType::U32, "uint32"),
    (DType::U64, "uint64"),
    (DType::BF16, "bfloat16"),
    (DType::F8E4M3Fn, "float8_e4m3fn"),
    (DType::F8E4M3Fnuz, "float8_e4m3fnuz"),
    (DType::F8E5M2, "float8_e5m2"),
    (DType::F8E5M2Fnuz, "float8_e5m2fnuz"),
    (DType::F8E8M0, "float8_e8m0fnu"),
    (DType::F4E2M1, "float4_e2m1fn"),
    (DType::I4, "int4"),
    (DType::U4, "uint4"),
    (DType::I2, "int2"),
    (DType::U2, "uint2"),
];
const BUILT_IN: usize = 12;

fn row(dtype: DType) -> PyResult<usize> {
    let found = NAMES.iter().position(|row| row.0 == dtype);
    found.ok_or_else(|| error!(Unsupported, "NumPy has no type for {dtype}")).raise()
}

/// What NumPy calls `dtype`.
pub fn name_of(dtype: DType) -> PyResult<&'static str> {
    Ok(if dtype == DType::String { "object" } else { NAMES[row(dtype)?].1 })
}

/// The type that NumPy calls `name`.
pub fn named(name: &str) -> Option<DType> {
    NAMES.iter().find(|row| row.1 == name).map(|row| row.0)
}

fn descriptor(py: Python<'_>, row: usize) -> PyResult<&Bound<'_, PyArrayDescr>> {
    static DESCRIPTORS: [PyOnceLock<Py<PyArrayDescr>>; NAMES.len()] = [const { PyOnceLock::new() }; NAMES.len()];
    let find = || PyResult::Ok(py.import("frit._types")?.call_method1("numpy_type", (NAMES[row].1,))?.extract()?);
    Ok(DESCRIPTORS[row].get_or_try_init(py, find)?.bind(py))
}

/// The type of an array's elements, if Frit has it and they are in this machine's byte order.
fn dtype_of(array: &Bound<'_, PyUntypedArray>) -> PyResult<Option<DType>> {
    let found = array.dtype();
    for (row, (dtype, _)) in NAMES[..BUILT_IN].iter().enumerate() {
        if found.is(descriptor(array.py(), row)?) {
            return Ok(Some(*dtype));
        }
    }
    // Working out a name takes NumPy some microseconds.
    Ok(named(found.getattr("name")?.extract()?).filter(|_| found.is_native_byteorder() != Some(false)))
}

/// An array whose elements Frit can read in place.
pub struct Dense<'py> {
    pub dtype: DType,
    /// A copy, as another thread may give the array a new shape.
    pub shape: Vec<usize>,
    pub start: *mut u8,
    _array: Bound<'py, PyUntypedArray>,
}

impl<'py> Dense<'py> {
    /// `None` unless `value` is a row-major array of a type that Frit has.
    pub fn of(value: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let Some(array) = value.cast::<PyUntypedArray>().ok().filter(|array| array.is_c_contiguous()) else {
            return Ok(None);
        };
        // SAFETY: the pointer is to a live array.
        let start = unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast() };
        Ok(dtype_of(array)?.map(|dtype| Self { dtype, shape: array.shape().to_vec(), start, _array: array.clone() }))
    }

    /// As [`Dense::of`], for a value that the package has converted already.
    pub fn require(value: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::of(value)?.ok_or_else(|| error!(Input, "a row-major array of numbers is needed")).raise()
    }

    pub fn view(&self) -> frit::Result<TensorView<'_>> {
        let bytes = match frit_ir::byte_size(self.dtype, &self.shape)? {
            0 => &[][..],
            // SAFETY: a row-major array has this many bytes, and NumPy won't resize one that is referred to. That no
            // thread writes an input during a run is a documented condition, as it is for NumPy's own functions.
            length => unsafe { std::slice::from_raw_parts(self.start, length) },
        };
        TensorView::from_bytes(self.dtype, &self.shape, bytes)
    }
}

/// A writable array over memory that `owner` keeps alive. Without `strides`, which count bytes, it is row-major.
///
/// # Safety
/// Every element must lie in memory that may be read and written for as long as `owner` lives.
pub unsafe fn over<'py>(
    owner: Bound<'py, PyAny>,
    start: *mut c_void,
    dtype: DType,
    shape: &[usize],
    strides: Option<&[isize]>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = owner.py();
    let descriptor = descriptor(py, row(dtype)?)?.clone();
    // SAFETY: NumPy only reads the shape and the strides, and it takes over the references to the type and the owner.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_ptr().cast_mut().cast(),
            strides.map_or(ptr::null_mut(), |strides| strides.as_ptr().cast_mut()),
            start,
            npyffi::NPY_ARRAY_WRITEABLE,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// An array that owns the tensor's elements. They are copied only if something else shares them, as a weight does.
pub fn from_tensor(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    if tensor.dtype() == DType::String {
        return objects::from_strings(py, &tensor);
    }
    let (start, dtype, shape) = (tensor.bytes_mut().raise()?.as_mut_ptr(), tensor.dtype(), tensor.shape().to_vec());
    let owner = PyCapsule::new_with_value(py, tensor, c"frit.tensor")?;
    // SAFETY: the capsule holds the only reference to the elements, which stay in place when a tensor moves.
    unsafe { over(owner.into_any(), start.cast(), dtype, &shape, None) }
}

/// An array, a dict, a list of either, or `None`.
pub fn from_data(py: Python<'_>, data: Data) -> PyResult<Bound<'_, PyAny>> {
    match data {
        Data::Tensor(tensor) => from_tensor(py, tensor),
        Data::Sequence(tensors) => {
            let arrays = tensors.into_iter().map(|tensor| from_tensor(py, tensor)).collect::<PyResult<Vec<_>>>()?;
            Ok(PyList::new(py, arrays)?.into_any())
        }
        Data::Map { keys, values } | Data::Maps { keys, values } => objects::from_maps(py, keys, values),
        _ => Ok(py.None().into_bound(py)),
    }
}
