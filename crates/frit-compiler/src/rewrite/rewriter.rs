//! The machinery of a pass: copying live nodes, applying rules, constant folding, and common subexpression elimination.

use std::hash::BuildHasher;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use frit_ir::{
    Assumptions, Binary, Context, DType, Dim, Expr, Graph, Limits, Literal, Node, Op, Result, Sizes, Tensor,
    TensorType, Value, error, eval, infer,
};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::TIDY;
use super::legality::Legality;
use crate::Options;
use crate::uses::Uses;

/// Gives a value to use in place of `op` on these inputs, or nothing. The value has the type that `op` would give.
pub type Rule = fn(&mut Rewriter<'_>, &Op, &[Value]) -> Result<Option<Value>>;

/// Rules add nodes, to which rules apply again. This bounds that, so that no graph makes a pass quadratic.
const MAX_DEPTH: usize = 10;

/// Constants up to this size are computed while compiling. Larger ones wait until a back end needs them.
const FOLDED_BYTES: usize = 512;

/// A graph under construction, whose nodes pass through rules as they are added.
pub struct Rewriter<'a> {
    /// Nodes that are added to it directly skip the rules.
    pub graph: Graph,
    rules: &'a [Rule],
    limits: &'a Limits,
    /// The positions of nodes by their hashes. Owning copies as keys would scatter the heap as they are freed.
    known: FxHashMap<u64, usize>,
    depth: usize,
}

impl Rewriter<'_> {
    /// Adds a node with one output, or whatever the rules make of it.
    pub fn emit(&mut self, op: Op, inputs: &[Value]) -> Result<Value> {
        if self.depth < MAX_DEPTH {
            self.depth += 1;
            let mut outcomes = TIDY.iter().chain(self.rules).map(|rule| rule(self, &op, inputs).transpose());
            let outcome = outcomes.find_map(|outcome| outcome);
            self.depth -= 1;
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
        Ok(self.add(op, inputs)?.output())
    }

    /// Adds a node as it is, unless the graph has its twin.
    pub fn add(&mut self, op: Op, inputs: &[Value]) -> Result<&Node> {
        if !op.is_pure() {
            return self.graph.add(op, inputs);
        }
        let hash = FxBuildHasher.hash_one((&op, inputs));
        let is_twin = |&position: &usize| {
            let node = &self.graph.nodes().as_slice()[position];
            node.op == op && node.inputs == inputs
        };
        let Some(position) = self.known.get(&hash).copied().filter(is_twin) else {
            let position = self.graph.nodes().len();
            return self.graph.add(op, inputs).inspect(|_| _ = self.known.insert(hash, position));
        };
        Ok(&self.graph.nodes().as_slice()[position])
    }

    /// The type that `op` would give.
    pub fn result_type(&self, op: &Op, inputs: &[Value]) -> Result<TensorType> {
        let types: Vec<_> = inputs.iter().map(|&input| self.graph.ty(input)).collect();
        infer(op, &types, &mut Assumptions::default())?.pop().ok_or_else(|| error!(Internal, "{op} has no output"))
    }

    /// A copy of `value`'s shape, which outlives changes to the graph.
    pub fn shape(&self, value: Value) -> Vec<Dim> {
        self.graph.shape(value).to_vec()
    }

    /// The operator that gives `value` and its input, if it is a view.
    pub fn as_view(&self, value: Value) -> Option<(Op, Value)> {
        let node = self.graph.producer(value);
        node.op.is_view().then(|| (node.op.clone(), node.inputs[0]))
    }

    pub fn constant(&mut self, tensor: Tensor) -> Result<Value> {
        Ok(self.add(Op::Constant(Literal(tensor)), &[])?.output())
    }

    pub fn reshape(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        if self.graph.shape(x) == shape { Ok(x) } else { self.emit(Op::Reshape(shape.to_vec()), &[x]) }
    }

    pub fn transpose(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        self.emit(Op::Transpose(order.to_vec()), &[x])
    }

    pub fn broadcast(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        if self.graph.shape(x) == shape { Ok(x) } else { self.emit(Op::Broadcast(shape.to_vec()), &[x]) }
    }

    pub fn cast(&mut self, x: Value, to: DType) -> Result<Value> {
        self.emit(Op::Map(Expr::build(&[self.graph.dtype(x)], |e, args| Ok(e.cast(args[0], to)))?), &[x])
    }

    /// A function of two operands of one rank.
    pub fn binary(&mut self, function: Binary, a: Value, b: Value) -> Result<Value> {
        let expr =
            Expr::build(&[self.graph.dtype(a), self.graph.dtype(b)], |e, args| e.binary(function, args[0], args[1]))?;
        self.emit(Op::Map(expr), &[a, b])
    }

    /// A function of `x` and a number.
    pub fn with_number(&mut self, function: Binary, x: Value, number: f64) -> Result<Value> {
        self.emit(Op::Map(Expr::build(&[self.graph.dtype(x)], |e, args| e.binary(function, args[0], number))?), &[x])
    }
}

/// A pass under way: the old graph, and what has become of its values so far.
pub struct Pass<'a> {
    pub old: &'a Graph,
    pub uses: &'a Uses<'a>,
    /// Answers for values of the old graph.
    pub legality: Legality<'a>,
    moved: Vec<Option<Value>>,
    rewriter: Rewriter<'a>,
}

impl<'a> Deref for Pass<'a> {
    type Target = Rewriter<'a>;
    fn deref(&self) -> &Self::Target {
        &self.rewriter
    }
}

impl DerefMut for Pass<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.rewriter
    }
}

impl<'a> Pass<'a> {
    /// Starts with no nodes and no checks.
    pub fn start(old: &'a Graph, uses: &'a Uses<'a>, rules: &'a [Rule], options: &'a Options) -> Self {
        let rewriter =
            Rewriter { graph: old.child(), rules, limits: &options.limits, known: FxHashMap::default(), depth: 0 };
        Self {
            old,
            uses,
            legality: Legality::new(old, &options.limits),
            moved: vec![None; old.value_count()],
            rewriter,
        }
    }

    /// What became of a value of the old graph, which is constant or which an earlier node gave.
    pub fn moved(&self, old: Value) -> Result<Value> {
        self.moved[old.index()].ok_or_else(|| error!(Internal, "a rewrite reads {old} before it is computed"))
    }

    /// Has `new` stand for a value of the old graph.
    pub fn replace(&mut self, old: Value, new: Value) {
        self.moved[old.index()] = Some(new);
    }

    /// What became of a node's inputs.
    pub fn inputs(&self, node: &Node) -> Result<Vec<Value>> {
        node.inputs.iter().map(|&input| self.moved(input)).collect()
    }

    /// The [headroom](Legality::headroom) of the old graph's matmul or convolution, and its new weights divided by that.
    pub fn with_headroom(&mut self, matmul: &Node, may_store_f16: bool) -> Result<(f64, Value)> {
        let (x, weights) = (matmul.inputs[0], matmul.inputs[1]);
        let scale = if may_store_f16 { 1.0 } else { self.legality.headroom(x, weights) };
        let weights = self.moved(weights)?;
        Ok((scale, self.scaled(weights, scale.recip())?))
    }

    /// `x` times `scale`, or `x` itself if that is 1.
    pub fn scaled(&mut self, x: Value, scale: f64) -> Result<Value> {
        if scale == 1.0 { Ok(x) } else { self.with_number(Binary::Mul, x, scale) }
    }

    /// Labels the nodes that are added from now on as standing for all of `nodes`.
    pub fn credit<'n>(&mut self, nodes: impl IntoIterator<Item = &'n Node>) {
        let mut labels: Vec<&str> = nodes.into_iter().filter_map(|node| node.origin.as_deref()).collect();
        labels.dedup();
        self.graph.set_origin((!labels.is_empty()).then(|| Arc::from(labels.join(" + "))));
    }

    /// Adds `op` on the moved inputs of `node`, in its place.
    pub fn copy_as(&mut self, node: &Node, op: Op) -> Result<()> {
        let inputs = self.inputs(node)?;
        let outputs: Vec<_> = match op {
            Op::Input(ty) => {
                let name = self.old.inputs()[self.graph.inputs().len()].name.clone();
                vec![self.graph.input(name, ty)?]
            }
            _ if node.outputs().len() == 1 => vec![self.emit(op, &inputs)?],
            _ => self.add(op, &inputs)?.outputs().collect(),
        };
        node.outputs().zip(outputs).for_each(|(old, new)| self.moved[old.index()] = Some(new));
        Ok(())
    }

    /// Calls `visit` with each live node, and gives the new graph. Constants go first, so a pattern can use any of them.
    pub fn run(mut self, visit: &mut dyn FnMut(&mut Self, &'a Node) -> Result<()>) -> Result<Graph> {
        let is_constant = |node: &&Node| node.outputs().any(|output| self.old.is_constant(output));
        let (constants, others): (Vec<_>, Vec<_>) = self.uses.live_nodes().map(|(_, node)| node).partition(is_constant);
        for node in constants.into_iter().chain(others) {
            self.graph.set_origin(node.origin.clone());
            visit(&mut self, node).context(|| node.label())?;
        }
        for port in self.old.outputs() {
            let value = self.moved(port.value)?;
            self.graph.output(port.name.clone(), value);
        }
        self.limits.check_time().map(|()| self.rewriter.graph)
    }
}

/// Copies the live nodes of `old` through `rules`. Where `pattern` gives a value, that replaces the node's first output,
/// and the pattern has [replaced](Pass::replace) any others.
///
/// Nodes that a pattern passes over are still copied, and die in the next pass.
pub fn rebuild(
    old: &Graph,
    rules: &[Rule],
    options: &Options,
    mut pattern: impl FnMut(&mut Pass<'_>, &Node) -> Result<Option<Value>>,
) -> Result<Graph> {
    rebuild_with(old, rules, options, &mut pattern)
}

/// Gives a value of the new graph to use in place of a node of the old one, or nothing.
type Pattern<'p> = dyn FnMut(&mut Pass<'_>, &Node) -> Result<Option<Value>> + 'p;

/// [`rebuild`], compiled once for all patterns.
fn rebuild_with(old: &Graph, rules: &[Rule], options: &Options, pattern: &mut Pattern<'_>) -> Result<Graph> {
    let uses = Uses::new(old);
    let mut pass = Pass::start(old, &uses, rules, options);
    old.checks().iter().for_each(|check| pass.graph.add_check(check.clone()));
    pass.run(&mut |pass, node| {
        match pattern(pass, node)? {
            Some(value) => node.outputs().take(1).for_each(|first| pass.replace(first, value)),
            None => pass.copy_as(node, node.op.clone())?,
        }
        // A size may come out in another spelling, but only the number 1 broadcasts, so types must not drift.
        for output in node.outputs() {
            let moved = pass.moved(output)?;
            pass.moved[output.index()] = Some(pass.reshape(moved, old.shape(output))?);
        }
        Ok(())
    })
}

/// `graph` with what `rewrite` makes of each of its subgraphs.
pub fn map_subgraphs(graph: Graph, options: &Options, rewrite: &dyn Fn(&Graph) -> Result<Graph>) -> Result<Graph> {
    if graph.nodes().all(|node| node.op.subgraphs().next().is_none()) {
        return Ok(graph);
    }
    let uses = Uses::new(&graph);
    let mut pass = Pass::start(&graph, &uses, &[], options);
    graph.checks().iter().for_each(|check| pass.graph.add_check(check.clone()));
    pass.run(&mut |pass, node| {
        let mut op = node.op.clone();
        for subgraph in op.subgraphs_mut() {
            *subgraph = rewrite(subgraph)?.into();
        }
        pass.copy_as(node, op)
    })
}

/// Constant folding: computes small results of small constants. A broadcast stays, since it takes no memory and says what it holds.
pub fn fold_small_constants(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    let small =
        |&input: &Value| r.graph.as_constant(input).filter(|tensor| tensor.bytes().len() <= FOLDED_BYTES).cloned();
    let Some(tensors) = inputs.iter().map(small).collect::<Option<Vec<_>>>() else { return Ok(None) };
    if matches!(op, Op::Constant(_) | Op::Broadcast(_)) || !op.is_foldable() {
        return Ok(None);
    }
    let ty = r.result_type(op, inputs)?;
    if ty.count().as_usize().is_none_or(|count| count > FOLDED_BYTES / ty.dtype.size()) {
        return Ok(None);
    }
    // Quantized weights are recognized by their bytes, and a matmul of wider numbers is slower.
    let is_code = |dtype: DType| matches!(dtype, DType::U8 | DType::I8) || dtype.is_fp8();
    let is_codes = |tensor: &Tensor| is_code(tensor.dtype()) && tensor.count() > 1;
    let is_matrix = ty.shape.iter().filter(|dim| **dim != 1).count() > 1;
    if matches!(op, Op::Map(_)) && (ty.dtype == DType::I32 || is_matrix) && tensors.iter().any(is_codes) {
        return Ok(None);
    }
    // What fails is left in the graph, to fail with its label if it is ever needed.
    let result =
        eval::evaluate_op(op, &tensors, &mut Sizes::default(), r.limits).ok().and_then(|mut outputs| outputs.pop());
    result.map(|tensor| r.constant(tensor)).transpose()
}
