//! Tiles of keys or of values in shared memory, in a multistage pipeline that copies fill ahead of their use.

use std::ops::Range;

use frit_compiler::View;
use frit_ir::DType;

use super::Attention;
use crate::kernels::context::Context;
use crate::kernels::dividing;
use crate::kernels::operand::Operand;
use crate::lang::{STEP_BYTES, Swizzled, Value};

/// Some columns of all the stages, with a line for each key.
pub struct Panel<'k> {
    pub lines: Swizzled<'k>,
    pub columns: Range<usize>,
}

/// A head of any size, padded with zeros to whole steps and cut into panels that can be swizzled.
pub struct Panels<'a, 'k> {
    cx: &'a Context<'k>,
    attention: &'a Attention,
    source: Operand<'a, 'k>,
    /// The head's size before padding.
    head: usize,
    /// The keys of a stage.
    tile: usize,
    pub panels: Vec<Panel<'k>>,
}

/// A head's size, padded to whole steps of `dtype`.
pub fn padded(head: usize, dtype: DType) -> usize {
    head.next_multiple_of(STEP_BYTES / dtype.size())
}

/// `count` neighbors of a row from `column` on, with zeros where a column is not inside it.
pub fn read_padded<'k>(
    source: &Operand<'_, 'k>,
    locate: impl Fn(Value<'k>) -> Value<'k>,
    (column, count): (Value<'k>, usize),
    is_inside: impl Fn(Value<'k>) -> Value<'k>,
) -> Vec<Value<'k>> {
    let read = |column: Value<'k>| {
        let is_real = is_inside(column);
        source.load_or_first(locate(column), is_real).into_iter().map(move |value| is_real.select(value, 0))
    };
    (0..count).step_by(source.lanes).flat_map(|lane| read(column + lane)).collect()
}

impl<'a, 'k> Panels<'a, 'k> {
    /// `stages` tiles of `view`, as elements of `dtype`.
    pub fn new(
        cx: &'a Context<'k>,
        attention: &'a Attention,
        (view, head): (&View, usize),
        dtype: DType,
        [stages, tile]: [usize; 2],
    ) -> Self {
        let (mut panels, mut start) = (Vec::new(), 0);
        while start < padded(head, dtype) {
            let bytes = 1 << ((padded(head, dtype) - start) * dtype.size()).min(128).ilog2();
            let columns = start..start + bytes / dtype.size();
            start = columns.end;
            panels.push(Panel { lines: cx.k.swizzled(dtype, stages * tile, bytes), columns });
        }
        let source = cx.operand(view, dividing(&head.into(), 16 / dtype.size()));
        Self { cx, attention, source, head, tile, panels }
    }

    /// Starts to fill a stage with the tile from `first_key` on. Keys from `end` on are zero, and are not read.
    pub fn fetch(&self, batch: Value<'k>, [first_key, end]: [Value<'k>; 2], stage: Value<'k>) {
        let (cx, k, source) = (self.cx, self.cx.k, &self.source);
        for Panel { lines, columns } in &self.panels {
            let (lanes, chunks) = (lines.memory.lanes(), self.tile * lines.width);
            let is_copy = (source.memory.dtype(), source.memory.lanes()) == (lines.memory.dtype(), lanes);
            let runs_along_keys = source.view.strides[self.attention.outer] == 1;
            for start in (0..chunks).step_by(k.threads()) {
                let at = k.thread() + start;
                let (line, chunk) = match runs_along_keys {
                    true => (at % self.tile, at / self.tile),
                    false => (k.thread() / lines.width + start / lines.width, k.thread() % lines.width),
                };
                let (key, column) = (first_key + line, chunk * lanes + columns.start);
                let is_inside = |column: Value<'k>| {
                    let is_column = if columns.end <= self.head { k.constant(true) } else { column.lt(self.head) };
                    match self.attention.has_ranges() {
                        true => is_column & key.lt(end),
                        false => is_column & cx.is_inside(key, &self.attention.key_count, self.tile),
                    }
                };
                let locate = |column| source.locate(&self.attention.position([batch, key, column]));
                let place = lines.index(line, chunk) + stage * chunks;
                k.when(if start + k.threads() <= chunks { k.constant(true) } else { at.lt(chunks) }, || {
                    if is_copy {
                        let from = is_inside(column).select(locate(column) / lanes, 0);
                        k.copy((source.memory, from), (lines.memory, place), is_inside(column));
                    } else {
                        lines.memory.store(place, &read_padded(source, locate, (column, lanes), is_inside));
                    }
                });
            }
        }
    }
}
