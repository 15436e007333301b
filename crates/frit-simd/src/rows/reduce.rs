//! Sums, means, products and extremes over any axes.

use frit_ir::{DType, Expr, Reduction, Result};

use super::fold::{Total, fold_f32_rows, fold_rows, total_type, with_total};
use crate::axes::{Axes, Axis, Split, divide, pieces, runs};
use crate::interpreter::{Program, sized_operands};
use crate::plane::Plane;
use crate::{Buffer, Fault, Isa, Kernel, Layout, Task};

/// The most totals that a task works on at once.
const MAX_GROUP: usize = 64;
/// The same where memory runs across the reduced axis. Whole rows are streams that the processor prefetches.
const MAX_WIDE_GROUP: usize = 1024;
/// The values that are summed in `f32` for each of those totals, before they go on in 64 bits.
const WIDE_DEPTH: usize = 64;
/// Lines that are shorter than this are transposed, so that a vector has one of each.
const SHORT: usize = 8;
/// The elements of a block that is read where it lies.
const DIRECT_BLOCK: usize = 4096;
/// With fewer groups than this, long reductions are cut into parts so that threads have something to share.
const ENOUGH_UNITS: usize = 16;
/// The elements that are worth a part of their own.
const PART: usize = 12 << 10;

/// Combines the values of an expression over some axes, without storing them.
///
/// Totals are kept in 64 bits, so a mean of integers wraps where their sum does. Short stretches of `f32` are summed in vectors first.
#[derive(Debug)]
pub struct Reduce {
    isa: Isa,
    kind: Reduction,
    /// Gives the values, as `f32` if `in_vectors` and otherwise as totals.
    values: Program,
    in_vectors: bool,
    /// The operand that holds the values already, with contiguous elements.
    direct: Option<usize>,
    total: DType,
    identity: u64,
    /// Turns totals into results.
    finish: Program,
    /// Strides are those of the inputs, then the output's.
    kept_outer: Axes,
    kept: Axis,
    reduced_outer: Axes,
    reduced: Axis,
    /// Whether memory runs along the reduced axis, and not across it.
    along: bool,
    /// A block has `depth` values for each of `group` totals.
    group: usize,
    depth: usize,
    groups_per_line: usize,
    /// Depends on the sizes alone, because it settles the order of a sum.
    parts: usize,
    splits: [Split; 2],
}

impl Reduce {
    /// The operands are the arguments of `expr`, all of one shape, and then the output, which has length one on `axes`.
    ///
    /// # Errors
    /// When there is no input, or [`Map::new`](crate::Map::new) would refuse the expression.
    pub fn new(
        isa: Isa,
        kind: Reduction,
        axes: &[usize],
        expr: &Expr,
        inputs: &[Layout],
        output: &Layout,
        threads: usize,
    ) -> Result<Self> {
        frit_ir::ensure!(!inputs.is_empty(), Internal, "a reduction needs an input");
        let (shape, dtype) = (&inputs[0].shape, expr.dtype());
        let mut operands = sized_operands(expr, 0, shape, inputs)?;
        operands.push((output, dtype.size()));
        let repeats = |at: &usize| inputs[*at].strides.iter().filter(|&&stride| stride == 0).count();
        let largest = (0..inputs.len()).min_by_key(repeats).unwrap_or(0);
        let [mut kept_outer, mut reduced_outer] = [false, true].map(|reduced| {
            Axes::new(shape, &operands, |axis| axes.contains(&axis) == reduced).in_memory_order_of(largest)
        });
        let count = reduced_outer.count();
        let (kept, reduced) = (kept_outer.take(None), reduced_outer.take(None));
        let distance = |axis: &Axis| if axis.len > 1 { axis.strides[largest].unsigned_abs() } else { usize::MAX };
        let is_short = reduced.len < SHORT && kept.len >= 4 * SHORT && distance(&reduced) <= distance(&kept);
        let along = distance(&reduced) <= distance(&kept) && !is_short;

        let total = total_type(dtype);
        let in_vectors = dtype.is_float() && dtype != DType::F64 && kind != Reduction::Product;
        let lane = if in_vectors { DType::F32 } else { total };
        let values = Program::converted(isa, expr, lane)?;
        let contiguous = if along { &reduced } else { &kept };
        let direct = values.copied_operand().filter(|&at| contiguous.strides[at] == lane.size() as isize);
        let finish = Expr::build(&[total], |builder, args| {
            // The mean of no integers is their sum, zero.
            let divisor = if dtype.is_float() { count } else { count.max(1) };
            let result = if kind == Reduction::Mean { builder.div(args[0], divisor as f64)? } else { args[0] };
            Ok(builder.cast(result, dtype))
        })?;

        let lanes = if direct.is_some() { DIRECT_BLOCK } else { values.lanes() };
        let is_wide = !along && direct.is_some() && in_vectors;
        let group = match is_wide {
            true => kept.len.div_ceil(kept.len.div_ceil(MAX_WIDE_GROUP).max(1)).max(1),
            false if is_short => (lanes / reduced.len.max(1)).clamp(1, kept.len),
            false => if along { lanes / reduced.len.max(1) } else { lanes }.min(kept.len).clamp(1, MAX_GROUP),
        };
        let groups_per_line = kept.len.div_ceil(group);
        let groups = kept_outer.count() * groups_per_line;
        // A power of two divides evenly among the usual numbers of threads.
        let parts = 1 << (count.saturating_mul(group) / PART).min(ENOUGH_UNITS / groups.max(1)).max(1).ilog2();
        let cost = (count / parts + 8).saturating_mul(group * values.cost());
        Ok(Self {
            isa,
            kind,
            values,
            in_vectors,
            direct,
            total,
            identity: kind.identity(dtype).cast(total).bits(),
            finish: Program::new(isa, &finish)?,
            kept_outer,
            kept,
            reduced_outer,
            reduced,
            along,
            group,
            depth: if is_wide { WIDE_DEPTH.max(lanes / group) } else { lanes / group },
            groups_per_line,
            parts,
            splits: [Split::new(groups * parts, cost, threads), Split::new(groups, 1, 1)],
        })
    }

    /// The position among the outer kept axes, the first total along the innermost, and the number of totals.
    fn locate(&self, group: usize) -> (usize, usize, usize) {
        let (line, at) = divide(group, self.groups_per_line);
        (line, at * self.group, self.group.min(self.kept.len - at * self.group))
    }

    /// The room for a group's totals, in whole cache lines.
    fn totals_bytes(&self) -> usize {
        (self.group * size_of::<u64>()).next_multiple_of(Buffer::ALIGN)
    }

    /// Combines one part of a group's values into `totals`.
    unsafe fn accumulate<T: Total>(
        &self,
        task: Task<'_>,
        group: usize,
        part: usize,
        totals: *mut T,
    ) -> Result<(), Fault> {
        let (line, first, rows) = self.locate(group);
        let positions = Split::exactly(self.reduced_outer.count() * self.reduced.len, self.parts).range(part);
        let (size, room) = (if self.in_vectors { 4 } else { 8 }, task.scratch.wrapping_add(self.totals_bytes()));
        for (outer, start, count) in runs(positions, self.reduced.len) {
            for (offset, count) in pieces(count, self.depth) {
                let operand = |at: usize| {
                    let offset_of_line = self.kept_outer.offset(at, line) + self.reduced_outer.offset(at, outer);
                    let (row, column) = (self.kept.strides[at], self.reduced.strides[at]);
                    Plane { start: task.operands[at].wrapping_offset(offset_of_line), row, column }
                        .shifted(first, start + offset)
                };
                // SAFETY: the block lies within the inputs, the scratch holds it, and `totals` has room for the group.
                unsafe {
                    let block = match self.direct {
                        Some(at) => operand(at),
                        None if self.along => {
                            let block = Plane::packed(room, count, size);
                            self.values.run(operand, block, rows, count).map(|()| block)?
                        }
                        None => {
                            let block = Plane::packed(room, rows, size);
                            self.values.run(|at| operand(at).transposed(), block, count, rows)?;
                            block.transposed()
                        }
                    };
                    match self.in_vectors {
                        true => fold_f32_rows(
                            self.isa,
                            self.kind,
                            block,
                            count,
                            std::slice::from_raw_parts_mut(totals.cast(), rows),
                        ),
                        false => fold_rows(self.kind, block, count, std::slice::from_raw_parts_mut(totals, rows)),
                    }
                }
            }
        }
        Ok(())
    }

    unsafe fn run_with<T: Total>(&self, task: Task<'_>) -> Result<(), Fault> {
        let part_totals = |unit: usize| task.shared.wrapping_add(unit * self.totals_bytes()).cast::<T>();
        for unit in self.splits[task.phase].range(task.index) {
            // SAFETY: the operands have this kernel's layouts. The scratch memory starts with room for a group's totals,
            // and the shared memory holds those of every part.
            unsafe {
                let totals = std::slice::from_raw_parts_mut(task.scratch.cast::<T>(), self.group);
                totals.fill(T::from_bits(self.identity));
                if task.phase == 1 {
                    let parts = Plane {
                        start: part_totals(unit * self.parts).cast(),
                        row: 8,
                        column: self.totals_bytes() as isize,
                    };
                    fold_rows(self.kind, parts, self.parts, totals);
                } else if self.parts > 1 {
                    self.accumulate(task, unit / self.parts, unit % self.parts, totals.as_mut_ptr())?;
                    part_totals(unit).copy_from_nonoverlapping(totals.as_ptr(), self.group);
                    continue;
                } else {
                    self.accumulate(task, unit, 0, totals.as_mut_ptr())?;
                }
                let ((line, first, count), output) = (self.locate(unit), self.kept.strides.len() - 1);
                let start = task.operands[output].wrapping_offset(self.kept_outer.offset(output, line));
                let to = Plane { start, row: 0, column: self.kept.strides[output] }.shifted(0, first);
                let from = Plane::packed(totals.as_mut_ptr().cast(), count, 8);
                for (column, count) in pieces(count, self.finish.lanes()) {
                    self.finish.run(|_| from.shifted(0, column), to.shifted(0, column), 1, count)?;
                }
            }
        }
        Ok(())
    }
}

// SAFETY: each task has groups, or partial totals, of its own.
unsafe impl Kernel for Reduce {
    fn phases(&self) -> usize {
        if self.parts > 1 { 2 } else { 1 }
    }

    fn tasks(&self, phase: usize) -> usize {
        self.splits[phase].tasks
    }

    fn scratch_bytes(&self) -> usize {
        self.totals_bytes() + if self.direct.is_some() { 0 } else { self.values.lanes() * 8 }
    }

    fn shared_bytes(&self) -> usize {
        if self.parts > 1 { ENOUGH_UNITS * self.totals_bytes() } else { 0 }
    }

    fn describe(&self) -> String {
        format!("reduce {} memory, {} at a time", if self.along { "along" } else { "across" }, self.group)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        // SAFETY: the operands have the layouts that this was built from, and the scratch memory the size that it asked for.
        with_total!(self.total, |T| unsafe { self.run_with::<T>(task) })
    }
}
