//! Seeded random graphs: whatever the compiler makes of them must agree with the reference interpreter.

use frit_ir::{
    Binary, DType, Dim, Graph, Op, PadMode, Reduction, Result, Sizes, Symbol, Tensor, TensorType, Unary, Value, Window,
    ensure,
};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use crate::testing::{assert_matches_reference, random};

const SYMBOLS: [&str; 2] = ["a", "b"];

/// Keeps the reference interpreter quick, at the largest values that the symbols take.
const MAX_ELEMENTS: i64 = 6000;

/// Only continuous functions are applied to computed floats, so that rounding can't flip a result.
struct Generator {
    rng: SmallRng,
    graph: Graph,
    values: Vec<Value>,
    largest: Sizes,
}

impl Generator {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.rng).unwrap().clone()
    }

    fn dim(&mut self) -> Dim {
        if self.rng.random_bool(0.3) { self.pick(&SYMBOLS).into() } else { self.pick(&[1, 2, 3, 4, 6, 8, 17]).into() }
    }

    fn axis(&mut self, x: Value) -> usize {
        self.rng.random_range(0..self.graph.rank(x))
    }

    /// Recent values are the likeliest, which makes chains with some forks.
    fn value(&mut self) -> Value {
        let back = if self.rng.random_bool(0.7) { 0 } else { self.rng.random_range(0..self.values.len()) };
        self.values[self.values.len() - 1 - back]
    }

    /// A new constant or input.
    fn leaf(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        let ty = TensorType::new(dtype, shape);
        ensure!(self.largest.value(&ty.count())? <= MAX_ELEMENTS, Memory, "too large");
        match ty.static_shape().filter(|_| self.rng.random_bool(0.8)) {
            Some(shape) => self.graph.constant(random(&mut self.rng, dtype, &shape)),
            None => self.graph.input(format!("x{}", self.graph.inputs().len()), ty),
        }
    }

    /// Something that broadcasts to `shape`.
    fn operand(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        let same = |&value: &Value| self.graph.shape(value) == shape && self.graph.dtype(value) == dtype;
        let known: Vec<_> = self.values.iter().copied().filter(same).collect();
        if !known.is_empty() && self.rng.random() {
            return Ok(self.pick(&known));
        }
        let keep = self.pick(&[0.0, 0.5, 1.0]);
        let shape: Vec<_> =
            shape.iter().map(|dim| if self.rng.random_bool(keep) { dim.clone() } else { Dim::ONE }).collect();
        self.leaf(dtype, &shape)
    }

    fn scaled(&mut self, x: Value, factor: f64) -> Result<Value> {
        self.graph.map(&[x], |e, args| e.mul(args[0], factor))
    }

    fn elementwise(&mut self, x: Value) -> Result<Value> {
        let shape = self.graph.shape(x).to_vec();
        let other = self.operand(DType::F32, &shape)?;
        let (unary, binary) = (
            self.pick(&[Unary::Neg, Unary::Abs, Unary::Tanh, Unary::Sigmoid, Unary::Gelu, Unary::Erf]),
            self.pick(&[Binary::Add, Binary::Add, Binary::Sub, Binary::Mul, Binary::Max, Binary::Min]),
        );
        match self.rng.random_range(0..7) {
            0 => self.graph.unary(unary, x),
            1 => self.graph.map(&[x], |e, args| e.max(args[0], 0.0)),
            2 => self.graph.binary(binary, other, x),
            3 => self.operand(DType::Bool, &shape).and_then(|mask| self.graph.select(mask, x, other)),
            4 => self.graph.map(&[x], |e, args| e.unary(Unary::Sigmoid, args[0]).and_then(|gate| e.mul(gate, args[0]))),
            _ => self.graph.binary(binary, x, other),
        }
    }

    fn view(&mut self, x: Value) -> Result<Value> {
        let (mut shape, axis) = (self.graph.shape(x).to_vec(), self.axis(x));
        let length = shape[axis].clone();
        match self.rng.random_range(0..8) {
            0 | 1 => {
                let mut order: Vec<_> = (0..shape.len()).collect();
                order.shuffle(&mut self.rng);
                return self.graph.transpose(x, &order);
            }
            2 => return self.graph.reverse(x, axis),
            3 => {
                let (start, step) = (length.minimum(self.pick(&[0, 1])), self.pick(&[1, 2]));
                let len = (&length - &start).div_ceil(step);
                return self.graph.apply(Op::Slice { axis, start, len, step }, &[x]);
            }
            4 => {
                let raised = self.graph.unsqueeze(x, axis)?;
                shape.insert(axis, self.dim());
                return self.graph.broadcast(raised, &shape);
            }
            5 | 6 if axis > 0 => shape[axis - 1] = &shape[axis - 1] * &length,
            _ => {
                let factor =
                    [self.dim(), 2.into(), Dim::ONE].into_iter().find(|factor| length.div_exact(factor).is_some());
                let factor = factor.unwrap_or(Dim::ONE);
                shape.splice(axis..=axis, [length.div_floor(&factor), factor]);
                return self.graph.reshape(x, &shape);
            }
        }
        shape.remove(axis);
        self.graph.reshape(x, &shape)
    }

    fn one_position(&mut self, x: Value) -> Result<Value> {
        let axis = self.axis(x);
        let last = &self.graph.shape(x)[axis] - 1;
        let start = self.pick(&[Dim::ZERO, last]);
        self.graph.slice(x, axis, start, 1)
    }

    fn movement(&mut self, x: Value) -> Result<Value> {
        let (shape, axis) = (self.graph.shape(x).to_vec(), self.axis(x));
        match self.rng.random_range(0..4) {
            0 => {
                let mut pads = vec![(Dim::ZERO, Dim::ZERO); shape.len()];
                pads[axis] = (self.pick(&[0, 1]).into(), self.pick(&[0, 2]).into());
                let fill = self.pick(&[0f32, 0.5]);
                let fill = self.graph.scalar(fill)?;
                self.graph.apply(Op::Pad { pads, mode: PadMode::Constant }, &[x, fill])
            }
            1 => {
                let length =
                    shape[axis].as_const().filter(|&length| length > 0).ok_or(frit_ir::error!(Shape, "open"))?;
                let indices: Vec<_> = (0..self.pick(&[1, 5])).map(|_| self.rng.random_range(-length..length)).collect();
                let indices = self.graph.constant(Tensor::vector(indices))?;
                self.graph.gather(x, indices, axis)
            }
            _ => {
                let other = self.elementwise(x)?;
                let parts = [self.pick(&[x, other]), other, x];
                let count = self.pick(&[2, 3]);
                self.graph.concat(&parts[..count], axis)
            }
        }
    }

    fn rows(&mut self, x: Value) -> Result<Value> {
        let axis = self.axis(x);
        match self.rng.random_range(0..5) {
            0 => self.graph.softmax(x, axis),
            1 => self.graph.reduce(Reduction::Sum, x, &[axis]).and_then(|sum| self.scaled(sum, 0.25)),
            2 => {
                self.graph.apply(Op::Scan { kind: Reduction::Sum, axis }, &[x]).and_then(|sums| self.scaled(sums, 0.25))
            }
            kind => {
                let mean = self.graph.reduce(Reduction::Mean, x, &[axis])?;
                let deviation = if kind == 3 { self.graph.binary(Binary::Sub, x, mean)? } else { x };
                let square = self.graph.map(&[deviation], |e, args| e.binary(Binary::Pow, args[0], 2.0))?;
                let variance = self.graph.reduce(Reduction::Mean, square, &[axis])?;
                let spread =
                    self.graph.map(&[variance], |e, args| e.add(args[0], 0.5).and_then(|v| e.unary(Unary::Sqrt, v)))?;
                self.graph.binary(Binary::Div, deviation, spread)
            }
        }
    }

    /// A matmul or a convolution, then any number of scales and shifts of its channels.
    fn layer(&mut self, x: Value, width: &Dim) -> Result<Value> {
        let (shape, rank) = (self.graph.shape(x).to_vec(), self.graph.rank(x));
        let mut result = if rank < 3 || self.rng.random_bool(0.7) {
            let stored = self.leaf(DType::F32, &[width.clone(), shape[rank - 1].clone()])?;
            let weights = self.graph.transpose(stored, &[1, 0])?;
            self.graph.matmul(x, weights)?
        } else {
            ensure!(shape[rank - 1].as_const().is_some() && width.as_const().is_some() && rank < 6, Shape, "open");
            let taps = self.pick(&[1, 3]);
            let filters = [vec![width.clone()], vec![taps.into(); rank - 2], vec![shape[rank - 1].clone()]].concat();
            let filters = self.leaf(DType::F32, &filters)?;
            let pads = vec![((taps / 2).into(), (taps / 2).into()); rank - 2];
            let window = Window { pads, strides: vec![self.pick(&[1, 2]); rank - 2], ..Window::plain(rank - 2) };
            self.graph.apply(Op::Conv { window, groups: 1 }, &[x, filters])?
        };
        for _ in 0..self.rng.random_range(0..4) {
            let (function, channels) =
                (self.pick(&[Binary::Add, Binary::Sub, Binary::Mul]), std::slice::from_ref(width));
            let channels = self.leaf(DType::F32, channels)?;
            result = self.graph.binary(function, result, channels)?;
        }
        Ok(result)
    }

    fn attention(&mut self, x: Value) -> Result<Value> {
        let (heads, width) = (self.pick(&[1, 2]), self.pick(&[3, 8]));
        let mut project = || {
            let wide = self.layer(x, &(heads * width).into())?;
            let (mut shape, rank) = (self.graph.shape(wide).to_vec(), self.graph.rank(wide));
            ensure!(rank > 1, Shape, "no rows");
            shape.splice(rank - 1.., [heads.into(), width.into()]);
            self.graph.reshape(wide, &shape).and_then(|split| self.graph.move_axis(split, rank - 1, rank - 2))
        };
        let (q, k, v) = (project()?, project()?, project()?);
        let last = self.graph.rank(q) - 1;
        let (q, k) = (self.scaled(q, 0.1)?, self.graph.move_axis(k, last, last - 1)?);
        let mut scores = self.graph.matmul(q, k)?;
        let shape = self.graph.shape(scores).to_vec();
        for _ in 0..self.rng.random_range(0..4) {
            scores = match self.rng.random_range(0..3) {
                0 => self.scaled(scores, 0.5)?,
                1 => self.operand(DType::F32, &shape).and_then(|bias| self.graph.binary(Binary::Add, bias, scores))?,
                _ => {
                    let mask = self.operand(DType::Bool, &shape)?;
                    self.graph.map(&[mask, scores], |e, args| e.select(args[0], f64::from(f32::MIN), args[1]))?
                }
            };
        }
        let weights = self.graph.softmax(scores, last)?;
        self.graph.matmul(weights, v).and_then(|mixed| self.graph.move_axis(mixed, last - 2, last - 1))
    }

    fn step(&mut self) -> Result<Value> {
        let x = self.value();
        let result = match self.rng.random_range(0..16) {
            0..=4 => self.elementwise(x)?,
            5..=9 => self.view(x)?,
            10 | 11 => self.movement(x)?,
            12 => self.rows(x)?,
            13 => self.attention(x)?,
            _ => {
                let width = self.dim();
                self.layer(x, &width).and_then(|layer| self.scaled(layer, 0.25))?
            }
        };
        let fits = self.largest.value(&self.graph.ty(result).count())? <= MAX_ELEMENTS && self.graph.rank(result) <= 5;
        ensure!(fits && self.graph.checks().iter().all(|check| check.test(&self.largest).is_ok()), Memory, "too large");
        Ok(result)
    }
}

fn sizes(values: [i64; 2]) -> Sizes {
    let mut sizes = Sizes::default();
    SYMBOLS.iter().zip(values).for_each(|(name, value)| sizes.set(&Symbol::Input((*name).into()), value));
    sizes
}

fn random_graph(seed: u64) -> Graph {
    let mut g = Generator {
        rng: SmallRng::seed_from_u64(seed),
        graph: Graph::new(),
        values: Vec::new(),
        largest: sizes([7, 5]),
    };
    // Gives both symbols their values, wherever else they occur.
    g.graph.input("sizes", TensorType::new(DType::Bool, SYMBOLS)).unwrap();
    let shape: Vec<_> = (0..g.rng.random_range(1..4)).map(|_| g.dim()).collect();
    g.values.push(g.graph.input("first", TensorType::new(DType::F32, shape)).unwrap());
    for _ in 0..g.rng.random_range(1..24) {
        let before = g.graph.clone();
        match g.step() {
            Ok(value) => g.values.push(value),
            Err(_) => g.graph = before,
        }
    }
    for output in 0..g.rng.random_range(1..4) {
        let value = g.value();
        // Reading one position alone lets the compiler skip the others.
        let value = if g.rng.random_bool(0.4) { g.one_position(value).unwrap_or(value) } else { value };
        g.graph.output(format!("y{output}"), value);
    }
    g.graph
}

/// `FRIT_TEST_SEEDS=first..end` tries other graphs.
#[test]
fn compiled_graphs_match_the_reference() {
    let range = std::env::var("FRIT_TEST_SEEDS").unwrap_or_else(|_| "0..200".to_owned());
    let (first, end) = range.split_once("..").unwrap();
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        let (graph, mut rng) = (random_graph(seed), SmallRng::seed_from_u64(seed));
        graph.verify().unwrap();
        for sizes in [[7, 5], [rng.random_range(0..3), rng.random_range(1..3)]].map(sizes) {
            if graph.checks().iter().all(|check| check.test(&sizes).is_ok()) {
                println!("seed {seed}, with {sizes}");
                let types = graph.inputs().iter().map(|port| graph.ty(port.value));
                let inputs: Vec<_> =
                    types.map(|ty| random(&mut rng, ty.dtype, &sizes.shape(&ty.shape).unwrap())).collect();
                assert_matches_reference(&graph, &inputs);
            }
        }
    }
}
