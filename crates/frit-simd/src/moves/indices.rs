//! Making, checking and following indices.

use frit_ir::DType;

use crate::axes::{Axes, Axis, Split, runs};
use crate::plane::Plane;
use crate::{Fault, Kernel, Layout, Task};

/// Reads the indices into one axis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IndexReader {
    pub wide: bool,
    pub bound: usize,
}

impl IndexReader {
    pub fn new(dtype: DType, bound: usize) -> Self {
        Self { wide: dtype == DType::I64, bound }
    }

    /// The position that the index at `from` stands for.
    #[inline(always)]
    pub unsafe fn read(self, from: *const u8) -> Result<usize, Fault> {
        // SAFETY: an index of this type is readable there.
        let index = unsafe {
            if self.wide { from.cast::<i64>().read_unaligned() } else { from.cast::<i32>().read_unaligned().into() }
        };
        let position = if index < 0 { index + self.bound as i64 } else { index } as u64;
        if position < self.bound as u64 {
            Ok(position as usize)
        } else {
            Err(Fault::IndexOutOfRange { index, bound: self.bound })
        }
    }
}

/// Which elements of a table some indices pick.
#[derive(Clone, Copy, Debug)]
pub struct Indexing<'a> {
    /// The type of the table's elements.
    pub dtype: DType,
    /// The tensor that is indexed.
    pub table: &'a Layout,
    /// The axis that is indexed.
    pub axis: usize,
    /// `i32` or `i64`.
    pub index_type: DType,
    /// The indices.
    pub indices: &'a Layout,
    /// If true, each index picks one element at its own position, and if false a whole slice across the other axes.
    pub elements: bool,
}

/// A loop nest over the picked elements. Strides are the table's but for the indexed axis, the indices', and their own.
#[derive(Debug)]
pub(super) struct Picks {
    outer: Axes,
    pub rows: Axis,
    pub columns: Axis,
    pub reader: IndexReader,
    /// The bytes between positions along the indexed axis.
    pub stride: isize,
    pub size: usize,
}

impl Picks {
    /// `picked` is the layout of the picked elements. They are visited in row-major order if `ordered`.
    pub fn new(indexing: &Indexing<'_>, picked: &Layout, ordered: bool) -> Self {
        let &Indexing { dtype, table, axis, index_type, indices, elements } = indexing;
        let view = |strides| Layout { shape: picked.shape.clone(), strides };
        let (before, after) = (&table.strides[..axis], &table.strides[axis + 1..]);
        let zeros = |count| vec![0; count];
        let table_view = view([before, &zeros(if elements { 1 } else { indices.rank() }), after].concat());
        let index_view = match elements {
            true => indices.clone(),
            false => view([zeros(before.len()), indices.strides.clone(), zeros(after.len())].concat()),
        };
        let size = dtype.size();
        let axes =
            Axes::new(&picked.shape, &[(&table_view, size), (&index_view, index_type.size()), (picked, size)], |_| {
                true
            });
        let mut outer = if ordered { axes } else { axes.in_memory_order_of(2) };
        let (columns, rows) = (outer.take(None), outer.take(None));
        let (reader, stride) =
            (IndexReader::new(index_type, table.shape[axis]), table.strides[axis].wrapping_mul(size as isize));
        Self { outer, rows, columns, reader, stride, size }
    }

    /// The number of rows that have any elements.
    pub fn row_count(&self) -> usize {
        if self.columns.len == 0 { 0 } else { self.outer.count() * self.rows.len }
    }

    /// Whether one index serves a whole row.
    pub fn picks_rows(&self) -> bool {
        self.columns.strides[1] == 0
    }

    /// Where the table, the indices and the picked elements are for the rows of one plane.
    #[inline]
    pub fn planes(&self, operands: [*mut u8; 3], plane: usize) -> [Plane; 3] {
        let offsets = self.outer.offsets::<3>(plane);
        [0, 1, 2].map(|at| Plane {
            start: operands[at].wrapping_offset(offsets[at]),
            row: self.rows.strides[at],
            column: self.columns.strides[at],
        })
    }
}

/// Writes indices as `i64` positions from the start of an axis.
#[derive(Debug)]
pub struct CheckIndices {
    reader: IndexReader,
    outer: Axes,
    columns: Axis,
    split: Split,
}

impl CheckIndices {
    /// The operands are the indices into an axis of length `bound`, and the output. `i64` indices may be the output.
    pub fn new(dtype: DType, bound: usize, indices: &Layout, output: &Layout, threads: usize) -> Self {
        let mut outer = Axes::new(&output.shape, &[(indices, dtype.size()), (output, 8)], |_| true);
        let split = Split::new(outer.count(), 4, threads);
        Self { reader: IndexReader::new(dtype, bound), columns: outer.take(None), outer, split }
    }
}

// SAFETY: each task has indices of its own.
unsafe impl Kernel for CheckIndices {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn describe(&self) -> String {
        "check each".into()
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        for (line, start, count) in runs(self.split.range(task.index), self.columns.len) {
            let [from, to] = [0, 1].map(|at| {
                let start = task.operands[at].wrapping_offset(self.outer.offset(at, line));
                Plane { start, row: 0, column: self.columns.strides[at] }
            });
            for column in start..start + count {
                // SAFETY: the position lies within both operands.
                unsafe { to.at(0, column).cast::<i64>().write_unaligned(self.reader.read(from.at(0, column))? as i64) };
            }
        }
        Ok(())
    }
}

/// Writes the `i64` vector 0, 1, 2 and so on.
#[derive(Debug)]
pub struct Iota {
    stride: isize,
    split: Split,
}

impl Iota {
    /// The only operand is the output, which has rank one.
    pub fn new(output: &Layout, threads: usize) -> Self {
        Self { stride: output.strides[0], split: Split::new(output.count(), 2, threads) }
    }
}

// SAFETY: each task has positions of its own.
unsafe impl Kernel for Iota {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn describe(&self) -> String {
        "count".into()
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let output = task.operands[0].cast::<i64>();
        for position in self.split.range(task.index) {
            // SAFETY: the position lies within the output.
            unsafe { output.offset(position as isize * self.stride).write_unaligned(position as i64) };
        }
        Ok(())
    }
}
