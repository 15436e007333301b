//! Moves matmuls, splits and concatenations off the edges, so that only elementwise work is left in a message.
//!
//! | On the edges | On the nodes |
//! |---|---|
//! | `[x[i], y[j]] W` | `(x W₁)[i] + (y W₂)[j]` |
//! | `[x[i], x[j] - x[i]] W` | `(x W₁)[i] + ((x W₂)[j] - (x W₂)[i])` |
//! | `Σ (m W + b)` | `(Σ m) W + degree b` |
//! | some columns of `f(x[i])` | `f` of those columns of `x`, at `i` |
//! | `Σ f([a, b])` | `[Σ f(a), Σ f(b)]` |

use frit_ir::{Binary, Dim, Expr, Graph, Node, Op, Reduction, Result, Value};
use rustc_hash::FxHashSet;

use super::Sparse;
use crate::analysis::{FusionKind, Obstacle, Opportunity, Work};
use crate::rewrite::elementwise::{Single, Term};
use crate::rewrite::legality::{Legal, Legality, is_ordinary_shift, require};
use crate::rewrite::rewriter::{Pass, Rewriter, rebuild};

/// The most maps that are looked through, one after another.
const MAX_DEPTH: usize = 6;
/// The most parts of a concatenation that are treated one by one.
const MAX_PARTS: usize = 8;

/// The lengths that count edges, and those that count nodes.
#[derive(Default)]
struct Counts {
    edges: FxHashSet<Dim>,
    nodes: FxHashSet<Dim>,
}

impl Counts {
    fn of(graph: &Graph) -> Self {
        let mut counts = Self::default();
        for node in graph.nodes().filter(|node| matches!(node.op, Op::SegmentReduce(_))) {
            counts.edges.insert(graph.shape(node.inputs[0])[0].clone());
            counts.nodes.insert(graph.shape(node.output())[0].clone());
        }
        counts
    }

    /// Whether `node` is a matmul, a slice or a concatenation that has a row of floats for each edge.
    fn is_edge_work(&self, graph: &Graph, node: &Node) -> bool {
        matches!(node.op, Op::MatMul | Op::Slice { axis: 1.., .. } | Op::Concat(1..))
            && graph.dtype(node.output()).is_float()
            && !graph.is_constant(node.output())
            && self.edges.contains(&graph.shape(node.output())[0])
    }
}

pub fn move_to_nodes(graph: Graph, sparse: Sparse<'_>) -> Result<Graph> {
    let counts = Counts::of(&graph);
    if !graph.nodes().any(|node| counts.is_edge_work(&graph, node)) {
        return Ok(graph);
    }
    for node in graph.nodes().filter(|node| matches!(node.op, Op::SegmentReduce(_))) {
        sparse.planner.assume_edges(&graph.shape(node.inputs[0])[0], &graph.shape(node.output())[0]);
    }
    rebuild(&graph, &[], sparse.options, |pass, node| match node.op {
        Op::SegmentReduce(kind) => match reduce_first(pass, node, kind, sparse)? {
            None => reduce_parts(pass, node),
            found => Ok(found),
        },
        _ if !counts.is_edge_work(&graph, node) => Ok(None),
        Op::MatMul if graph.rank(node.output()) == 2 => multiply_first(pass, node, &counts, sparse),
        Op::Slice { .. } => slice_first(pass, node),
        _ => Ok(None),
    })
}

/// The table and the indices, if `value` is some of a table's rows.
fn gathered(graph: &Graph, value: Value) -> Option<[Value; 2]> {
    let node = graph.producer(value);
    (node.op == Op::Gather(0) && graph.rank(node.inputs[1]) == 1).then(|| [node.inputs[0], node.inputs[1]])
}

/// `value`, or an operand of its shape in the maps that give it, for which `wanted` holds.
fn find_through_maps(graph: &Graph, value: Value, depth: usize, wanted: &impl Fn(Value) -> bool) -> Option<Value> {
    let node = graph.producer(value);
    if wanted(value) {
        return Some(value);
    }
    (matches!(node.op, Op::Map(_)) && depth > 0).then_some(())?;
    let mut whole = node.inputs.iter().filter(|&&input| graph.shape(input) == graph.shape(value));
    whole.find_map(|&input| find_through_maps(graph, input, depth - 1, wanted))
}

/// Each part of `value` along `axis` with the position that it starts at. Anything but a concatenation is one part.
fn parts(graph: &Graph, value: Value, axis: usize) -> Vec<(Value, Dim)> {
    let node = graph.producer(value);
    let is_joined = node.op == Op::Concat(axis) && node.inputs.len() <= MAX_PARTS;
    let mut end = Dim::ZERO;
    let placed = |&part: &Value| {
        let next = &end + &graph.shape(part)[axis];
        (part, std::mem::replace(&mut end, next))
    };
    if is_joined { &node.inputs[..] } else { std::slice::from_ref(&value) }.iter().map(placed).collect()
}

/// Applies `slice`, which keeps all rows, to the operands that `value` is computed from.
fn slice_operands(r: &mut Rewriter<'_>, value: Value, slice: &Op, depth: usize) -> Result<Value> {
    let &Op::Slice { axis, ref start, ref len, step } = slice else { return Ok(value) };
    let is_wanted = |(part, at): &(Value, Dim)| step == 1 && at == start && r.graph.shape(*part)[axis] == *len;
    if let Some((part, _)) = parts(&r.graph, value, axis).into_iter().find(is_wanted) {
        return Ok(part);
    }
    if let Some([table, indices]) = gathered(&r.graph, value) {
        let columns = r.emit(slice.clone(), &[table])?;
        return r.emit(Op::Gather(0), &[columns, indices]);
    }
    let node = r.graph.producer(value);
    if !matches!(node.op, Op::Map(_)) || depth == 0 || r.graph.is_constant(value) {
        return r.emit(slice.clone(), &[value]);
    }
    let (op, mut inputs) = (node.op.clone(), node.inputs.to_vec());
    for input in &mut inputs {
        if r.graph.shape(*input)[axis] != 1 {
            *input = slice_operands(r, *input, slice, depth - 1)?;
        }
    }
    r.emit(op, &inputs)
}

/// Takes a slice of the columns before the rows are gathered.
fn slice_first(pass: &mut Pass<'_>, node: &Node) -> Result<Option<Value>> {
    let (Op::Slice { axis, .. }, whole) = (&node.op, node.inputs[0]) else { return Ok(None) };
    let (value, graph) = (pass.moved(whole)?, &pass.graph);
    let is_split = pass.uses.readers(whole).all(|(_, reader)| matches!(reader.op, Op::Slice { .. }));
    let depth = if is_split && !pass.uses.is_output(whole) { MAX_DEPTH } else { 0 };
    let source = find_through_maps(graph, value, depth, &|value| gathered(graph, value).is_some());
    if source.is_none() || graph.shape(value)[*axis] == 1 {
        return Ok(None);
    }
    slice_operands(pass, value, &node.op, depth).map(Some)
}

/// The messages of a reduction as the model has them, and the order that a sort puts them in, if one does.
fn unsorted(graph: &Graph, reduction: &Node) -> (Value, Option<Value>) {
    match gathered(graph, reduction.inputs[0]) {
        Some([messages, order]) if matches!(graph.producer(order).op, Op::SortEdges(_)) => (messages, Some(order)),
        _ => (reduction.inputs[0], None),
    }
}

/// Adds `reduction` of other messages, which are in the model's order.
fn reduce(pass: &mut Pass<'_>, reduction: &Node, mut messages: Value) -> Result<Value> {
    if let (_, Some(order)) = unsorted(pass.old, reduction) {
        let order = pass.moved(order)?;
        messages = pass.emit(Op::Gather(0), &[messages, order])?;
    }
    let offsets = pass.moved(reduction.inputs[1])?;
    pass.emit(reduction.op.clone(), &[messages, offsets])
}

/// Reduces each part of a concatenated message by itself.
fn reduce_parts(pass: &mut Pass<'_>, node: &Node) -> Result<Option<Value>> {
    let (whole, _) = unsorted(pass.old, node);
    let (messages, graph, axis) = (pass.moved(whole)?, &pass.graph, pass.old.rank(whole) - 1);
    let joined = find_through_maps(graph, messages, MAX_DEPTH, &|value| parts(graph, value, axis).len() > 1);
    let Some(joined) = joined.filter(|_| axis > 0 && !pass.uses.is_output(whole)) else { return Ok(None) };
    let reduced = parts(graph, joined, axis).into_iter().map(|(part, start)| {
        let slice = Op::Slice { axis, start, len: pass.graph.shape(part)[axis].clone(), step: 1 };
        let part = slice_operands(pass, messages, &slice, MAX_DEPTH)?;
        reduce(pass, node, part)
    });
    let reduced = reduced.collect::<Result<Vec<_>>>()?;
    pass.emit(Op::Concat(axis), &reduced).map(Some)
}

/// Takes a sum or a mean before the matmul, and perhaps the bias, that its messages end with.
fn reduce_first(pass: &mut Pass<'_>, node: &Node, kind: Reduction, sparse: Sparse<'_>) -> Result<Option<Value>> {
    let (graph, (messages, _)) = (pass.old, unsorted(pass.old, node));
    if graph.rank(messages) != 2 || !matches!(kind, Reduction::Sum | Reduction::Mean) {
        return Ok(None);
    }
    let Some((product, bias)) = super::biased_product(graph, pass.uses, messages) else { return Ok(None) };
    let (rows, w) = (&graph.shape(node.output())[0], product.inputs[1]);
    // The matmul may have moved before the gathers already. Without a bias or a map, a later pass has the choice.
    let has_moved = pass.graph.producer(pass.moved(product.output())?).op != Op::MatMul;
    if has_moved || bias.is_none() && !matches!(graph.producer(product.inputs[0]).op, Op::Map(_)) {
        return Ok(None);
    }
    let (left, size) = (graph.ty(product.inputs[0]), graph.dtype(w).size());
    let work = |rows| Work::product([rows, &left.shape[1], &graph.shape(w)[1]], size);
    let saving = work(&left.shape[0]) - work(rows);
    let action = "reduce the messages before their matmul";
    let check = || {
        let legality = &pass.legality;
        legality.rounds(w, 1)?;
        legality.distributes(w)?;
        bias.map_or(Ok(()), |bias| is_ordinary_shift(legality.ranges.of(bias), legality.ranges.of(w)))
    };
    let opportunity = Opportunity::new(FusionKind::GraphDense, action, [product, node], saving);
    if !sparse.planner.decide_if_legal(opportunity, check) {
        return Ok(None);
    }
    let (scale, w) = pass.with_headroom(product, sparse.may_store_f16)?;
    let left = pass.moved(product.inputs[0]).and_then(|left| pass.scaled(left, scale))?;
    let reduced = reduce(pass, node, left)?;
    pass.credit([product]);
    let result = pass.emit(Op::MatMul, &[reduced, w])?;
    let Some(bias) = bias else { return Ok(Some(result)) };
    let (bias, offsets, dtype) = (pass.moved(bias)?, pass.moved(node.inputs[1])?, graph.dtype(messages));
    let degrees = pass.degrees(offsets, rows)?;
    let degrees = pass.column(degrees, 2)?;
    let times = Expr::build(&[pass.graph.dtype(degrees)], |e, args| {
        let degree = e.cast(args[0], dtype);
        if kind == Reduction::Mean { e.binary(Binary::Min, degree, 1.0) } else { Ok(degree) }
    })?;
    let times = pass.emit(Op::Map(times), &[degrees])?;
    let biases = pass.binary(Binary::Mul, times, bias)?;
    pass.binary(Binary::Add, result, biases).map(Some)
}

/// Some neighboring columns of a matmul's left side, in the new graph.
#[derive(Clone)]
struct Part {
    value: Value,
    /// The first of the columns.
    start: Dim,
    /// The table and the indices, if it is gathered rows.
    rows: Option<[Value; 2]>,
    /// The function, the table and the two vectors of indices, if it is a sum or a difference of one table's rows.
    pair: Option<(Binary, Value, [Value; 2])>,
}

impl Part {
    fn table(&self) -> Option<Value> {
        self.rows.map(|[table, _]| table).or(self.pair.map(|(_, table, _)| table))
    }

    /// The rows of the weights that multiply it.
    fn weight_rows(&self, graph: &Graph) -> Op {
        Op::Slice { axis: 0, start: self.start.clone(), len: graph.shape(self.value)[1].clone(), step: 1 }
    }
}

fn split_left(graph: &Graph, left: Value, counts: &Counts) -> Vec<Part> {
    // The length of any other table could only be guessed.
    let is_known = |rows: &Dim| rows.as_const().is_some() || counts.nodes.contains(rows);
    let part = |(value, start)| {
        let rows = |term| {
            gathered(graph, term)
                .filter(|&[table, _]| is_known(&graph.shape(table)[0]) && graph.shape(term) == graph.shape(value))
        };
        let pair = match Single::of(graph, value) {
            Some(Single::Binary(function @ (Binary::Add | Binary::Sub), Term::Value(a), Term::Value(b))) => rows(a)
                .zip(rows(b))
                .filter(|([table, _], [other, _])| table == other)
                .map(|([table, first], [_, second])| (function, table, [first, second])),
            _ => None,
        };
        Part { value, start, rows: rows(value), pair }
    };
    parts(graph, left, 1).into_iter().map(part).collect()
}

/// Requires that the rows of the pair in `part` can be multiplied by the old graph's `w` one by one.
///
/// That rounds a difference at the size of the rows themselves. It loses nothing where the model multiplies one of those
/// rows too, by weights that are about as large, as EdgeConv does.
fn check_pair(graph: &Graph, part: &Part, all: &[Part], w: Value, legality: &Legality<'_>) -> Legal {
    let Some((function, table, indices)) = part.pair else { return Ok(()) };
    if function == Binary::Sub {
        let is_operand = |other: &&Part| indices.iter().any(|&indices| other.rows == Some([table, indices]));
        let operand = all.iter().find(is_operand).ok_or(Obstacle::ExactDifference)?;
        legality.rounds(w, 1)?;
        let rows = legality.lines(w, 0)?.to_vecs();
        let block = |part: &Part| rows.get(part.start.as_usize()?..)?.get(..graph.shape(part.value)[1].as_usize()?);
        let (beside, own) = block(operand).zip(block(part)).ok_or(Obstacle::UnknownWeights)?;
        require(is_comparable(beside, own), Obstacle::ExactDifference)?;
    }
    legality.distributes(w)
}

/// Whether the elements of `a` are about as large as those of `b`. A few trained weights are small by chance.
fn is_comparable(a: &[Vec<f32>], b: &[Vec<f32>]) -> bool {
    let (height, width) = (a.len(), a.first().map_or(0, Vec::len));
    let is_below = |row: usize, column: usize, ratio: f32| a[row][column].abs() * ratio < b[row][column].abs();
    let is_small = |row, column| is_below(row, column, 256.0);
    (0..height).all(|row| (0..width).all(|column| !is_below(row, column, 1e6)))
        && (0..height).all(|row| 3 * (0..width).filter(|&column| is_small(row, column)).count() <= width)
        && (0..width).all(|column| 3 * (0..height).filter(|&row| is_small(row, column)).count() <= height)
}

/// Multiplies tables before their rows are gathered.
fn multiply_first(pass: &mut Pass<'_>, node: &Node, counts: &Counts, sparse: Sparse<'_>) -> Result<Option<Value>> {
    let (left, w, graph) = (pass.moved(node.inputs[0])?, pass.moved(node.inputs[1])?, &pass.graph);
    let (result, size) = (pass.old.ty(node.output()), graph.dtype(w).size());
    let (edges, columns) = (&result.shape[0], &result.shape[1]);
    let product = |left: Value| Work::product([&graph.shape(left)[0], &graph.shape(left)[1], columns], size);
    let cost = |part: &Part| match part.table() {
        Some(table) => {
            let spared = Work::gathering(edges, &graph.shape(table)[1], size) + Work::touching(graph.ty(part.value));
            product(table)
                + (Work::gathering(edges, columns, size) - spared) * if part.pair.is_some() { 2.0 } else { 1.0 }
        }
        None => product(part.value) + Work::storing(result),
    };
    let opportunity = |action, parts: &[Part]| {
        let saving = product(left) + Work::storing(result) - parts.iter().map(cost).sum::<Work>();
        Opportunity::new(FusionKind::GraphDense, action, [node], saving)
    };

    let mut parts = split_left(graph, left, counts);
    let check = || parts.iter().try_for_each(|part| check_pair(graph, part, &parts, node.inputs[1], &pass.legality));
    let action = "multiply each node's row before rows are added or subtracted";
    if parts.iter().all(|part| part.pair.is_none())
        || !sparse.planner.decide_if_legal(opportunity(action, &parts), check)
    {
        parts.iter_mut().for_each(|part| part.pair = None);
        let action = "multiply each node's row before it is gathered";
        // Cutting a sum into parts only changes its order.
        if parts.iter().all(|part| part.rows.is_none()) || !sparse.planner.decide(opportunity(action, &parts)) {
            return Ok(None);
        }
    }

    let mut sum = None;
    for part in &parts {
        let weight_rows = part.weight_rows(&pass.graph);
        let weights = pass.emit(weight_rows, &[w])?;
        let mut term = pass.emit(Op::MatMul, &[part.table().unwrap_or(part.value), weights])?;
        if let Some([_, indices]) = part.rows {
            term = pass.emit(Op::Gather(0), &[term, indices])?;
        } else if let Some((function, _, indices)) = part.pair {
            let [a, b] = indices.map(|indices| pass.emit(Op::Gather(0), &[term, indices]));
            term = pass.binary(function, a?, b?)?;
        }
        sum = Some(sum.map_or(Ok(term), |sum| pass.binary(Binary::Add, sum, term))?);
    }
    Ok(sum)
}
