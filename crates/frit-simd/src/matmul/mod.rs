//! Batched matrix products in `f32`.

pub(crate) mod plan;
mod quantized;
#[cfg(test)]
mod tests;
mod work;

use std::ops::Range;
use std::sync::Arc;

use crate::axes::Axes;
use crate::cache::l2_bytes;
use crate::pack::PackedMatrix;
use crate::tile::{Finish, PairDot, Region, Storage, TILE_ROWS};
use crate::{Epilogue, Fault, Isa, Kernel, Layout, Task};
use plan::{Grid, Overheads, Sizes};
pub use quantized::{InterleavedWords, QuantizedMatrix};
use work::Work;

/// Up to this many rows, a panel is used too few times to pay for copying it.
const FEW_ROWS: usize = 4 * TILE_ROWS;
/// The elements of a cache line.
const LINE: usize = 16;

/// The right side of a [`MatMul`].
#[derive(Clone, Debug)]
pub enum Right {
    /// Weights.
    Packed {
        /// The matrices.
        matrix: Arc<PackedMatrix>,
        /// For each batch axis, the matrices from one position to the next: zero where it broadcasts.
        batch_strides: Vec<isize>,
    },
    /// One matrix of quantised weights.
    Quantized(QuantizedMatrix),
    /// An operand, as a view of `[batch.., depth, columns]`.
    Operand(Layout),
}

/// Where panels come from.
#[derive(Debug)]
enum Panels {
    Packed(Arc<PackedMatrix>),
    Quantized(QuantizedMatrix),
    /// The operand's strides along the depth and the columns.
    Operand([isize; 2]),
}

/// `out = epilogue(left × right)`.
#[derive(Debug)]
pub struct MatMul {
    isa: Isa,
    /// The columns of a whole panel.
    width: usize,
    sizes: Sizes,
    /// The batch axes of the left side, the right side and the output.
    batch: Axes,
    left_strides: [isize; 2],
    panels: Panels,
    out_strides: [isize; 2],
    epilogue: Epilogue,
    grid: Grid,
    block_depth: usize,
    /// Whether each block of the left side is copied, to make its rows contiguous.
    copies_left: bool,
    /// If set, each block of the left side is also rounded to bf16, and whole panels are multiplied by this.
    pairs: Option<PairDot>,
    /// Whether each block of a panel is copied, to make it contiguous `f32`.
    copies_panels: bool,
    /// Whether sums are gathered in scratch memory, because the output's columns are not neighbouring `f32`s.
    stages_sums: bool,
    /// Whether to prefetch the left side, because it is long and the right side stays in the cache.
    streams_left: bool,
    /// See [`Kernel::precede`].
    next_weights: Vec<Range<usize>>,
}

impl MatMul {
    /// A product of `left`, `[batch.., rows, depth]`, and `right` into `out`, `[batch.., rows, columns]`.
    ///
    /// All have the same batch axes, with strides of zero to broadcast. The epilogue is over `out`'s shape. The
    /// operands are the left side, the right side if it is an operand, those of the epilogue, and the output.
    ///
    /// # Panics
    /// If the shapes do not agree, or the weights were packed for another instruction set.
    pub fn new(isa: Isa, left: &Layout, right: Right, out: &Layout, epilogue: Epilogue, threads: usize) -> Self {
        let rank = out.rank();
        assert!(rank >= 2 && left.rank() == rank && left.shape[..rank - 1] == out.shape[..rank - 1]);
        let (depth, columns) = (left.shape[rank - 1], out.shape[rank - 1]);
        let (panels, mut right_strides, right_size) = match right {
            Right::Packed { matrix, batch_strides } => {
                assert_eq!((matrix.isa(), matrix.depth(), matrix.columns()), (isa, depth, columns));
                (Panels::Packed(matrix), batch_strides, 1)
            }
            Right::Quantized(matrix) => {
                assert_eq!(matrix.geometry(), (isa, depth, columns));
                (Panels::Quantized(matrix), vec![0; rank - 2], 1)
            }
            Right::Operand(Layout { shape, mut strides }) => {
                assert!(shape[..rank - 2] == out.shape[..rank - 2] && shape[rank - 2..] == [depth, columns]);
                let inner = strides.split_off(rank - 2);
                (Panels::Operand([inner[0], if columns == 1 { 1 } else { inner[1] }]), strides, size_of::<f32>())
            }
        };
        assert_eq!(right_strides.len(), rank - 2);

        // The rows are one more axis along which the right side stays put, and take in the batch axes that continue it.
        right_strides.push(0);
        let right = Layout { shape: out.shape[..rank - 1].to_vec(), strides: right_strides };
        let out_size = epilogue.output_type().size();
        let operands = [(left, size_of::<f32>()), (&right, right_size), (out, out_size)];
        let mut batch = Axes::new(&right.shape, &operands, |_| true);
        let (rows, left_stride, out_stride) = if batch.as_slice().last().is_some_and(|axis| axis.strides[1] == 0) {
            let axis = batch.take(None);
            (axis.len, axis.strides[0] / size_of::<f32>() as isize, axis.strides[2] / out_size as isize)
        } else {
            (1, 0, 0)
        };
        let left_strides = [left_stride, if depth == 1 { 1 } else { left.strides[rank - 1] }];
        let out_strides = [out_stride, if columns == 1 { 1 } else { out.strides[rank - 1] }];
        let sizes = Sizes { batches: batch.count(), rows, depth, columns };

        let width = isa.panel_columns();
        let pairs = if let Panels::Packed(matrix) = &panels { matrix.pairs() } else { None };
        let per_word = if pairs.is_some() { 2 } else { 1 };
        let copies_left = left_strides[1] != 1 && (pairs.is_some() || rows > 1 && columns > 2 * width);
        let copies_panels = match &panels {
            Panels::Packed(matrix) => {
                matrix.storage() != Storage::F32 && pairs.is_none() && rows > FEW_ROWS && !isa.widens_for_free()
            }
            Panels::Operand([stride, 1]) => rows > FEW_ROWS && stride.unsigned_abs() > width,
            Panels::Quantized(_) | Panels::Operand(_) => true,
        };
        let block_depth = match &panels {
            // A few long rows at a time are streams that the processor prefetches. A whole column is not.
            Panels::Operand([stride, _]) if !copies_panels && stride.unsigned_abs() > 16 * LINE => 32,
            // Each block of rows copies the panels again, so shorter rows, of which more fit the cache, are better.
            _ if copies_panels && rows > FEW_ROWS => plan::block_depth(isa, depth).min(256),
            _ => plan::block_depth(isa, depth / per_word) * per_word,
        };
        let overheads = Overheads {
            rows: if copies_panels { 12 } else { 4 },
            columns: if copies_left { 2 * isa.lanes() } else { per_word * per_word * isa.lanes() / 4 },
        };
        let most_rows = plan::most_rows(block_depth / per_word * size_of::<f32>());
        let grid = Grid::new(isa, sizes, most_rows, overheads, threads);
        let stages_sums = out_strides[1] != 1 || epilogue.output_type() != frit_ir::DType::F32;
        let streams_left = left_strides == [depth as isize, 1]
            && rows > most_rows
            && depth.saturating_mul(columns) <= l2_bytes() / 4 / size_of::<f32>();
        Self {
            isa,
            width,
            sizes,
            batch,
            left_strides,
            panels,
            out_strides,
            epilogue,
            grid,
            block_depth,
            copies_left,
            pairs,
            copies_panels,
            stages_sums,
            streams_left,
            next_weights: Vec::new(),
        }
    }

    /// The memory of the block of weights that starts at row `start` of a panel.
    fn weights(&self, matrix: usize, panel: usize, start: usize) -> Option<Region> {
        let end = self.sizes.depth.min(start + self.block_depth);
        match &self.panels {
            Panels::Packed(packed) => Some(packed.panel(matrix, panel).skip(start).region(end - start)),
            Panels::Quantized(matrix) => Some(matrix.region(panel, start..end)),
            Panels::Operand(_) => None,
        }
    }

    /// The elements between the rows of a copied block of the left side: an odd number of cache lines.
    fn left_copy_stride(&self) -> usize {
        self.block_depth | LINE
    }

    /// The same for a block that is rounded to pairs.
    fn left_pairs_stride(&self) -> usize {
        (self.block_depth / 2) | LINE
    }

    /// The elements of scratch memory for a block of a panel, a block of the left side, its pairs, and a task's sums.
    fn scratch_parts(&self) -> [usize; 4] {
        let (rows, columns) = (self.grid.block_rows, self.grid.group_panels * self.width);
        let may_copy_panels = self.copies_panels || matches!(self.panels, Panels::Operand(_));
        [
            usize::from(may_copy_panels) * self.block_depth * self.width,
            usize::from(self.copies_left) * rows * self.left_copy_stride(),
            usize::from(self.pairs.is_some()) * rows * self.left_pairs_stride(),
            usize::from(self.stages_sums) * rows * columns,
        ]
    }
}

impl Kernel for MatMul {
    fn tasks(&self, _: usize) -> usize {
        self.grid.tasks()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_parts().iter().sum::<usize>() * size_of::<f32>()
    }

    fn first_weights(&self, thread: usize, threads: usize) -> Option<Range<usize>> {
        let cell = (self.grid.tasks() > 0).then(|| self.grid.first_cell(thread, threads))?;
        let [_, matrix] = self.batch.offsets(cell.batch);
        self.weights(matrix as usize, cell.panels.start, 0).map(Region::addresses)
    }

    fn precede(&mut self, weights: Vec<Range<usize>>) {
        self.next_weights = weights;
    }

    fn describe(&self) -> String {
        let right = match &self.panels {
            Panels::Packed(_) if self.pairs.is_some() => "packed bf16, multiplied in bf16".to_owned(),
            Panels::Packed(matrix) => format!("packed {}", matrix.storage().name()),
            Panels::Quantized(matrix) => format!("{} blocks", matrix.format()),
            Panels::Operand(_) if self.copies_panels => "packed on the fly".to_owned(),
            Panels::Operand(_) => "read in place".to_owned(),
        };
        let (rows, columns) = (self.grid.block_rows, (self.grid.group_panels * self.width).min(self.sizes.columns));
        let depth = self.block_depth.min(self.sizes.depth);
        format!("{} {TILE_ROWS}x{} tile, blocks of {rows}x{depth}x{columns}, right side {right}", self.isa, self.width)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        unsafe { Work::new(self, task).run() };
        Ok(())
    }
}

impl Finish {
    /// The head of an epilogue, at row zero and column zero.
    pub fn of_head(epilogue: &Epilogue, operands: &[*mut u8]) -> Self {
        let head = epilogue.head();
        let pointer =
            |index: Option<usize>| index.map_or(std::ptr::null(), |index| operands[index].cast_const().cast());
        Self {
            bias: pointer(head.bias),
            residual: pointer(head.residual.map(|(index, _)| index)),
            residual_stride: head.residual.map_or(0, |(_, stride)| stride),
            clamp: head.clamp,
        }
    }
}
