//! How much work a step is.

use frit_ir::{Dim, Layer, Linear, Message, Op, PAGE, Sizes, TensorType};

use crate::{Engine, Step, StepReport, View};

/// The matmul of some lengths. Those that are unknown count as zero.
fn volume<'a>(dims: impl IntoIterator<Item = &'a Dim>, sizes: &Sizes) -> f64 {
    dims.into_iter().map(|dim| sizes.length(dim).unwrap_or(0) as f64).product()
}

/// The operations that make and combine all entries' messages.
fn message_flops(message: &Message, inputs: &[View], sizes: &Sizes) -> f64 {
    let elements = |(position, indices): (usize, Option<usize>)| {
        volume(inputs[indices.unwrap_or(position)].shape[..1].iter().chain(&inputs[position].shape[1..]), sizes)
    };
    let functions = message.expr.instrs().iter().filter(|(instr, _)| instr.operands().next().is_some()).count();
    message.operands().map(elements).fold(0.0, f64::max) * (1 + functions) as f64
}

impl Step {
    /// The arithmetic operations of the plain algorithm. A multiply-add counts as two, and any other function as one.
    pub fn flops(&self, sizes: &Sizes) -> f64 {
        let count = |view: &View| volume(&view.shape, sizes);
        let from_end = |view: &View, axis: usize| volume([&view.shape[view.rank() - 1 - axis]], sizes);
        let written = self.outputs.first().map_or(0.0, count);
        match (&self.op, &self.inputs[..]) {
            (Op::Linear(Linear { gate: Some(_), .. }), [x, ..]) => 4.0 * written * from_end(x, 0),
            (Op::MatMul | Op::Int8MatMul | Op::Fp8MatMul | Op::Linear(_), [a, ..]) => 2.0 * written * from_end(a, 0),
            (Op::PagedAttention { .. }, [_, _, table, ..]) => 4.0 * written * count(table) * PAGE as f64,
            (Op::Layers(layers), [x, rest @ ..]) => {
                2.0 * from_end(x, 1) * Layer::with_inputs(layers, rest).map(|(_, w, _)| count(w)).sum::<f64>()
            }
            (Op::Conv { .. } | Op::Int8Conv { .. }, [_, w, ..]) => 2.0 * written * volume(&w.shape[1..], sizes),
            (Op::ConvTranspose { .. }, [x, w]) => 2.0 * count(x) * volume(&w.shape[1..], sizes),
            (Op::Attention { .. }, [q, k, v, ..]) => {
                let rows = volume(&self.outputs[0].shape[..q.rank() - 1], sizes);
                2.0 * rows * from_end(k, 1) * (from_end(q, 0) + from_end(v, 0))
            }
            (Op::Map(expr), _) => {
                written * expr.instrs().iter().filter(|(instr, _)| instr.operands().next().is_some()).count() as f64
            }
            (Op::Pool { taps, .. }, _) => written * taps.iter().map(|&taps| taps as f64).product::<f64>(),
            (Op::Reduce { .. } | Op::ArgReduce { .. } | Op::Scan { .. } | Op::SegmentReduce(_), [x, ..]) => count(x),
            (Op::Aggregate { message, .. }, [_, inputs @ ..]) => message_flops(message, inputs, sizes),
            (Op::AggregateMatMul { message, .. }, [w, _, inputs @ ..]) => {
                message_flops(message, inputs, sizes) + 2.0 * written * from_end(w, 1)
            }
            (Op::MessageSums(message), inputs) => message_flops(message, inputs, sizes),
            (Op::Normalize { .. } | Op::Softmax { .. } | Op::DynamicQuantize, _) => 5.0 * written,
            _ => 0.0,
        }
    }

    /// The bytes that it reads and writes, each counted once.
    pub fn bytes(&self, sizes: &Sizes) -> f64 {
        let touched = |view: &View| {
            let distinct = view.shape.iter().zip(&view.strides).filter(|(_, stride)| **stride != 0);
            volume(distinct.map(|(dim, _)| dim), sizes) * view.dtype.size() as f64
        };
        match self.op {
            // A gather reads no more of its table than it writes.
            Op::Gather(_) | Op::GatherElements(_) => self.views().skip(1).chain(&self.outputs).map(touched).sum(),
            _ => self.views().map(touched).sum(),
        }
    }

    /// Describes it at these sizes, without a time.
    pub fn report(&self, sizes: &Sizes, engine: Engine, kernel: String) -> StepReport {
        let concrete = |view: &View| {
            let lengths = view.shape.iter().map(|dim| sizes.value(dim).map_or_else(|_| dim.clone(), Dim::from));
            TensorType::new(view.dtype, lengths).to_string()
        };
        StepReport {
            depth: 0,
            operation: self.summary(),
            origins: self.origins.clone(),
            inputs: self.inputs.iter().map(concrete).collect(),
            outputs: self.outputs.iter().map(concrete).collect(),
            reads: self.reads().map(|view| view.buffer.0).collect(),
            writes: self.outputs.iter().map(|view| view.buffer.0).collect(),
            sources: Vec::new(),
            engine,
            kernel,
            flops: self.flops(sizes),
            bytes: self.bytes(sizes),
            seconds: None,
        }
    }
}
