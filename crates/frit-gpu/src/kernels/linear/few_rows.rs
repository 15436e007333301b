//! A linear layer on a few rows, as in decoding, where reading the weights is all the work.
//!
//! A team of threads takes a panel of columns, and each member a share of the depth. The weights don't depend on earlier
//! launches, so members fetch theirs into registers while those still run.

use frit_ir::{DType, Dim, Result, Unary};

use super::Layer;
use super::weights::{COLUMNS, Reader, Source};
use crate::kernels::context::Context;
use crate::kernels::team::Exchange;
use crate::kernels::{Lowering, THREADS};
use crate::lang::{Fault, Value, Variable, WARP};

/// The most rows that a team takes at once. With [`COLUMNS`], each thread of a warp then finishes one sum.
pub const MOST_ROWS: usize = WARP / COLUMNS;

/// The registers that a thread fills with weights ahead, and the most steps of depth that those are.
const AHEAD: usize = 64;
const MOST_STEPS: usize = 4;

pub fn lower(l: &mut Lowering<'_>, layer: &Layer<'_>) -> Result<()> {
    let launch = |l: &mut Lowering<'_>, rows: usize| {
        let steps = layer.sources[0].depth / layer.sources[0].lanes;
        let panels: usize = layer.passes().map(|sources| sources[0].panel_count()).sum();
        // Large teams fill the device, and small ones spend less on joining their sums.
        let wanted = (l.capabilities.multiprocessors * 1024 / rows.min(4)).div_ceil(panels).next_power_of_two();
        let most = steps.next_power_of_two().clamp(WARP, THREADS);
        let mut sizes = vec![wanted.clamp(WARP, most)];
        sizes.extend([2 * sizes[0], sizes[0] / 2].into_iter().filter(|size| rows == 1 && (WARP..=most).contains(size)));
        l.candidates(sizes.len(), |l, index| Plan { layer, rows, size: sizes[index] }.launch(l))
    };
    // Each row has its own expert.
    if layer.experts.is_some() {
        return launch(l, 1);
    }
    l.choose(layer.rows(), 1, |l, is_one| match is_one {
        true => launch(l, 1),
        false => l.choose(layer.rows(), 4, |l, are_few| launch(l, if are_few { 4 } else { MOST_ROWS })),
    })
}

struct Plan<'a> {
    layer: &'a Layer<'a>,
    /// Those of a team.
    rows: usize,
    /// The threads of a team.
    size: usize,
}

/// A thread's share of a team's work.
struct Share<'k> {
    member: Value<'k>,
    first_row: Value<'k>,
    /// For each row and column, one for each matrix of a gate.
    sums: Vec<Vec<Variable<'k>>>,
    /// For each row, if the layer normalizes.
    squares: Vec<Variable<'k>>,
}

impl Plan<'_> {
    fn launch(&self, l: &mut Lowering<'_>) -> Result<()> {
        let (layer, threads) = (self.layer, self.size.max(128));
        let teams = threads / self.size;
        let counts: Vec<_> = layer.passes().map(|sources| sources[0].panel_count().div_ceil(teams)).collect();
        let grid = [&Dim::from(counts.iter().sum::<usize>()), &layer.rows().div_ceil(self.rows)];
        let description =
            format!("{} matrix-vector, {} threads for {} by {COLUMNS} sums", layer.name(), self.size, self.rows);
        l.launch(&description, threads, |cx| {
            let (k, [group, rows]) = (cx.k, cx.split(cx.k.group(), grid));
            let zeros = |count: usize| (0..count).map(|_| k.variable(k.constant(0f32))).collect::<Vec<_>>();
            let share = Share {
                member: k.thread() % self.size,
                first_row: rows * self.rows,
                sums: (0..self.rows * COLUMNS)
                    .map(|_| zeros(if layer.settings.gate.is_some() { 2 } else { 1 }))
                    .collect(),
                squares: zeros(if layer.gain.is_some() { self.rows } else { 0 }),
            };
            // The team's first column in the result, and the end of its matrix there.
            let (place, mut first_group, mut first_column) = ([0; 2].map(|_| k.variable(k.index(0))), 0, 0);
            for (sources, count) in layer.passes().zip(&counts) {
                let is_own = if counts.len() == 1 { k.constant(true) } else { (group - first_group).lt(*count) };
                k.when(is_own, || {
                    let panel = (group - first_group) * teams + k.thread() / self.size;
                    place[0].set(panel * COLUMNS + first_column);
                    place[1].set(first_column + sources[0].columns);
                    self.multiply(cx, sources, panel.min(sources[0].panel_count() - 1), &share);
                });
                (first_group, first_column) = (first_group + count, first_column + sources[0].columns);
            }
            self.finish(cx, &share, place.map(Variable::get));
            Dim::product(grid)
        })
    }

    fn multiply<'k>(&self, cx: &Context<'k>, sources: &[Source<'_>], panel: Value<'k>, share: &Share<'k>) {
        let (k, layer, &Source { depth, lanes, .. }) = (cx.k, self.layer, &sources[0]);
        let readers: Vec<Reader<'_, '_>> = sources.iter().map(|source| source.reader(cx)).collect();
        let (x, gain, stride) =
            (cx.operand(layer.x, lanes), layer.gain.map(|gain| cx.operand(gain, lanes)), self.size * lanes);
        let last_row = cx.divisor(layer.rows()) - 1;
        let expert = layer.experts.map_or(k.index(0), |experts| {
            cx.await_earlier_launches();
            let (index, count) = (cx.operand(experts, 1).get(share.first_row), &sources[0].view().shape[0]);
            let (expert, is_valid) = cx.wrapped_index(index, count);
            k.when(!is_valid, || k.fault(Fault::Index, index, cx.size(count)));
            is_valid.select(expert, 0)
        });
        let fetch = |at: Value<'k>| readers.iter().map(|reader| reader.fetch(expert, panel, at)).collect::<Vec<_>>();
        let add = |at: Value<'k>, fetched: &[Vec<Value<'k>>]| {
            let weights: Vec<_> =
                readers.iter().zip(fetched).map(|(reader, fetched)| reader.decode(at, fetched)).collect();
            let gains = gain.as_ref().map(|gain| gain.read_flat(at));
            for (row, sums) in share.sums.chunks(COLUMNS).enumerate() {
                let mut factors = x.read(&[(0..1, (share.first_row + row).min(last_row)), (1..2, at)]);
                if let Some(gains) = &gains {
                    share.squares[row].set(factors.iter().fold(share.squares[row].get(), |sum, x| x.fma(*x, sum)));
                    factors.iter_mut().zip(gains).for_each(|(x, &gain)| *x = *x * gain);
                }
                for (column, sums) in sums.iter().enumerate() {
                    for (sum, weights) in sums.iter().zip(&weights) {
                        sum.set(
                            factors
                                .iter()
                                .zip(&weights[column])
                                .fold(sum.get(), |sum, (x, &weight)| x.fma(weight, sum)),
                        );
                    }
                }
            }
        };

        // Each round takes a few steps, and fetches those of the next round before it multiplies.
        let (first, mut ahead, mut held) = (share.member * lanes, Vec::new(), 0);
        let is_inside = |at: Value<'k>| if depth.is_multiple_of(stride) { k.constant(true) } else { at.lt(depth) };
        while ahead.is_empty()
            || ahead.len() * stride < depth && held < AHEAD && self.rows == 1 && ahead.len() < MOST_STEPS
        {
            let at = first + ahead.len() * stride;
            let kept = |words: Vec<Value<'k>>| Vec::from_iter(words.into_iter().map(|word| k.variable(word)));
            ahead.push(Vec::from_iter(fetch(is_inside(at).select(at, 0)).into_iter().map(kept)));
            held += ahead[0].iter().map(Vec::len).sum::<usize>();
        }
        if layer.experts.is_none() {
            cx.await_earlier_launches();
        }
        let length = ahead.len() * stride;
        let round = |start: Value<'k>| {
            for (step, kept) in ahead.iter().enumerate() {
                let at = start + step * stride;
                let fetched =
                    Vec::from_iter(kept.iter().map(|words| Vec::from_iter(words.iter().map(|word| word.get()))));
                if length < depth {
                    k.when((at + length).lt(depth), || {
                        kept.iter().flatten().zip(fetch(at + length).concat()).for_each(|(kept, word)| kept.set(word));
                    });
                }
                k.when(if depth.is_multiple_of(length) { k.constant(true) } else { at.lt(depth) }, || {
                    add(at, &fetched)
                });
            }
        };
        if length < depth { k.repeat(first, depth, length, round) } else { round(first) }
    }

    /// Joins the members' sums, and has one member write each.
    fn finish<'k>(&self, cx: &Context<'k>, share: &Share<'k>, [first_column, end]: [Value<'k>; 2]) {
        let (k, layer) = (cx.k, self.layer);
        let item = |(at, sums): (usize, &Vec<Variable<'k>>)| {
            sums.iter().chain(share.squares.get(at / COLUMNS)).map(|sum| sum.get()).collect()
        };
        let mut totals =
            Exchange::new(cx, self.size, 1).scatter_sums(share.sums.iter().enumerate().map(item).collect());
        let (row, column) = (share.first_row + share.member / COLUMNS, first_column + share.member % COLUMNS);
        k.when(share.member.lt(share.sums.len()) & row.lt(cx.size(layer.rows())) & column.lt(end), || {
            if let Some((epsilon, squares)) = layer.settings.norm.and_then(|epsilon| Some((epsilon, totals.pop()?))) {
                let size = (squares / layer.sources[0].depth + epsilon.to_f64()).unary(Unary::Sqrt);
                totals.iter_mut().for_each(|total| *total = *total / size);
            }
            let result = layer.settings.gate.as_ref().map_or(totals[0], |gate| k.expression(gate, |at| totals[at]));
            cx.output(1).write(&[(0..1, row), (1..2, column)], &[result.cast(DType::F32)]);
        });
    }
}
