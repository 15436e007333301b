//! The layouts and fusions that the CPU's kernels take. The compiler copies around the rest.

use frit_compiler::{Step, Target, View};
use frit_ir::{DType, Op};

use crate::Cpu;

impl Target for Cpu {
    fn widens(&self, _: DType) -> bool {
        true
    }

    fn takes_epilogue(&self, op: &Op, dtype: DType, result: DType) -> bool {
        match op {
            Op::MatMul => dtype == DType::F32 && result == DType::F32,

            Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } => dtype == DType::F32 && result == DType::F32,

            Op::Normalize { .. } => dtype == DType::F32 && result == DType::F32,

            _ => false,
        }
    }

    fn reads(&self, op: &Op, position: usize, view: &View, is_weight: bool) -> bool {
        match op {
            Op::MatMul => is_weight || view.has_dense_rows() || view.is_dense_along(view.rank() - 2),
            Op::Attention { .. } => position == 3 || view.has_dense_rows(),

            Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } => position == 1 || view.is_matrix(),

            Op::SortEdges(_) | Op::SegmentReduce(_) => view.is_dense(),

            _ => true,
        }
    }

    fn writes(&self, op: &Op, view: &View) -> bool {
        match op {
            Op::MatMul | Op::Attention { .. } => view.has_dense_rows(),

            Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } => view.is_matrix(),

            Op::Map(_) => true,

            _ => view.is_dense(),
        }
    }

    fn overwrites(&self, step: &Step, _position: usize) -> bool {
        matches!(step.op, Op::Map(_))
    }
}
