//! Finds or computes the messages of a window of entries.
//!
//! Most messages are a table's row, perhaps times a weight. Those are read where they lie, through a list of addresses.
//! Any other expression is computed for one window at a time, into memory that stays in the cache.

use std::ops::Range;

use frit_ir::{Binary, DType, Instr, Message, Result};

use crate::axes::{Axes, pieces};
use crate::cache::l2_bytes;
use crate::interpreter::Program;
use crate::microkernel::Scattered;
use crate::moves::IndexReader;
use crate::plane::{self, Plane, with_word};
use crate::simd::prefetch;
use crate::{Fault, Isa, Layout};

/// The most entries in a window.
const WINDOW: usize = 256;
/// The most entries that are prefetched ahead. Lists of addresses run this far past their window.
pub(super) const MOST_AHEAD: usize = 32;
/// The length of a list of addresses.
const LIST: usize = WINDOW + MOST_AHEAD;
/// The values in a window of computed messages, unless one message is longer.
const COMPUTED_VALUES: usize = 4 << 10;
/// The bytes to have on their way from memory, which is about as many as a core can wait for.
const BYTES_AHEAD: usize = 4 << 10;

/// A [`Message`] and its inputs, which may have any strides.
#[derive(Clone, Copy, Debug)]
pub struct MessageSpec<'a> {
    /// What each entry contributes, in `f32`.
    pub message: &'a Message,
    /// The type of each input.
    pub dtypes: &'a [DType],
    /// The layout of each input.
    pub inputs: &'a [Layout],
}

/// How a kernel consumes messages, which decides the ones that it can read in place.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Use {
    /// As a vector times a number. The columns are as many trailing axes as join up.
    Scaled,
    /// As a product of two vectors. The columns are the last axis.
    Dotted,
}

#[derive(Debug)]
struct Operand {
    /// Its position among the message's inputs.
    input: usize,
    /// How to read its indices, and the bytes between them.
    indices: Option<(IndexReader, isize)>,
    row_stride: isize,
    column_stride: isize,
    size: usize,
}

#[derive(Debug)]
enum Form {
    /// An operand with contiguous columns, and perhaps another that it is multiplied by.
    InPlace(usize, Option<usize>),
    Computed(Program),
}

/// All entries' messages, each seen as groups of columns.
#[derive(Debug)]
pub(super) struct Messages {
    pub isa: Isa,
    pub entries: usize,
    pub groups: usize,
    pub columns: usize,
    /// How many entries ahead to prefetch.
    pub ahead: usize,
    pub input_count: usize,
    group_axes: Axes,
    operands: Vec<Operand>,
    form: Form,
    capacity: usize,
}

/// The addresses of some messages. Both lists can be read [`MOST_AHEAD`] places past the last one.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub values: *const *const u8,
    /// Null, or what to multiply the values by.
    pub factors: *const *const u8,
    /// Whether each message is a dense run of `f32`, whatever the layout of the operands.
    pub dense: bool,
}

impl Messages {
    pub fn new(isa: Isa, MessageSpec { message, dtypes, inputs }: MessageSpec<'_>, usage: Use) -> Result<Self> {
        let mut shape = vec![1; inputs[0].rank()];
        let (mut views, mut operands) = (Vec::new(), Vec::new());
        for (input, at) in message.operands() {
            let (mut view, size) = (inputs[input].clone(), dtypes[input].size());
            view.strides
                .iter_mut()
                .zip(&view.shape)
                .filter(|(_, length)| **length == 1)
                .for_each(|(stride, _)| *stride = 0);
            let indices = at.map(|at| {
                let bound = std::mem::replace(&mut view.shape[0], inputs[at].shape[0]);
                let stride = if view.shape[0] == 1 { 0 } else { inputs[at].strides[0] * dtypes[at].size() as isize };
                (IndexReader::new(dtypes[at], bound), stride)
            });
            shape
                .iter_mut()
                .zip(&view.shape)
                .filter(|(_, length)| **length != 1)
                .for_each(|(joint, &length)| *joint = length);
            let row_stride = view.strides[0] * size as isize;
            operands.push(Operand { input, indices, row_stride, column_stride: 0, size });
            views.push((view, size));
        }
        let views: Vec<_> = views.iter().map(|(view, size)| (view, *size)).collect();
        let last = shape.len() - 1;
        let mut group_axes = Axes::new(&shape, &views, |axis| axis > 0 && (usage == Use::Scaled || axis < last));
        let columns = match usage {
            Use::Scaled => group_axes.take(None),
            Use::Dotted => Axes::new(&shape, &views, |axis| axis == last).take(None),
        };
        operands.iter_mut().zip(&columns.strides).for_each(|(operand, &stride)| operand.column_stride = stride);
        let (groups, columns) = (group_axes.count(), columns.len);

        let has_stride = |at: usize, stride| columns == 1 || operands[at].column_stride == stride;
        let pairs_up = |a, b| has_stride(a, 4) && has_stride(b, if usage == Use::Scaled { 0 } else { 4 });
        let form = match *message.expr.instrs() {
            [(Instr::Arg(a), _)] if has_stride(a, 4) => Some(Form::InPlace(a, None)),
            [(Instr::Arg(a), _), (Instr::Arg(b), _), (Instr::Binary(Binary::Mul, ..), _)] => {
                [(a, b), (b, a)].into_iter().find(|&(a, b)| pairs_up(a, b)).map(|(a, b)| Form::InPlace(a, Some(b)))
            }
            _ => None,
        };
        let form = form.map_or_else(|| Program::new(isa, &message.expr).map(Form::Computed), Ok)?;
        let width = groups.saturating_mul(columns).max(1);
        let capacity = if let Form::Computed(_) = form { (COMPUTED_VALUES / width).clamp(1, WINDOW) } else { WINDOW };
        let ahead = (BYTES_AHEAD / size_of::<f32>() / width).clamp(2, MOST_AHEAD);
        let (entries, input_count) = (shape[0], inputs.len());
        Ok(Self { isa, entries, groups, columns, ahead, input_count, group_axes, operands, form, capacity })
    }

    /// The values in one message.
    pub fn width(&self) -> usize {
        self.groups * self.columns
    }

    /// The work for one entry, where copying an element counts as one.
    pub fn cost(&self) -> usize {
        let each = if let Form::Computed(program) = &self.form { program.cost() + self.operands.len() } else { 1 };
        self.width().saturating_mul(each).saturating_add(16)
    }

    pub fn describe(&self) -> &'static str {
        match self.form {
            Form::InPlace(_, None) => "rows read in place",
            Form::InPlace(_, Some(_)) => "products read in place",
            Form::Computed(_) => "messages computed in the cache",
        }
    }

    /// The bytes of the lists of addresses, of one staged operand, and of the computed messages.
    fn scratch_parts(&self) -> [usize; 3] {
        let lists = (self.operands.len() + 1) * LIST * size_of::<usize>();
        let Form::Computed(program) = &self.form else { return [lists, 0, 0] };
        [lists, program.lanes() * size_of::<u64>(), self.capacity * self.width() * size_of::<f32>()]
            .map(|bytes| bytes.next_multiple_of(64))
    }

    /// The scratch memory of a [`Window`], in whole cache lines.
    pub fn scratch_bytes(&self) -> usize {
        let [lists, stage, computed] = self.scratch_parts();
        lists + self.operands.len() * stage + computed
    }

    /// The bytes from the addresses in `terms` to one group of the values, and to one of the factors.
    #[inline(always)]
    pub fn group_offsets(&self, terms: &Terms, group: usize) -> (isize, isize) {
        match self.form {
            _ if group == 0 => (0, 0),
            Form::InPlace(values, factors) if !terms.dense => {
                (self.group_axes.offset(values, group), factors.map_or(0, |at| self.group_axes.offset(at, group)))
            }
            _ => ((group * self.columns * size_of::<f32>()) as isize, 0),
        }
    }
}

/// One task's view of the messages, which moves along the entries.
pub(super) struct Window<'a> {
    messages: &'a Messages,
    inputs: &'a [*mut u8],
    scratch: *mut u8,
    /// The entries that [`Window::terms`] lists.
    pub entries: Range<usize>,
}

impl<'a> Window<'a> {
    /// # Safety
    /// `inputs` must point at the message's inputs, and `scratch` at [`Messages::scratch_bytes`] for this window alone.
    pub unsafe fn new(messages: &'a Messages, inputs: &'a [*mut u8], scratch: *mut u8) -> Self {
        Self { messages, inputs, scratch, entries: 0..0 }
    }

    /// The addresses of an operand's rows. The list after the last operand's is that of the computed messages.
    fn list(&self, operand: usize) -> *mut *const u8 {
        self.scratch.cast::<*const u8>().wrapping_add(operand * LIST)
    }

    pub fn terms(&self) -> Terms {
        match self.messages.form {
            Form::InPlace(values, factors) => {
                let factors = factors.map_or(std::ptr::null_mut(), |at| self.list(at));
                Terms { values: self.list(values), factors, dense: false }
            }
            Form::Computed(_) => {
                Terms { values: self.list(self.messages.operands.len()), factors: std::ptr::null(), dense: true }
            }
        }
    }

    /// Lists the rows that the messages of `entries` will gather, as far as they fit.
    pub fn list_rows(&self, entries: Range<usize>, list: &mut Scattered<'_>) {
        for operand in &self.messages.operands {
            let (row_stride, bytes) = (operand.row_stride, self.messages.columns * operand.size);
            let is_dense = operand.column_stride == operand.size as isize;
            // A table that fits in the cache is there already.
            let is_far =
                |(reader, _): &(IndexReader, isize)| is_dense && reader.bound.saturating_mul(bytes) > l2_bytes();
            let Some((reader, stride)) = operand.indices.filter(is_far) else { continue };
            let start = |entry: usize| {
                // SAFETY: each entry has an index. One that is out of range is reported when its turn comes.
                let row = unsafe { reader.read(self.inputs[operand.input + 1].offset(entry as isize * stride)) };
                self.inputs[operand.input].wrapping_offset(row.unwrap_or(0) as isize * row_stride).cast_const()
            };
            list.add((entries.start..entries.end.min(self.messages.entries)).map(start), bytes);
        }
    }

    /// Moves to the start of `wanted`, and covers as much of it as fits.
    pub fn load(&mut self, wanted: Range<usize>) -> Result<(), Fault> {
        let Messages { entries, capacity, ahead, .. } = *self.messages;
        let covered = wanted.start..wanted.end.min(wanted.start + capacity).min(entries);
        let listed = covered.start..entries.min(covered.end + ahead);
        for (position, operand) in self.messages.operands.iter().enumerate() {
            // SAFETY: a list has room for a window and the entries ahead of it.
            let list = unsafe { std::slice::from_raw_parts_mut(self.list(position), covered.len() + ahead) };
            let row = |row: usize| self.inputs[operand.input].wrapping_offset(row as isize * operand.row_stride);
            let places = list.iter_mut().zip(listed.clone());
            match operand.indices {
                None => places.for_each(|(place, entry)| *place = row(entry)),
                Some((reader, stride)) => {
                    let indices = self.inputs[operand.input + 1];
                    for (place, entry) in places {
                        // SAFETY: each entry has an index.
                        *place = row(unsafe { reader.read(indices.offset(entry as isize * stride)) }?);
                    }
                }
            }
            list[listed.len()..].fill(self.scratch);
        }
        self.entries = covered;
        match &self.messages.form {
            // SAFETY: the lists have just been filled with checked addresses.
            Form::Computed(program) => unsafe { self.compute(program) },
            Form::InPlace(..) => Ok(()),
        }
    }

    /// # Safety
    /// The operands' lists must be those of the window's entries.
    unsafe fn compute(&self, program: &Program) -> Result<(), Fault> {
        let Messages { groups, columns, ahead, ref operands, ref group_axes, .. } = *self.messages;
        let [lists, stage_bytes, _] = self.messages.scratch_parts();
        let stage = |position: usize| self.scratch.wrapping_add(lists + position * stage_bytes);
        let (count, out) = (self.entries.len(), Plane::packed(stage(operands.len()), self.messages.width(), 4));
        // SAFETY: the list has room for a window and the entries ahead of it.
        (0..count + ahead).for_each(|at| unsafe { self.list(operands.len()).add(at).write(out.at(at, 0)) });
        if columns == 0 {
            return Ok(());
        }
        let (height, width) = program.block_shape(count, columns);
        for (first, rows) in pieces(count, height) {
            for group in 0..groups {
                for (column, length) in pieces(columns, width) {
                    // The program asks for each operand once, just before it reads it.
                    let plane = |position: usize| {
                        let offset =
                            group_axes.offset(position, group) + column as isize * operands[position].column_stride;
                        // SAFETY: the block lies within the window, and a stage holds any block.
                        unsafe { self.block(position, first..first + rows, offset, length, stage(position)) }
                    };
                    // SAFETY: the operands' lists are those of the window's entries, and the window has room for their messages.
                    unsafe { program.run(plane, out.shifted(first, group * columns + column), rows, length)? };
                }
            }
        }
        Ok(())
    }

    /// Some columns of an operand, from `offset` bytes into its rows. Those of a gathered one are copied to `stage`.
    ///
    /// # Safety
    /// The rows and columns must exist, and `stage` must have room for them.
    unsafe fn block(
        &self,
        position: usize,
        rows: Range<usize>,
        offset: isize,
        columns: usize,
        stage: *mut u8,
    ) -> Plane {
        let Operand { indices, row_stride, column_stride, size, .. } = self.messages.operands[position];
        // SAFETY: the list is that of the window's entries, and runs ahead of it.
        unsafe {
            let address = |row: usize| self.list(position).add(row).read().wrapping_offset(offset).cast_mut();
            let source = |row: usize| Plane { start: address(row), row: row_stride, column: column_stride };
            if indices.is_none() {
                return source(rows.start);
            }
            let columns = if column_stride == 0 { 1 } else { columns };
            let staged = Plane::packed(stage, columns, size);
            for (at, row) in rows.enumerate() {
                let next = address(row + self.messages.ahead);
                (0..columns * size).step_by(64).for_each(|byte| prefetch(next.wrapping_add(byte)));
                match columns {
                    1 => with_word!(size, |Word| stage
                        .cast::<Word>()
                        .add(at)
                        .write(address(row).cast::<Word>().read_unaligned())),
                    _ => plane::copy(self.messages.isa, size, source(row), staged.shifted(at, 0), 1, columns),
                }
            }
            staged.repeating(false, column_stride == 0)
        }
    }
}
