//! Each test builds a graph as an exporter would spell it, and shows the steps that it compiles to.

use expect_test::{Expect, expect};
use frit_ir::{Binary, DType, Dim, Graph, Limits, Op, Reduction, Result, Tensor, TensorType, Unary, Value, Window};

use crate::{Options, Step, Target, View, compile};

/// A device whose heavy kernels need dense rows.
struct Typical;

impl Target for Typical {
    fn widens(&self, _: DType) -> bool {
        true
    }

    fn takes_epilogue(&self, op: &Op, _: DType, _: DType) -> bool {
        matches!(op, Op::MatMul | Op::Conv { .. } | Op::Normalize { .. })
    }

    fn reads(&self, _: &Op, _: usize, view: &View, is_weight: bool) -> bool {
        is_weight || view.has_dense_rows()
    }

    fn writes(&self, op: &Op, view: &View) -> bool {
        matches!(op, Op::Map(_)) || view.has_dense_rows()
    }

    fn overwrites(&self, step: &Step, _: usize) -> bool {
        matches!(step.op, Op::Map(_))
    }
}

#[track_caller]
fn check(build: impl FnOnce(&mut Graph) -> Result<Value>, steps: &Expect) {
    let mut graph = Graph::new();
    let result = build(&mut graph).unwrap();
    graph.output("y", result);
    steps.assert_eq(&compile(&graph, &Typical, &Options::default()).unwrap().to_string());
}

/// A shape such as `"b n 64"`.
fn shape(text: &str) -> Vec<Dim> {
    text.split(' ').map(|dim| dim.parse::<i64>().map_or_else(|_| dim.into(), Dim::from)).collect()
}

fn input(g: &mut Graph, dims: &str) -> Result<Value> {
    g.input(format!("x{}", g.inputs().len()), TensorType::new(DType::F32, shape(dims)))
}

/// A constant that differs from every other. Matmuls by it round, as those by trained weights do.
fn weight(g: &mut Graph, dims: &[usize]) -> Result<Value> {
    let first = g.value_count();
    g.constant(Tensor::from_fn(DType::F32, dims, &Limits::default(), |at| Ok(((first + at) as f32 + 0.123).into()))?)
}

fn with_weight(g: &mut Graph, function: Binary, x: Value, dims: &[usize]) -> Result<Value> {
    weight(g, dims).and_then(|weight| g.binary(function, x, weight))
}

fn with_number(g: &mut Graph, function: Binary, x: Value, number: f32) -> Result<Value> {
    g.scalar(number).and_then(|number| g.binary(function, x, number))
}

fn linear(g: &mut Graph, x: Value, from: usize, to: usize) -> Result<Value> {
    let product = weight(g, &[from, to]).and_then(|weight| g.matmul(x, weight))?;
    with_weight(g, Binary::Add, product, &[to])
}

/// A convolution of planar images, as the importer gives it.
fn conv(g: &mut Graph, x: Value, filters: [usize; 4]) -> Result<Value> {
    let (w, pad) = (weight(g, &filters)?, Dim::from(filters[2] / 2));
    let operands = [g.move_axis(x, 1, 3)?, g.move_axis(w, 1, 3)?];
    let window = Window { pads: vec![(pad.clone(), pad); 2], ..Window::plain(2) };
    g.apply(Op::Conv { window, groups: 1 }, &operands).and_then(|result| g.move_axis(result, 3, 1))
}

#[test]
fn a_spelled_out_gelu_becomes_the_epilogue_of_its_product() {
    let build = |g: &mut Graph| {
        let x = input(g, "b n 16").and_then(|x| linear(g, x, 16, 32))?;
        let erf = with_number(g, Binary::Div, x, 2f32.sqrt()).and_then(|scaled| g.unary(Unary::Erf, scaled))?;
        let product = with_number(g, Binary::Add, erf, 1.0).and_then(|gate| g.binary(Binary::Mul, x, gate))?;
        with_number(g, Binary::Mul, product, 0.5)
    };
    check(
        build,
        &expect![[r#"
        output#1[b*n, 32] = matmul then {gelu(add($0, $1))} (input#0[b*n, 16], weight#2[16, 32], weight#3[b*n, 32]*[0, 1])
    "#]],
    );
}

#[test]
fn a_spelled_out_layer_norm_is_one_step() {
    let build = |g: &mut Graph| {
        let x = input(g, "n 16")?;
        let deviation = g.reduce(Reduction::Mean, x, &[1]).and_then(|mean| g.binary(Binary::Sub, x, mean))?;
        let variance =
            with_number(g, Binary::Pow, deviation, 2.0).and_then(|square| g.reduce(Reduction::Mean, square, &[1]))?;
        let spread = with_number(g, Binary::Add, variance, 1e-5).and_then(|sum| g.unary(Unary::Sqrt, sum))?;
        let scaled =
            g.binary(Binary::Div, deviation, spread).and_then(|unit| with_weight(g, Binary::Mul, unit, &[16]))?;
        with_weight(g, Binary::Add, scaled, &[16])
    };
    check(
        build,
        &expect![[r#"
        output#1[n, 16] = normalize axes=[1] epsilon=1e-5 then {add(mul($0, $1), $2)} (input#0[n, 16], weight#2[n, 16]*[0, 1], weight#3[n, 16]*[0, 1])
    "#]],
    );
}

#[test]
fn attention_reads_one_merged_product_and_needs_no_copy() {
    let build = |g: &mut Graph| {
        let (x, mask) = (input(g, "b n 32")?, input(g, "b 1 1 n")?);
        let mut heads = |order: &[usize]| {
            let split = linear(g, x, 32, 32).and_then(|wide| g.reshape(wide, &shape("b n 4 8")))?;
            g.transpose(split, order)
        };
        let (q, k, v) = (heads(&[0, 2, 1, 3])?, heads(&[0, 2, 3, 1])?, heads(&[0, 2, 1, 3])?);
        let (q, k) = (with_number(g, Binary::Div, q, 2.0)?, with_number(g, Binary::Mul, k, 0.5)?);
        let scores = g.matmul(q, k).and_then(|scores| g.binary(Binary::Add, scores, mask))?;
        let mixed = g.softmax(scores, 3).and_then(|weights| g.matmul(weights, v))?;
        let joined = g.transpose(mixed, &[0, 2, 1, 3]).and_then(|rows| g.reshape(rows, &shape("b n 32")))?;
        linear(g, joined, 32, 32).and_then(|projected| g.binary(Binary::Add, projected, x))
    };
    check(
        build,
        &expect![[r#"
        #5[b*n, 96] = matmul then {add($0, $1)} (input#0[b*n, 32], weight#3[32, 96], weight#4[b*n, 96]*[0, 1])
        #6[b, 4, n, 8]*[32*n, 8, 32, 1] = attention scale=0.25 (#5[b, 4, n, 8]*[96*n, 8, 96, 1], #5[b, 4, n, 8]+32*[96*n, 8, 96, 1], #5[b, 4, n, 8]+64*[96*n, 8, 96, 1], input#1[b, 1, 1, n])
        output#2[b*n, 32] = matmul then {add(add($0, $1), $2)} (#6[b*n, 32], weight#7[32, 32], weight#8[b*n, 32]*[0, 1], input#0[b*n, 32])
    "#]],
    );
}

#[test]
fn repeated_key_heads_are_read_in_place() {
    let build = |g: &mut Graph| {
        let q = input(g, "1 6 m 8")?;
        let mut repeated = || {
            let heads = input(g, "1 2 n 8").and_then(|heads| g.unsqueeze(heads, 2))?;
            g.broadcast(heads, &shape("1 2 3 n 8")).and_then(|groups| g.reshape(groups, &shape("1 6 n 8")))
        };
        let (k, v) = (repeated()?, repeated()?);
        let scores = g.move_axis(k, 3, 2).and_then(|k| g.matmul(q, k))?;
        g.softmax(scores, 3).and_then(|weights| g.matmul(weights, v))
    };
    check(
        build,
        &expect![[r#"
        output#3[1, 2, 3, m, 8] = attention scale=1.0 (input#0[1, 2, 3, m, 8], input#1[1, 2, 3, n, 8]*[0, 8*n, 0, 8, 1], input#2[1, 2, 3, n, 8]*[0, 8*n, 0, 8, 1])
    "#]],
    );
}

#[test]
fn convolutions_stay_channels_last_and_absorb_batch_norms() {
    let build = |g: &mut Graph| {
        let first = input(g, "b 3 8 8").and_then(|x| conv(g, x, [16, 3, 3, 3]))?;
        let scaled = with_weight(g, Binary::Add, first, &[16, 1, 1])
            .and_then(|x| with_weight(g, Binary::Mul, x, &[16, 1, 1]))?;
        let active =
            with_weight(g, Binary::Add, scaled, &[16, 1, 1]).and_then(|x| with_number(g, Binary::Max, x, 0.0))?;
        let residual = conv(g, active, [16, 16, 1, 1]).and_then(|x| g.binary(Binary::Add, x, active))?;
        let joined = conv(g, active, [8, 16, 3, 3]).and_then(|branch| g.concat(&[residual, branch], 1))?;
        g.reduce(Reduction::Mean, joined, &[2, 3])
    };
    check(
        build,
        &expect![[r#"
        #2[b, 8, 8, 3] = copy (input#0[b, 8, 8, 3]*[192, 8, 1, 64])
        #5[b, 8, 8, 16] = conv pads=[(1, 1), (1, 1)] then {max(add($0, $1), 0.0)} (#2[b, 8, 8, 3], weight#3[16, 3, 3, 3], weight#4[b, 8, 8, 16]*[0, 0, 0, 1])
        #7[64*b, 16]*[24, 1] = matmul then {add($0, $1)} (#5[64*b, 16], weight#6[16, 16]*[1, 16], #5[64*b, 16])
        #7[b, 8, 8, 8]+16*[1536, 192, 24, 1] = conv pads=[(1, 1), (1, 1)] (#5[b, 8, 8, 16], weight#8[8, 3, 3, 16]*[144, 3, 1, 9])
        output#1[b, 1, 1, 24] = reduce mean axes=[1, 2] (#7[b, 8, 8, 24])
    "#]],
    );
}

#[test]
fn dead_common_and_constant_work_takes_no_step() {
    let build = |g: &mut Graph| {
        let x = input(g, "n 256")?;
        g.softmax(x, 0)?;
        let (first, second) = (g.softmax(x, 1)?, g.softmax(x, 1)?);
        let table = weight(g, &[256]).and_then(|weight| g.unary(Unary::Exp, weight))?;
        let sum = g.binary(Binary::Mul, first, second).and_then(|product| g.binary(Binary::Add, product, table))?;
        g.softmax(sum, 1)
    };
    check(
        build,
        &expect![[r#"
        #2[n, 256] = softmax axis=1 (input#0[n, 256])
        #4[n, 256] = map {add(mul($0, $0), $1)} (#2[n, 256], weight#3[n, 256]*[0, 1]) in place
        output#1[n, 256] = softmax axis=1 (#4[n, 256])
    "#]],
    );
}

#[test]
fn sizes_that_must_be_equal_get_one_spelling() {
    let build = |g: &mut Graph| {
        let (past, new, mask) = (input(g, "past 4")?, input(g, "new 4")?, input(g, "total 1")?);
        g.concat(&[past, new], 0).and_then(|all| g.binary(Binary::Mul, all, mask))
    };
    check(
        build,
        &expect![[r#"
        #4[past, 4] = copy (input#0[past, 4])
        #4[new, 4]+4*past = copy (input#1[new, 4])
        output#3[new+past, 4] = map {mul($0, $1)} (#4[new+past, 4], input#2[new+past, 4]*[1, 0])
    "#]],
    );
}

#[test]
fn half_precision_is_computed_wide_but_a_cast_still_rounds() {
    let build = |g: &mut Graph| {
        let x = input(g, "n 4").and_then(|x| g.cast(x, DType::F16))?;
        g.unary(Unary::Exp, x).and_then(|powers| g.softmax(powers, 1))
    };
    check(
        build,
        &expect![[r#"
        #2[n, 4] = map {exp(f32(f16($0)))} (input#0[n, 4])
        #3[n, 4] = softmax axis=1 (#2[n, 4])
        output#1[n, 4] = map {f16($0)} (#3[n, 4])
    "#]],
    );
}

#[test]
fn half_precision_is_rounded_before_it_is_compared() {
    let build = |g: &mut Graph| {
        let x = g.input("x", TensorType::new(DType::F16, ["n"]))?;
        g.unary(Unary::Exp, x).and_then(|powers| g.binary(Binary::Lt, powers, x))
    };
    check(
        build,
        &expect![[r#"
        output#1[n] = map {t1 = f32($0); lt(f32(f16(exp(t1))), t1)} (input#0[n])
    "#]],
    );
}

#[test]
fn a_gather_of_elements_by_repeated_indices_takes_rows() {
    let build = |g: &mut Graph| {
        let (x, rows) = (input(g, "n 4")?, g.input("rows", TensorType::new(DType::I64, shape("e 1")))?);
        g.broadcast(rows, &shape("e 4")).and_then(|indices| g.apply(Op::GatherElements(0), &[x, indices]))
    };
    check(
        build,
        &expect![[r#"
        output#2[e, 4] = gather axis=0 (input#0[n, 4], input#1[e])
    "#]],
    );
}

#[test]
fn a_size_that_only_a_check_reads_is_still_read() {
    let build = |g: &mut Graph| {
        let (x, length) = (input(g, "4")?, g.input("length", TensorType::new(DType::I64, [1]))?);
        let symbol = g.fresh_integer();
        g.add(Op::ReadSizes(vec![symbol.clone()]), &[length])?;
        g.require_at_most(&Dim::from(2), &symbol.into(), "it is too short").map(|()| x)
    };
    check(
        build,
        &expect![[r#"
             = read_sizes [?0] (input#1[1])
            output#2[4] = copy (input#0[4])
        "#]],
    );
}

#[test]
fn a_long_chain_of_views_and_maps_compiles_on_a_small_stack() {
    let mut g = Graph::new();
    let mut x = input(&mut g, "2 3").unwrap();
    for _ in 0..1000 {
        let swapped = g.transpose(x, &[1, 0]).and_then(|x| g.reshape(x, &shape("2 3"))).unwrap();
        x = g.unary(Unary::Tanh, swapped).unwrap();
    }
    g.output("y", x);
    let compile = move || compile(&g, &Typical, &Options::default()).unwrap().steps.len();
    assert!(std::thread::Builder::new().stack_size(512 << 10).spawn(compile).unwrap().join().unwrap() <= 2000);
}

#[test]
fn a_product_of_depth_one_is_a_map() {
    let angles = |g: &mut Graph| {
        let (frequencies, positions) = (weight(g, &[1, 8, 1])?, input(g, "b 1 n")?);
        let angles = g.matmul(frequencies, positions)?;
        g.unary(Unary::Cos, angles)
    };
    check(
        angles,
        &expect![[r#"
        output#1[b, 8, n] = map {cos(mul($0, $1))} (weight#2[b, 8, n]*[0, 1, 0], input#0[b, 8, n]*[n, 0, 1])
    "#]],
    );
}

/// A layer of a transformer with one head, on `[b, n, 16]`.
fn encoder_layer(g: &mut Graph, x: Value) -> Result<Value> {
    let (q, k, v) = (linear(g, x, 16, 16)?, linear(g, x, 16, 16)?, linear(g, x, 16, 16)?);
    let scores = g.transpose(k, &[0, 2, 1]).and_then(|k| g.matmul(q, k))?;
    let mixed = g.softmax(scores, 2).and_then(|weights| g.matmul(weights, v))?;
    let rows =
        g.reshape(mixed, &[Dim::from("b") * Dim::from("n"), 16.into()]).and_then(|rows| linear(g, rows, 16, 16))?;
    g.reshape(rows, &shape("b n 16")).and_then(|update| g.binary(Binary::Add, x, update))
}

#[test]
fn only_the_token_that_is_read_goes_through_the_last_layer() {
    let build = |g: &mut Graph| {
        let tokens = input(g, "b n 16").and_then(|x| encoder_layer(g, x))?;
        g.slice(tokens, 1, Dim::from("n") - 1, 1)
    };
    check(
        build,
        &expect![[r#"
        #4[b, 16] = matmul then {add($0, $1)} (input#0[b, 16]+16*n-16*[16*n, 1], weight#2[16, 16], weight#3[b, 16]*[0, 1])
        #7[b*n, 32] = matmul then {add($0, $1)} (input#0[b*n, 16], weight#5[16, 32], weight#6[b*n, 32]*[0, 1])
        #8[b, 1, 16] = attention scale=1.0 (#4[b, 1, 16], #7[b, n, 16]*[32*n, 32, 1], #7[b, n, 16]+16*[32*n, 32, 1])
        output#1[b, 16] = matmul then {add($2, add($0, $1))} (#8[b, 16], weight#9[16, 16], weight#10[b, 16]*[0, 1], input#0[b, 16]+16*n-16*[16*n, 1])
    "#]],
    );
}

#[test]
fn a_slice_stays_behind_a_value_that_is_also_read_whole() {
    let build = |g: &mut Graph| {
        let rows = input(g, "n 16").and_then(|x| linear(g, x, 16, 8))?;
        let squashed = g.unary(Unary::Tanh, rows)?;
        g.output("all", rows);
        g.slice(squashed, 0, 0, 1)
    };
    check(
        build,
        &expect![[r#"
        output#1[n, 8] = matmul then {add($0, $1)} (input#0[n, 16], weight#3[16, 8], weight#4[n, 8]*[0, 1])
        #5[n, 8] = map {tanh($0)} (output#1[n, 8])
        output#2[1, 8] = copy (#5[1, 8])
    "#]],
    );
}

#[test]
fn a_slice_stays_behind_the_step_that_finds_its_start() {
    let mut g = Graph::new();
    let rows = input(&mut g, "n 16").and_then(|x| linear(&mut g, x, 16, 8)).unwrap();
    let mask = g.input("mask", TensorType::new(DType::Bool, shape("n"))).unwrap();
    let real = g.apply(Op::NonZero(g.fresh_count()), &[mask]).unwrap();
    let last = g.slice(rows, 0, &g.shape(real)[0] - 1, 1).unwrap();
    g.output("y", last);
    let steps = compile(&g, &Typical, &Options::default()).unwrap().to_string();
    assert!(steps.contains("[n, 8] = matmul"), "{steps}");
}
