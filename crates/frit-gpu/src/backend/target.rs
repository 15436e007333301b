//! The layouts and fusions that the GPU's kernels take. The compiler copies around the rest.

use frit_compiler::{NARROW_GROUP, Precision, Program, Step, Target, View};
use frit_ir::{DType, Dim, Encoding, Expr, Linear, Op, TensorType};

use super::{GpuBackend, Listing};
use crate::kernels::{suits_layers, within_strides};
use crate::user::General;

/// An epilogue with more operands than this could need more buffers than a device binds.
const MOST_OPERANDS: usize = 8;

macro_rules! target {
    ($($backend:ty),*) => {$(
        impl Target for $backend {
            fn widens(&self, _: DType) -> bool {
                true
            }

            fn precision(&self) -> Precision {
                self.precision
            }

            fn multiplies_natively(&self, _: DType) -> bool {
                true
            }

            // A user's kernel reads and writes the types that it declares.
            fn converts_on_access(&self, program: &Program) -> Vec<bool> {
                let mut converts = vec![true; program.buffers.len()];
                let users = program.steps.iter().filter(|step| General::of(&step.op).is_some());
                users.flat_map(Step::views).for_each(|view| converts[view.buffer.0] = false);
                converts
            }

            // That is how tensor cores are fed fastest.
            fn wants_contiguous_k(&self, precision: Precision) -> bool {
                self.capabilities.has_warpgroups()
                    || precision != Precision::F32 && self.capabilities.has_matrix_units()
                    || precision == Precision::F16 && self.capabilities.cooperative_matrices
            }

            fn favors_channels_last(&self) -> bool {
                true
            }

            fn multiplies_bytes(&self) -> bool {
                self.capabilities.has_matrix_units()
            }

            // Their sums keep about 14 bits, which is more than a 16-bit result does.
            fn multiplies_fp8(&self) -> bool {
                self.capabilities.has_warpgroups() && matches!(self.precision, Precision::F16 | Precision::Bf16)
            }

            fn applies_zero_points(&self) -> bool {
                false
            }

            // Copies to shared memory take 16 bytes of a pixel at a time.
            fn slides_over_bytes(&self, op: &Op, shape: &[Dim]) -> bool {
                let has_whole_runs = shape.last().and_then(Dim::as_usize).is_some_and(|channels| channels % 16 == 0);
                match op {
                    Op::Conv { window, groups: 1 } => has_whole_runs || within_strides(window, shape).is_some(),
                    op => has_whole_runs && matches!(op, Op::Pool { .. }),
                }
            }

            fn has_kernel(&self, op: &Op, dtype: DType) -> bool {
                matches!(op, Op::SortEdges(_) | Op::EntryRows(_)) || matches!(op, Op::Aggregate { .. }) && dtype == DType::F32
            }

            // Three matrices take six buffers.
            fn fuses_linear(&self, settings: &Linear) -> bool {
                let has_own_scales = |encoding: &Encoding| encoding.format().is_none_or(|format| !format.is_bare());
                self.capabilities.buffers >= 16 && settings.matrices.iter().all(has_own_scales)
            }

            fn joins_layers(&self, left: &TensorType, weight: &TensorType) -> bool {
                suits_layers(left, weight)
            }

            fn takes_epilogue(&self, op: &Op, dtype: DType, _: DType) -> bool {
                let is_gemm = matches!(op, Op::MatMul | Op::Linear(_) | Op::Conv { .. } | Op::ConvTranspose { .. });
                let is_of_bytes = matches!(op, Op::Int8MatMul | Op::Int8Conv { .. } | Op::Fp8MatMul);
                is_gemm || is_of_bytes || dtype == DType::F32 && takes_epilogue(op)
            }

            fn runs_as_epilogue(&self, expr: &Expr) -> bool {
                let is_portable = |dtype: DType| !dtype.is_float() || dtype.is_fp8() || (16..=32).contains(&dtype.bits());
                expr.args().count() <= MOST_OPERANDS && expr.instrs().iter().all(|&(_, dtype)| is_portable(dtype))
            }

            fn reads(&self, op: &Op, position: usize, view: &View, is_weight: bool) -> bool {
                suits_user(op, view) && reads(op, position, view, is_weight)
            }

            fn writes(&self, op: &Op, view: &View) -> bool {
                let is_whole = !matches!(op, Op::WritePages(_) | Op::DynamicQuantize) || view.is_dense() && view.offset == 0;
                is_whole && suits_user(op, view) && (matches!(op, Op::Map(_)) || view.has_dense_rows())
            }

            fn overwrites(&self, step: &Step, _: usize) -> bool {
                matches!(step.op, Op::Map(_))
            }
        }
    )*};
}

target!(GpuBackend, Listing);

/// A user's kernel indexes its tensors in row-major order, from the start of their buffers.
fn suits_user(op: &Op, view: &View) -> bool {
    General::of(op).is_none() || view.is_dense() && view.offset == 0
}

fn takes_epilogue(op: &Op) -> bool {
    matches!(
        op,
        Op::Pool { .. }
            | Op::Normalize { .. }
            | Op::Softmax { .. }
            | Op::Reduce { .. }
            | Op::Gather(_)
            | Op::GatherElements(_)
            | Op::Resample(_)
            | Op::SegmentReduce(_)
            | Op::Aggregate { .. }
    )
}

/// Every kernel takes any strides. A copy pays where the same elements would be read many times, far apart.
fn reads(op: &Op, position: usize, view: &View, is_weight: bool) -> bool {
    match op {
        Op::MatMul | Op::Int8MatMul | Op::Fp8MatMul | Op::Attention { .. } => {
            position >= 3 || view.has_dense_rows() || view.is_dense_along(view.rank() - 2)
        }
        Op::Linear(_) if position == 0 => view.has_dense_rows() || view.is_dense_along(view.rank() - 2),
        Op::Linear(settings) if !settings.is_matrix_input(position) => true,
        Op::WritePages(_) | Op::PagedAttention { .. } if position > 0 => true,
        Op::Linear(_) | Op::Dequantize(_) | Op::WritePages(_) | Op::PagedAttention { .. } => {
            view.is_dense() && view.offset == 0
        }
        Op::DynamicQuantize => view.is_dense(),
        Op::Layers(_) => !is_weight || view.is_dense() && view.offset == 0,
        Op::Conv { .. } | Op::Int8Conv { .. } | Op::ConvTranspose { .. } if position == 1 => {
            // The weight layout pass makes the outputs of narrow groups contiguous.
            !is_weight
                || view.is_dense()
                || view.strides[0] == 1 && view.shape[view.rank() - 1].is_at_most(&NARROW_GROUP.into())
        }
        // An image of a few planes, as a network's first layer gets it, has no runs of channels to gain.
        Op::Conv { .. } | Op::Int8Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } => {
            view.has_dense_rows() || view.shape[view.rank() - 1].is_at_most(&3.into())
        }
        // A subprogram reads its inputs where they are.
        Op::If { .. } | Op::Loop { .. } => view.is_dense() && view.offset == 0,
        _ => true,
    }
}
