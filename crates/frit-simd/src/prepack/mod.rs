//! Prepacking: weights, rearranged once into the panels that the GEMM micro-kernels read.

mod block;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, Ordering};

use half::{bf16, f16};

pub use block::MatrixBlock;

use crate::microkernel::{Bf16Dot, Panel, Storage};
use crate::{Buffer, Isa, Layout, OutOfMemory, ThreadPool};

/// The columns that one task packs: several cache lines of each source row.
const TASK_COLUMNS: usize = 128;
/// The fewest elements that are worth waking other threads for, and worth storing in 16 bits.
pub(crate) const LARGE: usize = 1 << 16;
/// A shorter sum, such as a coordinate's transform, would lose its precision and gain no time in pairs.
const LEAST_PAIRED_DEPTH: usize = 16;

/// Matrices to pack, as a view of some bytes that need no alignment.
#[derive(Clone, Copy, Debug)]
pub struct MatrixSource<'a> {
    /// The memory that the view lies in.
    pub bytes: &'a [u8],
    /// The type of the elements.
    pub storage: Storage,
    /// The position of element zero in `bytes`, in elements.
    pub offset: usize,
    /// The batch axes, then the axes that make the depth when flattened in order, then the columns.
    pub layout: &'a Layout,
    /// The number of batch axes.
    pub batch_axes: usize,
}

/// A batch of right sides, each cut into panels of [`Isa::nr`] columns that are stored one after another.
///
/// The layout does not depend on the left side. A last, narrower panel is padded with zeros to whole vectors.
#[derive(Debug)]
pub struct PackedMatrix {
    isa: Isa,
    batches: usize,
    depth: usize,
    columns: usize,
    /// The columns of a whole panel.
    width: usize,
    /// The storage of whole panels. The narrower one is `f32`, unless they are pairs.
    storage: Storage,
    /// Whether values are rounded to the storage, rather than required to fit it.
    rounds: bool,
    /// If set, each two rows of a panel are interleaved for it.
    pairs: Option<Bf16Dot>,
    /// The bytes of one matrix of the batch.
    matrix_bytes: usize,
    buffer: Buffer,
}

impl PackedMatrix {
    /// Packs `source` as `f32`.
    ///
    /// # Errors
    /// When the memory can't be allocated.
    ///
    /// # Panics
    /// If the view has no axis for the columns, or reaches outside its bytes.
    pub fn new(isa: Isa, source: &MatrixSource<'_>, pool: &ThreadPool) -> Result<Self, OutOfMemory> {
        let walk = Walk::new(source)?;
        let packed = Self::zeroed(isa, &walk, Storage::F32, None)?;
        packed.fill(&walk, pool);
        Ok(packed)
    }

    /// Like [`PackedMatrix::new`], but a large matrix whose values are all exactly bf16 or f16 numbers is stored as
    /// such. Matmuls then read half the memory, and have the same bits.
    ///
    /// # Errors
    /// When the memory can't be allocated.
    ///
    /// # Panics
    /// If the view has no axis for the columns, or reaches outside its bytes.
    pub fn compact(isa: Isa, source: &MatrixSource<'_>, pool: &ThreadPool) -> Result<Self, OutOfMemory> {
        let walk = Walk::new(source)?;
        let worthwhile = walk.depth.saturating_mul(walk.columns) >= LARGE && walk.columns >= isa.nr();
        if worthwhile && isa.widens_panels() && walk.places.is_none() && !walk.batches.is_empty() {
            for storage in [Storage::Bf16, Storage::F16].into_iter().filter(|&storage| walk.sample_fits(storage)) {
                let packed = Self::zeroed(isa, &walk, storage, None)?;
                if packed.fill(&walk, pool) {
                    return Ok(packed);
                }
            }
        }
        Self::new(isa, source, pool)
    }

    /// Like [`PackedMatrix::new`], but rounds the values to bf16 where that makes matmuls faster. Where the machine
    /// multiplies bf16 numbers itself, [`Gemm`](crate::gemm::Gemm) rounds A too. The panels are then
    /// for that kernel alone.
    ///
    /// # Errors
    /// When the memory can't be allocated.
    ///
    /// # Panics
    /// If the view has no axis for the columns, or reaches outside its bytes.
    pub fn rounded(isa: Isa, source: &MatrixSource<'_>, pool: &ThreadPool) -> Result<Self, OutOfMemory> {
        let walk = Walk::new(source)?;
        let pairs = Bf16Dot::detect(isa).filter(|_| Self::rounds_to_pairs(isa, walk.depth, walk.columns));
        let is_large = walk.depth.saturating_mul(walk.columns) >= LARGE && walk.columns >= isa.nr();
        let helps = pairs.is_some() || is_large && isa.widens_panels();
        if !helps || walk.places.is_some() || walk.runs.len() != 1 {
            return Self::new(isa, source, pool);
        }
        let packed = Self { rounds: true, ..Self::zeroed(isa, &walk, Storage::Bf16, pairs)? };
        packed.fill(&walk, pool);
        Ok(packed)
    }

    /// Whether a matrix of this shape is [rounded](PackedMatrix::rounded) to pairs, which the machine multiplies as they are.
    pub fn rounds_to_pairs(isa: Isa, depth: usize, columns: usize) -> bool {
        depth >= LEAST_PAIRED_DEPTH
            && depth.is_multiple_of(2)
            && columns >= isa.lanes()
            && Bf16Dot::detect(isa).is_some()
    }

    /// Matrices of `f32` with an even depth, rounded to the pairs that `dot` multiplies.
    pub(crate) fn paired(&self, dot: Bf16Dot, pool: &ThreadPool) -> Result<Self, OutOfMemory> {
        assert!(self.storage == Storage::F32 && self.depth.is_multiple_of(2));
        let (buffer, matrix_bytes) = (Buffer::zeroed(self.bytes() / 2)?, self.matrix_bytes / 2);
        let paired = Self { storage: Storage::Bf16, rounds: true, pairs: Some(dot), matrix_bytes, buffer, ..*self };
        pool.for_each(self.batches * self.panels(), &|task| {
            let [from, to] = [self, &paired].map(|matrix| matrix.panel(task / self.panels(), task % self.panels()));
            let width = from.step.unsigned_abs() / size_of::<f32>();
            // SAFETY: the one panel has these values, the other has as many, and only this task writes it.
            unsafe {
                let values = std::slice::from_raw_parts(from.start.cast(), self.depth * width);
                block::round_to_bf16(self.isa, values, width, true, to.start.cast_mut().cast());
            }
        });
        Ok(paired)
    }

    fn zeroed(isa: Isa, walk: &Walk<'_>, storage: Storage, pairs: Option<Bf16Dot>) -> Result<Self, OutOfMemory> {
        let (batches, depth, columns, width) = (walk.batches.len(), walk.depth, walk.columns, isa.nr());
        let (ragged, ragged_storage) = (columns % width, if pairs.is_some() { storage } else { Storage::F32 });
        let row_bytes = (columns - ragged).saturating_mul(storage.size());
        let row_bytes = row_bytes.saturating_add(ragged.next_multiple_of(isa.lanes()) * ragged_storage.size());
        let matrix_bytes = row_bytes.saturating_mul(depth);
        let buffer = Buffer::zeroed(matrix_bytes.saturating_mul(batches))?;
        Ok(Self { isa, batches, depth, columns, width, storage, rounds: false, pairs, matrix_bytes, buffer })
    }

    /// Writes all panels. Returns whether every value fits the storage.
    fn fill(&self, walk: &Walk<'_>, pool: &ThreadPool) -> bool {
        if self.buffer.is_empty() {
            return true;
        }
        let (groups, exact) = (self.columns.div_ceil(TASK_COLUMNS), AtomicBool::new(true));
        let task = |index: usize| {
            if exact.load(Ordering::Relaxed) && !self.fill_group(walk, index / groups, index % groups) {
                exact.store(false, Ordering::Relaxed);
            }
        };
        if self.bytes() < LARGE * size_of::<f32>() {
            (0..self.batches * groups).for_each(task);
        } else {
            pool.for_each(self.batches * groups, &task);
        }
        exact.into_inner()
    }

    /// Writes the panels of one task. Returns whether every value fits the storage.
    fn fill_group(&self, walk: &Walk<'_>, batch: usize, group: usize) -> bool {
        let per_group = TASK_COLUMNS / self.width;
        let panels = group * per_group..self.panels().min((group + 1) * per_group);
        // Follow the source's memory: a few rows of all panels if its rows are contiguous, or else long columns.
        let chunk = if walk.column_stride == 1 { 16 } else { 512 };
        let mut staged = vec![0.0f32; if self.storage == Storage::F32 { 0 } else { chunk * self.width }];
        for run in 0..walk.runs.len() {
            for row in (0..walk.run_length).step_by(chunk) {
                let (rows, first) = (chunk.min(walk.run_length - row), run * walk.run_length + row);
                for index in panels.clone() {
                    let panel = self.panel(batch, index);
                    let mut block = walk.block(batch, run);
                    block = MatrixBlock { start: block.address(row, index * self.width), rows, ..block };
                    block.columns = panel.columns;
                    let stride = panel.step as usize / panel.storage.size();
                    let to = panel.skip(if walk.places.is_some() { 0 } else { first }).start.cast_mut();
                    // SAFETY: `Walk::new` checked the source's extent. Only this task writes these panels, and
                    // `staged` holds a chunk of a whole panel.
                    unsafe {
                        if panel.storage == Storage::F32 {
                            let places = walk.places.as_ref().map(|all| &all[first..]);
                            block.scatter_to(self.isa, to.cast(), stride, places);
                            let rows = |first: usize, count: usize| {
                                std::slice::from_raw_parts_mut(to.cast::<f32>().add(first * stride), count * stride)
                            };
                            match places {
                                Some(places) => places[..block.rows].iter().for_each(|&row| self.flush(rows(row, 1))),
                                None => self.flush(rows(0, block.rows)),
                            }
                            continue;
                        }
                        block.copy_to(self.isa, staged.as_mut_ptr(), stride);
                        self.flush(&mut staged[..rows * stride]);
                        let values = &staged[..rows * stride];
                        if self.rounds {
                            block::round_to_bf16(self.isa, values, stride, self.pairs.is_some(), to.cast());
                        } else if !block::narrow(self.isa, values, panel.storage, to.cast()) {
                            return false;
                        }
                    }
                }
            }
        }
        true
    }

    /// Makes subnormal weights zero. Intel's cores take over a hundred cycles for each multiplication by one.
    fn flush(&self, weights: &mut [f32]) {
        crate::dispatch!(self.isa, |_s| for weight in weights {
            *weight = if weight.abs() < f32::MIN_POSITIVE { 0f32.copysign(*weight) } else { *weight };
        });
    }

    /// The instruction set whose tile the panels are shaped for.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// The number of matrices.
    pub fn batches(&self) -> usize {
        self.batches
    }

    /// The rows of each matrix.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The columns of each matrix.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The panels of each matrix.
    pub fn panels(&self) -> usize {
        self.columns.div_ceil(self.width)
    }

    /// How whole panels are stored.
    pub fn storage(&self) -> Storage {
        self.storage
    }

    /// What multiplies its panels, if their rows are interleaved in pairs.
    pub(crate) fn pairs(&self) -> Option<Bf16Dot> {
        self.pairs
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.buffer.len()
    }

    /// Whether a matrix that is stored as `f32` holds no infinity and no NaN.
    pub(crate) fn is_finite(&self) -> bool {
        debug_assert!(self.storage == Storage::F32);
        self.buffer.as_slice::<f32>().iter().fold(true, |all, value| all & value.is_finite())
    }

    /// The bytes from one panel to the next.
    pub fn panel_stride(&self) -> usize {
        self.depth * self.width * self.storage.size()
    }

    /// The panel of matrix `batch` that starts at column `index * Isa::nr`. Both must be in range.
    #[inline]
    pub fn panel(&self, batch: usize, index: usize) -> Panel {
        debug_assert!(batch < self.batches && index < self.panels());
        let start = self.buffer.as_ptr().wrapping_add(batch * self.matrix_bytes + index * self.panel_stride());
        let columns = self.width.min(self.columns - index * self.width);
        if columns == self.width {
            return Panel { start, step: (columns * self.storage.size()) as isize, columns, storage: self.storage };
        }
        let storage = if self.pairs.is_some() { self.storage } else { Storage::F32 };
        Panel { start, step: (columns.next_multiple_of(self.isa.lanes()) * storage.size()) as isize, columns, storage }
    }
}

/// A source's depth as evenly spaced runs of rows, in the order that its memory has them.
struct Walk<'a> {
    source: &'a MatrixSource<'a>,
    depth: usize,
    columns: usize,
    column_stride: isize,
    /// The offset of each matrix, in elements.
    batches: Vec<isize>,
    /// The offset of each run in its matrix.
    runs: Vec<isize>,
    run_length: usize,
    row_stride: isize,
    /// For each row of each run, the row of the packed matrix that it is. Nothing if they are in order.
    places: Option<Vec<usize>>,
}

impl<'a> Walk<'a> {
    fn new(source: &'a MatrixSource<'a>) -> Result<Self, OutOfMemory> {
        let Layout { shape, strides } = source.layout;
        assert!(source.batch_axes < shape.len(), "a matrix needs an axis for its columns");
        let elements = source.bytes.len() / source.storage.size();
        assert!(lies_within(source.layout, source.offset, elements), "a view of weights reaches outside their bytes");
        let (first, last) = (source.batch_axes, shape.len() - 1);
        let depth = shape[first..last].iter().fold(1usize, |depth, &length| depth.saturating_mul(length));

        // Each axis of the depth, with its stride in the source and in the packed rows.
        let row_strides = Layout::dense(&shape[first..last]).strides;
        let mut axes: Vec<_> = (first..last).map(|i| (shape[i], strides[i], row_strides[i - first])).collect();
        axes.retain(|&(length, ..)| length != 1);
        if strides[last] != 1 {
            axes.sort_by_key(|&(_, stride, _)| Reverse(stride.unsigned_abs()));
        }
        let places = if axes.is_sorted_by_key(|&(.., row_stride)| Reverse(row_stride)) {
            None
        } else {
            let rows = offsets(axes.iter().map(|&(length, _, row_stride)| (length, row_stride)))?;
            Some(rows.into_iter().map(isize::unsigned_abs).collect())
        };
        let (mut run_length, row_stride, _) = axes.pop().unwrap_or((1, 0, 0));
        while let Some((length, ..)) = axes.pop_if(|axis| axis.1 == row_stride * run_length as isize) {
            run_length *= length;
        }
        let batches = offsets((0..first).map(|i| (shape[i], strides[i])))?;
        let runs = offsets(axes.iter().map(|&(length, stride, _)| (length, stride)))?;
        let (columns, column_stride) = (shape[last], strides[last]);
        Ok(Self { source, depth, columns, column_stride, batches, runs, run_length, row_stride, places })
    }

    /// All columns of one run.
    fn block(&self, batch: usize, run: usize) -> MatrixBlock {
        let MatrixSource { bytes, storage, offset, .. } = *self.source;
        let first = offset as isize + self.batches[batch] + self.runs[run];
        let start = bytes.as_ptr().wrapping_offset(first * storage.size() as isize);
        let Self { run_length: rows, columns, row_stride, column_stride, .. } = *self;
        MatrixBlock { start, storage, rows, columns, row_stride, column_stride }
    }

    /// Whether a diagonal of the first matrix, which is not empty, fits `storage`. Most weights fail at once.
    fn sample_fits(&self, storage: Storage) -> bool {
        let block = self.block(0, 0);
        (0..32).all(|i| {
            let from = block.address(i % block.rows, i % block.columns);
            // SAFETY: `Walk::new` checked the source's extent.
            let value = unsafe {
                match block.storage {
                    Storage::F32 => from.cast::<f32>().read_unaligned(),
                    Storage::Bf16 => from.cast::<bf16>().read_unaligned().to_f32(),
                    Storage::F16 => from.cast::<f16>().read_unaligned().to_f32(),
                }
            };
            value
                == if storage == Storage::F16 { f16::from_f32(value).to_f32() } else { bf16::from_f32(value).to_f32() }
        })
    }
}

/// Whether every element of the view that starts at `offset` is among the first `elements`.
pub(crate) fn lies_within(Layout { shape, strides }: &Layout, offset: usize, elements: usize) -> bool {
    let (mut lowest, mut highest) = (offset as i128, offset as i128);
    for (&length, &stride) in shape.iter().zip(strides) {
        let reach = (length as i128 - 1) * stride as i128;
        (lowest, highest) = (lowest.saturating_add(reach.min(0)), highest.saturating_add(reach.max(0)));
    }
    shape.contains(&0) || (lowest >= 0 && highest < elements as i128)
}

/// The offset of every element of some axes, given as lengths and strides, in row-major order.
fn offsets(axes: impl Iterator<Item = (usize, isize)>) -> Result<Vec<isize>, OutOfMemory> {
    let mut outer = vec![0];
    for (length, stride) in axes {
        let (count, mut inner) = (length.saturating_mul(outer.len()), Vec::new());
        inner.try_reserve_exact(count).map_err(|_| OutOfMemory { bytes: count.saturating_mul(size_of::<isize>()) })?;
        inner.extend(outer.iter().flat_map(|&base| (0..length as isize).map(move |i| base + i * stride)));
        outer = inner;
    }
    Ok(outer)
}
