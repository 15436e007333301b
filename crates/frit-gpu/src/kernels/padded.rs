//! The tiles of `f16` in shared memory that cooperative matrices are loaded from.

use frit_ir::DType;

use super::context::Context;
use super::operand::Operand;
use super::packed::pairs;
use crate::lang::{Fragment, Lines, Memory, Value};

/// The elements of an access of 16 bytes.
pub const CHUNK: usize = 8;

/// Some lines of `f16` in shared memory. Each has a spare chunk, which puts eight neighbors in different banks.
#[derive(Clone, Copy)]
pub struct Padded<'k> {
    memory: Memory<'k>,
    lines: usize,
    chunks: usize,
}

/// A thread's chunks of a tile, on their way to shared memory: each with its place, its words, and whether it is real.
pub type Fetched<'k> = Vec<([Value<'k>; 2], Vec<Value<'k>>, Value<'k>)>;

impl<'k> Padded<'k> {
    pub fn bytes(lines: usize, length: usize) -> usize {
        lines * (length + CHUNK) * 2
    }

    pub fn new(cx: &Context<'k>, lines: usize, length: usize) -> Self {
        let memory = cx.k.shared(DType::U32, Self::bytes(lines, length) / 4).with_lanes(4);
        Self { memory, lines, chunks: length / CHUNK }
    }

    fn index(self, [line, chunk]: [Value<'k>; 2]) -> Value<'k> {
        line * (self.chunks + 1) + chunk
    }

    pub fn store(self, place: [Value<'k>; 2], words: &[Value<'k>]) {
        self.memory.store(self.index(place), words);
    }

    /// The fragment that starts at this element of a line.
    pub fn fragment(self, line: Value<'k>, at: usize, lines: Lines) -> Fragment {
        let k = line.builder();
        k.load_fragment((self.memory, self.index([line, k.index(at / CHUNK)])), lines, self.chunks + 1)
    }

    /// Starts reading a tile. `locate` gives the offset in `source` of an element of a line, and whether it is real or zero.
    pub fn fetch(
        self,
        source: &Operand<'_, 'k>,
        locate: impl Fn([Value<'k>; 2]) -> (Value<'k>, Value<'k>),
    ) -> Fetched<'k> {
        let (k, count) = (source.zero().builder(), self.lines * self.chunks);
        let chunk = |first: usize| {
            // Spare threads repeat the work of others.
            let number = if first + k.threads() <= count { k.thread() + first } else { (k.thread() + first) % count };
            let (line, chunk) = (number / self.chunks, number % self.chunks);
            if (source.memory.dtype(), source.memory.lanes()) == (DType::F16, CHUNK) {
                let (offset, is_real) = locate([line, chunk * CHUNK]);
                return ([line, chunk], source.memory.load_words(is_real.select(offset / CHUNK, 0)), is_real);
            }
            let read = |lane: usize| {
                let (offset, is_real) = locate([line, chunk * CHUNK + lane]);
                source
                    .load_or_first(offset, is_real)
                    .into_iter()
                    .map(move |value| is_real.select(value.cast(DType::F32), 0))
            };
            let values: Vec<_> = (0..CHUNK).step_by(source.lanes).flat_map(read).collect();
            ([line, chunk], pairs(&values, DType::F16), k.constant(true))
        };
        (0..count).step_by(k.threads()).map(chunk).collect()
    }

    pub fn put(self, fetched: Fetched<'k>) {
        for (place, words, is_real) in fetched {
            self.store(place, &Vec::from_iter(words.into_iter().map(|word| is_real.select(word, 0))));
        }
    }
}
