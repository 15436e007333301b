//! NumPy's format for one array: a Python dictionary in text, then the elements.

use std::io::{self, Read, Write};
use std::sync::Arc;

use frit_ir::eval::evaluate_op;
use frit_ir::{DType, Limits, List, Op, Result, Sizes, Storage, Tensor, bail, byte_size, ensure, error};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// Far more than the header of any plain array takes.
const MAX_HEADER_BYTES: usize = 1 << 16;

const CODES: [(&str, DType); 12] = [
    ("b1", DType::Bool),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
];

struct Header {
    dtype: DType,
    big_endian: bool,
    fortran_order: bool,
    shape: Vec<usize>,
    /// Where the elements start.
    length: usize,
}

impl Header {
    /// Reads it from the start of a file of `file_bytes` bytes, which must also hold all its elements.
    fn read(file: &mut dyn Read, file_bytes: u64) -> Result<Self> {
        let mut start = [0; 8];
        read_exact(file, &mut start)?;
        ensure!(start.starts_with(MAGIC), Invalid, "this is not an .npy file");
        let width = match start[6] {
            1 => 2,
            2 | 3 => 4,
            version => bail!(Unsupported, "version {version} of the .npy format is not supported"),
        };
        let mut length = [0; 4];
        read_exact(file, &mut length[..width])?;
        let length = u32::from_le_bytes(length) as usize;
        ensure!(length <= MAX_HEADER_BYTES, Invalid, "the .npy header claims to be {length} bytes long");
        let mut text = vec![0; length];
        read_exact(file, &mut text)?;

        let header = Self::parse(&String::from_utf8_lossy(&text), start.len() + width + length)?;
        let (needed, found) =
            (byte_size(header.dtype, &header.shape)?, file_bytes.saturating_sub(header.length as u64));
        ensure!(
            needed as u64 <= found,
            Invalid,
            "the file is truncated: {}{} takes {needed} bytes, but there are only {found}",
            header.dtype,
            List(&header.shape)
        );
        Ok(header)
    }

    /// Reads `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`, in any order and spacing.
    fn parse(text: &str, length: usize) -> Result<Self> {
        let text: String = text.replace('"', "'").split_whitespace().collect();
        let malformed = |key: &str| error!(Invalid, "the .npy header has no valid '{key}'");
        let value = |key| text.split_once(&format!("'{key}':")).map(|(_, rest)| rest).ok_or_else(|| malformed(key));
        let between = |key, open: char, close: char| {
            let inside = value(key)?.strip_prefix(open).and_then(|rest| rest.split_once(close));
            inside.map(|(inside, _)| inside).ok_or_else(|| malformed(key))
        };

        ensure!(!value("descr")?.starts_with('['), Unsupported, "NumPy's structured arrays are not supported");
        let descr = between("descr", '\'', '\'')?;
        let code = descr.trim_start_matches(['<', '>', '|', '=']);
        let Some(&(_, dtype)) = CODES.iter().find(|row| row.0 == code) else {
            let what = match code.chars().next() {
                Some('O') => "pickled objects",
                Some('U' | 'S') => "strings",
                Some('c') => "complex numbers",
                _ => "this type",
            };
            bail!(Unsupported, "NumPy arrays of {what} ({descr:?}) are not supported")
        };
        let fortran_order = value("fortran_order")?.starts_with("True");
        if !fortran_order && !value("fortran_order")?.starts_with("False") {
            return Err(malformed("fortran_order"));
        }
        // Python 2 wrote long integers with an `L`.
        let axes = between("shape", '(', ')')?.split_terminator(',').map(|axis| axis.trim_end_matches('L').parse());
        let shape = axes.collect::<Result<_, _>>().map_err(|_| malformed("shape"))?;
        Ok(Self { dtype, big_endian: descr.starts_with('>'), fortran_order, shape, length })
    }

    fn read_elements(&self, file: &mut dyn Read, limits: &Limits) -> Result<Tensor> {
        let mut stored = self.shape.clone();
        if self.fortran_order {
            stored.reverse();
        }
        let mut tensor = Tensor::zeros(self.dtype, &stored, limits)?;
        let bytes = tensor.bytes_mut()?;
        read_exact(file, bytes)?;
        if self.big_endian {
            bytes.chunks_exact_mut(self.dtype.size()).for_each(<[u8]>::reverse);
        }
        if self.dtype == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        if !self.fortran_order {
            return Ok(tensor);
        }
        let reversal = Op::Transpose((0..stored.len()).rev().collect());
        Ok(evaluate_op(&reversal, &[tensor], &mut Sizes::default(), limits)?.remove(0))
    }
}

fn read_exact(file: &mut dyn Read, bytes: &mut [u8]) -> Result<()> {
    file.read_exact(bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => error!(Invalid, "the file is truncated"),
        _ => error!(Invalid, "the file is damaged: {error}"),
    })
}

/// The array in `storage`, without a copy if it is little-endian and row-major.
pub(super) fn map(storage: Arc<dyn Storage>, limits: &Limits) -> Result<Tensor> {
    let mut file = storage.bytes();
    let header = Header::read(&mut file, storage.bytes().len() as u64)?;
    if header.big_endian || header.fortran_order {
        return header.read_elements(&mut file, limits);
    }
    Tensor::from_storage(header.dtype, &header.shape, storage, header.length)
}

/// The array in a stream of at most `file_bytes` bytes.
pub(super) fn read(file: &mut dyn Read, file_bytes: u64, limits: &Limits) -> Result<Tensor> {
    Header::read(file, file_bytes)?.read_elements(file, limits)
}

pub(super) fn write(file: &mut dyn Write, tensor: &Tensor) -> Result<()> {
    let dtype = tensor.dtype();
    let Some((code, _)) = CODES.iter().find(|row| row.1 == dtype) else {
        bail!(Unsupported, "NumPy has no {dtype}: write .safetensors or .pb files instead")
    };
    let order = if dtype.size() == 1 { '|' } else { '<' };
    let axes: Vec<_> = tensor.shape().iter().map(usize::to_string).collect();
    let shape = format!("({}{})", axes.join(", "), if axes.len() == 1 { "," } else { "" });
    let text = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': {shape}, }}");
    // The elements start at a multiple of 64 bytes.
    let prefix = MAGIC.len() + 4;
    let length = (prefix + text.len() + 1).next_multiple_of(64) - prefix;
    file.write_all(&[MAGIC, &[1, 0], &(length as u16).to_le_bytes()].concat())?;
    writeln!(file, "{text:0$}", length - 1)?;
    Ok(file.write_all(tensor.bytes())?)
}
