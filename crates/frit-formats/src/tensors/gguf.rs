//! GGUF, llama.cpp's format: metadata, a table of tensors, and their elements, which are used where they lie.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use frit_ir::quant::{FORMATS, QuantFormat};
use frit_ir::{Bytes, Context, DType, MAX_RANK, Result, Storage, Tensor, bail, byte_size, ensure, error};
use serde::Serialize;

use crate::file;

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

/// The longest header. With the largest vocabularies, one has 16 MiB.
const MOST_HEADER: usize = 128 << 20;

/// The most tensors, and the most settings.
const MOST_ENTRIES: usize = 1 << 20;

/// Tensors by name, with their axes in row-major order. One with a format is `u8`, with a row of blocks for each row.
pub type Tensors = BTreeMap<String, (Tensor, Option<&'static QuantFormat>)>;

/// Where a tensor lies.
struct Entry {
    dtype: DType,
    shape: Vec<usize>,
    format: Option<&'static QuantFormat>,
    offset: usize,
}

/// All that comes before the tensors' elements.
pub struct Header {
    /// Each setting as JSON text, which is far smaller than a tree of values.
    settings: BTreeMap<String, Vec<u8>>,
    table: BTreeMap<String, Entry>,
}

struct Reader<'a> {
    source: &'a mut dyn Read,
    position: usize,
    /// The length of the file.
    length: usize,
}

fn put(json: &mut Vec<u8>, value: impl Serialize) -> Result<()> {
    Ok(serde_json::to_writer(json, &value).map_err(io::Error::from)?)
}

impl Reader<'_> {
    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.position += bytes.len();
        ensure!(self.position <= self.length, Invalid, "the GGUF file is truncated: it ends inside its header");
        ensure!(self.position <= MOST_HEADER, Invalid, "the GGUF header is longer than {}", Bytes(MOST_HEADER));
        Ok(self.source.read_exact(bytes)?)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        self.bytes().map(|bytes| usize::try_from(u64::from_le_bytes(bytes)).unwrap_or(usize::MAX))
    }

    /// The number of some items, each of which takes at least a byte of the file.
    fn count(&mut self, items: &str, most: usize) -> Result<usize> {
        let count = self.size()?;
        let fits = count <= most.min(self.length - self.position);
        ensure!(fits, Invalid, "the GGUF file is truncated or damaged: it announces {count} {items}");
        Ok(count)
    }

    fn text(&mut self) -> Result<String> {
        let mut bytes = vec![0; self.count("bytes of text", MOST_HEADER)?];
        self.fill(&mut bytes).map(|()| String::from_utf8_lossy(&bytes).into_owned())
    }

    fn value(&mut self, kind: u32, depth: usize, json: &mut Vec<u8>) -> Result<()> {
        match kind {
            0 => put(json, u8::from_le_bytes(self.bytes()?)),
            1 => put(json, i8::from_le_bytes(self.bytes()?)),
            2 => put(json, u16::from_le_bytes(self.bytes()?)),
            3 => put(json, i16::from_le_bytes(self.bytes()?)),
            4 => put(json, self.u32()?),
            5 => put(json, i32::from_le_bytes(self.bytes()?)),
            6 => put(json, f32::from_le_bytes(self.bytes()?)),
            7 => put(json, self.bytes()? != [0]),
            8 => put(json, self.text()?),
            9 => {
                ensure!(depth < MOST_DEPTH, Invalid, "arrays lie more than {MOST_DEPTH} deep inside each other");
                let kind = self.u32()?;
                json.push(b'[');
                for item in 0..self.count("items of an array", 16 * MOST_ENTRIES)? {
                    json.extend((item > 0).then_some(b','));
                    self.value(kind, depth + 1, json)?;
                }
                json.push(b']');
                Ok(())
            }
            10 => put(json, u64::from_le_bytes(self.bytes()?)),
            11 => put(json, i64::from_le_bytes(self.bytes()?)),
            12 => put(json, f64::from_le_bytes(self.bytes()?)),
            _ => bail!(Invalid, "there is no type of metadata with the number {kind}"),
        }
    }

    fn entry(&mut self) -> Result<Entry> {
        let rank = self.u32()? as usize;
        ensure!((1..=MAX_RANK).contains(&rank), Invalid, "it has {rank} axes");
        let mut shape = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let (number, row) = (self.u32()?, &mut shape[rank - 1]);
        let format = FORMATS.iter().find(|format| format.gguf_type() == Some(number));
        let dtype = match (PLAIN_TYPES.iter().find(|row| row.0 == number), format) {
            (Some(&(_, dtype)), _) => dtype,
            (None, Some(format)) => {
                ensure!(*row % format.block() == 0, Invalid, "its rows of {row} are not whole blocks of {format}");
                *row = (*row / format.block()).saturating_mul(format.bytes());
                DType::U8
            }
            (None, None) => bail!(Unsupported, "it has the GGUF type {number}, which Frit does not read"),
        };
        Ok(Entry { dtype, shape, format, offset: self.size()? })
    }
}

impl Header {
    /// Reads the header of a file, and no more of it.
    pub fn open(path: &Path) -> Result<Self> {
        let file = file::open_regular(path)?;
        let length = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
        Self::read(&mut BufReader::new(file), length).context(|| path.display())
    }

    /// Reads the start of a file of this length, and checks that the tensors lie inside it.
    pub fn read(source: &mut dyn Read, length: usize) -> Result<Self> {
        let mut reader = Reader { source, position: 0, length };
        ensure!(reader.bytes::<4>().is_ok_and(|magic| magic == MAGIC), Invalid, "this is not a GGUF file");
        let version = reader.u32()?;
        ensure!(version.swap_bytes() > 3, Unsupported, "the GGUF file is big-endian, or has the version 0");
        ensure!(
            matches!(version, 2 | 3),
            Unsupported,
            "the GGUF file has the version {version}, and Frit reads 2 and 3"
        );
        let (tensors, settings) = (reader.count("tensors", MOST_ENTRIES)?, reader.count("settings", MOST_ENTRIES)?);

        let mut header = Self { settings: BTreeMap::new(), table: BTreeMap::new() };
        for _ in 0..settings {
            let (key, mut json) = (reader.text()?, Vec::new());
            reader.u32().and_then(|kind| reader.value(kind, 0, &mut json)).context(|| format!("{key:?}"))?;
            ensure!(!header.settings.contains_key(&key), Invalid, "the setting {key:?} is given twice");
            header.settings.insert(key, json);
        }
        for _ in 0..tensors {
            let name = reader.text()?;
            let entry = reader.entry().context(|| format!("tensor {name:?}"))?;
            ensure!(!header.table.contains_key(&name), Invalid, "the tensor {name:?} is given twice");
            header.table.insert(name, entry);
        }

        let alignment = header.number("general.alignment")?.unwrap_or(32);
        ensure!(alignment.is_power_of_two(), Invalid, "\"general.alignment\" must be a power of two");
        let start = reader.position.next_multiple_of(alignment as usize);
        for (name, Entry { dtype, shape, offset, .. }) in &mut header.table {
            *offset = offset.saturating_add(start);
            let end = offset.saturating_add(byte_size(*dtype, shape).unwrap_or(usize::MAX));
            ensure!(
                end <= length,
                Invalid,
                "the GGUF file is truncated or damaged: tensor {name:?} ends at byte {end}, and the file has {length}"
            );
        }
        Ok(header)
    }

    fn number(&self, key: &str) -> Result<Option<u32>> {
        self.settings.get(key).map(|json| file::json(json).context(|| format!("{key:?}"))).transpose()
    }

    /// The settings, as a JSON object with dotted keys.
    pub fn metadata(&self) -> Result<String> {
        let mut json = vec![b'{'];
        for (position, (key, value)) in self.settings.iter().enumerate() {
            json.extend((position > 0).then_some(b','));
            put(&mut json, key)?;
            json.push(b':');
            json.extend(value);
        }
        json.push(b'}');
        String::from_utf8(json).map_err(|cause| error!(Internal, "{cause}"))
    }

    /// The files of the model whose first or only file is `path`, and has this header.
    fn parts(&self, path: &Path) -> Result<Vec<PathBuf>> {
        let count = self.number("split.count")?.unwrap_or(1).min(u16::MAX.into());
        if count <= 1 {
            return Ok(vec![path.to_owned()]);
        }
        let suffix = |part: u32| format!("-{part:05}-of-{count:05}");
        let (name, first) = (path.file_name().unwrap_or_default().to_string_lossy(), suffix(1));
        let Some((stem, extension)) = name.rsplit_once(&first).filter(|_| self.number("split.no") == Ok(Some(0)))
        else {
            bail!(
                Invalid,
                "{} is one of {count} parts: give the first, whose name ends in {first}.gguf",
                path.display()
            )
        };
        Ok((1..=count).map(|part| path.with_file_name(format!("{stem}{}{extension}", suffix(part)))).collect())
    }
}

/// The tensors of one file. They refer to `storage`.
pub fn read(storage: &Arc<dyn Storage>) -> Result<Tensors> {
    let tensor = |(name, Entry { dtype, shape, format, offset })| {
        Ok((name, (Tensor::from_storage(dtype, &shape, Arc::clone(storage), offset)?, format)))
    };
    Header::read(&mut storage.bytes(), storage.bytes().len())?.table.into_iter().map(tensor).collect()
}

/// The tensors of a file, and of the parts that follow it if it is split.
pub fn open(path: &Path) -> Result<Tensors> {
    let first = Header::open(path)?;
    let (parts, announced) = (first.parts(path)?, first.number("split.tensors.count")?);
    // A part that is missing or damaged shows before any is copied.
    parts[1..].iter().try_for_each(|part| Header::open(part).map(drop))?;
    let mut tensors = Tensors::new();
    for part in parts {
        tensors.append(&mut read(&file::open(&part)?).context(|| part.display())?);
    }
    let (found, announced) = (tensors.len(), announced.map_or(tensors.len(), |count| count as usize));
    ensure!(found == announced, Invalid, "{}: its parts have {found} tensors, and not {announced}", path.display());
    Ok(tensors)
}
