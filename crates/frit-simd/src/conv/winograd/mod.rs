//! Winograd's minimal filtering (Lavin and Gray, 2016): F(4×4, 3×3) on images, and F(4, 3), F(5, 4) and F(4, 5) along lines.
//!
//! Transformed filters are up to four times as large as plain ones, and reading them from memory would cost more than
//! they save on small images. So only the plain filters are kept, and each run transforms them in the cache. The
//! method thus takes no time to load, holds no memory, and can be chosen anew for each size of the input.
//!
//! A longer filter along a line is cut into *chunks* of taps, which count as more input channels. So do the
//! planes of a filter over a volume. With dilation `d`, a tile takes every `d`-th pixel, and a *cell* of `d` tiles
//! covers a run of neighboring pixels.
//!
//! The method is from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015). [`guard`] keeps it from
//! spreading an outlier or a NaN over a tile.

mod ahead;
mod direct;
mod guard;
mod plan;
mod transforms;

use std::ops::Range;
use std::sync::Arc;

use super::geometry::{Axis, Geometry};
use super::{Job, Method, Output, Run, lay_out};
use crate::axes::{divide, pieces, runs};
use crate::cache::LINE_WORDS;
use crate::cache::l2_bytes;
use crate::microkernel::{self, MacroKernel, Panel, Region, Rows};
use crate::{Isa, Simd, with_token};
use ahead::Lookahead;
pub(super) use guard::Gains;
use guard::Spread;
use plan::{Plan, Products};
use transforms::{Loops, MAX_VALUES, Maps, Place, Taps, Values};

/// The channels whose paired filters are widened at a time.
const WIDENED: usize = 8;
/// Wider cells would make blocks that outgrow the cache.
const MAX_DILATION: usize = 64;
/// Three taps save little on a line that is shorter than this. Such lines are mostly sequences of tokens, early in a
/// network, where later layers amplify what rounding is added.
const LONG_LINE: usize = 1024;
/// The largest share of the direct method's cost for which the loss of a few bits is accepted.
const WORTHWHILE: f64 = 0.85;
/// The direct method's cost on pairs of bf16 numbers, with their rounding, as a share of that in `f32`.
const PAIRED_COST: f64 = 0.55;

/// A tile's size along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Side {
    points: usize,
    taps: usize,
}

impl Side {
    const UNIT: Self = Self { points: 1, taps: 1 };

    fn outputs(self) -> usize {
        self.points + 1 - self.taps
    }

    /// The number of cells along `axis`.
    fn cells(self, axis: &Axis) -> usize {
        axis.output.div_ceil(self.outputs() * axis.dilation)
    }

    /// The first output of a cell's tile, and how many of its outputs exist.
    fn locate(self, axis: &Axis, cell: usize, tile: usize) -> (usize, usize) {
        let first = cell * self.outputs() * axis.dilation + tile;
        let left = axis.output.saturating_sub(first);
        (first, if left >= self.outputs() * axis.dilation { self.outputs() } else { left.div_ceil(axis.dilation) })
    }
}

#[derive(Debug)]
pub(super) struct Winograd {
    isa: Isa,
    geometry: Geometry,
    /// The tile across lines, and along them.
    sides: [Side; 2],
    chunks: usize,
    products: Products,
    plan: Plan,
    /// The channels that one pass of the products sums. The last pass takes the remainder too.
    block_depth: usize,
    /// Whether the plain filters are pairs of bf16 numbers.
    is_paired: bool,
    gains: Arc<Gains>,
    scratch: ([usize; 7], usize),
}

impl Winograd {
    /// Nothing if the method does not apply or does not pay. The answer never depends on `threads`.
    pub fn new(isa: Isa, mut geometry: Geometry, gains: Arc<Gains>, is_paired: bool, threads: usize) -> Option<Self> {
        if geometry.axes[1].taps == 1 {
            geometry.axes[1].dilation = 1;
        }
        let Geometry { axes: [z, y, x], channels, output_channels: columns, .. } = geometry;
        let applies = (y.step, x.step) == (1, 1) && x.dilation.max(y.dilation) <= MAX_DILATION;
        if !applies || geometry.transposed || channels < LINE_WORDS || geometry.pixels() == 0 {
            return None;
        }
        // A window that is all padding must be exactly zero, and one that is mostly padding is little work directly.
        if y.has_empty_windows() || x.has_empty_windows() || 2.0 * x.mean_taps_inside() < x.taps as f64 {
            return None;
        }
        let candidates: &[[Side; 2]] = match (y.taps, x.taps) {
            (3, 3) => &[[Side { points: 6, taps: 3 }; 2]],
            (1, 3) if x.output < LONG_LINE => return None,
            // Six outputs from eight points would lose several times the precision that these do.
            (1, 3..) => &[(6, 3), (8, 4), (8, 5)].map(|(points, taps)| [Side::UNIT, Side { points, taps }]),
            _ => return None,
        };
        let chunks = |along: Side| z.taps * x.taps.div_ceil(along.taps);
        let products = |[across, along]: [Side; 2]| Products {
            values: across.points * along.points,
            cells: geometry.batch * z.output * across.cells(&y) * y.dilation * along.cells(&x),
            cell_tiles: x.dilation,
            depth: chunks(along) * channels,
            columns,
        };
        let costs = candidates.iter().map(|&sides| (Plan::new(isa, products(sides), 1).cost, sides));
        let (cost, sides) = costs.min_by(|a, b| a.0.total_cmp(&b.0))?;
        // The direct method skips most of the taps that fall in the padding of whole planes and lines.
        let taps = z.mean_taps_inside() * y.mean_taps_inside().ceil() * x.taps as f64;
        let direct = geometry.pixels() as f64 * taps * (channels * columns.div_ceil(isa.lanes())) as f64;
        if cost > WORTHWHILE * direct * if is_paired { PAIRED_COST } else { 1.0 } {
            return None;
        }

        let (products, chunks, width) = (products(sides), chunks(sides[1]), isa.nr());
        let plan = Plan::new(isa, products, threads);
        let cached_depth = (l2_bytes() / 4 / (products.values * width * size_of::<f32>())).next_power_of_two().max(32);
        let block_depth = channels.min(if plan.shares_filters { 256 } else { cached_depth });
        let mut winograd =
            Self { isa, geometry, sides, chunks, products, plan, block_depth, is_paired, gains, scratch: ([0; 7], 0) };
        let (tiles, bytes) = (winograd.block_tiles(), products.values * size_of::<f32>());
        let longest = winograd.longest_block();
        winograd.scratch = lay_out([
            channels * size_of::<f32>(),
            tiles * size_of::<Place>(),
            chunks * winograd.depth_blocks() * spaced(tiles * longest.next_multiple_of(LINE_WORDS)) * bytes,
            usize::from(!plan.shares_filters) * spaced(longest * width) * bytes,
            spaced(tiles * width) * bytes,
            usize::from(is_paired) * sides[0].taps * sides[1].taps * WIDENED * width * size_of::<f32>(),
            (plan.block_cells + winograd.reach()) * x.dilation * size_of::<Spread>(),
        ]);
        Some(winograd)
    }

    /// The same for an input with other pitches, as staging leaves it.
    pub fn reading(mut self, staged: Geometry) -> Self {
        self.geometry.axes.iter_mut().zip(staged.axes).for_each(|(axis, staged)| axis.pitch = staged.pitch);
        (self.geometry.batch_pitch, self.geometry.channel_pitch) = (staged.batch_pitch, staged.channel_pitch);
        self
    }

    fn block_tiles(&self) -> usize {
        self.plan.block_cells * self.products.cell_tiles
    }

    /// The cells whose first inputs a tile reads, counting its own.
    fn reach(&self) -> usize {
        1 + (self.geometry.axes[2].taps - 1).div_ceil(self.sides[1].outputs())
    }

    /// The number of blocks that one chunk's channels are summed in.
    fn depth_blocks(&self) -> usize {
        self.geometry.channels / self.block_depth
    }

    fn longest_block(&self) -> usize {
        self.block_depth + self.geometry.channels % self.block_depth
    }

    /// The chunk and the channels of each block of the depth.
    fn blocks(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let (count, depth, channels) = (self.depth_blocks(), self.block_depth, self.geometry.channels);
        let channels =
            move |block: usize| block * depth..if block + 1 == count { channels } else { (block + 1) * depth };
        (0..self.chunks).flat_map(move |chunk| (0..count).map(move |block| (chunk, channels(block))))
    }

    fn panels(&self) -> usize {
        self.products.columns.div_ceil(self.isa.nr())
    }

    /// The transformed inputs of one block of the depth, and the elements from one tile to the next.
    fn inputs(&self, job: &Job<'_>, block: usize) -> (Values, usize) {
        let pitch = self.longest_block().next_multiple_of(LINE_WORDS);
        let stride = spaced(self.block_tiles() * pitch);
        let start = job.scratch.wrapping_add(self.scratch.0[2]).cast::<f32>();
        (Values { start: start.wrapping_add(block * self.products.values * stride), stride }, pitch)
    }

    /// Where one block of one panel of the transformed filters is kept.
    fn filters(&self, job: &Job<'_>, panel: usize, block: usize) -> Values {
        let stride = spaced(self.longest_block() * self.isa.nr());
        let start = if self.plan.shares_filters {
            let before = (panel * self.chunks * self.depth_blocks() + block) * self.products.values * stride;
            job.shared.cast::<f32>().wrapping_add(before)
        } else {
            job.scratch.wrapping_add(self.scratch.0[3]).cast()
        };
        Values { start, stride }
    }

    /// A chunk's plane of the filters, and its first tap along a line.
    fn first_tap(&self, chunk: usize) -> (usize, usize) {
        let along = self.sides[1].taps;
        let (plane, within) = divide(chunk, self.geometry.axes[2].taps.div_ceil(along));
        (plane, within * along)
    }

    /// The plain filters of each tap of a chunk, from `channel` on. Taps beyond its plane's end are null.
    fn taps(&self, panel: Panel, chunk: usize, channel: usize) -> Taps {
        let ([_, y, x], (plane, first)) = (&self.geometry.axes, self.first_tap(chunk));
        std::array::from_fn(|tap| match first + tap {
            tap if tap < y.taps * x.taps => {
                let row = (plane * y.taps * x.taps + tap) * self.geometry.channels + channel;
                panel.skip(row >> u32::from(self.is_paired)).start.cast()
            }
            _ => std::ptr::null(),
        })
    }

    /// Transforms the plain filters of `channels` channels, which are `row` elements wide.
    ///
    /// # Safety
    /// As for [`Method::run`], and `to` must have room for them.
    unsafe fn transform<S: Simd>(
        &self,
        (s, loops): (S, &Loops<S>),
        job: &Job<'_>,
        [taps, ahead]: [&Taps; 2],
        [channels, row]: [usize; 2],
        to: Values,
    ) {
        if !self.is_paired {
            // SAFETY: each tap has these weights, in whole vectors, and `to` has room for them.
            return unsafe { (loops.filters)(s, taps, ahead, channels * row, to) };
        }
        let room = job.scratch.wrapping_add(self.scratch.0[5]).cast::<f32>();
        for (first, count) in pieces(channels, WIDENED) {
            let mut widened = [std::ptr::null(); _];
            let used = taps.iter().take(self.sides[0].taps * self.sides[1].taps);
            // SAFETY: `to` has room for the results, and the scratch memory for these channels of each tap.
            unsafe {
                for (at, tap) in used.enumerate().filter(|(_, tap)| !tap.is_null()) {
                    widened[at] = room.add(at * WIDENED * row).cast_const();
                    transforms::widen_pairs(s, tap.add(first / 2 * row), [count / 2, row], widened[at].cast_mut());
                }
                let ahead = ahead.map(|tap| tap.wrapping_add(first / 2 * row));
                (loops.filters)(s, &widened, &ahead, count * row, to.skip(first * row));
            }
        }
    }

    /// The output plane of a line of cells among those of all images, its first output line there, and how many of its
    /// output lines exist.
    fn locate(&self, cell_line: usize) -> (usize, usize, usize) {
        let (across, y) = (self.sides[0], &self.geometry.axes[1]);
        let (image, within) = divide(cell_line, across.cells(y) * y.dilation);
        let (cell, tile) = divide(within, y.dilation);
        let (row, rows) = across.locate(y, cell, tile);
        (image, row, rows)
    }

    /// Transforms the inputs of some cells, and notes where each tile's outputs go. Returns the tiles that it
    /// transformed, and those that must be summed directly.
    ///
    /// # Safety
    /// As for [`Method::run`]. The result lies in scratch memory.
    unsafe fn transform_inputs<'a, S: Simd>(
        &self,
        s: S,
        loops: &Loops<S>,
        job: &Job<'_>,
        cells: Range<usize>,
    ) -> [&'a [Place]; 2] {
        let (Geometry { axes: [z, y, x], batch_pitch, channels, .. }, [across, along]) = (&self.geometry, self.sides);
        let (zeros, places) = (job.scratch.cast::<f32>(), job.scratch.wrapping_add(self.scratch.0[1]).cast::<Place>());
        let spreads = job.scratch.wrapping_add(self.scratch.0[6]).cast::<Spread>();
        let measure = if along.outputs() == 4 { Self::measure::<S, 4> } else { Self::measure::<S, 5> };
        // The direct tiles fill the list of places from its end.
        let (row_step, reach, mut count, mut direct) = (y.dilation * x.output, self.reach(), 0, self.block_tiles());
        let mut pixels = [zeros.cast_const(); MAX_VALUES];
        // SAFETY: the tiles lie in the input. Padding reads the zeros, and scratch memory has room for a block's tiles.
        unsafe {
            zeros.write_bytes(0, *channels);
            for (line, first, length) in runs(cells, along.cells(x)) {
                let (plane, row, rows) = self.locate(line);
                let (image, depth) = divide(plane, z.output);
                let input = job.input.wrapping_offset(image as isize * batch_pitch);
                let spreads = std::slice::from_raw_parts_mut(spreads, (length + reach - 1) * x.dilation);
                measure(self, s, input, [depth, row, first], spreads);
                for (cell, tile) in
                    (first..first + length).flat_map(|cell| (0..x.dilation).map(move |tile| (cell, tile)))
                {
                    let (column, columns) = along.locate(x, cell, tile);
                    if rows == 0 || columns == 0 {
                        continue;
                    }
                    let run =
                        Run { first: (plane * y.output + row) * x.output + column, step: x.dilation, count: columns };
                    let covered = (0..reach).map(|next| spreads[(cell - first + next) * x.dilation + tile]);
                    if !covered.fold(Spread::NONE, Spread::with).is_even() {
                        direct -= 1;
                        places.add(direct).write(Place { run, row_step, rows });
                        continue;
                    }
                    places.add(count).write(Place { run, row_step, rows });
                    for (block, (chunk, channels)) in self.blocks().enumerate() {
                        let (z_tap, x_tap) = self.first_tap(chunk);
                        let depth = (depth * z.step + z_tap * z.dilation) as isize - z.before;
                        // The last chunk's missing taps are zeros, which must not meet an infinity beyond the window.
                        let needed = columns + along.taps.min(x.taps - x_tap) - 1;
                        for i in (0..across.points).filter(|_| channels.start == 0) {
                            let row = (row + i * y.dilation) as isize - y.before;
                            for j in 0..along.points {
                                let column = (column + (x_tap + j) * x.dilation) as isize - x.before;
                                let inside = j < needed && z.holds(depth) && y.holds(row) && x.holds(column);
                                pixels[i * along.points + j] = match inside {
                                    true => input.offset(depth * z.pitch + row * y.pitch + column * x.pitch),
                                    false => zeros,
                                };
                            }
                        }
                        let (to, pitch) = self.inputs(job, block);
                        (loops.inputs)(s, &pixels, channels.start, channels.len(), to.skip(count * pitch));
                    }
                    count += 1;
                }
            }
            [0..count, direct..self.block_tiles()]
                .map(|part| std::slice::from_raw_parts(places.add(part.start), part.len()))
        }
    }

    /// What a task on a long signal prefetches: its outputs, its residual, and the inputs of the task after it.
    fn lookahead(&self, job: &Job<'_>, places: &[Place], panels: usize) -> Option<Lookahead> {
        let Geometry { axes: [z, y, x], batch_pitch, channels, output_channels, .. } = self.geometry;
        let streams = z.is_unit() && y.is_unit() && self.plan.shares_filters && self.plan.groups == 1;
        let first = places.first().filter(|_| streams && self.shared_bytes() <= l2_bytes() / 2)?.run.first;
        let (length, Output { start, pitch, head, .. }) = (self.block_tiles() * self.sides[1].outputs(), job.output);
        let (image, position) = divide(first, x.output);
        let next = (position + length + (x.taps - 1) * x.dilation).saturating_add_signed(-x.before);
        let input = job.input.wrapping_offset(image as isize * batch_pitch);
        let regions = [
            Lookahead::region(start, pitch, output_channels, first..first + length),
            Lookahead::region(head.residual, head.residual_stride, output_channels, first..first + length),
            Lookahead::region(input, x.pitch, channels, next.min(x.input)..x.input.min(next + length)),
        ];
        Some(Lookahead::new(regions, panels * self.chunks * self.depth_blocks() * self.products.values))
    }

    /// The products of one panel.
    fn sums(&self, job: &Job<'_>) -> Values {
        let start = job.scratch.wrapping_add(self.scratch.0[4]).cast();
        Values { start, stride: spaced(self.block_tiles() * self.isa.nr()) }
    }

    /// Sums the products of `tiles` transformed tiles and one panel of the filters.
    ///
    /// # Safety
    /// As for [`Method::run`], after [`Winograd::transform_inputs`].
    unsafe fn multiply<S: Simd>(
        &self,
        s: S,
        loops: &Loops<S>,
        job: &Job<'_>,
        tiles: usize,
        index: usize,
        lookahead: &mut Option<Lookahead>,
    ) {
        let sums = self.sums(job);
        let (panel, width) = (job.filters.panel(0, index), self.isa.nr());
        let (values, taps) = (self.products.values, self.sides[0].taps * self.sides[1].taps);
        let row = panel.step as usize / size_of::<f32>();
        let mut blocks = self.blocks().enumerate().peekable();
        while let Some((block, (chunk, channels))) = blocks.next() {
            let ((inputs, pitch), filters) = (self.inputs(job, block), self.filters(job, index, block));
            let bytes = channels.len() * row * size_of::<f32>();
            let next_taps = match blocks.peek() {
                Some((_, (chunk, channels))) => self.taps(panel, *chunk, channels.start),
                None => self.taps(job.filters.panel(0, (index + 1) % self.panels()), 0, 0),
            };
            // Each value's product brings in the next one's filters, or else its share of the next plain block's
            // second half. The transform brings in the first, or all of a block of pairs, so that memory is always busy.
            let mut ahead = |value: usize| {
                if let Some(lookahead) = lookahead {
                    return lookahead.next_turn();
                }
                if self.plan.shares_filters {
                    return Region { start: filters.at(value + 1, 0).cast(), bytes };
                }
                let (tap, part, share) = (value % taps, value / taps, bytes / 2 / (values / taps));
                let start = next_taps[tap].cast::<u8>();
                let is_needed = !start.is_null() && !self.is_paired && part < values / taps;
                if is_needed {
                    Region { start: start.wrapping_add(bytes / 2 + part * share), bytes: share }
                } else {
                    Region::NONE
                }
            };
            // SAFETY: the inputs and the filters have been transformed, and each array has room for the longest block.
            unsafe {
                if !self.plan.shares_filters {
                    let taps = self.taps(panel, chunk, channels.start);
                    self.transform((s, loops), job, [&taps, &next_taps], [channels.len(), row], filters);
                }
                for value in 0..values {
                    let left = Rows::of_f32(inputs.at(value, 0), pitch as isize);
                    let right = Panel::of_f32(filters.at(value, 0), row as isize, row);
                    let call = MacroKernel::new(tiles, channels.len(), left, right, sums.at(value, 0), width as isize);
                    microkernel::multiply(
                        self.isa,
                        &MacroKernel { accumulate: block > 0, ahead: ahead(value), ..call },
                    );
                }
            }
        }
    }

    /// Applies the epilogue's tail to the outputs of some cells.
    ///
    /// # Safety
    /// As for [`Method::run`], and they must be this task's.
    unsafe fn apply_tail(&self, job: &Job<'_>, cells: Range<usize>, channels: Range<usize>) {
        let ([_, y, x], along) = (&self.geometry.axes, self.sides[1]);
        for (line, first, length) in runs(cells, along.cells(x)) {
            let (plane, row, rows) = self.locate(line);
            let [begin, end] = [first, first + length].map(|cell| x.output.min(cell * along.outputs() * x.dilation));
            for start in (0..rows).map(|at| (plane * y.output + row + at * y.dilation) * x.output) {
                // SAFETY: this task has just written these pixels and channels.
                unsafe { job.output.apply_tail(start + begin..start + end, channels.clone()) };
            }
        }
    }

    /// The tasks that share the transform of one panel: each takes a cache line's worth of channels.
    fn filter_tasks(&self) -> usize {
        self.geometry.channels.div_ceil(LINE_WORDS)
    }

    /// # Safety
    /// As for [`Method::run`].
    unsafe fn transform_filters<S: Simd>(&self, s: S, loops: &Loops<S>, job: &Job<'_>) {
        let (index, part) = divide(job.index, self.filter_tasks());
        let panel = job.filters.panel(0, index);
        let (row, first) = (panel.step as usize / size_of::<f32>(), part * LINE_WORDS);
        for (block, (chunk, channels)) in self.blocks().enumerate().filter(|(_, block)| block.1.contains(&first)) {
            let to = self.filters(job, index, block).skip((first - channels.start) * row);
            let (taps, ahead) = (self.taps(panel, chunk, first), self.taps(panel, chunk, first + LINE_WORDS));
            // SAFETY: the filters have these channels, and only this task writes these rows.
            unsafe {
                self.transform((s, loops), job, [&taps, &ahead], [LINE_WORDS.min(channels.end - first), row], to)
            };
        }
    }

    /// # Safety
    /// As for [`Method::run`].
    unsafe fn run_with<S: Simd>(&self, s: S, job: &Job<'_>) {
        let loops = &match self.sides.map(|side| side.taps) {
            [3, _] => Maps::<6, 3, true>::loops(),
            [_, 3] => Maps::<6, 3, false>::loops(),
            [_, 4] => Maps::<8, 4, false>::loops(),
            _ => Maps::<8, 5, false>::loops(),
        };
        if job.phase + 1 < self.phases() {
            // SAFETY: the job has this geometry, and each task of this phase transforms filters of its own.
            return unsafe { self.transform_filters(s, loops, job) };
        }
        let (Plan { block_cells, group_panels, groups, .. }, width) = (self.plan, self.isa.nr());
        let (block, group) = divide(job.index, groups);
        let cells = block * block_cells..self.products.cells.min((block + 1) * block_cells);
        let panels = group * group_panels..self.panels().min((group + 1) * group_panels);
        // SAFETY: the job has this geometry, and these cells and panels are the task's.
        unsafe {
            let [places, direct] = self.transform_inputs(s, loops, job, cells.clone());
            let mut lookahead = self.lookahead(job, places, panels.len());
            for index in panels.clone() {
                self.sum_directly(s, job, direct, index);
                if places.is_empty() {
                    continue;
                }
                self.multiply(s, loops, job, places.len(), index, &mut lookahead);
                let channels = index * width..self.products.columns.min((index + 1) * width);
                (loops.outputs)(s, self.sums(job), width, places, &job.output, channels);
            }
            if job.output.epilogue.has_tail() {
                self.apply_tail(job, cells, panels.start * width..self.products.columns.min(panels.end * width));
            }
        }
    }
}

impl Method for Winograd {
    fn phases(&self) -> usize {
        1 + usize::from(self.plan.shares_filters)
    }

    fn tasks(&self, phase: usize) -> usize {
        if phase + 1 < self.phases() {
            self.panels() * self.filter_tasks()
        } else {
            self.plan.blocks * self.plan.groups
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.1
    }

    fn shared_bytes(&self) -> usize {
        let arrays = self.panels() * self.chunks * self.depth_blocks() * self.products.values;
        let elements = arrays * spaced(self.longest_block() * self.isa.nr());
        usize::from(self.plan.shares_filters) * elements * size_of::<f32>()
    }

    fn describe(&self) -> String {
        let (outputs, taps) = (self.sides[1].outputs(), self.sides[1].taps);
        let form = match self.sides[0] {
            Side::UNIT => format!("{} x F({outputs}, {taps})", self.chunks),
            _ if self.chunks > 1 => format!("{} x F({outputs}x{outputs}, {taps}x{taps})", self.chunks),
            _ => format!("F({outputs}x{outputs}, {taps}x{taps})"),
        };
        let when = if self.plan.shares_filters { "once" } else { "by each block" };
        format!("{} Winograd {form}, blocks of {} tiles, filters transformed {when}", self.isa, self.block_tiles())
    }

    unsafe fn run(&self, job: &Job<'_>) {
        // SAFETY: the job's input, filters and output have the geometry that this was built from.
        with_token!(self.isa, |s| unsafe { self.run_with(s, job) });
    }
}

/// The distance between arrays of this length: an odd number of cache lines, so that they spread over the cache's sets.
fn spaced(elements: usize) -> usize {
    elements.next_multiple_of(LINE_WORDS) | LINE_WORDS
}
