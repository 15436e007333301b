//! Pooling, and its inverse.

use frit_ir::{Binary, DType, Dim, Graph, Op, Reduction, Result, Scalar, Unary, Value, Window, ensure};

use super::window::{AutoPad, Sliding, explicit_window, flat_index, per_axis, space};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::compose::{Compose, clamp};

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::one("AveragePool", average_pool).note("not with count_include_pad where a dilated window overhangs"),
    Operator::one("GlobalAveragePool", |cx| global_pool(cx, Reduction::Mean)),
    Operator::one("GlobalLpPool", global_lp_pool),
    Operator::one("GlobalMaxPool", |cx| global_pool(cx, Reduction::Max)),
    Operator::one("LpPool", lp_pool),
    Operator::many("MaxPool", max_pool),
    Operator::one("MaxUnpool", max_unpool),
];

fn kernel_shape(cx: &Context, rank: usize) -> Result<Vec<usize>> {
    cx.required::<&[i64]>("kernel_shape")?;
    per_axis(cx, "kernel_shape", rank, 1)
}

/// ONNX Runtime rounds the number of strides toward zero, so a window that is too long for its axis by less than a
/// stride still has one place. This is how far it then reaches beyond the axis.
fn lone_overhang(graph: &mut Graph, span: &Dim, padded: &Dim, stride: usize) -> Result<Dim> {
    match (span - padded).as_const() {
        Some(excess) if excess > 0 && excess.unsigned_abs() < stride as u64 => return Ok(excess.into()),
        // The rare input that fails this gets a variant with numbers for its sizes, so the others keep simple ones.
        None if stride > 1 && !padded.depends_on_data() => {
            graph.require_at_most(span, padded, "the window is larger than the input")?;
        }
        _ => {}
    }
    Ok(Dim::ZERO)
}

/// A pool's window on a tensor with channels last.
struct Pool {
    taps: Vec<usize>,
    /// Its pads include the overhang.
    sliding: Sliding,
    /// How far windows may reach beyond the padding of each axis.
    overhang: Vec<Dim>,
}

impl Pool {
    fn read(cx: &mut Context, x: Value) -> Result<Self> {
        let space = space(&cx.graph, x)?;
        let taps = kernel_shape(cx, space.len())?;
        let mut sliding = Sliding::read(cx, space, taps.iter().map(|&taps| taps.into()).collect())?;
        let mut overhang = vec![Dim::ZERO; taps.len()];
        if cx.attribute_or("ceil_mode", false)? && AutoPad::read(cx)? == AutoPad::Explicit {
            for (axis, overhang) in overhang.iter_mut().enumerate() {
                // Enough to round up, but not enough for a window to start in the padding.
                let room = sliding.span(axis) - 1 - &sliding.window.pads[axis].1;
                *overhang = room.minimum(sliding.window.strides[axis] - 1).maximum(0);
                sliding.window.pads[axis].1 = &sliding.window.pads[axis].1 + &*overhang;
            }
        } else {
            for (axis, padded) in sliding.padded().into_iter().enumerate() {
                let (span, stride) = (sliding.span(axis), sliding.window.strides[axis]);
                overhang[axis] = lone_overhang(&mut cx.graph, &span, &padded, stride)?;
                sliding.window.pads[axis].1 = &sliding.window.pads[axis].1 + &overhang[axis];
            }
        }
        Ok(Self { taps, sliding, overhang })
    }

    fn apply(&self, graph: &mut Graph, kind: Reduction, x: Value) -> Result<Value> {
        graph.apply(Op::Pool { kind, taps: self.taps.clone(), window: self.sliding.window.clone() }, &[x])
    }

    /// How many cells each window averages.
    fn divisors(&self, graph: &mut Graph, dtype: DType, counts_padding: bool) -> Result<Value> {
        let mut window = self.sliding.window.clone();
        let mut counted = self.sliding.space.clone();
        if counts_padding {
            self.require_agreed_divisors(graph)?;
            counted = self.sliding.padded().iter().zip(&self.overhang).map(|(padded, over)| padded - over).collect();
            window.pads = self.overhang.iter().map(|overhang| (Dim::ZERO, overhang.clone())).collect();
        }
        if window.pads == Window::plain(counted.len()).pads {
            return graph.number(&Dim::product(&self.sliding.taps), dtype);
        }
        let ones = graph.fill(Scalar::from_f64(dtype, 1.0), &[&[Dim::ONE], &counted[..], &[Dim::ONE]].concat())?;
        graph.apply(Op::Pool { kind: Reduction::Sum, taps: self.taps.clone(), window }, &[ones])
    }

    /// ONNX's tests count the overhang of a dilated window as padding, and ONNX Runtime does not, so neither is chosen.
    fn require_agreed_divisors(&self, graph: &mut Graph) -> Result<()> {
        let window = &self.sliding.window;
        for (axis, (places, padded)) in self.sliding.places().iter().zip(self.sliding.padded()).enumerate() {
            if window.dilations[axis] > 1 && self.overhang[axis] != 0 {
                let end = (places - 1) * window.strides[axis] + self.sliding.span(axis);
                let wrong = "count_include_pad is not supported where ceil_mode lets a dilated window overhang";
                graph.require_at_most(&end, &(padded - &self.overhang[axis]), wrong)?;
            }
        }
        Ok(())
    }

    /// Where each tap lies on an axis without its padding. One in the padding moves to its window's nearest real tap.
    fn real_positions(&self, graph: &mut Graph, axis: usize) -> Result<Value> {
        let [starts, taps] = self.sliding.starts_and_taps(graph, axis)?;
        let before = graph.size(&self.sliding.window.pads[axis].0)?;
        let last = graph.size(&(&self.sliding.space[axis] - 1))?;
        let dilation = self.sliding.window.dilations[axis] as f64;
        graph.map(&[starts, taps, before, last], |e, args| {
            let (start, offset) = (e.sub(args[0], args[2])?, e.mul(args[1], dilation)?);
            let (position, room) = (e.add(start, offset)?, e.sub(args[3], start)?);
            let (first, spare) = (e.binary(Binary::Mod, start, dilation)?, e.binary(Binary::Mod, room, dilation)?);
            let last = e.sub(args[3], spare)?;
            let position = e.max(position, first)?;
            clamp(e, position, 0.0, last)
        })
    }

    /// The position of each window's maximum in all of `x`, which has channels first.
    fn winners(&self, graph: &mut Graph, x: Value, column_major: bool) -> Result<Value> {
        let mut axes = Vec::new();
        for (axis, length) in self.sliding.space.iter().enumerate() {
            axes.push((self.real_positions(graph, axis)?, length.clone()));
        }
        let table = flat_index(graph, axes.clone()).and_then(|flat| self.sliding.as_table(graph, flat))?;
        if column_major {
            axes.reverse();
        }
        let reported = flat_index(graph, axes).and_then(|flat| self.sliding.as_table(graph, flat))?;
        let (planes, area) = (graph.shape(x)[..2].to_vec(), Dim::product(&self.sliding.space));
        let x = graph.reshape(x, &[Dim::product(&planes), area.clone()])?;
        let windows = graph.gather(x, table, 1)?;
        let best = graph.apply(Op::ArgReduce { axis: 2, largest: true, last: false }, &[windows])?;
        let shape = graph.shape(windows).to_vec();
        let reported = graph.broadcast(reported, &shape)?;
        let within = graph.apply(Op::GatherElements(2), &[reported, best])?;
        let plane = graph.iota(&shape[0], 0, 3)?;
        let flat = flat_index(graph, [(plane, shape[0].clone()), (within, area)])?;
        graph.reshape(flat, &[planes, self.sliding.places()].concat())
    }
}

fn max_pool(cx: &mut Context) -> Result<Vec<Value>> {
    let x = cx.input(0)?;
    let turned = cx.graph.channels_last(x)?;
    let pool = Pool::read(cx, turned)?;
    let y = pool.apply(&mut cx.graph, Reduction::Max, turned)?;
    let mut outputs = vec![cx.graph.channels_first(y)?];
    if cx.wants(1) {
        let column_major = cx.attribute_or("storage_order", false)?;
        outputs.push(pool.winners(&mut cx.graph, x, column_major)?);
    }
    Ok(outputs)
}

/// The average pool of `x`, which has channels last.
pub(in crate::onnx::ops) fn average(cx: &mut Context, x: Value) -> Result<Value> {
    let (pool, counts_padding) = (Pool::read(cx, x)?, cx.attribute_or("count_include_pad", false)?);
    let g = &mut cx.graph;
    let wide = g.widen(x)?;
    let (sums, divisors) = (pool.apply(g, Reduction::Sum, wide)?, pool.divisors(g, g.dtype(wide), counts_padding)?);
    let means = g.binary(Binary::Div, sums, divisors)?;
    g.cast(means, g.dtype(x))
}

fn average_pool(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0).and_then(|x| cx.graph.channels_last(x))?;
    let y = average(cx, x)?;
    cx.graph.channels_first(y)
}

/// The `p`-norms of the parts of `x` that `sum` adds up.
fn norms(cx: &mut Context, x: Value, sum: impl FnOnce(&mut Graph, Value) -> Result<Value>) -> Result<Value> {
    let p = cx.attribute_or("p", 2.0f64)?;
    ensure!(p > 0.0, Invalid, "attribute \"p\" is {p}, but must be positive");
    let g = &mut cx.graph;
    let magnitudes = g.widen(x).and_then(|wide| g.unary(Unary::Abs, wide))?;
    let powers = g.with_number(Binary::Pow, magnitudes, p)?;
    let sums = sum(g, powers)?;
    let norms = g.with_number(Binary::Pow, sums, p.recip())?;
    g.cast(norms, g.dtype(x))
}

fn lp_pool(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0).and_then(|x| cx.graph.channels_last(x))?;
    let pool = Pool::read(cx, x)?;
    let y = norms(cx, x, |g, powers| pool.apply(g, Reduction::Sum, powers))?;
    cx.graph.channels_first(y)
}

fn over_space(graph: &mut Graph, kind: Reduction, x: Value) -> Result<Value> {
    graph.reduce(kind, x, &Vec::from_iter(2..graph.rank(x)))
}

fn global_pool(cx: &mut Context, kind: Reduction) -> Result<Value> {
    cx.input(0).and_then(|x| over_space(&mut cx.graph, kind, x))
}

fn global_lp_pool(cx: &mut Context) -> Result<Value> {
    norms(cx, cx.input(0)?, |g, powers| over_space(g, Reduction::Sum, powers))
}

fn max_unpool(cx: &mut Context) -> Result<Value> {
    let (x, indices) = (cx.input(0)?, cx.input(1)?);
    let mut shape = cx.graph.shape(x).to_vec();
    ensure!(shape.len() >= 3, Invalid, "the rank must be at least 3, not {}", shape.len());
    cx.graph.require_shape(indices, &shape, "the indices")?;
    let (taps, window) = (kernel_shape(cx, shape.len() - 2)?, explicit_window(cx, shape.len() - 2)?);
    for (axis, (before, after)) in window.pads.iter().enumerate() {
        shape[axis + 2] = (&shape[axis + 2] - 1) * window.strides[axis] + taps[axis] - before - after;
    }
    if let Some(wanted) = cx.optional(2)? {
        shape = cx.lengths(wanted)?;
    }
    let g = &mut cx.graph;
    let empty = g.zeros(g.dtype(x), &[Dim::product(&shape)])?;
    let y = g.apply(Op::Scatter { axis: 0, combine: None }, &[empty, indices, x])?;
    g.reshape(y, &shape)
}
