//! The key ranges of queries, which are how a kernel knows causal masks, sliding windows and a KV cache's length.

use frit_ir::DType;

use super::Attention;
use crate::kernels::context::Context;
use crate::kernels::operand::Operand;
use crate::kernels::team::Exchange;
use crate::lang::Value;

/// Some neighboring keys.
#[derive(Clone, Copy)]
pub struct Keys<'k> {
    pub start: Value<'k>,
    pub end: Value<'k>,
}

/// The keys that a tile of queries sees.
#[derive(Clone, Copy)]
pub struct Span<'k> {
    /// From the first to the last that any query sees.
    pub any: Keys<'k>,
    /// Those that all see. They may end before they start.
    pub all: Keys<'k>,
}

/// Reads the starts and the ends.
pub struct Ranges<'a, 'k> {
    cx: &'a Context<'k>,
    attention: &'a Attention,
    bounds: [Option<Operand<'a, 'k>>; 2],
}

impl<'k> Keys<'k> {
    pub fn contains(self, key: Value<'k>) -> Value<'k> {
        key.ge(self.start) & key.lt(self.end)
    }
}

impl<'a, 'k> Ranges<'a, 'k> {
    pub fn new(cx: &'a Context<'k>, attention: &'a Attention) -> Self {
        let bounds = attention.bounds.each_ref().map(|view| view.as_ref().map(|view| cx.operand(view, 1)));
        Self { cx, attention, bounds }
    }

    /// The keys that a query sees, which exist whatever its bounds hold. A query past the last stands for the last.
    pub fn of_query(&self, batch: Value<'k>, row: Value<'k>) -> Keys<'k> {
        let (cx, attention) = (self.cx, self.attention);
        let read = |bounds: &Operand<'_, 'k>, most: Value<'k>| {
            let position = attention.position([batch, row.min(cx.divisor(&attention.rows) - 1), cx.k.index(0)]);
            bounds.read(&position)[0].max(0).cast(DType::U32).min(most)
        };
        let count = cx.size(&attention.key_count);
        let end = self.bounds[1].as_ref().map_or(count, |ends| read(ends, count));
        Keys { start: self.bounds[0].as_ref().map_or(cx.k.index(0), |starts| read(starts, end)), end }
    }

    /// What `count` queries see. Each `sharing` threads, which can shuffle, read all their bounds, so the workgroup
    /// agrees without a barrier.
    pub fn of_tile(&self, batch: Value<'k>, first_row: Value<'k>, count: usize, sharing: usize) -> Span<'k> {
        let (k, first) = (self.cx.k, self.of_query(batch, first_row));
        if self.bounds.iter().flatten().all(|bounds| bounds.view.strides[self.attention.outer] == 0) {
            return Span { any: first, all: first };
        }
        let [any, all] = [(); 2].map(|()| [first.start, first.end].map(|bound| k.variable(bound)));
        k.repeat(0, count, sharing, |row| {
            let Keys { start, end } = self.of_query(batch, first_row + row + k.thread() % sharing);
            any[0].set(any[0].get().min(start));
            any[1].set(any[1].get().max(end));
            all[0].set(all[0].get().max(start));
            all[1].set(all[1].get().min(end));
        });
        let exchange = Exchange::new(self.cx, sharing, 1);
        let lowest = exchange.reduce(vec![any[0].get(), all[1].get()], Value::min);
        let highest = exchange.reduce(vec![any[1].get(), all[0].get()], Value::max);
        Span { any: Keys { start: lowest[0], end: highest[0] }, all: Keys { start: highest[1], end: lowest[1] } }
    }
}
