//! SpMM and its relatives: combines the messages of each row, with the work divided by entries rather than by rows.
//!
//! The entries are cut into *pieces* at fixed positions. A first phase checks the offsets, and combines each piece that
//! lies wholly within one row, so all threads share a row with very many entries. The second phase gives each task rows
//! of about equal cost, and takes those pieces' results in place of their messages. Nothing in the order of a sum
//! depends on the tasks.

use std::ops::Range;

use frit_ir::{DType, Reduction, Result, ensure};

use super::fold::{Segment, fold};
use super::messages::{MOST_AHEAD, MessageSpec, Messages, Terms, Use, Window};
use super::offsets::Offsets;
use crate::axes::{Split, pieces};
use crate::microkernel::Scattered;
use crate::{Block, Epilogue, Fault, Isa, Kernel, Layout, Task};

/// The entries in a piece.
pub(super) const PIECE: usize = 2048;
/// The segments that are folded in one call.
const BATCH: usize = 64;
/// The work that pays for a task, in copied elements.
const GRAIN: usize = 64 << 10;
/// Rows are dealt by an estimate of their cost, so there are spare tasks to even out its errors.
const TASKS_PER_THREAD: usize = 32;
/// The results that the epilogue takes at once, while they are in the first-level cache.
const BLOCK_VALUES: usize = 4 << 10;

/// What [`Aggregate`] and [`AggregateMatMul`](super::AggregateMatMul) share.
#[derive(Debug)]
pub(super) struct Rows {
    pub messages: Messages,
    kind: Reduction,
    offsets: Offsets,
    /// The work for one row beside that for its entries, counted in entries.
    row_cost: usize,
    /// The tasks of each phase.
    pub tasks: [usize; 2],
}

impl Rows {
    /// `extra_cost` is the work that follows for each row, in copied elements.
    pub fn new(
        messages: Messages,
        kind: Reduction,
        offsets: DType,
        rows: usize,
        extra_cost: usize,
        threads: usize,
    ) -> Result<Self> {
        ensure!(kind != Reduction::Product, Unsupported, "an aggregation can't multiply its messages");
        let (entries, row_cost) = (messages.entries, 1 + extra_cost / messages.cost());
        let work = rows.saturating_mul(row_cost).saturating_add(entries).saturating_mul(messages.cost());
        let tasks = if threads > 1 { (work / GRAIN).clamp(1, threads * TASKS_PER_THREAD) } else { 1 };
        let tasks = [tasks.min(entries / PIECE + rows / GRAIN).max(1), tasks.min(rows.div_ceil(messages.isa.mr()))];
        Ok(Self { messages, kind, offsets: Offsets::new(offsets, rows, entries), row_cost, tasks })
    }

    pub fn count(&self) -> usize {
        self.offsets.rows
    }

    /// The memory for the pieces' results, in whole cache lines.
    pub fn shared_bytes(&self) -> usize {
        (self.offsets.entries / PIECE).saturating_mul(self.messages.width().div_ceil(16)).saturating_mul(64)
    }

    pub fn describe(&self) -> String {
        format!("{} {}, balanced by entries", self.messages.isa, self.messages.describe())
    }
}

/// One task's walk along the rows.
pub(super) struct Walk<'a> {
    rows: &'a Rows,
    offsets: *const u8,
    window: Window<'a>,
    piece_results: *mut f32,
    /// Where the task's entries end.
    end: usize,
    pending: [Segment; BATCH],
    pending_count: usize,
}

impl<'a> Walk<'a> {
    /// # Safety
    /// `inputs` must start with the offsets and the message's inputs. The task's scratch memory must start with
    /// [`Messages::scratch_bytes`], and its shared memory with [`Rows::shared_bytes`]. The walk's methods are for that
    /// task's phase and index.
    pub unsafe fn new(rows: &'a Rows, inputs: &'a [*mut u8], task: &Task<'_>) -> Self {
        // SAFETY: the message's inputs follow the offsets, and the scratch memory starts with room for a window.
        let window = unsafe { Window::new(&rows.messages, &inputs[1..], task.scratch) };
        let pending = [Segment { out: std::ptr::null_mut(), start: 0, end: 0, resumes: false, divisor: 1.0 }; BATCH];
        Self { rows, offsets: inputs[0], window, piece_results: task.shared.cast(), end: 0, pending, pending_count: 0 }
    }

    fn offset(&self, row: usize) -> usize {
        // SAFETY: the promise of `new`.
        unsafe { self.rows.offsets.get(self.offsets, row.min(self.rows.offsets.rows)) }
    }

    fn search(&self, reached: impl Fn(usize, usize) -> bool) -> usize {
        // SAFETY: the promise of `new`.
        unsafe { self.rows.offsets.search(self.offsets, reached) }
    }

    fn piece_result(&self, piece: usize) -> *mut f32 {
        self.piece_results.wrapping_add(piece * self.rows.messages.width().next_multiple_of(16))
    }

    /// A task of the first phase.
    pub fn prepare(&mut self, task: usize) -> Result<(), Fault> {
        let (offsets, tasks) = (self.rows.offsets, self.rows.tasks[0]);
        // SAFETY: the promise of `new`.
        unsafe { offsets.check(self.offsets, Split::exactly(offsets.rows + 1, tasks).range(task))? };
        // Long rows are often neighbors, so the pieces are dealt like cards.
        for piece in (task..offsets.entries / PIECE).step_by(tasks) {
            let entries = piece * PIECE..(piece + 1) * PIECE;
            if self.offset(self.search(|_, offset| offset > entries.start)) >= entries.end {
                self.end = entries.end;
                self.add(entries, self.piece_result(piece), false, 1.0)?;
            }
        }
        self.flush();
        Ok(())
    }

    /// The rows of a task of the second phase.
    pub fn share(&mut self, task: usize) -> Range<usize> {
        let Rows { offsets, row_cost, tasks: [_, tasks], .. } = *self.rows;
        let cost = |row: usize, offset: usize| row as u128 * row_cost as u128 + offset as u128;
        let boundary = |task: usize| {
            let wanted = cost(offsets.rows, offsets.entries) * task as u128 / tasks as u128;
            self.search(|row, offset| cost(row, offset) >= wanted)
                .next_multiple_of(self.rows.messages.isa.mr())
                .min(offsets.rows)
        };
        let share = boundary(task)..boundary(task + 1);
        self.end = self.offset(share.end);
        share
    }

    /// Lists what some rows will gather.
    pub fn list_gathered(&self, rows: Range<usize>, list: &mut Scattered<'_>) {
        self.window.list_rows(self.offset(rows.start)..self.offset(rows.end), list);
    }

    /// Writes the results of some of the task's rows, `stride` elements apart.
    ///
    /// # Safety
    /// The rows must be among those of [`Walk::share`], and their results writable.
    pub unsafe fn combine(&mut self, rows: Range<usize>, mut out: *mut f32, stride: isize) -> Result<(), Fault> {
        for row in rows {
            let entries = self.offset(row)..self.offset(row + 1);
            let divisor = if self.rows.kind == Reduction::Mean { entries.len().max(1) as f32 } else { 1.0 };
            let whole = entries.start.div_ceil(PIECE)..entries.end / PIECE;
            if whole.is_empty() {
                self.add(entries, out, false, divisor)?;
            } else {
                self.add(entries.start..whole.start * PIECE, out, false, 1.0)?;
                self.add_pieces(whole.clone(), out);
                self.add(whole.end * PIECE..entries.end, out, true, divisor)?;
            }
            out = out.wrapping_offset(stride);
        }
        self.flush();
        Ok(())
    }

    /// Queues the messages of `entries` to be combined in `out`.
    #[inline]
    fn add(&mut self, mut entries: Range<usize>, out: *mut f32, mut resumes: bool, divisor: f32) -> Result<(), Fault> {
        loop {
            if !entries.is_empty() && !self.window.entries.contains(&entries.start) {
                self.flush();
                self.window.load(entries.start..self.end.max(entries.end))?;
            }
            if self.pending_count == BATCH {
                self.flush();
            }
            let start = entries.start.saturating_sub(self.window.entries.start);
            let count = entries.len().min(self.window.entries.len().saturating_sub(start));
            entries.start += count;
            let divisor = if entries.is_empty() { divisor } else { 1.0 };
            self.pending[self.pending_count] = Segment { out, start, end: start + count, resumes, divisor };
            self.pending_count += 1;
            if entries.is_empty() {
                return Ok(());
            }
            resumes = true;
        }
    }

    /// Combines the results of some pieces with what `out` holds.
    #[cold]
    fn add_pieces(&mut self, whole: Range<usize>, out: *mut f32) {
        self.flush();
        for (first, end) in pieces(whole.len(), BATCH) {
            let list: [*const u8; BATCH + MOST_AHEAD] =
                std::array::from_fn(|at| self.piece_result(whole.start + first + at).cast_const().cast());
            let terms = Terms { values: list.as_ptr(), factors: std::ptr::null(), dense: true };
            let segment = Segment { out, start: 0, end, resumes: true, divisor: 1.0 };
            // SAFETY: the first phase wrote these pieces' results.
            unsafe { fold(&self.rows.messages, self.rows.kind, terms, &[segment]) };
        }
    }

    fn flush(&mut self) {
        let pending = &self.pending[..std::mem::take(&mut self.pending_count)];
        // SAFETY: the segments were queued since the window last moved, for results that this task may write.
        unsafe { fold(&self.rows.messages, self.rows.kind, self.window.terms(), pending) };
    }
}

/// `out[row] = epilogue(the row's messages, combined)`.
#[derive(Debug)]
pub struct Aggregate {
    rows: Rows,
    epilogue: Epilogue,
    /// The elements between the output's rows.
    stride: isize,
    /// The length of the output's last axis, unless that is the one of the rows.
    last_axis: Option<usize>,
}

impl Aggregate {
    /// The operands are the dense offsets, the message's inputs, those of the epilogue, and the `f32` output. That is
    /// dense, or a matrix with dense rows.
    ///
    /// # Errors
    /// When `kind` is the product, or the message keeps too many values alive.
    pub fn new(
        isa: Isa,
        kind: Reduction,
        offsets: DType,
        message: MessageSpec<'_>,
        out: &Layout,
        epilogue: Epilogue,
        threads: usize,
    ) -> Result<Self> {
        let messages = Messages::new(isa, message, Use::Scaled)?;
        let width = messages.width();
        let rows = Rows::new(messages, kind, offsets, out.shape[0], width * epilogue.cost(), threads)?;
        let stride = if out.rank() == 2 { out.strides[0] } else { width as isize };
        Ok(Self { rows, epilogue, stride, last_axis: out.shape[1..].last().copied() })
    }

    /// Some rows of results, as the epilogue counts them.
    fn block(&self, values: *mut f32, first: usize, count: usize) -> Block {
        let Some(columns) = self.last_axis else {
            return Block { values, stride: 0, row: 0, column: first, rows: 1, columns: count };
        };
        let lines = self.rows.messages.width() / columns;
        let stride = if lines == 1 { self.stride } else { columns as isize };
        Block { values, stride, row: first * lines, column: 0, rows: count * lines, columns }
    }
}

// SAFETY: each task has rows or pieces of its own, and checks its offsets and indices.
unsafe impl Kernel for Aggregate {
    fn phases(&self) -> usize {
        2
    }

    fn tasks(&self, phase: usize) -> usize {
        if self.rows.messages.width() == 0 { 0 } else { self.rows.tasks[phase] }
    }

    fn scratch_bytes(&self) -> usize {
        self.rows.messages.scratch_bytes()
    }

    fn shared_bytes(&self) -> usize {
        self.rows.shared_bytes()
    }

    fn describe(&self) -> String {
        self.rows.describe()
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (inputs, rest) = task.operands.split_at(1 + self.rows.messages.input_count);
        let (operands, out) = rest.split_at(rest.len() - 1);
        // SAFETY: the operands have this kernel's layouts, the memory has its sizes, and no other task has these rows.
        unsafe {
            let mut walk = Walk::new(&self.rows, inputs, &task);
            if task.phase == 0 {
                return walk.prepare(task.index);
            }
            let share = walk.share(task.index);
            for (first, count) in pieces(share.len(), BLOCK_VALUES.div_ceil(self.rows.messages.width())) {
                let first = share.start + first;
                let values = out[0].cast::<f32>().offset(first as isize * self.stride);
                walk.combine(first..first + count, values, self.stride)?;
                self.epilogue.apply(operands, self.block(values, first, count));
            }
        }
        Ok(())
    }
}
