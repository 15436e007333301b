//! A graph for each method of convolution and of attention.

use frit_ir::{Binary, Dim, Op, Result, Value, Window};
use rand::Rng;

use crate::Family;
use crate::case::Case;
use crate::case::Constants::{Counts, Differences};

/// Winograd's transforms add and scale up to 36 values before a product, and as many after it.
const WINOGRAD_SUM: f64 = 1e-4;

fn padded(pads: &[(usize, usize)]) -> Window {
    let pads: Vec<_> = pads.iter().map(|&(before, after)| (Dim::from(before), Dim::from(after))).collect();
    Window { pads: pads.clone(), ..Window::plain(pads.len()) }
}

/// A 3x3 convolution of an image with this many channels.
fn conv(c: &mut Case, [side, inputs, outputs]: [usize; 3], groups: usize) -> Result<Value> {
    let x = c.input(&[1, side, side + 1, inputs])?;
    c.conv(x, &[outputs, 3, 3, inputs / groups], padded(&[(1, 1); 2]), groups)
}

fn check_conv(trigger: &'static str, build: fn(&mut Case) -> Result<Value>) {
    Family::new(trigger, build).on_gpu("conv").with(&[Differences, Counts]).check();
}

#[test]
fn direct_convolutions() {
    check_conv("indirect", |c| conv(c, [7, 5, 19], 1));
    check_conv("depthwise", |c| conv(c, [9, 20, 20], 20));
    check_conv("groups=4", |c| conv(c, [6, 16, 16], 4));
    check_conv("conv", |c| conv(c, [6, 24, 1], 1));
    check_conv("planar", |c| conv(c, [32, 2, 2], 1));
    check_conv("phases", |c| {
        let inputs = [c.input(&[1, 5, 4, 6])?, c.weights(&[6, 3, 3, 10])?];
        c.g.apply(Op::ConvTranspose { window: Window { strides: vec![2, 2], ..Window::plain(2) }, groups: 1 }, &inputs)
    });
}

#[test]
fn winograd_over_an_image() {
    let family = Family::new("Winograd F(4x4, 3x3)", |c| conv(c, [15, 32, 32], 1));
    family.on_gpu("conv").rounding_sums_by(WINOGRAD_SUM).large().with(&[Counts]).check();
}

#[test]
fn winograd_along_a_causal_line() {
    let build = |c: &mut Case| c.input(&[1, 160, 32]).and_then(|x| c.conv(x, &[32, 7, 32], padded(&[(6, 0)]), 1));
    Family::new("Winograd", build).on_gpu("conv").rounding_sums_by(WINOGRAD_SUM).large().with(&[Differences]).check();
}

/// Attention as exporters spell it, with no mask, a causal one or one for padding.
fn attention(c: &mut Case, queries: usize, keys: usize) -> Result<Value> {
    let (q, k, v) = (c.input(&[2, queries, 16])?, c.input(&[2, keys, 16])?, c.input(&[2, keys, 16])?);
    let scores = c.g.transpose(k, &[0, 2, 1]).and_then(|k| c.g.matmul(q, k))?;
    let mut scores = c.with_number(Binary::Mul, scores, 0.25)?;
    let hidden = match c.rng.random_range(0..3) {
        0 => None,
        1 => Some(c.mask(&[1, queries, keys], |at| at % keys > at / keys + keys - queries)?),
        _ => Some(c.mask(&[2, 1, keys], |at| at % keys >= keys / (2 + at / keys))?),
    };
    if let Some(hidden) = hidden {
        let fill = c.pick(&[f32::NEG_INFINITY, f32::MIN]);
        scores = c.g.scalar(fill).and_then(|fill| c.g.select(hidden, fill, scores))?;
    }
    c.g.softmax(scores, 2).and_then(|weights| c.g.matmul(weights, v))
}

#[test]
fn attention_for_few_queries() {
    Family::new("keys across lanes", |c| attention(c, 1, 45)).on_gpu("attention").skipping_zeros().check();
}

#[test]
fn attention_for_many_queries() {
    Family::new("queries across lanes", |c| attention(c, 33, 37)).on_gpu("attention").skipping_zeros().check();
}

/// Attention under a mask that compares positions, which may also have a window and padding, and may hide whole rows.
fn banded_attention(c: &mut Case, queries: usize, keys: usize) -> Result<Value> {
    let (q, k, v) = (c.input(&[2, queries, 16])?, c.input(&[2, keys, 16])?, c.input(&[2, keys, 16])?);
    let scores = c.g.transpose(k, &[0, 2, 1]).and_then(|k| c.g.matmul(q, k))?;
    let (key, query, first) = (c.g.iota(&keys.into(), 2, 3)?, c.g.iota(&queries.into(), 1, 3)?, keys - queries);
    let (ahead, fill) = (c.pick(&[0.0, -3.0]), c.pick(&[f32::NEG_INFINITY, f32::MIN, -1e4]));
    let query = c.g.map(&[query], |e, x| e.add(x[0], first as f64 + if fill.is_finite() { ahead } else { 0.0 }))?;
    let mut hidden = c.g.binary(Binary::Lt, query, key)?;
    if c.rng.random() {
        let behind = c.g.map(&[key], |e, x| e.add(x[0], 20.0)).and_then(|end| c.g.binary(Binary::Le, end, query))?;
        hidden = c.g.binary(Binary::Or, hidden, behind)?;
    }
    if c.rng.random() {
        hidden = c.mask(&[2, 1, keys], |at| at % 7 == 5).and_then(|padding| c.g.binary(Binary::Or, hidden, padding))?;
    }
    let scores = c.g.scalar(fill).and_then(|fill| c.g.select(hidden, fill, scores))?;
    c.g.softmax(scores, 2).and_then(|weights| c.g.matmul(weights, v))
}

#[test]
fn attention_with_key_ranges() {
    Family::new("key_ends", |c| banded_attention(c, 70, 75)).skipping_zeros().check();
    Family::new("key_ends", |c| banded_attention(c, 2, 300)).skipping_zeros().check();
}
