//! The paged KV cache.

mod few_tokens;
mod many_tokens;

use frit_compiler::View;
use frit_ir::{DType, Dim, Expr, HeadOperands, HeadTransform, PAGE, Pairing, Result, Unary, error};

use super::context::Context;
use super::operand::Operand;
use super::team::Teams;
use super::{Lowering, THREADS, map};
use crate::lang::{Fault, Value, WARP};

/// Up to this many tokens, each reads its keys from the pages by itself.
const FEW_TOKENS: usize = 64;

/// Queries or keys, `[tokens, heads, width]`, and what happens to them on their way in.
#[derive(Clone, Copy)]
struct Heads<'a> {
    x: &'a View,
    transform: HeadTransform,
    operands: HeadOperands<&'a View>,
    count: usize,
    width: usize,
}

/// The same in a kernel.
struct HeadReader<'a, 'k> {
    heads: Heads<'a>,
    x: Operand<'a, 'k>,
    gain: Option<Operand<'a, 'k>>,
    angles: Option<[Operand<'a, 'k>; 2]>,
}

fn fixed(dim: &Dim) -> Result<usize> {
    dim.as_usize().ok_or_else(|| error!(Internal, "a paged cache has open sizes in its heads"))
}

impl<'a> Heads<'a> {
    fn new(x: &'a View, transform: HeadTransform, operands: HeadOperands<&'a View>) -> Result<Self> {
        Ok(Self { x, transform, operands, count: fixed(&x.shape[1])?, width: fixed(&x.shape[2])? })
    }

    fn reader<'k>(self, cx: &'a Context<'k>) -> HeadReader<'a, 'k> {
        let (gain, angles) = (self.operands.gain, self.operands.angles);
        let operand = |view: &View| cx.operand(view, 1);
        HeadReader {
            heads: self,
            x: operand(self.x),
            gain: gain.map(operand),
            angles: angles.map(|both| both.map(operand)),
        }
    }

    /// What finishes a head's normalization, from the sum of the squares of its elements as they came.
    fn factor<'k>(self, squares: impl FnOnce() -> Value<'k>) -> Option<Value<'k>> {
        self.transform.norm.map(|epsilon| {
            let size = (squares() / self.width + epsilon.to_f64()).unary(Unary::Sqrt);
            size.like(1.0) / size
        })
    }

    /// Adds a launch with a team for each head, which calls `write` with each element after the transform.
    fn for_each_element(
        self,
        l: &mut Lowering<'_>,
        description: &str,
        write: impl for<'k> FnOnce(&Context<'k>, [Value<'k>; 3], Value<'k>),
    ) -> Result<()> {
        let (teams, grid) =
            (Teams { size: self.width.next_power_of_two().clamp(WARP, THREADS), are_adjacent: true }, &self.x.shape);
        let rows = Dim::product(&grid[..2]);
        l.launch(description, THREADS, |cx| {
            let (k, team, reader) = (cx.k, teams.join(cx, &rows), self.reader(cx));
            let [token, head] = cx.split(team.row, [&grid[0], &grid[1]]);
            let factor = self.factor(|| {
                let sum = k.variable(k.constant(0f32));
                k.repeat(team.member, self.width, teams.size, |at| {
                    let element = reader.raw([token, head, at]);
                    sum.set(element.fma(element, sum.get()));
                });
                team.exchange.reduce(vec![sum.get()], |a, b| a + b)[0]
            });
            k.when(team.is_needed, || {
                k.repeat(team.member, self.width, teams.size, |at| {
                    let turned = reader.turned([token, head, at]);
                    write(cx, [token, head, at], factor.map_or(turned, |factor| turned * factor));
                });
            });
            teams.groups(&rows)
        })
    }
}

impl<'k> HeadReader<'_, 'k> {
    fn raw(&self, [token, head, at]: [Value<'k>; 3]) -> Value<'k> {
        self.x.read(&[(0..1, token), (1..2, head), (2..3, at)])[0]
    }

    /// An element after the gain and the rotation, which commute with the rest of the normalization.
    fn turned(&self, [token, head, at]: [Value<'k>; 3]) -> Value<'k> {
        let read = |at| self.gain.iter().fold(self.raw([token, head, at]), |x, gain| x * gain.get(at));
        let Some((pairing, angles)) = self.heads.transform.rotation.zip(self.angles.as_ref()) else { return read(at) };
        let pairs = angles[0].view.shape[1].as_usize().unwrap_or(1);
        let inside = at.min(2 * pairs - 1);
        let (pair, is_first, partner) = match pairing {
            Pairing::Halves => (inside % pairs, inside.lt(pairs), (inside + pairs) % (2 * pairs)),
            _ => (inside / 2, (inside & 1).eq(0), inside ^ 1),
        };
        let ([cosine, sine], own) =
            (angles.each_ref().map(|table| table.read(&[(0..1, token), (1..2, pair)])[0]), read(at));
        at.lt(2 * pairs).select(own * cosine + read(partner) * is_first.select(-sine, sine), own)
    }
}

/// Where the values of one head of a page start in a cache. Its keys follow them.
fn locate<'k>(cache: &View, page: Value<'k>, head: Value<'k>) -> Value<'k> {
    let [heads, size] = [1, 3].map(|axis| cache.shape[axis].as_usize().unwrap_or(1));
    (page * heads + head) * (2 * size)
}

/// An index from the data, which must be below `bound` and not negative. If it is not, a fault is recorded and it is false.
fn checked<'k>(cx: &Context<'k>, index: Value<'k>, bound: &Dim) -> (Value<'k>, Value<'k>) {
    let is_valid = index.cast(DType::U32).lt(cx.size(bound));
    cx.k.when(!is_valid, || cx.k.fault(Fault::Index, index, cx.size(bound)));
    (is_valid.select(index.cast(DType::U32), 0), is_valid)
}

pub fn write_pages(l: &mut Lowering<'_>, transform: HeadTransform) -> Result<()> {
    let (([cache, keys, values, slots], operands), output) = (transform.operands(&l.step.inputs)?, &l.step.outputs[0]);
    if cache != output {
        map::map(l, &Expr::identity(cache.dtype), std::slice::from_ref(cache), output)?;
    }
    let heads = Heads::new(keys, transform, operands)?;
    heads.for_each_element(l, "writing keys and values", |cx, [token, head, at], key| {
        let (slot, is_valid) = checked(cx, cx.operand(slots, 1).get(token), &(&cache.shape[0] * PAGE));
        let (start, row, target) = (locate(cache, slot / PAGE, head), slot % PAGE, cx.operand(output, 1));
        let value = cx.operand(values, 1).read(&[(0..1, token), (1..2, head), (2..3, at)]);
        cx.k.when(is_valid, || {
            target.store(start + row * heads.width + at, &value);
            target.store(start + (at + heads.width) * PAGE + row, &[key]);
        });
    })
}

struct Attention<'a> {
    cache: &'a View,
    queries: Heads<'a>,
    table: &'a View,
    /// The starts and the ends.
    bounds: [&'a View; 2],
    scale: f32,
    /// The heads of queries for each of the cache's.
    group: usize,
}

pub fn attention(l: &mut Lowering<'_>, scale: f32, transform: HeadTransform) -> Result<()> {
    let ([cache, queries, table, starts, ends], operands) = transform.operands(&l.step.inputs)?;
    let queries = Heads::new(queries, transform, operands)?;
    let attention = Attention {
        cache,
        queries,
        table,
        bounds: [starts, ends],
        scale,
        group: queries.count / fixed(&cache.shape[1])?,
    };
    let most = if queries.width <= few_tokens::MOST_WIDTH { FEW_TOKENS } else { 0 };
    l.choose(&queries.x.shape[0], most, |l, are_few| match are_few {
        true if most > 0 => few_tokens::lower(l, &attention),
        _ => many_tokens::lower(l, &attention),
    })
}
