//! One expression for each element of an output, from inputs that broadcast to it.

use std::sync::{Arc, Mutex, PoisonError};

use frit_compiler::rewrite::widened;
use frit_ir::{DType, Expr, List, Result, Signature, ensure};
use rustc_hash::FxHashMap;

use super::{Launch, Queue, element_count};
use crate::backend::DeviceTensor;
use crate::lang::{Builder, Kernel, Value};

const THREADS: usize = 256;

type Typing = dyn Fn(&[DType]) -> Result<Expr> + Send + Sync;

/// An elementwise kernel for any element types and shapes. Each form of it is written when it is first launched.
pub struct Elementwise {
    name: Arc<str>,
    expression: Box<Typing>,
    written: Mutex<FxHashMap<Form, Arc<(Signature, Kernel)>>>,
}

/// All that the code depends on. Lengths are parameters.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Form {
    inputs: Vec<(DType, Access)>,
    output: DType,
    /// The elements of the output that each thread computes.
    lanes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Access {
    /// It has the output's shape.
    Dense,
    /// It is the output.
    InPlace,
    /// It varies along this many runs of the output's axes, and repeats along the rest.
    Broadcast(usize),
}

impl Elementwise {
    /// The kernel that computes what `expression` gives for the types of its inputs.
    pub fn new(name: &str, expression: impl Fn(&[DType]) -> Result<Expr> + Send + Sync + 'static) -> Self {
        Self { name: name.into(), expression: Box::new(expression), written: Mutex::default() }
    }

    /// Its code for inputs of these types that have the output's shape.
    pub fn kernel(&self, dtypes: &[DType]) -> Result<Kernel> {
        let (inputs, output) = (dtypes.iter().map(|&dtype| (dtype, Access::Dense)), (self.expression)(dtypes)?.dtype());
        self.write(&Form::new(inputs.collect(), output, 0))
    }

    /// A launch that fills `output`, which may also be among the inputs.
    pub fn launch(&self, queue: &Queue, inputs: &[&DeviceTensor], output: &DeviceTensor) -> Result<Launch> {
        let (count, mut runs) = (element_count(output)?, Vec::new());
        let (mut accesses, mut buffers) = (Vec::with_capacity(inputs.len()), vec![output.buffer().clone()]);
        for input in inputs {
            let access = access(input, output, &mut runs)?;
            accesses.push((input.dtype(), access));
            buffers.extend((access != Access::InPlace).then(|| input.buffer().clone()));
        }
        let form = Form::new(accesses, output.dtype(), count);
        let threads = count / form.lanes;
        let arguments: Vec<_> = [threads].into_iter().chain(runs).map(|number| number as u32).collect();
        let (signature, kernel) = &*self.written(form)?;
        queue.prepare(&self.name, (*signature, kernel), threads.div_ceil(THREADS), &buffers, &arguments)
    }

    fn written(&self, form: Form) -> Result<Arc<(Signature, Kernel)>> {
        let mut written = self.written.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = written.get(&form) {
            return Ok(Arc::clone(found));
        }
        let kernel = self.write(&form)?;
        Ok(Arc::clone(written.entry(form).or_insert(Arc::new((kernel.signature(), kernel)))))
    }

    fn write(&self, &Form { ref inputs, output, lanes }: &Form) -> Result<Kernel> {
        let expr = (self.expression)(&inputs.iter().map(|&(dtype, _)| dtype).collect::<Vec<_>>())?;
        ensure!(expr.dtype() == output, Input, "the result is {}, but the output holds {output}", expr.dtype());
        // As in a graph, 16-bit floats are computed with in `f32`, and rounded when they are stored.
        let is_narrow = |dtype| matches!(dtype, DType::F16 | DType::BF16);
        let (expr, k) = (widened(&expr, is_narrow)?, Builder::unchecked(THREADS));

        let (target, thread) = (k.buffer(output, lanes), k.group() * THREADS + k.thread());
        k.return_if(thread.ge(k.parameter(DType::U32)));
        let read = |&(dtype, access): &(DType, Access)| {
            let values = match access {
                Access::Dense => k.buffer(dtype, lanes).load(thread),
                Access::InPlace => target.load(thread),
                Access::Broadcast(runs) => read_broadcast(dtype, runs, thread * lanes, lanes),
            };
            values.into_iter().map(|value| if is_narrow(dtype) { value.cast(DType::F32) } else { value }).collect()
        };
        let args: Vec<Vec<_>> = inputs.iter().map(read).collect();
        let results: Vec<_> = (0..lanes).map(|lane| k.expression(&expr, |position| args[position][lane])).collect();
        target.store(thread, &results);
        k.finish()
    }
}

impl Form {
    /// With the widest accesses that `count` elements are a whole number of.
    fn new(inputs: Vec<(DType, Access)>, output: DType, count: usize) -> Self {
        let dense = inputs.iter().filter(|(_, access)| *access == Access::Dense);
        let most = 16 / dense.map(|(dtype, _)| dtype.size()).fold(output.size(), usize::max);
        Self { inputs, output, lanes: 1 << count.trailing_zeros().min(most.ilog2()) }
    }
}

/// How `input` is read. For each run of axes that it varies along, from the last one, this adds to `runs` how many of
/// the output's elements lie between two of its steps, and its length.
fn access(input: &DeviceTensor, output: &DeviceTensor, runs: &mut Vec<usize>) -> Result<Access> {
    let (own, shape) = (input.shape(), output.shape());
    if own == shape {
        let is_output = input.buffer().starts_with(output.buffer()) && input.dtype() == output.dtype();
        return Ok(if is_output { Access::InPlace } else { Access::Dense });
    }
    let axes = || own.iter().rev().zip(shape.iter().rev());
    let fits = own.len() <= shape.len() && axes().all(|(&own, &length)| own == 1 || own == length);
    ensure!(fits, Shape, "an input of shape {} does not broadcast to the output's {}", List(own), List(shape));
    if input.buffer().bytes() / input.dtype().size() == output.buffer().bytes() / output.dtype().size() {
        return Ok(Access::Dense);
    }
    let (first, mut spacing) = (runs.len(), 1usize);
    for (&own, &length) in axes() {
        match &mut runs[first..] {
            _ if own == 1 => {}
            [.., inner, run] if inner.saturating_mul(*run) == spacing => *run = run.saturating_mul(length),
            _ => runs.extend([spacing, length]),
        }
        spacing = spacing.saturating_mul(length);
    }
    Ok(Access::Broadcast((runs.len() - first) / 2))
}

/// The elements of the next buffer that go with `lanes` of the output's, from `first` on.
fn read_broadcast<'k>(dtype: DType, runs: usize, first: Value<'k>, lanes: usize) -> Vec<Value<'k>> {
    let k = first.builder();
    let memory = k.buffer(dtype, 1);
    if runs == 0 {
        return vec![memory.get(0); lanes];
    }
    let runs: Vec<_> = (0..runs).map(|_| [(); 2].map(|()| k.parameter(DType::U32))).collect();
    let place = |at: Value<'k>| {
        runs.iter().rfold(k.index(0), |outer, &[spacing, length]| outer * length + at / spacing % length)
    };
    (0..lanes).map(|lane| memory.get(place(first + lane))).collect()
}
