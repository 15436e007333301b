//! Drives [`Op::If`](crate::Op::If) and [`Op::Loop`](crate::Op::Loop). The caller says how a subgraph runs.

use crate::{Context, DType, Limits, List, Result, Results, Sizes, Tensor, bail, ensure};

const STACKING: &str = "stacking the loop's rows";

/// Runs an `If` node on its `inputs`, and defines its symbols.
///
/// `branch` gets the condition, the captures and the sizes outside, and gives that branch's outputs.
pub fn run_if(
    results: &Results,
    inputs: &[Tensor],
    sizes: &mut Sizes,
    branch: impl FnOnce(bool, &[Tensor], &Sizes) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let [condition, captures @ ..] = inputs else { bail!(Invalid, "the condition is missing") };
    let outputs = branch(is_true(condition)?, captures, sizes)?;
    define_results(results, &outputs, sizes)?;
    Ok(outputs)
}

/// Runs a `Loop` node on its `inputs`, and defines its symbols.
///
/// `body` gets `(iteration, carried..., captures...)` and the sizes outside, and writes `(condition, carried..., rows...)`
/// to a list. From the second iteration on that holds spent tensors, whose memory it may use again.
pub fn run_loop(
    carried: usize,
    results: &Results,
    inputs: &[Tensor],
    sizes: &mut Sizes,
    limits: &Limits,
    mut body: impl FnMut(&[Tensor], &Sizes, &mut Vec<Tensor>) -> Result<()>,
) -> Result<Vec<Tensor>> {
    let [trips, condition, rest @ ..] = inputs else { bail!(Invalid, "the trip count or the condition is missing") };
    ensure!(carried <= rest.len().min(results.types.len()), Invalid, "carried values are missing");
    ensure!(trips.dtype() == DType::I64 && trips.count() == 1, Invalid, "the trip count must be one i64");
    let trips = trips.get(0).to_i128() as i64;

    let mut arguments: Vec<_> = [Tensor::scalar(0i64)].into_iter().chain(rest.iter().cloned()).collect();
    let mut stacks: Vec<_> = results.types[carried..].iter().map(|_| Stack::default()).collect();
    let (mut iteration, mut proceed, mut stacked_bytes) = (0i64, is_true(condition)?, 0);
    let mut outputs = Vec::new();
    while proceed && iteration < trips {
        limits.check_time()?;
        arguments[0].bytes_mut()?.copy_from_slice(&iteration.to_le_bytes());
        body(&arguments, sizes, &mut outputs).context(|| format!("iteration {iteration}"))?;
        ensure!(outputs.len() == 1 + results.types.len(), Invalid, "the body gives {} values", outputs.len());
        proceed = is_true(&outputs[0])?;
        for (stack, row) in stacks.iter_mut().zip(&outputs[1 + carried..]) {
            stacked_bytes += row.bytes().len();
            limits.check_memory(stacked_bytes, STACKING)?;
            stack.push(row, limits).context(|| format!("iteration {iteration}"))?;
        }
        arguments[1..=carried].swap_with_slice(&mut outputs[1..=carried]);
        iteration += 1;
    }

    let mut outputs: Vec<_> = arguments.drain(1..=carried).collect();
    if iteration == 0 {
        define_symbols(results, &outputs, sizes)?;
    }
    for (stack, ty) in stacks.into_iter().zip(&results.types[carried..]) {
        let row = match stack.row_shape {
            Some(shape) => shape,
            None => sizes.shape(ty.shape.get(1..).unwrap_or_default())?,
        };
        limits.holding(stacked_bytes).check_memory(stack.bytes.len(), STACKING)?;
        outputs.push(Tensor::from_bytes(ty.dtype, &[&[iteration as usize], &row[..]].concat(), &stack.bytes)?);
    }
    define_results(results, &outputs, sizes)?;
    Ok(outputs)
}

/// Gives the symbols that a node defines their values from its `outputs`, and checks those against their types.
pub fn define_results(results: &Results, outputs: &[Tensor], sizes: &mut Sizes) -> Result<()> {
    let wanted = results.types.len();
    ensure!(outputs.len() == wanted, Invalid, "there are {} outputs, but {wanted} are declared", outputs.len());
    define_symbols(results, outputs, sizes)?;
    for (position, (ty, tensor)) in results.types.iter().zip(outputs).enumerate() {
        ensure!(tensor.dtype() == ty.dtype, Invalid, "output {position} is {}, not {}", tensor.dtype(), ty.dtype);
        sizes.check(&ty.shape, tensor.shape()).context(|| format!("output {position}"))?;
    }
    Ok(())
}

/// Replaces any value that the symbols had. One that none of `outputs` shows becomes zero.
fn define_symbols(results: &Results, outputs: &[Tensor], sizes: &mut Sizes) -> Result<()> {
    let mut found = Sizes::default();
    results.types.iter().zip(outputs).try_for_each(|(ty, tensor)| found.learn(&ty.shape, tensor.shape()))?;
    results.defines.iter().for_each(|symbol| sizes.set(symbol, found.get(symbol).unwrap_or(0)));
    Ok(())
}

fn is_true(condition: &Tensor) -> Result<bool> {
    ensure!(condition.dtype() == DType::Bool && condition.count() == 1, Invalid, "the condition must be one bool");
    Ok(condition.get(0).bits() != 0)
}

/// The rows that a loop has given so far for one output.
#[derive(Default)]
struct Stack {
    row_shape: Option<Vec<usize>>,
    bytes: Vec<u8>,
}

impl Stack {
    fn push(&mut self, row: &Tensor, limits: &Limits) -> Result<()> {
        let shape = self.row_shape.get_or_insert_with(|| row.shape().to_vec());
        ensure!(shape == row.shape(), Shape, "a row of {} can't be stacked on {}", List(row.shape()), List(shape));
        limits.reserve(&mut self.bytes, row.bytes().len(), STACKING)?;
        self.bytes.extend_from_slice(row.bytes());
        Ok(())
    }
}
