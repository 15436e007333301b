//! Indirect convolution (Dukhan, 2019), the general method. In place of an im2col copy, a task lists for each tap the input
//! pixel that each of its output pixels reads, and the GEMM micro-kernel follows those pointers.
//!
//! Padding points at one row of neutral values, so the inner loops know nothing of geometry. A transposed convolution
//! is one ordinary convolution for each *phase*: the outputs whose positions are equal modulo the stride, which are
//! reached by the same taps. Every output is written by one task, once. If the stride is longer than the filter,
//! some phases have no taps, and their outputs are only cleared.

use std::ops::Range;

use frit_ir::DType;

use super::geometry::{Axis, Geometry};
use super::sums::{self, Table, Tap};
use super::{Job, Method, Pool, lay_out};
use crate::Isa;
use crate::axes::{Split, divide, pieces};
use crate::cache::l2_bytes;
use crate::gemm::blocking::{self, Grid, Overheads, Sizes};
use crate::microkernel::{BatchEntry, Finish, MacroKernel, MicroKernel, Region, Rows};

/// The most entries of a table, unless a single tile needs more.
const TABLE_ENTRIES: usize = 4096;

/// A phase with this many pixels to a line is written a line at a time, straight to its place.
const LONG_LINE: usize = 48;

/// The most pixels of a task that mostly clears them, so that a run can be canceled between two.
const CLEARED_PIXELS: usize = 1 << 16;

/// What is made of the indirect pixels.
#[derive(Clone, Copy, Debug)]
pub(super) enum Operation {
    /// Products on the register tile, `depth` words long for each tap.
    Gemm {
        kernel: &'static MicroKernel,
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
pub(super) struct Indirect {
    isa: Isa,
    geometry: Geometry,
    operation: Operation,
    /// The number of phases along each axis.
    phases: [usize; 3],
    /// The distance between the taps of one phase, along each axis.
    tap_steps: [usize; 3],
    /// Whether some phases have no taps.
    has_gaps: bool,
    /// The number of tasks that share one cell of the grid.
    parts: usize,
    /// Whether sums pass through scratch memory, because a phase's short lines don't make evenly spaced rows.
    scatters: bool,
    /// Its rows are pixels of one phase. Its panels are those of all groups for tiles, and else there is one.
    grid: Grid,
    /// The taps, and the channels of each, that one pass of the tiles sums.
    block_taps: usize,
    block_depth: usize,
    /// Whether the results wait in scratch memory for an epilogue that changes their type.
    stages: bool,
    scratch: ([usize; 8], usize),
}

/// Along one axis, the outputs whose positions are equal modulo the period, and the taps that reach them.
struct Phase {
    /// The first such output.
    position: usize,
    taps: std::iter::StepBy<Range<usize>>,
}

/// The places that sums go to.
#[derive(Clone, Copy)]
struct Destination {
    /// Where channel zero of the first pixel is, or would be.
    start: *mut f32,
    stride: isize,
    head: Finish,
}

impl Indirect {
    /// A transposed convolution's `result` must be `f32`.
    pub fn new(isa: Isa, geometry: Geometry, operation: Operation, result: DType, threads: usize) -> Self {
        let stages = result != DType::F32;
        assert!(!stages || !geometry.transposed);
        let mr = if let Operation::Gemm { kernel, .. } = operation { kernel.mr } else { isa.mr() };
        let phases = geometry.axes.map(|axis| axis.period.min(axis.output).max(1));
        let phase_count = if geometry.pixels() == 0 { 1 } else { phases.iter().product() };
        let (taps, width, channels) = (geometry.taps(), isa.nr(), geometry.channels);
        let tap_steps = geometry.axes.map(|axis| axis.tap_step());
        let along = |axis: usize| (geometry.axes[axis].taps, tap_steps[axis]);
        let phase_taps: usize = (0..3).map(along).map(|(taps, step)| taps.div_ceil(step)).product();
        let phases_with_taps: usize = (0..3).map(along).map(|(taps, step)| taps.min(step)).product();
        let has_gaps = (0..3).any(|axis| geometry.axes[axis].taps.min(tap_steps[axis]) < geometry.axes[axis].period);
        let (depth, columns) = match operation {
            Operation::Gemm { groups: 1, depth, .. } => (depth, geometry.output_channels),
            Operation::Gemm { groups, depth, .. } => {
                (depth, groups * (geometry.output_channels / groups).next_multiple_of(width))
            }
            // For these, one panel and a depth that stands for their cost.
            Operation::Dots { groups } => (4 * (channels / groups * geometry.output_channels).div_ceil(width), width),
            Operation::Groups { width: group } => (group * channels.div_ceil(width), width),
            Operation::Channels | Operation::Pool(_) => (4 * channels.div_ceil(width), width),
        };

        let most_depth = blocking::kc(isa, taps * depth);
        // A phase's taps are not neighbors in the filters, and only contiguous memory can be prefetched.
        let most_taps = if phase_count > 1 && depth >= 128 { 1 } else { (most_depth / depth.max(1)).max(1) };
        let block_taps = taps.div_ceil(taps.div_ceil(most_taps));
        let block_depth = blocking::kc(isa, depth);

        let most_rows = blocking::mc(mr, channels.min(block_depth) * size_of::<f32>());
        let most_rows = most_rows.min(TABLE_ENTRIES / phase_taps).max(mr);
        let sizes = Sizes { batches: 1, m: geometry.pixels().div_ceil(phase_count), k: taps * depth, n: columns };
        let grid = Grid::new(isa, mr, sizes, most_rows, Overheads { rows: 6, columns: isa.lanes() / 4 }, threads);

        let parts = (grid.block_rows * phase_count).div_ceil(CLEARED_PIXELS.max(grid.block_rows * phases_with_taps));
        let scatters = has_gaps || (phase_count > 1 && geometry.axes[2].output / phases[2] < LONG_LINE);
        let scattered = usize::from(scatters) * grid.block_rows;
        let task_channels = match operation {
            Operation::Gemm { .. } => grid.group_panels * width,
            _ => geometry.output_channels,
        };
        let scratch = lay_out([
            channels * size_of::<f32>(),
            phase_taps * size_of::<Tap>(),
            block_taps * size_of::<BatchEntry>(),
            phase_taps * grid.block_rows * size_of::<*const f32>(),
            scattered.max(1) * size_of::<usize>(),
            usize::from(scatters || stages) * grid.block_rows * task_channels * size_of::<f32>(),
            phase_taps * size_of::<Tap>(),
            phase_taps * size_of::<*const f32>(),
        ]);
        Self {
            isa,
            geometry,
            operation,
            phases,
            tap_steps,
            has_gaps,
            parts,
            scatters,
            grid,
            block_taps,
            block_depth,
            stages,
            scratch,
        }
    }

    fn phase_count(&self) -> usize {
        self.phases.iter().product()
    }

    /// The output channels of some of the grid's panels.
    fn channels(&self, panels: &Range<usize>) -> Range<usize> {
        let Operation::Gemm { groups, .. } = self.operation else { return 0..self.geometry.output_channels };
        let (outputs, width) = (self.geometry.output_channels / groups, self.isa.nr());
        let first = |panel: usize| {
            let (group, index) = divide(panel, outputs.div_ceil(width));
            group * outputs + index * width
        };
        first(panels.start)..first(panels.end)
    }

    /// The phases along an axis that have taps, each with those of its taps that are within `reaching`.
    fn phases_along(&self, axis: usize, reaching: &Range<usize>) -> impl Iterator<Item = Phase> {
        let (Axis { taps, dilation, before, period, output, .. }, step) =
            (self.geometry.axes[axis], self.tap_steps[axis]);
        let phase = move |first: usize| Phase {
            position: ((first * dilation) as isize - before).rem_euclid(period as isize).unsigned_abs(),
            taps: (first + reaching.start.saturating_sub(first).next_multiple_of(step)..reaching.end).step_by(step),
        };
        (0..taps.min(step)).map(phase).filter(move |phase| phase.position < output)
    }

    /// Writes the taps of a phase, but for some that read only padding for all outputs within `bounds`.
    ///
    /// # Safety
    /// `to` must have room for the taps of any phase, and stay as it is while the result is used.
    unsafe fn list_taps<'a>(&self, bounds: &[Range<usize>; 3], phase: [&Phase; 3], to: *mut Tap) -> &'a [Tap] {
        let Geometry { ref axes, transposed, .. } = self.geometry;
        // Each tap, and how far it reads from the start of a window.
        let along = |at: usize| {
            let (axis, bound) = (&axes[at], &bounds[at]);
            phase[at].taps.clone().filter_map(move |tap| {
                if transposed {
                    return Some((tap, (phase[at].position as isize - axis.source(0, tap)) / axis.period as isize));
                }
                let reached = axis.reached_by(tap);
                (reached.start.max(bound.start) < reached.end.min(bound.end)).then(|| (tap, axis.source(0, tap)))
            })
        };
        let mut count = 0;
        for (z, z_shift) in along(0) {
            for (y, y_shift) in along(1) {
                for (x, x_shift) in along(2) {
                    let index = (z * axes[1].taps + y) * axes[2].taps + x;
                    // SAFETY: there is room for every tap of the phase.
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
                // SAFETY: the table has room for this run's pixels at every tap.
                unsafe { table.entries.add(index * table.capacity + at).write(entry) };
                column += x.step as isize;
                pixel = pixel.wrapping_offset(x.pitch.wrapping_mul(x.step as isize));
            }
        }
        table.rows += count;
    }

    /// Computes those of `pixels` that belong to one phase, which has these `taps`.
    ///
    /// # Safety
    /// As for [`Method::run`], and the row of padding must have been written.
    unsafe fn run_phase(
        &self,
        job: &Job<'_>,
        pixels: Range<usize>,
        panels: &Range<usize>,
        phase: [usize; 3],
        taps: &[Tap],
    ) {
        let [padding, _, terms, entries, places, sums, ..] = self.scratch.0.map(|at| job.scratch.wrapping_add(at));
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
            let mut table = Table { entries: entries.cast(), capacity, rows: 0, taps, padding: padding.cast() };
            let flush = |table: &mut Table<'_>| {
                match job.finite_filters {
                    true => self.compute(job, table, panels, terms.cast(), destination(*places)),
                    false => self.compute_without_padding(job, table, panels, terms.cast(), destination(*places)),
                }
                for row in (0..table.rows).filter(|_| scatters) {
                    let to = job.output.at(*places.add(row), channels.start);
                    to.copy_from_nonoverlapping(sums.cast::<f32>().add(row * channels.len()), channels.len());
                }
                table.rows = 0;
            };
            let (mut next, last) = (pixels.start / x.output, (pixels.end - 1) / x.output);
            while next <= last {
                let (line, (image, [plane, row])) = (next, geometry.locate(next));
                // The distance to the phase's next position along an axis, or to the axis's end.
                let distance = |axis: &Axis, at: usize, phase: usize| match axis.period {
                    1 => 0,
                    period => ((phase + period - at % period) % period).min(axis.output - at),
                };
                let skipped = match distance(z, plane, phase[0]) {
                    0 => distance(y, row, phase[1]),
                    planes => planes * y.output - row,
                };
                next += skipped.max(1);
                if skipped > 0 {
                    continue;
                }
                let (plane, row) = (divide(plane, z.period).0, divide(row, y.period).0);
                let image = job.input.wrapping_offset(image as isize * geometry.batch_pitch);
                let ends = [pixels.start, pixels.end].map(|pixel| pixel.saturating_sub(line * x.output).min(x.output));
                let [mut window, end] = ends.map(|at| at.saturating_sub(phase[2]).div_ceil(x.period));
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

    /// Like [`Indirect::compute`], but one pixel at a time, with only its taps that are not padding.
    ///
    /// # Safety
    /// As for [`Indirect::compute`].
    #[cold]
    unsafe fn compute_without_padding(
        &self,
        job: &Job<'_>,
        table: &Table<'_>,
        panels: &Range<usize>,
        terms: *mut BatchEntry,
        to: Destination,
    ) {
        let [.., taps, entries] = self.scratch.0.map(|at| job.scratch.wrapping_add(at));
        let (taps, entries) = (taps.cast::<Tap>(), entries.cast::<*const f32>());
        for row in 0..table.rows {
            let start = to.start.wrapping_offset(row as isize * to.stride);
            let (to, mut count) = (Destination { start, head: to.head.at(row, 0), ..to }, 0);
            // SAFETY: the table has this row for each tap, and scratch memory has room for one pixel's taps and entries.
            unsafe {
                for (position, &tap) in table.taps.iter().enumerate() {
                    let pixel = *table.of_tap(position).add(row);
                    if pixel != table.padding {
                        taps.add(count).write(tap);
                        entries.add(count).write(pixel);
                        count += 1;
                    }
                }
                let taps = std::slice::from_raw_parts(taps, count);
                self.compute(job, &Table { entries, capacity: 1, rows: 1, taps, ..*table }, panels, terms, to);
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
        terms: *mut BatchEntry,
        to: Destination,
    ) {
        let Geometry { channels, output_channels, .. } = self.geometry;
        let rows = sums::Rows { start: to.start, stride: to.stride, columns: output_channels };
        // SAFETY: the table lists readable pixels, the batch has room for a block of taps, and `to` for those pixels.
        unsafe {
            match self.operation {
                Operation::Gemm { kernel, groups, depth } => {
                    self.gemm(job, table, panels, terms, to, (kernel, groups, depth))
                }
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
    /// As for [`Indirect::compute`].
    unsafe fn gemm(
        &self,
        job: &Job<'_>,
        table: &Table<'_>,
        panels: &Range<usize>,
        terms: *mut BatchEntry,
        to: Destination,
        (kernel, groups, depth): (&MicroKernel, usize, usize),
    ) {
        let (outputs, width) = (self.geometry.output_channels / groups, self.isa.nr());
        let (filters, taps) = (&job.filters, table.taps);
        let per_group = filters.count();
        let panel_at = |panel: usize| {
            let (group, index) = divide(panel, per_group);
            (filters.panel(group, index), group, group * outputs + index * width)
        };
        // Filters that fit the cache are still there from this thread's last task.
        let prefetches = filters.bytes() > l2_bytes() / 2 || job.index == 0;

        // Tiles sum a block in an order of their own, so its ends must not move with the taps that a task leaves out.
        let block_from = |first: usize| {
            let is_beside =
                |tap: &&Tap| !kernel.has_tiles || tap.index / self.block_taps == taps[first].index / self.block_taps;
            // Sums of nothing still take one pass, to write the results.
            (first, taps[first..].iter().take(self.block_taps).take_while(is_beside).count().max(1))
        };
        let next_block =
            |&(first, count): &(usize, usize)| (first + count < taps.len()).then(|| block_from(first + count));
        for (first_tap, tap_count) in std::iter::successors(Some(block_from(0)), next_block) {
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
                    let a_offset = (group * depth + start) as isize;
                    let left = Rows::Indirect { table: table.of_tap(first_tap).cast(), entry_stride: table.capacity };
                    // SAFETY: the batch has room for the block. Each entry of the table has all channels of all groups.
                    unsafe {
                        for (at, tap) in block.iter().enumerate() {
                            terms.add(at).write(BatchEntry { a_offset, panel_row: tap.index * depth + start });
                        }
                        let call = MacroKernel {
                            batch: std::slice::from_raw_parts(terms, block.len()),
                            accumulate: first_tap > 0 || start > 0,
                            finish: if is_last { to.head.at(0, column) } else { Finish::NONE },
                            ahead,
                            ..MacroKernel::new(
                                table.rows,
                                length,
                                left,
                                panel,
                                to.start.wrapping_add(column),
                                to.stride,
                            )
                        };
                        kernel.run(self.isa, &call);
                    }
                }
            }
        }
    }
}

impl Method for Indirect {
    fn tasks(&self, _: usize) -> usize {
        if self.geometry.pixels() == 0 { 0 } else { self.grid.tasks() * self.parts }
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.1
    }

    fn describe(&self) -> String {
        let what = match self.operation {
            Operation::Gemm { kernel, .. } => format!("indirect, {} {}x{} GEMM", kernel.name, kernel.mr, kernel.nr),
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
        let (index, part) = divide(job.index, self.parts);
        let (cell, phases) = (self.grid.cell(index), self.phase_count());
        let (first, end) = (cell.rows.start * phases, self.geometry.pixels().min(cell.rows.end * phases));
        let part = Split::exactly(end - first, self.parts).range(part);
        let (pixels, channels) = (first + part.start..first + part.end, self.channels(&cell.panels));
        if pixels.is_empty() {
            return;
        }
        let bounds = self.geometry.bounds(&pixels);
        let reaching = [0, 1, 2].map(|at| self.geometry.axes[at].taps_reaching(&bounds[at], self.geometry.transposed));
        let neutral = if matches!(self.operation, Operation::Pool(Pool::Max)) { f32::NEG_INFINITY } else { 0.0 };
        let (target, staged) =
            (job.output.target(pixels.start, channels.start), job.scratch.wrapping_add(self.scratch.0[5]));
        let output = if self.stages {
            job.output.staged_in(staged, size_of::<f32>(), pixels.start, &channels)
        } else {
            job.output
        };
        let job = &Job { output, ..*job };
        // SAFETY: the job has this geometry. Scratch memory starts with the row of padding, and the pixels are this task's.
        unsafe {
            std::slice::from_raw_parts_mut(job.scratch.cast::<f32>(), self.geometry.channels).fill(neutral);
            for pixel in if self.has_gaps { pixels.clone() } else { 0..0 } {
                job.output.at(pixel, channels.start).write_bytes(0, channels.len());
            }
            for z in self.phases_along(0, &reaching[0]) {
                for y in self.phases_along(1, &reaching[1]) {
                    for x in self.phases_along(2, &reaching[2]) {
                        let taps = self.list_taps(&bounds, [&z, &y, &x], job.scratch.add(self.scratch.0[1]).cast());
                        self.run_phase(job, pixels.clone(), &cell.panels, [z.position, y.position, x.position], taps);
                    }
                }
            }
            let block = output.block(pixels, channels);
            if !self.scatters && matches!(self.operation, Operation::Gemm { .. }) {
                output.epilogue.apply_tail_into(output.operands, block, target);
            } else {
                output.epilogue.apply_into(output.operands, block, target);
            }
        }
    }
}
