//! Moves products, splits and concatenations off the edges, so that only elementwise work is left in a message.
//!
//! | On the edges | On the nodes |
//! |---|---|
//! | `[x[i], y[j]] W` | `(x W₁)[i] + (y W₂)[j]` |
//! | `Σ (m W + b)` | `(Σ m) W + degree b` |
//! | some columns of `f(x[i])` | `f` of those columns of `x`, at `i` |
//! | `Σ f([a, b])` | `[Σ f(a), Σ f(b)]` |

use frit_ir::{Binary, Dim, Expr, Graph, Node, Op, Reduction, Result, Value};
use rustc_hash::FxHashSet;

use super::Sparse;
use crate::analysis::{FusionKind, Opportunity, Work};
use crate::rewrite::elementwise::{Single, Term};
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

    /// Whether `node` is a product, a slice or a concatenation that has a row of floats for each edge.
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

/// Takes a sum or a mean before the product, and perhaps the bias, that its messages end with.
fn reduce_first(pass: &mut Pass<'_>, node: &Node, kind: Reduction, sparse: Sparse<'_>) -> Result<Option<Value>> {
    let (graph, (messages, _)) = (pass.old, unsorted(pass.old, node));
    if graph.rank(messages) != 2 || !matches!(kind, Reduction::Sum | Reduction::Mean) {
        return Ok(None);
    }
    let Some((product, bias)) = super::biased_product(graph, pass.uses, messages) else { return Ok(None) };
    let (rows, w) = (&graph.shape(node.output())[0], product.inputs[1]);
    // The product may have moved before the gathers already. Without a bias or a map, a later pass has the choice.
    let has_moved = pass.graph.producer(pass.moved(product.output())?).op != Op::MatMul;
    if has_moved || bias.is_none() && !matches!(graph.producer(product.inputs[0]).op, Op::Map(_)) {
        return Ok(None);
    }
    let (left, size) = (graph.ty(product.inputs[0]), graph.dtype(w).size());
    let work = |rows| Work::product([rows, &left.shape[1], &graph.shape(w)[1]], size);
    let saving = work(&left.shape[0]) - work(rows);
    let action = "reduce the messages before their product";
    if !sparse.planner.decide(Opportunity::new(FusionKind::GraphDense, action, [product, node], saving)) {
        return Ok(None);
    }
    let (left, w) = (pass.moved(product.inputs[0])?, pass.moved(w)?);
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

/// A matrix that a product's left side holds in one or more places.
struct Factor {
    value: Value,
    /// The first column of each place, and whether it is added or subtracted there.
    places: Vec<(Dim, Binary)>,
}

/// The left side of a product, as matrices that are side by side or added up.
fn factors(graph: &Graph, left: Value) -> Vec<Factor> {
    let mut factors = Vec::<Factor>::new();
    let whole = parts(graph, left, 1);
    for (part, start) in &whole {
        let is_rows = |value| gathered(graph, value).is_some() && graph.shape(value) == graph.shape(*part);
        // A difference of times or places would lose its digits if each were multiplied first. That is no loss where
        // one of them is multiplied anyway.
        let keeps_digits = |sign, a, b| sign == Binary::Add || whole.iter().any(|(other, _)| [a, b].contains(other));
        let terms = match Single::of(graph, *part) {
            Some(Single::Binary(sign @ (Binary::Add | Binary::Sub), Term::Value(a), Term::Value(b)))
                if is_rows(a) && is_rows(b) && keeps_digits(sign, a, b) =>
            {
                vec![(a, Binary::Add), (b, sign)]
            }
            _ => vec![(*part, Binary::Add)],
        };
        for (value, sign) in terms {
            match factors.iter_mut().find(|factor| factor.value == value) {
                Some(factor) => factor.places.push((start.clone(), sign)),
                None => factors.push(Factor { value, places: vec![(start.clone(), sign)] }),
            }
        }
    }
    factors
}

/// The rows of `w` that multiply `factor`, added up.
fn weights_of(r: &mut Rewriter<'_>, factor: &Factor, w: Value) -> Result<Value> {
    let (len, mut total) = (r.graph.shape(factor.value)[1].clone(), None);
    for (start, sign) in &factor.places {
        let rows = r.emit(Op::Slice { axis: 0, start: start.clone(), len: len.clone(), step: 1 }, &[w])?;
        total = Some(match (total, sign) {
            (Some(total), _) => r.binary(*sign, total, rows)?,
            (None, Binary::Sub) => r.with_number(Binary::Mul, rows, -1.0)?,
            (None, _) => rows,
        });
    }
    Ok(total.unwrap_or(w))
}

/// Multiplies tables before their rows are gathered.
fn multiply_first(pass: &mut Pass<'_>, node: &Node, counts: &Counts, sparse: Sparse<'_>) -> Result<Option<Value>> {
    let (left, w, graph) = (pass.moved(node.inputs[0])?, pass.moved(node.inputs[1])?, &pass.graph);
    // The length of any other table could only be guessed.
    let is_known = |rows: &Dim| rows.as_const().is_some() || counts.nodes.contains(rows);
    let source = |factor: &Factor| gathered(graph, factor.value).filter(|&[table, _]| is_known(&graph.shape(table)[0]));
    let factors: Vec<_> = factors(graph, left).into_iter().map(|factor| (source(&factor), factor)).collect();
    if factors.iter().all(|(source, _)| source.is_none()) {
        return Ok(None);
    }

    let (result, size) = (pass.old.ty(node.output()), graph.dtype(w).size());
    let (edges, columns) = (&result.shape[0], &result.shape[1]);
    let product = |left: Value| Work::product([&graph.shape(left)[0], &graph.shape(left)[1], columns], size);
    let cost = |(source, factor): &(Option<[Value; 2]>, Factor)| match source {
        Some([table, _]) => {
            let spared = Work::gathering(edges, &graph.shape(*table)[1], size) + Work::touching(graph.ty(factor.value));
            product(*table) + Work::gathering(edges, columns, size) - spared
        }
        None => product(factor.value) + Work::storing(result),
    };
    let saving = product(left) + Work::storing(result) - factors.iter().map(cost).sum::<Work>();
    let action = "multiply each node's row before it is gathered";
    if !sparse.planner.decide(Opportunity::new(FusionKind::GraphDense, action, [node], saving)) {
        return Ok(None);
    }

    let mut sum = None;
    for (source, factor) in &factors {
        let weights = weights_of(pass, factor, w)?;
        let mut term = pass.emit(Op::MatMul, &[source.map_or(factor.value, |[table, _]| table), weights])?;
        if let &Some([_, indices]) = source {
            term = pass.emit(Op::Gather(0), &[term, indices])?;
        }
        sum = Some(sum.map_or(Ok(term), |sum| pass.binary(Binary::Add, sum, term))?);
    }
    Ok(sum)
}
