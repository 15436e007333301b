use frit_compiler::{Engine, Precision};
use frit_ir::{Attention, Binary, Graph, Limits, Reduction, Tensor, TensorType, Unary, Value, eval};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::Cpu;
use crate::testing::{random, run};

struct Model {
    graph: Graph,
    inputs: Vec<Tensor>,
    rng: SmallRng,
}

impl Model {
    fn new() -> Self {
        Self { graph: Graph::new(), inputs: Vec::new(), rng: SmallRng::seed_from_u64(5) }
    }

    fn input(&mut self, tensor: Tensor) -> Result<Value> {
        let value = self.graph.input(format!("x{}", self.inputs.len()), TensorType::of(&tensor));
        self.inputs.push(tensor);
        value
    }

    /// Zeros, and about one in `sparsity` that is 1 or -1.
    fn signs(&mut self, shape: &[usize], sparsity: usize) -> Result<Tensor> {
        let mut sign = |_| [1.0f32, -1.0].get(self.rng.random_range(0..2 * sparsity)).copied().unwrap_or(0.0);
        Tensor::new(shape, (0..shape.iter().product()).map(&mut sign).collect())
    }

    /// A convolution with channels last, which keeps small whole numbers so: `clamp(x * w + bias + residual, 0, 6)`.
    fn layer(
        &mut self,
        x: Value,
        [outputs, taps, stride, groups]: [usize; 4],
        residual: Option<Value>,
    ) -> Result<Value> {
        let inputs = self.graph.shape(x)[3].as_usize().unwrap() / groups;
        let (filters, bias) = (self.signs(&[outputs, taps, taps, inputs], 1 + inputs / 4)?, self.signs(&[outputs], 1)?);
        let (filters, bias) = (self.graph.constant(filters)?, self.graph.constant(bias)?);
        let window = Window {
            strides: vec![stride; 2],
            pads: vec![((taps / 2).into(), (taps / 2).into()); 2],
            ..Window::plain(2)
        };
        let sums = self.graph.apply(Op::Conv { window, groups }, &[x, filters])?;
        let sums =
            [bias].into_iter().chain(residual).try_fold(sums, |sum, y| self.graph.binary(Binary::Add, sum, y))?;
        self.graph.map(&[sums], |e, x| e.binary(Binary::Max, x[0], 0.0).and_then(|y| e.binary(Binary::Min, y, 6.0)))
    }

    fn linear(&mut self, x: Value, [depth, columns]: [usize; 2]) -> Result<Value> {
        let weights = self.graph.constant(random(&mut self.rng, DType::F32, &[depth, columns]))?;
        let product = self.graph.matmul(x, weights)?;
        self.graph.map(&[product], |e, x| e.mul(x[0], (depth as f64).sqrt().recip()))
    }

    fn norm(&mut self, x: Value, width: usize) -> Result<Value> {
        let normal = self.graph.apply(Op::Normalize { axes: vec![1], epsilon: 1e-5f32.into(), center: true }, &[x])?;
        let scale = self.graph.constant(random(&mut self.rng, DType::F32, &[width]))?;
        self.graph.binary(Binary::Mul, normal, scale)
    }

    /// Checks the relative L2 error, on one thread and on three. Gives each step's operator and the types that it reads and
    /// writes, where they are narrowed.
    #[track_caller]
    fn check(mut self, result: Value, tolerance: f64) -> Vec<String> {
        self.graph.output("y", result);
        let expected = eval::evaluate(&self.graph, &self.inputs, &Limits::default()).unwrap().remove(0);
        let mut types = Vec::new();
        for isa in Isa::available() {
            let [(report, alone), (_, shared)] = [1, 3]
                .map(|threads| run(&Cpu::new(isa, threads).with_precision(Precision::Bf16), &self.graph, &self.inputs));
            assert!(alone == shared, "{isa}: the thread count changes the result");
            assert!(report.steps.iter().all(|step| step.engine != Engine::Fallback), "{isa}");
            let pairs = || alone[0].scalars().zip(expected.scalars()).map(|(a, b)| (a.to_f64(), b.to_f64()));
            let (error, size) =
                pairs().fold((0.0, 0.0), |(error, size), (a, b)| (error + (a - b) * (a - b), size + b * b));
            assert!(
                size > 0.0 && error <= tolerance * tolerance * size,
                "{isa}: an error of {}",
                (error / size).sqrt()
            );
            // The last instruction set is the portable one, whose dot product is a model.
            types = Vec::from_iter(report.steps.iter().map(|step| {
                let name = step.operation.split(' ').next().unwrap();
                let [read, written] = [&step.inputs[0], &step.outputs[0]].map(|ty| ty.split('[').next().unwrap());
                format!("{name} {read} {written}")
            }));
        }
        types
    }
}

#[test]
fn convolutional_blocks_pass_bf16_on_and_keep_whole_numbers_exact() -> Result<()> {
    let mut model = Model::new();
    let image = model.signs(&[2, 21, 19, 3], 1)?;
    let image = model.input(image)?;
    let stem = model.layer(image, [24, 3, 1, 1], None)?;
    let pool = Op::Pool { kind: Reduction::Max, taps: vec![2, 2], window: Window::plain(2) };
    let x = model.graph.apply(pool, &[stem])?;
    let wide = model.layer(x, [74, 1, 1, 1], None)?;
    let wide = model.layer(wide, [74, 3, 1, 74], None)?;
    let x = model.layer(wide, [24, 1, 1, 1], Some(x))?;
    let x = model.layer(x, [36, 3, 2, 1], None)?;
    let x = model.layer(x, [40, 3, 1, 2], None)?;
    let x = model.layer(x, [18, 1, 1, 1], None)?;
    // Winograd's method may take this one.
    let x = model.layer(x, [18, 3, 1, 1], None)?;
    let steps = ["conv f32 f32", "pool f32 bf16", "matmul bf16 bf16", "conv bf16 bf16", "matmul bf16 bf16"];
    let rest = ["conv bf16 bf16", "conv bf16 bf16", "matmul bf16 f32", "conv f32 f32"];
    assert_eq!(model.check(x, 0.0), [&steps[..], &rest].concat());
    Ok(())
}

#[test]
fn a_transformer_keeps_its_residual_stream_in_f32() -> Result<()> {
    for tokens in [1, 67] {
        let (mut model, width) = (Model::new(), 96);
        let x = random(&mut model.rng, DType::F32, &[tokens, width]);
        let x = model.input(x)?;
        let normal = model.norm(x, width)?;
        let merged = model.linear(normal, [width, 3 * width])?;
        let heads = model.graph.reshape(merged, &[tokens.into(), 6.into(), 48.into()])?;
        let heads = model.graph.transpose(heads, &[1, 0, 2])?;
        let [q, k, v] = [0, 2, 4].map(|first| model.graph.slice(heads, 0, first, 2).unwrap());
        let mixed = model.graph.apply(Op::Attention(Attention::new(0.3)), &[q, k, v])?;
        let mixed = model.graph.transpose(mixed, &[1, 0, 2])?;
        let mixed = model.graph.reshape(mixed, &[tokens.into(), width.into()])?;
        let update = model.linear(mixed, [width, width])?;
        let x = model.graph.binary(Binary::Add, x, update)?;
        let normal = model.norm(x, width)?;
        let hidden = model.linear(normal, [width, 210])?;
        let hidden = model.graph.unary(Unary::Gelu, hidden)?;
        let update = model.linear(hidden, [210, width])?;
        let x = model.graph.binary(Binary::Add, x, update)?;
        let attention = ["normalize f32 bf16", "matmul bf16 bf16", "attention bf16 bf16", "matmul bf16 f32"];
        let feed_forward = ["normalize f32 bf16", "matmul bf16 bf16", "matmul bf16 f32"];
        assert_eq!(model.check(x, 4e-3), [&attention[..], &feed_forward].concat());
    }
    Ok(())
}

#[test]
fn constant_queries_and_what_a_reduction_reads_stay_wide() -> Result<()> {
    let mut model = Model::new();
    let (x, queries) = (random(&mut model.rng, DType::F32, &[50, 32]), random(&mut model.rng, DType::F32, &[20, 32]));
    let (x, queries) = (model.input(x)?, model.graph.constant(queries)?);
    let keys = model.linear(x, [32, 32])?;
    let mixed = model.graph.apply(Op::Attention(Attention::new(0.3)), &[queries, keys, keys])?;
    let mean = model.graph.apply(Op::Reduce { kind: Reduction::Mean, axes: vec![0] }, &[mixed])?;
    let gated = model.graph.binary(Binary::Mul, mixed, mean)?;
    let result = model.linear(gated, [32, 16])?;
    let steps = ["matmul f32 bf16", "attention f32 f32", "reduce f32 f32", "map f32 bf16", "matmul bf16 f32"];
    assert_eq!(model.check(result, 2e-2), steps);
    Ok(())
}

#[test]
fn a_normalized_residual_stream_stays_in_f32_too() -> Result<()> {
    let mut model = Model::new();
    let x = random(&mut model.rng, DType::F32, &[30, 48]);
    let x = model.input(x)?;
    let x = model.norm(x, 48)?;
    let update = model.linear(x, [48, 48])?;
    let sum = model.graph.binary(Binary::Add, x, update)?;
    assert_eq!(model.check(sum, 2e-3), ["normalize f32 f32", "matmul f32 f32"]);
    Ok(())
}
