//! Sorting edges, aggregating messages, and the matmuls that go with them.

use std::sync::Arc;

use frit_compiler::{Program, Step, View};
use frit_ir::{DType, Expr, Message, Op, Reduction, Result, bail};
use frit_simd::microkernel::Storage;
use frit_simd::prepack::{MatrixSource, PackedMatrix};
use frit_simd::sparse::{Aggregate, AggregateMatMul, EntryRows, Factor, MessageSpec, MessageSums, SortEdges};
use frit_simd::{Epilogue, Kernel, Map};

use super::matmul::repeated;
use super::{Bound, Prepared};
use crate::weights::{Elements, Loader};
use crate::{Machine, out_of_memory};

/// Whether `op` is one of this family, and has a kernel when it gives `dtype`.
pub fn has_kernel(op: &Op, dtype: DType) -> bool {
    let combines = |kind: &Reduction| *kind != Reduction::Product && dtype == DType::F32;
    match op {
        Op::SortEdges(_) | Op::EntryRows(_) => true,
        Op::SegmentReduce(kind) => combines(kind),
        Op::Aggregate { kind, message } => combines(kind) && Map::accepts(&message.expr),
        Op::AggregateMatMul { kind, message, finish, .. } => {
            combines(kind) && Map::accepts(&message.expr) && Epilogue::accepts(finish)
        }
        Op::MessageSums(message) => dtype == DType::F32 && Map::accepts(&message.expr),
        _ => false,
    }
}

/// Whether an operator of this family can read its input at `position` through `view`.
pub fn reads(op: &Op, position: usize, view: &View) -> bool {
    let (offsets, message) = match op {
        Op::EntryRows(_) => (Some(0), None),
        Op::SegmentReduce(_) => (Some(1), None),
        Op::Aggregate { message, .. } => (Some(0), Some(message)),
        Op::AggregateMatMul { message, .. } => (Some(1), Some(message)),
        Op::MessageSums(message) => (None, Some(message)),
        _ => (None, None),
    };
    let first = offsets.map_or(0, |offsets| offsets + 1);
    // A table's rows are read many times each, so it pays to bring their elements together first.
    let is_table = message
        .is_some_and(|message| message.operands().any(|(at, indices)| first + at == position && indices.is_some()));
    let last = (1..view.rank()).rfind(|&axis| view.shape[axis] != 1);
    match last {
        _ if offsets == Some(position) => view.is_dense(),
        Some(axis) if is_table => view.strides[axis] == 0 || view.strides[axis] == 1,
        _ => true,
    }
}

/// A step of this family, with the right side of its matmul if that is a weight.
struct Sparse(Option<Arc<PackedMatrix>>);

pub fn prepare(program: &Program, step: &Step, loader: &mut Loader<'_>) -> Result<Box<dyn Prepared>> {
    let Op::AggregateMatMul { .. } = step.op else { return Ok(Box::new(Sparse(None))) };
    let Machine { isa, pool, .. } = loader.machine;
    let packed = loader.pack(program, &step.inputs[0], "", |Elements { bytes, offset, layout, .. }| {
        let source = MatrixSource { bytes, storage: Storage::F32, offset, layout: &layout, batch_axes: 0 };
        let matrix = PackedMatrix::new(isa, &source, pool).map_err(out_of_memory)?;
        let size = matrix.bytes();
        Ok((matrix, size))
    })?;
    Ok(Box::new(Sparse(packed)))
}

impl Prepared for Sparse {
    fn bind(&self, bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
        let Bound { machine, step, inputs, outputs, .. } = *bound;
        let (isa, threads, out) = (machine.isa, machine.threads(), &outputs[0]);
        let dtypes: Vec<_> = step.inputs.iter().map(|view| view.dtype).collect();
        let spec = |message, first: usize| {
            let own = first..first + Message::input_count(message);
            MessageSpec { message, dtypes: &dtypes[own.clone()], inputs: &inputs[own] }
        };
        Ok(match &step.op {
            Op::SortEdges(_) => Box::new(SortEdges::new(dtypes[0], &inputs[0], out.count() - 1, threads)),
            Op::EntryRows(_) => Box::new(EntryRows::new(dtypes[0], inputs[0].count() - 1, out.count(), threads)),
            Op::MessageSums(message) => Box::new(MessageSums::new(isa, spec(message, 0), threads)?),
            Op::Aggregate { kind, message } => {
                Box::new(Aggregate::new(isa, *kind, dtypes[0], spec(message, 1), out, bound.epilogue()?, threads)?)
            }
            Op::SegmentReduce(kind) => {
                let message = Message { expr: Expr::identity(DType::F32), gathered: vec![false] };
                let spec = MessageSpec { message: &message, dtypes: &dtypes[..1], inputs: &inputs[..1] };
                let aggregate = Aggregate::new(isa, *kind, dtypes[1], spec, out, Epilogue::none(isa), threads)?;
                let mut swapped = frit_simd::Sequence::default();
                swapped.push(aggregate, &[1, 0, 2].map(frit_simd::Source::Operand))?;
                Box::new(swapped)
            }
            Op::AggregateMatMul { kind, message, finish, widened } => {
                let (inputs, beside) = inputs.split_at(inputs.len() - usize::from(*widened));
                let beside = beside.first().cloned();
                let shape = [out.shape[0], inputs[0].shape[0] - beside.as_ref().map_or(0, |rows| rows.shape[1])];
                let operands: Vec<_> =
                    inputs[2 + message.input_count()..].iter().map(|view| repeated(view, &shape)).collect();
                let (finish, epilogue) = (Epilogue::new(isa, finish, &shape, &operands)?, bound.epilogue()?);
                let factor = Factor { finish, beside, packed: self.0.clone(), layout: inputs[0].clone(), epilogue };
                Box::new(AggregateMatMul::new(isa, *kind, dtypes[1], spec(message, 2), factor, out, threads)?)
            }
            op => bail!(Internal, "{op} is not a sparse operator"),
        })
    }

    fn holds(&self, position: usize) -> bool {
        position == 0 && self.0.is_some()
    }
}
