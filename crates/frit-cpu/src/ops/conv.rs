//! Convolutions, transposed convolutions and pools.

use std::sync::Arc;

use frit_compiler::{Program, Step};
use frit_ir::{DType, Op, Reduction, Result, Window};
use frit_simd::Kernel;
use frit_simd::conv::{Connections, Convolution, FilterSource, Filters, PackedFilters, Pool, Slide, Sliding};
use frit_simd::microkernel::Storage;

use super::{Bound, Prepared};
use crate::weights::{Elements, Loader};
use crate::{Machine, out_of_memory};

/// The most spatial axes that the kernels take.
pub(crate) const MAX_AXES: usize = 3;

struct Filtering {
    window: Window,
    connections: Connections,
    /// Nothing unless the filters are a weight.
    filters: Option<Arc<PackedFilters>>,
}

pub fn prepare(program: &Program, step: &Step, loader: &mut Loader<'_>) -> Result<Option<Box<dyn Prepared>>> {
    // Mixed precision narrows a convolution's input, and never its filters.
    if step.inputs.last().is_some_and(|view| view.dtype != DType::F32 || view.rank() > MAX_AXES + 2) {
        return Ok(None);
    }
    let (window, connections) = match step.op.clone() {
        Op::Conv { window, groups } => (window, Connections { groups, transposed: false }),
        Op::ConvTranspose { window, groups } => (window, Connections { groups, transposed: true }),
        Op::Pool { kind, taps, window } => {
            let pool = if kind == Reduction::Max { Pool::Max } else { Pool::Sum };
            return Ok(Some(Box::new(move |bound: &Bound<'_>| bind_pool(bound, pool, &taps, &window))));
        }
        _ => return Ok(None),
    };
    let Machine { isa, pool, allows_bf16 } = loader.machine;
    let form = format!("{connections:?}");
    let filters = loader.pack(program, &step.inputs[1], &form, |Elements { bytes, offset, layout, .. }| {
        let source = FilterSource { bytes, storage: Storage::F32, offset, layout: &layout };
        let exact = PackedFilters::new(isa, source, connections, pool);
        let filters =
            exact.and_then(|exact| if allows_bf16 { exact.rounded(pool) } else { Ok(exact) }).map_err(out_of_memory)?;
        let size = filters.bytes();
        Ok((filters, size))
    })?;
    Ok(Some(Box::new(Filtering { window, connections, filters })))
}

/// A window of `taps` at the step's sizes.
pub(super) fn slides(bound: &Bound<'_>, window: &Window, taps: &[usize]) -> Result<Vec<Slide>> {
    let slide = |(axis, &taps): (usize, &usize)| {
        let before = bound.sizes.value(&window.pads[axis].0)? as isize;
        let before = bound.top.filter(|_| axis == 0).unwrap_or(before);
        Ok(Slide { taps, stride: window.strides[axis], dilation: window.dilations[axis], before })
    };
    taps.iter().enumerate().map(slide).collect()
}

fn bind_pool(bound: &Bound<'_>, pool: Pool, taps: &[usize], window: &Window) -> Result<Box<dyn Kernel>> {
    let (machine, slides) = (bound.machine, &slides(bound, window, taps)?);
    let sliding = Sliding { input: &bound.inputs[0], output: &bound.outputs[0], slides };
    Ok(Box::new(Convolution::pool(machine.isa, sliding, pool, bound.epilogue()?, machine.threads())?))
}

impl Prepared for Filtering {
    fn bind(&self, bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
        let (machine, layout) = (bound.machine, &bound.inputs[1]);
        let slides = &slides(bound, &self.window, &layout.shape[1..layout.rank() - 1])?;
        let sliding = Sliding { input: &bound.inputs[0], output: &bound.outputs[0], slides };
        let (isa, epilogue, threads) = (machine.isa, bound.epilogue()?, machine.threads());
        Ok(Box::new(match self.filters.clone() {
            Some(packed) if bound.step.inputs[0].dtype == DType::BF16 => {
                Convolution::of_bf16(isa, sliding, packed, epilogue, threads)?
            }
            Some(packed) => Convolution::new(isa, sliding, Filters::Packed(packed), epilogue, threads)?,
            None => {
                Convolution::new(isa, sliding, Filters::Operand(layout.clone(), self.connections), epilogue, threads)?
            }
        }))
    }

    fn holds(&self, position: usize) -> bool {
        position == 1 && self.filters.is_some()
    }
}

#[cfg(test)]
mod tests {
    use frit_ir::{Binary, Dim, Graph, Tensor, TensorType, Unary, Value};
    use rand::SeedableRng;
    use rand::rngs::SmallRng;

    use super::*;
    use crate::testing::{assert_matches_reference, random};

    /// A graph whose tensors have their channels first, as in files.
    struct Model {
        graph: Graph,
        inputs: Vec<Tensor>,
        rng: SmallRng,
    }

    impl Model {
        fn new() -> Self {
            Self { graph: Graph::new(), inputs: Vec::new(), rng: SmallRng::seed_from_u64(7) }
        }

        fn random(&mut self, is_weight: bool, shape: &[usize]) -> Value {
            let tensor = random(&mut self.rng, DType::F32, shape);
            if is_weight {
                return self.graph.constant(tensor).unwrap();
            }
            let value = self.graph.input(format!("x{}", self.inputs.len()), TensorType::of(&tensor)).unwrap();
            self.inputs.push(tensor);
            value
        }

        fn slide(&mut self, op: Op, inputs: &[Value]) -> Value {
            let last = self.graph.rank(inputs[0]) - 1;
            let inputs = Vec::from_iter(inputs.iter().map(|&input| self.graph.move_axis(input, 1, last).unwrap()));
            let result = self.graph.add(op, &inputs).unwrap().output();
            self.graph.move_axis(result, last, 1).unwrap()
        }

        /// Checks the result, and gives the operation of each step.
        fn check(mut self, result: Value) -> Vec<String> {
            self.graph.output("y", result);
            assert_matches_reference(&self.graph, &self.inputs).steps.into_iter().map(|step| step.operation).collect()
        }
    }

    fn window(rank: usize, stride: usize, dilation: usize, before: i64, after: i64) -> Window {
        let pads = vec![(Dim::from(before), Dim::from(after)); rank];
        Window { strides: vec![stride; rank], dilations: vec![dilation; rank], pads }
    }

    #[test]
    fn convolutions_take_weights_or_operands_and_an_epilogue() {
        let cases: [(Op, &[usize], &[usize]); 6] = [
            (Op::Conv { window: window(2, 2, 1, 2, 1), groups: 1 }, &[2, 3, 13, 10], &[18, 3, 5, 4]),
            (Op::Conv { window: window(2, 1, 1, 1, 1), groups: 1 }, &[1, 24, 12, 11], &[18, 24, 3, 3]),
            (Op::Conv { window: window(1, 1, 1, 1, 1), groups: 18 }, &[2, 18, 11], &[18, 1, 3]),
            (Op::Conv { window: window(3, 1, 2, 0, 1), groups: 2 }, &[1, 4, 3, 4, 5], &[18, 2, 2, 1, 2]),
            (Op::ConvTranspose { window: window(2, 3, 2, 1, -2), groups: 3 }, &[1, 6, 3, 4], &[6, 6, 2, 3]),
            (Op::ConvTranspose { window: window(1, 2, 1, 1, 1), groups: 18 }, &[2, 18, 5], &[18, 1, 4]),
        ];
        for ((op, x, w), is_weight) in cases.iter().flat_map(|case| [(case, true), (case, false)]) {
            let mut model = Model::new();
            let bias = model.random(true, &[18, 1, 1, 1][..x.len() - 1]);
            let inputs = [model.random(false, x), model.random(is_weight, w)];
            let sums = model.slide(op.clone(), &inputs);
            let biased = model.graph.binary(Binary::Add, sums, bias).unwrap();
            let result = model.graph.unary(Unary::Gelu, biased).unwrap();
            assert!(model.check(result).iter().any(|step| step.contains("conv") && step.contains("gelu")));
        }
    }

    #[test]
    fn a_transposed_convolution_with_few_outputs_is_a_subpixel_one() {
        let cases: [(Window, &[usize], &[usize]); 5] = [
            (window(1, 16, 1, 0, 0), &[2, 18, 9], &[18, 1, 64]),
            (window(1, 5, 1, 3, 2), &[1, 7, 1], &[7, 2, 13]),
            (window(2, 2, 1, 0, 0), &[1, 24, 5, 6], &[24, 1, 2, 2]),
            (window(2, 2, 1, 1, 0), &[2, 5, 4, 7], &[5, 3, 3, 5]),
            (Window { strides: vec![1, 3], ..Window::plain(2) }, &[1, 4, 3, 4], &[4, 7, 2, 4]),
        ];
        for ((window, x, w), is_weight) in cases.iter().flat_map(|case| [(case, true), (case, false)]) {
            let mut model = Model::new();
            let inputs = [model.random(false, x), model.random(is_weight, w)];
            // It must reach only the outputs that it has a tap for.
            model.inputs[0].bytes_mut().unwrap()[..4].copy_from_slice(&f32::NAN.to_le_bytes());
            let result = model.slide(Op::ConvTranspose { window: window.clone(), groups: 1 }, &inputs);
            assert!(model.check(result).iter().all(|step| !step.starts_with("conv_transpose")));
        }
    }

    #[test]
    fn threads_share_the_channels_of_a_small_depthwise_layer() {
        let mut model = Model::new();
        let inputs = [model.random(false, &[1, 403, 6, 9]), model.random(true, &[403, 1, 3, 3])];
        let sums = model.slide(Op::Conv { window: window(2, 1, 1, 1, 1), groups: 403 }, &inputs);
        let result = model.graph.unary(Unary::Tanh, sums).unwrap();
        assert!(model.check(result).iter().any(|step| step.contains("conv") && step.contains("tanh")));
    }

    #[test]
    fn bytes_are_pooled_even_where_a_window_is_all_padding() {
        for (dtype, channels) in [(DType::U8, 5), (DType::I8, 5), (DType::I8, 19)] {
            let mut model = Model::new();
            let tensor = random(&mut model.rng, dtype, &[1, channels, 7, 6]);
            let codes = model.graph.input("codes", TensorType::of(&tensor)).unwrap();
            model.inputs.push(tensor);
            let pool = Op::Pool { kind: Reduction::Max, taps: vec![2, 3], window: window(2, 2, 1, 2, 1) };
            let result = model.slide(pool, &[codes]);
            assert!(model.check(result).iter().any(|step| step.starts_with("pool")));
        }
    }

    #[test]
    fn planes_are_pooled_as_they_lie() {
        let cases: [(&[usize], Vec<usize>, Window); 4] = [
            (&[2, 9, 7, 131], vec![2, 2], window(2, 2, 1, 0, 1)),
            (&[1, 3, 9, 50], vec![4, 3], window(2, 3, 2, 3, 2)),
            (&[3, 7, 2100], vec![25], window(1, 1, 1, 12, 0)),
            (&[1, 5, 3, 4, 41], vec![2, 3, 2], window(3, 1, 1, 1, 4)),
        ];
        for ((shape, taps, window), kind) in
            cases.iter().flat_map(|case| [(case, Reduction::Max), (case, Reduction::Sum)])
        {
            let mut model = Model::new();
            let x = model.random(false, shape);
            let pooled = model.slide(Op::Pool { kind, taps: taps.clone(), window: window.clone() }, &[x]);
            let result = model.graph.unary(Unary::Tanh, pooled).unwrap();
            assert_eq!(model.check(result).len(), 1);
        }
    }

    #[test]
    fn a_planar_image_and_a_concatenation_need_no_copies() {
        let mut model = Model::new();
        let inputs = [model.random(false, &[1, 3, 9, 8]), model.random(true, &[5, 3, 3, 3])];
        let stem = model.slide(Op::Conv { window: window(2, 1, 1, 1, 1), groups: 1 }, &inputs);
        let pool = |kind| Op::Pool { kind, taps: vec![3, 3], window: window(2, 1, 1, 1, 1) };
        let parts = [stem, model.slide(pool(Reduction::Max), &[stem]), model.slide(pool(Reduction::Sum), &[stem])];
        let joined = model.graph.concat(&parts, 1).unwrap();
        let result = model.graph.move_axis(joined, 1, 3).unwrap();
        assert_eq!(model.check(result).len(), 3);
    }

    #[test]
    fn growing_and_split_concatenations_need_no_copies() {
        let mut model = Model::new();
        let convolve = |model: &mut Model, x: Value, inputs: usize, outputs: usize| {
            let filters = model.random(true, &[outputs, inputs, 3]);
            model.slide(Op::Conv { window: window(1, 1, 1, 1, 1), groups: 1 }, &[x, filters])
        };
        let signal = model.random(false, &[2, 3, 9]);
        let stem = convolve(&mut model, signal, 3, 8);
        let mut parts = Vec::from_iter([0, 4].map(|start| model.graph.slice(stem, 1, start, 4).unwrap()));
        parts.push(convolve(&mut model, parts[1], 4, 4));
        for _ in 0..3 {
            let joined = model.graph.concat(&parts, 1).unwrap();
            parts.push(convolve(&mut model, joined, 4 * parts.len(), 4));
        }
        let joined = model.graph.concat(&parts, 1).unwrap();
        let result = model.graph.move_axis(joined, 1, 2).unwrap();
        assert_eq!(model.check(result).len(), 5);
    }

    #[test]
    fn each_convolution_of_a_sum_keeps_its_own_bias() {
        let mut model = Model::new();
        let signal = model.random(false, &[1, 3, 9]);
        let [first, second] = [0, 1].map(|_| {
            let (filters, bias) = (model.random(true, &[5, 3, 3]), model.random(true, &[5, 1]));
            let sums = model.slide(Op::Conv { window: window(1, 1, 1, 1, 1), groups: 1 }, &[signal, filters]);
            model.graph.binary(Binary::Add, sums, bias).unwrap()
        });
        let sum = model.graph.binary(Binary::Add, first, second).unwrap();
        let gate = model.graph.unary(Unary::Tanh, sum).unwrap();
        let gated = model.graph.binary(Binary::Mul, sum, gate).unwrap();
        let result = model.graph.move_axis(gated, 1, 2).unwrap();
        let additions = Vec::from_iter(model.check(result).iter().map(|step| step.matches("add").count()));
        assert_eq!(additions, [1, 2]);
    }

    #[test]
    fn a_sum_pool_goes_before_a_pointwise_convolution() {
        for (kind, goes_first) in [(Reduction::Sum, true), (Reduction::Max, false)] {
            let mut model = Model::new();
            let inputs = [model.random(false, &[2, 6, 7, 5]), model.random(true, &[4, 6, 1, 1])];
            let mixed = model.slide(Op::Conv { window: Window::plain(2), groups: 1 }, &inputs);
            let result = model.slide(Op::Pool { kind, taps: vec![2, 3], window: window(2, 2, 1, 1, 0) }, &[mixed]);
            let steps = model.check(result);
            let position = |name: &str| steps.iter().position(|step| step.starts_with(name)).unwrap();
            assert_eq!(position("pool") < position("matmul"), goes_first);
        }
    }
}
