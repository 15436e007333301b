//! `MapProto`, and a `SequenceProto` of those, in `.pb` files.

use std::sync::Arc;

use frit_ir::{DType, Limits, Result, Storage, Tensor, ensure};
use prost::Message;

use super::proto::{self, Encoded, MapProto, SequenceProto};
use super::tensor::{decode_sequence, encode_strings, strings_of, write_value};
use super::types::{OnnxValue, ValueType, code_of};

/// The value of `elem_type` in a sequence of maps.
const HOLDS_MAP: i32 = 4;

/// A map's entries, in rising order of their keys. Only one kind of key is there.
struct Entries {
    name: Encoded,
    keys: (Vec<i64>, Vec<Encoded>),
    values: Vec<Tensor>,
}

fn decode_map(bytes: &Encoded, storage: &Arc<dyn Storage>) -> Result<Entries> {
    let MapProto { name, keys, string_keys, values, .. } = proto::decode(bytes, "a MapProto")?;
    let (_, values) = decode_sequence(&values.unwrap_or_default(), storage)?;
    let (count, values) = (keys.len() + string_keys.len(), values.tensors());
    ensure!(keys.is_empty() || string_keys.is_empty(), Invalid, "a map has keys of two types");
    ensure!(values.len() == count, Invalid, "a map has {count} keys, but {} values", values.len());
    ensure!(values.iter().all(|value| value.count() == 1), Unsupported, "a map's values must be single ones");
    let mut order: Vec<_> = (0..count).collect();
    order.sort_by_key(|&at| (keys.get(at), string_keys.get(at)));
    Ok(Entries { name, keys: (pick(&keys, &order), pick(&string_keys, &order)), values: pick(values, &order) })
}

fn pick<T: Clone>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().filter_map(|&at| items.get(at).cloned()).collect()
}

/// The values of all the maps. Floats take the declared type, as ONNX's helpers write Python's floats as `f64`.
fn join_values(maps: &[Entries], dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let (values, limits): (Vec<_>, _) = (maps.iter().flat_map(|map| &map.values).collect(), Limits::default());
    let misfit = values
        .iter()
        .map(|value| value.dtype())
        .find(|&found| found != dtype && !(found.is_float() && dtype.is_float()));
    ensure!(misfit.is_none(), Input, "a map holds {}, but must hold {dtype}", misfit.unwrap_or(dtype));
    match dtype {
        DType::String => {
            Tensor::from_strings(shape, values.iter().flat_map(|value| value.strings()).flatten(), &limits)
        }
        _ => Tensor::from_fn(dtype, shape, &limits, |at| Ok(values[at].get(0))),
    }
}

/// Reads a map or a sequence of maps, whichever is declared.
pub(super) fn read(storage: &Arc<dyn Storage>, declared: &ValueType) -> Result<(String, OnnxValue)> {
    let (bytes, is_sequence) = (proto::share(storage), matches!(declared, ValueType::Sequence(_)));
    let (name, maps) = if is_sequence {
        let message: SequenceProto = proto::decode(&bytes, "a SequenceProto")?;
        ensure!(message.tensor_values.is_empty(), Input, "it is a sequence of tensors, but must be {declared}");
        (message.name, message.map_values.iter().map(|map| decode_map(map, storage)).collect::<Result<_>>()?)
    } else {
        decode_map(&bytes, storage).map(|map| (map.name.clone(), vec![map]))?
    };
    let keys = maps.first().map(|map| map.keys.clone()).unwrap_or_default();
    ensure!(maps.iter().all(|map| map.keys == keys), Unsupported, "the maps of a sequence must have the same keys");
    let keys = match keys {
        (integers, strings)
            if !integers.is_empty() || strings.is_empty() && declared.key_dtype() == Some(DType::I64) =>
        {
            Tensor::vector(integers)
        }
        (_, strings) => strings_of(&[strings.len()], &strings)?,
    };
    let values = join_values(&maps, declared.dtype()?, &[maps.len(), keys.count()][usize::from(!is_sequence)..])?;
    Ok((proto::text(&name), OnnxValue::Map([keys, values])))
}

/// Encodes a map, or a sequence of them if the values are a matrix.
pub(super) fn write(name: &str, keys: &Tensor, values: &Tensor) -> Vec<u8> {
    let mut strings = values.strings().into_iter().flatten();
    let mut singles = values.scalars().map(|number| {
        let text = strings.next().and_then(|text| Tensor::from_strings(&[], [text], &Limits::default()).ok());
        text.unwrap_or_else(|| Tensor::scalar(number))
    });
    let mut next_map = |name: &str| MapProto {
        name: name.to_owned().into(),
        key_type: code_of(keys.dtype()),
        keys: keys.values::<i64>().unwrap_or_default().into_owned(),
        string_keys: encode_strings(keys),
        values: Some(write_value("", &OnnxValue::Sequence(singles.by_ref().take(keys.count()).collect())).into()),
    };
    let &[rows, _] = values.shape() else { return next_map(name).encode_to_vec() };
    let map_values = (0..rows).map(|_| next_map("").encode_to_vec().into()).collect();
    SequenceProto { name: name.to_owned().into(), elem_type: HOLDS_MAP, map_values, ..Default::default() }
        .encode_to_vec()
}
