//! Writing new rows into a KV cache.

use frit_ir::DType;

use crate::axes::{Axes, Split};
use crate::plane::{self, Plane};
use crate::{Fault, Isa, Kernel, Layout, Task};

/// An [`Op::CacheUpdate`](frit_ir::Op::CacheUpdate) at one set of sizes.
///
/// The axes after `axis` must be one axis, or dense.
#[derive(Clone, Copy, Debug)]
pub struct CacheUpdateSpec<'a> {
    /// The type of the elements.
    pub dtype: DType,
    /// The axis that rows are counted along.
    pub axis: usize,
    /// Whether the old rows from the start on are dropped.
    pub truncates: bool,
    /// Whether the output is expected to be the cache itself. It only decides how many threads are worth waking.
    pub is_in_place: bool,
    /// The cache, the new rows, the starts and the output.
    pub layouts: [&'a Layout; 4],
}

/// Copies a cache with new rows in it. In place, it touches only the rows that change.
#[derive(Debug)]
pub struct CacheUpdate {
    isa: Isa,
    size: usize,
    truncates: bool,
    /// The axes before the rows, for each of the operands.
    planes: Axes,
    /// The strides of a row and a column, in bytes, for each of the operands.
    strides: [[isize; 2]; 4],
    /// The rows of the cache, of the update and of the output.
    rows: [usize; 3],
    columns: usize,
    split: Split,
}

impl CacheUpdate {
    /// The operands are those of the spec's layouts. The output may be the cache, if it has the same layout.
    pub fn new(isa: Isa, spec: &CacheUpdateSpec<'_>, threads: usize) -> Self {
        let (axis, size, [cache, new, starts, out]) = (spec.axis, spec.dtype.size(), spec.layouts);
        let mut stretched = Layout { shape: out.shape.clone(), strides: vec![0; out.rank()] };
        if axis > 0 && starts.shape[0] > 1 {
            stretched.strides[0] = starts.strides[0];
        }
        let operands = [(cache, size), (new, size), (&stretched, size_of::<i64>()), (out, size)];
        let strides = operands.map(|(layout, size)| {
            let column = if axis + 2 == out.rank() { layout.strides[axis + 1] } else { 1 };
            [layout.strides[axis], column].map(|stride| stride * size as isize)
        });
        let planes = Axes::new(&out.shape, &operands, |outer| outer < axis);
        let (rows, columns) = ([cache, new, out].map(|x| x.shape[axis]), out.shape[axis + 1..].iter().product());
        let split = Split::new(planes.count(), rows[if spec.is_in_place { 1 } else { 2 }] * columns, threads);
        Self { isa, size, truncates: spec.truncates, planes, strides, rows, columns, split }
    }

    /// Where the new rows go, given their `start`.
    fn place(&self, start: i64) -> Result<usize, Fault> {
        let [_, new, bound] = self.rows;
        match usize::try_from(start) {
            _ if new == 0 => Ok(start.clamp(0, bound as i64) as usize),
            Ok(first) if new <= bound.saturating_sub(first) => Ok(first),
            Ok(_) => Err(Fault::IndexOutOfRange { index: start.saturating_add(new as i64 - 1), bound }),
            Err(_) => Err(Fault::IndexOutOfRange { index: start, bound }),
        }
    }
}

// SAFETY: each task has planes of its own, and checks their starts.
unsafe impl Kernel for CacheUpdate {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn describe(&self) -> String {
        format!("{} rows of {}", self.rows[1], self.columns)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (mut zero, [held, new, length]) = (0u64, self.rows);
        let zeros = Plane { start: (&raw mut zero).cast(), row: 0, column: 0 };
        let is_in_place = task.operands[0] == task.operands[3];
        for index in self.split.range(task.index) {
            let offsets: [isize; 4] = self.planes.offsets(index);
            let [cache, rows, start, out] = std::array::from_fn(|at| {
                let [row, column] = self.strides[at];
                Plane { start: task.operands[at].wrapping_offset(offsets[at]), row, column }
            });
            // SAFETY: the starts hold an aligned `i64` for each plane.
            let first = self.place(unsafe { start.start.cast::<i64>().read() })?;
            let kept = if self.truncates { held.min(first) } else { held };
            let parts =
                [(cache, 0, if is_in_place { 0 } else { kept }), (zeros, kept, length - kept), (rows, first, new)];
            for (from, row, count) in parts.into_iter().filter(|&(.., count)| count > 0) {
                // SAFETY: the cache is no longer than the output, and `place` has proved that the new rows fit. The
                // sources are apart from the output, and no other task has this plane.
                unsafe { plane::copy(self.isa, self.size, from, out.shifted(row, 0), count, self.columns) };
            }
        }
        Ok(())
    }
}
