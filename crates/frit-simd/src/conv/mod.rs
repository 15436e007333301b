//! Convolutions, transposed convolutions and pools, with channels last.
//!
//! [`Convolution`] picks one of five methods when sizes are bound. All of them read the same packed filters.
//!
//! | Method | Serves |
//! |---|---|
//! | `winograd` | 3×3 and one-dimensional filters with stride one, where it saves work |
//! | `depthwise` | one filter for each channel, at stride one, or with a common width at stride two |
//! | `planar` | few channels, with neighboring pixels in a vector |
//! | `planar_pool` | pools of one channel, likewise |
//! | `indirect` | everything else, through a table of the pixels that each tap reads |
//!
//! Bytes have the depthwise method, [`Im2col`] or `int8_winograd` for the int8 GEMM, and [`MaxOfBytes`].

mod bf16;
mod depthwise;
mod filters;
mod geometry;
mod im2col;
mod indirect;
#[cfg(target_arch = "x86_64")]
mod int8_winograd;
mod max_of_bytes;
mod planar;
mod planar_pool;
mod staging;
mod sums;
#[cfg(test)]
mod tests;
mod winograd;

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use frit_ir::{DType, Result, ensure, error};

pub use filters::{Connections, FilterSource, Filters, PackedFilters};
pub use geometry::Slide;
pub use im2col::Im2col;
#[cfg(target_arch = "x86_64")]
pub(crate) use int8_winograd::{Bands, Int8Winograd};
pub use max_of_bytes::MaxOfBytes;

use crate::epilogue::{Block, Epilogue, Target};
use crate::microkernel::Finish;
use crate::microkernel::{MicroKernel, Operands};
use crate::{Buffer, Fault, Isa, Kernel, Layout, Simd, Task, math};
use depthwise::Depthwise;
use filters::{Arrangement, Form, Panels};
use geometry::Geometry;
use indirect::{Indirect, Operation};
use planar::Planar;
use planar_pool::PlanarPool;
use staging::Staging;
use winograd::Winograd;

/// With fewer channels than this, one tap is too short a sum to pay for finding its pixels.
pub const THIN: usize = 16;

/// What a pool takes of each window. Padding has no part in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// The sum.
    Sum,
    /// The largest value, or NaN if there is one.
    Max,
}

/// The tensors that a window slides over, and how.
#[derive(Clone, Copy, Debug)]
pub struct Sliding<'a> {
    /// The input, `[batch, space.., channels]`, with any strides.
    pub input: &'a Layout,
    /// The output, `[batch, space.., channels]`. Its pixels are evenly spaced, and its channels are contiguous.
    pub output: &'a Layout,
    /// One entry for each spatial axis.
    pub slides: &'a [Slide],
}

/// `output = epilogue(window(input))`, where the window is a convolution's or a pool's.
///
/// The operands are the input, the filters if they are [`Filters::Operand`], those of the epilogue, and the output.
#[derive(Debug)]
pub struct Convolution {
    /// The first phase may copy the input and pack the filters, both into shared memory.
    staging: Option<Staging>,
    filters: Option<(Filters, Arrangement)>,
    method: Box<dyn Method>,
    epilogue: Epilogue,
    output_pitch: isize,
    /// Whether a weight that meets padding is sure to be finite. Nothing if each run must find out.
    finite_filters: Option<bool>,
    codes: Option<Codes>,
}

/// What a convolution whose input is bytes must know of them.
#[derive(Clone, Copy, Debug)]
pub struct Codes {
    /// Whether they are `i8`, or else `u8`.
    pub are_signed: bool,
    /// The elements between the scales of neighboring channels: zero or one.
    pub scale_stride: usize,
    /// The inputs of a group, which has as many outputs.
    pub group_channels: usize,
}

impl Convolution {
    /// A convolution or a transposed one. The epilogue is over the output's shape.
    ///
    /// # Errors
    /// When there are more than three spatial axes, the output is not laid out as [`Sliding`] says, that of a transposed
    /// one is not `f32`, or positions are too large to compute with.
    ///
    /// # Panics
    /// If the shapes do not agree, or the filters were packed for another instruction set.
    pub fn new(isa: Isa, sliding: Sliding<'_>, filters: Filters, epilogue: Epilogue, threads: usize) -> Result<Self> {
        let arrangement = filters.arrangement(isa);
        let Arrangement { form, groups, inputs, outputs, transposed, pairs, .. } = arrangement;
        let mut geometry = Geometry::new(sliding, transposed)?;
        assert_eq!((geometry.channels, geometry.output_channels), (groups * inputs, groups * outputs));
        assert_eq!(geometry.taps(), arrangement.taps);

        let (finite_filters, gains) = match &filters {
            Filters::Packed(packed) => (Some(packed.are_finite || !geometry.is_padded()), packed.gains.clone()),
            Filters::Operand(..) => ((!geometry.is_padded()).then_some(true), None),
        };
        let result = epilogue.output_type();
        ensure!(result == DType::F32 || !transposed, Unsupported, "a transposed convolution writes only f32");
        let planar =
            planar::Groups::of(isa, &arrangement).filter(|_| finite_filters == Some(true) && result == DType::F32);
        if let Some(planar) = planar.and_then(|groups| Planar::new(isa, geometry, groups, threads)) {
            return Ok(Self::assemble(None, Some((filters, arrangement)), Box::new(planar), epilogue, &geometry));
        }
        // Joined taps read their padding as zeros.
        let may_join = geometry.could_join_taps() && (finite_filters == Some(true) || !geometry.axes[2].is_padded());
        let is_thin = form == Form::Matrices && groups == 1 && inputs < THIN && may_join;
        let copies = if form == Form::Channels { outputs } else { 1 };
        let gains = gains.filter(|_| result == DType::F32 && !(pairs.is_some() && bf16::outruns_winograd(isa)));
        let winograd = gains.and_then(|gains| Winograd::new(isa, geometry, gains, pairs.is_some(), threads));
        // Winograd's transforms would amplify the rounding, so that method widens the filters and multiplies in `f32`.
        let pairs = pairs.filter(|_| winograd.is_none());
        let staging = Staging::if_needed(isa, &mut geometry, copies, is_thin, pairs, threads)?;
        let depth = if pairs.is_some() { inputs / 2 } else { inputs * if is_thin { geometry.join_taps() } else { 1 } };
        let indirect = |operation| Box::new(Indirect::new(isa, geometry, operation, result, threads));
        let method: Box<dyn Method> = match form {
            Form::Channels => match Depthwise::new(isa, geometry, 1, threads) {
                Some(depthwise) => Box::new(depthwise),
                None => indirect(Operation::Channels),
            },
            Form::Groups => indirect(Operation::Groups { width: inputs }),
            Form::Rows => indirect(Operation::Dots { groups }),
            Form::Matrices => match winograd {
                Some(winograd) => Box::new(winograd.reading(geometry)),
                None => {
                    let kernel = MicroKernel::best(isa, if pairs.is_some() { Operands::Bf16 } else { Operands::F32 });
                    indirect(Operation::Gemm { kernel, groups, depth })
                }
            },
        };
        Ok(Self {
            finite_filters,
            ..Self::assemble(staging, Some((filters, arrangement)), method, epilogue, &geometry)
        })
    }

    /// Whether [`Convolution::depthwise_of_bytes`] takes so many channels in all and in a group, and a window that moves so along
    /// its last axis.
    pub fn has_depthwise_loop(isa: Isa, channels: [usize; 2], last: Slide) -> bool {
        Depthwise::has_loop(isa, channels, [last.taps, last.stride, last.dilation])
    }

    /// A convolution of bytes in groups of one channel or a few, by [`PackedFilters::of_steps`]. Its sums are exact, and are then
    /// scaled. The epilogue may give any type.
    ///
    /// The operands are the input, its zero point as an `i32`, the scales, those of the epilogue, and the output.
    ///
    /// # Errors
    /// As for [`Convolution::new`], and when it has no [loop](Convolution::has_depthwise_loop) or the channels are apart.
    pub fn depthwise_of_bytes(
        isa: Isa,
        (sliding, codes): (Sliding<'_>, Codes),
        filters: Arc<PackedFilters>,
        epilogue: Epilogue,
        threads: usize,
    ) -> Result<Self> {
        let (geometry, filters) = (Geometry::new(sliding, false)?, Filters::Packed(filters));
        let arrangement = filters.arrangement(isa);
        assert!(
            arrangement.form == Form::Channels
                && arrangement.taps == geometry.taps() * codes.group_channels.div_ceil(2)
        );
        assert_eq!([geometry.channels, geometry.output_channels], [arrangement.groups; 2]);
        let method =
            Depthwise::new(isa, geometry, codes.group_channels, threads).filter(|_| geometry.channel_pitch == 1);
        let method = Box::new(method.ok_or_else(|| error!(Unsupported, "bytes have no loop for this window"))?);
        Ok(Self {
            codes: Some(codes),
            ..Self::assemble(None, Some((filters, arrangement)), method, epilogue, &geometry)
        })
    }

    /// A pool. The epilogue is over the output's shape.
    ///
    /// # Errors
    /// As for [`Convolution::new`].
    ///
    /// # Panics
    /// If the shapes do not agree.
    pub fn pool(isa: Isa, sliding: Sliding<'_>, pool: Pool, epilogue: Epilogue, threads: usize) -> Result<Self> {
        let mut geometry = Geometry::new(sliding, false)?;
        assert_eq!(geometry.channels, geometry.output_channels);
        let result = epilogue.output_type();
        if let Some(planar) = PlanarPool::new(isa, geometry, pool, threads).filter(|_| result == DType::F32) {
            return Ok(Self::assemble(None, None, Box::new(planar), epilogue, &geometry));
        }
        let staging = Staging::if_needed(isa, &mut geometry, 1, false, None, threads)?;
        let method = Box::new(Indirect::new(isa, geometry, Operation::Pool(pool), result, threads));
        Ok(Self::assemble(staging, None, method, epilogue, &geometry))
    }

    fn assemble(
        staging: Option<Staging>,
        filters: Option<(Filters, Arrangement)>,
        method: Box<dyn Method>,
        epilogue: Epilogue,
        geometry: &Geometry,
    ) -> Self {
        let (output_pitch, finite_filters) = (geometry.output_pitch, Some(true));
        Self { staging, filters, method, epilogue, output_pitch, finite_filters, codes: None }
    }

    /// The arrangement of the filters, if each run must pack them.
    fn packing(&self) -> Option<&Arrangement> {
        self.filters.as_ref().and_then(|(filters, packing)| matches!(filters, Filters::Operand(..)).then_some(packing))
    }

    /// The phases that come before the method's own.
    fn preparations(&self) -> usize {
        usize::from(self.staging.is_some() || self.packing().is_some())
    }

    fn staging_tasks(&self) -> usize {
        self.staging.as_ref().map_or(0, Staging::tasks)
    }

    /// Where these start in shared memory, after the staged input: the packed filters, whether they are finite, and the
    /// method's own part.
    fn shared_offsets(&self) -> [usize; 3] {
        let staged = self.staging.as_ref().map_or(0, Staging::bytes);
        let packed = self.packing().map_or(0, |arrangement| arrangement.panels(std::ptr::null()).bytes());
        let ([_, packed, finite], end) = lay_out([staged, packed, self.checking_tasks()]);
        [packed, finite, end]
    }

    /// One if each run must find out whether the filters are finite.
    fn checking_tasks(&self) -> usize {
        usize::from(self.finite_filters.is_none())
    }
}

// SAFETY: each task has pixels or channels of its own.
unsafe impl Kernel for Convolution {
    fn phases(&self) -> usize {
        self.preparations() + self.method.phases()
    }

    fn tasks(&self, phase: usize) -> usize {
        match phase.checked_sub(self.preparations()) {
            Some(phase) => self.method.tasks(phase),
            None => self.checking_tasks() + self.staging_tasks() + self.packing().map_or(0, Arrangement::packing_tasks),
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.method.scratch_bytes().max(self.staging.as_ref().map_or(0, Staging::scratch_bytes))
    }

    fn shared_bytes(&self) -> usize {
        self.shared_offsets()[2] + self.method.shared_bytes()
    }

    fn describe(&self) -> String {
        let staged = self.staging.as_ref().map_or("", Staging::describe);
        let packed = if self.packing().is_some() { ", filters packed on the fly" } else { "" };
        let bytes = if self.codes.is_some() { ", on bytes" } else { "" };
        format!("{}{staged}{packed}{bytes}", self.method.describe())
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let Task { operands, index, scratch, shared, .. } = task;
        let [packed, finite, rest] = self.shared_offsets().map(|offset| shared.wrapping_add(offset));
        let Some(phase) = task.phase.checked_sub(self.preparations()) else {
            // SAFETY: the operands have the layouts that this was built from, and shared memory has room for both copies.
            unsafe {
                match (index.checked_sub(self.checking_tasks()), &self.staging, self.packing()) {
                    (None, _, Some(packing)) => finite.cast::<bool>().write(packing.are_finite(operands[1])),
                    (Some(at), Some(staging), _) if at < staging.tasks() => {
                        staging.run(at, operands[0], shared, scratch)
                    }
                    (Some(at), _, Some(packing)) => packing.pack(at - self.staging_tasks(), operands[1], packed),
                    _ => unreachable!("the first phase has no other tasks"),
                }
            }
            return Ok(());
        };
        let filters = match &self.filters {
            Some((Filters::Packed(filters), arrangement)) => arrangement.panels(filters.start()),
            Some((Filters::Operand(..), arrangement)) => arrangement.panels(packed.cast()),
            None => Panels::NONE,
        };
        let last = operands.len() - 1;
        let epilogue_operands = &operands[last - self.epilogue.operand_count()..last];
        let output = Output {
            start: operands[last].cast(),
            pitch: self.output_pitch,
            head: Finish::of_head(&self.epilogue, epilogue_operands),
            epilogue: &self.epilogue,
            operands: epilogue_operands,
        };
        let input = if self.staging.is_some() { shared } else { operands[0] }.cast_const().cast();
        let bytes = self.codes.map(|codes| {
            // SAFETY: the second operand is then an `i32`.
            Bytes { codes, zero: unsafe { operands[1].cast::<i32>().read() }, scales: operands[2].cast() }
        });
        // SAFETY: where it was not known, the first phase has written it.
        let finite_filters = self.finite_filters.unwrap_or_else(|| unsafe { finite.cast::<bool>().read() });
        // SAFETY: the operands have the layouts that the kernel was built for, and the first phase has put the input and the filters where the method's
        // geometry expects them.
        unsafe {
            self.method.run(&Job { phase, index, input, bytes, filters, finite_filters, output, scratch, shared: rest })
        };
        Ok(())
    }
}

/// A way to compute the windows of an input with contiguous channels. The methods mean what [`Kernel`]'s do.
trait Method: Debug + Send + Sync {
    fn phases(&self) -> usize {
        1
    }
    fn tasks(&self, phase: usize) -> usize;
    fn scratch_bytes(&self) -> usize {
        0
    }
    fn shared_bytes(&self) -> usize {
        0
    }
    fn describe(&self) -> String;
    /// # Safety
    /// As for [`Kernel::run`], with the tensors that the method's geometry describes.
    unsafe fn run(&self, job: &Job<'_>);
}

/// A [`Task`] with its operands resolved.
#[derive(Clone, Copy)]
struct Job<'a> {
    phase: usize,
    index: usize,
    input: *const f32,
    /// Nothing unless the input is really bytes.
    bytes: Option<Bytes>,
    filters: Panels,
    /// Whether padding may be read as zeros. An infinite or NaN weight would make NaN of them.
    finite_filters: bool,
    output: Output<'a>,
    scratch: *mut u8,
    shared: *mut u8,
}

/// The zero point and the scales of one run.
#[derive(Clone, Copy)]
struct Bytes {
    codes: Codes,
    zero: i32,
    scales: *const f32,
}

/// The output as a matrix with a row for each pixel, and its epilogue.
#[derive(Clone, Copy)]
struct Output<'a> {
    start: *mut f32,
    pitch: isize,
    head: Finish,
    epilogue: &'a Epilogue,
    operands: &'a [*mut u8],
}

/// Evenly spaced output pixels.
#[derive(Clone, Copy)]
struct Run {
    first: usize,
    step: usize,
    count: usize,
}

impl Output<'_> {
    #[inline(always)]
    fn at(&self, pixel: usize, channel: usize) -> *mut f32 {
        self.start.wrapping_offset(pixel as isize * self.pitch + channel as isize)
    }

    /// Where results go from this one on, in the epilogue's type.
    fn target(&self, pixel: usize, channel: usize) -> Target {
        let offset = (pixel as isize * self.pitch + channel as isize) * self.epilogue.output_type().size() as isize;
        Target { start: self.start.wrapping_byte_offset(offset).cast(), row_stride: self.pitch, column_stride: 1 }
    }

    /// The same with only these channels of the pixels from the `first` on, which lie in `room` and take `size` bytes each.
    fn staged_in(self, room: *mut u8, size: usize, first: usize, channels: &Range<usize>) -> Self {
        let start = room.wrapping_sub((first * channels.len() + channels.start) * size).cast();
        Self { start, pitch: channels.len() as isize, ..self }
    }

    /// Applies the epilogue's head to `lanes` lanes of the first `run.count` of `sums`.
    ///
    /// # Safety
    /// The pixels and the channels must be the output's.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn apply_head<S: Simd, const N: usize>(
        &self,
        s: S,
        run: Run,
        channel: usize,
        lanes: usize,
        sums: &mut [S::F32; N],
    ) {
        let Finish { bias, residual, residual_stride, clamp, .. } = self.head.at(run.first, channel);
        // SAFETY: the head's operands have the output's shape.
        unsafe {
            if !bias.is_null() {
                let bias = load_some(s, bias, lanes);
                for at in 0..N {
                    sums[at] = s.add(sums[at], bias);
                }
            }
            if !residual.is_null() {
                for at in 0..N {
                    if at < run.count {
                        let from = residual.offset((at * run.step) as isize * residual_stride);
                        sums[at] = s.add(sums[at], load_some(s, from, lanes));
                    }
                }
            }
            if let Some((low, high)) = clamp {
                for at in 0..N {
                    sums[at] = math::clamp(s, sums[at], low, high);
                }
            }
        }
    }

    /// As [`Output::apply_head`], and stores the results.
    ///
    /// # Safety
    /// The pixels and the channels must be the output's, and the task's to write.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn finish<S: Simd, const N: usize>(
        &self,
        s: S,
        run: Run,
        channel: usize,
        lanes: usize,
        mut sums: [S::F32; N],
    ) {
        // SAFETY: the pixels are this task's.
        unsafe {
            self.apply_head(s, run, channel, lanes, &mut sums);
            let start = self.at(run.first, channel);
            for at in 0..N {
                if at < run.count {
                    store_some(s, start.offset((at * run.step) as isize * self.pitch), sums[at], lanes);
                }
            }
        }
    }

    fn block(&self, pixels: Range<usize>, channels: Range<usize>) -> Block {
        let (row, column) = (pixels.start, channels.start);
        let (rows, columns) = (pixels.len(), channels.len());
        Block { values: self.at(row, column), stride: self.pitch, row, column, rows, columns }
    }

    /// Applies the epilogue's tail to results that have been through its head.
    ///
    /// # Safety
    /// As for [`Output::finish`].
    unsafe fn apply_tail(&self, pixels: Range<usize>, channels: Range<usize>) {
        // SAFETY: the block lies in the output and is this task's, and the epilogue's operands have the output's shape.
        unsafe { self.epilogue.apply_tail(self.operands, self.block(pixels, channels)) }
    }

    /// Applies the whole epilogue to plain sums.
    ///
    /// # Safety
    /// As for [`Output::finish`].
    unsafe fn apply(&self, pixels: Range<usize>, channels: Range<usize>) {
        // SAFETY: the block lies in the output and is this task's, and the epilogue's operands have the output's shape.
        unsafe { self.epilogue.apply(self.operands, self.block(pixels, channels)) }
    }
}

/// # Safety
/// As for [`Simd::load_partial`].
#[inline(always)]
unsafe fn load_some<S: Simd>(s: S, from: *const f32, count: usize) -> S::F32 {
    // SAFETY: `count` values are readable, and no more are read.
    unsafe { if count == S::LANES { s.load(from) } else { s.load_partial(from, count) } }
}

/// # Safety
/// As for [`Simd::store_partial`].
#[inline(always)]
unsafe fn store_some<S: Simd>(s: S, to: *mut f32, value: S::F32, count: usize) {
    // SAFETY: `count` values are writable, and no more are written.
    unsafe { if count == S::LANES { s.store(to, value) } else { s.store_partial(to, value, count) } }
}

/// The offset of each of some parts of scratch memory, each on a cache line, given their bytes; and the total.
fn lay_out<const N: usize>(parts: [usize; N]) -> ([usize; N], usize) {
    let mut end = 0usize;
    let offsets = parts.map(|bytes| {
        let start = end;
        end = end.saturating_add(bytes.div_ceil(Buffer::ALIGN).saturating_mul(Buffer::ALIGN));
        start
    });
    (offsets, end)
}
