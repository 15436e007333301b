//! Sequences whose length is only found at run time, packed as [`Ragged`] describes.

use std::sync::Arc;

use frit_ir::{CustomOp, DType, Dim, Limits, List, MAX_RANK, Result, Tensor, Value, bail, byte_size, ensure, error};

use crate::onnx::context::Context;
use crate::onnx::form::Outline;
use crate::onnx::item::{CommonShape, Item, Ragged};

/// The length of a row of shapes. It fits any rank, so that a sequence keeps its type whatever is put in.
const ROW: usize = 1 + MAX_RANK;

/// The two tensors of a packed sequence.
pub(in crate::onnx) fn outlines(dtype: DType) -> Vec<Outline> {
    vec![(dtype, vec![None]), (DType::I64, vec![None, Some(ROW.into())])]
}

fn row(shape: &[Dim]) -> impl Iterator<Item = Dim> {
    [shape.len().into()].into_iter().chain(shape.iter().cloned()).chain(std::iter::repeat(Dim::ZERO)).take(ROW)
}

/// The sequence of the tensors along the first axis of `stack`, each in this shape.
pub(super) fn uniform(cx: &mut Context, stack: Value, shape: &[Dim]) -> Result<Ragged> {
    let ty = cx.graph.ty(stack).clone();
    let row = cx.graph.sizes(&row(shape).collect::<Vec<_>>())?;
    let shapes = cx.graph.broadcast(row, &[ty.shape[0].clone(), ROW.into()])?;
    Ok(Ragged { data: cx.graph.reshape(stack, &[ty.count()])?, shapes, common: CommonShape::of(shape) })
}

/// A sequence of either kind in its packed form.
pub(in crate::onnx) fn pack(cx: &mut Context, sequence: &Item) -> Result<Ragged> {
    let (dtype, values) = match sequence {
        Item::Ragged(ragged) => return Ok(ragged.clone()),
        Item::List(dtype, values) => (*dtype, values),
        _ => bail!(Invalid, "a sequence is needed"),
    };
    let (mut parts, mut rows, mut common) = (Vec::new(), Vec::new(), CommonShape::Any);
    for &value in values {
        let ty = cx.graph.ty(value).clone();
        parts.push(cx.graph.reshape(value, &[ty.count()])?);
        rows.extend(row(&ty.shape));
        common = common.join(&CommonShape::of(&ty.shape));
    }
    let data = match parts.is_empty() {
        true => cx.graph.constant(Tensor::zeros(dtype, &[0], cx.limits())?)?,
        false => cx.graph.concat(&parts, 0)?,
    };
    Ok(Ragged { data, shapes: cx.tensor_of(&rows, DType::I64, &[values.len().into(), ROW.into()])?, common })
}

/// The tensors of a packed sequence.
pub(in crate::onnx) fn unpack(data: &Tensor, shapes: &Tensor) -> Result<Vec<Tensor>> {
    locate(data, shapes)?.into_iter().map(|(shape, bytes)| Tensor::from_bytes(data.dtype(), &shape, bytes)).collect()
}

/// A tensor's shape and bytes.
type Part<'a> = (Vec<usize>, &'a [u8]);

fn locate<'a>(data: &'a Tensor, shapes: &Tensor) -> Result<Vec<Part<'a>>> {
    let broken = || error!(Internal, "a packed sequence is inconsistent");
    let mut rest = data.bytes();
    let part = |row: &[i64]| {
        let lengths = row[1..].get(..row[0] as usize).ok_or_else(broken)?;
        let shape: Vec<_> = lengths.iter().map(|&length| length as usize).collect();
        let bytes = rest.split_off(..byte_size(data.dtype(), &shape)?).ok_or_else(broken)?;
        Ok((shape, bytes))
    };
    shapes.values::<i64>()?.chunks_exact(ROW).map(part).collect()
}

fn repack(dtype: DType, parts: &[Part], limits: &Limits) -> Result<Vec<Tensor>> {
    let total = parts.iter().map(|part| part.1.len()).sum::<usize>();
    let mut data = Tensor::zeros(dtype, &[total / dtype.size()], limits)?;
    let mut rows = vec![0i64; parts.len() * ROW];
    let mut rest = data.bytes_mut()?;
    for ((shape, bytes), row) in parts.iter().zip(rows.chunks_exact_mut(ROW)) {
        row.iter_mut().zip([&shape.len()].into_iter().chain(shape)).for_each(|(slot, &number)| *slot = number as i64);
        let (head, tail) = rest.split_at_mut(bytes.len());
        head.copy_from_slice(bytes);
        rest = tail;
    }
    Ok(vec![data, Tensor::new(&[parts.len(), ROW], rows)?])
}

/// A position in a sequence of `length` tensors, counted from the front. `past_end` is 1 where the end is one.
pub(super) fn resolve_position(position: i128, length: usize, past_end: usize) -> Result<usize> {
    let from_front = if position < 0 { position + length as i128 } else { position };
    let fits = (0..(length + past_end) as i128).contains(&from_front);
    ensure!(fits, Input, "position {position} is out of range for a sequence of length {length}");
    Ok(from_front as usize)
}

/// The work on packed sequences that primitives can't do.
#[derive(Clone, Copy)]
pub(super) enum Host {
    /// `(data, shapes, position)`: the tensor there.
    At,
    /// `(data, shapes, position)`: the sequence without the tensor there.
    Erase,
    /// `(data, shapes, position, tensor)`: the sequence with the tensor there.
    Insert,
    /// `(data, shapes)`: the tensors joined along an axis, which may be a new one.
    Concat { axis: usize, is_new: bool },
    /// `(x, lengths)`: the sequence of its parts along an axis.
    Split(usize),
}

impl Host {
    pub fn apply(self, cx: &mut Context, inputs: &[Value], outputs: Vec<Outline>) -> Result<Vec<Value>> {
        cx.host(Arc::new(self), inputs, outputs)
    }
}

impl CustomOp for Host {
    fn name(&self) -> &str {
        match self {
            Self::At => "sequence_at",
            Self::Erase => "sequence_erase",
            Self::Insert => "sequence_insert",
            Self::Concat { .. } => "sequence_concat",
            Self::Split(_) => "sequence_split",
        }
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let dtype = inputs[0].dtype();
        let parts = || locate(&inputs[0], &inputs[1]);
        let position = |past_end| resolve_position(inputs[2].get(0).to_i128(), inputs[1].shape()[0], past_end);
        match *self {
            Self::At => {
                let (shape, bytes) = parts()?.swap_remove(position(0)?);
                Ok(vec![Tensor::from_bytes(dtype, &shape, bytes)?])
            }
            Self::Erase => {
                let mut parts = parts()?;
                parts.remove(position(0)?);
                repack(dtype, &parts, limits)
            }
            Self::Insert => {
                let mut parts = parts()?;
                parts.insert(position(1)?, (inputs[3].shape().to_vec(), inputs[3].bytes()));
                repack(dtype, &parts, limits)
            }
            Self::Concat { axis, is_new } => Ok(vec![concat(dtype, parts()?, axis, is_new, limits)?]),
            Self::Split(axis) => split(&inputs[0], &inputs[1], axis, limits),
        }
    }
}

fn concat(dtype: DType, mut parts: Vec<Part>, axis: usize, is_new: bool, limits: &Limits) -> Result<Tensor> {
    ensure!(!parts.is_empty(), Input, "an empty sequence can't be joined");
    parts.iter_mut().filter(|_| is_new).for_each(|(shape, _)| shape.insert(axis, 1));
    let mut shape = parts[0].0.clone();
    for (other, _) in &parts[1..] {
        let fits = other[..axis] == shape[..axis] && other[axis + 1..] == shape[axis + 1..];
        ensure!(fits, Shape, "cannot join {} and {} along axis {axis}", List(&parts[0].0), List(other));
        shape[axis] = shape[axis].saturating_add(other[axis]);
    }
    let mut joined = Tensor::zeros(dtype, &shape, limits)?;
    let rows = if joined.count() == 0 { 0 } else { shape[..axis].iter().product() };
    let mut rest = joined.bytes_mut()?;
    for row in 0..rows {
        for (_, bytes) in &parts {
            let width = bytes.len() / rows;
            let (head, tail) = rest.split_at_mut(width);
            head.copy_from_slice(&bytes[row * width..][..width]);
            rest = tail;
        }
    }
    Ok(joined)
}

fn split(x: &Tensor, lengths: &Tensor, axis: usize, limits: &Limits) -> Result<Vec<Tensor>> {
    let (lengths, whole) = (lengths.values::<i64>()?, x.shape()[axis]);
    let total: i128 = lengths.iter().copied().map(i128::from).sum();
    let fits = total == whole as i128 && lengths.iter().all(|&length| length >= 0);
    ensure!(fits, Shape, "parts of {total} in all, or a negative one, don't split an axis of length {whole}");
    let mut data = Tensor::zeros(x.dtype(), &[x.count()], limits)?;
    let mut shapes = Tensor::zeros(DType::I64, &[lengths.len(), ROW], limits)?;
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
