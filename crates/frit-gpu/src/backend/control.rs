//! `If` and `Loop`. The host decides what runs next, and the operands stay on the device.

use std::sync::Arc;

use frit_compiler::DeviceTensor as _;
use frit_compiler::{Step, View};
use frit_ir::{Context, DType, Limits, List, Op, Result, Results, Sizes, Tensor, bail, ensure, error};

use super::host::Computed;
use super::{DeviceTensor, Runner};

impl Runner {
    /// The results of a step of control flow, and the symbols that it defines. Nothing for any other step, nor for a loop
    /// that never starts.
    pub(super) fn run_control(&mut self, position: usize, limits: &Limits) -> Result<Option<Vec<Computed>>> {
        let loaded = Arc::clone(&self.loaded);
        let step: &Step = &loaded.program.steps[position];
        let operands = |views: &[View]| views.iter().map(|view| self.operand(view, limits)).collect::<Result<Vec<_>>>();
        let (results, computed) = match (&step.op, &step.inputs[..]) {
            _ if step.epilogue.is_some() => return Ok(None),
            (Op::If { results, .. }, [condition, captures @ ..]) => {
                let (taken, captures) = (is_true(&self.read(condition, limits)?)?, operands(captures)?);
                let branch = &mut self.children[position][usize::from(!taken)];
                branch.call_on_device(&captures.iter().collect::<Vec<_>>(), &self.sizes, limits)?;
                (results, branch.staged_outputs.iter().map(Computed::sharing).collect::<Result<_>>()?)
            }
            (Op::Loop { carried, results, .. }, [trips, condition, rest @ ..]) => {
                let trips = self.read(trips, limits)?;
                ensure!(trips.dtype() == DType::I64 && trips.count() == 1, Invalid, "the trip count must be one i64");
                let trips = trips.get(0).to_i128() as i64;
                if trips <= 0 || !is_true(&self.read(condition, limits)?)? {
                    return Ok(None);
                }
                let rest = operands(rest)?;
                (results, self.children[position][0].iterate(trips, rest.split_at(*carried), &self.sizes, limits)?)
            }
            _ => return Ok(None),
        };
        define(results, &computed, &mut self.sizes).map(|()| Some(computed))
    }

    /// Runs a subprogram, whose sizes may mention the `outer` ones, into its staged outputs.
    fn call_on_device(&mut self, inputs: &[&DeviceTensor], outer: &Sizes, limits: &Limits) -> Result<()> {
        self.sizes.clone_from(outer);
        let mut outputs = std::mem::take(&mut self.staged_outputs);
        let outcome = self.run_on_device(inputs, &mut outputs, limits);
        self.staged_outputs = outputs;
        outcome
    }

    /// Runs a loop's body at least once. It writes to two sets of outputs in turn, and each has its recording.
    fn iterate(
        &mut self,
        trips: i64,
        (initial, captures): (&[DeviceTensor], &[DeviceTensor]),
        outer: &Sizes,
        limits: &Limits,
    ) -> Result<Vec<Computed>> {
        let mut counter = match self.counter.take() {
            Some(counter) => counter,
            None => DeviceTensor::zeros(&self.loaded.gpu, DType::I64, &[])?,
        };
        let (mut previous, carried) = (std::mem::take(&mut self.spare_outputs), 1..1 + initial.len());
        let mut stacks: Vec<_> =
            self.loaded.program.outputs.iter().skip(carried.end).map(|_| Stack::default()).collect();
        let mut scalar = Tensor::scalar(false);
        for iteration in 0..trips {
            limits.check_time()?;
            counter.write((&Tensor::scalar(iteration)).into())?;
            let values = if iteration == 0 { initial } else { &previous[carried.clone()] };
            let inputs: Vec<_> = [&counter].into_iter().chain(values).chain(captures).collect();
            self.call_on_device(&inputs, outer, limits).context(|| format!("iteration {iteration}"))?;
            std::mem::swap(&mut previous, &mut self.staged_outputs);
            for (stack, row) in stacks.iter_mut().zip(&previous[carried.end..]) {
                stack.push(row, limits).context(|| format!("iteration {iteration}"))?;
            }
            previous[0].read(&mut scalar, limits)?;
            if !is_true(&scalar)? {
                break;
            }
        }
        let stacked = stacks.into_iter().zip(&previous[carried.end..]).map(|(stack, row)| {
            Tensor::from_bytes(row.dtype(), &[&[stack.rows], row.shape()].concat(), &stack.bytes).map(Computed::Host)
        });
        let computed = previous[carried].iter().map(Computed::sharing).chain(stacked).collect();
        (self.counter, self.spare_outputs) = (Some(counter), previous);
        computed
    }
}

fn is_true(condition: &Tensor) -> Result<bool> {
    ensure!(condition.dtype() == DType::Bool && condition.count() == 1, Invalid, "the condition must be one bool");
    Ok(condition.get(0).bits() != 0)
}

/// Gives the symbols that a step defines their values from its results, and checks those against their types.
fn define(results: &Results, computed: &[Computed], sizes: &mut Sizes) -> Result<()> {
    let (wanted, mut found) = (results.types.len(), Sizes::default());
    ensure!(computed.len() == wanted, Invalid, "there are {} outputs, but {wanted} are declared", computed.len());
    let pairs = || results.types.iter().zip(computed);
    pairs().try_for_each(|(ty, result)| found.learn(&ty.shape, result.shape()))?;
    results.defines.iter().for_each(|symbol| sizes.set(symbol, found.get(symbol).unwrap_or(0)));
    let check = |(at, (ty, result)): (usize, (&frit_ir::TensorType, &Computed))| {
        sizes.check(&ty.shape, result.shape()).context(|| format!("output {at}"))
    };
    pairs().enumerate().try_for_each(check)
}

/// The rows that a loop has given so far for one output. Their number is open, so they gather on the host.
#[derive(Default)]
struct Stack {
    rows: usize,
    row_shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Stack {
    fn push(&mut self, row: &DeviceTensor, limits: &Limits) -> Result<()> {
        if self.rows > 0 && self.row_shape != row.shape() {
            bail!(Shape, "a row of {} can't be stacked on {}", List(row.shape()), List(&self.row_shape));
        }
        let (start, bytes) = (self.bytes.len(), row.buffer().bytes());
        limits.check_memory(start + bytes, "stacking the loop's rows")?;
        self.bytes.try_reserve(bytes).map_err(|_| error!(Memory, "out of memory for the loop's rows"))?;
        self.bytes.resize(start + bytes, 0);
        row.shape().clone_into(&mut self.row_shape);
        self.rows += 1;
        row.buffer().read(0, &mut self.bytes[start..])
    }
}
