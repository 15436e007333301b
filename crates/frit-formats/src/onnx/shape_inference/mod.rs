//! Shape inference with symbolic sizes: evaluates the small tensors of a graph while it is built, as far as constants and
//! sizes allow. The type rule of each primitive is in `frit_ir::infer`.
//!
//! This works on primitives, so every ONNX operator takes part in shape arithmetic without knowing of it.

mod arithmetic;

use std::cell::RefCell;
use std::rc::Rc;

use frit_ir::eval::evaluate_op;
use frit_ir::{Check, DType, Dim, Graph, Limits, Node, Op, Reduction, Scalar, Sizes, Symbol, Tensor, Value};
use rustc_hash::FxHashMap;

use self::arithmetic::Ratio;

/// The most elements that a tensor may have to be computed from constants.
pub(super) const MAX_FOLDED: usize = 1024;
/// The most elements that a tensor may have to be followed one by one. The pads of the highest rank fit.
const MAX_FOLLOWED: usize = 2 * frit_ir::MAX_RANK;

/// What is known of one element.
#[derive(Clone, Debug)]
pub(super) enum Element {
    Constant(Scalar),
    /// An integer, or a `bool` as 0 or 1.
    Integer(Dim),
    Float(Ratio),
    /// Element `index` of `source`, which only a run can tell, plus `offset`.
    Opaque {
        source: Value,
        index: usize,
        offset: i64,
    },
}

impl Element {
    pub fn dim(&self) -> Option<Dim> {
        match self {
            Self::Constant(value) if value.dtype() == DType::String => None,
            Self::Constant(value) if !value.dtype().is_float() => i64::try_from(value.to_i128()).ok().map(Dim::from),
            Self::Integer(dim) => Some(dim.clone()),
            _ => None,
        }
    }

    fn opaque(source: Value, index: usize) -> Self {
        Self::Opaque { source, index, offset: 0 }
    }

    fn from_dim(dtype: DType, dim: Dim) -> Self {
        match dim.as_const() {
            Some(number) => Self::Constant(Scalar::from_i128(dtype, number.into())),
            None => Self::Integer(dim),
        }
    }
}

/// What is known of a value's elements.
#[derive(Clone, Debug, Default)]
pub(super) enum Fact {
    #[default]
    Unknown,
    Constant(Tensor),
    /// Not all of them are constants.
    Elements(Rc<[Element]>),
}

/// What a value is computed from, as a set of bits. It tells what to pin for the value to be known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Sources(u64);

impl Sources {
    /// The lengths of the model's inputs.
    pub const LENGTHS: Self = Self(1);
    /// Something that no pin makes known, such as a loop's iteration.
    pub const RUN: Self = Self(2);

    /// The elements of a model's input. Those far down the list share a bit.
    pub fn input(index: usize) -> Self {
        Self(4 << index.min(61))
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

/// The facts about one graph's values.
#[derive(Default)]
pub(super) struct ShapeInference {
    values: Vec<(Fact, Sources)>,
    /// See [`arithmetic::Calculator::is_cautious`].
    is_cautious: bool,
    /// The number of nodes that have been looked at.
    seen: usize,
    /// Shared with the graphs inside and around it.
    symbols: Rc<RefCell<FxHashMap<Symbol, Sources>>>,
    /// The symbols that stand for a value's elements, where a node reads them.
    pub read: FxHashMap<Value, Vec<Dim>>,
    /// The symbols that stand for sizes which are too unwieldy to carry around.
    pub named: FxHashMap<Dim, Dim>,
}

impl ShapeInference {
    pub fn new(is_cautious: bool) -> Self {
        Self { is_cautious, ..Self::default() }
    }

    /// For a graph inside this one.
    pub fn child(&self) -> Self {
        Self { symbols: self.symbols.clone(), ..Self::new(self.is_cautious) }
    }

    pub fn fact(&self, value: Value) -> &Fact {
        &self.values[value.index()].0
    }

    pub fn sources(&self, value: Value) -> Sources {
        self.values[value.index()].1
    }

    pub fn set_sources(&mut self, value: Value, sources: Sources) {
        self.values[value.index()].1 = sources;
    }

    pub fn dim_sources(&self, dim: &Dim) -> Sources {
        let mut sources = Sources::default();
        dim.for_each_symbol(&mut |symbol| {
            sources = sources.with(match symbol {
                Symbol::Input(_) => Sources::LENGTHS,
                _ => self.symbols.borrow().get(symbol).copied().unwrap_or(Sources::RUN),
            });
        });
        sources
    }

    /// The elements of a small value whose shape is all numbers.
    pub fn elements(&self, graph: &Graph, value: Value) -> Option<Rc<[Element]>> {
        let count = count(graph, value).filter(|&count| count <= MAX_FOLLOWED)?;
        Some(match self.fact(value) {
            Fact::Unknown => (0..count).map(|index| Element::opaque(value, index)).collect(),
            Fact::Constant(tensor) => tensor.scalars().map(Element::Constant).collect(),
            Fact::Elements(elements) => elements.clone(),
        })
    }

    /// Looks at the nodes that are new. What their facts take for granted is added to the graph's checks.
    pub fn catch_up(&mut self, graph: &mut Graph, limits: &Limits) {
        let mut assumed = Vec::new();
        for node in &graph.nodes().as_slice()[self.seen..] {
            let fact = if node.outputs().len() == 1 { self.deduce(graph, node, limits, &mut assumed) } else { None };
            let mut sources = node.inputs.iter().fold(Sources::default(), |all, &input| all.with(self.sources(input)));
            if !node.op.is_pure() {
                sources = sources.with(Sources::RUN);
            }
            for dim in node.outputs().flat_map(|output| graph.shape(output)).filter(|_| node.op.defines().is_empty()) {
                sources = sources.with(self.dim_sources(dim));
            }
            match &fact {
                Some(Fact::Constant(_)) => sources = Sources::default(),
                // A length that is picked out of a shape owes nothing to its neighbors.
                Some(Fact::Elements(elements)) => {
                    sources = elements.iter().fold(Sources::default(), |all, element| match element {
                        Element::Constant(_) => all,
                        Element::Integer(dim) => all.with(self.dim_sources(dim)),
                        &Element::Opaque { source, .. } if source != node.output() => all.with(self.sources(source)),
                        _ => all.with(sources),
                    });
                }
                _ => {}
            }
            self.symbols.borrow_mut().extend(node.op.defines().iter().map(|symbol| (symbol.clone(), sources)));
            self.values.extend(node.outputs().map(|_| (fact.clone().unwrap_or_default(), sources)));
        }
        self.seen = graph.nodes().len();
        assumed.into_iter().for_each(|check| graph.add_check(check));
    }

    fn deduce(&self, graph: &Graph, node: &Node, limits: &Limits, assumed: &mut Vec<Check>) -> Option<Fact> {
        if let Op::Constant(literal) = &node.op {
            return Some(Fact::Constant(literal.0.clone()));
        }
        let output = node.output();
        let total = count(graph, output).filter(|&count| count <= MAX_FOLDED)?;
        let (dtype, shape) = (graph.dtype(output), graph.ty(output).static_shape()?);
        if total == 0 {
            return Tensor::zeros(dtype, &shape, limits).ok().map(Fact::Constant);
        }
        let constants: Option<Vec<_>> = node.inputs.iter().map(|&input| self.constant(input).cloned()).collect();
        let elements: Vec<_> = match (&node.op, constants) {
            (Op::Sizes(dims), _) => dims.iter().map(|dim| Element::from_dim(dtype, dim.clone())).collect(),
            // Control flow may never end, and a host operator may take long.
            (Op::Input(_) | Op::If { .. } | Op::Loop { .. } | Op::Custom { .. }, _) => return None,
            // What fails here is left for the run, which may never come to it.
            (op, Some(inputs)) => return evaluate(op, &inputs, limits).map(Fact::Constant),
            _ if total > MAX_FOLLOWED => return None,
            (Op::Map(_) | Op::Reduce { .. } | Op::Scan { .. } | Op::CheckIndices(_), _) => {
                self.compute(graph, node, assumed)?
            }
            _ => self.rearrange(graph, node, limits)?,
        };
        let constants = elements.iter().map(|e| if let Element::Constant(value) = e { Some(*value) } else { None });
        match constants.collect::<Option<Vec<_>>>() {
            Some(values) => Tensor::from_fn(dtype, &shape, limits, |index| Ok(values[index])).ok().map(Fact::Constant),
            None => Some(Fact::Elements(elements.into())),
        }
    }

    fn constant(&self, value: Value) -> Option<&Tensor> {
        if let Fact::Constant(tensor) = self.fact(value) { Some(tensor) } else { None }
    }

    /// Whether following `node` could tell anything. Most nodes work on floats that are data, and are skipped at once.
    fn is_about_sizes(&self, graph: &Graph, node: &Node) -> bool {
        node.inputs.iter().any(|&input| matches!(self.fact(input), Fact::Elements(_)))
            || !graph.dtype(node.output()).is_float()
    }

    /// Follows a node that only moves elements, by running it on their positions.
    fn rearrange(&self, graph: &Graph, node: &Node, limits: &Limits) -> Option<Vec<Element>> {
        let is_indices = |position: usize| match node.op {
            Op::Gather(_) | Op::GatherElements(_) => Some(position == 1),
            Op::Scatter { combine: None, .. } | Op::ScatterElements { combine: None, .. } => Some(position == 1),
            Op::Concat(_) | Op::Pad { .. } => Some(false),
            _ => node.op.is_view().then_some(false),
        };
        if !self.is_about_sizes(graph, node) {
            return None;
        }
        let (mut pool, mut inputs) = (Vec::new(), Vec::new());
        for (position, &input) in node.inputs.iter().enumerate() {
            inputs.push(if is_indices(position)? {
                self.constant(input)?.clone()
            } else {
                let first = pool.len() as i64;
                pool.extend(self.elements(graph, input)?.iter().cloned());
                Tensor::new(&graph.ty(input).static_shape()?, (first..pool.len() as i64).collect()).ok()?
            });
        }
        if matches!(node.op, Op::Reshape(_)) {
            return Some(pool);
        }
        Some(evaluate(&node.op, &inputs, limits)?.scalars().map(|at| pool[at.bits() as usize].clone()).collect())
    }

    /// Follows a node that does arithmetic.
    fn compute(&self, graph: &Graph, node: &Node, assumed: &mut Vec<Check>) -> Option<Vec<Element>> {
        if !self.is_about_sizes(graph, node) {
            return None;
        }
        let operands: Vec<_> = node.inputs.iter().map(|&input| self.elements(graph, input)).collect::<Option<_>>()?;
        let shapes: Vec<_> = node.inputs.iter().map(|&input| graph.ty(input).static_shape()).collect::<Option<_>>()?;
        let (output, shape) = (node.output(), graph.ty(node.output()).static_shape()?);
        let mut calculator = arithmetic::Calculator { assumed, origin: node.label(), is_cautious: self.is_cautious };
        let dtype = graph.dtype(output);
        let mut element = |index: usize| match &node.op {
            Op::Map(expr) => {
                let operand = |at: usize| operands[at][broadcast_index(index, &shape, &shapes[at])].clone();
                calculator.expression(expr, &operand)
            }
            Op::Reduce { kind, .. } if *kind != Reduction::Mean => {
                let part =
                    operands[0].iter().enumerate().filter(|(at, _)| broadcast_index(*at, &shapes[0], &shape) == index);
                calculator.combine(*kind, dtype, part.map(|(_, element)| element))
            }
            Op::Scan { kind, .. } if shape.len() == 1 => calculator.combine(*kind, dtype, operands[0][..=index].iter()),
            Op::CheckIndices(length) => {
                let (at, length) = (operands[0][index].dim()?.as_const()?, length.as_const()?);
                (-length..length).contains(&at).then(|| Element::from_dim(dtype, at.rem_euclid(length).into()))
            }
            _ => None,
        };
        Some(
            (0..shape.iter().product()).map(|index| element(index).unwrap_or(Element::opaque(output, index))).collect(),
        )
    }
}

fn count(graph: &Graph, value: Value) -> Option<usize> {
    graph.shape(value).iter().try_fold(1usize, |count, dim| count.checked_mul(dim.as_usize()?))
}

/// Where element `index` of a tensor of shape `full` comes from in one of shape `part`, which is repeated to it.
fn broadcast_index(mut index: usize, full: &[usize], part: &[usize]) -> usize {
    let (mut position, mut stride) = (0, 1);
    for (&full, &part) in full.iter().zip(part).rev() {
        position += index % full % part * stride;
        (index, stride) = (index / full, stride * part);
    }
    position
}

/// Runs one primitive on the reference interpreter, unless that fails or might take long.
fn evaluate(op: &Op, inputs: &[Tensor], limits: &Limits) -> Option<Tensor> {
    let reads_little = op.is_view() || matches!(op, Op::Gather(_));
    let is_windowed = matches!(op, Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. });
    if is_windowed || !reads_little && inputs.iter().any(|input| input.count() > MAX_FOLDED) {
        return None;
    }
    evaluate_op(op, inputs, &mut Sizes::default(), limits).ok()?.pop()
}
