//! GEMV: a matmul with one or two columns, as dot products. A micro-kernel's vectors would be nearly empty.

use std::sync::Arc;

use super::Batch;
use crate::axes::{Split, pieces};
use crate::kernel::carve;
use crate::microkernel::Storage;
use crate::plane::{self, Plane};
use crate::prepack::PackedMatrix;
use crate::{Block, Epilogue, Fault, Isa, Kernel, Layout, Simd, Target, Task, dispatch};

/// The rows that share their loads of B.
const ROWS: usize = 4;
/// The rows whose results wait for the epilogue.
const BLOCK_ROWS: usize = 64;
const MAX_COLUMNS: usize = 2;

/// A matmul of `f32` whose operands are as those of a [`Gemm`](super::Gemm).
#[derive(Debug)]
pub struct Gemv {
    isa: Isa,
    batch: Batch,
    /// B, unless it is an operand. Each of its columns is a matrix of one row.
    weights: Option<Arc<PackedMatrix>>,
    epilogue: Epilogue,
    split: Split,
}

impl Gemv {
    /// Whether it is faster than a GEMM for a B of this shape.
    pub fn suits(isa: Isa, k: usize, n: usize) -> bool {
        (1..=MAX_COLUMNS).contains(&n) && k >= 4 * isa.lanes()
    }

    /// Any `weights` are the one matrix of B, packed from a view `[n, k]` with one batch axis.
    ///
    /// # Panics
    /// If it does not [suit](Gemv::suits) B, A's rows are not contiguous, or the shapes do not agree.
    pub fn new(
        isa: Isa,
        layouts: [&Layout; 3],
        weights: Option<Arc<PackedMatrix>>,
        epilogue: Epilogue,
        threads: usize,
    ) -> Self {
        let batch = Batch::new(layouts, [4, 4, epilogue.output_type().size()]);
        let (k, n) = (batch.k, batch.n);
        assert!(Self::suits(isa, k, n) && layouts[0].strides.last() == Some(&1));
        assert!(
            weights.iter().all(
                |b| (b.isa(), b.storage(), [b.batches(), b.depth(), b.columns()]) == (isa, Storage::F32, [n, 1, k])
            )
        );
        Self { isa, split: Split::new(batch.rows(), (k * n).div_ceil(2), threads), batch, weights, epilogue }
    }

    fn scratch_parts(&self) -> [usize; 2] {
        [BLOCK_ROWS * MAX_COLUMNS, self.batch.k * self.batch.n]
    }
}

// SAFETY: each task has rows of its own.
unsafe impl Kernel for Gemv {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_parts().iter().sum::<usize>() * size_of::<f32>()
    }

    fn describe(&self) -> String {
        format!("{} GEMV, {ROWS} rows at a time", self.isa)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (Batch { k, n, .. }, last) = (&self.batch, task.operands.len() - 1);
        let ([sums, copy], size) =
            (carve(task.scratch, self.scratch_parts()), self.epilogue.output_type().size() as isize);
        let operands = [task.operands[0], task.operands[1], task.operands[last]];
        for (first, count, [a, b, c]) in self.batch.blocks(operands, self.split.range(task.index)) {
            let b = self.weights.as_ref().map_or(b, |weights| {
                let column = (k.next_multiple_of(self.isa.lanes()) * size_of::<f32>()) as isize;
                Plane { start: weights.panel(0, 0).start.cast_mut(), row: 4, column }
            });
            let columns = if b.row == 4 { b.transposed() } else { Plane::packed(copy.cast(), *k, 4) };
            // SAFETY: these are the task's rows of A and C, and their matrix of B. Scratch memory has room for a copy of that,
            // and for a block of sums.
            unsafe {
                if b.row != 4 {
                    plane::copy(self.isa, 4, b.transposed(), columns, *n, *k);
                }
                for (row, rows) in pieces(count, BLOCK_ROWS) {
                    let to = Plane::packed(sums.cast(), *n, 4);
                    dispatch!(self.isa, |s| dots(s, a.shifted(row, 0), columns, to, [rows, *k, *n]));
                    let block =
                        Block { values: sums, stride: *n as isize, row: first + row, column: 0, rows, columns: *n };
                    let target =
                        Target { start: c.at(row, 0), row_stride: c.row / size, column_stride: c.column / size };
                    self.epilogue.apply_into(&task.operands[last - self.epilogue.operand_count()..last], block, target);
                }
            }
        }
        Ok(())
    }
}

/// Writes the dot product of each row of `a` with each row of `b`.
///
/// # Safety
/// `a` must have `m` contiguous rows of `k`, `b` must have `n`, and `to` must be writable for `m` by `n`.
#[inline(always)]
unsafe fn dots<S: Simd>(s: S, a: Plane, b: Plane, to: Plane, [m, k, n]: [usize; 3]) {
    let whole = k - k % S::LANES;
    for first in (0..m).step_by(ROWS) {
        // Beyond the last row, it is computed again.
        let rows: [usize; ROWS] = std::array::from_fn(|at| (first + at).min(m - 1));
        let starts = rows.map(|row| a.at(row, 0).cast::<f32>());
        for column in 0..n {
            let (weights, mut sums) = (b.at(column, 0).cast::<f32>(), [s.zero(); ROWS]);
            // SAFETY: these rows exist, and no load goes past `k`.
            unsafe {
                for position in (0..whole).step_by(S::LANES) {
                    let weight = s.load(weights.add(position));
                    for at in 0..ROWS {
                        sums[at] = s.mul_add(s.load(starts[at].add(position)), weight, sums[at]);
                    }
                }
                for at in 0..ROWS {
                    if whole < k {
                        let weight = s.load_partial(weights.add(whole), k - whole);
                        sums[at] = s.mul_add(s.load_partial(starts[at].add(whole), k - whole), weight, sums[at]);
                    }
                    to.at(rows[at], column).cast::<f32>().write(s.sum_lanes(sums[at]));
                }
            }
        }
    }
}
