//! Turns the causal and sliding-window masks that exporters spell out into attention's key ranges.
//!
//! Such a mask compares each key's position with something about the query. The comparison becomes a bound, so the mask is
//! never stored and kernels skip what it hides. Its other conditions, such as padding, stay a bias.

use frit_ir::{Attention, Binary, DType, Dim, Graph, Instr, Node, Op, Result, Scalar, Unary, Value};

use super::elementwise::{Single, Term};
use super::rewriter::{Pass, rebuild};
use crate::{BufferId, Options, View};

/// A number that is added to the scores must be this or less to count as a mask: no finite score outweighs it by much.
const ABSORBING_ADDEND: f64 = -3e38;

/// Bounds the search through a mask's conditions.
const MAX_NODES: usize = 32;

/// A value as attention sees it: `[.., queries, keys]`, through some views.
#[derive(Clone)]
struct Seen {
    source: Value,
    /// The last to apply comes first.
    views: Vec<Op>,
}

impl Seen {
    fn new(graph: &Graph, mut source: Value, mut views: Vec<Op>) -> Self {
        while graph.producer(source).op.is_view() {
            views.push(graph.producer(source).op.clone());
            source = graph.producer(source).inputs[0];
        }
        Self { source, views }
    }

    /// An operand of the map that gives this value.
    fn operand(&self, graph: &Graph, operand: Value) -> Self {
        Self::new(graph, operand, [&self.views[..], &[Op::Broadcast(graph.shape(self.source).to_vec())]].concat())
    }

    fn view(&self, graph: &Graph) -> Option<View> {
        self.views.iter().rev().try_fold(View::dense(BufferId(0), graph.ty(self.source)), |view, op| view.apply(op))
    }

    /// The source and its shape here without the repeats, if the views do no more than repeat it.
    fn compact(&self, graph: &Graph) -> Option<Compact> {
        let view = self.view(graph)?;
        let own = |(length, stride): (&Dim, &Dim)| if *stride == 0 { Dim::ONE } else { length.clone() };
        let shape: Vec<_> = view.shape.iter().zip(&view.strides).map(own).collect();
        let is_whole = view.offset == 0 && Dim::product(&shape) == graph.ty(self.source).count();
        (is_whole && View { shape: shape.clone(), ..view }.is_dense()).then_some((self.source, shape))
    }

    /// The same for an `i64` that does not depend on the key.
    fn by_query(&self, graph: &Graph) -> Option<Compact> {
        self.compact(graph).filter(|(_, shape)| graph.dtype(self.source) == DType::I64 && shape[shape.len() - 1] == 1)
    }
}

type Compact = (Value, Vec<Dim>);

/// A size plus some values and minus others, none of which depends on the key.
struct Sum(Dim, Vec<(Binary, Compact)>);

/// What must all hold for a key to be seen.
#[derive(Default)]
struct Conditions {
    /// Each is a position that the key is before if the flag is set, and else at or after.
    bounds: Vec<(bool, Sum)>,
    /// Values, each with whether it must be nonzero.
    others: Vec<(bool, Compact)>,
    visited: usize,
}

/// What has to be added to `x` to give the key's position.
fn distance_to_key(graph: &Graph, x: &Seen, depth: usize) -> Option<Sum> {
    let first = match &graph.producer(x.source).op {
        Op::Iota(_) => 0,
        Op::Constant(literal) => {
            let values = literal.0.values::<i64>().ok()?;
            let counts_up = values.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1]));
            *values.first().filter(|_| counts_up)?
        }
        _ => {
            let Single::Binary(function @ (Binary::Add | Binary::Sub), a, b) = Single::of(graph, x.source)? else {
                return None;
            };
            let swapped = (function == Binary::Add).then_some((b, a));
            return [(a, b)].into_iter().chain(swapped).find_map(|(key, shift)| {
                let Term::Value(key) = key else { return None };
                let undo = if function == Binary::Add { Binary::Sub } else { Binary::Add };
                with_term(graph, distance_to_key(graph, &x.operand(graph, key), depth.checked_sub(1)?)?, undo, x, shift)
            });
        }
    };
    let view = x.view(graph)?;
    let (step, outer) = view.strides.split_last()?;
    let repeats = outer.iter().zip(&view.shape).all(|(stride, length)| *stride == 0 || *length == 1);
    (*step == 1 && repeats).then(|| Sum(Dim::ZERO - view.offset - first, Vec::new()))
}

/// `sum` plus or minus an operand of `map`.
fn with_term(graph: &Graph, Sum(size, mut values): Sum, sign: Binary, map: &Seen, term: Term) -> Option<Sum> {
    match term {
        Term::Number(number) if number.abs() < 1e15 => {
            Some(Sum(size + (if sign == Binary::Add { number } else { -number }) as i64, values))
        }
        Term::Number(_) => None,
        Term::Value(value) => {
            values.push((sign, map.operand(graph, value).by_query(graph)?));
            Some(Sum(size, values))
        }
    }
}

impl Conditions {
    /// Adds that `x` is nonzero if `wanted`, and zero otherwise.
    fn require(&mut self, graph: &Graph, x: &Seen, wanted: bool) -> Option<()> {
        self.visited = Some(self.visited + 1).filter(|&visited| visited <= MAX_NODES)?;
        let mut operand = |operand, wanted| self.require(graph, &x.operand(graph, operand), wanted);
        let (node, is_bool) = (graph.producer(x.source), graph.dtype(x.source) == DType::Bool);
        match (Single::of(graph, x.source), wanted) {
            (Some(Single::Unary(Unary::Not, a)), _) if is_bool => operand(a, !wanted),
            (Some(Single::Binary(Binary::Eq, Term::Value(a), Term::Number(0.0))), _) => operand(a, !wanted),
            (Some(Single::Select(a, Term::Number(yes), Term::Number(no))), _) if (yes == 0.0) != (no == 0.0) => {
                operand(a, wanted == (no == 0.0))
            }
            (Some(Single::Binary(Binary::And, a, b)), true) | (Some(Single::Binary(Binary::Or, a, b)), false)
                if is_bool =>
            {
                [a, b].into_iter().try_for_each(|term| match term {
                    Term::Value(value) => operand(value, wanted),
                    Term::Number(number) => ((number != 0.0) == wanted).then_some(()),
                })
            }
            _ if is_truth_cast(graph, node) => operand(node.inputs[0], wanted),
            (single, _) => {
                match single.and_then(|single| bound(graph, x, single)) {
                    Some((is_end, position)) => self.bounds.push((is_end == wanted, position)),
                    None => self.others.push((wanted, x.compact(graph)?)),
                }
                Some(())
            }
        }
    }
}

/// Whether `node` casts to or from `bool`, and so keeps what is zero.
fn is_truth_cast(graph: &Graph, node: &Node) -> bool {
    let is_cast =
        matches!(&node.op, Op::Map(expr) if matches!(expr.instrs(), [(Instr::Arg(0), _), (Instr::Cast(_), _)]));
    is_cast && [node.inputs[0], node.output()].iter().any(|&value| graph.dtype(value) == DType::Bool)
}

/// If the comparison `x` holds for just the keys before a position, or else for those from it on: which, and the position.
fn bound(graph: &Graph, x: &Seen, comparison: Single) -> Option<(bool, Sum)> {
    let Single::Binary(function @ (Binary::Lt | Binary::Le), a, b) = comparison else { return None };
    [(true, a, b), (false, b, a)].into_iter().find_map(|(is_end, key, limit)| {
        let Term::Value(key) = key else { return None };
        let Sum(size, values) =
            with_term(graph, distance_to_key(graph, &x.operand(graph, key), 4)?, Binary::Add, x, limit)?;
        Some((is_end, Sum(size + i64::from(is_end == (function == Binary::Le)), values)))
    })
}

/// The conditions of an attention's bias, and what it is where they fail.
fn find(graph: &Graph, node: &Node, settings: Attention) -> Option<(Conditions, f64)> {
    (settings.has_bias && !settings.has_starts && !settings.has_ends).then_some(())?;
    let (bias, keys) = (node.inputs[3], graph.shape(node.inputs[1]));
    (graph.shape(bias)[keys.len() - 1] == keys[keys.len() - 2]).then_some(())?;
    let bias = Seen::new(graph, bias, Vec::new());
    let (condition, wanted, fill) = match Single::of(graph, bias.source)? {
        Single::Select(condition, Term::Number(0.0), Term::Number(fill)) => (condition, true, fill),
        Single::Select(condition, Term::Number(fill), Term::Number(0.0)) => (condition, false, fill),
        _ => return None,
    };
    (fill <= settings.mask_level.to_f64().max(ABSORBING_ADDEND)).then_some(())?;
    let mut conditions = Conditions::default();
    conditions.require(graph, &bias.operand(graph, condition), wanted)?;
    (!conditions.bounds.is_empty()).then_some((conditions, fill))
}

fn replace(
    pass: &mut Pass<'_>,
    node: &Node,
    settings: Attention,
    (conditions, fill): (Conditions, f64),
) -> Result<Value> {
    let (rank, mut inputs) = (pass.old.rank(node.output()), pass.inputs(node)?);
    let compact =
        |pass: &mut Pass<'_>, (source, shape): Compact| pass.moved(source).and_then(|x| pass.reshape(x, &shape));
    let (mut bias, mut bounds) = (None, [None, None]);
    for (wanted, other) in conditions.others {
        let before = bias.map_or_else(|| pass.graph.scalar(0f32), Ok)?;
        let operands = [compact(pass, other)?, before];
        bias = Some(pass.graph.map(&operands, |e, args| {
            let holds = e.cast(args[0], DType::Bool);
            if wanted { e.select(holds, args[1], fill) } else { e.select(holds, fill, args[1]) }
        })?);
    }
    for (is_end, Sum(size, values)) in conditions.bounds {
        let mut position = pass.graph.size(&size).and_then(|size| pass.graph.raise_rank(size, rank))?;
        for (sign, value) in values {
            position = compact(pass, value).and_then(|value| pass.graph.binary(sign, position, value))?;
        }
        let position = pass.graph.map(&[position], |e, args| {
            let clamped = e.min(args[0], f64::from(i32::MAX)).and_then(|position| e.max(position, 0.0))?;
            Ok(e.cast(clamped, DType::I32))
        })?;
        let (known, tighter) = (&mut bounds[usize::from(is_end)], if is_end { Binary::Min } else { Binary::Max });
        *known = Some(known.map_or(Ok(position), |known| pass.graph.binary(tighter, known, position))?);
    }
    inputs.truncate(3);
    inputs.extend(bias.into_iter().chain(bounds.into_iter().flatten()));
    let settings = Attention {
        mask_level: Scalar::from(settings.mask_level.to_f64().max(fill) as f32),
        outside: Scalar::from(fill as f32),
        has_bias: bias.is_some(),
        has_starts: bounds[0].is_some(),
        has_ends: bounds[1].is_some(),
        ..settings
    };
    pass.emit(Op::Attention(settings), &inputs)
}

pub fn find_key_ranges(graph: Graph, options: &Options) -> Result<Graph> {
    let found = |node: &Node| match node.op {
        // The bias may be all that gives the result some of its batch axes.
        Op::Attention(settings) if spans_batch(&graph, node) => Some((settings, find(&graph, node, settings)?)),
        _ => None,
    };
    if graph.nodes().all(|node| found(node).is_none()) {
        return Ok(graph);
    }
    rebuild(&graph, &[], options, |pass, node| {
        found(node).map(|(settings, mask)| replace(pass, node, settings, mask)).transpose()
    })
}

/// Whether the result is `f32`, and has no batch axis that the queries, the keys and the values all lack.
fn spans_batch(graph: &Graph, node: &Node) -> bool {
    let result = graph.ty(node.output());
    let is_spanned = |axis: usize| node.inputs[..3].iter().any(|&input| graph.shape(input)[axis] == result.shape[axis]);
    result.dtype == DType::F32 && (0..result.rank() - 2).all(is_spanned)
}
