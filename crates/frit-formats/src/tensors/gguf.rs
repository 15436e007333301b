//! GGUF, llama.cpp's format: metadata, a table of tensors, and their elements, which are used where they lie.

use std::collections::BTreeMap;
use std::sync::Arc;

use frit_ir::quant::{FORMATS, QuantFormat};
use frit_ir::{Context, DType, Limits, MAX_RANK, Result, Storage, Tensor, bail, ensure, error};
use serde_json::{Map, Value};

/// The first bytes of such a file.
pub const MAGIC: &[u8] = b"GGUF";

/// The tensor types that are not block-quantized, by their numbers.
const PLAIN_TYPES: [(u32, DType); 8] = [
    (0, DType::F32),
    (1, DType::F16),
    (24, DType::I8),
    (25, DType::I16),
    (26, DType::I32),
    (27, DType::I64),
    (28, DType::F64),
    (30, DType::BF16),
];

/// How deep arrays of metadata may lie inside each other.
const MOST_DEPTH: usize = 4;

/// The contents of a GGUF file.
#[derive(Debug)]
pub struct Gguf {
    /// Its settings, by their dotted names. As JSON, serde derives can read them.
    pub metadata: Map<String, Value>,
    /// Its tensors by name, with their axes in row-major order. One with a format is `u8`, with a row of blocks for each row.
    pub tensors: BTreeMap<String, (Tensor, Option<&'static QuantFormat>)>,
}

/// What is left of a file's header.
struct Reader<'a> {
    rest: &'a [u8],
    limits: &'a Limits,
    /// The memory that the metadata takes so far.
    held: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..count).ok_or_else(|| error!(Invalid, "the GGUF file ends inside its header"))
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(|bytes| std::array::from_fn(|at| bytes[at]))
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        self.bytes().map(|bytes| usize::try_from(u64::from_le_bytes(bytes)).unwrap_or(usize::MAX))
    }

    /// The number of some items, each of which takes at least a byte of the file.
    fn count(&mut self, items: &str) -> Result<usize> {
        let count = self.size()?;
        ensure!(
            count <= self.rest.len(),
            Invalid,
            "the GGUF file is truncated or damaged: it announces {count} {items}"
        );
        Ok(count)
    }

    fn text(&mut self) -> Result<String> {
        let length = self.count("bytes of text")?;
        self.take(length).map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    fn value(&mut self, kind: u32, depth: usize) -> Result<Value> {
        Ok(match kind {
            0 => self.bytes().map(u8::from_le_bytes)?.into(),
            1 => self.bytes().map(i8::from_le_bytes)?.into(),
            2 => self.bytes().map(u16::from_le_bytes)?.into(),
            3 => self.bytes().map(i16::from_le_bytes)?.into(),
            4 => self.u32()?.into(),
            5 => self.bytes().map(i32::from_le_bytes)?.into(),
            6 => self.bytes().map(f32::from_le_bytes)?.into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.text()?.into(),
            9 => {
                ensure!(depth < MOST_DEPTH, Invalid, "arrays lie more than {MOST_DEPTH} deep inside each other");
                let (kind, count, mut items) = (self.u32()?, self.count("items of an array")?, Vec::new());
                self.limits.holding(self.held).reserve(&mut items, count, "the metadata")?;
                self.held += count * size_of::<Value>();
                (0..count).try_for_each(|_| self.value(kind, depth + 1).map(|item| items.push(item)))?;
                Value::Array(items)
            }
            10 => self.bytes().map(u64::from_le_bytes)?.into(),
            11 => self.bytes().map(i64::from_le_bytes)?.into(),
            12 => self.bytes().map(f64::from_le_bytes)?.into(),
            _ => bail!(Invalid, "there is no type of metadata with the number {kind}"),
        })
    }

    /// A tensor's shape, its type and its offset.
    fn tensor(&mut self) -> Result<(Vec<usize>, u32, usize)> {
        let rank = self.u32()? as usize;
        ensure!((1..=MAX_RANK).contains(&rank), Invalid, "it has {rank} axes");
        let mut shape = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok((shape, self.u32()?, self.size()?))
    }
}

/// Reads a file's header. The tensors refer to `storage`.
pub fn read(storage: &Arc<dyn Storage>, limits: &Limits) -> Result<Gguf> {
    let mut reader = Reader { rest: storage.bytes(), limits, held: 0 };
    ensure!(reader.take(MAGIC.len()).is_ok_and(|magic| magic == MAGIC), Invalid, "this is not a GGUF file");
    let version = reader.u32()?;
    ensure!(version.swap_bytes() > 3, Unsupported, "the GGUF file is big-endian, or has the version 0");
    ensure!(matches!(version, 2 | 3), Unsupported, "the GGUF file has the version {version}, and Frit reads 2 and 3");
    let (tensors, settings) = (reader.count("tensors")?, reader.count("settings")?);

    let mut metadata = Map::new();
    for _ in 0..settings {
        let key = reader.text()?;
        let value = reader.u32().and_then(|kind| reader.value(kind, 0)).context(|| format!("{key:?}"))?;
        ensure!(!metadata.contains_key(&key), Invalid, "the setting {key:?} is given twice");
        metadata.insert(key, value);
    }
    let mut table = BTreeMap::new();
    for _ in 0..tensors {
        let name = reader.text()?;
        let entry = reader.tensor().context(|| format!("tensor {name:?}"))?;
        ensure!(!table.contains_key(&name), Invalid, "the tensor {name:?} is given twice");
        table.insert(name, entry);
    }

    let alignment = metadata.get("general.alignment").map_or(Some(32), Value::as_u64);
    let alignment = alignment.filter(|alignment| alignment.is_power_of_two() && *alignment <= 1 << 30);
    let alignment = alignment.ok_or_else(|| error!(Invalid, "\"general.alignment\" must be a power of two"))?;
    let start = (storage.bytes().len() - reader.rest.len()).next_multiple_of(alignment as usize);
    let tensor = |(mut shape, number, offset): (Vec<usize>, u32, usize)| {
        let format = FORMATS.iter().find(|format| format.gguf_type() == Some(number));
        let dtype = match (PLAIN_TYPES.iter().find(|row| row.0 == number), format.zip(shape.last_mut())) {
            (Some(&(_, dtype)), _) => dtype,
            (None, Some((format, row))) => {
                ensure!(*row % format.block() == 0, Invalid, "its rows of {row} are not whole blocks of {format}");
                *row = (*row / format.block()).saturating_mul(format.bytes());
                DType::U8
            }
            (None, None) => bail!(Unsupported, "it has the GGUF type {number}, which Frit does not read"),
        };
        let tensor = Tensor::from_storage(dtype, &shape, Arc::clone(storage), start.saturating_add(offset));
        tensor.context(|| "the GGUF file is truncated or damaged").map(|tensor| (tensor, format))
    };
    let named = |(name, entry)| tensor(entry).context(|| format!("tensor {name:?}")).map(|tensor| (name, tensor));
    Ok(Gguf { metadata, tensors: table.into_iter().map(named).collect::<Result<_>>()? })
}
