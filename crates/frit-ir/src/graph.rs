//! The graph: a list of typed nodes, each of which reads only earlier ones.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rustc_hash::FxHashSet;

use crate::text::List;
use crate::{Assumptions, Check, Context, DType, Dim, Op, Relation, Result, Symbol, Tensor, TensorType, ensure, infer};

/// One output of a node. Values are numbered from zero, in the order in which they are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(u32);

impl Value {
    /// Its number, for indexing a table with [`Graph::value_count`] entries.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

/// An operator applied to values.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// What it reads.
    pub inputs: Vec<Value>,
    /// What it was made from, such as `Gemm "fc1"`. Only messages and listings read this.
    pub origin: Option<Arc<str>>,
    outputs: Range<u32>,
    constant: bool,
}

impl Node {
    /// What it gives.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = Value> + Clone + use<> {
        self.outputs.clone().map(Value)
    }

    /// Its first output, which for most operators is the only one.
    pub fn output(&self) -> Value {
        debug_assert!(!self.outputs.is_empty());
        Value(self.outputs.start)
    }

    /// Its origin, or else its operator's name.
    pub fn label(&self) -> &str {
        self.origin.as_deref().unwrap_or_else(|| self.op.name())
    }
}

/// A named input or output of a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// What callers know it by.
    pub name: Arc<str>,
    /// The value.
    pub value: Value,
}

/// A computation on tensors, well typed by construction. Nodes are only ever appended; a rewrite builds a new graph.
///
/// A node's sizes may mention the symbols of the inputs' shapes, those that earlier nodes define, and those of
/// enclosing graphs.
#[derive(Clone, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    /// For each value, its type and the position of its node.
    values: Vec<(TensorType, u32)>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    checks: Vec<Check>,
    checked: FxHashSet<(Dim, Relation, Dim)>,
    /// Shared by all graphs that may meet, so that their symbols differ.
    next_symbol: Arc<AtomicU32>,
    origin: Option<Arc<str>>,
    pub(crate) flexible_broadcast: bool,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty graph that will be nested in this one, or will replace it.
    #[must_use]
    pub fn child(&self) -> Self {
        Self {
            next_symbol: Arc::clone(&self.next_symbol),
            flexible_broadcast: self.flexible_broadcast,
            ..Self::default()
        }
    }

    /// Chooses what broadcasting does with two symbolic lengths that are spelled differently.
    ///
    /// By default it requires them to be equal, which keeps sizes simple. If flexible, either may turn out to be 1.
    pub fn set_flexible_broadcast(&mut self, flexible: bool) {
        self.flexible_broadcast = flexible;
    }

    /// Labels the nodes and checks that are added from now on.
    pub fn set_origin(&mut self, origin: Option<Arc<str>>) {
        self.origin = origin;
    }

    /// Adds a node, after checking it against its type rule. On an error, the graph is as it was.
    pub fn add(&mut self, op: Op, inputs: &[Value]) -> Result<&Node> {
        let foreign = inputs.iter().any(|input| input.index() >= self.values.len());
        ensure!(!foreign, Invalid, "an input of {} belongs to another graph", op.name());
        let types: Vec<_> = inputs.iter().map(|&input| self.ty(input)).collect();
        let mut assume = Assumptions::default();
        let outputs = infer(&op, &types, &mut assume).context(|| format!("{} of {}", op.name(), List(&types)))?;
        self.record(assume);
        let mut dtypes = inputs.iter().map(|&input| self.dtype(input)).chain(outputs.iter().map(|ty| ty.dtype));
        // Only a run has a pool for the text to be in.
        let needs_text = matches!(op, Op::Custom { .. }) && dtypes.any(|dtype| dtype == DType::String);
        let (position, first) = (self.nodes.len() as u32, self.values.len() as u32);
        self.values.extend(outputs.into_iter().map(|ty| (ty, position)));
        let outputs = first..self.values.len() as u32;
        let constant = inputs.iter().all(|&input| self.is_constant(input)) && op.is_foldable() && !needs_text;
        self.nodes.push(Node { op, inputs: inputs.to_vec(), origin: self.origin.clone(), outputs, constant });
        Ok(&self.nodes[position as usize])
    }

    /// Adds a node that has one output, and gives that.
    pub fn apply(&mut self, op: Op, inputs: &[Value]) -> Result<Value> {
        let node = self.add(op, inputs)?;
        ensure!(node.outputs().len() == 1, Internal, "{} does not have one output", node.op.name());
        Ok(node.output())
    }

    /// Adds an input.
    pub fn input(&mut self, name: impl Into<Arc<str>>, ty: TensorType) -> Result<Value> {
        let value = self.apply(Op::Input(ty), &[])?;
        self.inputs.push(Port { name: name.into(), value });
        Ok(value)
    }

    /// Makes `value` the next output.
    pub fn output(&mut self, name: impl Into<Arc<str>>, value: Value) {
        self.outputs.push(Port { name: name.into(), value });
    }

    /// A new symbol, for a length that a node will find.
    pub fn fresh_count(&self) -> Symbol {
        Symbol::Count(self.next_symbol.fetch_add(1, Ordering::Relaxed))
    }

    /// A new symbol, for an integer that [`Op::ReadSizes`] will read.
    pub fn fresh_integer(&self) -> Symbol {
        Symbol::Integer(self.next_symbol.fetch_add(1, Ordering::Relaxed))
    }

    /// Requires `a == b`, now if that can be decided and else at run time. Gives the simpler spelling.
    pub fn require_equal(&mut self, a: &Dim, b: &Dim, otherwise: impl fmt::Display) -> Result<Dim> {
        let mut assume = Assumptions::default();
        let dim = assume.equal(a, b, otherwise)?;
        self.record(assume);
        Ok(dim)
    }

    /// Requires `a <= b`, now if that can be decided and else at run time.
    pub fn require_at_most(&mut self, a: &Dim, b: &Dim, otherwise: impl fmt::Display) -> Result<()> {
        let mut assume = Assumptions::default();
        assume.at_most(a, b, otherwise)?;
        self.record(assume);
        Ok(())
    }

    /// Adds a check as it is, unless the graph has one of the same relation.
    pub fn add_check(&mut self, check: Check) {
        if self.checked.insert((check.left.clone(), check.relation, check.right.clone())) {
            self.checks.push(check);
        }
    }

    fn record(&mut self, assumed: Assumptions) {
        for mut check in assumed.0 {
            if let Some(origin) = &self.origin {
                check.message = format!("{origin}: {}", check.message).into();
            }
            self.add_check(check);
        }
    }

    /// The nodes, in an order in which they can run.
    pub fn nodes(&self) -> std::slice::Iter<'_, Node> {
        self.nodes.iter()
    }

    /// The inputs, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// What must hold of the sizes. Each is tested as soon as its symbols have values.
    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    /// Whether any value, here or in a graph inside it, holds strings.
    pub fn has_strings(&self) -> bool {
        self.values.iter().any(|(ty, _)| ty.dtype == DType::String)
            || self.nodes.iter().flat_map(|node| node.op.subgraphs()).any(Self::has_strings)
    }

    /// The number of values.
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// The position in [`Graph::nodes`] of the node that gives `value`.
    pub fn position(&self, value: Value) -> usize {
        self.values[value.index()].1 as usize
    }

    /// The node that gives `value`.
    pub fn producer(&self, value: Value) -> &Node {
        &self.nodes[self.position(value)]
    }

    /// The tensor, if `value` is an [`Op::Constant`].
    pub fn as_constant(&self, value: Value) -> Option<&Tensor> {
        if let Op::Constant(literal) = &self.producer(value).op { Some(&literal.0) } else { None }
    }

    /// Whether `value` is the same in every run, because it is a constant or is computed from constants alone.
    pub fn is_constant(&self, value: Value) -> bool {
        self.producer(value).constant
    }

    /// The type of `value`.
    pub fn ty(&self, value: Value) -> &TensorType {
        &self.values[value.index()].0
    }

    /// The type of `value`'s elements.
    pub fn dtype(&self, value: Value) -> DType {
        self.ty(value).dtype
    }

    /// The shape of `value`.
    pub fn shape(&self, value: Value) -> &[Dim] {
        &self.ty(value).shape
    }

    /// The number of `value`'s axes.
    pub fn rank(&self, value: Value) -> usize {
        self.ty(value).rank()
    }
}
