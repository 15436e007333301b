//! The kernel of [`Op::Linear`](frit_ir::Op::Linear), for weights that are quantized or belong to experts.
//!
//! One phase normalizes and rounds the rows. In the next, a task takes a block of rows through a strip of columns, a few
//! units of K at a time, and applies the gate and the epilogue. For experts, a phase before those sorts the rows by expert.

pub(crate) mod activations;
mod floats;
#[cfg(test)]
mod tests;
mod weights;

use std::ops::Range;

use frit_ir::quant::{Panels, UNIT};
use frit_ir::{Linear, Result};

use self::floats::Unpacked;
pub use self::weights::{Paneling, QuantizedPanels, QuantizedPlan, Weights};
use crate::axes::{Split, pieces};
use crate::cache::{LINE_BYTES, l2_bytes};
use crate::interpreter::Program;
use crate::kernel::carve;
use crate::microkernel::Storage;
use crate::microkernel::blocks::{Call, QUADS, Rounded};
use crate::microkernel::wide::{COLUMNS, Wide};
use crate::plane::Plane;
use crate::{Block, Epilogue, Fault, Isa, Kernel, Layout, Target, Task, dispatch};

/// The units that are decoded at a time, and then stay in the first-level cache: as bytes, and as `f32`.
const BYTE_UNITS: usize = 16;
const FLOAT_UNITS: usize = 4;
/// The most rows, and the most columns, whose sums a task holds.
const BLOCK_ROWS: usize = 128;
const STRIP_COLUMNS: usize = 256;
/// The fewest weights that are worth a task.
const STRIP_WEIGHTS: usize = 16 << 10;
/// How far ahead of one row's product its quants are prefetched, in bytes.
const AHEAD: usize = 2048;

/// Neighboring panels of a matrix, or the same of both matrices of a gate.
#[derive(Debug)]
struct Strip {
    matrix: usize,
    panels: Range<usize>,
    /// Those of the result.
    columns: Range<usize>,
}

/// Rows that are neighbors in the sorted order and have one expert.
#[derive(Clone, Copy)]
#[repr(C)]
struct Batch {
    expert: usize,
    first: usize,
    rows: usize,
}

/// A linear layer at one number of rows.
#[derive(Debug)]
pub struct LinearKernel {
    isa: Isa,
    matrices: Vec<Weights>,
    rows: usize,
    depth: usize,
    x_stride: isize,
    out_stride: isize,
    epsilon: Option<f32>,
    gate: Option<Program>,
    /// The number of experts, if each row has one.
    experts: Option<usize>,
    epilogue: Epilogue,
    /// The bytes of a row that is ready to be multiplied.
    row_bytes: usize,
    preparing: Split,
    block_rows: usize,
    /// The most [`Batch`]es there can be.
    batches: usize,
    strips: Vec<Strip>,
}

impl LinearKernel {
    /// The operands are `x`, any gain and any experts, which are all contiguous along their last axes, then those of the
    /// epilogue, and the result, which is too.
    ///
    /// # Errors
    /// When the gate can't be compiled.
    ///
    /// # Panics
    /// If the matrices don't fit the settings or the layouts, or only some of them take 8 bits.
    pub fn new(
        isa: Isa,
        (settings, matrices): (&Linear, &[Weights]),
        [x, out]: [&Layout; 2],
        epilogue: Epilogue,
        threads: usize,
    ) -> Result<Self> {
        let (&[rows, depth], first) = (&x.shape[..], matrices[0].paneling()) else { panic!("x is not a matrix") };
        let (rounds, has_gate) = (matrices[0].int8().is_some(), settings.gate.is_some());
        for matrix in matrices {
            let own = matrix.paneling();
            assert!((own.experts, own.depth, matrix.int8().is_some()) == (first.experts, depth, rounds));
            assert!(!has_gate || own == first && matrices.len() == 2);
        }
        let block_rows = rows.div_ceil(rows.div_ceil(BLOCK_ROWS)).next_multiple_of(8).min(rows);
        let batches = rows.div_ceil(block_rows) + if settings.has_experts { first.experts.min(rows) - 1 } else { 0 };

        // Each thread gets a few tasks, so that one which is held up can be helped.
        let columns = (out.shape[1] * batches / (4 * threads)).max(STRIP_WEIGHTS / depth);
        let most_panels = (columns.min(if rows > 8 { STRIP_COLUMNS / 2 } else { STRIP_COLUMNS }) / first.width).max(1);
        let (mut strips, mut start) = (Vec::new(), 0);
        for (matrix, paneling) in
            matrices.iter().map(Weights::paneling).enumerate().take(matrices.len() - usize::from(has_gate))
        {
            let count = paneling.panels().div_ceil(most_panels).next_multiple_of(threads).min(paneling.panels());
            for panels in (0..count).map(|strip| Split::exactly(paneling.panels(), count).range(strip)) {
                let [from, to] =
                    [panels.start, panels.end].map(|panel| start + paneling.columns.min(panel * paneling.width));
                strips.push(Strip { matrix, panels, columns: from..to });
            }
            start += paneling.columns;
        }
        assert!(out.shape == [rows, start]);

        let row_bytes = if rounds { depth / UNIT * size_of::<Rounded>() } else { depth * size_of::<f32>() };
        Ok(Self {
            isa,
            matrices: matrices.to_vec(),
            rows,
            depth,
            x_stride: x.strides[0],
            out_stride: out.strides[0],
            epsilon: settings.norm.map(|epsilon| epsilon.to_f64() as f32),
            gate: settings.gate.as_ref().map(|gate| Program::new(isa, gate)).transpose()?,
            experts: settings.has_experts.then_some(first.experts),
            epilogue,
            // An odd number of lines keeps a tile's rows out of each other's places in the cache.
            row_bytes: row_bytes.next_multiple_of(LINE_BYTES) | LINE_BYTES,
            preparing: Split::new(rows, 4 * depth, threads),
            block_rows,
            batches,
            strips,
        })
    }

    /// The words for a normalized row, decoded factors, unpacked levels, decoded weights, and two blocks of sums.
    fn scratch_parts(&self) -> [usize; 6] {
        let (factors, levels) = (BYTE_UNITS * 4 * COLUMNS, BYTE_UNITS * QUADS * COLUMNS);
        let sums = self.block_rows * STRIP_COLUMNS;
        [self.depth.next_multiple_of(16), factors, levels, FLOAT_UNITS * UNIT * COLUMNS, sums, sums]
    }

    /// The words for the prepared rows, and for experts also the row in each place, the batches, and a count for each.
    fn shared_parts(&self) -> [usize; 4] {
        let [order, batches, counts] = self.experts.map_or([0; 3], |experts| [self.rows, 3 * self.batches, experts]);
        [self.rows * self.row_bytes / 4, 2 * order, 2 * batches, 2 * counts]
    }

    /// The row that has this place in the sorted order.
    ///
    /// # Safety
    /// The rows must have been sorted, if they have experts.
    unsafe fn row_at(&self, task: &Task<'_>, place: usize) -> usize {
        let [_, order, ..] = carve(task.shared, self.shared_parts());
        // SAFETY: sorting has written a row for each place.
        if self.experts.is_some() { unsafe { order.cast::<usize>().add(place).read() } } else { place }
    }

    /// A counting sort.
    ///
    /// # Safety
    /// As for [`Kernel::run`], and so for all methods here.
    unsafe fn sort(&self, task: &Task<'_>, count: usize) -> Result<(), Fault> {
        let [_, order, batches, places] = carve(task.shared, self.shared_parts());
        // SAFETY: there is an expert for each row, and only this task uses these parts of the shared memory now.
        let (experts, order, batches, places) = unsafe {
            (
                std::slice::from_raw_parts(
                    task.operands[1 + usize::from(self.epsilon.is_some())].cast::<i32>(),
                    self.rows,
                ),
                std::slice::from_raw_parts_mut(order.cast::<usize>(), self.rows),
                std::slice::from_raw_parts_mut(batches.cast::<Batch>(), self.batches),
                std::slice::from_raw_parts_mut(places.cast::<usize>(), count),
            )
        };
        let checked = |index: i32| match usize::try_from(i64::from(index) + if index < 0 { count as i64 } else { 0 }) {
            Ok(expert) if expert < count => Ok(expert),
            _ => Err(Fault::IndexOutOfRange { index: index.into(), bound: count }),
        };
        places.fill(0);
        experts.iter().try_for_each(|&expert| checked(expert).map(|expert| places[expert] += 1))?;
        batches.fill(Batch { expert: 0, first: 0, rows: 0 });
        let (mut free, mut start) = (batches.iter_mut(), 0);
        for (expert, place) in places.iter_mut().enumerate() {
            let members = std::mem::replace(place, start);
            for ((first, rows), batch) in pieces(members, self.block_rows).zip(&mut free) {
                *batch = Batch { expert, first: start + first, rows };
            }
            start += members;
        }
        for (row, &expert) in experts.iter().enumerate() {
            let place = &mut places[checked(expert)?];
            (order[*place], *place) = (row, *place + 1);
        }
        Ok(())
    }

    unsafe fn prepare(&self, task: &Task<'_>) {
        let (depth, rounds) = (self.depth, self.matrices[0].int8().is_some());
        // SAFETY: `x` has these rows, and the gain their length. Only this task has these places of the shared memory.
        dispatch!(self.isa, |_s| unsafe {
            for place in self.preparing.range(task.index) {
                let source = task.operands[0].cast::<f32>().offset(self.row_at(task, place) as isize * self.x_stride);
                let (mut row, to) =
                    (std::slice::from_raw_parts(source, depth), task.shared.add(place * self.row_bytes));
                if let Some(epsilon) = self.epsilon {
                    let normalized = std::slice::from_raw_parts_mut(task.scratch.cast(), depth);
                    let gain = std::slice::from_raw_parts(task.operands[1].cast(), depth);
                    activations::normalize(row, gain, epsilon, normalized);
                    row = normalized;
                }
                match rounds {
                    true => activations::round(row, std::slice::from_raw_parts_mut(to.cast(), depth / UNIT)),
                    false => to.cast::<f32>().copy_from_nonoverlapping(row.as_ptr(), depth),
                }
            }
        });
    }

    unsafe fn multiply(&self, task: &Task<'_>) {
        let (index, strip) = (task.index / self.strips.len(), &self.strips[task.index % self.strips.len()]);
        let ([.., sums, more], [_, _, batches, _]) =
            (carve(task.scratch, self.scratch_parts()), carve(task.shared, self.shared_parts()));
        let (first, last) = (index * self.block_rows, task.operands.len() - 1);
        let (stride, columns) = (strip.panels.len() * self.matrices[0].paneling().width, strip.columns.len());
        let size = self.epilogue.output_type().size() as isize;
        // SAFETY: sorting has written every batch. The scratch memory has two blocks of sums, and only this task has
        // these columns of the batch's rows.
        unsafe {
            let batch = match self.experts {
                Some(_) => batches.cast::<Batch>().add(index).read(),
                None => Batch { expert: 0, first, rows: self.block_rows.min(self.rows - first) },
            };
            if batch.rows == 0 {
                return;
            }
            self.sum_strip(task, &self.matrices[strip.matrix], batch, &strip.panels, (sums, stride));
            if let Some(gate) = &self.gate {
                self.sum_strip(task, &self.matrices[1], batch, &strip.panels, (more, stride));
                for (start, count) in pieces(batch.rows * stride, gate.lanes()) {
                    let halves = [sums, more].map(|half| Plane::packed(half.add(start).cast(), count, 4));
                    let outcome = gate.run(|at| halves[at], halves[0], 1, count);
                    debug_assert!(outcome.is_ok(), "only integer division fails");
                }
            }
            for (done, rows) in pieces(batch.rows, if self.experts.is_some() { 1 } else { batch.rows }) {
                let (row, column) = (self.row_at(task, batch.first + done), strip.columns.start);
                let block =
                    Block { values: sums.add(done * stride), stride: stride as isize, row, column, rows, columns };
                let start = task.operands[last].offset((row as isize * self.out_stride + column as isize) * size);
                let target = Target { start, row_stride: self.out_stride, column_stride: 1 };
                self.epilogue.apply_into(&task.operands[last - self.epilogue.operand_count()..last], block, target);
            }
        }
    }

    /// Writes a batch's products with some panels of its expert.
    unsafe fn sum_strip(
        &self,
        task: &Task<'_>,
        weights: &Weights,
        batch: Batch,
        panels: &Range<usize>,
        (sums, stride): (*mut f32, usize),
    ) {
        let (paneling, rows) = (weights.paneling(), task.shared.wrapping_add(batch.first * self.row_bytes));
        let (first, units) = (batch.expert * paneling.panels(), self.depth.div_ceil(UNIT));
        let chunk = if weights.int8().is_some() { BYTE_UNITS } else { FLOAT_UNITS };
        // The rows' part of a block of K stays in the second-level cache while the panels pass.
        let block = units.div_ceil((batch.rows * self.row_bytes).div_ceil(l2_bytes() / 3)).next_multiple_of(chunk);
        // SAFETY: the sums have these rows, and the units and the panels are the matrix's.
        unsafe {
            sums.write_bytes(0, batch.rows * stride);
            for (start, length) in pieces(units, block) {
                for (at, panel) in (first + panels.start..first + panels.end).enumerate() {
                    for (done, count) in pieces(length, chunk) {
                        let units = start + done..start + done + count;
                        let next = if done + count < length { (panel, units.end) } else { (panel + 1, start) };
                        let sums = (sums.add(at * paneling.width), stride);
                        self.add_units(task, weights, Piece { panel, units, next }, (rows, batch.rows), sums);
                    }
                }
            }
        }
    }

    unsafe fn add_units(
        &self,
        task: &Task<'_>,
        weights: &Weights,
        Piece { panel, units, next }: Piece,
        (start, rows): (*const u8, usize),
        sums: (*mut f32, usize),
    ) {
        let (isa, [_, factors, levels, decoded, ..]) = (self.isa, carve(task.scratch, self.scratch_parts()));
        let (first, a) = (units.start * UNIT, start.cast::<f32>().wrapping_add(units.start * UNIT));
        let floats = |b: *const u8, storage, ahead| Wide {
            rows,
            depth: (units.len() * UNIT).min(self.depth - first),
            a: (a, self.row_bytes / 4),
            b: (b, COLUMNS),
            storage,
            sums,
            accumulate: true,
            ahead,
        };
        // SAFETY: the rows and the panel have these units, the sums are a panel wide, and the scratch memory has room to
        // decode a chunk. The routines were found for this instruction set and these panels.
        unsafe {
            let matrix = match weights {
                Weights::Quantized(matrix) => matrix,
                Weights::Floats(_, storage, buffer) => {
                    let at = |panel, first| {
                        buffer.as_ptr().wrapping_add((panel * self.depth + first) * COLUMNS * storage.size())
                    };
                    return floats(at(panel, first), *storage, at(next.0, next.1 * UNIT)).run(isa);
                }
            };
            matrix.decode_factors(isa, panel, &units, factors);
            let (layout, ahead) = (&matrix.plan.layout, matrix.quants(next.0, next.1).cast::<u8>());
            let Some(routines) = matrix.plan.int8 else {
                let (levels, group) =
                    (matrix.unpack(isa, panel, &units, levels.cast()), Panels::least_group(layout.bits));
                let (groups, ahead) = (units.len() * UNIT / group, (ahead, layout.bits * COLUMNS / 2));
                let unpacked = Unpacked { levels, factors, groups, group_quads: group / 4, ahead };
                if rows == 1 {
                    return unpacked.add_row_product(isa, a, sums.0);
                }
                unpacked.decode(isa, decoded);
                return floats(decoded.cast(), Storage::F32, decoded.cast()).run(isa);
            };
            let (quants, tiled) = (matrix.quants(panel, units.start), rows - rows % routines.tile_rows);
            let from = |row: usize| Call {
                rows: 1,
                units: units.len(),
                activations: (start.add(row * self.row_bytes).cast::<Rounded>().add(units.start), self.row_bytes),
                quants,
                levels: layout.levels.unwrap_or_default(),
                factors,
                sums: (sums.0.add(row * sums.1), sums.1),
                ahead: if rows == 1 { quants.cast::<u8>().wrapping_add(AHEAD) } else { ahead },
            };
            if tiled > 0 {
                let quants = matrix.unpack(isa, panel, &units, levels.cast());
                (routines.tiles)(isa, &Call { rows: tiled, quants, ..from(0) });
            }
            (tiled..rows).for_each(|row| (routines.row)(isa, &from(row)));
        }
    }
}

/// Some units of a panel, with the panel and the unit that come next.
struct Piece {
    panel: usize,
    units: Range<usize>,
    next: (usize, usize),
}

// SAFETY: one task sorts. Then each has rows of its own, and then its own columns of a batch, whose rows no other batch has.
unsafe impl Kernel for LinearKernel {
    fn phases(&self) -> usize {
        2 + usize::from(self.experts.is_some())
    }

    fn tasks(&self, phase: usize) -> usize {
        [self.batches * self.strips.len(), self.preparing.tasks, 1][self.phases() - 1 - phase]
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_parts().iter().sum::<usize>() * size_of::<f32>()
    }

    fn shared_bytes(&self) -> usize {
        self.shared_parts().iter().sum::<usize>() * size_of::<f32>()
    }

    fn describe(&self) -> String {
        let method = self.matrices[0].int8().map_or("fma", |routines| routines.name);
        format!("{} {method} on panels, {} strips of up to {} rows", self.isa, self.strips.len(), self.block_rows)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        // SAFETY: the operands have the layouts that this was built from, and the earlier phases are done.
        unsafe {
            match (self.phases() - 1 - task.phase, self.experts) {
                (2, Some(count)) => self.sort(&task, count)?,
                (1, _) => self.prepare(&task),
                _ => self.multiply(&task),
            }
        }
        Ok(())
    }
}
