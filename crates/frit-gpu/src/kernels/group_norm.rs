//! Group and instance normalization with channels last, where a group's elements lie far apart.
//!
//! Every launch reads whole pixels. The first finds each channel's mean and squared deviations over runs of pixels, the
//! second joins those for each group (Chan, Golub and LeVeque), and the third applies them with the epilogue.

use frit_compiler::View;
use frit_ir::{DType, Dim, Result, Scalar, Unary};

use super::columns::{BURST, Blocks};
use super::pipeline::held_inside;
use super::team::{Exchange, Teams};
use super::{Lowering, THREADS, dividing};

/// A thread's share of a run is short enough that sums of differences from its first element lose nothing that counts.
const MOST_BURSTS: usize = 8;

/// `view` as `[batch, space.., channels]`, if it can be, where the normalization spans `axes`.
fn with_channels(view: &View, axes: &[usize]) -> Option<View> {
    let groups = (1..view.rank()).find(|axis| !axes.contains(axis)).filter(|&groups| groups > 1)?;
    axes.iter().copied().eq((1..view.rank()).filter(|&axis| axis != groups)).then_some(())?;
    view.reshape(&[&view.shape[..groups], &[Dim::product(&view.shape[groups..])]].concat())
}

pub fn suits(l: &Lowering<'_>, axes: &[usize]) -> bool {
    let x = &l.step.inputs[0];
    let is_dense =
        with_channels(x, axes).is_some_and(|x| x.has_dense_rows() && x.shape[x.rank() - 1].as_usize() >= Some(8));
    is_dense && x.dtype == DType::F32
}

pub fn lower(l: &mut Lowering<'_>, axes: &[usize], epsilon: Scalar) -> Result<()> {
    let merged = |view: &View| with_channels(view, axes).unwrap_or_else(|| view.clone());
    let x = &merged(&l.step.inputs[0]);
    let (last, lanes) = (x.rank() - 1, l.row_lanes(x));
    let (batch, pixels, channels) = (&x.shape[0], &Dim::product(&x.shape[1..last]), &x.shape[last]);
    let (groups, members) = (&l.step.inputs[0].shape[last], &Dim::product(&l.step.inputs[0].shape[last + 1..]));
    let to_fill = l.capabilities.multiprocessors * 1024 * lanes * BURST;
    let blocks = Blocks::new(pixels, lanes);
    let length = &(Dim::product(&x.shape).div_floor(to_fill).maximum(1).minimum(MOST_BURSTS) * (blocks.down * BURST));
    let runs = &pixels.div_ceil(length);
    let partial = [(); 2].map(|()| l.scratch(DType::F32, &[batch.clone(), runs.clone(), channels.clone()]));
    let totals = [(); 2].map(|()| l.scratch(DType::F32, &[batch.clone(), channels.clone()]));

    let grid = [batch, runs, &channels.div_ceil(blocks.width())];
    l.launch("moments of runs of pixels", THREADS, |cx| {
        let (k, [image, run, block], source) = (cx.k, cx.split(cx.k.group(), grid), cx.operand(x, lanes));
        let (member, channel) = blocks.place(k, block);
        let channel = held_inside(cx, channel, (channels, blocks.width()), lanes);
        let (start, end) = (run * cx.size(length), ((run + 1) * cx.size(length)).min(cx.size(pixels)));
        let read = |pixel| source.read(&[(0..1, image), (1..last, pixel), (last..last + 1, channel)]);
        let first = (start + member).min(end - 1);
        let (origins, sums) =
            (read(first), Vec::from_iter((0..lanes).map(|_| [0; 2].map(|_| k.variable(k.constant(0f32))))));
        k.repeat(start + member, end, blocks.down * BURST, |top| {
            // Beyond the end, the first pixel adds nothing.
            let pixels = (0..BURST).map(|at| top + at * blocks.down).map(|pixel| pixel.lt(end).select(pixel, first));
            let burst = Vec::from_iter(pixels.map(read));
            for (lane, [sum, squares]) in sums.iter().enumerate() {
                let differences = burst.iter().map(|pixel| pixel[lane] - origins[lane]);
                sum.set(differences.clone().fold(sum.get(), |sum, difference| sum + difference));
                squares.set(differences.fold(squares.get(), |sum, difference| difference.fma(difference, sum)));
            }
        });
        let count = ((end - start + (blocks.down - 1) - member) / blocks.down).cast(DType::F32);
        let own = Vec::from_iter(origins.iter().zip(&sums).map(|(&origin, [sum, squares])| {
            let shift = sum.get() / count.max(1.0);
            (origin + shift, (squares.get() - sum.get() * shift).max(0.0))
        }));

        // Means are joined as differences from a pixel, so that equal pixels have exactly their own value as their mean.
        let (exchange, origins) = (Exchange::new(cx, blocks.down, blocks.across), read(start));
        let total = |terms| exchange.reduce(terms, |a, b| a + b);
        let shifts = total(own.iter().zip(&origins).map(|(&(mean, _), &origin)| (mean - origin) * count).collect());
        let whole = (end - start).cast(DType::F32);
        let means = Vec::from_iter(origins.iter().zip(shifts).map(|(&origin, shift)| origin + shift / whole));
        let deviations = own.iter().zip(&means).map(|(&(own, squares), &mean)| (own - mean, squares));
        let deviations = total(deviations.map(|(gap, squares)| (gap * count).fma(gap, squares)).collect());
        k.when(member.eq(0), || {
            for (view, values) in partial.iter().zip([means, deviations]) {
                cx.operand(view, lanes).write(&[(0..1, image), (1..2, run), (2..3, channel)], &values);
            }
        });
        Dim::product(grid)
    })?;

    let (rows, entries) = (batch * groups, runs * members);
    let teams = Teams::new(&rows, &entries, true, l.capabilities.multiprocessors);
    l.launch(&format!("moments of groups, {} threads for each", teams.size), THREADS, |cx| {
        let (k, team, sources) = (cx.k, teams.join(cx, &rows), partial.each_ref().map(|view| cx.operand(view, 1)));
        let [image, group] = cx.split(team.row, [batch, groups]);
        let read = |run, member, which: usize| {
            sources[which].read(&[(0..1, image), (1..2, run), (2..3, cx.size(members) * group + member)])[0]
        };
        let mut center = read(k.index(0), k.index(0), 0);
        let count = cx.size(&(pixels * members)).cast(DType::F32);
        // The first pass finds the mean, and the second the deviations from it.
        let [_, variance] = [false, true].map(|is_squared| {
            let sum = k.variable(k.constant(0f32));
            let burst = entries.div_ceil(teams.size).as_usize().map_or(BURST, |count| count.clamp(1, BURST));
            k.repeat(team.member, cx.size(&entries), teams.size * burst, |first| {
                for entry in (0..burst).map(|at| first + at * teams.size) {
                    let is_inside = entry.lt(cx.size(&entries));
                    let [run, member] = cx.split(is_inside.select(entry, first), [runs, members]);
                    let weight = (cx.size(pixels) - run * cx.size(length)).min(cx.size(length)).cast(DType::F32);
                    let gap = read(run, member, 0) - center;
                    let term = if is_squared { (gap * gap).fma(weight, read(run, member, 1)) } else { gap * weight };
                    sum.set(sum.get() + is_inside.select(term, 0.0));
                }
            });
            let mean = team.exchange.reduce(vec![sum.get()], |a, b| a + b)[0] / count;
            center = if is_squared { center } else { center + mean };
            mean
        });
        let scale = variance.like(1.0) / (variance + epsilon.to_f64()).unary(Unary::Sqrt);
        k.when(team.is_needed, || {
            k.repeat(team.member, cx.size(members), teams.size, |member| {
                let at = team.row * cx.size(members) + member;
                totals
                    .iter()
                    .zip([center, scale])
                    .for_each(|(view, value)| cx.operand(view, 1).write_flat(at, &[value]));
            });
        });
        teams.groups(&rows)
    })?;

    // An operand with a number for each group can't be read across groups.
    let (merges, rank) = (l.step.views().all(|view| with_channels(view, axes).is_some()), l.step.outputs[0].rank());
    let lanes = if merges { lanes } else { l.row_lanes(&l.step.inputs[0]).min(lanes) };
    // A thread with several pixels reads its channels' statistics and the epilogue's constants once for them all.
    let is_large = Dim::from(to_fill / 4).is_at_most(&Dim::product(&x.shape));
    let burst = if is_large { dividing(pixels, BURST / 2) } else { 1 };
    let spacing = &pixels.div_floor(burst);
    l.for_each("normalization of pixels", (&(batch * spacing * channels), lanes), |cx, at| {
        let [image, first, channel] = cx.split(at, [batch, spacing, channels]);
        let [means, scales] =
            totals.each_ref().map(|view| cx.operand(view, lanes).read(&[(0..1, image), (1..2, channel)]));
        let source = cx.operand(x, lanes);
        let output = if merges { cx.rearranged_output(lanes, merged) } else { cx.output(lanes) };
        let position = |at: usize| {
            [
                (0..1, image),
                (1..last, cx.size(spacing) * at + first),
                (last..if merges { last + 1 } else { rank }, channel),
            ]
        };
        let read = |at| source.read(&[(0..1, image), (1..last, position(at)[1].1), (last..last + 1, channel)]);
        for (at, values) in Vec::from_iter((0..burst).map(read)).into_iter().enumerate() {
            output.write(
                &position(at),
                &Vec::from_iter((0..lanes).map(|lane| (values[lane] - means[lane]) * scales[lane])),
            );
        }
    })
}
