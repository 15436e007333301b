use frit_compiler::Report;
use frit_ir::{Binary, DType, Graph, Op, Result, Tensor, TensorType, Unary, Value, Window};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::testing::{assert_matches_reference, random, run};
use crate::{Cpu, Isa};

struct Model {
    graph: Graph,
    input: Tensor,
    rng: SmallRng,
}

impl Model {
    fn new(seed: u64, shape: &[usize]) -> (Self, Value) {
        let (mut graph, mut rng) = (Graph::new(), SmallRng::seed_from_u64(seed));
        let input = random(&mut rng, DType::F32, shape);
        let x = graph.input("x", TensorType::of(&input)).unwrap();
        (Self { graph, input, rng }, x)
    }

    fn layer(&mut self, x: Value, columns: usize) -> Result<Value> {
        let depth = self.graph.shape(x).last().and_then(frit_ir::Dim::as_const).unwrap() as usize;
        let weights = self.graph.constant(random(&mut self.rng, DType::F32, &[depth, columns]))?;
        let product = self.graph.matmul(x, weights)?;
        self.graph.map(&[product], |e, x| e.mul(x[0], 0.25).and_then(|y| e.unary(Unary::Tanh, y)))
    }

    fn normalize(&mut self, x: Value) -> Result<Value> {
        let axes = vec![self.graph.rank(x) - 1];
        self.graph.apply(Op::Normalize { axes, epsilon: 0.1f32.into(), center: true }, &[x])
    }

    fn check(mut self, outputs: &[Value]) -> Report {
        outputs.iter().enumerate().for_each(|(number, &value)| self.graph.output(format!("y{number}"), value));
        assert_matches_reference(&self.graph, &[self.input])
    }
}

fn banded(report: &Report) -> Vec<bool> {
    report.steps.iter().map(|step| step.kernel.contains("on bands")).collect()
}

#[test]
fn a_feed_forward_block_runs_in_bands() -> Result<()> {
    let (mut model, x) = Model::new(1, &[2, 55, 12]);
    let normalized = model.normalize(x)?;
    let hidden = model.layer(normalized, 40)?;
    let projected = model.layer(hidden, 12)?;
    let sum = model.graph.binary(Binary::Add, projected, normalized)?;
    let y = model.graph.softmax(sum, 2)?;
    assert_eq!(banded(&model.check(&[y])), [true; 4]);
    Ok(())
}

#[test]
fn tall_results_stay_in_the_cache() -> Result<()> {
    // The hidden layer is several times any second-level cache, for each of three threads.
    let (mut model, x) = Model::new(3, &[25_013, 1]);
    let hidden = model.layer(x, 128)?;
    let y = model.layer(hidden, 1)?;
    assert_eq!(banded(&model.check(&[y])), [true; 2]);
    Ok(())
}

#[test]
fn a_step_that_reads_other_rows_waits_for_them() -> Result<()> {
    for shift in [0, 1] {
        let (mut model, x) = Model::new(2, &[401, 8]);
        let first = model.layer(x, 8)?;
        let moved = match shift {
            0 => model.graph.reverse(first, 0)?,
            _ => model.graph.slice(first, 0, 400, 1).and_then(|row| model.graph.binary(Binary::Add, row, first))?,
        };
        let y = model.layer(moved, 5)?;
        assert!(!banded(&model.check(&[y]))[0]);
    }
    Ok(())
}

/// Results of many widths and lifetimes make the planner reuse memory in every way.
#[test]
fn bands_never_overwrite_what_another_still_reads() -> Result<()> {
    let mut steps_in_bands = 0;
    for seed in 0..40 {
        let (mut model, x) = Model::new(seed, &[149, 16]);
        let mut values = vec![x];
        for _ in 0..12 {
            let (last, other) = (values[values.len() - 1], values[model.rng.random_range(0..values.len())]);
            let columns = [4, 16, 16, 32][model.rng.random_range(0..4)];
            values.push(match model.rng.random_range(0..7) {
                0 => model.graph.softmax(last, 0)?,
                1 => model.graph.concat(&[last, other], 1)?,
                2 => model.normalize(last)?,
                _ => model.layer(last, columns)?,
            });
        }
        steps_in_bands += banded(&model.check(&[values[12], values[5]])).into_iter().filter(|&banded| banded).count();
    }
    assert!(steps_in_bands > 100, "only {steps_in_bands} steps ran in bands");
    Ok(())
}

/// `[expansion,] depthwise[, projection]` on two images, with a residual where the shapes allow one. With `in_bytes`, each layer is
/// quantized, with scales that are powers of two.
fn inverted_residual(window: Window, taps: usize, [expands, projects]: [bool; 2], in_bytes: bool) -> Result<Model> {
    // The wide tensor is beyond the last-level cache's share for each of three threads.
    let wide = if in_bytes { 256 } else { 64 };
    let (mut model, x) = Model::new(4, &[2, 149, 192, 4]);
    let Model { graph, rng, .. } = &mut model;
    let quantized = |graph: &mut Graph, x: Value, scale: f64| {
        let rounded = |e: &mut frit_ir::ExprBuilder, args: &[_]| {
            let whole = e.div(args[0], scale).and_then(|steps| e.unary(Unary::Round, steps))?;
            let code = e.add(whole, 100.0).map(|level| e.cast(level, DType::U8))?;
            let level = e.cast(code, DType::F32);
            e.sub(level, 100.0).and_then(|steps| e.mul(steps, scale))
        };
        if in_bytes { graph.map(&[x], rounded) } else { Ok(x) }
    };
    let mut layer = |graph: &mut Graph, x: Value, filters: &[usize], window: Window, groups: usize| {
        let stored = random(rng, if in_bytes { DType::I8 } else { DType::F32 }, filters);
        let codes = graph.constant(stored).and_then(|codes| graph.cast(codes, DType::F32))?;
        let weights = graph.map(&[codes], |e, args| e.mul(args[0], 1.0 / 256.0))?;
        let sums = graph.apply(Op::Conv { window, groups }, &[x, weights])?;
        quantized(graph, sums, 1.0 / 32.0)
    };
    let x = quantized(graph, x, 1.0 / 64.0)?;
    let mut y = layer(graph, x, &[wide, 1, 1, 4], Window::plain(2), 1)?;
    if !expands {
        let normalized = graph.apply(Op::Normalize { axes: vec![3], epsilon: 0.1f32.into(), center: true }, &[y])?;
        y = quantized(graph, normalized, 1.0 / 32.0)?;
    }
    y = layer(graph, y, &[wide, taps, taps, 1], window, wide)?;
    if projects {
        y = layer(graph, y, &[4, 1, 1, wide], Window::plain(2), 1)?;
    }
    let y = if graph.shape(y) == graph.shape(x) { graph.binary(Binary::Add, y, x)? } else { y };
    // One more step puts the block's result in the arena, beside its input.
    let y = graph.reduce(frit_ir::Reduction::Sum, y, &[3])?;
    graph.output("y", y);
    Ok(model)
}

#[test]
fn a_depthwise_block_in_lines_has_the_bits_of_its_steps_one_by_one() -> Result<()> {
    let cases = [
        (3, 1, (1, 1), [true, true]),
        (5, 2, (1, 2), [true, false]),
        (3, 2, (0, 1), [true, true]),
        (3, 1, (2, 0), [false, true]),
    ];
    for ((taps, stride, (above, below), parts), in_bytes) in
        cases.into_iter().flat_map(|case| [(case, false), (case, true)])
    {
        let window =
            Window { strides: vec![stride; 2], dilations: vec![1; 2], pads: vec![(above.into(), below.into()); 2] };
        let Model { graph, input, .. } = inverted_residual(window, taps, parts, in_bytes)?;
        // So many threads would have too few lines each.
        let [alone, shared, apart] =
            [1, 3, 64].map(|threads| run(&Cpu::new(Isa::best(), threads), &graph, std::slice::from_ref(&input)));
        let in_lines = [&alone, &shared, &apart]
            .map(|(report, _)| report.steps.iter().filter(|step| step.kernel.contains("on lines")).count());
        let count = 1 + parts.into_iter().filter(|&part| part).count();
        assert_eq!(in_lines, [count, count, 0], "{taps} taps at a stride of {stride}, in bytes: {in_bytes}");
        assert!(alone.1 == apart.1 && shared.1 == apart.1, "{taps} taps at a stride of {stride}, in bytes: {in_bytes}");
    }
    Ok(())
}
