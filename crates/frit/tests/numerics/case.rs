//! A seeded graph under construction, and the awkward values that go into it.

use frit_ir::{Binary, DType, Dim, Graph, Op, Reduction, Result, Tensor, TensorType, Unary, Value, Window};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

/// What a graph's constants are like. Only with trained ones must its rewrite be taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Constants {
    Trained,
    /// The first weights are 1 and -1, and so are a sparse matrix's entries.
    Differences,
    /// The first weights are all 1.
    Counts,
    /// The first weights are 1001 and -1001, which multiply small integers exactly.
    Integers,
    /// Trained, and so small that sums of [no-data markers](Disturbance::NoData) stay finite.
    Small,
    /// Some factors are zero or infinite.
    Singular,
    /// Two of them overflow when they are multiplied, and the input is tiny.
    Huge,
    /// Two of them underflow when they are multiplied, and the input is huge.
    Tiny,
}

/// What happens to the inputs.
#[derive(Clone, Copy, Debug)]
pub enum Disturbance {
    None,
    Nan,
    Infinity,
    Outlier,
    /// Small integers on top of a large one, as meter readings and timestamps are.
    Offset,
    /// The lowest float in one column of a third of the rows, as rasters mark missing data.
    NoData,
    /// Zeros in one half, and ones in the other.
    Mask,
}

impl Disturbance {
    pub const ALL: [Self; 6] = [Self::None, Self::Nan, Self::Infinity, Self::Outlier, Self::Offset, Self::Mask];
}

pub struct Case {
    pub g: Graph,
    pub constants: Constants,
    pub rng: SmallRng,
    inputs: Vec<Tensor>,
    has_weights: bool,
}

pub fn dims(shape: &[usize]) -> Vec<Dim> {
    shape.iter().map(|&length| length.into()).collect()
}

impl Case {
    pub fn new(constants: Constants, seed: u64) -> Self {
        Self { g: Graph::new(), constants, rng: SmallRng::seed_from_u64(seed), inputs: Vec::new(), has_weights: false }
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.rng).unwrap()
    }

    fn floats(&mut self, shape: &[usize], mut element: impl FnMut(&mut SmallRng, usize) -> f32) -> Result<Tensor> {
        Tensor::new(shape, (0..shape.iter().product()).map(|at| element(&mut self.rng, at)).collect())
    }

    /// The size of a constant.
    fn scale(&self) -> f32 {
        match self.constants {
            Constants::Huge => 1e23,
            Constants::Tiny => 1e-23,
            _ => 1.0,
        }
    }

    pub fn given(&mut self, tensor: Tensor) -> Result<Value> {
        let value = self.g.input(format!("x{}", self.inputs.len()), TensorType::of(&tensor));
        self.inputs.push(tensor);
        value
    }

    pub fn input(&mut self, shape: &[usize]) -> Result<Value> {
        self.floats(shape, |rng, _| rng.random_range(-1.0..1.0f64) as f32).and_then(|tensor| self.given(tensor))
    }

    pub fn indices(&mut self, count: usize, bound: usize) -> Result<Value> {
        let indices: Vec<_> = (0..count).map(|_| self.rng.random_range(0..bound as i64)).collect();
        self.given(Tensor::vector(indices))
    }

    /// Constant, since sorting so few edges in each run would not pay.
    pub fn targets(&mut self, count: usize, bound: usize) -> Result<Value> {
        let targets: Vec<_> = (0..count).map(|_| self.rng.random_range(0..bound as i64)).collect();
        self.g.constant(Tensor::vector(targets))
    }

    pub fn mask(&mut self, shape: &[usize], element: impl Fn(usize) -> bool) -> Result<Value> {
        Tensor::new(shape, (0..shape.iter().product()).map(element).collect()).and_then(|mask| self.given(mask))
    }

    /// Weights whose first axis numbers the outputs.
    pub fn weights(&mut self, shape: &[usize]) -> Result<Value> {
        let (depth, scale) = (shape[1..].iter().product::<usize>(), self.scale());
        let is_first = !std::mem::replace(&mut self.has_weights, true);
        let tensor = match self.constants {
            Constants::Differences if is_first => self.floats(shape, |_, at| {
                f32::from(at % depth == at / depth % depth) - f32::from(at % depth == (at / depth + 1) % depth)
            }),
            Constants::Integers if is_first => self.floats(shape, |_, at| if at % 2 == 0 { 1001.0 } else { -1001.0 }),
            Constants::Small => self.floats(shape, |rng, _| rng.random_range(-4e-3..4e-3f64) as f32),
            Constants::Counts if is_first => self.floats(shape, |_, _| 1.0),
            _ => self.floats(shape, |rng, _| rng.random_range(-0.4..0.4f64) as f32 * scale),
        };
        self.g.constant(tensor?)
    }

    /// Positive scales, or a sparse matrix's entries.
    pub fn factors(&mut self, shape: &[usize]) -> Result<Value> {
        let (constants, scale) = (self.constants, self.scale());
        let tensor = self.floats(shape, |rng, at| match (constants, at % 7) {
            (Constants::Singular, 1) => 0.0,
            (Constants::Singular, 2) => f32::INFINITY,
            _ => rng.random_range(0.5..1.5f64) as f32 * scale,
        });
        self.g.constant(tensor?)
    }

    /// `x` plus a bias for each channel, which cancels an [offset](Disturbance::Offset) if the weights are counts.
    pub fn biased(&mut self, x: Value, depth: usize) -> Result<Value> {
        let width = self.g.shape(x)[self.g.rank(x) - 1].as_usize().unwrap();
        let (cancels, scale) = (self.constants == Constants::Counts, self.scale().min(1.0).powi(2));
        let bias = self.floats(&[width], |rng, _| match cancels && depth > 0 {
            true => -OFFSET * depth as f32,
            false => rng.random_range(-1.0..1.0f64) as f32 * scale,
        });
        self.g.constant(bias?).and_then(|bias| self.g.binary(Binary::Add, x, bias))
    }

    pub fn with_number(&mut self, function: Binary, x: Value, number: f32) -> Result<Value> {
        self.g.scalar(number).and_then(|number| self.g.binary(function, x, number))
    }

    pub fn linear(&mut self, x: Value, width: usize) -> Result<Value> {
        let depth = self.g.shape(x)[self.g.rank(x) - 1].as_usize().unwrap();
        let weights = self.weights(&[width, depth]).and_then(|weights| self.g.transpose(weights, &[1, 0]))?;
        self.g.matmul(x, weights)
    }

    pub fn conv(&mut self, x: Value, filters: &[usize], window: Window, groups: usize) -> Result<Value> {
        self.weights(filters).and_then(|filters| self.g.apply(Op::Conv { window, groups }, &[x, filters]))
    }

    /// The messages combined at their targets, as exporters spell it.
    pub fn scatter(&mut self, kind: Reduction, messages: Value, targets: Value, nodes: usize) -> Result<Value> {
        let zeros = self.g.fill(0f32, &[nodes.into(), self.g.shape(messages)[1].clone()])?;
        self.g.apply(Op::Scatter { axis: 0, combine: Some(kind) }, &[zeros, targets, messages])
    }

    /// Makes the output, after one of the functions that turn an infinity finite, or none.
    pub fn finish(&mut self, y: Value) -> Result<()> {
        let y = match self.rng.random_range(0..4) {
            0 => self.with_number(Binary::Max, y, 0.0)?,
            1 if self.scale() == 1.0 => self.g.unary(Unary::Tanh, y)?,
            _ => y,
        };
        self.g.output("y", y);
        self.g.verify()
    }

    /// The inputs, with one of those that hold floats disturbed.
    pub fn disturbed(&mut self, disturbance: Disturbance) -> Vec<Tensor> {
        let floats: Vec<_> = (0..self.inputs.len()).filter(|&at| self.inputs[at].dtype() == DType::F32).collect();
        let mut inputs = self.inputs.clone();
        let chosen = floats.choose(&mut self.rng).copied();
        for at in floats {
            let mut values = inputs[at].values::<f32>().unwrap().to_vec();
            let (count, sign) = (values.len(), self.pick(&[-1.0, 1.0]));
            let place = self.rng.random_range(0..count);
            match disturbance {
                _ if Some(at) != chosen => {}
                Disturbance::None => {}
                Disturbance::Nan => values[place] = f32::NAN,
                Disturbance::Infinity => values[place] = sign * f32::INFINITY,
                Disturbance::Outlier => values[place] = sign * 1e9,
                Disturbance::Offset => values.iter_mut().for_each(|value| *value = OFFSET + (*value * 4.0).round()),
                Disturbance::NoData => {
                    let width = inputs[at].shape().last().copied().unwrap_or(1);
                    values.iter_mut().step_by(width).take(count / width / 3).for_each(|value| *value = f32::MIN);
                }
                Disturbance::Mask => values = (0..count).map(|at| f32::from(at < count / 2)).collect(),
            }
            inputs[at] = Tensor::new(inputs[at].shape(), values.iter().map(|x| x / self.scale()).collect()).unwrap();
        }
        inputs
    }
}

const OFFSET: f32 = 300_000.0;
