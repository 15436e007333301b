//! What tiled matmuls are made of: their factors, tiles of those in shared memory, and a block of sums in registers.

use std::ops::Range;

use frit_compiler::View;
use frit_ir::{DType, Dim};

use super::context::Context;
use super::operand::Operand;
use super::windows::Sliding;
use super::{Lowering, dividing};
use crate::lang::{Builder, Memory, Value};

/// One side of a matmul: for each batch, lines (the rows or the columns of the result) that run along K.
#[derive(Clone)]
pub struct Factor {
    /// The axes of the batch, of the lines, and then of K. With a window, `[images, space.., batch, channels]`.
    pub view: View,
    /// The axes of the lines.
    pub line_axes: Range<usize>,
    /// With this, a line is a pixel of a convolution's result, and its depth is the taps and then the channels.
    pub window: Option<Sliding>,
}

impl Factor {
    /// A stack of matrices whose rows are the lines.
    pub fn rows_of(view: View) -> Self {
        Self { line_axes: view.rank() - 2..view.rank() - 1, view, window: None }
    }

    /// A stack of matrices whose columns are the lines.
    pub fn columns_of(view: &View) -> Self {
        let mut order: Vec<_> = (0..view.rank()).collect();
        order.swap(view.rank() - 2, view.rank() - 1);
        Self::rows_of(view.transpose(&order))
    }

    pub fn lines(&self) -> Dim {
        self.window.as_ref().map_or_else(|| Dim::product(&self.view.shape[self.line_axes.clone()]), Sliding::pixels)
    }

    /// Whether neighbors in memory are neighbors in depth, rather than in neighboring lines.
    pub fn runs_along_depth(&self) -> bool {
        self.view.strides[self.view.rank() - 1] == 1 || self.view.strides[self.line_axes.end - 1] != 1
    }

    /// The axis to read several elements along, and how many of them always belong together, up to `most`.
    pub fn run(&self, along_depth: bool, most: usize) -> (usize, usize) {
        let axis = if along_depth { self.view.rank() - 1 } else { self.line_axes.end - 1 };
        (axis, if along_depth || self.window.is_none() { dividing(&self.view.shape[axis], most) } else { 1 })
    }

    /// Where an element is in `operand`, which shows this factor's view, and whether it is there at all or is padding.
    pub fn locate<'k>(
        &self,
        cx: &Context<'k>,
        operand: &Operand<'_, 'k>,
        [batch, line, depth]: [Value<'k>; 3],
    ) -> (Value<'k>, Value<'k>) {
        let (Range { start, end }, rank) = (self.line_axes.clone(), self.view.rank());
        let Some(window) = &self.window else {
            return (operand.locate(&[(0..start, batch), (start..end, line), (end..rank, depth)]), cx.k.constant(true));
        };
        let [tap, channel] = cx.split(depth, [&Dim::product(&window.taps), &self.view.shape[rank - 1]]);
        let (mut position, is_inside) = window.source(cx, line, tap);
        position.extend([(end..end + 1, batch), (end + 1..rank, channel)]);
        (operand.locate(&position), is_inside)
    }
}

/// The elements between two depths of a tile of this many lines. The extra ones spread a line over the memory's banks.
pub fn pitch(lines: usize) -> usize {
    lines + 4
}

/// Copies tiles of a factor to shared memory, where each depth's lines are neighbors.
pub struct Stage<'a, 'k> {
    cx: &'a Context<'k>,
    factor: &'a Factor,
    operand: Operand<'a, 'k>,
    lines: usize,
    depth: usize,
}

/// A thread's share of a tile, on its way. Each access comes with whether it is real, or else stands for zeros.
pub type Fetched<'k> = Vec<(Vec<Value<'k>>, Value<'k>)>;

impl<'a, 'k> Stage<'a, 'k> {
    /// For tiles of this many lines and this depth, which hold at least an element for each thread.
    pub fn new(cx: &'a Context<'k>, factor: &'a Factor, lines: usize, depth: usize) -> Self {
        let (axis, lanes) = factor.run(factor.runs_along_depth(), (lines * depth / cx.k.threads()).min(4));
        Self { cx, factor, operand: cx.operand_along(&factor.view, axis, lanes), lines, depth }
    }

    /// The line and K in the tile of each of this thread's accesses.
    fn places(&self) -> impl Iterator<Item = (Value<'k>, Value<'k>)> {
        let (k, lanes, along_depth) = (self.cx.k, self.operand.lanes, self.factor.runs_along_depth());
        let run = if along_depth { self.depth } else { self.lines };
        (0..self.lines * self.depth).step_by(k.threads() * lanes).map(move |start| {
            let (near, far) = (k.thread() * lanes % run, k.thread() * lanes / run + start / run);
            if along_depth { (far, near) } else { (near, far) }
        })
    }

    /// Starts reading the tile at `[batch, line, depth]`. What is past the last line, or not before `end`, is zero.
    pub fn fetch(&self, [batch, first_line, first_depth]: [Value<'k>; 3], end: Value<'k>) -> Fetched<'k> {
        let fetch = |(line, depth): (Value<'k>, Value<'k>)| {
            let (line, depth) = (first_line + line, first_depth + depth);
            let (offset, is_real) = self.factor.locate(self.cx, &self.operand, [batch, line, depth]);
            let is_real = is_real & self.cx.is_inside(line, &self.factor.lines(), self.lines) & depth.lt(end);
            // A branch would make the thread wait for the value here. The buffer's first bytes are always there.
            (self.operand.load_or_first(offset, is_real), is_real)
        };
        self.places().map(fetch).collect()
    }

    /// Writes a tile to `tile`, from the element `start` on.
    pub fn put(&self, fetched: Fetched<'k>, tile: Memory<'k>, start: Value<'k>) {
        for ((values, is_real), (line, depth)) in fetched.into_iter().zip(self.places()) {
            let values: Vec<_> = values.into_iter().map(|value| is_real.select(value.cast(tile.dtype()), 0)).collect();
            let first = start + depth * pitch(self.lines) + line;
            if self.factor.runs_along_depth() {
                values.iter().enumerate().for_each(|(lane, &value)| tile.set(first + lane * pitch(self.lines), value));
            } else {
                tile.with_lanes(values.len()).store(first / values.len(), &values);
            }
        }
    }
}

/// How one side of a tile is shared between threads.
#[derive(Clone, Copy)]
pub struct Share<'k> {
    /// The lines of the tile.
    pub lines: usize,
    /// Those of each thread, in runs of up to four.
    pub own: usize,
    /// This thread's position along that side.
    pub thread: Value<'k>,
}

impl<'k> Share<'k> {
    /// The rows' and the columns' shares, each from its lines and those of a thread.
    pub fn both(k: &'k Builder, [rows, columns]: [(usize, usize); 2]) -> [Self; 2] {
        let across = columns.0 / columns.1;
        [(rows, k.thread() / across), (columns, k.thread() % across)].map(|((lines, own), thread)| Self {
            lines,
            own,
            thread,
        })
    }

    pub fn run(self) -> usize {
        self.own.min(4)
    }

    /// Which line of the tile this thread's line `own` is. Runs take turns, so a subgroup reads neighbors.
    pub fn line(self, own: usize) -> Value<'k> {
        self.thread * self.run() + (own / self.run() * (self.lines / self.own * self.run()) + own % self.run())
    }

    /// This thread's lines at one depth of the tile that starts at `start`.
    fn read(self, (tile, start): (Memory<'k>, Value<'k>), depth: usize) -> Vec<Value<'k>> {
        let (run, first) = (self.run(), start / self.run() + self.thread);
        let access = |at| first + (depth * pitch(self.lines) / run + at * (self.lines / self.own));
        (0..self.own / run).flat_map(|at| tile.with_lanes(run).load(access(at))).collect()
    }
}

/// Adds the product of two tiles of this depth to a thread's row-major block of sums.
pub fn multiply<'k>(sums: &mut [Value<'k>], shares: [Share<'k>; 2], tiles: [(Memory<'k>, Value<'k>); 2], depth: usize) {
    for depth in 0..depth {
        let [left, right] = [0, 1].map(|side| shares[side].read(tiles[side], depth));
        for (row, &left) in sums.chunks_mut(right.len()).zip(&left) {
            row.iter_mut().zip(&right).for_each(|(sum, &right)| *sum = left.fma(right, *sum));
        }
    }
}

impl Lowering<'_> {
    /// Whether this many elements of a four-byte type fit in a workgroup's shared memory.
    pub fn can_share(&self, elements: usize) -> bool {
        elements * DType::F32.size() <= self.capabilities.shared_bytes
    }
}
