//! An SpMM `A` beside a dense matmul: chooses between `A (X W)` and `(A X) W`, and makes one step of the latter.

use frit_ir::{Binary, DType, Dim, Expr, Graph, Instr, Message, Node, Op, Reduction, Result, Scalar, Value};
use rustc_hash::FxHashSet;

use super::{Sparse, biased_product, fusion_kind};
use crate::analysis::{Obstacle, Opportunity, Work};
use crate::rewrite::elementwise::{Single, Term, number};
use crate::rewrite::legality::{Legality, is_moderate, is_ordinary_shift, require};
use crate::rewrite::range::Range;
use crate::rewrite::rewriter::{Pass, rebuild};
use crate::uses::Uses;

/// A joined step reads all its weights for each few rows, so they must stay in the cache.
const MAX_JOINED_WEIGHTS: usize = 256 << 10;
/// So must a block of aggregated rows.
const MAX_JOINED_DEPTH: usize = 1 << 10;
/// The most scalings of rows between an aggregation and a matmul.
const MAX_SCALINGS: usize = 4;

/// An aggregation that multiplies a matrix by a sparse one.
struct Linear<'a> {
    node: &'a Node,
    kind: Reduction,
    message: &'a Message,
    /// The position of that matrix among the node's inputs.
    matrix: usize,
    is_gathered: bool,
    entries: &'a Dim,
}

impl<'a> Linear<'a> {
    fn of(graph: &'a Graph, node: &'a Node) -> Option<Self> {
        let Op::Aggregate { kind: kind @ (Reduction::Sum | Reduction::Mean), message } = &node.op else { return None };
        let input = |position: usize| node.inputs[1 + position];
        let mut wide =
            message.operands().enumerate().filter(|(_, (at, _))| graph.shape(input(*at)).last() != Some(&Dim::ONE));
        let (operand, (position, indices)) =
            wide.next().filter(|_| graph.rank(node.output()) == 2 && wide.next().is_none())?;
        // Whatever depends on the matrix may only be scaled by what does not.
        let mut depends = Vec::new();
        for &(instr, _) in message.expr.instrs() {
            let on = |reg: frit_ir::Reg| depends[reg.index()];
            let own = match instr {
                Instr::Arg(at) => at == operand,
                Instr::Binary(Binary::Mul, a, b) if on(a) != on(b) => true,
                Instr::Binary(Binary::Div, a, b) if on(a) && !on(b) => true,
                _ => (!instr.operands().any(on)).then_some(false)?,
            };
            depends.push(own);
        }
        let entries = &graph.shape(input(indices.unwrap_or(position)))[0];
        (*entries != 1).then_some(Self {
            node,
            kind: *kind,
            message,
            matrix: 1 + position,
            is_gathered: indices.is_some(),
            entries,
        })
    }

    /// The range of the sparse matrix's entries.
    fn entry_range(&self, legality: &Legality<'_>) -> Range {
        let positions: Vec<_> = self.message.operands().map(|(position, _)| 1 + position).collect();
        Range::of_expr(&self.message.expr, |operand| match positions[operand] {
            position if position == self.matrix => Range::ONE,
            position => legality.ranges.of(self.node.inputs[position]),
        })
    }

    /// The work of `(A X) W` and of `A (X W)`.
    fn orders(&self, graph: &Graph, [x, w]: [Value; 2], sparse: Sparse<'_>) -> [Work; 2] {
        let (rows, sources, size) = (&graph.shape(self.node.output())[0], &graph.shape(x)[0], graph.dtype(x).size());
        let (depth, columns) = (&graph.shape(w)[0], &graph.shape(w)[1]);
        let aggregation = |width| {
            Work::gathering(self.entries, width, size) + Work::bytes(size as f64, [rows, width]) + Work::steps(1.0)
        };
        let mut aggregate_first = aggregation(depth) + Work::product([rows, depth, columns], size);
        let joined = Op::AggregateMatMul {
            kind: self.kind,
            message: self.message.clone(),
            finish: Expr::identity(graph.dtype(x)),
            widened: false,
        };
        if stays_cached(graph, w) && sparse.target.has_kernel(&joined, graph.dtype(x)) {
            aggregate_first = aggregate_first - Work::storing(&graph.ty(x).with_axis(0, rows));
        }
        let is_ahead = graph.is_constant(x) && graph.is_constant(w);
        let product = if is_ahead { Work::default() } else { Work::product([sources, depth, columns], size) };
        [aggregate_first, product + aggregation(columns)]
    }

    /// Whether a guess at unknown sizes would have to decide which of the two matrices has more rows.
    fn has_unrelated_sizes(&self, graph: &Graph, x: Value) -> bool {
        let (rows, sources) = (&graph.shape(self.node.output())[0], &graph.shape(x)[0]);
        self.is_gathered && rows != sources && rows.as_const().and(sources.as_const()).is_none()
    }

    /// Adds the same aggregation of another matrix, times `scale`.
    fn emit_with(&self, pass: &mut Pass<'_>, matrix: Value, scale: f64) -> Result<Value> {
        let (mut inputs, mut message) = (pass.inputs(self.node)?, self.message.clone());
        inputs[self.matrix] = matrix;
        let origin = pass.graph.producer(matrix).origin.clone();
        pass.credit([self.node]);
        if scale != 1.0 {
            self.scale_entries(pass, &mut message, &mut inputs, scale)?;
        }
        let aggregate = pass.emit(Op::Aggregate { kind: self.kind, message }, &inputs);
        pass.graph.set_origin(origin);
        aggregate
    }

    /// A row times one factor stays in that form, which kernels read in place.
    fn scale_entries(
        &self,
        pass: &mut Pass<'_>,
        message: &mut Message,
        inputs: &mut Vec<Value>,
        scale: f64,
    ) -> Result<()> {
        let positions: Vec<_> = message.operands().map(|(position, _)| 1 + position).collect();
        if let (&[a, b], [(Instr::Arg(_), _), (Instr::Arg(_), _), (Instr::Binary(Binary::Mul, ..), _)]) =
            (&positions[..], message.expr.instrs())
        {
            let factor = if a == self.matrix { b } else { a };
            inputs[factor] = pass.scaled(inputs[factor], scale)?;
            return Ok(());
        }
        let dtype = pass.graph.dtype(inputs[self.matrix]);
        let types: Vec<_> = positions.iter().map(|&at| pass.graph.dtype(inputs[at])).chain([dtype]).collect();
        message.expr = Expr::build(&types, |e, args| {
            let scaled = |(&at, &arg)| if at == self.matrix { e.mul(arg, args[positions.len()]) } else { Ok(arg) };
            let args = positions.iter().zip(args).map(scaled).collect::<Result<Vec<_>>>()?;
            e.inline(&message.expr, &args)
        })?;
        message.gathered.push(false);
        inputs.push(number(pass, Scalar::from_f64(dtype, scale), 2)?);
        Ok(())
    }
}

fn stays_cached(graph: &Graph, weights: Value) -> bool {
    fits_cache(&graph.shape(weights)[0], &graph.shape(weights)[1])
}

fn fits_cache(depth: &Dim, columns: &Dim) -> bool {
    let within = |dim: &Dim, limit| dim.as_usize().is_some_and(|length| length <= limit);
    within(depth, MAX_JOINED_DEPTH) && within(&(depth * columns), MAX_JOINED_WEIGHTS)
}

fn is_matrix_product(graph: &Graph, node: &Node) -> bool {
    node.op == Op::MatMul && graph.rank(node.output()) == 2 && !graph.is_constant(node.output())
}

pub fn reorder(graph: &Graph, sparse: Sparse<'_>) -> Result<Graph> {
    let mut reordered = FxHashSet::default();
    rebuild(graph, &[], sparse.options, |pass, node| {
        if let Some(linear) = Linear::of(graph, node) {
            let result = aggregate_first(pass, &linear, sparse, &reordered)?;
            reordered.extend(result.map(|_| node.output()));
            return Ok(result);
        }
        let result =
            if is_matrix_product(graph, node) { multiply_first(pass, node, sparse, &reordered)? } else { None };
        reordered.extend(result.map(|_| node.output()));
        Ok(result)
    })
}

/// Turns `A (X W)` into `(A X) W`.
fn aggregate_first(
    pass: &mut Pass<'_>,
    linear: &Linear<'_>,
    sparse: Sparse<'_>,
    reordered: &FxHashSet<Value>,
) -> Result<Option<Value>> {
    let (graph, matrix) = (pass.old, linear.node.inputs[linear.matrix]);
    let product = graph.producer(matrix);
    if !is_matrix_product(graph, product) || reordered.contains(&matrix) {
        return Ok(None);
    }
    let (x, w) = (product.inputs[0], product.inputs[1]);
    let [after, before] = linear.orders(graph, [x, w], sparse);
    let opportunity = Opportunity::new(
        fusion_kind(linear.kind, linear.message),
        "aggregate before the matmul: (AX)W",
        [product, linear.node],
        before - after,
    )
    .unless(pass.uses.only_reader(matrix).is_none(), Obstacle::SharedValue)
    .unless(linear.has_unrelated_sizes(graph, x), Obstacle::UnrelatedSizes);
    let check = || {
        pass.legality.rounds(w, 1)?;
        pass.legality.distributes(w)?;
        is_moderate(linear.entry_range(&pass.legality))
    };
    if !sparse.planner.decide_if_legal(opportunity, check) {
        return Ok(None);
    }
    let (x, (scale, w)) = (pass.moved(x)?, pass.with_headroom(product, sparse.may_store_f16)?);
    let aggregate = linear.emit_with(pass, x, scale)?;
    pass.credit([product]);
    pass.emit(Op::MatMul, &[aggregate, w]).map(Some)
}

/// The matrix that `value` scales the rows of, as a mean does.
fn scaled_rows(graph: &Graph, value: Value) -> Option<Value> {
    let per_row = |term| if let Term::Value(factor) = term { graph.shape(factor)[1] == 1 } else { true };
    let matrix = match Single::of(graph, value)? {
        Single::Binary(Binary::Mul | Binary::Div, Term::Value(matrix), factor) if per_row(factor) => matrix,
        Single::Binary(Binary::Mul, factor, Term::Value(matrix)) if per_row(factor) => matrix,
        _ => return None,
    };
    (graph.shape(matrix) == graph.shape(value)).then_some(matrix)
}

/// Turns `(A X) W` into `A (X W)`.
fn multiply_first(
    pass: &mut Pass<'_>,
    product: &Node,
    sparse: Sparse<'_>,
    reordered: &FxHashSet<Value>,
) -> Result<Option<Value>> {
    let (graph, w) = (pass.old, product.inputs[1]);
    // From the matmul's left side back to the aggregate.
    let between: Vec<_> = std::iter::successors(Some(product.inputs[0]), |&value| scaled_rows(graph, value))
        .take(MAX_SCALINGS + 1)
        .collect();
    let aggregate = between[between.len() - 1];
    let Some(linear) = Linear::of(graph, graph.producer(aggregate)).filter(|_| !reordered.contains(&aggregate)) else {
        return Ok(None);
    };
    let x = linear.node.inputs[linear.matrix];
    let [before, after] = linear.orders(graph, [x, w], sparse);
    let is_ahead = graph.is_constant(x) && graph.is_constant(w);
    let opportunity = Opportunity::new(
        fusion_kind(linear.kind, linear.message),
        "multiply before aggregating: A(XW)",
        [linear.node, product],
        before - after,
    )
    .unless(between.iter().any(|&value| pass.uses.only_reader(value).is_none()), Obstacle::SharedValue)
    .unless(is_ahead && !graph.shape(w)[1].is_at_most(&graph.shape(w)[0]), Obstacle::LargeWeights)
    .unless(!is_ahead && linear.has_unrelated_sizes(graph, x), Obstacle::UnrelatedSizes);
    let check = || {
        let (legality, entries) = (&pass.legality, linear.entry_range(&pass.legality));
        require(!entries.negative, Obstacle::NegativeEntries)?;
        let scaled = between.windows(2).try_rfold(entries, |range, pair| {
            let scaling = graph.producer(pair[0]);
            let Op::Map(expr) = &scaling.op else { return Err(Obstacle::OutOfRange) };
            let operand =
                |at: usize| if scaling.inputs[at] == pair[1] { range } else { legality.ranges.of(scaling.inputs[at]) };
            is_moderate(range).map(|()| Range::of_expr(expr, operand))
        });
        is_moderate(scaled?)?;
        legality.distributes(w)
    };
    if !sparse.planner.decide_if_legal(opportunity, check) {
        return Ok(None);
    }
    let inputs = [pass.moved(x)?, pass.moved(w)?];
    let projected = pass.emit(Op::MatMul, &inputs)?;
    let mut result = linear.emit_with(pass, projected, 1.0)?;
    for pair in between.windows(2).rev() {
        let scaling = graph.producer(pair[0]);
        let input = |&input: &Value| if input == pair[1] { Ok(result) } else { pass.moved(input) };
        let inputs = scaling.inputs.iter().map(input).collect::<Result<Vec<_>>>()?;
        pass.credit([scaling]);
        result = pass.emit(scaling.op.clone(), &inputs)?;
    }
    Ok(Some(result))
}

/// The aggregation that gives `value` through a few maps, if nothing else reads what lies between.
fn private_aggregation<'a>(graph: &'a Graph, uses: &Uses<'_>, value: Value, maps: usize) -> Option<&'a Node> {
    let node = uses.only_reader(value).map(|_| graph.producer(value))?;
    match node.op {
        Op::Aggregate { .. } => Some(node),
        Op::Map(_) if maps > 0 => {
            let mut whole = node.inputs.iter().filter(|&&input| graph.ty(input) == graph.ty(value));
            whole.find_map(|&input| private_aggregation(graph, uses, input, maps - 1))
        }
        _ => None,
    }
}

/// Turns `(A X) W + Y V` into `[A X, Y] [W; V]`, which is one step. The longer matmul hides more of the gathering.
pub fn pair(graph: &Graph, sparse: Sparse<'_>) -> Result<Graph> {
    rebuild(graph, &[], sparse.options, |pass, node| match Single::from_node(&node.op, &node.inputs) {
        Some(Single::Binary(Binary::Add, Term::Value(a), Term::Value(b))) if a != b => {
            pair_one(pass, node, [a, b], sparse)
        }
        _ => Ok(None),
    })
}

fn pair_one(pass: &mut Pass<'_>, sum: &Node, terms: [Value; 2], sparse: Sparse<'_>) -> Result<Option<Value>> {
    let (graph, uses, ty) = (pass.old, pass.uses, pass.old.ty(sum.output()));
    let by_weights = |term: Value| {
        biased_product(graph, uses, term)
            .filter(|(product, _)| graph.is_constant(product.inputs[1]) && graph.ty(term) == ty)
    };
    let [Some(a), Some(b)] = terms.map(by_weights) else { return Ok(None) };
    let aggregation = |product: &Node| private_aggregation(graph, uses, product.inputs[0], MAX_SCALINGS);
    let pair = if aggregation(a.0).is_some() { [a, b] } else { [b, a] };
    let Some(source @ Node { op: Op::Aggregate { kind, message }, .. }) = aggregation(pair[0].0) else {
        return Ok(None);
    };

    let [lefts, weights] = [0, 1].map(|side| pair.map(|(product, _)| product.inputs[side]));
    let depth = &graph.shape(lefts[0])[1] + &graph.shape(lefts[1])[1];
    let joined =
        Op::AggregateMatMul { kind: *kind, message: message.clone(), finish: Expr::identity(ty.dtype), widened: true };
    let nodes = [source, pair[0].0, pair[1].0];
    let action = "make one product of the aggregate and the rows that are added to it";
    let opportunity = Opportunity::new(fusion_kind(*kind, message), action, nodes, Work::storing(ty))
        .unless(!sparse.target.has_kernel(&joined, ty.dtype), Obstacle::NoKernel)
        .unless(!fits_cache(&depth, &ty.shape[1]), Obstacle::LargeWeights);
    let check = || {
        let (legality, of) = (&pass.legality, |value| pass.legality.ranges.of(value));
        pair.iter().zip(weights).try_for_each(|((_, bias), w)| {
            legality.rounds(w, 1)?;
            bias.map_or(Ok(()), |bias| is_ordinary_shift(of(bias), of(w)))
        })
    };
    if !sparse.planner.decide_if_legal(opportunity, check) {
        return Ok(None);
    }
    pass.credit([pair[0].0, pair[1].0]);
    let mut joined = |[a, b]: [Value; 2], axis| {
        let parts = [pass.moved(a)?, pass.moved(b)?];
        pass.emit(Op::Concat(axis), &parts)
    };
    let sides = [joined(lefts, 1)?, joined(weights, 0)?];
    let product = pass.emit(Op::MatMul, &sides)?;
    pass.credit([sum]);
    let bias = match pair.map(|(_, bias)| bias.map(|bias| pass.moved(bias)).transpose()) {
        [Ok(Some(a)), Ok(Some(b))] => Some(pass.binary(Binary::Add, a, b)?),
        [a, b] => a?.or(b?),
    };
    bias.map_or(Ok(product), |bias| pass.binary(Binary::Add, product, bias)).map(Some)
}

pub fn join(graph: &Graph, sparse: Sparse<'_>) -> Result<Graph> {
    rebuild(graph, &[], sparse.options, |pass, node| {
        if is_matrix_product(graph, node) { join_one(pass, node, sparse) } else { Ok(None) }
    })
}

fn join_one(pass: &mut Pass<'_>, product: &Node, sparse: Sparse<'_>) -> Result<Option<Value>> {
    let (graph, uses, whole, w) = (pass.old, pass.uses, product.inputs[0], product.inputs[1]);
    // The aggregate, other rows beside it, and whether those come first.
    let (left, beside, is_swapped) = match (&graph.producer(whole).op, &graph.producer(whole).inputs[..]) {
        (Op::Concat(1), &[a, b]) if a != b && private_aggregation(graph, uses, a, 1).is_some() => (a, Some(b), false),
        (Op::Concat(1), &[a, b]) if a != b => (b, Some(a), true),
        _ => (whole, None, false),
    };
    let between = graph.producer(left);
    let (expr, args) = match &between.op {
        Op::Map(expr) => (expr.clone(), &between.inputs[..]),
        _ => (Expr::identity(graph.dtype(left)), std::slice::from_ref(&left)),
    };
    let is_aggregate =
        |&arg: &Value| matches!(graph.producer(arg).op, Op::Aggregate { .. }) && graph.ty(arg) == graph.ty(left);
    let Some(aggregate) =
        args.iter().copied().filter(is_aggregate).max_by_key(|&arg| (uses.only_reader(arg).is_some(), arg))
    else {
        return Ok(None);
    };
    let source = graph.producer(aggregate);
    let Op::Aggregate { kind, message } = &source.op else { return Ok(None) };

    let operands: Vec<_> =
        [aggregate].into_iter().chain(args.iter().copied().filter(|&arg| arg != aggregate)).collect();
    let dtypes: Vec<DType> = operands.iter().map(|&operand| graph.dtype(operand)).collect();
    let finish = Expr::build(&dtypes, |builder, regs| {
        let reg = |arg| operands.iter().position(|operand| operand == arg).map(|position| regs[position]);
        builder.inline(&expr, &args.iter().filter_map(reg).collect::<Vec<_>>())
    })?;
    let op = Op::AggregateMatMul { kind: *kind, message: message.clone(), finish, widened: beside.is_some() };
    let is_private = [aggregate, left, whole].into_iter().all(|value| uses.only_reader(value).is_some());
    let nodes = [source, between, product];
    let opportunity = Opportunity::new(
        fusion_kind(*kind, message),
        "feed the aggregate to the product from the cache",
        nodes,
        Work::storing(graph.ty(left)),
    )
    .unless(!is_private || whole == w, Obstacle::SharedValue)
    .unless(!sparse.target.has_kernel(&op, graph.dtype(left)), Obstacle::NoKernel)
    .unless(!stays_cached(graph, w), Obstacle::LargeWeights);
    if !sparse.planner.decide(opportunity) {
        return Ok(None);
    }
    let mut inputs = [w]
        .iter()
        .chain(&source.inputs)
        .chain(&operands[1..])
        .chain(&beside)
        .map(|&input| pass.moved(input))
        .collect::<Result<Vec<_>>>()?;
    pass.credit(nodes);
    if let Some(beside) = beside.filter(|_| is_swapped) {
        let [first, second] = [beside, left].map(|part| graph.shape(part)[1].clone());
        let mut rows = |start, len| pass.emit(Op::Slice { axis: 0, start, len, step: 1 }, &inputs[..1]);
        let parts = [rows(first.clone(), second)?, rows(Dim::ZERO, first)?];
        inputs[0] = pass.emit(Op::Concat(0), &parts)?;
    }
    pass.emit(op, &inputs).map(Some)
}
