//! A linear layer's weights in panels, and decoding a few units of one.

use std::ops::Range;
use std::sync::Arc;

use frit_ir::DType;
use frit_ir::quant::{Factors, Panels, QuantFormat, UNIT};

use crate::microkernel::Storage;
use crate::microkernel::blocks::{self, QUADS, Routines, levels, unrolled, with_quants};
use crate::microkernel::wide::COLUMNS;
use crate::simd::prefetch;
use crate::{Buffer, Isa, OutOfMemory, Simd, ThreadPool, dispatch};

/// How the rows of one or more matrices are dealt into panels. Each matrix starts a new panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Paneling {
    /// The number of matrices.
    pub experts: usize,
    /// The rows of each, which are columns of the result.
    pub columns: usize,
    /// The weights of a row.
    pub depth: usize,
    /// The rows of a panel.
    pub(super) width: usize,
}

impl Paneling {
    /// For activations in `f32`.
    pub fn new([experts, columns, depth]: [usize; 3]) -> Self {
        Self { experts, columns, depth, width: COLUMNS }
    }

    /// The panels of one matrix.
    pub(super) fn panels(self) -> usize {
        self.columns.div_ceil(self.width)
    }

    /// Calls `pack` with each panel and its rows, which are an equal share of `bytes` each.
    fn for_each(self, bytes: &[u8], pool: &ThreadPool, pack: &(dyn Fn(usize, &[u8]) + Sync)) {
        let row = bytes.len() / (self.experts * self.columns);
        pool.for_each(self.experts * self.panels(), &|panel| {
            let (expert, first) = (panel / self.panels(), panel % self.panels() * self.width);
            pack(panel, &bytes[(expert * self.columns + first) * row..][..self.width.min(self.columns - first) * row]);
        });
    }

    /// Rows of numbers of `size` bytes, as `[panels, numbers, width]`.
    ///
    /// # Errors
    /// When the memory can't be allocated.
    pub fn interleave(self, bytes: &[u8], size: usize, pool: &ThreadPool) -> Result<Buffer, OutOfMemory> {
        let row = bytes.len() / (self.experts * self.columns);
        let buffer = Buffer::zeroed(self.experts * self.panels() * self.width * row)?;
        self.for_each(bytes, pool, &|panel, rows| {
            // SAFETY: the buffer has this panel, and only this task writes it.
            let to = unsafe {
                std::slice::from_raw_parts_mut(buffer.as_ptr().add(panel * self.width * row), self.width * row)
            };
            for (lane, source) in rows.chunks_exact(row).enumerate() {
                for (to, number) in to.chunks_exact_mut(self.width * size).zip(source.chunks_exact(size)) {
                    match size {
                        2 => to[2 * lane..][..2].copy_from_slice(number),
                        _ => to[4 * lane..][..4].copy_from_slice(number),
                    }
                }
            }
        });
        Ok(buffer)
    }
}

/// How quantized weights are laid out and multiplied on one instruction set.
#[derive(Clone, Debug)]
pub struct QuantizedPlan {
    /// Its panels.
    pub paneling: Paneling,
    pub(super) layout: Panels,
    /// If activations are rounded to 8 bits, what multiplies them.
    pub(super) int8: Option<Routines>,
}

impl QuantizedPlan {
    /// For matrices `[experts, columns, depth]`, unless the format or the depth does not suit [`Panels`].
    pub fn new(isa: Isa, format: &'static QuantFormat, shape: [usize; 3], allows_int8: bool) -> Option<Self> {
        let lay_out = |paneling: Paneling| Panels::new(format, paneling.width, shape[0] * paneling.panels(), shape[2]);
        let mut paneling = Paneling::new(shape);
        let int8 = Routines::find(isa, &lay_out(paneling)?).filter(|_| allows_int8);
        if int8.is_some() {
            paneling.width = blocks::VECTORS * isa.lanes();
        }
        Some(Self { paneling, layout: lay_out(paneling)?, int8 })
    }

    /// Whether activations are rounded to 8 bits.
    pub fn rounds(&self) -> bool {
        self.int8.is_some()
    }

    /// Whether a row can have this many zero points or scales beside its quants.
    pub fn takes_groups(&self, groups: usize) -> bool {
        let span = self.paneling.depth / groups;
        groups == 1 || span.is_power_of_two() && span >= Panels::least_group(self.layout.bits)
    }

    /// Repacks the rows of blocks that make up `bytes`.
    ///
    /// # Errors
    /// When the memory can't be allocated.
    pub fn pack(&self, bytes: &[u8], pool: &ThreadPool) -> Result<Buffer, OutOfMemory> {
        let buffer = Buffer::zeroed(self.layout.bytes)?;
        self.paneling.for_each(bytes, pool, &|panel, rows| {
            // SAFETY: the parts lie in the buffer and don't meet, and only this task has this panel's.
            let part = |part: Range<usize>| unsafe {
                std::slice::from_raw_parts_mut(buffer.as_ptr().add(part.start), part.len())
            };
            self.layout.pack(rows, self.layout.parts(panel).map(part));
        });
        Ok(buffer)
    }
}

/// One array of factors.
#[derive(Clone, Debug)]
struct Array {
    buffer: Arc<Buffer>,
    factors: Factors,
    /// The bytes of one span of a panel, and of all.
    row: usize,
    panel: usize,
}

impl Array {
    fn new(buffer: Arc<Buffer>, factors: Factors, paneling: Paneling) -> Self {
        let row = paneling.width * factors.dtype.size();
        let panel = row * paneling.depth.div_ceil(factors.span);
        assert!(factors.start + paneling.experts * paneling.panels() * panel <= buffer.len());
        Self { buffer, factors, row, panel }
    }

    /// The factors of a panel's weights at `position`.
    #[inline(always)]
    fn at(&self, panel: usize, position: usize) -> *const u8 {
        let span = position >> self.factors.span.trailing_zeros();
        self.buffer.as_ptr().wrapping_add(self.factors.start + panel * self.panel + span * self.row)
    }

    /// # Safety
    /// The weights must exist, with a vector of columns from `lane` on. The factors must be floats.
    #[inline(always)]
    unsafe fn load<S: Simd>(&self, s: S, panel: usize, position: usize, lane: usize) -> S::F32 {
        let row = self.at(panel, position);
        // SAFETY: `new` checked that the buffer has every panel's factors.
        unsafe {
            match self.factors.dtype {
                DType::F16 => s.load_f16(row.cast::<u16>().add(lane)),
                DType::BF16 => s.load_bf16(row.cast::<u16>().add(lane)),
                _ => s.load(row.cast::<f32>().add(lane)),
            }
        }
    }
}

/// Quantized matrices in [`Panels`].
#[derive(Clone, Debug)]
pub struct QuantizedPanels {
    pub(super) plan: QuantizedPlan,
    quants: Arc<Buffer>,
    scales: [Option<Array>; 2],
    offsets: [Option<Array>; 2],
    zeros: Option<Array>,
}

/// The weights of a linear layer.
#[derive(Clone, Debug)]
pub enum Weights {
    /// Numbers, as [`Paneling::interleave`] gives them.
    Floats(Paneling, Storage, Arc<Buffer>),
    /// Blocks.
    Quantized(Box<QuantizedPanels>),
}

impl Weights {
    pub(super) fn paneling(&self) -> Paneling {
        match self {
            Self::Floats(paneling, ..) => *paneling,
            Self::Quantized(panels) => panels.plan.paneling,
        }
    }

    pub(super) fn int8(&self) -> Option<Routines> {
        if let Self::Quantized(panels) = self { panels.plan.int8 } else { None }
    }
}

impl QuantizedPanels {
    /// `packed` is from [`QuantizedPlan::pack`]. A `grid` has the zero points and the scales of a bare format, each as
    /// interleaved `f32`s with their number for a row.
    ///
    /// # Panics
    /// If the parts don't fit the plan.
    pub fn new(plan: QuantizedPlan, packed: Arc<Buffer>, grid: Option<[(Arc<Buffer>, usize); 2]>) -> Self {
        assert_eq!(packed.len(), plan.layout.bytes);
        let own = |factors: Option<Factors>| Some(Array::new(packed.clone(), factors?, plan.paneling));
        let (mut scales, offsets, mut zeros) = (plan.layout.scales.map(own), plan.layout.offsets.map(own), None);
        for (array, (buffer, groups)) in [&mut zeros, &mut scales[0]].into_iter().zip(grid.into_iter().flatten()) {
            assert!(plan.takes_groups(groups));
            let span = (plan.paneling.depth / groups).next_power_of_two();
            *array = Some(Array::new(buffer, Factors { dtype: DType::F32, span, start: 0 }, plan.paneling));
        }
        Self { plan, quants: packed, scales, offsets, zeros }
    }

    /// The first word of a unit of a panel.
    #[inline]
    pub(super) fn quants(&self, panel: usize, unit: usize) -> *const u32 {
        let Panels { bits, width, depth, .. } = self.plan.layout;
        self.quants.as_ptr().cast::<u32>().wrapping_add((panel * (depth / UNIT) + unit) * bits * width)
    }

    /// Writes the factors of some units of a panel, as [`blocks::Call::factors`] has them.
    ///
    /// # Safety
    /// The units must exist, and `to` have room.
    pub(super) unsafe fn decode_factors(&self, isa: Isa, panel: usize, units: &Range<usize>, to: *mut f32) {
        let positions = units.start * UNIT..units.end * UNIT;
        for array in self.scales.iter().chain(&self.offsets).chain([&self.zeros]).flatten() {
            let [start, last] = [positions.start, positions.end - 1].map(|position| array.at(panel, position));
            let bytes = last.addr() - start.addr() + array.row;
            (bytes..2 * bytes + 64).step_by(64).for_each(|line| prefetch(start.wrapping_add(line)));
        }
        // SAFETY: the units exist, and `to` has room.
        dispatch!(isa, |s| unsafe { self.decode_groups(s, panel, positions, to) });
    }

    #[inline(always)]
    unsafe fn decode_groups<S: Simd>(&self, s: S, panel: usize, positions: Range<usize>, to: *mut f32) {
        let Self { plan: QuantizedPlan { layout, int8, .. }, scales, offsets, zeros, .. } = self;
        let (width, group) = (layout.width, Panels::least_group(layout.bits));
        let spans = [&scales[0], zeros].into_iter().flatten().map(|array| array.factors.span);
        let (block, mut start) = (spans.fold(1 << 30, usize::min), positions.start);
        let zero = s.splat((layout.zero + int8.map_or(0, |routines| routines.bias)) as f32);
        while start < positions.end {
            let end = positions.end.min((start | (block - 1)) + 1);
            for lane in (0..width).step_by(S::LANES) {
                let mut to = to.wrapping_add(((start - positions.start) >> group.trailing_zeros()) * 2 * width + lane);
                let (mut block_scale, mut block_offset, mut zero) = (s.splat(1.0), s.splat(-0.0), zero);
                // SAFETY: every array has a vector for each of these positions, and `to` has room for their groups.
                unsafe {
                    if let Some(array) = &scales[0] {
                        block_scale = array.load(s, panel, start, lane);
                    }
                    if let Some(array) = &offsets[0] {
                        block_offset = array.load(s, panel, start, lane);
                    }
                    if let Some(array) = zeros {
                        zero = s.add(zero, array.load(s, panel, start, lane));
                    }
                    let mut position = start;
                    while position < end {
                        let (mut scale, mut offset) = (block_scale, block_offset);
                        if let Some(array) = &scales[1] {
                            scale = s.mul(scale, s.load_i8(array.at(panel, position).add(lane).cast()));
                        }
                        if let Some(array) = &offsets[1] {
                            offset = s.mul(offset, s.load_i8(array.at(panel, position).add(lane).cast()));
                        }
                        s.store(to, scale);
                        s.store(to.add(width), s.neg_mul_add(zero, scale, offset));
                        (to, position) = (to.wrapping_add(2 * width), position + group);
                    }
                }
            }
            start = end;
        }
    }

    /// The levels of some units of a panel as signed bytes, `[quads, width]` of words: where they are, or else at `to`.
    ///
    /// # Safety
    /// The units must exist, and `to` have room.
    pub(super) unsafe fn unpack(&self, isa: Isa, panel: usize, units: &Range<usize>, to: *mut u32) -> *const u32 {
        let (layout, from) = (&self.plan.layout, self.quants(panel, units.start));
        if layout.bits == 8 {
            return from;
        }
        let (width, table) = (layout.width, layout.levels.unwrap_or_default());
        with_quants!(layout, |BITS, SIGNED| dispatch!(isa, |s| for unit in 0..units.len() {
            for lane in (0..width).step_by(lanes(s)) {
                // SAFETY: the unit exists, and `to` has room for its quads.
                unsafe {
                    let (unit, to) = (from.add(unit * BITS * width + lane), to.add(unit * QUADS * width + lane));
                    unrolled!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                        s.store(to.add(quad * width).cast(), levels::<_, BITS, SIGNED>(s, (unit, width), quad, &table));
                    });
                }
            }
        }));
        to
    }
}

#[inline(always)]
fn lanes<S: Simd>(_: S) -> usize {
    S::LANES
}
