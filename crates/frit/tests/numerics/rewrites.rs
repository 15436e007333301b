//! A graph for each rewrite that touches arithmetic.

use frit_ir::{Binary, DType, Dim, Op, PadMode, Reduction, Result, Tensor, Unary, Value, Window};
use rand::Rng;

use crate::Family;
use crate::case::Constants::{Counts, Differences, Huge, Integers, Singular, Small, Tiny};
use crate::case::{Case, dims};

const NODES: usize = 40;
const EDGES: usize = 200;

/// A batch normalization, or a part of one.
fn scales_and_shifts(c: &mut Case, mut y: Value, depth: usize, width: usize) -> Result<Value> {
    if c.rng.random() {
        y = c.biased(y, depth)?;
    }
    let function = if matches!(c.constants, Huge | Tiny) { Binary::Mul } else { c.pick(&[Binary::Mul, Binary::Div]) };
    y = c.factors(&[width]).and_then(|factors| c.g.binary(function, y, factors))?;
    c.biased(y, 0)
}

#[test]
fn scales_folded_into_weights() {
    let matmul = |c: &mut Case| {
        let (depth, width) = (c.pick(&[6, 19]), c.pick(&[4, 33]));
        let y = c.input(&[7, depth]).and_then(|x| c.linear(x, width))?;
        scales_and_shifts(c, y, depth, width)
    };
    let conv = |c: &mut Case| {
        let y = c.input(&[1, 6, 5, 3]).and_then(|x| c.conv(x, &[9, 3, 3, 3], Window::plain(2), 1))?;
        scales_and_shifts(c, y, 27, 9)
    };
    for build in [matmul, conv] {
        Family::new("fold into the weights", build).with(&[Differences, Counts, Singular, Huge, Tiny]).check();
    }
}

#[test]
fn merged_biases() {
    let build = |c: &mut Case| {
        let y = c.input(&[7, 12]).and_then(|x| c.linear(x, 9))?;
        c.biased(y, 12).and_then(|y| c.biased(y, 0))
    };
    Family::new("fold into the weights", build).with(&[Counts]).check();
}

#[test]
fn constants_multiplied_ahead() {
    let on_right = |c: &mut Case| {
        let mut y = c.input(&[50, 16]).and_then(|x| c.linear(x, 31))?;
        if c.rng.random() {
            y = c.biased(y, 16)?;
        }
        c.linear(y, 5)
    };
    let on_left = |c: &mut Case| {
        let y = c.input(&[16, 50])?;
        [[31, 16], [5, 31]].iter().try_fold(y, |y, shape| c.weights(shape).and_then(|w| c.g.matmul(w, y)))
    };
    for build in [on_right, on_left] {
        Family::new("multiply the constants", build).with(&[Differences, Counts, Integers, Huge, Tiny]).check();
    }
}

#[test]
fn matmuls_that_share_their_left_side() {
    let build = |c: &mut Case| {
        let x = c.input(&[9, 20])?;
        let parts = [c.linear(x, 8)?, c.linear(x, 17).and_then(|y| c.biased(y, 0))?];
        c.g.concat(&parts, 1)
    };
    Family::new("merge products", build).with(&[Differences]).check();
}

#[test]
fn small_layers_and_a_slice_of_their_rows() {
    let build = |c: &mut Case| {
        let hidden = c.input(&[8, 20]).and_then(|x| c.linear(x, 24)).and_then(|y| c.biased(y, 20))?;
        let y = c.with_number(Binary::Max, hidden, 0.0).and_then(|y| c.linear(y, 7))?;
        c.g.slice(y, 0, 2, 3)
    };
    Family::new("f32[3, 7]", build).on_gpu("keep rows on chip").with(&[Differences, Counts]).check();
}

#[test]
fn a_pool_before_its_convolution() {
    let build = |c: &mut Case| {
        let x = c.input(&[1, 6, 6, 10])?;
        // Sums of these are not exact, while their differences are.
        let x = c.with_number(Binary::Mul, x, 41.0)?;
        let y = c.conv(x, &[5, 1, 1, 10], Window::plain(2), 1)?;
        let window = Window { strides: vec![2, 2], ..Window::plain(2) };
        c.g.apply(Op::Pool { kind: Reduction::Sum, taps: vec![2, 2], window }, &[y])
    };
    Family::new("pool before", build).with(&[Differences]).check();
    let of_an_input = |c: &mut Case| {
        let y = c.input(&[1, 6, 6, 10]).and_then(|x| c.conv(x, &[5, 1, 1, 10], Window::plain(2), 1))?;
        let window = Window { strides: vec![2, 2], ..Window::plain(2) };
        c.g.apply(Op::Pool { kind: Reduction::Sum, taps: vec![2, 2], window }, &[y])
    };
    Family::new("pool before", of_an_input).with(&[Small]).check();
}

#[test]
fn padding_taken_into_a_convolution() {
    let build = |c: &mut Case| {
        let pads = [0, 1, 1, 0].map(|pad: i64| (Dim::from(pad), Dim::from(pad))).to_vec();
        let inputs = [c.input(&[1, 9, 9, 16])?, c.g.scalar(0f32)?];
        let inputs = [c.g.apply(Op::Pad { pads, mode: PadMode::Constant }, &inputs)?, c.factors(&[2, 3, 3, 16])?];
        c.g.apply(Op::Conv { window: Window::plain(2), groups: 1 }, &inputs)
    };
    Family::new("conv pads", build).with(&[Singular]).check();
}

/// `A x`, where each node has eight sources. If it `subtracts`, their entries are 1 and -1.
fn spmm(c: &mut Case, x: Value, subtracts: bool) -> Result<Value> {
    let sources = c.indices(8 * NODES, NODES)?;
    let targets = c.g.constant(Tensor::vector((0..8 * NODES as i64).map(|edge| edge / 8).collect()))?;
    let entries = match subtracts {
        true => c.g.constant(Tensor::new(&[8 * NODES, 1], [1f32, -1.0].repeat(4 * NODES))?)?,
        false => c.factors(&[8 * NODES, 1])?,
    };
    let messages = c.g.gather(x, sources, 0).and_then(|rows| c.g.binary(Binary::Mul, rows, entries))?;
    c.scatter(Reduction::Sum, messages, targets, NODES)
}

#[test]
fn spmm_and_matmul_in_either_order() {
    let narrowing = |c: &mut Case| {
        // The differences are the sparse matrix's, so the weights that get them are not used.
        c.weights(&[1, 1])?;
        c.input(&[NODES, 96]).and_then(|x| spmm(c, x, c.constants == Differences)).and_then(|y| c.linear(y, 8))
    };
    Family::new("A(XW)", narrowing).with(&[Differences, Singular, Huge, Tiny]).check();
    let widening = |c: &mut Case| {
        let y = c.input(&[NODES, 12]).and_then(|x| c.linear(x, 96))?;
        spmm(c, y, false)
    };
    Family::new("(AX)W", widening).with(&[Differences, Small, Singular, Huge, Tiny]).check();
    let unweighted = |c: &mut Case| {
        let y = c.input(&[NODES, 12]).and_then(|x| c.linear(x, 96))?;
        let (sources, targets) = (c.indices(EDGES, NODES)?, c.targets(EDGES, NODES)?);
        c.g.gather(y, sources, 0).and_then(|rows| c.scatter(Reduction::Sum, rows, targets, NODES))
    };
    Family::new("(AX)W", unweighted).with(&[Small]).check();
}

#[test]
fn a_mean_divided_after_its_matmul() {
    let build = |c: &mut Case| {
        let (x, sources, targets) = (c.input(&[NODES, 96])?, c.indices(EDGES, NODES)?, c.targets(EDGES, NODES - 3)?);
        let sums = c.g.gather(x, sources, 0).and_then(|rows| c.scatter(Reduction::Sum, rows, targets, NODES))?;
        let counts =
            c.g.fill(1f32, &dims(&[EDGES, 1])).and_then(|ones| c.scatter(Reduction::Sum, ones, targets, NODES))?;
        let divisors =
            if c.constants == Singular { c.factors(&[NODES, 1])? } else { c.with_number(Binary::Max, counts, 1.0)? };
        c.g.binary(Binary::Div, sums, divisors).and_then(|mean| c.linear(mean, 8))
    };
    Family::new("A(XW)", build).with(&[Differences, Singular]).check();
}

#[test]
fn an_aggregate_and_own_rows_in_one_matmul() {
    let build = |c: &mut Case| {
        let (x, own) = (c.input(&[NODES, 12])?, c.input(&[NODES, 10])?);
        let own = c.linear(own, 24).and_then(|y| c.biased(y, 10))?;
        let neighbors = spmm(c, x, false).and_then(|y| c.linear(y, 24)).and_then(|y| c.biased(y, 0))?;
        c.g.binary(Binary::Add, neighbors, own)
    };
    Family::new("make one product of the aggregate", build).on_gpu("aggregate").with(&[Differences, Counts]).check();
}

#[test]
fn matmuls_moved_from_edges_to_nodes() {
    // With differences, the rows' own weights are zero, so that only exact differences are multiplied.
    let edge_conv = |c: &mut Case| {
        let (x, sources, targets) = (c.input(&[NODES, 24])?, c.indices(EDGES, NODES)?, c.targets(EDGES, NODES)?);
        let (own, other) = (c.g.gather(x, targets, 0)?, c.g.gather(x, sources, 0)?);
        let both = c.g.binary(Binary::Sub, other, own).and_then(|gap| c.g.concat(&[own, gap], 1))?;
        let unread = if c.constants == Differences { 24 } else { 0 };
        let weights =
            (0..48 * 30).map(|at| if at / 30 < unread { 0.0 } else { c.rng.random_range(-0.4..0.4f64) as f32 });
        let weights = c.g.constant(Tensor::new(&[48, 30], weights.collect())?)?;
        c.g.matmul(both, weights).and_then(|messages| c.scatter(Reduction::Max, messages, targets, NODES))
    };
    Family::new("before rows are added or subtracted", edge_conv).with(&[Differences]).check();
    let concatenated = |c: &mut Case| {
        let (x, sources, targets) = (c.input(&[NODES, 24])?, c.indices(EDGES, NODES)?, c.targets(EDGES, NODES)?);
        let ends = [c.g.gather(x, targets, 0)?, c.g.gather(x, sources, 0)?];
        let messages = c.g.concat(&ends, 1).and_then(|both| c.linear(both, 30))?;
        c.scatter(Reduction::Max, messages, targets, NODES)
    };
    Family::new("before it is gathered", concatenated).with(&[Differences, Counts]).check();
}

#[test]
fn messages_summed_before_their_matmul() {
    let build = |c: &mut Case| {
        let (features, targets) = (c.input(&[EDGES, 16])?, c.targets(EDGES, NODES - 3)?);
        let messages = c
            .with_number(Binary::Mul, features, if c.constants == Small { 0.9 } else { 41.0 })
            .and_then(|x| c.linear(x, 20))?;
        let messages = c.factors(&[20]).and_then(|bias| c.g.binary(Binary::Add, messages, bias))?;
        c.scatter(Reduction::Sum, messages, targets, NODES)
    };
    Family::new("before their matmul", build).with(&[Differences, Small, Singular]).check();
}

#[test]
fn a_matrix_kept_sparse() {
    let build = |c: &mut Case| {
        let (positions, values) = match c.constants {
            Differences => ((0..60).map(|entry| entry / 3 * 997).collect(), [1e7f32, -1e7, 1.0].repeat(20)),
            _ => (
                (0..60).map(|entry| entry * 331i64).collect(),
                (0..60).map(|_| c.rng.random_range(-1.0..1.0)).collect(),
            ),
        };
        let inputs = [
            c.g.fill(0f32, &dims(&[150 * 140]))?,
            c.g.constant(Tensor::vector::<i64>(positions))?,
            c.g.constant(Tensor::vector(values))?,
        ];
        let flat = c.g.apply(Op::Scatter { axis: 0, combine: Some(Reduction::Sum) }, &inputs)?;
        let (matrix, x) = (c.g.reshape(flat, &dims(&[150, 140]))?, c.input(&[140, 6])?);
        c.g.matmul(matrix, x)
    };
    Family::new("keep the matrix sparse", build).skipping_zeros().with(&[Differences]).check();
}

#[test]
fn dequantized_matmuls() {
    let build = |c: &mut Case| {
        let [a, b] = [[9, 24], [24, 10]].map(|shape| {
            Tensor::new(&shape, (0..shape[0] * shape[1]).map(|_| c.rng.random_range(-100..100i8)).collect())
        });
        let (a, b) = (c.given(a?)?, c.g.constant(b?)?);
        let mut dequantize = |integers, shape: &[usize]| {
            let (wide, scales) = (c.g.cast(integers, DType::F32)?, c.factors(shape)?);
            c.g.binary(Binary::Mul, wide, scales)
        };
        let (a, b) = (dequantize(a, &[9, 1])?, dequantize(b, &[1, 10])?);
        c.g.matmul(a, b)
    };
    Family::new("scale their sums", build).on_gpu("matmul").with(&[Singular]).check();
}

#[test]
fn activations() {
    let gelu = |c: &mut Case| {
        let x = c.input(&[5, 37])?;
        let curve = c.with_number(Binary::Div, x, 2f32.sqrt()).and_then(|x| c.g.unary(Unary::Erf, x))?;
        let product = c.with_number(Binary::Add, curve, 1.0).and_then(|gate| c.g.binary(Binary::Mul, x, gate))?;
        c.with_number(Binary::Mul, product, 0.5)
    };
    Family::new("gelu(", gelu).check();
    let silu = |c: &mut Case| {
        let x = c.input(&[5, 37])?;
        c.g.unary(Unary::Sigmoid, x).and_then(|gate| c.g.binary(Binary::Mul, x, gate))
    };
    Family::new("silu(", silu).check();
}

#[test]
fn normalizations() {
    let build = |c: &mut Case| {
        let width = c.pick(&[5, 64, 100]);
        let mut x = c.input(&[6, width])?;
        if c.rng.random() {
            x = c.g.reduce(Reduction::Mean, x, &[1]).and_then(|mean| c.g.binary(Binary::Sub, x, mean))?;
        }
        let variance =
            c.with_number(Binary::Pow, x, 2.0).and_then(|square| c.g.reduce(Reduction::Mean, square, &[1]))?;
        let spread = c.with_number(Binary::Add, variance, 1e-5).and_then(|sum| c.g.unary(Unary::Sqrt, sum))?;
        c.g.binary(Binary::Div, x, spread)
    };
    Family::new("normalize", build).check();
}

#[test]
fn identities() {
    // The sum makes a negative zero positive, and the quotient shows its sign.
    let build = |c: &mut Case| {
        let (x, one) = (c.input(&[3, 20])?, c.g.scalar(1f32)?);
        let steps = [(Binary::Mul, -1.0), (Binary::Add, 0.0), (Binary::Div, 4.0), (Binary::Pow, 3.0)];
        let y = steps.into_iter().try_fold(x, |y, (function, number)| c.with_number(function, y, number))?;
        c.g.binary(Binary::Div, one, y)
    };
    Family::new("0.25", build).check();
}

fn slice(c: &mut Case, x: Value, [start, len, step]: [usize; 3]) -> Result<Value> {
    c.g.apply(Op::Slice { axis: c.g.rank(x) - 1, start: start.into(), len: len.into(), step: step as i64 }, &[x])
}

#[test]
fn rotary_embeddings() {
    let build = |c: &mut Case| {
        let (half, is_interleaved) = (c.pick(&[3, 16]), c.rng.random());
        let x = c.input(&[5, 2, 2 * half]).and_then(|x| c.g.transpose(x, &[1, 0, 2]))?;
        let places = if is_interleaved { [[0, half, 2], [1, half, 2]] } else { [[0, half, 1], [half, half, 1]] };
        let (first, second) = (slice(c, x, places[0])?, slice(c, x, places[1])?);
        let mut parts = [c.g.unary(Unary::Neg, second)?, first];
        for part in parts.iter_mut().filter(|_| is_interleaved) {
            *part = c.g.reshape(*part, &dims(&[2, 5, half, 1]))?;
        }
        let turned = c.g.apply(Op::Concat(c.g.rank(parts[0]) - 1), &parts)?;
        let turned = c.g.reshape(turned, &dims(&[2, 5, 2 * half]))?;
        let (cos, sin) = (c.factors(&[1, 5, 2 * half])?, c.factors(&[1, 5, 2 * half])?);
        let (kept, turned) = (c.g.binary(Binary::Mul, x, cos)?, c.g.binary(Binary::Mul, sin, turned)?);
        c.g.binary(Binary::Add, kept, turned)
    };
    Family::new("add(mul($0, $1), mul($2, $3))", build).check();
}

#[test]
fn gates_from_one_matmul() {
    let build = |c: &mut Case| {
        let half = c.pick(&[111, 160]);
        let both = c.input(&[2, 4, 300]).and_then(|x| c.linear(x, 2 * half)).and_then(|y| c.biased(y, 300))?;
        let (values, gates) = (slice(c, both, [0, half, 1])?, slice(c, both, [half, half, 1])?);
        c.g.unary(Unary::Silu, gates).and_then(|gates| c.g.binary(Binary::Mul, values, gates))
    };
    Family::new("mul($2, silu(add($0, $1)))", build).check();
}
