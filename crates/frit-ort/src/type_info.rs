//! `OrtTypeInfo` and its kinds: what a value is, or what a model declares.

use std::ffi::{CStr, CString, c_char, c_int};

use frit::{Axis, DType, Port};
use frit_ort_core::{Code, Error, Result};
use ort_sys::ONNXTensorElementDataType::{self, *};
use ort_sys::ONNXType;

use crate::ffi::{Array, Buffer, Out, c_string, handles};

const ELEMENTS: [(DType, ONNXTensorElementDataType); 24] = [
    (DType::F32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT),
    (DType::U8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8),
    (DType::I8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8),
    (DType::U16, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16),
    (DType::I16, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16),
    (DType::I32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32),
    (DType::I64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64),
    (DType::String, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING),
    (DType::Bool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL),
    (DType::F16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16),
    (DType::F64, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE),
    (DType::U32, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32),
    (DType::U64, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64),
    (DType::BF16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16),
    (DType::F8E4M3Fn, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN),
    (DType::F8E4M3Fnuz, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FNUZ),
    (DType::F8E5M2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2),
    (DType::F8E5M2Fnuz, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2FNUZ),
    (DType::U4, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4),
    (DType::I4, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4),
    (DType::F4E2M1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT4E2M1),
    (DType::U2, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2),
    (DType::I2, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2),
    (DType::F8E8M0, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E8M0),
];

/// The interface's number for an element type.
pub fn code_of(dtype: DType) -> c_int {
    ELEMENTS.iter().find(|row| row.0 == dtype).map_or(0, |row| row.1 as c_int)
}

pub fn dtype_of(code: c_int) -> Result<DType> {
    let found = ELEMENTS.iter().find(|row| row.1 as c_int == code).map(|row| row.0);
    found.ok_or_else(|| Error::new(Code::NotImplemented, format!("Frit has no element type {code}")))
}

#[derive(Clone)]
pub enum TypeInfo {
    Tensor(TensorInfo),
    Sequence(SequenceInfo),
    Map(MapInfo),
    Optional(OptionalInfo),
    Unknown,
}

#[derive(Clone, Default)]
pub struct TensorInfo {
    element: c_int,
    /// A length of -1 is left open. With `None`, so is the rank.
    shape: Option<Vec<i64>>,
    /// The names of the first axes, or empty strings.
    names: Vec<CString>,
}

#[derive(Clone)]
pub struct SequenceInfo(Box<TypeInfo>);

#[derive(Clone)]
pub struct OptionalInfo(Box<TypeInfo>);

#[derive(Clone)]
pub struct MapInfo {
    key: DType,
    value: DType,
}

handles!(
    TypeInfo => OrtTypeInfo,
    TensorInfo => OrtTensorTypeAndShapeInfo,
    SequenceInfo => OrtSequenceTypeInfo,
    OptionalInfo => OrtOptionalTypeInfo,
    MapInfo => OrtMapTypeInfo,
);

impl TensorInfo {
    pub fn new(dtype: DType, shape: Option<Vec<i64>>) -> Self {
        Self { element: code_of(dtype), shape, names: Vec::new() }
    }

    fn lengths(&self) -> &[i64] {
        self.shape.as_deref().unwrap_or_default()
    }
}

impl TypeInfo {
    pub fn map(key: DType, value: DType) -> Self {
        Self::Map(MapInfo { key, value })
    }

    pub fn sequence(element: Self) -> Self {
        Self::Sequence(SequenceInfo(Box::new(element)))
    }

    pub fn of_port(port: &Port) -> Self {
        let Some(dtype) = port.dtype() else { return Self::Unknown };
        let axes = port.shape();
        let length = |axis: &Axis| if let Axis::Fixed(length) = axis { *length as i64 } else { -1 };
        let name = |axis: &Axis| if let Axis::Named(name) = axis { c_string(name) } else { CString::default() };
        let shape = axes.as_ref().map(|axes| axes.iter().map(length).collect());
        let tensor = TensorInfo { names: axes.iter().flatten().map(name).collect(), ..TensorInfo::new(dtype, shape) };
        let info = port.key_dtype().map_or(Self::Tensor(tensor), |key| Self::map(key, dtype));
        let info = if port.is_sequence() { Self::sequence(info) } else { info };
        if port.is_optional() { Self::Optional(OptionalInfo(Box::new(info))) } else { info }
    }
}

pub fn kind(info: &TypeInfo) -> Result<c_int> {
    Ok(match info {
        TypeInfo::Tensor(_) => ONNXType::ONNX_TYPE_TENSOR,
        TypeInfo::Sequence(_) => ONNXType::ONNX_TYPE_SEQUENCE,
        TypeInfo::Map(_) => ONNXType::ONNX_TYPE_MAP,
        TypeInfo::Optional(_) => ONNXType::ONNX_TYPE_OPTIONAL,
        TypeInfo::Unknown => ONNXType::ONNX_TYPE_UNKNOWN,
    } as c_int)
}

/// Frit does not keep a type's denotation, so it is empty.
pub fn denotation(_: &TypeInfo, text: Out<*const c_char>) -> Result<usize> {
    text.set(c"");
    Ok(0)
}

pub fn as_tensor(info: &TypeInfo) -> Result<Option<&TensorInfo>> {
    Ok(if let TypeInfo::Tensor(tensor) = info { Some(tensor) } else { None })
}

pub fn as_sequence(info: &TypeInfo) -> Result<Option<&SequenceInfo>> {
    Ok(if let TypeInfo::Sequence(sequence) = info { Some(sequence) } else { None })
}

pub fn as_map(info: &TypeInfo) -> Result<Option<&MapInfo>> {
    Ok(if let TypeInfo::Map(map) = info { Some(map) } else { None })
}

pub fn as_optional(info: &TypeInfo) -> Result<Option<&OptionalInfo>> {
    Ok(if let TypeInfo::Optional(optional) = info { Some(optional) } else { None })
}

pub fn sequence_element(info: &SequenceInfo) -> Result<Box<TypeInfo>> {
    Ok(info.0.clone())
}

pub fn optional_content(info: &OptionalInfo) -> Result<Box<TypeInfo>> {
    Ok(info.0.clone())
}

pub fn map_key(info: &MapInfo) -> Result<c_int> {
    Ok(code_of(info.key))
}

pub fn map_value(info: &MapInfo) -> Result<Box<TypeInfo>> {
    Ok(Box::new(TypeInfo::Tensor(TensorInfo::new(info.value, None))))
}

pub fn element(info: &TensorInfo) -> Result<c_int> {
    Ok(info.element)
}

pub fn set_element(info: &mut TensorInfo, element: c_int) -> Result<()> {
    info.element = element;
    Ok(())
}

pub fn has_shape(info: &TensorInfo) -> bool {
    info.shape.is_some()
}

pub fn rank(info: &TensorInfo) -> Result<usize> {
    Ok(info.lengths().len())
}

/// As many of the lengths as there is room for.
pub fn lengths(info: &TensorInfo, out: Buffer<i64>, room: usize) -> Result<()> {
    // SAFETY: this is the buffer's room.
    unsafe { out.fill(room, &info.lengths()[..info.lengths().len().min(room)]) }
}

pub fn set_lengths(info: &mut TensorInfo, lengths: Array<i64>, rank: usize) -> Result<()> {
    // SAFETY: this is the array's length.
    info.shape = Some(unsafe { lengths.slice(rank) }?.to_vec());
    Ok(())
}

/// As many of the axes' names as there is room for.
pub fn names(info: &TensorInfo, out: Buffer<*const c_char>, room: usize) -> Result<()> {
    let name = |axis: usize| info.names.get(axis).map_or(c"".as_ptr(), |name| name.as_ptr());
    let names: Vec<_> = (0..info.lengths().len().min(room)).map(name).collect();
    // SAFETY: this is the buffer's room.
    unsafe { out.fill(room, &names) }
}

pub fn set_names(info: &mut TensorInfo, names: Buffer<*const c_char>, count: usize) -> Result<()> {
    // SAFETY: this is the array's length, and the names are copied.
    let names: Vec<&CStr> = unsafe { names.contents().each(count, "name") }?;
    info.names = names.into_iter().map(CStr::to_owned).collect();
    Ok(())
}

/// It is -1, as a `size_t`, if a length is left open.
pub fn element_count(info: &TensorInfo) -> Result<usize> {
    if info.lengths().iter().any(|&length| length < 0) {
        return Ok(usize::MAX);
    }
    let count = info.lengths().iter().try_fold(1usize, |count, &length| count.checked_mul(length as usize));
    count.ok_or_else(|| Error::invalid(format!("the shape {:?} has too many elements", info.lengths())))
}
