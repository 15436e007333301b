//! Flash attention on tensor cores. It is for CUDA alone, whose arithmetic on infinities can be trusted.

use std::f64::consts::LOG2_E;

use frit_ir::{DType, Dim, Result};

use super::matrices::Method;
use super::panels::{Copier, Panels, STAGES, padded};
use super::ranges::Ranges;
use super::rounds::Thread;
use super::specialized::Specialized;
use super::{Attention, Split};
use crate::kernels::Lowering;
use crate::lang::{WARP, WARPGROUP};

/// The most bytes of a head. Its queries and its sums stay in registers.
const MOST_HEAD_BYTES: usize = 512;

/// The shape of a kernel.
#[derive(Clone, Copy)]
pub struct Plan {
    pub method: Method,
    pub dtype: DType,
    /// The sizes of a key and of a value.
    pub heads: [usize; 2],
    /// The blocks of 16 queries that each warp has.
    pub blocks: usize,
    /// The queries of a workgroup.
    pub rows: usize,
    /// The keys of a round.
    pub tile: usize,
    /// Whether a score's scale can wait until its exponential is taken, which saves two operations of three.
    pub defers_scale: bool,
}

impl Plan {
    /// Nothing if the device has no tensor cores, or the heads do not suit them.
    pub fn new(l: &Lowering<'_>, attention: &Attention) -> Option<Self> {
        let (method, dtype) = match l.matrix_type() {
            Some(dtype) if dtype.size() == 2 && l.capabilities.has_warpgroups() => (Method::Warpgroups, dtype),
            Some(dtype) => (Method::Warps, dtype),
            None => l.capabilities.has_matrix_units().then_some((Method::Exact, DType::F32))?,
        };
        let head = |size: &Dim| size.as_usize().filter(|size| (1..=MOST_HEAD_BYTES / dtype.size()).contains(size));
        let heads = [head(&attention.depth)?, head(&attention.columns)?];
        let bytes = heads.map(|head| padded(head, dtype) * dtype.size());
        let is_short = attention.key_count.is_at_most(&32.into());
        let tile = if dtype == DType::F32 || bytes[0] + bytes[1] > MOST_HEAD_BYTES || is_short { 32 } else { 64 };
        let defers_scale = method != Method::Exact && attention.bias.is_none() && attention.scale > 0.0;
        let fits = STAGES * tile * (bytes[0] + bytes[1]) <= l.capabilities.shared_bytes;
        fits.then_some(Self { method, dtype, heads, blocks: 1, rows: 64, tile, defers_scale })
    }

    fn groups(self, attention: &Attention) -> Dim {
        &attention.batch * attention.rows.div_ceil(self.rows)
    }

    pub fn lower(self, l: &mut Lowering<'_>, attention: &Attention) -> Result<()> {
        let (unit, multiprocessors) = (if self.defers_scale { 1.0 } else { LOG2_E }, l.capabilities.multiprocessors);
        let run = |l: &mut Lowering<'_>, plan: Self, groups: usize| {
            let parts = attention.parts_for(groups * multiprocessors, &plan.groups(attention));
            attention.in_parts(l, (&parts, plan.tile), unit, |l, split| plan.launch(l, attention, split))
        };
        // A warp reads all of a tile for itself, and does that half as often with two blocks. Warpgroups share the reads.
        let (doubled, is_small) =
            (Self { blocks: 2, rows: 128, ..self }, self.heads.iter().all(|head| head * self.dtype.size() <= 128));
        if let Some(specialized) = Specialized::new(l, attention, self) {
            return l
                .candidates(3, |l, index| if index == 0 { run(l, self, 2) } else { specialized.lower(l, 1 + index) });
        }
        if self.method == Method::Warpgroups || !is_small {
            return run(l, self, 2);
        }
        l.candidates(2, |l, index| match index {
            0 => run(l, self, 2),
            _ => l.choose(
                &attention.rows,
                doubled.rows - 1,
                |l, are_few| if are_few { Ok(()) } else { run(l, doubled, 5) },
            ),
        })
    }

    fn launch(self, l: &mut Lowering<'_>, attention: &Attention, split: &Split) -> Result<()> {
        let units = match self.method {
            Method::Warpgroups => "warpgroups",
            Method::Warps => "tensor cores",
            Method::Exact => "tensor cores, in two terms",
        };
        let name = format!("{} x {} tiles of scores on {units}{}", self.rows, self.tile, split.suffix());
        let grid = [&split.parts, &attention.batch, &attention.rows.div_ceil(self.rows)];
        l.launch(&name, WARPGROUP, |cx| {
            let [part, batch, tile_row] = cx.split(cx.k.group(), grid);
            // Under a causal mask the last queries take longest, so they start first.
            let tile_row = if attention.has_ranges() { cx.size(grid[2]) - 1 - tile_row } else { tile_row };
            let span = Ranges::new(cx, attention).of_tile(batch, tile_row * self.rows, self.rows, WARP);
            let operands = [(&attention.keys, self.heads[0]), (&attention.values, self.heads[1])]
                .map(|operand| Panels::new(cx, attention, operand, self.dtype, self.tile));
            let (place, panels) =
                ([part, batch, tile_row * self.rows], operands.each_ref().map(|own| own.panels.clone()));
            let mut thread = Thread::new(cx, self, (attention, split), place, span, panels);
            let copier = Copier::start(operands, batch, thread.keys, self.method);
            thread.attend(thread.read_queries(), &copier);
            thread.write(split, part);
            Dim::product(grid)
        })
    }
}
