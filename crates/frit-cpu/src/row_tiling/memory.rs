//! Proves that row tiles can't disturb each other, and finds the buffers that need never leave a thread.
//!
//! The memory plan lets a step's output reuse what an earlier step read last. That is safe after a barrier, but without
//! one a fast row tile could overwrite rows that a slow one has yet to read.

use std::ops::Range;

use frit_compiler::plan::Plan;
use frit_compiler::{BufferId, Home, Program};
use frit_ir::Sizes;
use frit_simd::Buffer;

/// How a step touches a buffer: `width` bytes at `offset`, and again every `stride` bytes for each further row.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub buffer: BufferId,
    pub offset: usize,
    pub width: usize,
    pub stride: usize,
    pub writes: bool,
}

impl Access {
    /// One access that covers both, if a row of either can only meet the same row of the other.
    fn joined(self, other: Self) -> Option<Self> {
        let offset = self.offset.min(other.offset);
        let width = (self.offset + self.width).max(other.offset + other.width) - offset;
        (self.stride == other.stride && width <= self.stride).then_some(Self { offset, width, ..self })
    }

    fn end(self, rows: usize) -> usize {
        self.offset + (rows - 1) * self.stride + self.width
    }
}

/// Buffers, each with an offset in bytes.
pub type Operands = Vec<(BufferId, usize)>;

/// Where a row tile finds an operand.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    /// At this offset among the row tiles in scratch memory.
    Scratch(usize),
    /// In its buffer, with this many bytes between rows.
    Outside { stride: usize },
}

pub struct Memory<'a> {
    program: &'a Program,
    lifetimes: &'a [Range<usize>],
    /// For each buffer in this segment's chunk of the arena, its offset there.
    offsets: Vec<Option<usize>>,
}

/// The buffers that live in scratch memory.
#[derive(Default)]
pub struct Slots {
    /// For each slot, the bytes of a row, and the step after the last that uses it so far.
    slots: Vec<(usize, usize)>,
    /// All that touches each buffer, and the buffer's slot.
    buffers: Vec<(Access, usize)>,
}

impl<'a> Memory<'a> {
    pub fn new(program: &'a Program, plan: &Plan, lifetimes: &'a [Range<usize>]) -> Self {
        let mut offsets = vec![None; program.buffers.len()];
        plan.offsets.iter().for_each(|&(buffer, offset)| offsets[buffer.0] = Some(offset));
        Self { program, lifetimes, offsets }
    }

    /// Places the buffers of the steps from `start` on, unless those that stay outside would let row tiles collide.
    pub fn arrange(&self, start: usize, rows: usize, steps: &[&[Access]]) -> Option<Slots> {
        let is_variable =
            |access: &Access| matches!(self.program.buffers[access.buffer.0].home, Home::Arena | Home::Output(_));
        let mut accesses: Vec<_> = steps.iter().copied().flatten().copied().filter(is_variable).collect();
        accesses.sort_by_key(|access| (self.lifetimes[access.buffer.0].start, access.buffer));

        let (mut slots, mut outside) = (Slots::default(), Vec::new());
        for uses in accesses.chunk_by(|a, b| a.buffer == b.buffer) {
            let lifetime = &self.lifetimes[uses[0].buffer.0];
            let is_passing = matches!(self.program.buffers[uses[0].buffer.0].home, Home::Arena)
                && start <= lifetime.start
                && lifetime.end <= start + steps.len();
            match uses.iter().try_fold(uses[0], |all, &access| all.joined(access)).filter(|_| is_passing) {
                Some(all) => slots.add(all, lifetime),
                None => outside.extend_from_slice(uses),
            }
        }
        let mut pairs = (0..outside.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
        (!pairs.any(|(a, b)| self.collide(outside[a], outside[b], rows))).then_some(slots)
    }

    /// Whether two buffers have no byte in common.
    pub fn are_apart(&self, a: BufferId, b: BufferId, sizes: &Sizes) -> bool {
        let [first, second] = [a, b].map(|id| &self.program.buffers[id.0]);
        if !matches!((&first.home, &second.home), (Home::Arena, Home::Arena)) || first.segment != second.segment {
            return a != b;
        }
        let extent = |id: BufferId| {
            let start = self.offsets[id.0]?;
            Some(start..start + self.program.buffers[id.0].padded_bytes(sizes).ok()?)
        };
        extent(a).zip(extent(b)).is_some_and(|(a, b)| a.end <= b.start || b.end <= a.start)
    }

    /// Whether one row of an access may write what a different row of the other touches.
    fn collide(&self, mut a: Access, mut b: Access, rows: usize) -> bool {
        let [first, second] = [a, b].map(|access| &self.program.buffers[access.buffer.0]);
        let share_a_chunk =
            matches!((&first.home, &second.home), (Home::Arena, Home::Arena)) && first.segment == second.segment;
        if !a.writes && !b.writes || a.buffer != b.buffer && !share_a_chunk {
            return false;
        }
        if a.buffer != b.buffer {
            // The offsets in an earlier segment's chunk are not at hand.
            let (Some(of_a), Some(of_b)) = (self.offsets[a.buffer.0], self.offsets[b.buffer.0]) else { return true };
            (a.offset, b.offset) = (a.offset + of_a, b.offset + of_b);
        }
        a.offset < b.end(rows) && b.offset < a.end(rows) && a.joined(b).is_none()
    }
}

impl Slots {
    /// Buffers must come in the order of their births.
    fn add(&mut self, all: Access, lifetime: &Range<usize>) {
        let free = self.slots.iter().position(|&(bytes, end)| bytes >= all.stride && end <= lifetime.start);
        let slot = free.unwrap_or_else(|| {
            self.slots.push((all.stride, 0));
            self.slots.len() - 1
        });
        self.slots[slot].1 = lifetime.end;
        self.buffers.push((all, slot));
    }

    /// The scratch memory that one row takes.
    pub fn row_bytes(&self) -> usize {
        self.slots.iter().map(|(bytes, _)| bytes).sum()
    }

    /// For row tiles of `height` rows: the place of every access, the buffers and offsets of those that are outside, and the
    /// bytes of scratch memory that the others take.
    pub fn places(&self, steps: &[&[Access]], height: usize) -> (Vec<Vec<Place>>, Operands, usize) {
        let start = |slot: usize| {
            self.slots[..slot].iter().map(|(bytes, _)| (bytes * height).next_multiple_of(Buffer::ALIGN)).sum::<usize>()
        };
        let mut outside = Vec::new();
        let mut place = |access: &Access| match self.buffers.iter().find(|(all, _)| all.buffer == access.buffer) {
            Some(&(all, slot)) => Place::Scratch(start(slot) + access.offset - all.offset),
            None => {
                outside.push((access.buffer, access.offset));
                Place::Outside { stride: access.stride }
            }
        };
        let places = steps.iter().map(|step| step.iter().map(&mut place).collect()).collect();
        (places, outside, start(self.slots.len()))
    }
}
