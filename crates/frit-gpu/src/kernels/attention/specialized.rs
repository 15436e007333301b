//! Flash attention in Hopper's own way (Shah and others, "FlashAttention-3", 2024). Each SM keeps one workgroup, which goes
//! through many tiles of queries. A producer fetches by bulk copies, and the consumers, which have 64 queries each, take
//! turns on the tensor cores, so that the exponentials of one hide behind the matmuls of another.

use frit_compiler::View;
use frit_ir::{DType, Dim, Result};

use super::flash::Plan;
use super::matrices::Method;
use super::panels::{Panel, padded};
use super::ranges::Ranges;
use super::rounds::{Supply, Thread};
use super::{Attention, Split};
use crate::kernels::Lowering;
use crate::kernels::context::Context;
use crate::kernels::producer::{self, BARRIER_BYTES, Multistage, Source, Turns};
use crate::lang::{Builder, LINE_BYTES, MOST_AXES, STEP_BYTES, Tiling, Value, Variable, WARP, WideLeft};

/// The elements of a line.
const LINE: usize = LINE_BYTES / 2;

const MOST_STAGES: usize = 4;

/// The queries, the keys or the values, as bulk copies read them.
struct Operand {
    source: Source,
    /// The batch axes that it is not broadcast along.
    axes: Vec<usize>,
    head: usize,
}

/// An operand's tiles in shared memory.
struct Tiles<'k> {
    pipeline: Multistage<'k>,
    panels: Vec<Panel<'k>>,
    /// Those of a tile.
    lines: usize,
    /// The number of this thread's next tile.
    next: Variable<'k>,
}

pub struct Specialized<'a> {
    attention: &'a Attention,
    plan: Plan,
    operands: [Operand; 3],
}

impl Operand {
    fn new(l: &Lowering<'_>, view: &View, head: usize, dtype: DType) -> Option<Self> {
        let outer = view.rank() - 2;
        let axes: Vec<_> = (0..outer).filter(|&axis| view.shape[axis] != 1 && view.strides[axis] != 0).collect();
        let kept = |dims: &[Dim]| axes.iter().map(|&axis| &dims[axis]).chain(&dims[outer..]).cloned().collect();
        let view = View { shape: kept(&view.shape), strides: kept(&view.strides), ..view.clone() };
        let source = Source::new(l, view, dtype).filter(|_| axes.len() + 2 <= MOST_AXES)?;
        Some(Self { source, axes, head: padded(head, dtype) })
    }

    /// The bytes of a row in shared memory.
    fn bytes(&self) -> usize {
        self.head.div_ceil(LINE) * LINE_BYTES
    }

    /// What fetches the tile that starts at a row of a batch.
    fn fetcher<'a, 'k>(&'a self, cx: &Context<'k>, tiles: &'a Tiles<'k>) -> impl Fn(&[Value<'k>], Value<'k>) + 'a {
        let (k, lengths) = (cx.k, [vec![tiles.lines], vec![1; self.axes.len()]].concat());
        let tensor = self.source.tensor(cx, Tiling::Box(lengths));
        move |batch, row| {
            tiles.pipeline.fill(tiles.advance(), tensor.bytes * tiles.panels.len(), |stage, barrier| {
                for Panel { lines, columns } in &tiles.panels {
                    let outer = self.axes.iter().rev().map(|&axis| batch[axis]);
                    let place: Vec<_> = [k.index(columns.start), row].into_iter().chain(outer).collect();
                    tensor.copy(&place, (*lines, stage * tiles.lines), barrier);
                }
            });
        }
    }
}

impl<'k> Tiles<'k> {
    /// Gives the number of the next tile, and moves on.
    fn advance(&self) -> Value<'k> {
        let number = self.next.get();
        self.next.set(number + 1);
        number
    }

    fn take(&self) -> Value<'k> {
        self.pipeline.take(self.next.get())
    }

    fn release(&self) {
        self.pipeline.release(self.advance());
    }
}

/// A consumer's side of the pipelines.
struct Consumer<'a, 'k> {
    k: &'k Builder,
    number: Value<'k>,
    tiles: &'a [Tiles<'k>; 3],
    turns: Turns<'k>,
    turns_taken: Variable<'k>,
}

impl<'k> Supply<'k> for Consumer<'_, 'k> {
    fn start_round(&self, _: Value<'k>, [has_keys, has_values]: [bool; 2], multiply: &dyn Fn([Value<'k>; 2])) {
        let [queries, keys, values] = self.tiles;
        if !has_keys {
            queries.release();
        }
        let stages = [(has_keys, keys), (has_values, values)]
            .map(|(is_wanted, tiles)| if is_wanted { tiles.take() } else { self.k.index(0) });
        self.turns.take(self.number, self.turns_taken.get(), || multiply(stages));
        self.turns_taken.set(self.turns_taken.get() + 1);
    }

    fn release_keys(&self) {
        self.tiles[1].release();
    }

    fn release_values(&self) {
        self.tiles[2].release();
    }
}

impl<'a> Specialized<'a> {
    /// Nothing unless bulk copies can read the operands.
    pub fn new(l: &Lowering<'_>, attention: &'a Attention, plan: Plan) -> Option<Self> {
        (plan.method == Method::Warpgroups).then_some(())?;
        let operand = |view, head| Operand::new(l, view, plan.heads[head], plan.dtype);
        let operands = [operand(&attention.queries, 0)?, operand(&attention.keys, 0)?, operand(&attention.values, 1)?];
        Some(Self { attention, plan, operands })
    }

    /// The keys of a round, as many as leave this many consumers enough registers.
    fn tile(&self, consumers: usize) -> Option<usize> {
        // A thread has half a register for each column's sum and each key's score and bias, and a quarter for its weight.
        let spare = if consumers == 2 { 192usize } else { 128 }.checked_sub(self.operands[2].head / 2)?;
        let most = (4 * spare / if self.attention.bias.is_some() { 5 } else { 3 }).min(128) / 16 * 16;
        let even = |count: usize| count.div_ceil(count.div_ceil(most)).next_multiple_of(16);
        (most >= 64).then(|| self.attention.key_count.as_usize().filter(|&count| count > 0).map_or(most, even))
    }

    /// Adds a launch for the sizes where the queries fill much of the device, unless so many consumers would not fit.
    pub fn lower(&self, l: &mut Lowering<'_>, consumers: usize) -> Result<()> {
        let (Some(tile), attention) = (self.tile(consumers), self.attention) else { return Ok(()) };
        let tiles = &attention.batch * attention.rows.div_ceil(64 * consumers);
        let spare = (tiles - l.capabilities.multiprocessors / 2).minimum(&attention.rows - 65);
        l.choose(&Dim::ZERO, spare.minimum(&attention.key_count - 1), |l, suits| match suits {
            true => self.launch(l, Plan { tile, rows: 64 * consumers, ..self.plan }, consumers),
            false => Ok(()),
        })
    }

    fn launch(&self, l: &mut Lowering<'_>, plan: Plan, consumers: usize) -> Result<()> {
        let (attention, rows) = (self.attention, plan.rows);
        let lines = [rows, plan.tile, plan.tile];
        let bytes = [0, 1, 2].map(|at| lines[at] * self.operands[at].bytes());
        let room = l.capabilities.shared_bytes - BARRIER_BYTES;
        // The next tile's queries come early if that leaves three stages for the rest.
        let early = usize::from(2 * bytes[0] + 3 * (bytes[1] + bytes[2]) <= room);
        let rounds = (room.saturating_sub((1 + early) * bytes[0]) / (bytes[1] + bytes[2])).clamp(2, MOST_STAGES);
        let stages = [1 + early, rounds, rounds];

        // Under a causal mask, a workgroup takes a late and an early tile together, which evens out the work.
        let (down, pair) = (attention.rows.div_ceil(rows), 1 + usize::from(attention.has_ranges()));
        let count = &attention.batch * &down;
        let groups = count.div_ceil(pair).minimum(l.capabilities.multiprocessors);
        let split = Split { parts: Dim::ONE, length: attention.key_count.clone(), tile: plan.tile, partial: None };
        let name = format!("{rows} x {} tiles of scores by bulk copies", plan.tile);
        l.launch(&name, producer::threads(consumers), |cx| {
            let (k, zero) = (cx.k, cx.k.index(0));
            let panels = [0, 1, 2].map(|at| {
                let (head, lines) = (self.operands[at].head, stages[at] * lines[at]);
                let panel = |start| Panel {
                    lines: k.swizzled(plan.dtype, lines, LINE_BYTES),
                    columns: start..head.min(start + LINE),
                };
                Vec::from_iter((0..head).step_by(LINE).map(panel))
            });
            let tiles = [0, 1, 2].map(|at| Tiles {
                pipeline: Multistage::new(k, stages[at], consumers),
                panels: panels[at].clone(),
                lines: lines[at],
                next: k.variable(zero),
            });
            let turns = Turns::new(k, consumers, 1);
            let ranges = Ranges::new(cx, attention);
            let for_each_tile = |visit: &dyn Fn(_, _, _)| {
                k.repeat(k.group() * pair, cx.size(&count), cx.size(&groups) * pair, |first| {
                    k.repeat(first, (first + pair).min(cx.size(&count)), 1, |tile| {
                        let [batch, at] = cx.split(tile, [&attention.batch, &down]);
                        let at =
                            if pair == 1 { at } else { (at % 2).eq(0).select(cx.size(&down) - 1 - at / 2, at / 2) };
                        visit(batch, at * rows, ranges.of_tile(batch, at * rows, rows, WARP));
                    });
                });
            };

            let number = producer::specialize(cx, || {
                let [queries, keys, values] = [0, 1, 2].map(|at| self.operands[at].fetcher(cx, &tiles[at]));
                for_each_tile(&|batch, row, span| {
                    let (seen, batch) = (
                        split.share(cx, attention, zero, span.any),
                        cx.unravel(batch, &attention.queries.shape[..attention.outer]),
                    );
                    keys(&batch, seen.start);
                    queries(&batch, row);
                    values(&batch, seen.start);
                    k.repeat(seen.start + plan.tile, seen.end, plan.tile, |key| {
                        keys(&batch, key);
                        values(&batch, key);
                    });
                });
            });
            let consumer = Consumer { k, number, tiles: &tiles, turns, turns_taken: k.variable(zero) };
            for_each_tile(&|batch, row, span| {
                let panels = [panels[1].clone(), panels[2].clone()];
                let mut thread =
                    Thread::new(cx, plan, (attention, &split), [zero, batch, row + number * 64], span, panels);
                let line = tiles[0].take() * rows + number * 64;
                let steps = |panel: &Panel<'_>| (0..panel.columns.len() * 2 / 16).step_by(STEP_BYTES / 16);
                let described = tiles[0]
                    .panels
                    .iter()
                    .flat_map(|panel| steps(panel).map(|chunk| panel.lines.describe(line, chunk, 0)));
                thread.attend(vec![described.map(WideLeft::Shared).collect()], &consumer);
                thread.write(&split, zero);
            });
            groups.clone()
        })
    }
}
