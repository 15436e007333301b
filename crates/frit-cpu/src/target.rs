//! The layouts and fusions that the CPU's kernels take. The compiler copies around the rest.

use frit_compiler::{Precision, Program, Step, Target, View};
use frit_ir::{DType, Dim, Expr, Linear, Op};
use frit_simd::Epilogue;
use frit_simd::conv::THIN;

use crate::ops::{int8_conv, linear, sparse};
use crate::{Cpu, bf16};

impl Target for Cpu {
    fn widens(&self, _: DType) -> bool {
        true
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn converts_on_access(&self, program: &Program) -> Vec<bool> {
        bf16::narrowable(self.machine.isa, program)
    }

    fn multiplies_bytes(&self) -> bool {
        true
    }

    fn slides_over_bytes(&self, op: &Op, shape: &[Dim]) -> bool {
        int8_conv::pays(self.machine.isa, op, shape)
    }

    fn has_kernel(&self, op: &Op, dtype: DType) -> bool {
        sparse::has_kernel(op, dtype)
    }

    fn fuses_linear(&self, settings: &Linear) -> bool {
        linear::fuses(settings)
    }

    fn runs_as_epilogue(&self, expr: &Expr) -> bool {
        Epilogue::accepts(expr)
    }

    fn takes_epilogue(&self, op: &Op, dtype: DType, result: DType) -> bool {
        match op {
            Op::MatMul => dtype == DType::F32,
            Op::Int8MatMul | Op::Int8Conv { .. } | Op::Linear(_) => true,

            Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } => dtype == DType::F32 && result == DType::F32,

            Op::Normalize { .. } => dtype == DType::F32 && result == DType::F32,

            Op::Aggregate { .. } | Op::AggregateMatMul { .. } => dtype == DType::F32 && result == DType::F32,

            _ => false,
        }
    }

    fn reads(&self, op: &Op, position: usize, view: &View, is_weight: bool) -> bool {
        match op {
            Op::Linear(_) if position == 0 => view.has_dense_rows(),
            Op::WritePages(_) | Op::PagedAttention { .. } if position > 0 => view.has_dense_rows(),
            Op::Linear(_) | Op::WritePages(_) | Op::PagedAttention { .. } => view.is_dense(),
            Op::Dequantize(_) | Op::DynamicQuantize => view.is_dense(),
            Op::Custom { operator, .. } if operator.by_rows().is_some() => view.is_dense(),
            Op::CacheUpdate { axis, .. } => axis + 2 >= view.rank() || view.is_dense(),
            Op::MatMul => is_weight || view.has_dense_rows() || view.is_dense_along(view.rank() - 2),
            Op::Attention { .. } => position >= 3 || view.has_dense_rows() || view.is_dense_along(view.rank() - 2),

            Op::Int8Conv { .. } if position > 0 => view.is_dense(),
            Op::Int8Conv { .. } | Op::Pool { .. } if view.dtype.size() == 1 => view.has_dense_rows(),
            // A convolution makes its own, padded copy of an image with few channels.
            Op::Conv { .. } if view.shape[view.rank() - 1].is_at_most(&Dim::from(THIN - 1)) => true,
            Op::Pool { .. } if view.shape[view.rank() - 1] == 1 => view.is_dense_along(view.rank() - 2),
            Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } => position == 1 || view.has_dense_rows(),

            Op::Resample(0) if position == 0 && view.rank() == 2 => view.has_dense_rows(),

            // Copying first is quicker than statistics across memory, which take three passes.
            Op::Normalize { axes, .. } if axes[..] == [view.rank().wrapping_sub(1)] => view.has_dense_rows(),
            Op::Softmax { axis, .. } if axis + 1 == view.rank() => view.has_dense_rows(),

            Op::EntryRows(_) | Op::SegmentReduce(_) | Op::MessageSums(_) => sparse::reads(op, position, view),
            Op::Aggregate { .. } | Op::AggregateMatMul { .. } => sparse::reads(op, position, view),

            _ => true,
        }
    }

    fn writes(&self, op: &Op, view: &View) -> bool {
        match op {
            Op::MatMul | Op::Int8MatMul => view.has_dense_rows() || view.is_dense_along(view.rank() - 2),
            Op::Linear(_) | Op::Attention { .. } | Op::PagedAttention { .. } => view.has_dense_rows(),

            Op::Conv { .. } | Op::Int8Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } => view.is_matrix(),

            Op::Map(_) | Op::Reduce { .. } | Op::Iota(_) | Op::CheckIndices(_) | Op::Pad { .. } => true,
            Op::Normalize { .. } | Op::Softmax { .. } | Op::Gather(_) | Op::Resample(_) => view.has_dense_rows(),

            Op::Aggregate { .. } | Op::AggregateMatMul { .. } if view.rank() == 2 => view.has_dense_rows(),

            _ => view.is_dense(),
        }
    }

    fn overwrites(&self, step: &Step, position: usize) -> bool {
        match step.op {
            Op::Map(_) | Op::Normalize { .. } | Op::Softmax { .. } | Op::Scan { .. } => true,
            Op::Scatter { .. } | Op::ScatterElements { .. } | Op::CacheUpdate { .. } | Op::WritePages(_) => {
                position == 0
            }
            _ => false,
        }
    }
}
