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
/// `body` gets `(iteration, carried..., captures...)` and the sizes outside, and gives `(condition, carried..., rows...)`.
pub fn run_loop(
    carried: usize,
    results: &Results,
    inputs: &[Tensor],
    sizes: &mut Sizes,
    limits: &Limits,
    mut body: impl FnMut(&[Tensor], &Sizes) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let mut looping = Looping::start(carried, results, inputs, limits)?;
    while looping.goes_on() {
        looping.iterate(|arguments| body(arguments, sizes))?;
    }
    looping.finish(sizes)
}

/// A `Loop` node while it runs.
pub struct Looping<'a> {
    /// `(iteration, carried..., captures...)`.
    pub arguments: Vec<Tensor>,
    /// The number of iterations that are done.
    pub iteration: i64,
    carried: usize,
    results: &'a Results,
    limits: &'a Limits,
    trips: i64,
    condition: bool,
    stacks: Vec<Stack>,
    stacked_bytes: usize,
}

impl<'a> Looping<'a> {
    /// Starts on the node's `inputs`.
    pub fn start(carried: usize, results: &'a Results, inputs: &[Tensor], limits: &'a Limits) -> Result<Self> {
        let [trips, condition, rest @ ..] = inputs else {
            bail!(Invalid, "the trip count or the condition is missing")
        };
        ensure!(carried <= rest.len().min(results.types.len()), Invalid, "carried values are missing");
        ensure!(trips.dtype() == DType::I64 && trips.count() == 1, Invalid, "the trip count must be one i64");
        let (trips, condition) = (trips.get(0).to_i128() as i64, is_true(condition)?);
        let arguments = [Tensor::scalar(0i64)].into_iter().chain(rest.iter().cloned()).collect();
        let stacks = results.types[carried..].iter().map(|_| Stack::default()).collect();
        Ok(Self { arguments, iteration: 0, carried, results, limits, trips, condition, stacks, stacked_bytes: 0 })
    }

    /// Whether there is another iteration.
    pub fn goes_on(&self) -> bool {
        self.condition && self.iteration < self.trips
    }

    /// Runs the next iteration. Gives `body`'s outputs, whose carried values have changed places with those of the arguments.
    pub fn iterate(&mut self, body: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>) -> Result<Vec<Tensor>> {
        let (carried, iteration) = (self.carried, self.iteration);
        let place = || format!("iteration {iteration}");
        self.limits.check_time()?;
        self.arguments[0].bytes_mut()?.copy_from_slice(&iteration.to_le_bytes());
        let mut outputs = body(&self.arguments).context(place)?;
        ensure!(outputs.len() == 1 + self.results.types.len(), Invalid, "the body gives {} values", outputs.len());
        let rows = &outputs[1 + carried..];
        self.stacks.iter_mut().zip(rows).try_for_each(|(stack, row)| stack.check(row.shape())).context(place)?;
        self.record(is_true(&outputs[0])?, rows.iter().map(Tensor::bytes))?;
        self.arguments[1..=carried].swap_with_slice(&mut outputs[1..=carried]);
        Ok(outputs)
    }

    /// Counts an iteration that gave this condition, and these rows in the shapes of the earlier ones.
    #[inline]
    pub fn record<'r>(&mut self, condition: bool, rows: impl Iterator<Item = &'r [u8]>) -> Result<()> {
        for (stack, row) in self.stacks.iter_mut().zip(rows) {
            self.stacked_bytes += row.len();
            self.limits.check_memory(self.stacked_bytes, STACKING)?;
            self.limits.reserve(&mut stack.bytes, row.len(), STACKING)?;
            stack.bytes.extend_from_slice(row);
        }
        (self.condition, self.iteration) = (condition, self.iteration + 1);
        Ok(())
    }

    /// Gives the node's outputs, and defines its symbols.
    pub fn finish(mut self, sizes: &mut Sizes) -> Result<Vec<Tensor>> {
        let Self { carried, results, iteration, .. } = self;
        let mut outputs: Vec<_> = self.arguments.drain(1..=carried).collect();
        if iteration == 0 {
            define_symbols(results, &outputs, sizes)?;
        }
        for (stack, ty) in self.stacks.into_iter().zip(&results.types[carried..]) {
            let row = match stack.row_shape {
                Some(shape) => shape,
                None => sizes.shape(ty.shape.get(1..).unwrap_or_default())?,
            };
            self.limits.holding(self.stacked_bytes).check_memory(stack.bytes.len(), STACKING)?;
            outputs.push(Tensor::from_bytes(ty.dtype, &[&[iteration as usize], &row[..]].concat(), &stack.bytes)?);
        }
        define_results(results, &outputs, sizes)?;
        Ok(outputs)
    }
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
    fn check(&mut self, row: &[usize]) -> Result<()> {
        let shape = self.row_shape.get_or_insert_with(|| row.to_vec());
        ensure!(shape == row, Shape, "a row of {} can't be stacked on {}", List(row), List(shape));
        Ok(())
    }
}
