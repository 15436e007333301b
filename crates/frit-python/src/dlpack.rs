//! DLPack capsules, in the unversioned form that every framework gives and takes.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use frit::DType;
use frit_ir::{bail, ensure, error};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::arrays::{self, Dense};
use crate::errors::Raise;

const FRESH: &CStr = c"dltensor";
const USED: &CStr = c"used_dltensor";

/// The kinds of device, from `DLDeviceType`.
const CPU: i32 = 1;
#[cfg(feature = "gpu")]
pub const CUDA: i32 = 2;
const PINNED: i32 = 3;

/// `DLDataTypeCode` for each type whose elements take whole bytes.
const CODES: [(DType, u8); 18] = [
    (DType::I8, 0),
    (DType::I16, 0),
    (DType::I32, 0),
    (DType::I64, 0),
    (DType::U8, 1),
    (DType::U16, 1),
    (DType::U32, 1),
    (DType::U64, 1),
    (DType::F16, 2),
    (DType::F32, 2),
    (DType::F64, 2),
    (DType::BF16, 4),
    (DType::Bool, 6),
    (DType::F8E4M3Fn, 10),
    (DType::F8E4M3Fnuz, 11),
    (DType::F8E5M2, 12),
    (DType::F8E5M2Fnuz, 13),
    (DType::F8E8M0, 14),
];

/// `DLManagedTensor`, with the structures inside it spelt out.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device_kind: i32,
    device_number: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null stands for row-major.
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
}

/// Where a tensor's elements are.
pub struct Layout {
    /// The kind of device, and its number.
    pub device: (i32, i32),
    pub start: *mut c_void,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// In bytes. `None` stands for row-major.
    pub strides: Option<Vec<isize>>,
}

fn row_major(shape: &[usize]) -> Vec<i64> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().map(|&length| length.max(1) as i64).product()).collect()
}

/// Another framework's tensor, which it gets back when this is dropped.
pub struct Loan(NonNull<Managed>);

// SAFETY: the structure is only read, and DLPack lets any thread call the deleter.
unsafe impl Send for Loan {}
// SAFETY: the structure is only read.
unsafe impl Sync for Loan {}

impl Loan {
    fn take(capsule: &Bound<'_, PyCapsule>) -> PyResult<Self> {
        let managed = capsule.pointer_checked(Some(FRESH))?.cast();
        // SAFETY: the name is static. By DLPack's rules, renaming the capsule makes us the one who calls the deleter.
        match unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), USED.as_ptr()) } {
            0 => Ok(Self(managed)),
            _ => Err(PyErr::fetch(capsule.py())),
        }
    }

    fn layout(&self) -> frit::Result<Layout> {
        // SAFETY: the producer keeps the structure alive until the deleter is called.
        let tensor = unsafe { self.0.as_ref() };
        let Managed { code, bits, lanes, .. } = *tensor;
        let is_it = |row: &&(DType, u8)| row.1 == code && 8 * row.0.size() == usize::from(bits) && lanes == 1;
        let Some(&(dtype, _)) = CODES.iter().find(is_it) else {
            bail!(Input, "Frit has no type for DLPack's code {code} with {bits} bits")
        };
        let axes = |list: *const i64| match usize::try_from(tensor.rank) {
            // SAFETY: the shape, and the strides if there are any, have one entry for each axis.
            Ok(rank @ 1..) if !list.is_null() => unsafe { std::slice::from_raw_parts(list, rank) },
            _ => &[],
        };
        let shape = axes(tensor.shape).iter().map(|&length| usize::try_from(length)).collect::<Result<Vec<_>, _>>();
        let shape = shape.map_err(|_| error!(Input, "a DLPack tensor has a negative length"))?;
        ensure!(shape.len() as i64 == i64::from(tensor.rank), Input, "a DLPack tensor has no shape");
        let is_empty = frit_ir::byte_size(dtype, &shape)? == 0;
        let (strides, dense) = (axes(tensor.strides), row_major(&shape));
        let is_dense =
            is_empty || strides.iter().zip(&dense).zip(&shape).all(|((a, b), &length)| a == b || length == 1);
        let in_bytes = |&stride: &i64| (stride as isize).wrapping_mul(dtype.size() as isize);
        Ok(Layout {
            device: (tensor.device_kind, tensor.device_number),
            start: tensor.data.wrapping_byte_add(tensor.byte_offset as usize),
            strides: (!is_dense).then(|| strides.iter().map(in_bytes).collect()),
            dtype,
            shape,
        })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // SAFETY: the structure is alive until this call, which is made once.
        unsafe { self.0.as_ref().deleter.inspect(|deleter| deleter(self.0.as_ptr())) };
    }
}

/// Consumes a capsule, and gives a NumPy array or a `DeviceArray` over the same memory.
#[pyfunction]
pub fn from_dlpack<'py>(capsule: &Bound<'py, PyCapsule>) -> PyResult<Bound<'py, PyAny>> {
    let (py, loan) = (capsule.py(), Loan::take(capsule)?);
    let layout = loan.layout().raise()?;
    match layout.device.0 {
        CPU | PINNED => {
            let owner = PyCapsule::new_with_value(py, loan, c"frit.loan")?.into_any();
            // SAFETY: the producer vouches for the elements until the loan ends, and the owner holds that.
            unsafe { arrays::over(owner, layout.start, layout.dtype, &layout.shape, layout.strides.as_deref()) }
        }
        #[cfg(feature = "gpu")]
        CUDA => Ok(Bound::new(py, crate::gpu::DeviceArray::borrow(layout, loan).raise()?)?.into_any()),
        kind => Err(error!(Device, "this build of Frit can't read memory on DLPack's kind of device {kind}")).raise(),
    }
}

/// What a consumer of our capsule holds. A pointer to it is one to its first field.
#[repr(C)]
struct Export {
    managed: Managed,
    /// The shape, followed by the strides.
    axes: Vec<i64>,
    _owner: Py<PyAny>,
}

unsafe extern "C" fn end_export(managed: *mut Managed) {
    // SAFETY: `to_dlpack` made the pointer from a box, and the deleter is called once.
    let export = unsafe { Box::from_raw(managed.cast::<Export>()) };
    // Without the GIL, the owner would live on until the next call into this module.
    Python::try_attach(|_| drop(export));
}

unsafe extern "C" fn end_capsule(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule. If it has kept its name, no consumer has taken over its export.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, FRESH.as_ptr()) == 1 {
            end_export(ffi::PyCapsule_GetPointer(capsule, FRESH.as_ptr()).cast());
        }
    }
}

fn layout_of(value: &Bound<'_, PyAny>) -> PyResult<Layout> {
    #[cfg(feature = "gpu")]
    if let Ok(array) = value.cast::<crate::gpu::DeviceArray>() {
        return array.get().layout().raise();
    }
    let Dense { dtype, shape, start, .. } = Dense::require(value)?;
    Ok(Layout { device: (CPU, 0), start: start.cast(), dtype, shape, strides: None })
}

/// A capsule over the memory of a row-major NumPy array or a `DeviceArray`.
#[pyfunction]
pub fn to_dlpack<'py>(value: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyCapsule>> {
    let (py, Layout { device, start, dtype, shape, .. }) = (value.py(), layout_of(&value)?);
    let code = CODES.iter().find(|row| row.0 == dtype).ok_or_else(|| error!(Unsupported, "DLPack can't pass {dtype}"));
    let axes: Vec<_> = shape.iter().map(|&length| length as i64).chain(row_major(&shape)).collect();
    let managed = Managed {
        data: start,
        device_kind: device.0,
        device_number: device.1,
        rank: shape.len() as i32,
        code: code.raise()?.1,
        bits: 8 * dtype.size() as u8,
        lanes: 1,
        shape: axes.as_ptr(),
        strides: axes[shape.len()..].as_ptr(),
        byte_offset: 0,
        context: ptr::null_mut(),
        deleter: Some(end_export),
    };
    let export = NonNull::from(Box::leak(Box::new(Export { managed, axes, _owner: value.unbind() })));
    // SAFETY: the export lives until the consumer, or else the capsule's destructor, ends it.
    unsafe { PyCapsule::new_with_pointer_and_destructor(py, export.cast(), FRESH, Some(end_capsule)) }
}
