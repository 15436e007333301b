//! One row times a few weights, as in each step of a small recurrent layer. The driver would take longer to plan it than to sum it.

use std::sync::Arc;

use frit_ir::DType;

use crate::axes::pieces;
use crate::microkernel::{Finish, Storage};
use crate::prepack::PackedMatrix;
use crate::rows::{load, store};
use crate::{Block, Epilogue, Fault, Isa, Kernel, Layout, Simd, Task, dispatch, math};

/// The most vectors that are summed together: enough to hide the latency of a multiply-add.
const VECTORS: usize = 8;
/// The most weights that one thread sums sooner than two can share them.
const MAX_WEIGHTS: usize = 16 << 10;

/// A matmul whose operands and results are as those of a [`Gemm`](super::Gemm), to the bit.
#[derive(Debug)]
pub struct RowProduct {
    isa: Isa,
    weights: Arc<PackedMatrix>,
    strips: Vec<Strip>,
    epilogue: Epilogue,
}

/// Neighboring columns whose panels are equally wide.
#[derive(Debug)]
struct Strip {
    column: usize,
    columns: usize,
    /// The bytes from the first weight to each vector's. The last vector stands in for those beyond it.
    offsets: [usize; VECTORS],
    /// The bytes between the rows of a panel.
    step: isize,
}

impl RowProduct {
    /// Whether it computes `c` from `a` and these weights.
    pub fn suits([a, c]: [&Layout; 2], weights: &PackedMatrix, epilogue: &Epilogue) -> bool {
        let is_row = |view: &Layout| view.count() == view.shape[view.rank() - 1] && view.strides[view.rank() - 1] == 1;
        let is_plain = weights.storage() == Storage::F32 && weights.batches() == 1;
        let is_small = (1..=MAX_WEIGHTS).contains(&weights.depth().saturating_mul(weights.columns()));
        is_row(a) && is_row(c) && is_plain && is_small && epilogue.output_type() == DType::F32
    }

    /// # Panics
    /// If it does not [suit](RowProduct::suits) them, or the shapes do not agree.
    pub fn new(layouts @ [a, c]: [&Layout; 2], weights: Arc<PackedMatrix>, epilogue: Epilogue) -> Self {
        assert!(Self::suits(layouts, &weights, &epilogue));
        let (isa, n) = (weights.isa(), weights.columns());
        assert_eq!([a.count(), c.count()], [weights.depth(), n]);
        let (lanes, nr) = (isa.lanes(), isa.nr());
        let strip = |(column, columns): (usize, usize)| {
            let offsets = std::array::from_fn(|vector| {
                let column = column + vector.min(columns.div_ceil(lanes) - 1) * lanes;
                column / nr * weights.panel_stride() + column % nr * size_of::<f32>()
            });
            Strip { column, columns, offsets, step: weights.panel(0, column / nr).step }
        };
        let narrow = (n % nr > 0).then_some((n - n % nr, n % nr));
        let strips = pieces(n - n % nr, VECTORS * lanes).chain(narrow).map(strip).collect();
        Self { isa, weights, strips, epilogue }
    }

    /// # Safety
    /// `a`, `c` and what `head` points at must be whole rows, and the strip have at most `N` vectors.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn sum<S: Simd, const N: usize>(&self, s: S, strip: &Strip, [a, c]: [*mut f32; 2], head: &Finish) {
        let (mut sums, mut row) = ([s.zero(); N], self.weights.panel(0, 0).start);
        // SAFETY: a panel has whole vectors in each of its rows, and the other accesses end with the strip's columns.
        unsafe {
            for position in 0..self.weights.depth() {
                let factor = s.splat(a.add(position).read());
                for v in 0..N {
                    sums[v] = s.mul_add(factor, s.load(row.add(strip.offsets[v]).cast()), sums[v]);
                }
                row = row.wrapping_offset(strip.step);
            }
            if strip.columns == N * S::LANES {
                for v in 0..N {
                    finish(s, sums[v], head, c, strip.column + v * S::LANES, S::LANES);
                }
            } else {
                // A copy, so that this loop need not be unrolled.
                for ((first, lanes), sum) in pieces(strip.columns, S::LANES).zip(std::hint::black_box(sums)) {
                    finish(s, sum, head, c, strip.column + first, lanes);
                }
            }
        }
    }
}

/// Applies `head` to the sums of `lanes` columns, and stores them.
///
/// # Safety
/// `c` and what `head` points at must have those columns.
#[inline(always)]
unsafe fn finish<S: Simd>(s: S, mut sum: S::F32, head: &Finish, c: *mut f32, column: usize, lanes: usize) {
    // SAFETY: each has those columns.
    unsafe {
        for addend in [head.bias, head.residual] {
            if !addend.is_null() {
                sum = s.add(sum, load(s, addend.add(column), lanes));
            }
        }
        if let Some((low, high)) = head.clamp {
            sum = math::clamp(s, sum, low, high);
        }
        store(s, c.add(column), sum, lanes);
    }
}

// SAFETY: there is one task.
unsafe impl Kernel for RowProduct {
    fn tasks(&self, _: usize) -> usize {
        1
    }

    fn describe(&self) -> String {
        format!("{} product of one row, B prepacked f32", self.isa)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let last = task.operands.len() - 1;
        let (rows, operands) = ([task.operands[0].cast(), task.operands[last].cast()], &task.operands[1..last]);
        let (head, columns) = (Finish::of_head(&self.epilogue, operands), self.weights.columns());
        // SAFETY: A, C and the epilogue's operands are rows of the lengths that this was built for.
        unsafe {
            dispatch!(self.isa, |s| for strip in &self.strips {
                match strip.columns <= VECTORS / 2 * self.isa.lanes() {
                    true => self.sum::<_, { VECTORS / 2 }>(s, strip, rows, &head),
                    false => self.sum::<_, VECTORS>(s, strip, rows, &head),
                }
            });
            self.epilogue
                .apply_tail(operands, Block { values: rows[1], stride: 0, row: 0, column: 0, rows: 1, columns });
        }
        Ok(())
    }
}
