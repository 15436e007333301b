//! Attention in tiles. A group takes some queries through the keys, keeping each row's running maximum and sum, so the
//! scores never reach memory.
//!
//! With too few queries to fill the device, the keys are split into parts, and a second launch joins the parts' results.

mod flash;
mod matrices;
mod panels;
mod registers;
mod scalar;

use frit_compiler::View;
use frit_ir::{DType, Dim, Result, Scalar, ensure};

use super::context::Context;
use super::operand::{Operand, Output};
use super::{Lowering, dividing, stretched};
use crate::lang::Value;

/// A part of the keys is at least this long. Shorter ones save less than the second launch costs.
const LEAST_PART: usize = 256;

/// The step, with every operand stretched to the result's batch.
struct Attention {
    queries: View,
    keys: View,
    values: View,
    bias: Option<View>,
    scale: f64,
    zero_masked_rows: bool,
    /// The number of batch axes.
    outer: usize,
    batch: Dim,
    rows: Dim,
    key_count: Dim,
    depth: Dim,
    columns: Dim,
}

/// How the keys are shared between groups.
struct Split {
    parts: Dim,
    /// The keys of each part but the last, which is a whole number of tiles.
    length: Dim,
    /// With several parts, their sums `[parts, batch, rows, columns]` and their [`Weight`]s `[parts, batch, rows, 2]`.
    partial: Option<[View; 2]>,
}

/// What a row's weights add up to: `total * 2^(largest * unit)`, with a unit that the kernel chooses.
#[derive(Clone, Copy)]
struct Weight<'k> {
    largest: Value<'k>,
    total: Value<'k>,
}

/// Where a kernel's sums go.
enum Sink<'a, 'k> {
    Result(Output<'a, 'k>),
    Parts([Operand<'a, 'k>; 2]),
}

pub fn attention(l: &mut Lowering<'_>, scale: Scalar, zero_masked_rows: bool) -> Result<()> {
    let (inputs, output) = (&l.step.inputs, &l.step.outputs[0]);
    ensure!(inputs[0].dtype == DType::F32, Unsupported, "there is no GPU kernel for attention in {}", inputs[0].dtype);
    let (outer, last) = (output.rank() - 2, output.rank() - 1);
    let [queries, keys, values] = [0, 1, 2].map(|position| stretched(&inputs[position], &output.shape[..outer]));
    let scores = [&output.shape[..last], &keys.shape[outer..last]].concat();
    let attention = Attention {
        bias: inputs.get(3).map(|bias| stretched(bias, &scores)),
        scale: scale.to_f64(),
        zero_masked_rows,
        outer,
        batch: Dim::product(&output.shape[..outer]),
        rows: output.shape[outer].clone(),
        key_count: keys.shape[outer].clone(),
        depth: keys.shape[last].clone(),
        columns: output.shape[last].clone(),
        queries,
        keys,
        values,
    };
    if let Some(plan) = flash::Plan::new(l, &attention) {
        return plan.lower(l, &attention);
    }
    let Some(plan) = registers::Plan::new(l, &attention) else { return scalar::lower(l, &attention) };
    // Which of the two is faster depends on how many registers the device gives a thread.
    l.choose(&attention.rows, plan.rows() - 1, |l, are_few| match are_few {
        true => scalar::lower(l, &attention),
        false => l.candidates(
            2,
            |l, index| if index == 0 { plan.lower(l, &attention) } else { scalar::lower(l, &attention) },
        ),
    })
}

impl Attention {
    /// A position in any of the operands, or in the result.
    fn position<'k>(&self, [batch, row, column]: [Value<'k>; 3]) -> [(std::ops::Range<usize>, Value<'k>); 3] {
        let outer = self.outer;
        [(0..outer, batch), (outer..outer + 1, row), (outer + 1..outer + 2, column)]
    }

    /// The most parts that take no more than `wanted` groups, if one part takes `groups`.
    fn parts_for(&self, wanted: usize, groups: &Dim) -> Dim {
        Dim::from(wanted).div_floor(groups.maximum(1)).minimum(self.key_count.div_floor(LEAST_PART))
    }

    /// Adds what `launch` adds for about `wanted` parts of whole tiles, and then the launch that joins them.
    fn in_parts(
        &self,
        l: &mut Lowering<'_>,
        (wanted, tile): (&Dim, usize),
        unit: f64,
        launch: impl Fn(&mut Lowering<'_>, &Split) -> Result<()>,
    ) -> Result<()> {
        l.choose(wanted, 1, |l, is_whole| {
            if is_whole {
                return launch(l, &Split { parts: Dim::ONE, length: self.key_count.clone(), partial: None });
            }
            let length = self.key_count.div_ceil(tile).div_ceil(wanted.maximum(1)).maximum(1) * tile;
            let parts = self.key_count.div_ceil(&length);
            let partial = [self.columns.clone(), 2.into()]
                .map(|width| l.scratch(DType::F32, &[parts.clone(), self.batch.clone(), self.rows.clone(), width]));
            launch(l, &Split { parts, length, partial: Some(partial.clone()) })?;
            self.join(l, &partial, unit)
        })
    }

    fn join(&self, l: &mut Lowering<'_>, [sums, weights]: &[View; 2], unit: f64) -> Result<()> {
        let lanes = dividing(&self.columns, 4);
        l.for_each("joining parts of the keys", (&Dim::product(&sums.shape[1..]), lanes), |cx, at| {
            let (k, sources) = (cx.k, [cx.operand(sums, lanes), cx.operand(weights, 2)]);
            let largest = k.variable(k.constant(f32::MIN));
            // The total is summed like one more column.
            let joined: Vec<_> = (0..=lanes).map(|_| k.variable(k.constant(0f32))).collect();
            k.repeat(0, cx.size(&sums.shape[0]), 1, |part| {
                let weight = sources[1].read(&[(0..1, part), (1..3, at / cx.divisor(&self.columns))]);
                let terms = sources[0].read(&[(0..1, part), (1..4, at)]).into_iter().chain([weight[1]]);
                let (old, new) = (largest.get(), largest.get().fast_max(weight[0]));
                let [decay, share] = [old, weight[0]].map(|level| ((level - new) * unit).fast_exp2());
                joined.iter().zip(terms).for_each(|(sum, term)| sum.set(term.fma(share, sum.get() * decay)));
                largest.set(new);
            });
            let joined: Vec<_> = joined.iter().map(|sum| sum.get()).collect();
            cx.output(lanes).write_flat(at, &self.normalized(cx, &joined[..lanes], joined[lanes]));
        })
    }

    fn normalized<'k>(&self, cx: &Context<'k>, sums: &[Value<'k>], total: Value<'k>) -> Vec<Value<'k>> {
        let is_zeroed = cx.size(&self.key_count).eq(0) | cx.k.constant(self.zero_masked_rows);
        let (is_sound, otherwise) = (total.gt(0.0) & !total.is_nan(), is_zeroed.select(total.like(0.0), f32::NAN));
        sums.iter().map(|&sum| is_sound.select(sum * (total.like(1.0) / total), otherwise)).collect()
    }

    /// Writes neighbouring sums of a row, which start at `[batch, row, column]`.
    fn write<'k>(
        &self,
        cx: &Context<'k>,
        sink: &Sink<'_, 'k>,
        (part, [batch, row, column]): (Value<'k>, [Value<'k>; 3]),
        (sums, weight): (&[Value<'k>], Weight<'k>),
    ) {
        match sink {
            Sink::Result(output) => {
                output.write(&self.position([batch, row, column]), &self.normalized(cx, sums, weight.total));
            }
            Sink::Parts([partial, weights]) => {
                let position = [(0..1, part), (1..2, batch), (2..3, row), (3..4, column)];
                partial.write(&position, sums);
                cx.k.when(column.eq(0), || weights.write(&position[..3], &[weight.largest, weight.total]));
            }
        }
    }
}

impl Split {
    fn sink<'a, 'k>(&self, cx: &'a Context<'k>, lanes: usize) -> Sink<'a, 'k> {
        match &self.partial {
            Some([sums, weights]) => Sink::Parts([cx.operand(sums, lanes), cx.operand(weights, 2)]),
            None => Sink::Result(cx.output(lanes)),
        }
    }

    /// The first key of a part, and the one after its last.
    fn span<'k>(&self, cx: &Context<'k>, part: Value<'k>, key_count: &Dim) -> (Value<'k>, Value<'k>) {
        let start = part * cx.size(&self.length);
        (start, (start + cx.size(&self.length)).min(cx.size(key_count)))
    }

    fn suffix(&self) -> &'static str {
        if self.partial.is_some() { ", keys split" } else { "" }
    }
}
