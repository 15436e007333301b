//! GEMM in `f64` and in integers of 32 and 64 bits. Its micro-kernel is plain Rust, which the compiler turns into vectors.

use frit_ir::DType;

use super::Batch;
use crate::axes::{Split, pieces};
use crate::plane::{self, Plane};
use crate::{Fault, Isa, Kernel, Layout, Simd, Task, dispatch};

const MR: usize = 6;
const NR: usize = 8;
/// A panel of this many rows stays in the first-level cache.
const KC: usize = 256;
/// A block of this many rows of A stays in the second.
const MC: usize = 16 * MR;

trait Number: Copy + Default {
    /// `self * factor + sum`, in one instruction if the machine `has_fma`.
    fn mul_add(self, factor: Self, sum: Self, has_fma: bool) -> Self;
}

impl Number for f64 {
    #[inline(always)]
    fn mul_add(self, factor: Self, sum: Self, has_fma: bool) -> Self {
        if has_fma { self.mul_add(factor, sum) } else { self * factor + sum }
    }
}

macro_rules! wrapping {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn mul_add(self, factor: Self, sum: Self, _: bool) -> Self {
                self.wrapping_mul(factor).wrapping_add(sum)
            }
        }
    )*};
}
wrapping!(u32, u64);

/// A batched matmul whose operands are A, B and C, with any strides.
#[derive(Debug)]
pub struct GenericGemm {
    isa: Isa,
    dtype: DType,
    batch: Batch,
    split: Split,
}

impl GenericGemm {
    /// Whether it multiplies this type.
    pub fn takes(dtype: DType) -> bool {
        matches!(dtype, DType::F64 | DType::I32 | DType::U32 | DType::I64 | DType::U64)
    }

    /// # Panics
    /// If it does not take the type, or the shapes do not agree.
    pub fn new(isa: Isa, dtype: DType, layouts: [&Layout; 3], threads: usize) -> Self {
        assert!(Self::takes(dtype));
        let batch = Batch::new(layouts, [dtype.size(); 3]);
        let (rows, cost) = (batch.rows(), batch.k.saturating_mul(batch.n) / 4 + batch.n);
        // A task has at most one block of rows, so that a run can be canceled between two.
        let split = Split::exactly(rows, Split::new(rows, cost, threads).tasks.min(threads).max(rows.div_ceil(MC)));
        Self { isa, dtype, batch, split }
    }

    /// # Safety
    /// The planes must be `m` rows of A, all of B, and those rows of C. `panel` must have room for one of B.
    #[inline(always)]
    unsafe fn multiply<S: Simd, T: Number>(&self, _: S, m: usize, [a, b, c]: [Plane; 3], panel: *mut u8) {
        let (Batch { k, n, .. }, size) = (&self.batch, size_of::<T>());
        let has_fma = S::LANES > 4 || cfg!(target_arch = "aarch64");
        // A K of zero still takes one pass, to write the results.
        for (start, length) in pieces((*k).max(1), KC).map(|(start, length)| (start, length.min(*k))) {
            for (column, columns) in pieces(*n, NR) {
                // SAFETY: the blocks lie within their matrices, and a panel has `NR` columns of any bits in each row.
                unsafe {
                    if columns < NR {
                        panel.write_bytes(0, length * NR * size);
                    }
                    plane::copy(
                        self.isa,
                        size,
                        b.shifted(start, column),
                        Plane::packed(panel, NR, size),
                        length,
                        columns,
                    );
                    for (row, rows) in pieces(m, MR) {
                        // Beyond the last row, it is computed again.
                        let starts: [_; MR] = std::array::from_fn(|at| a.at(row + at.min(rows - 1), start));
                        let mut block = [[T::default(); NR]; MR];
                        let (staged, results) =
                            (Plane::packed(block.as_mut_ptr().cast(), NR, size), c.shifted(row, column));
                        if start > 0 {
                            plane::copy(self.isa, size, results, staged, rows, columns);
                        }
                        let mut sums = staged.start.cast::<[[T; NR]; MR]>().read();
                        for position in 0..length {
                            let factors = panel.cast::<[T; NR]>().add(position).read();
                            for at in 0..MR {
                                let value =
                                    starts[at].offset(position as isize * a.column).cast::<T>().read_unaligned();
                                for lane in 0..NR {
                                    sums[at][lane] = value.mul_add(factors[lane], sums[at][lane], has_fma);
                                }
                            }
                        }
                        staged.start.cast::<[[T; NR]; MR]>().write(sums);
                        plane::copy(self.isa, size, staged, results, rows, columns);
                    }
                }
            }
        }
    }
}

// SAFETY: each task has rows of its own.
unsafe impl Kernel for GenericGemm {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn scratch_bytes(&self) -> usize {
        KC * NR * self.dtype.size()
    }

    fn describe(&self) -> String {
        format!("{} {} {MR}x{NR} GEMM", self.isa, self.dtype)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let operands = [0, 1, 2].map(|at| task.operands[at]);
        for (_, rows, planes) in self.batch.blocks(operands, self.split.range(task.index)) {
            // SAFETY: these are the task's rows, and scratch memory has room for a panel. Signed integers wrap as unsigned ones do.
            unsafe {
                match self.dtype {
                    DType::F64 => dispatch!(self.isa, |s| self.multiply::<_, f64>(s, rows, planes, task.scratch)),
                    DType::I32 | DType::U32 => {
                        dispatch!(self.isa, |s| self.multiply::<_, u32>(s, rows, planes, task.scratch))
                    }
                    _ => dispatch!(self.isa, |s| self.multiply::<_, u64>(s, rows, planes, task.scratch)),
                }
            }
        }
        Ok(())
    }
}
