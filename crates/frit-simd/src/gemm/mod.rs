//! GEMM: batched matmul, `C = epilogue(A × B)`, for every kind of operand.
//!
//! This is the one driver over the [micro-kernels](crate::microkernel), after Goto and van de Geijn, "Anatomy of
//! High-Performance Matrix Multiplication" (2008). A task takes a block of A's rows and a group of B's panels through K,
//! one block of K at a time. Weights are [prepacked](crate::prepack), and A is read where it lies unless the micro-kernel
//! wants it packed.

mod batch;
pub(crate) mod blocking;
mod gemv;
mod generic;
mod int8;
mod quantized;
mod row;
#[cfg(test)]
mod tests;
mod work;

use std::ops::Range;
use std::sync::Arc;

use frit_ir::DType;

use crate::axes::Axes;
use crate::cache::{LINE_WORDS, l2_bytes};
use crate::microkernel::{Bf16Dot, Finish, MicroKernel, Operands, Region, Storage};
use crate::prepack::PackedMatrix;
use crate::{Epilogue, Fault, Isa, Kernel, Layout, Task};
use batch::Batch;
use blocking::{Grid, Overheads, Sizes};
pub use gemv::Gemv;
pub use generic::GenericGemm;
use int8::{Int8, Int8Work};
pub use int8::{Int8Spec, PackedInt8};
pub use quantized::{InterleavedWords, QuantizedMatrix};
pub use row::RowProduct;
use work::Work;

/// Up to this many micro-kernels' rows, a panel is used too few times to pay for packing it.
const FEW_BLOCKS: usize = 4;

/// The B of a [`Gemm`]. Batch strides count matrices, and are zero where B broadcasts.
#[derive(Clone, Debug)]
pub enum Rhs {
    /// Float weights, and their batch strides.
    Packed(Arc<PackedMatrix>, Vec<isize>),
    /// Weights of bytes, and their batch strides.
    PackedInt8(Arc<PackedInt8>, Vec<isize>),
    /// One matrix of block-quantized weights.
    Quantized(QuantizedMatrix),
    /// An operand, as a view of `[batch.., k, n]`.
    Operand(Layout),
}

/// Where B's panels come from.
#[derive(Debug)]
enum Panels {
    Packed(Arc<PackedMatrix>),
    PackedInt8(Arc<PackedInt8>),
    Quantized(QuantizedMatrix),
    /// The operand's strides along K and N.
    Operand([isize; 2]),
}

/// A batched matmul at one set of sizes.
#[derive(Debug)]
pub struct Gemm {
    isa: Isa,
    kernel: &'static MicroKernel,
    sizes: Sizes,
    /// The batch axes of A, B and C, and then of the zero points and the scale.
    batch: Axes,
    a_strides: [isize; 2],
    /// The bytes of one of A's elements: one for bytes, two for `bf16`, and four for `f32`.
    a_size: usize,
    panels: Panels,
    c_strides: [isize; 2],
    epilogue: Epilogue,
    /// What only a GEMM of bytes has.
    int8: Option<Int8>,
    grid: Grid,
    /// The length of a block of K.
    kc: usize,
    /// Whether each block of A is copied, to make its rows contiguous `f32`.
    copies_a: bool,
    /// Whether each block of A is packed into the micro-kernel's words.
    packs_a: bool,
    /// Whether each block of a panel is packed as it is needed.
    packs_b: bool,
    /// Whether sums are gathered in scratch memory, because C's columns are not neighboring words.
    stages_sums: bool,
    /// Whether the micro-kernel itself stores C as `bf16`.
    narrows: bool,
    /// Whether to prefetch A, because it is long and B stays in the cache.
    streams_a: bool,
    /// Whether vectors run down A's columns, because those are contiguous and B's would leave half of the lanes idle.
    is_transposed: bool,
    /// What rounds A, for a micro-kernel that takes `bf16`.
    bf16: Option<Bf16Dot>,
    /// See [`Kernel::precede`].
    next_weights: Vec<Range<usize>>,
}

impl Gemm {
    /// A matmul of `a`, which is `f32 [batch.., m, k]`, and `b` into `c`, which is `[batch.., m, n]`.
    ///
    /// All have the same batch axes, with strides of zero to broadcast. The epilogue is over `c`'s shape. The operands are
    /// A, B if it is an operand, those of the epilogue, and C.
    ///
    /// # Panics
    /// If the shapes do not agree, or the weights were packed for another instruction set or are bytes.
    pub fn new(isa: Isa, a: &Layout, b: Rhs, c: &Layout, epilogue: Epilogue, threads: usize) -> Self {
        Self::of_floats(isa, (a, size_of::<f32>()), b, c, epilogue, threads)
    }

    /// As [`Gemm::new`], for an `a` of `bf16`. Weights that are [pairs](PackedMatrix::rounds_to_pairs) meet it where it lies.
    ///
    /// # Panics
    /// As [`Gemm::new`].
    pub fn of_bf16(isa: Isa, a: &Layout, b: Rhs, c: &Layout, epilogue: Epilogue, threads: usize) -> Self {
        Self::of_floats(isa, (a, Storage::Bf16.size()), b, c, epilogue, threads)
    }

    fn of_floats(isa: Isa, a: (&Layout, usize), b: Rhs, c: &Layout, epilogue: Epilogue, threads: usize) -> Self {
        assert!(!matches!(b, Rhs::PackedInt8(..)));
        let is_bf16 = matches!(&b, Rhs::Packed(matrix, _) if matrix.pairs().is_some());
        let kernel = MicroKernel::best(isa, if is_bf16 { Operands::Bf16 } else { Operands::F32 });
        let epilogue = if is_bf16 { epilogue.for_pairs() } else { epilogue };
        let mut gemm = Self::unblocked((isa, kernel), a, b, c, None, epilogue);
        gemm.block_floats(threads);
        gemm
    }

    /// As [`Gemm::new`], for `scale * ((A - a_zero) × (B - b_zero))` of bytes.
    ///
    /// The zero points, and the scale if there is one, come before the epilogue's operands.
    ///
    /// # Panics
    /// If the shapes do not agree, or the weights were packed for another instruction set or are floats.
    pub fn int8(
        isa: Isa,
        a: &Layout,
        b: Rhs,
        c: &Layout,
        spec: &Int8Spec<'_>,
        epilogue: Epilogue,
        threads: usize,
    ) -> Self {
        let kernel = spec.kernel;
        assert!(matches!(b, Rhs::PackedInt8(..) | Rhs::Operand(_)), "a GEMM of bytes got float weights");
        assert!(kernel.isa == isa.name() && kernel.operands == Operands::Int8);
        let mut gemm = Self::unblocked((isa, kernel), (a, 1), b, c, Some(spec), epilogue);
        gemm.block_int8(threads);
        gemm
    }

    /// Finds the sizes and the strides. The blocking is left for the caller to choose.
    fn unblocked(
        (isa, kernel): (Isa, &'static MicroKernel),
        (a, a_size): (&Layout, usize),
        b: Rhs,
        c: &Layout,
        spec: Option<&Int8Spec<'_>>,
        epilogue: Epilogue,
    ) -> Self {
        let (last, size) = (c.rank() - 1, if spec.is_some() { 1 } else { size_of::<f32>() });
        assert!(last >= 1 && a.rank() == c.rank() && a.shape[..last] == c.shape[..last]);
        let (k, n) = (a.shape[last], c.shape[last]);
        let (panels, mut b_strides, b_size) = match b {
            Rhs::Packed(matrix, batch_strides) => {
                assert_eq!((matrix.isa(), matrix.depth(), matrix.columns()), (isa, k, n));
                (Panels::Packed(matrix), batch_strides, 1)
            }
            Rhs::PackedInt8(matrix, batch_strides) => {
                assert_eq!((matrix.isa, matrix.shape), (isa, [k, n]));
                (Panels::PackedInt8(matrix), batch_strides, 1)
            }
            Rhs::Quantized(matrix) => {
                assert_eq!(matrix.geometry(), (isa, k, n));
                (Panels::Quantized(matrix), vec![0; last - 1], 1)
            }
            Rhs::Operand(Layout { shape, mut strides }) => {
                assert!(shape[..last - 1] == c.shape[..last - 1] && shape[last - 1..] == [k, n]);
                let inner = strides.split_off(last - 1);
                (Panels::Operand([inner[0], if n == 1 { 1 } else { inner[1] }]), strides, size)
            }
        };
        assert_eq!(b_strides.len(), last - 1);

        // M is one more axis along which B stays put, and takes in the batch axes that continue it.
        b_strides.push(0);
        let (b, c_size) =
            (Layout { shape: c.shape[..last].to_vec(), strides: b_strides }, epilogue.output_type().size());
        let mut operands = vec![(a, a_size), (&b, b_size), (c, c_size)];
        operands.extend(spec.iter().flat_map(|spec| spec.views(c)).map(|view| (view, size_of::<i32>())));
        let mut batch = Axes::new(&b.shape, &operands, |_| true);
        let belongs_to_b = |operand: usize| operand == 1 || operand > 3;
        let are_rows =
            |strides: &[isize]| strides.iter().enumerate().all(|(at, &stride)| stride == 0 || !belongs_to_b(at));
        let rows = batch.as_slice().last().is_some_and(|axis| are_rows(&axis.strides)).then(|| batch.take(None));
        let row_stride = |operand: usize| rows.as_ref().map_or(0, |axis| axis.strides[operand]);

        let sizes = Sizes { batches: batch.count(), m: rows.as_ref().map_or(1, |axis| axis.len), k, n };
        let c_strides = [row_stride(2) / c_size as isize, if n == 1 { 1 } else { c.strides[last] }];
        let is_word = epilogue.output_type() == DType::F32 || epilogue.output_type() == kernel.accumulator;
        Self {
            isa,
            kernel,
            sizes,
            batch,
            a_strides: [row_stride(0) / a_size as isize, if k == 1 { 1 } else { a.strides[last] }],
            a_size,
            c_strides,
            int8: spec.map(|spec| Int8::new(spec, &panels, row_stride(3))),
            bf16: if let Panels::Packed(matrix) = &panels { matrix.pairs() } else { None },
            panels,
            epilogue,
            grid: Grid::default(),
            kc: k.max(1),
            copies_a: false,
            packs_a: false,
            packs_b: false,
            stages_sums: c_strides[1] != 1 || !is_word,
            narrows: false,
            streams_a: false,
            is_transposed: false,
            next_weights: Vec::new(),
        }
    }

    fn block_floats(&mut self, threads: usize) {
        let Self { isa, kernel, sizes: Sizes { m, k, n, .. }, .. } = *self;
        let (group, has_many_rows) = (kernel.k_group, m > FEW_BLOCKS * kernel.mr);
        let (is_paired, is_f32) = (self.bf16.is_some(), self.a_size == size_of::<f32>());
        let has_words = is_paired && !is_f32 && self.a_strides[1] == 1 && self.a_strides[0] % 2 == 0;
        self.packs_a = is_paired && !has_words;
        self.copies_a = match is_f32 {
            true => self.a_strides[1] != 1 && (is_paired || m > 1 && n > 2 * kernel.nr),
            false => !has_words,
        };
        self.packs_b = match &self.panels {
            Panels::Packed(matrix) => {
                matrix.storage() != Storage::F32 && !is_paired && has_many_rows && !isa.widens_for_free()
            }
            Panels::Operand([stride, 1]) => has_many_rows && stride.unsigned_abs() > kernel.nr,
            _ => true,
        };
        self.kc = match &self.panels {
            // A few long rows at a time are streams that the processor prefetches. A whole column is not.
            Panels::Operand([stride, _]) if !self.packs_b && stride.unsigned_abs() > 16 * LINE_WORDS => 32,
            // Each block of rows packs the panels again, so shorter rows, of which more fit the cache, are better.
            _ if self.packs_b && has_many_rows => blocking::kc(isa, k).min(256),
            _ => blocking::kc(isa, k / group) * group,
        };
        self.is_transposed = self.a_strides[0] == 1
            && self.a_strides[1] != 1
            && 2 * n <= isa.lanes()
            && (1..=self.kc).contains(&k)
            && is_f32
            && !is_paired
            && !matches!(self.panels, Panels::Quantized(_));
        // Sums that go on in another block of K need all their bits.
        self.narrows = is_paired && self.epilogue.only_narrows() && self.c_strides[1] == 1 && k <= self.kc;
        self.stages_sums &= !self.narrows;
        let columns = match (self.copies_a, self.packs_a) {
            (true, _) => 2 * isa.lanes(),
            (false, true) => isa.lanes(),
            (false, false) => isa.lanes() / 4,
        };
        let overheads = Overheads { rows: if self.packs_b { 12 } else { 4 }, columns };
        let mc = blocking::mc(kernel.mr, self.kc / group * size_of::<f32>());
        self.grid = Grid::new(isa, kernel.mr, self.sizes, mc, overheads, threads);
        self.streams_a =
            self.a_strides == [k as isize, 1] && m > mc && k.saturating_mul(n) <= l2_bytes() / 4 / size_of::<f32>();
    }

    /// The memory of the block of weights that starts at row `start` of a panel.
    fn weights(&self, matrix: usize, panel: usize, start: usize) -> Option<Region> {
        let end = self.sizes.k.min(start + self.kc);
        match &self.panels {
            Panels::Packed(packed) => Some(packed.panel(matrix, panel).skip(start).region(end - start)),
            Panels::PackedInt8(packed) => Some(packed.region(matrix, panel)),
            Panels::Quantized(matrix) => Some(matrix.region(panel, start..end)),
            Panels::Operand(_) => None,
        }
    }

    /// The words between the rows of a copy of a block of A, at this many numbers to a word: an odd number of cache lines.
    fn a_copy_stride(&self, group: usize) -> usize {
        self.kc.div_ceil(group).next_multiple_of(LINE_WORDS) | LINE_WORDS
    }

    /// The words of scratch memory for a block of a panel, a copy of a block of A, the same packed, a task's results, and sums on
    /// their way there. Bytes also have the sums of A's rows, and its outliers.
    fn scratch_parts(&self) -> [usize; 7] {
        if self.int8.is_some() {
            return self.int8_scratch_parts();
        }
        let (rows, kernel) = (self.grid.block_rows, self.kernel);
        [
            usize::from(self.packs_b || matches!(self.panels, Panels::Operand(_))) * self.kc * kernel.nr,
            usize::from(self.copies_a) * rows * self.a_copy_stride(1),
            usize::from(self.packs_a) * rows * self.a_copy_stride(kernel.k_group),
            usize::from(self.stages_sums) * rows * self.grid.group_panels * kernel.nr,
            usize::from(self.is_transposed) * rows * self.sizes.n,
            0,
            0,
        ]
    }
}

// SAFETY: each task has its own cell of C.
unsafe impl Kernel for Gemm {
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
        let b = match &self.panels {
            Panels::Packed(matrix) => format!("prepacked {}", matrix.storage().name()),
            Panels::PackedInt8(_) => "prepacked int8".to_owned(),
            Panels::Quantized(matrix) => format!("{} blocks", matrix.format()),
            Panels::Operand(_) if self.packs_b => "packed on the fly".to_owned(),
            Panels::Operand(_) => "read in place".to_owned(),
        };
        let (mc, nc) = (self.grid.block_rows, (self.grid.group_panels * self.kernel.nr).min(self.sizes.n));
        let method =
            self.int8.as_ref().map_or_else(|| format!("{} GEMM", self.kernel), |int8| int8.describe(self.kernel));
        let transposed = if self.is_transposed { " transposed" } else { "" };
        format!("{method}{transposed}, blocks of {mc}x{}x{nc}, B {b}", self.kc.min(self.sizes.k))
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        // SAFETY: the operands have the layouts that this was built from, and the scratch memory has its parts.
        unsafe {
            let work = Work::new(self, task);
            match &self.int8 {
                Some(int8) => Int8Work::new(&work, int8).run(),
                None if self.is_transposed => work.run_transposed(),
                None => work.run(),
            }
        }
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
            residual_storage: if head.widens { Storage::Bf16 } else { Storage::F32 },
            clamp: head.clamp,
        }
    }
}
