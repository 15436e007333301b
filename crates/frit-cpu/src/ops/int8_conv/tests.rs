//! Scales are powers of two, so that every order of the arithmetic gives the same codes, ties included.

use frit_ir::{Binary, DType, Dim, Graph, Limits, Op, Reduction, Scalar, Tensor, TensorType, Unary, Value, Window};
use frit_simd::Isa;
use frit_simd::microkernel::{MicroKernel, Operands};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::Cpu;
use crate::testing::{assert_matches_reference, run};

/// Codes, with their zero point and their scale.
type Quantized = (Value, f64, f64);

struct Model {
    graph: Graph,
    inputs: Vec<Tensor>,
    rng: SmallRng,
    /// The type and the zero point of filters.
    weights: (DType, f64),
}

impl Model {
    fn new(seed: u64) -> Self {
        Self { graph: Graph::new(), inputs: Vec::new(), rng: SmallRng::seed_from_u64(seed), weights: (DType::I8, 0.0) }
    }

    fn codes(&mut self, is_weight: bool, dtype: DType, shape: &[usize]) -> Value {
        let byte = |_| Ok(Scalar::from_bits(dtype, self.rng.random::<u8>().into()));
        let tensor = Tensor::from_fn(dtype, shape, &Limits::default(), byte).unwrap();
        if is_weight {
            return self.graph.constant(tensor).unwrap();
        }
        let value = self.graph.input(format!("x{}", self.inputs.len()), TensorType::of(&tensor)).unwrap();
        self.inputs.push(tensor);
        value
    }

    fn floats(&mut self, (codes, zero, scale): Quantized) -> Value {
        let number = |e: &mut frit_ir::ExprBuilder, args: &[_]| {
            let wide = e.cast(args[0], DType::F32);
            e.sub(wide, zero).and_then(|steps| e.mul(steps, scale))
        };
        self.graph.map(&[codes], number).unwrap()
    }

    fn quantize(&mut self, x: Value, dtype: DType, scale: f64) -> Quantized {
        let zero = if dtype == DType::U8 { 101.0 } else { -7.0 };
        let code = |e: &mut frit_ir::ExprBuilder, args: &[_]| {
            let whole = e.div(args[0], scale).and_then(|steps| e.unary(Unary::Round, steps))?;
            e.add(whole, zero).map(|level| e.cast(level, dtype))
        };
        (self.graph.map(&[x], code).unwrap(), zero, scale)
    }

    /// With a scale for each filter, and a bias.
    fn convolve(&mut self, x: Quantized, filters: &[usize], window: Window, groups: usize) -> Value {
        let (dtype, zero) = self.weights;
        let (x, codes, outputs) = (self.floats(x), self.codes(true, dtype, filters), filters[0]);
        let scales = Tensor::vector(Vec::from_iter((0..outputs).map(|at| 0.5f32.powi(7 + at as i32 % 2))));
        let scales = self
            .graph
            .constant(scales.reshaped(&[&[outputs][..], &vec![1; filters.len() - 1]].concat()).unwrap())
            .unwrap();
        let steps = self.floats((codes, zero, 1.0));
        let w = self.graph.binary(Binary::Mul, steps, scales).unwrap();
        let bias = self.graph.constant(Tensor::vector(Vec::from_iter((0..outputs).map(|at| at as f32 / 4.0)))).unwrap();
        let sums = self.graph.apply(Op::Conv { window, groups }, &[x, w]).unwrap();
        self.graph.binary(Binary::Add, sums, bias).unwrap()
    }

    /// Checks the result, and gives the first word of each step.
    fn check(mut self, result: Value) -> Vec<String> {
        self.graph.output("y", result);
        let steps = assert_matches_reference(&self.graph, &self.inputs).steps;
        steps.iter().map(|step| step.operation.split(' ').next().unwrap().to_owned()).collect()
    }
}

fn window(rank: usize, stride: usize, dilation: usize, before: i64, after: i64) -> Window {
    let pads = vec![(Dim::from(before), Dim::from(after)); rank];
    Window { strides: vec![stride; rank], dilations: vec![dilation; rank], pads }
}

/// The input, the filters, the window and the groups.
fn shapes() -> [(&'static [usize], &'static [usize], Window, usize); 18] {
    [
        (&[2, 15, 12, 48], &[48, 3, 3, 4], window(2, 1, 1, 1, 1), 12),
        (&[1, 12, 16, 48], &[40, 3, 3, 24], window(2, 1, 1, 1, 1), 2),
        (&[1, 7, 6, 30], &[48, 3, 2, 5], window(2, 2, 1, 1, 0), 6),
        (&[2, 15, 12, 36], &[83, 3, 3, 36], window(2, 1, 1, 1, 1), 1),
        (&[2, 13, 10, 3], &[18, 5, 4, 3], window(2, 2, 1, 2, 1), 1),
        (&[1, 9, 8, 20], &[35, 3, 3, 20], window(2, 1, 1, 1, 1), 1),
        (&[3, 5, 5, 7], &[16, 1, 1, 7], window(2, 2, 1, 0, 0), 1),
        (&[1, 2, 1, 5], &[3, 3, 4, 5], window(2, 1, 2, 7, 3), 1),
        (&[2, 3, 4, 5, 6], &[34, 2, 1, 2, 3], window(3, 1, 2, 0, 1), 2),
        (&[2, 1, 8], &[32, 1, 4], window(1, 2, 1, 0, 0), 2),
        (&[2, 9, 17, 19], &[19, 3, 3, 1], window(2, 1, 1, 1, 1), 19),
        (&[1, 6, 7, 403], &[403, 5, 5, 1], window(2, 2, 1, 2, 1), 403),
        (&[1, 3, 150, 24], &[24, 3, 3, 1], window(2, 1, 1, 1, 1), 24),
        (&[1, 9, 23, 32], &[32, 3, 3, 8], window(2, 2, 1, 1, 1), 4),
        (&[1, 3, 4, 528], &[528, 3, 3, 4], window(2, 1, 1, 1, 1), 132),
        (&[1, 31, 32], &[32, 3, 16], window(1, 1, 1, 0, 0), 2),
        (&[1, 6, 5, 32], &[32, 3, 5, 4], window(2, 1, 1, 1, 1), 8),
        (&[1, 20, 16], &[16, 11, 1], window(1, 1, 1, 5, 5), 16),
    ]
}

#[test]
fn convolutions_go_from_bytes_to_bytes() {
    for (seed, (x, filters, window, groups)) in (0..).zip(shapes()) {
        for (dtype, zero, weights) in [
            (DType::U8, 23.0, (DType::I8, 0.0)),
            (DType::U8, 0.0, (DType::I8, 0.0)),
            (DType::I8, 23.0, (DType::U8, 131.0)),
            (DType::I8, 0.0, (DType::U8, 128.0)),
            (DType::I8, 23.0, (DType::U8, 128.0)),
        ] {
            let mut model = Model { weights, ..Model::new(seed) };
            let codes = model.codes(false, dtype, x);
            let sums = model.convolve((codes, zero, 1.0 / 32.0), filters, window.clone(), groups);
            let (result, ..) = model.quantize(sums, dtype, 0.25);
            assert_eq!(model.check(result), ["int8_conv"], "{x:?} by {filters:?}");
        }
    }
}

#[test]
fn groups_of_two_take_the_depthwise_loop_on_x86() {
    let isa = Isa::capped("avx2").unwrap();
    for (dtype, zero) in [(DType::U8, 0.0), (DType::I8, 23.0)] {
        let mut model = Model::new(0);
        let codes = model.codes(false, dtype, &[2, 3, 2, 16]);
        let sums = model.convolve((codes, zero, 1.0 / 32.0), &[16, 5, 3, 2], window(2, 1, 1, 3, 2), 8);
        let (result, ..) = model.quantize(sums, dtype, 0.25);
        model.graph.output("y", result);
        assert_matches_reference(&model.graph, &model.inputs);
        let steps = run(&Cpu::new(isa, 1), &model.graph, &model.inputs).0.steps;
        assert_eq!(steps[0].kernel.contains("narrow groups"), isa.name() == "avx2", "{}", steps[0].kernel);
    }
}

#[test]
fn integer_convolutions_are_exact_with_any_operands() {
    for (seed, (x, filters, window, groups)) in (0..).zip(shapes()) {
        let mut model = Model::new(seed);
        let zeros = [vec![], [&filters[..1], &vec![1; x.len() - 1]].concat()];
        let sides = [(x, DType::I8, &zeros[0]), (filters, DType::U8, &zeros[1])].map(|(shape, dtype, zeros)| {
            let [codes, zero] = [shape, zeros].map(|shape| model.codes(false, dtype, shape));
            let [codes, zero] = [codes, zero].map(|bytes| model.graph.cast(bytes, DType::I32).unwrap());
            model.graph.binary(Binary::Sub, codes, zero).unwrap()
        });
        let sums = model.graph.apply(Op::Conv { window, groups }, &sides).unwrap();
        model.check(sums);
    }
}

#[test]
fn filters_of_three_by_three_are_exact_up_to_the_largest_sums() {
    let isa = Isa::capped("avx2").unwrap();
    let avx2_alone = MicroKernel::best(isa, Operands::Int8).to_string() == "avx2 madd 6x16";
    // The extreme weights give sums just within 26 bits, and just beyond.
    let cases =
        [([2, 15, 18, 28], 35, (1, 1), None), ([1, 9, 22, 264], 17, (0, 2), None), ([1, 8, 8, 72], 5, (1, 1), None)];
    let extremes = [(112, -128), (112, 127), (116, -128)]
        .map(|(channels, weight)| ([1, 8, 12, channels], 3, (1, 1), Some(weight)));
    for (seed, (shape, outputs, (before, after), weight)) in (0..).zip(cases.into_iter().chain(extremes)) {
        for (dtype, zero) in [(DType::U8, 0.0), (DType::I8, 37.0)] {
            let mut model = Model::new(seed);
            let (x, filters) = (model.codes(false, dtype, &shape), [outputs, 3, 3, shape[3]]);
            let mut w = model.codes(true, DType::I8, &filters);
            if let Some(weight) = weight {
                let full = |dtype, shape: &[usize], byte: u8| {
                    Tensor::from_bytes(dtype, shape, &vec![byte; shape.iter().product()]).unwrap()
                };
                model.inputs[0] = full(dtype, &shape, if dtype == DType::U8 { 255 } else { 0x80 });
                w = model.graph.constant(full(DType::I8, &filters, i8::cast_unsigned(weight))).unwrap();
            }
            let [x, w] = [x, w].map(|bytes| model.graph.cast(bytes, DType::I32).unwrap());
            let x = model.graph.map(&[x], |e, args| e.sub(args[0], zero)).unwrap();
            let sums =
                model.graph.apply(Op::Conv { window: window(2, 1, 1, before, after), groups: 1 }, &[x, w]).unwrap();
            model.graph.output("y", sums);
            assert_matches_reference(&model.graph, &model.inputs);
            let steps = run(&Cpu::new(isa, 1), &model.graph, &model.inputs).0.steps;
            assert_eq!(
                steps[0].kernel.contains("Winograd"),
                avx2_alone && shape[3] != 116,
                "{shape:?}: {}",
                steps[0].kernel
            );
        }
    }
}

#[test]
fn a_block_with_a_pool_an_activation_a_residual_and_a_concatenation_computes_on_bytes() {
    for dtype in [DType::U8, DType::I8] {
        let mut model = Model::new(1);
        let image = model.codes(false, dtype, &[2, 9, 11, 3]);
        let stem = model.convolve((image, 0.0, 1.0 / 64.0), &[72, 3, 3, 3], window(2, 1, 1, 1, 1), 1);
        let stem = model.quantize(stem, dtype, 0.125);
        let (pool, stem) =
            (Op::Pool { kind: Reduction::Max, taps: vec![2, 3], window: window(2, 2, 1, 2, 1) }, model.floats(stem));
        let pooled = model.graph.apply(pool, &[stem]).unwrap();
        let pooled = model.quantize(pooled, dtype, 0.125);

        let inner = model.convolve(pooled, &[72, 3, 3, 1], window(2, 1, 1, 1, 1), 72);
        let inner = model.quantize(inner, dtype, 0.25);
        let inner = model.floats(inner);
        let inner = model.graph.unary(Unary::Silu, inner).unwrap();
        let inner = model.quantize(inner, dtype, 0.1875);
        let outer = model.convolve((inner.0, inner.1, 0.125), &[72, 1, 1, 72], Window::plain(2), 1);
        let outer = model.quantize(outer, dtype, 0.5);
        let terms = [outer, pooled].map(|term| model.floats(term));
        let sum = model.graph.binary(Binary::Add, terms[0], terms[1]).unwrap();
        let sum = model.quantize(sum, dtype, 0.75);

        let parts = [sum, pooled].map(|part| model.floats(part));
        let joined = model.graph.concat(&parts, 3).unwrap();
        let (result, ..) = model.quantize(joined, dtype, 0.125);
        assert_eq!(model.check(result), ["int8_conv", "pool", "int8_conv", "int8_matmul"]);
    }
}

#[test]
fn a_dynamic_quantization_leaves_the_channels_last() {
    let mut model = Model::new(0);
    let image = model.codes(false, DType::U8, &[1, 5, 6, 16]);
    let image = model.floats((image, 100.0, 0.25));
    let planes = model.graph.transpose(image, &[0, 3, 1, 2]).unwrap();
    let results = Vec::from_iter(model.graph.add(Op::DynamicQuantize, &[planes]).unwrap().outputs());
    model.graph.output("scale", results[1]);
    model.graph.output("zero", results[2]);
    let codes = model.graph.transpose(results[0], &[0, 2, 3, 1]).unwrap();
    assert_eq!(model.check(codes), ["map", "dynamic_quantize"]);
}

#[test]
fn a_table_has_an_entry_for_every_byte() {
    for dtype in [DType::U8, DType::I8] {
        let (mut model, bytes) = (Model::new(0), Vec::from_iter((0..=u8::MAX).cycle().take(256 + 45)));
        model.inputs.push(Tensor::from_bytes(dtype, &[bytes.len()], &bytes).unwrap());
        let codes = model.graph.input("x", TensorType::of(&model.inputs[0])).unwrap();
        let x = model.floats((codes, 3.0, 0.75));
        let scattered =
            model.graph.map(&[x], |e, args| e.mul(args[0], 37.0).and_then(|x| e.binary(Binary::Rem, x, 97.0)));
        let (result, ..) = model.quantize(scattered.unwrap(), dtype, 1.0);
        assert_eq!(model.check(result), ["map"]);
    }
}

#[test]
fn awkward_floats_get_the_codes_of_the_reference() {
    let special = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 3e9, -3e9, 4e4, -4e4, -0.0, 1e-40];
    let floats = Tensor::vector(Vec::from_iter((-700..700).map(|at| at as f32 / 2.0).chain(special)));
    for (dtype, scale) in [(DType::U8, 1.0), (DType::I8, 1.0), (DType::U8, 1.5), (DType::I8, 3.0)] {
        let mut model = Model::new(0);
        let x = model.graph.input("x", TensorType::of(&floats)).unwrap();
        model.inputs.push(floats.clone());
        let (codes, ..) = model.quantize(x, dtype, scale);
        model.check(codes);
    }
}
