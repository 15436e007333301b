//! Filters, arranged for the methods that read them. The arrangement never depends on the input's size.

use std::sync::Arc;

use super::THIN;
use super::winograd::Gains;
use crate::axes::{Axes, Axis};
use crate::microkernel::{Bf16Dot, Panel, Storage};
use crate::prepack::{MatrixBlock, MatrixSource, PackedMatrix};
use crate::simd::MAX_LANES;
use crate::{Isa, Layout, OutOfMemory, ThreadPool};

/// How filters connect channels, and so what their axes mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Connections {
    /// The number of separate convolutions that the channels are split into.
    pub groups: usize,
    /// Filters are `[inputs, taps.., outputs / groups]` if so, and else `[outputs, taps.., inputs / groups]`.
    pub transposed: bool,
}

/// Constant filters, as a view of some bytes that need no alignment.
#[derive(Clone, Copy, Debug)]
pub struct FilterSource<'a> {
    /// The memory that the view lies in.
    pub bytes: &'a [u8],
    /// The type of the elements.
    pub storage: Storage,
    /// The position of element zero in `bytes`, in elements.
    pub offset: usize,
    /// The axes that [`Connections`] describes.
    pub layout: &'a Layout,
}

/// Constant filters, packed once for inputs of any size.
#[derive(Debug)]
pub struct PackedFilters {
    arrangement: Arrangement,
    matrix: PackedMatrix,
    /// Whether no weight is infinite or NaN.
    pub(super) are_finite: bool,
    /// Nothing if Winograd's method must not use them.
    pub(super) gains: Option<Arc<Gains>>,
}

impl PackedFilters {
    /// Packs `source`.
    ///
    /// # Errors
    /// When the memory can't be allocated.
    ///
    /// # Panics
    /// If the view has fewer than two axes, does not divide into the groups, or reaches outside its bytes.
    pub fn new(
        isa: Isa,
        source: FilterSource<'_>,
        connections: Connections,
        pool: &ThreadPool,
    ) -> Result<Self, OutOfMemory> {
        let FilterSource { bytes, storage, offset, layout } = source;
        let arrangement = Arrangement::new(isa, layout, connections);
        let (layout, batch_axes) = (&arrangement.view, arrangement.batch_axes);
        let matrix = PackedMatrix::new(isa, &MatrixSource { bytes, storage, offset, layout, batch_axes }, pool)?;
        assert_eq!(matrix.bytes(), arrangement.panels(std::ptr::null()).bytes());
        if arrangement.form == Form::Groups {
            for (index, tap) in
                (0..matrix.panels()).flat_map(|index| (0..arrangement.taps).map(move |tap| (index, tap)))
            {
                // SAFETY: these are the tap's rows, in a matrix that nothing else has seen.
                unsafe { make_diagonals(matrix.panel(0, index).skip(tap * arrangement.inputs), arrangement.inputs) };
            }
        }
        let Arrangement { form, groups, inputs, taps, transposed, .. } = arrangement;
        let may_suit = form == Form::Matrices && groups == 1 && !transposed && inputs >= THIN && taps >= 3;
        let gains = may_suit.then(|| Gains::survey(&matrix, taps, pool)).flatten().map(Arc::new);
        Ok(Self { arrangement, are_finite: gains.is_some() || matrix.is_finite(), matrix, gains })
    }

    /// Filters for [`Convolution::depthwise_of_bytes`](super::Convolution::depthwise_of_bytes), given their codes less their zero
    /// points as `[outputs, taps, inputs of a group]`. One input's weights become `f32`, and those of more stay pairs of `i16`.
    ///
    /// # Errors
    /// When the memory can't be allocated.
    pub fn of_steps(isa: Isa, steps: &[i16], shape: [usize; 3], pool: &ThreadPool) -> Result<Self, OutOfMemory> {
        let [outputs, taps, inputs] = shape;
        let rows = taps * inputs.div_ceil(2);
        let layout = &Layout { shape: vec![outputs, rows, 1], strides: vec![0; 3] };
        let zeros = FilterSource { bytes: &[0; 4], storage: Storage::F32, offset: 0, layout };
        let filters = Self::new(isa, zeros, Connections { groups: outputs, transposed: false }, pool)?;
        let panels = filters.arrangement.panels(filters.start());
        assert!(filters.arrangement.form == Form::Channels && steps.len() == outputs * rows * inputs.min(2));
        for (at, weights) in steps.chunks_exact(inputs.min(2)).enumerate() {
            let word = match *weights {
                [first, second] => bytemuck::cast([first, second]),
                _ => f32::from(weights[0]),
            };
            // SAFETY: each row has a word for each output, and nothing else has seen the matrix.
            unsafe { panels.row(at % rows).cast_mut().add(at / rows).write(word) };
        }
        Ok(filters)
    }

    /// The same filters rounded to bf16, if the machine multiplies such numbers faster and they make
    /// pairs. The direct method then rounds its input too.
    ///
    /// # Errors
    /// When the memory can't be allocated.
    pub fn rounded(self, pool: &ThreadPool) -> Result<Self, OutOfMemory> {
        match Bf16Dot::detect(self.arrangement.isa).filter(|_| self.arrangement.makes_pairs()) {
            Some(dot) => {
                let arrangement = Arrangement { pairs: Some(dot), ..self.arrangement };
                Ok(Self { arrangement, matrix: self.matrix.paired(dot, pool)?, ..self })
            }
            None => Ok(self),
        }
    }

    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        self.matrix.bytes()
    }

    pub(super) fn start(&self) -> *const f32 {
        if self.bytes() == 0 { std::ptr::dangling() } else { self.matrix.panel(0, 0).start.cast() }
    }
}

/// A convolution's filters.
#[derive(Clone, Debug)]
pub enum Filters {
    /// Constants.
    Packed(Arc<PackedFilters>),
    /// An operand of `f32`, which every run packs anew.
    Operand(Layout, Connections),
}

impl Filters {
    pub(super) fn arrangement(&self, isa: Isa) -> Arrangement {
        match self {
            Self::Packed(filters) => {
                assert_eq!(filters.arrangement.isa, isa);
                filters.arrangement.clone()
            }
            Self::Operand(layout, connections) => Arrangement::new(isa, layout, *connections),
        }
    }
}

/// What the packed matrices are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    /// For each group, `[taps × inputs, outputs]`.
    Matrices,
    /// For each output and tap, one row of inputs. It serves groups whose outputs would leave a vector mostly empty.
    Rows,
    /// For each tap, one row of all outputs. It serves groups of one input.
    Channels,
    /// `[taps × diagonals, channels]`, as [`make_diagonals`] leaves it. It serves groups that are no wider than a vector.
    Groups,
}

/// Whether whole groups of this many channels fill a vector, and one instruction can permute it.
fn shares_vectors(isa: Isa, channels: usize) -> bool {
    isa.lanes() >= 8 && channels <= isa.lanes() && channels.is_power_of_two()
}

/// Rearranges one tap's `width` rows, one for each input of a group, so that row `d` has in column `c` the weight from
/// input `c` to output `c ^ d`.
///
/// # Safety
/// The rows must be `f32` and writable, and their columns whole groups.
unsafe fn make_diagonals(rows: Panel, width: usize) {
    let at = |row: usize, column: usize| rows.skip(row).start.cast::<f32>().cast_mut().wrapping_add(column);
    let mut square = [[0.0; MAX_LANES]; MAX_LANES];
    let cells = || (0..width).flat_map(|row| (0..width).map(move |column| (row, column)));
    for first in (0..rows.columns).step_by(width) {
        // SAFETY: the rows are writable `f32`, and these columns are one whole group of them.
        unsafe {
            cells().for_each(|(input, output)| square[input][output] = *at(input, first + output));
            cells().for_each(|(diagonal, input)| *at(diagonal, first + input) = square[input][input ^ diagonal]);
        }
    }
}

/// Filters as a batch of matrices.
#[derive(Clone, Debug)]
pub(super) struct Arrangement {
    isa: Isa,
    pub form: Form,
    pub transposed: bool,
    pub groups: usize,
    /// The input and the output channels of one group.
    pub inputs: usize,
    pub outputs: usize,
    pub taps: usize,
    /// What multiplies the filters, if each two inputs' weights are a pair of bf16 numbers in one word.
    pub pairs: Option<Bf16Dot>,
    /// The source as `[batch.., depth.., columns]`.
    view: Layout,
    batch_axes: usize,
    /// The axes of `view` but its columns and, if it has a depth, that depth's last axis.
    runs: Axes,
    /// The source in the order of its memory: the outer axes, and the innermost.
    lines: (Axes, Axis),
}

impl Arrangement {
    pub fn new(isa: Isa, layout: &Layout, Connections { groups, transposed }: Connections) -> Self {
        let axes: Vec<(usize, isize)> = layout.shape.iter().copied().zip(layout.strides.iter().copied()).collect();
        let &[first, ref taps @ .., last] = &axes[..] else { panic!("filters need axes for both channels") };
        assert!(groups > 0 && first.0.is_multiple_of(groups));
        let share = (first.0 / groups, first.1);
        let group = (groups, share.0 as isize * share.1);
        let (input, output) = if transposed { (share, last) } else { (last, share) };

        let (form, view, batch_axes) = if groups > 1 && input.0 == 1 && (output.0 == 1 || !transposed) {
            (Form::Channels, [taps, &[first]].concat(), taps.len())
        } else if groups > 1 && !transposed && input.0 == output.0 && shares_vectors(isa, input.0) {
            (Form::Groups, [taps, &[input, first]].concat(), 0)
        } else if 4 * output.0 <= isa.lanes() && input.0 >= isa.lanes() {
            (Form::Rows, [&[group, output], taps, &[input]].concat(), taps.len() + 2)
        } else {
            (Form::Matrices, [&[group], taps, &[input, output]].concat(), 1)
        };
        let (shape, strides) = view.into_iter().unzip();
        let view = Layout { shape, strides };
        let run_axes = view.rank() - if matches!(form, Form::Matrices | Form::Groups) { 2 } else { 1 };
        let runs = Axes::new(&view.shape, &[(&view, size_of::<f32>())], |axis| axis < run_axes);
        let mut lines = Axes::new(&view.shape, &[(&view, size_of::<f32>())], |_| true).in_memory_order_of(0);
        let line = lines.take(None);
        let taps = taps.iter().map(|&(taps, _)| taps).product();
        Self {
            isa,
            form,
            transposed,
            groups,
            inputs: input.0,
            outputs: output.0,
            taps,
            pairs: None,
            view,
            batch_axes,
            runs,
            lines: (lines, line),
        }
    }

    /// Whether constant filters are [rounded](PackedFilters::rounded) to pairs where that is allowed.
    pub fn makes_pairs(&self) -> bool {
        self.form == Form::Matrices && PackedMatrix::rounds_to_pairs(self.isa, self.inputs, self.outputs)
    }

    /// The packed matrices, if they are at `start`.
    pub fn panels(&self, start: *const f32) -> Panels {
        let (shape, last) = (&self.view.shape, self.view.rank() - 1);
        let (matrices, pairs) = (shape[..self.batch_axes].iter().product(), self.pairs);
        let depth = shape[self.batch_axes..last].iter().product::<usize>() / if pairs.is_some() { 2 } else { 1 };
        let (columns, width) = (shape[last], self.isa.nr());
        Panels { start, matrices, depth, columns, padded: columns.next_multiple_of(self.isa.lanes()), width }
    }

    /// One for each panel of each tap.
    pub fn packing_tasks(&self) -> usize {
        let panels = self.panels(std::ptr::null());
        if panels.bytes() == 0 { 0 } else { self.runs.count() * panels.count() }
    }

    /// Whether filters that are an operand hold no infinity and no NaN.
    ///
    /// # Safety
    /// `source` must be the operand.
    pub unsafe fn are_finite(&self, source: *const u8) -> bool {
        let (lines, line) = &self.lines;
        (0..lines.count()).all(|index| {
            let start = source.wrapping_offset(lines.offset(0, index)).cast::<f32>();
            // SAFETY: these are the elements of one line of the operand.
            let is_finite = |offset: isize| unsafe { start.byte_offset(offset).read_unaligned() }.is_finite();
            match line.strides[0] {
                4 => (0..line.len as isize).fold(true, |all, at| all & is_finite(4 * at)),
                stride => (0..line.len as isize).all(|at| is_finite(stride * at)),
            }
        })
    }

    /// Packs one task's part of filters that are an operand.
    ///
    /// # Safety
    /// `source` must be the operand, and `packed` must have room for all panels.
    pub unsafe fn pack(&self, task: usize, source: *const u8, packed: *mut u8) {
        let panels = self.panels(packed.cast());
        let (run, index, last) = (task / panels.count(), task % panels.count(), self.view.rank() - 1);
        let (rows, row_stride, panel) = match self.form {
            Form::Matrices | Form::Groups => {
                let panel = panels.panel(run / self.taps, index).skip(run % self.taps * self.inputs);
                (self.inputs, self.view.strides[last - 1], panel)
            }
            Form::Rows | Form::Channels => (1, 0, panels.panel(run, index)),
        };
        let column_stride = self.view.strides[last];
        let start = source.wrapping_offset(self.runs.offset(0, run)).cast::<f32>();
        let start = start.wrapping_offset((index * panels.width) as isize * column_stride);
        let block = MatrixBlock::of_f32(start, [rows, panel.columns], [row_stride, column_stride]);
        // SAFETY: the block is a part of the operand, and only this task writes these rows of the panel.
        unsafe {
            block.copy_to(self.isa, panel.start.cast_mut().cast(), panel.step as usize / size_of::<f32>());
            if self.form == Form::Groups {
                make_diagonals(panel, rows);
            }
        }
    }
}

/// Matrices of four-byte words that are laid out as in a [`PackedMatrix`], wherever they are.
#[derive(Clone, Copy, Debug)]
pub(super) struct Panels {
    start: *const f32,
    matrices: usize,
    depth: usize,
    columns: usize,
    /// The columns, rounded up to whole vectors.
    pub padded: usize,
    /// The columns of a whole panel.
    width: usize,
}

impl Panels {
    /// What a pool has.
    pub const NONE: Self = Self { start: std::ptr::null(), matrices: 0, depth: 0, columns: 0, padded: 0, width: 1 };

    pub fn bytes(&self) -> usize {
        self.matrices * self.depth * self.padded * size_of::<f32>()
    }

    /// The panels of each matrix.
    pub fn count(&self) -> usize {
        self.columns.div_ceil(self.width)
    }

    #[inline]
    pub fn panel(&self, matrix: usize, index: usize) -> Panel {
        let first = index * self.width;
        let start = self.start.wrapping_add((matrix * self.padded + first) * self.depth);
        Panel::of_f32(start, self.width.min(self.padded - first) as isize, self.width.min(self.columns - first))
    }

    /// A matrix of one row, whose panels are therefore contiguous.
    #[inline(always)]
    pub fn row(&self, matrix: usize) -> *const f32 {
        self.start.wrapping_add(matrix * self.padded)
    }
}
