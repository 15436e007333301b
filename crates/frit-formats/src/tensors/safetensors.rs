//! Hugging Face's format for weights: a JSON table, then the elements, which are used where they lie.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use frit_ir::{Context, DType, Limits, Result, Storage, Tensor, bail, ensure, error};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::Deserialize;

use crate::file;

const TYPES: [(Dtype, DType); 19] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
    (Dtype::F4, DType::F4E2M1),
    (Dtype::F8_E4M3, DType::F8E4M3Fn),
    (Dtype::F8_E4M3FNUZ, DType::F8E4M3Fnuz),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F8_E5M2FNUZ, DType::F8E5M2Fnuz),
    (Dtype::F8_E8M0, DType::F8E8M0),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
];

/// The bytes that hold the table's length.
const PREFIX: usize = 8;

pub(super) fn read(storage: &Arc<dyn Storage>, limits: &Limits) -> Result<Vec<(String, Tensor)>> {
    let (table_bytes, table) = SafeTensors::read_metadata(storage.bytes()).map_err(|error| match error {
        SafeTensorError::InvalidHeaderLength | SafeTensorError::MetadataIncompleteBuffer => {
            error!(Invalid, "the .safetensors file is truncated, or not as long as its header says")
        }
        _ => error!(Invalid, "the .safetensors header is damaged: {}", error.to_string().escape_debug()),
    })?;
    let mut entries: Vec<_> = table.tensors().into_iter().collect();
    entries.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
    let tensor = |info: &TensorInfo| {
        let Some(&(_, dtype)) = TYPES.iter().find(|row| row.0 == info.dtype) else {
            bail!(Unsupported, "tensors of {} are not supported", info.dtype)
        };
        let start = (PREFIX + table_bytes).saturating_add(info.data_offsets.0);
        if dtype != DType::F4E2M1 {
            return Tensor::from_storage(dtype, &info.shape, Arc::clone(storage), start);
        }
        let mut tensor = Tensor::zeros(dtype, &info.shape, limits)?;
        let packed = storage.bytes().get(start..).unwrap_or_default();
        let pairs = tensor.bytes_mut()?.as_chunks_mut().0;
        pairs.iter_mut().zip(packed).for_each(|(pair, byte)| *pair = [byte & 15, byte >> 4]);
        Ok(tensor)
    };
    entries.into_iter().map(|(name, info)| tensor(info).context(|| format!("{name:?}")).map(|t| (name, t))).collect()
}

/// The weights in a Hugging Face model folder: `model.safetensors`, or the shards that its index lists.
pub fn read_checkpoint(folder: &Path, limits: &Limits) -> Result<BTreeMap<String, Tensor>> {
    let (whole, index) = (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
    if whole.exists() || !index.exists() {
        return Ok(super::read(&whole, limits)?.into_iter().collect());
    }
    let places = read_index(file::open(&index)?.bytes()).context(|| index.display())?;
    let mut tensors = BTreeMap::new();
    let shards: BTreeSet<_> = places.values().collect();
    // A missing shard shows before any is copied.
    shards.iter().try_for_each(|shard| file::head(&folder.join(shard)).map(drop))?;
    for shard in shards {
        let listed = |(name, _): &(String, Tensor)| places.get(name) == Some(shard);
        tensors.extend(super::read(&folder.join(shard), limits)?.into_iter().filter(listed));
    }
    match places.iter().find(|(name, _)| !tensors.contains_key(*name)) {
        Some((name, shard)) => bail!(Invalid, "{} lists {name:?} in {shard:?}, which lacks it", index.display()),
        None => Ok(tensors),
    }
}

/// From a checkpoint's index, each tensor's name and its shard's.
pub fn read_index(text: &[u8]) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let places = file::json::<Index>(text).context(|| "the index has no valid \"weight_map\"")?.weight_map;
    for shard in places.values() {
        let beside = Path::new(shard).file_name().is_some_and(|name| name == shard.as_str());
        ensure!(beside, Invalid, "the shard {shard:?} is outside the checkpoint's folder");
    }
    Ok(places)
}

pub(super) fn write(file: &mut dyn Write, tensors: &[(&str, &Tensor)]) -> Result<()> {
    // With the widest types first, every tensor is aligned.
    let mut tensors = tensors.to_vec();
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let (mut entries, mut names, mut end) = (Vec::new(), BTreeSet::from(["__metadata__"]), 0);
    for &(name, tensor) in &tensors {
        ensure!(names.insert(name), Invalid, "the name {name:?} is taken");
        let Some(&(dtype, _)) = TYPES.iter().find(|row| row.1 == tensor.dtype()) else {
            bail!(Unsupported, "{name:?}: safetensors has no {}: write .pb files instead", tensor.dtype())
        };
        let start = end;
        end += (tensor.count() * dtype.bitsize()).div_ceil(8);
        entries
            .push((name.to_owned(), TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets: (start, end) }));
    }
    let table = Metadata::new(None, entries).map_err(|error| error!(Unsupported, "{error}"))?;
    let mut table = serde_json::to_vec(&table).map_err(std::io::Error::from)?;
    table.resize(table.len().next_multiple_of(8), b' ');
    file.write_all(&(table.len() as u64).to_le_bytes())?;
    file.write_all(&table)?;
    for (_, tensor) in tensors {
        match tensor.dtype() {
            DType::F4E2M1 => {
                let mut packed = tensor.bytes().as_chunks().0.iter().map(|[low, high]| low | high << 4);
                packed.try_for_each(|byte| file.write_all(&[byte]))?;
            }
            _ => file.write_all(tensor.bytes())?,
        }
    }
    Ok(())
}
