//! The general method. A task lists, for each tap, the input pixel that each of its output pixels reads.
//!
//! Padding points at one row of neutral values, so the inner loops know nothing of geometry. A transposed convolution
//! is one ordinary convolution for each *phase*: the outputs whose positions are equal modulo the stride, which are
//! reached by the same taps. Every output is written by one task, once.

use std::ops::Range;

use super::geometry::{Axis, Geometry};
use super::sums::{self, Table, Tap};
use super::{Job, Method, Pool, lay_out};
use crate::Isa;
use crate::axes::{divide, pieces, runs};
use crate::cache::l2_bytes;
use crate::matmul::plan::{self, Grid, Overheads, Sizes};
use crate::tile::{self, Finish, Region, Rows, Strip, TILE_ROWS, Term};

/// The most entries of a table, unless a single tile needs more.
const TABLE_ENTRIES: usize = 4096;

/// A phase with this many pixels to a line is written a line at a time, straight to its place.
const LONG_LINE: usize = 8 * TILE_ROWS;

/// What is made of the listed pixels.
#[derive(Clone, Copy, Debug)]
pub(super) enum Operation {
    /// Products on the register tile, `depth` words long for each tap.
    Tiles {
        groups: usize,
        depth: usize,
    },
    /// One dot product for each output.
    Dots {
        groups: usize,
    },
    /// A weighted sum for each channel.
    Channels,
    /// Products within groups of `width` channels, which is at most a vector.
    Groups {
        width: usize,
    },
    Pool(Pool),
}

#[derive(Debug)]
pub(super) struct Listed {
    isa: Isa,
    geometry: Geometry,
    operation: Operation,
    /// The number of phases along each axis.
    phases: [usize; 3],
    /// Whether sums pass through scratch memory, because a phase's short lines don't make evenly spaced rows.
    scatters: bool,
    /// Its rows are pixels of one phase. Its panels are those of all groups for tiles, and else there is one.
    grid: Grid,
    /// The taps, and the channels of each, that one pass of the tiles sums.
    block_taps: usize,
    block_depth: usize,
    scratch: ([usize; 6], usize),
}

/// The places that sums go to.
#[derive(Clone, Copy)]
struct Destination {
    /// Where channel zero of the first pixel is, or would be.
    start: *mut f32,
    stride: isize,
    head: Finish,
}

impl Listed {
    pub fn new(isa: Isa, geometry: Geometry, operation: Operation, threads: usize) -> Self {
        let phases = geometry.axes.map(|axis| axis.period.min(axis.output).max(1));
        let phase_count = if geometry.pixels() == 0 { 1 } else { phases.iter().product() };
        let (taps, width, channels) = (geometry.taps(), isa.panel_columns(), geometry.channels);
        let (depth, columns) = match operation {
            Operation::Tiles { groups: 1, depth } => (depth, geometry.output_channels),
            Operation::Tiles { groups, depth } => {
                (depth, groups * (geometry.output_channels / groups).next_multiple_of(width))
            }
            // For these, one panel and a depth that stands for their cost.
            Operation::Dots { groups } => (4 * (channels / groups * geometry.output_channels).div_ceil(width), width),
            Operation::Groups { width: group } => (group * channels.div_ceil(width), width),
            Operation::Channels | Operation::Pool(_) => (4 * channels.div_ceil(width), width),
        };

        let most_depth = plan::block_depth(isa, taps * depth);
        // A phase's taps are not neighbours in the filters, and only contiguous memory can be prefetched.
        let most_taps = if phase_count > 1 && depth >= 128 { 1 } else { (most_depth / depth.max(1)).max(1) };
        let block_taps = taps.div_ceil(taps.div_ceil(most_taps));
        let block_depth = plan::block_depth(isa, depth);

        let most_rows = plan::most_rows(channels.min(block_depth) * size_of::<f32>());
        let most_rows = most_rows.min(TABLE_ENTRIES * phase_count / taps).max(TILE_ROWS);
        let sizes = Sizes { batches: 1, rows: geometry.pixels().div_ceil(phase_count), depth: taps * depth, columns };
        let grid = Grid::new(isa, sizes, most_rows, Overheads { rows: 6, columns: isa.lanes() / 4 }, threads);

        let scatters = phase_count > 1 && geometry.axes[2].output / phases[2] < LONG_LINE;
        let scattered = usize::from(scatters) * grid.block_rows;
        let task_channels = match operation {
            Operation::Tiles { .. } => grid.group_panels * width,
            _ => geometry.output_channels,
        };
        let scratch = lay_out([
            channels * size_of::<f32>(),
            taps * size_of::<Tap>(),
            block_taps * size_of::<Term>(),
            taps * grid.block_rows * size_of::<*const f32>(),
            scattered.max(1) * size_of::<usize>(),
            scattered * task_channels * size_of::<f32>(),
        ]);
        Self { isa, geometry, operation, phases, scatters, grid, block_taps, block_depth, scratch }
    }

    fn phase_count(&self) -> usize {
        self.phases.iter().product()
    }

    /// The output channels of some of the grid's panels.
    fn channels(&self, panels: &Range<usize>) -> Range<usize> {
        let Operation::Tiles { groups, .. } = self.operation else { return 0..self.geometry.output_channels };
        let (outputs, width) = (self.geometry.output_channels / groups, self.isa.panel_columns());
        let first = |panel: usize| {
            let (group, index) = divide(panel, outputs.div_ceil(width));
            group * outputs + index * width
        };
        first(panels.start)..first(panels.end)
    }

    /// How far tap `tap` of `axis` reads from the start of a window, if it reaches the outputs of this phase.
    fn shift(&self, axis: &Axis, phase: usize, tap: usize) -> Option<isize> {
        let from_start = (tap * axis.dilation) as isize - axis.before;
        if !self.geometry.transposed {
            return Some(from_start);
        }
        let (position, period) = (phase as isize - from_start, axis.period as isize);
        (position % period == 0).then_some(position / period)
    }

    /// Writes the taps that reach a phase, but for some that read only padding for all of `pixels`.
    ///
    /// # Safety
    /// `to` must have room for all taps, and stay as it is while the result is used.
    unsafe fn list_taps<'a>(&self, pixels: &Range<usize>, phase: [usize; 3], to: *mut Tap) -> &'a [Tap] {
        let axes = &self.geometry.axes;
        let lists_all = self.geometry.transposed || matches!(self.operation, Operation::Groups { .. });
        let bounds = &self.geometry.bounds(pixels);
        let along = |axis: usize| {
            let counts = move |&tap: &usize| {
                let reached = axes[axis].reached_by(tap);
                lists_all || reached.start.max(bounds[axis].start) < reached.end.min(bounds[axis].end)
            };
            let taps = (0..axes[axis].taps).filter(counts);
            taps.filter_map(move |tap| Some((tap, self.shift(&axes[axis], phase[axis], tap)?)))
        };
        let mut count = 0;
        for (z, z_shift) in along(0) {
            for (y, y_shift) in along(1) {
                for (x, x_shift) in along(2) {
                    let index = (z * axes[1].taps + y) * axes[2].taps + x;
                    // SAFETY: the caller's promise.
                    unsafe { to.add(count).write(Tap { index, shifts: [z_shift, y_shift, x_shift] }) };
                    count += 1;
                }
            }
        }
        // SAFETY: they have just been written.
        unsafe { std::slice::from_raw_parts(to, count) }
    }

    /// Adds `count` pixels to the table. `windows` numbers the first one's window along each axis.
    ///
    /// # Safety
    /// The table must have room for them.
    unsafe fn list_run(&self, table: &mut Table<'_>, image: *const f32, windows: [usize; 3], count: usize) {
        let [z, y, x] = &self.geometry.axes;
        let starts = [windows[0] * z.step, windows[1] * y.step, windows[2] * x.step];
        for (index, tap) in table.taps.iter().enumerate() {
            let [plane, row, mut column] = std::array::from_fn(|axis| starts[axis] as isize + tap.shifts[axis]);
            let length = if z.holds(plane) && y.holds(row) { x.input } else { 0 };
            let line = image.wrapping_offset(plane.wrapping_mul(z.pitch)).wrapping_offset(row.wrapping_mul(y.pitch));
            let mut pixel = line.wrapping_offset(column.wrapping_mul(x.pitch));
            for at in table.rows..table.rows + count {
                let entry = if (column as usize) < length { pixel } else { table.padding };
                // SAFETY: the caller's promise.
                unsafe { table.entries.add(index * table.capacity + at).write(entry) };
                column += x.step as isize;
                pixel = pixel.wrapping_offset(x.pitch.wrapping_mul(x.step as isize));
            }
        }
        table.rows += count;
    }

    /// Computes those of `pixels` that belong to one phase.
    ///
    /// # Safety
    /// As for [`Method::run`], and the row of padding must have been written.
    unsafe fn run_phase(&self, job: &Job<'_>, pixels: Range<usize>, panels: &Range<usize>, phase: [usize; 3]) {
        let [padding, taps, terms, entries, places, sums] = self.scratch.0.map(|at| job.scratch.wrapping_add(at));
        let (geometry @ Geometry { axes: [z, y, x], .. }, capacity) = (&self.geometry, self.grid.block_rows);
        let (channels, places, scatters) = (self.channels(panels), places.cast::<usize>(), self.scatters);
        let destination = |first: usize| {
            if scatters {
                let start = sums.cast::<f32>().wrapping_sub(channels.start);
                return Destination { start, stride: channels.len() as isize, head: Finish::NONE };
            }
            let (head, period) = (job.output.head.at(first, 0), self.phases[2] as isize);
            let head = Finish { residual_stride: head.residual_stride * period, ..head };
            Destination { start: job.output.at(first, 0), stride: job.output.pitch * period, head }
        };
        // SAFETY: scratch memory has room for each part, and the table is emptied before it overflows.
        unsafe {
            let taps = self.list_taps(&pixels, phase, taps.cast());
            let mut table = Table { entries: entries.cast(), capacity, rows: 0, taps, padding: padding.cast() };
            let flush = |table: &mut Table<'_>| {
                self.compute(job, table, panels, terms.cast(), destination(*places));
                for row in (0..table.rows).filter(|_| scatters) {
                    let to = job.output.at(*places.add(row), channels.start);
                    to.copy_from_nonoverlapping(sums.cast::<f32>().add(row * channels.len()), channels.len());
                }
                table.rows = 0;
            };
            for (line, first, count) in runs(pixels, x.output) {
                let (image, [plane, row]) = geometry.locate(line);
                let ((plane, z_phase), (row, y_phase)) = (divide(plane, z.period), divide(row, y.period));
                if [z_phase, y_phase] != phase[..2] {
                    continue;
                }
                let image = job.input.wrapping_offset(image as isize * geometry.batch_pitch);
                let [mut window, end] = [first, first + count].map(|at| at.saturating_sub(phase[2]).div_ceil(x.period));
                while window < end {
                    let count = (end - window).min(capacity - table.rows);
                    // Evenly spaced rows need only the first one's place.
                    for at in 0..if scatters { count } else { usize::from(table.rows == 0) } {
                        places.add(table.rows + at).write(line * x.output + (window + at) * x.period + phase[2]);
                    }
                    self.list_run(&mut table, image, [plane, row, window], count);
                    window += count;
                    if table.rows == capacity || (self.phase_count() > 1 && !scatters) {
                        flush(&mut table);
                    }
                }
            }
            if table.rows > 0 {
                flush(&mut table);
            }
        }
    }

    /// # Safety
    /// As for [`Method::run`]. `terms` must have room for a block of taps, and `to` for the table's pixels.
    unsafe fn compute(
        &self,
        job: &Job<'_>,
        table: &Table<'_>,
        panels: &Range<usize>,
        terms: *mut Term,
        to: Destination,
    ) {
        let Geometry { channels, output_channels, .. } = self.geometry;
        let rows = sums::Rows { start: to.start, stride: to.stride, columns: output_channels };
        // SAFETY: the caller's promise.
        unsafe {
            match self.operation {
                Operation::Tiles { groups, depth } => self.tiles(job, table, panels, terms, to, (groups, depth)),
                Operation::Dots { groups } => {
                    let shape = [channels / groups, output_channels / groups, self.geometry.taps()];
                    sums::dots(self.isa, table, &job.filters, shape, rows);
                }
                Operation::Groups { width } => sums::groups(self.isa, table, &job.filters, width, rows),
                Operation::Channels => sums::channels(self.isa, table, &job.filters, None, rows),
                Operation::Pool(pool) => sums::channels(self.isa, table, &job.filters, Some(pool), rows),
            }
        }
    }

    /// # Safety
    /// As for [`Listed::compute`].
    unsafe fn tiles(
        &self,
        job: &Job<'_>,
        table: &Table<'_>,
        panels: &Range<usize>,
        terms: *mut Term,
        to: Destination,
        (groups, depth): (usize, usize),
    ) {
        let (outputs, width) = (self.geometry.output_channels / groups, self.isa.panel_columns());
        let (filters, taps) = (&job.filters, table.taps);
        let per_group = filters.count();
        let panel_at = |panel: usize| {
            let (group, index) = divide(panel, per_group);
            (filters.panel(group, index), group, group * outputs + index * width)
        };
        // Filters that fit the cache are still there from this thread's last task.
        let prefetches = filters.bytes() > l2_bytes() / 2 || job.index == 0;

        // Sums of nothing still take one pass, to write the results.
        for (first_tap, tap_count) in pieces(taps.len().max(1), self.block_taps) {
            let block = &taps[first_tap..taps.len().min(first_tap + tap_count)];
            for (start, length) in pieces(depth.max(1), self.block_depth) {
                let length = length.min(depth);
                let following =
                    if start + length < depth { (first_tap, start + length) } else { (first_tap + tap_count, 0) };
                let is_last = following.0 >= taps.len() && following.1 == 0;
                for index in panels.clone() {
                    let (next, (tap, channel)) = match index + 1 {
                        next if next < panels.end => (next, (first_tap, start)),
                        _ if !is_last => (panels.start, following),
                        // This thread most likely takes the next task too.
                        next => (if next < groups * per_group { next } else { 0 }, (0, 0)),
                    };
                    let ahead = taps.get(tap).filter(|_| prefetches).map_or(Region::NONE, |tap| {
                        panel_at(next).0.skip(tap.index * depth + channel).region(block.len() * length)
                    });
                    let (panel, group, column) = panel_at(index);
                    let left_offset = (group * depth + start) as isize;
                    let left = Rows::Listed { table: table.of_tap(first_tap), term_stride: table.capacity };
                    // SAFETY: the caller's promise. Each entry of the table has all channels of all groups.
                    unsafe {
                        for (at, tap) in block.iter().enumerate() {
                            terms.add(at).write(Term { left_offset, panel_row: tap.index * depth + start });
                        }
                        let strip = Strip {
                            terms: std::slice::from_raw_parts(terms, block.len()),
                            accumulate: first_tap > 0 || start > 0,
                            finish: if is_last { to.head.at(0, column) } else { Finish::NONE },
                            ahead,
                            ..Strip::new(table.rows, length, left, panel, to.start.wrapping_add(column), to.stride)
                        };
                        match filters.pairs {
                            Some(dot) => dot.multiply(&strip),
                            None => tile::multiply(self.isa, &strip),
                        }
                    }
                }
            }
        }
    }
}

impl Method for Listed {
    fn tasks(&self, _: usize) -> usize {
        if self.geometry.pixels() == 0 { 0 } else { self.grid.tasks() }
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.1
    }

    fn describe(&self) -> String {
        let what = match self.operation {
            Operation::Tiles { .. } => format!("direct, {TILE_ROWS}x{} tile", self.isa.panel_columns()),
            Operation::Dots { .. } => "dot products".to_owned(),
            Operation::Groups { .. } => "whole groups to a vector".to_owned(),
            Operation::Channels => "depthwise".to_owned(),
            Operation::Pool(_) => "pool".to_owned(),
        };
        let phases = if self.geometry.transposed && self.tasks(0) > 0 {
            format!(" in {} phases", self.phase_count())
        } else {
            String::new()
        };
        format!("{} {what}, blocks of {} pixels{phases}", self.isa, self.grid.block_rows)
    }

    unsafe fn run(&self, job: &Job<'_>) {
        let (cell, phases) = (self.grid.cell(job.index), self.phase_count());
        let pixels = cell.rows.start * phases..self.geometry.pixels().min(cell.rows.end * phases);
        let neutral = if matches!(self.operation, Operation::Pool(Pool::Max)) { f32::NEG_INFINITY } else { 0.0 };
        // SAFETY: the caller's promise. Scratch memory starts with the row of padding, and the pixels are this task's.
        unsafe {
            std::slice::from_raw_parts_mut(job.scratch.cast::<f32>(), self.geometry.channels).fill(neutral);
            for z in 0..self.phases[0] {
                for y in 0..self.phases[1] {
                    for x in 0..self.phases[2] {
                        self.run_phase(job, pixels.clone(), &cell.panels, [z, y, x]);
                    }
                }
            }
            if !self.scatters && matches!(self.operation, Operation::Tiles { .. }) {
                job.output.apply_tail(pixels, self.channels(&cell.panels));
            } else {
                job.output.apply(pixels, self.channels(&cell.panels));
            }
        }
    }
}
