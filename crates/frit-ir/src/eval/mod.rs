//! The reference interpreter: what each primitive means.
//!
//! It is the oracle for every back end, folds constants, and runs rare operators on rare types. Floats are combined in
//! `f64` and rounded once; integers are exact, and wrap to their type.

mod attention;
mod control;
mod elementwise;
mod functions;
mod indexing;
mod layers;
mod matmul;
mod movement;
mod paged;
mod quantized;
mod reductions;
mod sparse;
#[cfg(test)]
mod tests;
mod walk;
mod wide;
mod windows;

pub use control::{Looping, define_results, run_if, run_loop};
pub use functions::{binary, unary};

use self::walk::Clock;
use self::wide::widened;
use crate::{
    Assumptions, Check, Context, DType, Graph, Limits, Node, Op, Result, Scalar, Sizes, Tensor, TensorType, bail,
    ensure, error, infer,
};

/// The outputs of `graph` for these inputs, both in the order of its ports.
pub fn evaluate(graph: &Graph, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
    evaluate_nested(graph, inputs, &Sizes::default(), limits)
}

/// As [`evaluate`], for a graph that may mention the `outer` sizes of the graphs around it.
pub fn evaluate_nested(graph: &Graph, inputs: &[Tensor], outer: &Sizes, limits: &Limits) -> Result<Vec<Tensor>> {
    let mut sizes = outer.clone();
    bind_inputs(graph, inputs, &mut sizes)?;
    let mut untested: Vec<&Check> = graph.checks().iter().collect();
    test_ready(&mut untested, &sizes)?;

    let mut values = Values::new(graph);
    for (port, tensor) in graph.inputs().iter().zip(inputs) {
        values.tensors[port.value.index()] = Some(tensor.clone());
    }
    for node in graph.nodes() {
        if matches!(node.op, Op::Input(_)) || !values.needs(node) {
            continue;
        }
        values.compute(node, &mut sizes, limits).context(|| node.label())?;
        if !node.op.defines().is_empty() {
            test_ready(&mut untested, &sizes)?;
        }
    }
    graph.outputs().iter().map(|port| values.take(port.value.index())).collect()
}

/// Checks `inputs` against the graph's ports, and gives values to the symbols in their shapes that have none.
pub fn bind_inputs(graph: &Graph, inputs: &[Tensor], sizes: &mut Sizes) -> Result<()> {
    let ports = graph.inputs();
    ensure!(inputs.len() == ports.len(), Input, "the graph takes {} inputs, not {}", ports.len(), inputs.len());
    for (port, tensor) in ports.iter().zip(inputs) {
        let (name, TensorType { dtype, shape }) = (&port.name, graph.ty(port.value));
        ensure!(tensor.dtype() == *dtype, Input, "input {name:?} is {}, but must be {dtype}", tensor.dtype());
        if tensor.rank() == shape.len() {
            sizes.learn(shape, tensor.shape()).context(|| format!("input {name:?}"))?;
        } else {
            sizes.check(shape, tensor.shape()).context(|| format!("input {name:?}"))?;
        }
    }
    ports.iter().zip(inputs).try_for_each(|(port, tensor)| {
        sizes.check(graph.shape(port.value), tensor.shape()).context(|| format!("input {:?}", port.name))
    })
}

/// Tests the checks whose symbols all have values, and leaves the others in the list.
fn test_ready(untested: &mut Vec<&Check>, sizes: &Sizes) -> Result<()> {
    untested.extract_if(.., |check| check.is_ready(sizes)).try_for_each(|check| check.test(sizes))
}

/// The values of one run, each kept until its last reader has taken it.
struct Values<'a> {
    graph: &'a Graph,
    tensors: Vec<Option<Tensor>>,
    /// For each value, the reads that are still to come.
    reads: Vec<usize>,
    /// For each value, the memory that the run has allocated for it.
    bytes: Vec<usize>,
    live_bytes: usize,
}

impl<'a> Values<'a> {
    fn new(graph: &'a Graph) -> Self {
        let count = graph.value_count();
        let mut values =
            Self { graph, tensors: vec![None; count], reads: vec![0; count], bytes: vec![0; count], live_bytes: 0 };
        graph.outputs().iter().for_each(|port| values.reads[port.value.index()] += 1);
        for node in graph.nodes().rev() {
            if values.needs(node) {
                node.inputs.iter().for_each(|input| values.reads[input.index()] += 1);
            }
        }
        values
    }

    /// Whether anything depends on running `node`.
    fn needs(&self, node: &Node) -> bool {
        node.outputs().any(|output| self.reads[output.index()] > 0)
            || !node.op.defines().is_empty()
            || !node.op.is_pure()
    }

    fn take(&mut self, value: usize) -> Result<Tensor> {
        self.reads[value] -= 1;
        let tensor = if self.reads[value] == 0 {
            self.live_bytes -= self.bytes[value];
            self.tensors[value].take()
        } else {
            self.tensors[value].clone()
        };
        tensor.ok_or_else(|| error!(Invalid, "%{value} is read, but nothing gives it"))
    }

    fn compute(&mut self, node: &Node, sizes: &mut Sizes, limits: &Limits) -> Result<()> {
        let allocates = !matches!(node.op, Op::Constant(_) | Op::Reshape(_));
        let before = self.live_bytes;
        let limits = &limits.holding(before);
        let inputs: Vec<_> = node.inputs.iter().map(|input| self.take(input.index())).collect::<Result<_>>()?;
        let inherited = before - self.live_bytes;
        for (output, tensor) in node.outputs().zip(evaluate_op(&node.op, &inputs, sizes, limits)?) {
            sizes.check(self.graph.shape(output), tensor.shape())?;
            if self.reads[output.index()] > 0 {
                self.bytes[output.index()] = if allocates { tensor.bytes().len() } else { inherited };
                self.live_bytes += self.bytes[output.index()];
                self.tensors[output.index()] = Some(tensor);
            }
        }
        Ok(())
    }
}

/// The outputs of one operator. The symbols that it defines get their values in `sizes`.
pub fn evaluate_op(op: &Op, inputs: &[Tensor], sizes: &mut Sizes, limits: &Limits) -> Result<Vec<Tensor>> {
    limits.check_time()?;
    // With numbers for its sizes, the type rule decides every relation, so the code below can rely on them all.
    let mut bound = op.clone();
    if !matches!(op, Op::If { .. } | Op::Loop { .. } | Op::Custom { .. }) {
        for dim in bound.dims_mut() {
            *dim = sizes.value(dim)?.into();
        }
    }
    let types: Vec<_> = inputs.iter().map(TensorType::of).collect();
    let outputs = infer(&bound, &types.iter().collect::<Vec<_>>(), &mut Assumptions::default())?;

    match &bound {
        Op::ReadSizes(symbols) => {
            symbols.iter().zip(inputs[0].values::<i64>()?.iter()).for_each(|(symbol, &value)| sizes.set(symbol, value));
            Ok(Vec::new())
        }
        Op::NonZero(count) => {
            let positions = indexing::non_zero(&inputs[0], limits)?;
            sizes.set(count, positions.count() as i64);
            Ok(vec![positions])
        }
        Op::SortEdges(rows) => indexing::sort_edges(&inputs[0], sizes.length(rows)?, limits),
        Op::DynamicQuantize => quantized::dynamic_quantize(&inputs[0], limits),
        Op::Aggregate { .. } | Op::AggregateMatMul { .. } | Op::MessageSums(_) => {
            Ok(vec![sparse::fused(op, inputs, limits)?])
        }
        Op::Layers(stacks) => Ok(vec![layers::evaluate(stacks, inputs, limits)?]),
        Op::If { then, otherwise, results } => run_if(results, inputs, sizes, |taken, captures, sizes| {
            evaluate_nested(if taken { then } else { otherwise }, captures, sizes, limits)
        }),
        Op::Loop { body, carried, results } => run_loop(*carried, results, inputs, sizes, limits, |inputs, sizes| {
            evaluate_nested(body, inputs, sizes, limits)
        }),
        Op::Custom { operator, results } => {
            let outputs = crate::strings::run_with_text(&**operator, inputs, results, limits)?;
            define_results(results, &outputs, sizes)?;
            Ok(outputs)
        }
        Op::Input(_) => bail!(Invalid, "an input has no value of its own"),
        Op::Constant(literal) => Ok(vec![literal.0.clone()]),
        Op::Reshape(shape) => Ok(vec![inputs[0].reshaped(&sizes.shape(shape)?)?]),
        _ => {
            let mut result = Tensor::zeros(outputs[0].dtype, &sizes.shape(&outputs[0].shape)?, limits)?;
            if result.count() > 0 {
                let limits = limits.holding(result.bytes().len());
                fill(&bound, inputs, &mut result, sizes, &mut Clock::new(&limits))?;
            }
            Ok(vec![result])
        }
    }
}

/// Writes the one output of an operator whose type rule holds. `out` starts as zeros, and is not empty.
fn fill(op: &Op, inputs: &[Tensor], out: &mut Tensor, sizes: &Sizes, clock: &mut Clock) -> Result<()> {
    match (op, inputs) {
        (Op::Iota(_), []) => {
            let elements = out.bytes_mut()?.as_chunks_mut().0;
            elements.iter_mut().zip(0i64..).for_each(|(element, position)| *element = position.to_le_bytes());
            Ok(())
        }
        (Op::Sizes(dims), []) => {
            for (element, dim) in out.bytes_mut()?.chunks_exact_mut(DType::I64.size()).zip(dims) {
                Scalar::from(sizes.value(dim)?).write(element);
            }
            Ok(())
        }
        (Op::Map(expr), _) => elementwise::map(expr, inputs, out, clock),
        (Op::Transpose(order), [x]) => movement::transpose(x, order, out, clock),
        (Op::Broadcast(_), [x]) => movement::broadcast(x, out, clock),
        (Op::Slice { axis, start, step, .. }, [x]) => {
            movement::slice(x, *axis, sizes.length(start)?, *step, out, clock)
        }
        (Op::Concat(axis), _) => movement::concat(inputs, *axis, out, clock),
        (Op::Pad { pads, mode }, [x, fill @ ..]) => {
            let before: Vec<_> = pads.iter().map(|(before, _)| sizes.length(before)).collect::<Result<_>>()?;
            movement::pad(x, &before, *mode, fill.first(), out, clock)
        }
        (Op::Reduce { kind, axes }, [x]) => widened!(x, reductions::reduce(*kind, x, axes, out, clock)),
        (&Op::ArgReduce { axis, largest, last }, [x]) => {
            widened!(x, reductions::arg_reduce(x, axis, largest, last, out, clock))
        }
        (&Op::Scan { kind, axis }, [x]) => widened!(x, reductions::scan(kind, x, axis, out, clock)),
        (Op::Normalize { axes, epsilon, center }, [x]) => {
            reductions::normalize(x, axes, epsilon.to_f64(), *center, out, clock)
        }
        (&Op::Softmax { axis, log }, [x]) => reductions::softmax(x, axis, log, out, clock),
        (&Op::TopK { axis, largest, .. }, [x]) => widened!(x, reductions::top_k(x, axis, largest, out, clock)),
        (&Op::SegmentReduce(kind), [x, offsets]) => widened!(x, reductions::segments(kind, x, offsets, out, clock)),
        (Op::EntryRows(_), [offsets]) => sparse::entry_rows(offsets, out),
        (&Op::Gather(axis), [x, at]) => indexing::gather(x, at, axis, indexing::Form::Slices, out, clock),
        (&Op::GatherElements(axis), [x, at]) => indexing::gather(x, at, axis, indexing::Form::Elements, out, clock),
        (Op::CheckIndices(bound), [at]) => indexing::check_indices(at, sizes.length(bound)?, out),
        (&Op::CacheUpdate { axis, truncates, .. }, [cache, rows, starts]) => {
            indexing::cache_update([cache, rows, starts], axis, truncates, out, clock)
        }
        (&Op::Scatter { axis, combine } | &Op::ScatterElements { axis, combine }, [x, at, updates]) => {
            let form = if matches!(op, Op::Scatter { .. }) { indexing::Form::Slices } else { indexing::Form::Elements };
            let places = indexing::Places { shape: x.shape(), indices: at, axis, form };
            match combine {
                Some(kind) => widened!(x, indexing::scatter_combining(kind, x, &places, updates, out, clock)),
                None => indexing::scatter(x, &places, updates, out, clock),
            }
        }
        (&Op::Resample(axis), [x, at, weights]) => indexing::resample(x, at, weights, axis, out, clock),
        (Op::MatMul, [a, b]) => widened!(a, matmul::matmul(a, b, out, clock)),
        (Op::Fp8MatMul, [a, b]) => matmul::matmul::<f64>(a, b, out, clock),
        (Op::Int8MatMul | Op::Int8Conv { .. }, [a, b]) => {
            let zero = Tensor::scalar(0i32).reshaped(&vec![1; a.rank()])?;
            fill(op, &[a.clone(), b.clone(), zero.clone(), zero], out, sizes, clock)
        }
        (Op::Int8MatMul, [a, b, a_zero, b_zero, scale @ ..]) => {
            matmul::int8_matmul([a, b, a_zero, b_zero], scale.first(), out, clock)
        }
        (Op::Linear(settings), _) => quantized::linear(settings, inputs, out, clock),
        (&Op::WritePages(transform), _) => paged::write(transform, inputs, out, clock),
        (&Op::PagedAttention { scale, transform }, _) => paged::attend((scale.to_f64(), transform), inputs, out, clock),
        (Op::Dequantize(format), [blocks]) => quantized::dequantize(format, blocks, out, clock),
        (Op::Attention(settings), _) => attention::attention(settings, inputs, out, clock),
        (Op::Conv { window, groups } | Op::ConvTranspose { window, groups }, [x, w]) => {
            let transposed = matches!(op, Op::ConvTranspose { .. });
            let taps = windows::Taps::new(x, &w.shape()[1..w.rank() - 1], window, transposed, sizes)?;
            widened!(x, windows::convolve(x, w, &taps, *groups, out, clock))
        }
        (Op::Int8Conv { window, groups }, [x, w, x_zero, w_zero, scale @ ..]) => {
            let taps = windows::Taps::new(x, &w.shape()[1..w.rank() - 1], window, false, sizes)?;
            windows::convolve_bytes([x, w, x_zero, w_zero], scale.first(), (&taps, *groups), out, clock)
        }
        (Op::Pool { kind, taps, window }, [x]) => {
            let taps = windows::Taps::new(x, taps, window, false, sizes)?;
            widened!(x, windows::pool(*kind, x, &taps, out, clock))
        }
        _ => bail!(Internal, "the reference interpreter has no rule for {} of {} inputs", op.name(), inputs.len()),
    }
}
