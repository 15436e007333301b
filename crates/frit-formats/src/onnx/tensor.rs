//! `TensorProto`, `SequenceProto` and `OptionalProto`: the weights in a model, and `.pb` files.

use std::sync::Arc;

use frit_ir::{
    Context, DType, Limits, List, Result, Scalar, Storage, StringsBuilder, Tensor, bail, byte_size, ensure, error,
};
use prost::Message;

use super::maps;
use super::proto::{self, Encoded, OptionalProto, SequenceProto, TensorProto};
use super::types::{OnnxValue, ValueType, code_of, dtype_from_code};

/// The values of `elem_type` in a sequence or an optional.
const HOLDS_TENSOR: i32 = 1;
const HOLDS_SEQUENCE: i32 = 3;

/// A declared shape, checked so that no size derived from it overflows.
pub(super) fn shape_of(dtype: DType, dims: &[i64]) -> Result<Vec<usize>> {
    let length = |&dim: &i64| usize::try_from(dim).map_err(|_| error!(Invalid, "an axis has the length {dim}"));
    let shape = dims.iter().map(length).collect::<Result<Vec<_>>>()?;
    byte_size(dtype, &shape)?;
    Ok(shape)
}

/// How many elements a byte of a file holds. Wider types have whole bytes to themselves.
fn packed_per_byte(dtype: DType) -> usize {
    if dtype == DType::Bool { 1 } else { (8 / dtype.bits() as usize).max(1) }
}

/// The bytes that a tensor takes in a file.
pub(super) fn stored_size(dtype: DType, shape: &[usize]) -> Result<usize> {
    Ok(byte_size(dtype, shape)?.div_ceil(packed_per_byte(dtype)))
}

/// The tensor in `bytes`. Where they are part of `storage` and hold whole elements, it shares them.
pub(super) fn from_raw(dtype: DType, shape: &[usize], bytes: &[u8], storage: &Arc<dyn Storage>) -> Result<Tensor> {
    ensure!(dtype != DType::String, Invalid, "strings can't be stored as raw or external data");
    let (wanted, found) = (stored_size(dtype, shape)?, bytes.len());
    ensure!(found == wanted, Invalid, "a tensor of {dtype}{} takes {wanted} bytes, but has {found}", List(shape));
    let per_byte = packed_per_byte(dtype);
    if per_byte > 1 {
        let mut tensor = Tensor::zeros(dtype, shape, &Limits::default())?;
        for (elements, byte) in tensor.bytes_mut()?.chunks_mut(per_byte).zip(bytes) {
            for (position, element) in (0..).zip(elements) {
                *element = (byte >> (position * dtype.bits())) & ((1 << dtype.bits()) - 1);
            }
        }
        return Ok(tensor);
    }
    let whole = storage.bytes().as_ptr_range();
    if whole.contains(&bytes.as_ptr()) {
        Tensor::from_storage(dtype, shape, storage.clone(), bytes.as_ptr().addr() - whole.start.addr())
    } else {
        Tensor::from_bytes(dtype, shape, bytes)
    }
}

/// A tensor whose elements are in the message itself, which was decoded from `storage`.
pub(super) fn from_inline(message: TensorProto, storage: &Arc<dyn Storage>) -> Result<Tensor> {
    let dtype = dtype_from_code(message.data_type.into())?;
    let shape = shape_of(dtype, &message.dims)?;
    if let Some(raw) = message.raw_data.as_ref().filter(|raw| !raw.is_empty()) {
        return from_raw(dtype, &shape, raw, storage);
    }
    let wanted = stored_size(dtype, &shape)? / dtype.size();
    let check = |found: usize| {
        ensure!(found == wanted, Invalid, "a tensor of {dtype}{} takes {wanted} values, but has {found}", List(&shape));
        Ok(())
    };
    let narrowed = |words: &mut dyn ExactSizeIterator<Item = u64>| {
        check(words.len())?;
        let bytes: Vec<u8> = words.flat_map(|word| word.to_le_bytes().into_iter().take(dtype.size())).collect();
        from_raw(dtype, &shape, &bytes, storage)
    };
    match dtype {
        DType::F32 => check(message.float_data.len()).and_then(|()| Tensor::new(&shape, message.float_data)),
        DType::F64 => check(message.double_data.len()).and_then(|()| Tensor::new(&shape, message.double_data)),
        DType::I64 => check(message.int64_data.len()).and_then(|()| Tensor::new(&shape, message.int64_data)),
        DType::String => check(message.string_data.len()).and_then(|()| strings_of(&shape, &message.string_data)),
        DType::U32 | DType::U64 => narrowed(&mut message.uint64_data.into_iter()),
        _ => narrowed(&mut message.int32_data.into_iter().map(|word| word as u64)),
    }
}

/// A tensor of strings, which must be UTF-8.
pub(super) fn strings_of(shape: &[usize], strings: &[Encoded]) -> Result<Tensor> {
    let limits = Limits::default();
    let mut builder = StringsBuilder::new(shape, &limits)?;
    for (position, bytes) in strings.iter().enumerate() {
        builder.push(&[str::from_utf8(bytes).map_err(|_| error!(Unsupported, "string {position} is not UTF-8"))?])?;
    }
    builder.finish()
}

/// A tensor's strings, if it holds any.
pub(super) fn encode_strings(tensor: &Tensor) -> Vec<Encoded> {
    tensor.strings().into_iter().flatten().map(|text| text.to_owned().into()).collect()
}

/// The row-major position of each value of a sparse tensor.
fn sparse_offsets(values: &Tensor, positions: &Tensor, shape: &[usize]) -> Result<Vec<usize>> {
    byte_size(values.dtype(), shape)?;
    ensure!(values.dtype() != DType::String, Unsupported, "sparse tensors of strings are not supported");
    // Positions are either row-major offsets, or one row of coordinates for each value.
    let bounds = if positions.rank() == 2 { shape.to_vec() } else { vec![shape.iter().product()] };
    ensure!(
        positions.dtype().is_integer() && values.count().checked_mul(bounds.len()) == Some(positions.count()),
        Invalid,
        "a sparse tensor has {} values, but indices of {}{}",
        values.count(),
        positions.dtype(),
        List(positions.shape())
    );
    let mut coordinates = positions.scalars().map(Scalar::to_i128);
    let offset = |_| {
        let mut offset = 0;
        for (&bound, index) in bounds.iter().zip(&mut coordinates) {
            ensure!((0..bound as i128).contains(&index), Invalid, "sparse index {index} is out of range for {bound}");
            offset = offset * bound + index as usize;
        }
        Ok(offset)
    };
    let offsets: Vec<_> = (0..values.count()).map(offset).collect::<Result<_>>()?;
    let mut sorted = offsets.clone();
    sorted.sort_unstable();
    if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        bail!(Invalid, "a sparse tensor gives element {} more than once", pair[0]);
    }
    Ok(offsets)
}

/// Those positions as `i64`, unless one repeats or is broken.
pub(super) fn distinct_offsets(values: &Tensor, positions: &Tensor, shape: &[usize]) -> Option<Tensor> {
    let offsets = sparse_offsets(values, positions, shape).ok()?;
    Some(Tensor::vector(offsets.into_iter().map(|offset| offset as i64).collect()))
}

/// A tensor that is stored as its nonzero elements and their positions.
pub(super) fn densify(values: &Tensor, positions: &Tensor, shape: &[usize], limits: &Limits) -> Result<Tensor> {
    let offsets = sparse_offsets(values, positions, shape)?;
    let mut dense = Tensor::zeros(values.dtype(), shape, limits)?;
    let bytes = dense.bytes_mut()?;
    values.scalars().zip(offsets).for_each(|(value, offset)| value.write(&mut bytes[offset * values.dtype().size()..]));
    Ok(dense)
}

fn decode_tensor(bytes: &Encoded, storage: &Arc<dyn Storage>) -> Result<(String, Tensor)> {
    let message: TensorProto = proto::decode(bytes, "a TensorProto")?;
    ensure!(message.data_location == 0, Unsupported, "a tensor file cannot refer to external data");
    Ok((proto::text(&message.name), from_inline(message, storage)?))
}

pub(super) fn decode_sequence(bytes: &Encoded, storage: &Arc<dyn Storage>) -> Result<(String, OnnxValue)> {
    let message: SequenceProto = proto::decode(bytes, "a SequenceProto")?;
    ensure!(message.elem_type <= HOLDS_TENSOR, Unsupported, "sequences of anything but tensors are not supported");
    let tensors = message.tensor_values.iter().map(|bytes| Ok(decode_tensor(bytes, storage)?.1));
    Ok((proto::text(&message.name), OnnxValue::Sequence(tensors.collect::<Result<_>>()?)))
}

/// Reads a `TensorProto`, and gives its name, which may be empty, and its tensor.
pub fn read_tensor(storage: Arc<dyn Storage>) -> Result<(String, Tensor)> {
    ensure!(!storage.bytes().is_empty(), Invalid, "the file is empty");
    decode_tensor(&proto::share(&storage), &storage)
}

/// Reads the message that holds a value of type `declared`. The bytes alone do not say which message they are.
pub fn read_value(storage: Arc<dyn Storage>, declared: &ValueType) -> Result<(String, OnnxValue)> {
    match declared {
        ValueType::Map { .. } | ValueType::Sequence(_) if declared.key_dtype().is_some() => {
            maps::read(&storage, declared)
        }
        ValueType::Sequence(_) => decode_sequence(&proto::share(&storage), &storage),
        ValueType::Optional(_) => {
            let message: OptionalProto = proto::decode(&proto::share(&storage), "an OptionalProto")?;
            let inner = match (&message.tensor_value, &message.sequence_value) {
                (Some(tensor), None) => Some(decode_tensor(tensor, &storage).context(|| "in an optional")?.1.into()),
                (None, Some(sequence)) => Some(decode_sequence(sequence, &storage)?.1),
                (None, None) => None,
                _ => bail!(Invalid, "an OptionalProto holds both a tensor and a sequence"),
            };
            Ok((proto::text(&message.name), OnnxValue::Optional(inner.map(Box::new))))
        }
        _ => read_tensor(storage).map(|(name, tensor)| (name, tensor.into())),
    }
}

/// Encodes a tensor as a `TensorProto`.
pub fn write_tensor(name: &str, tensor: &Tensor) -> Vec<u8> {
    let dtype = tensor.dtype();
    let pack = |elements: &[u8]| (0..).zip(elements).fold(0, |byte, (at, bits)| byte | bits << (at * dtype.bits()));
    let raw: Vec<u8> = match packed_per_byte(dtype) {
        1 => tensor.bytes().to_vec(),
        per_byte => tensor.bytes().chunks(per_byte).map(pack).collect(),
    };
    let message = TensorProto {
        dims: tensor.shape().iter().map(|&length| length as i64).collect(),
        data_type: code_of(dtype),
        name: name.to_owned().into(),
        raw_data: (dtype != DType::String).then(|| raw.into()),
        string_data: encode_strings(tensor),
        ..TensorProto::default()
    };
    message.encode_to_vec()
}

/// Encodes a value as a `TensorProto`, a `SequenceProto`, a `MapProto` or an `OptionalProto`.
pub fn write_value(name: &str, value: &OnnxValue) -> Vec<u8> {
    match value {
        OnnxValue::Tensor(tensor) => write_tensor(name, tensor),
        OnnxValue::Sequence(tensors) => {
            let tensor_values = tensors.iter().map(|tensor| write_tensor("", tensor).into()).collect();
            SequenceProto {
                name: name.to_owned().into(),
                elem_type: HOLDS_TENSOR,
                tensor_values,
                map_values: Vec::new(),
            }
            .encode_to_vec()
        }
        OnnxValue::Map([keys, values]) => maps::write(name, keys, values),
        OnnxValue::Optional(inner) => {
            let mut message = OptionalProto { name: name.to_owned().into(), ..OptionalProto::default() };
            match inner.as_deref() {
                Some(inner @ OnnxValue::Tensor(_)) => {
                    (message.elem_type, message.tensor_value) = (HOLDS_TENSOR, Some(write_value("", inner).into()));
                }
                Some(inner @ OnnxValue::Sequence(_)) => {
                    (message.elem_type, message.sequence_value) = (HOLDS_SEQUENCE, Some(write_value("", inner).into()));
                }
                Some(nested) => return write_value(name, nested),
                None => {}
            }
            message.encode_to_vec()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::file::InMemory;

    #[test]
    fn every_type_survives_a_round_trip() {
        for &dtype in DType::ALL {
            let element = |index: usize| Ok(Scalar::from_bits(dtype, index as u64 * 0x0123_4567_89ab));
            let tensor = Tensor::from_fn(dtype, &[3, 3], &Limits::default(), element).unwrap();
            let read = read_tensor(InMemory::share(write_tensor("x", &tensor))).unwrap();
            assert_eq!(read, ("x".to_owned(), tensor));
        }
    }

    #[test]
    fn sequences_and_optionals_survive_a_round_trip() {
        let sequence = OnnxValue::Sequence(vec![Tensor::scalar(1i32), Tensor::vector(vec![2, 3])]);
        let of_tensors = ValueType::Sequence(Box::new(ValueType::Tensor { dtype: DType::I32, shape: None }));
        let optional = ValueType::Optional(Box::new(of_tensors.clone()));
        let some = OnnxValue::Optional(Some(Box::new(sequence.clone())));
        for (value, declared) in [(sequence, &of_tensors), (some, &optional), (OnnxValue::Optional(None), &optional)] {
            assert_eq!(read_value(InMemory::share(write_value("s", &value)), declared).unwrap().1, value);
        }
    }

    #[test]
    fn a_shape_larger_than_its_data_is_refused_before_allocating() {
        let message = TensorProto { dims: vec![1 << 40], data_type: 22, int32_data: vec![1], ..Default::default() };
        let error = read_tensor(InMemory::share(message.encode_to_vec())).unwrap_err();
        assert_eq!(error.to_string(), "a tensor of i4[1099511627776] takes 549755813888 values, but has 1");
    }

    #[test]
    fn sparse_tensors_take_offsets_or_coordinates() {
        let (values, limits) = (Tensor::vector(vec![5i32, 7]), Limits::default());
        let dense = Tensor::new(&[2, 2], vec![0, 5, 7, 0]).unwrap();
        for positions in [Tensor::vector(vec![1i64, 2]), Tensor::new(&[2, 2], vec![0i64, 1, 1, 0]).unwrap()] {
            assert_eq!(densify(&values, &positions, &[2, 2], &limits).unwrap(), dense);
        }
        assert!(densify(&values, &Tensor::vector(vec![1i64, 4]), &[2, 2], &limits).is_err());
    }
}
