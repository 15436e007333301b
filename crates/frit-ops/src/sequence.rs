//! Sequences whose length is only found at run time.
//!
//! One is packed into two tensors: `data`, a vector of all its elements, and `shapes`, which has an `i64` row for each
//! tensor with its rank, its lengths, and then zeros.

use frit_ir::{CustomOp, DType, Limits, List, MAX_RANK, Result, Tensor, bail, byte_size, ensure, error};

/// The length of a row of shapes. It fits any rank, so that a sequence keeps its type whatever is put in.
pub const ROW: usize = 1 + MAX_RANK;

const PURPOSE: &str = "a sequence";

/// The tensors of a packed sequence.
pub fn unpack(data: &Tensor, shapes: &Tensor) -> Result<Vec<Tensor>> {
    /// More than a tensor of ordinary rank allocates beside its elements.
    const OVERHEAD: usize = 256;
    let (limits, rows) = (Limits::default(), shapes.values()?);
    let parts = locate(data, &rows, &limits)?;
    limits.probe_memory(data.bytes().len() + parts.len() * OVERHEAD, PURPOSE)?;
    parts.iter().map(|part| part.to_tensor(data.dtype(), &limits)).collect()
}

/// One tensor of a packed sequence.
#[derive(Clone, Copy)]
struct Part<'a> {
    lengths: &'a [i64],
    bytes: &'a [u8],
}

impl Part<'_> {
    fn shape(self) -> Vec<usize> {
        self.lengths.iter().map(|&length| length as usize).collect()
    }

    fn to_tensor(self, dtype: DType, limits: &Limits) -> Result<Tensor> {
        limits.check_memory(self.bytes.len(), PURPOSE)?;
        Tensor::from_bytes(dtype, &self.shape(), self.bytes)
    }
}

/// The parts, with room for one more.
fn locate<'a>(data: &'a Tensor, rows: &'a [i64], limits: &Limits) -> Result<Vec<Part<'a>>> {
    let broken = || error!(Internal, "a packed sequence is inconsistent");
    let (mut rest, mut parts) = (data.bytes(), Vec::new());
    limits.reserve(&mut parts, rows.len() / ROW + 1, PURPOSE)?;
    for row in rows.chunks_exact(ROW) {
        let mut part = Part { lengths: row[1..].get(..row[0] as usize).ok_or_else(broken)?, bytes: &[] };
        part.bytes = rest.split_off(..byte_size(data.dtype(), &part.shape())?).ok_or_else(broken)?;
        parts.push(part);
    }
    Ok(parts)
}

fn repack(dtype: DType, parts: &[Part], limits: &Limits) -> Result<Vec<Tensor>> {
    let total = parts.iter().map(|part| part.bytes.len()).sum::<usize>();
    let mut data = Tensor::zeros(dtype, &[total / dtype.size()], limits)?;
    let mut rows = limits.holding(total).filled(0i64, parts.len() * ROW, PURPOSE)?;
    let mut rest = data.bytes_mut()?;
    for (Part { lengths, bytes }, row) in parts.iter().zip(rows.chunks_exact_mut(ROW)) {
        row[0] = lengths.len() as i64;
        row[1..][..lengths.len()].copy_from_slice(lengths);
        let (head, tail) = rest.split_at_mut(bytes.len());
        head.copy_from_slice(bytes);
        rest = tail;
    }
    Ok(vec![data, Tensor::new(&[parts.len(), ROW], rows)?])
}

/// A position in a sequence of `length` tensors, counted from the front. `past_end` is 1 where the end is one.
pub fn resolve_position(position: i128, length: usize, past_end: usize) -> Result<usize> {
    let from_front = if position < 0 { position + length as i128 } else { position };
    let fits = (0..(length + past_end) as i128).contains(&from_front);
    ensure!(fits, Input, "position {position} is out of range for a sequence of length {length}");
    Ok(from_front as usize)
}

/// The work on packed sequences that primitives can't do.
#[derive(Clone, Copy)]
pub enum SequenceOp {
    /// `(data, shapes, position)`: the tensor there.
    At,
    /// `(data, shapes, position)`: the sequence without the tensor there.
    Erase,
    /// `(data, shapes, position, tensor)`: the sequence with the tensor there.
    Insert,
    /// `(data, shapes)`: the tensors joined along an axis, which may be a new one.
    Concat {
        /// The axis.
        axis: usize,
        /// Whether the tensors do not have it yet.
        is_new: bool,
    },
    /// `(x, lengths)`: the sequence of its parts along an axis.
    Split(usize),
}

impl CustomOp for SequenceOp {
    fn name(&self) -> &str {
        match self {
            Self::At => "sequence_at",
            Self::Erase => "sequence_erase",
            Self::Insert => "sequence_insert",
            Self::Concat { .. } => "sequence_concat",
            Self::Split(_) => "sequence_split",
        }
    }

    fn reads_strings(&self) -> bool {
        false
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        // A split's lengths are `i64`s too.
        let (dtype, rows) = (inputs[0].dtype(), inputs[1].values::<i64>()?);
        let parts = || locate(&inputs[0], &rows, limits);
        let position = |past_end| resolve_position(inputs[2].get(0).to_i128(), inputs[1].shape()[0], past_end);
        match *self {
            Self::At => Ok(vec![parts()?[position(0)?].to_tensor(dtype, limits)?]),
            Self::Erase => {
                let mut parts = parts()?;
                parts.remove(position(0)?);
                repack(dtype, &parts, limits)
            }
            Self::Insert => {
                let lengths: Vec<_> = inputs[3].shape().iter().map(|&length| length as i64).collect();
                let mut parts = parts()?;
                parts.insert(position(1)?, Part { lengths: &lengths, bytes: inputs[3].bytes() });
                repack(dtype, &parts, limits)
            }
            Self::Concat { axis, is_new } => Ok(vec![concat(dtype, &parts()?, axis, is_new, limits)?]),
            Self::Split(axis) => split(&inputs[0], &rows, axis, limits),
        }
    }
}

fn concat(dtype: DType, parts: &[Part], axis: usize, is_new: bool, limits: &Limits) -> Result<Tensor> {
    let mut shapes = parts.iter().map(|part| {
        let mut shape = part.shape();
        if is_new {
            shape.insert(axis, 1);
        }
        shape
    });
    let Some(first) = shapes.next() else { bail!(Input, "an empty sequence can't be joined") };
    let mut shape = first.clone();
    for other in shapes {
        let fits = other[..axis] == shape[..axis] && other[axis + 1..] == shape[axis + 1..];
        ensure!(fits, Shape, "cannot join {} and {} along axis {axis}", List(&first), List(&other));
        shape[axis] = shape[axis].saturating_add(other[axis]);
    }
    let mut joined = Tensor::zeros(dtype, &shape, limits)?;
    let rows = if joined.count() == 0 { 0 } else { shape[..axis].iter().product() };
    let mut rest = joined.bytes_mut()?;
    for row in 0..rows {
        for Part { bytes, .. } in parts {
            let width = bytes.len() / rows;
            let (head, tail) = rest.split_at_mut(width);
            head.copy_from_slice(&bytes[row * width..][..width]);
            rest = tail;
        }
    }
    Ok(joined)
}

fn split(x: &Tensor, lengths: &[i64], axis: usize, limits: &Limits) -> Result<Vec<Tensor>> {
    let whole = x.shape()[axis];
    let total: i128 = lengths.iter().copied().map(i128::from).sum();
    let fits = total == whole as i128 && lengths.iter().all(|&length| length >= 0);
    ensure!(fits, Shape, "parts of {total} in all, or a negative one, don't split an axis of length {whole}");
    let mut data = Tensor::zeros(x.dtype(), &[x.count()], limits)?;
    let mut shapes = Tensor::zeros(DType::I64, &[lengths.len(), ROW], &limits.holding(data.bytes().len()))?;
    let unit = x.shape()[axis + 1..].iter().product::<usize>() * x.dtype().size();
    let (mut rest, mut start) = (data.bytes_mut()?, 0);
    for (&length, row) in lengths.iter().zip(shapes.bytes_mut()?.chunks_exact_mut(ROW * 8)) {
        let mut numbers = [&[x.rank()], x.shape()].concat();
        numbers[axis + 1] = length as usize;
        row.chunks_exact_mut(8).zip(numbers).for_each(|(slot, n)| slot.copy_from_slice(&(n as u64).to_le_bytes()));
        let width = length as usize * unit;
        for source in x.bytes().chunks_exact((whole * unit).max(1)) {
            let (head, tail) = rest.split_at_mut(width);
            head.copy_from_slice(&source[start..start + width]);
            rest = tail;
        }
        start += width;
    }
    Ok(vec![data, shapes])
}
