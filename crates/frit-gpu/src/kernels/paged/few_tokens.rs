//! Attention for decoding, where each token has its own keys and the time goes into waiting for them.
//!
//! A workgroup takes some heads of one token. Its teams each take a run of keys at a time, with all their loads under way at
//! once, and keep a running maximum of their own. Long contexts are split between workgroups (flash decoding).

use std::f64::consts::LOG2_E;

use frit_compiler::View;
use frit_ir::{DType, Dim, PAGE, Result, ensure};

use super::{Attention, checked, locate};
use crate::kernels::context::Context;
use crate::kernels::packed::Packed;
use crate::kernels::team::Exchange;
use crate::kernels::{Lowering, THREADS, dividing};
use crate::lang::{Value, Variable, WARP};

/// The keys of a run.
const RUN: usize = 8;

/// The most elements of queries that a team keeps in its registers.
pub const MOST_WIDTH: usize = 512;

/// With more keys than this for each token, one workgroup for each head would take too long.
const LONG: usize = 1024;

#[derive(Clone, Copy)]
struct Plan<'a> {
    attention: &'a Attention<'a>,
    /// Those of a workgroup, which share a head of the cache.
    heads: usize,
    threads: usize,
    /// Those of a team, which share a head's width.
    team: usize,
    is_split: bool,
}

/// A team's softmax of one head so far, in base two. Each member has the sums of its own columns.
struct Running<'k> {
    largest: Variable<'k>,
    total: Variable<'k>,
    sums: Vec<Variable<'k>>,
}

pub fn lower(l: &mut Lowering<'_>, attention: &Attention<'_>) -> Result<()> {
    let team = attention.queries.width.div_ceil(8).next_power_of_two().clamp(8, WARP);
    // Without shuffles, every team needs its own row of shared memory.
    let threads = if l.capabilities.subgroup >= WARP { THREADS } else { 4 * team };
    let (group, width) = (attention.group, attention.queries.width);
    let fits = |heads: &usize| group % heads == 0 && heads * width <= MOST_WIDTH && *heads <= 4;
    let whole = Plan { attention, heads: 1, threads, team, is_split: false };
    let (split, shared) = (Plan { is_split: true, ..whole }, (1..=group).rfind(fits).unwrap_or(1));
    let keys = (&attention.table.shape[0] * PAGE).div_floor(attention.queries.x.shape[0].maximum(1));
    l.choose(&keys, LONG, |l, is_short| {
        let mut plans = if is_short { vec![whole, Plan { threads: 2 * threads, ..whole }, split] } else { vec![split] };
        if shared > 1 {
            plans.insert(if is_short { plans.len() } else { 0 }, Plan { heads: shared, is_split: !is_short, ..whole });
        }
        l.candidates(plans.len(), |l, index| plans[index].lower(l))
    })
}

impl Plan<'_> {
    /// The neighboring columns of a value that a member loads at once.
    fn lanes(self) -> usize {
        let width = self.attention.queries.width;
        dividing(
            &width.into(),
            (16 / self.attention.cache.dtype.size()).min(width.div_ceil(self.team).next_power_of_two()),
        )
    }

    /// A member's first column of each load, and whether the head has it.
    fn columns<'k>(self, member: Value<'k>) -> Vec<(Value<'k>, Value<'k>)> {
        self.shares(member, self.lanes())
    }

    fn shares<'k>(self, member: Value<'k>, lanes: usize) -> Vec<(Value<'k>, Value<'k>)> {
        let (k, width) = (member.builder(), self.attention.queries.width);
        let share = |first: usize| {
            let at = member * lanes + first;
            (at, if first + self.team * lanes <= width { k.constant(true) } else { at.lt(width) })
        };
        (0..width).step_by(self.team * lanes).map(share).collect()
    }

    fn lower(self, l: &mut Lowering<'_>) -> Result<()> {
        let Attention { queries, table, .. } = self.attention;
        ensure!(self.threads <= l.capabilities.threads, Unsupported, "the device has too few threads in a workgroup");
        let (tokens, stride) = (&queries.x.shape[0], self.threads / self.team * RUN);
        let (groups, to_fill) = (Dim::from(queries.count / self.heads), Dim::from(4 * l.capabilities.multiprocessors));
        let useful = (&table.shape[0] * PAGE).div_ceil(stride).minimum(64);
        let parts = if self.is_split {
            to_fill.div_ceil((tokens * &groups).maximum(1)).minimum(useful).maximum(1)
        } else {
            Dim::ONE
        };
        // Each part's sums, and then its maximum and its total.
        let partial = self.is_split.then(|| {
            l.scratch(DType::F32, &[tokens.clone(), queries.count.into(), parts.clone(), (queries.width + 2).into()])
        });
        let description = format!(
            "paged attention, {} threads for {} heads{}",
            self.threads,
            self.heads,
            if self.is_split { ", keys split" } else { "" }
        );
        l.launch(&description, self.threads, |cx| {
            let (k, grid) = (cx.k, [tokens, &parts, &groups]);
            k.leave_room_for(1);
            let [token, part, group] = cx.split(k.group(), grid);
            let [start, end] = self.bounds(cx, token);
            let length =
                ((end - start / RUN * RUN + (stride - 1)) / stride + cx.size(&parts) - 1) / cx.divisor(&parts) * stride;
            let first = start / RUN * RUN + part * length;
            let running = self.attend(cx, [token, group * self.heads], first, [start, end.min(first + length)]);
            let written = partial.as_ref().map(|partial| cx.operand(partial, 1));
            let output = partial.is_none().then(|| cx.output(1));
            self.join_teams(cx, &running, |head, at, [sum, largest, total]| {
                let head = group * self.heads + head;
                output.iter().for_each(|output| {
                    output.write(&[(0..1, token), (1..2, head), (2..3, at)], &[start.lt(end).select(sum / total, 0.0)])
                });
                if let Some(written) = &written {
                    let write =
                        |at, value| written.write(&[(0..1, token), (1..2, head), (2..3, part), (3..4, at)], &[value]);
                    write(at, sum);
                    k.when(at.eq(0), || {
                        [largest, total]
                            .into_iter()
                            .zip(queries.width..)
                            .for_each(|(value, at)| write(k.index(at), value))
                    });
                }
            });
            Dim::product(grid)
        })?;
        partial.map_or(Ok(()), |partial| self.join_parts(l, &partial))
    }

    /// The keys that a token sees, which exist whatever its bounds hold.
    fn bounds<'k>(self, cx: &Context<'k>, token: Value<'k>) -> [Value<'k>; 2] {
        let [start, end] = self.attention.bounds.map(|bounds| cx.operand(bounds, 1).get(token).max(0).cast(DType::U32));
        let end = end.min(cx.size(&(&self.attention.table.shape[0] * PAGE)));
        [start.min(end), end]
    }

    /// Each head's query, as a member's share of it and the factor of its scores.
    fn queries<'k>(
        self,
        cx: &Context<'k>,
        team: &Exchange<'_, 'k>,
        [token, first_head]: [Value<'k>; 2],
    ) -> Vec<(Vec<Value<'k>>, Value<'k>)> {
        let (k, queries, width) = (cx.k, self.attention.queries, self.attention.queries.width);
        let (reader, [turned, raw]) = (queries.reader(cx), [(); 2].map(|()| k.shared(DType::F32, self.heads * width)));
        k.repeat(k.thread(), self.heads * width, self.threads, |at| {
            let position = [token, first_head + at / width, at % width];
            turned.set(at, reader.turned(position));
            raw.set(at, reader.raw(position));
        });
        k.barrier();
        let shares = self.shares(k.thread() % self.team, 1);
        let query = |head: usize| {
            let read = |array: crate::lang::Memory<'k>| {
                shares.iter().map(move |&(at, is_inside)| {
                    is_inside.select(array.get(is_inside.select(at, 0) + head * width), 0.0)
                })
            };
            let factor = queries.factor(|| {
                team.reduce(vec![read(raw).fold(k.constant(0f32), |sum, x| x.fma(x, sum))], |a, b| a + b)[0]
            });
            (read(turned).collect(), factor.unwrap_or(k.constant(1f32)) * (f64::from(self.attention.scale) * LOG2_E))
        };
        (0..self.heads).map(query).collect()
    }

    /// Takes the keys from `start` to before `end`, in runs from `first` on.
    fn attend<'k>(
        self,
        cx: &Context<'k>,
        [token, first_head]: [Value<'k>; 2],
        first: Value<'k>,
        [start, end]: [Value<'k>; 2],
    ) -> Vec<Running<'k>> {
        let (k, &Attention { cache, table, group, queries: super::Heads { width, .. }, .. }) = (cx.k, self.attention);
        let (member, team, zero) = (k.thread() % self.team, Exchange::new(cx, self.team, 1), k.constant(0f32));
        let (queries, columns) = (self.queries(cx, &team, [token, first_head]), self.columns(member));
        let fresh = |_| Running {
            largest: k.variable(k.constant(f32::MIN)),
            total: k.variable(zero),
            sums: (0..columns.len() * self.lanes()).map(|_| k.variable(zero)).collect(),
        };
        let running: Vec<_> = (0..self.heads).map(fresh).collect();
        let (entries, keys, values) =
            (cx.operand(table, 1), Packed::new(cx, cache, RUN), Packed::new(cx, cache, self.lanes()));
        k.repeat(first, end, self.threads / self.team * RUN, |round| {
            // A team past the end reads the last run again, and weighs it with nothing.
            let own = round + k.thread() / self.team * RUN;
            let run = own.min((end - 1) / RUN * RUN);
            let (page, _) = checked(cx, entries.get(run / PAGE), &cache.shape[0]);
            let (origin, row) = (locate(cache, page, first_head / group), run % PAGE);
            let is_seen: Vec<_> = (0..RUN).map(|key| (own + key).ge(start) & (own + key).lt(end)).collect();
            let load_keys =
                |(at, is_inside): (Value<'k>, Value<'k>)| keys.load_if(is_inside, origin + (at + width) * PAGE + row);
            let by_element: Vec<_> = self.shares(member, 1).into_iter().map(load_keys).collect();
            // What an earlier sequence has left in a slot may be NaN, so a value that is not seen is not loaded.
            let load_values = |key: usize| {
                let part = |&(at, is_inside): &(Value<'k>, Value<'k>)| {
                    values.load_if(is_inside & is_seen[key], origin + (row + key) * width + at)
                };
                columns.iter().flat_map(part).collect::<Vec<_>>()
            };
            let by_key: Vec<_> = (0..RUN).map(load_values).collect();
            let mut dots = vec![zero; self.heads * RUN];
            for (at, run) in by_element.iter().enumerate() {
                let products =
                    queries.iter().flat_map(|(query, _)| keys.widen(run).into_iter().map(|key| (query[at], key)));
                dots.iter_mut().zip(products).for_each(|(dot, (x, key))| *dot = x.fma(key, *dot));
            }
            for (((_, factor), Running { largest, total, sums }), dots) in
                queries.iter().zip(&running).zip(dots.chunks(RUN))
            {
                let dots = team.reduce(dots.to_vec(), |a, b| a + b);
                let scores: Vec<_> =
                    dots.iter().zip(&is_seen).map(|(&dot, is_seen)| is_seen.select(dot * *factor, f32::MIN)).collect();
                let highest = scores.iter().fold(largest.get(), |most, &score| most.fast_max(score));
                let decay = (largest.get() - highest).fast_exp2();
                let weights: Vec<_> = scores
                    .iter()
                    .zip(&is_seen)
                    .map(|(&score, is_seen)| is_seen.select((score - highest).fast_exp2(), 0.0))
                    .collect();
                largest.set(highest);
                total.set(weights.iter().fold(total.get() * decay, |total, &weight| total + weight));
                let mut new: Vec<_> = sums.iter().map(|sum| sum.get() * decay).collect();
                for (weight, value) in weights.iter().zip(&by_key) {
                    new.iter_mut().zip(values.widen(value)).for_each(|(sum, element)| *sum = weight.fma(element, *sum));
                }
                sums.iter().zip(new).for_each(|(sum, new)| sum.set(new));
            }
        });
        running
    }

    /// Calls `write` with a head, a column, and the workgroup's sum there with its maximum and its total.
    fn join_teams<'k>(
        self,
        cx: &Context<'k>,
        running: &[Running<'k>],
        write: impl Fn(usize, Value<'k>, [Value<'k>; 3]),
    ) {
        let (k, width, member) = (cx.k, self.attention.queries.width, cx.k.thread() % self.team);
        // The teams that shuffles join have one row of the board.
        let joined = (cx.lowering.capabilities.subgroup.min(WARP) / self.team).max(1);
        let (near, rows, pitch) = (Exchange::new(cx, joined, self.team), self.threads / self.team / joined, width + 2);
        let (board, own) = (k.shared(DType::F32, rows * pitch), k.thread() / (self.team * joined) * pitch);
        for (head, Running { largest, total, sums }) in running.iter().enumerate() {
            let highest = near.reduce(vec![largest.get()], Value::fast_max)[0];
            let decay = (largest.get() - highest).fast_exp2();
            let sums = near.reduce(sums.iter().chain([total]).map(|sum| sum.get() * decay).collect(), |a, b| a + b);
            k.barrier();
            k.when((k.thread() % (self.team * joined)).lt(self.team), || {
                for ((first, is_inside), sums) in self.columns(member).into_iter().zip(sums.chunks(self.lanes())) {
                    k.when(is_inside, || {
                        sums.iter().enumerate().for_each(|(lane, &sum)| board.set(own + first + lane, sum))
                    });
                }
                k.when(member.eq(0), || {
                    [highest, sums[sums.len() - 1]]
                        .into_iter()
                        .zip(width..)
                        .for_each(|(value, at)| board.set(own + at, value))
                });
            });
            k.barrier();
            k.repeat(k.thread(), width, self.threads, |at| {
                let parts: Vec<_> = (0..rows)
                    .map(|row| [at, k.index(width), k.index(width + 1)].map(|at| board.get(at + row * pitch)))
                    .collect();
                write(head, at, merge(&parts));
            });
        }
    }

    fn join_parts(self, l: &mut Lowering<'_>, partial: &View) -> Result<()> {
        let (shape, width) = (&self.attention.queries.x.shape, self.attention.queries.width);
        l.for_each("joining parts of the keys", (&Dim::product(shape), 1), |cx, at| {
            let (k, source, parts) = (cx.k, cx.operand(partial, 1), cx.size(&partial.shape[2]));
            let so_far = [0.0, f32::MIN, 0.0].map(|start| k.variable(k.constant(start)));
            // Four at a time, so that their loads wait together.
            k.repeat(0, parts, 4, |first| {
                let part = |offset: usize| {
                    let part = first + offset;
                    let read =
                        |column| source.read(&[(0..2, at / width), (2..3, part.min(parts - 1)), (3..4, column)])[0];
                    let [sum, largest, total] = [at % width, k.index(width), k.index(width + 1)].map(read);
                    [part.lt(parts).select(sum, 0.0), largest, part.lt(parts).select(total, 0.0)]
                };
                let merged = merge(&[so_far.map(Variable::get), part(0), part(1), part(2), part(3)]);
                so_far.into_iter().zip(merged).for_each(|(variable, value)| variable.set(value));
            });
            let [start, end] = self.bounds(cx, at / (width * self.attention.queries.count));
            cx.output(1).write_flat(at, &[start.lt(end).select(so_far[0].get() / so_far[2].get(), 0.0)]);
        })
    }
}

/// One sum with its maximum and its total, from several.
fn merge<'k>(parts: &[[Value<'k>; 3]]) -> [Value<'k>; 3] {
    let (highest, zero) = (parts.iter().fold(parts[0][1], |most, part| most.fast_max(part[1])), parts[0][0].like(0.0));
    parts.iter().fold([zero, highest, zero], |[sum, _, total], &[own_sum, largest, own_total]| {
        let share = (largest - highest).fast_exp2();
        [own_sum.fma(share, sum), highest, own_total.fma(share, total)]
    })
}
