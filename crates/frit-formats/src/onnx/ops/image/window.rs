//! The attributes that lay a sliding window on a tensor.

use frit_ir::{Binary, DType, Dim, Graph, List, Result, Value, Window, ensure};

use crate::onnx::context::Context;
use frit_nn::compose::Compose;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::onnx::ops) enum AutoPad {
    Explicit,
    Valid,
    /// An odd cell goes at the end.
    SameUpper,
    /// An odd cell goes at the start.
    SameLower,
}

impl AutoPad {
    pub fn read(cx: &Context) -> Result<Self> {
        let choices = [
            ("NOTSET", Self::Explicit),
            ("VALID", Self::Valid),
            ("SAME_UPPER", Self::SameUpper),
            ("SAME_LOWER", Self::SameLower),
        ];
        // Some exporters write an empty string for the default.
        if cx.attribute("auto_pad")? == Some("") { Ok(Self::Explicit) } else { cx.choice("auto_pad", &choices) }
    }

    /// The part of `total` padding that comes first.
    pub fn before(self, total: &Dim) -> Dim {
        if self == Self::SameUpper { total.div_floor(2) } else { total - total.div_floor(2) }
    }
}

/// A list attribute of `count` numbers. They are at least `least`, which is also their default.
pub(in crate::onnx::ops) fn per_axis(cx: &Context, name: &str, count: usize, least: usize) -> Result<Vec<usize>> {
    let given = cx.attribute::<Vec<usize>>(name)?.filter(|values| !values.is_empty());
    let values = given.unwrap_or_else(|| vec![least; count]);
    ensure!(values.len() == count, Invalid, "attribute {name:?} has {} values, but must have {count}", values.len());
    let in_range = values.iter().all(|value| (least..=i32::MAX as usize).contains(value));
    ensure!(in_range, Invalid, "attribute {name:?} is {}, but must lie between {least} and 2^31", List(&values));
    Ok(values)
}

/// The strides, dilations and pads as they are written.
pub(in crate::onnx::ops) fn explicit_window(cx: &Context, rank: usize) -> Result<Window> {
    let pads = per_axis(cx, "pads", 2 * rank, 0)?;
    Ok(Window {
        strides: per_axis(cx, "strides", rank, 1)?,
        dilations: per_axis(cx, "dilations", rank, 1)?,
        pads: (0..rank).map(|axis| (pads[axis].into(), pads[rank + axis].into())).collect(),
    })
}

/// The lengths between the first and the last axis of a tensor with channels last.
pub(in crate::onnx::ops) fn space(graph: &Graph, x: Value) -> Result<Vec<Dim>> {
    let shape = graph.shape(x);
    ensure!(shape.len() >= 3, Invalid, "the rank must be at least 3, not {}", shape.len());
    Ok(shape[1..shape.len() - 1].to_vec())
}

/// A window of a given size on a tensor of a given size.
pub(in crate::onnx::ops) struct Sliding {
    pub space: Vec<Dim>,
    pub taps: Vec<Dim>,
    pub window: Window,
}

impl Sliding {
    pub fn read(cx: &Context, space: Vec<Dim>, taps: Vec<Dim>) -> Result<Self> {
        let (rank, auto_pad) = (space.len(), AutoPad::read(cx)?);
        ensure!(taps.len() == rank, Invalid, "the window has {} axes, but the input has {rank}", taps.len());
        let mut sliding = Self { space, taps, window: explicit_window(cx, rank)? };
        for axis in (0..rank).filter(|_| auto_pad != AutoPad::Explicit) {
            let total = if auto_pad == AutoPad::Valid { Dim::ZERO } else { sliding.same_padding(axis) };
            let before = auto_pad.before(&total);
            sliding.window.pads[axis] = (before.clone(), total - before);
        }
        Ok(sliding)
    }

    /// The padding that leaves one window for each stride that is begun.
    fn same_padding(&self, axis: usize) -> Dim {
        let (length, stride, span) = (&self.space[axis], self.window.strides[axis], self.span(axis));
        let total = (length.div_ceil(stride) - 1) * stride + &span - length;
        // Without a maximum, the result's length simplifies.
        match span.as_usize() {
            Some(1) => Dim::ZERO,
            Some(span) if span >= stride => total,
            _ => total.maximum(0),
        }
    }

    /// The distance from a window's first tap to just after its last.
    pub fn span(&self, axis: usize) -> Dim {
        (&self.taps[axis] - 1) * self.window.dilations[axis] + 1
    }

    /// The tensor's lengths with their padding.
    pub fn padded(&self) -> Vec<Dim> {
        self.space.iter().zip(&self.window.pads).map(|(length, (before, after))| length + before + after).collect()
    }

    /// The number of windows along each axis.
    pub fn places(&self) -> Vec<Dim> {
        let places = |(axis, padded): (usize, Dim)| (padded - self.span(axis)).div_floor(self.window.strides[axis]) + 1;
        self.padded().into_iter().enumerate().map(places).collect()
    }

    /// Where each window starts on a padded axis, and the numbers of its taps. Both broadcast to `[places.., taps..]`.
    pub fn starts_and_taps(&self, graph: &mut Graph, axis: usize) -> Result<[Value; 2]> {
        let rank = self.space.len();
        let places = graph.iota(&self.places()[axis], axis, 2 * rank)?;
        let starts = graph.with_number(Binary::Mul, places, self.window.strides[axis] as f64)?;
        Ok([starts, graph.iota(&self.taps[axis], rank + axis, 2 * rank)?])
    }

    /// Where each tap lies on a padded axis. It broadcasts to `[places.., taps..]`.
    pub fn positions(&self, graph: &mut Graph, axis: usize) -> Result<Value> {
        let [starts, taps] = self.starts_and_taps(graph, axis)?;
        let offsets = graph.with_number(Binary::Mul, taps, self.window.dilations[axis] as f64)?;
        graph.binary(Binary::Add, starts, offsets)
    }

    /// Where each tap lies in the padded space, taken as one axis. The shape is `[places, taps]`.
    pub fn flat_positions(&self, graph: &mut Graph) -> Result<Value> {
        let axes = (0..self.space.len()).map(|axis| self.positions(graph, axis)).collect::<Result<Vec<_>>>()?;
        let flat = flat_index(graph, axes.into_iter().zip(self.padded()))?;
        self.as_table(graph, flat)
    }

    /// From `[places.., taps..]` to `[places, taps]`.
    pub fn as_table(&self, graph: &mut Graph, x: Value) -> Result<Value> {
        graph.reshape(x, &[Dim::product(&self.places()), Dim::product(&self.taps)])
    }
}

/// The row-major position, from the `i64` position and the length of each axis.
pub(in crate::onnx::ops) fn flat_index(
    graph: &mut Graph,
    axes: impl IntoIterator<Item = (Value, Dim)>,
) -> Result<Value> {
    let mut flat = None;
    for (position, length) in axes {
        let length = graph.number(&length, DType::I64)?;
        let outer = flat.map(|outer| graph.binary(Binary::Mul, outer, length)).transpose()?;
        flat = Some(graph.plus(position, outer)?);
    }
    flat.map_or_else(|| graph.scalar(0i64), Ok)
}
