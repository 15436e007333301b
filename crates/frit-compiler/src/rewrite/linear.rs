//! Joins an [`Op::Linear`] with its neighbors. A decoder's step is many short kernels, so each one saved counts.

use frit_ir::{Binary, Dim, Expr, Graph, Linear, Node, Op, Result, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use super::elementwise::{Single, Term, number};
use super::matmuls::per_channel;
use super::rewriter::{Pass, rebuild};
use crate::Compilation;
use crate::analysis::{FusionKind, Opportunity, Work};

pub fn fuse_linear_layers(mut graph: Graph, c: &Compilation<'_>) -> Result<Graph> {
    if graph.nodes().any(|node| fusable(node, c).is_some()) {
        graph = rebuild(&graph, &[], c.options, |pass, node| join_gate(pass, node, c))?;
        graph = merge_siblings(&graph, c)?;
        graph = rebuild(&graph, &[], c.options, |pass, node| join_norm(pass, node, c))?;
    }
    Ok(graph)
}

fn fusable<'a>(node: &'a Node, c: &Compilation<'_>) -> Option<&'a Linear> {
    let Op::Linear(settings) = &node.op else { return None };
    (settings.norm.is_none() && c.target.fuses_linear(settings)).then_some(settings)
}

/// The same, if it has one matrix.
fn single<'a>(node: &'a Node, c: &Compilation<'_>) -> Option<&'a Linear> {
    fusable(node, c).filter(|settings| settings.matrices.len() == 1)
}

/// One layer with the matrices of all `nodes`, which differ in nothing else.
fn join(pass: &mut Pass<'_>, settings: &Linear, nodes: &[&Node]) -> Result<Value> {
    let (mut settings, mut inputs) = (Linear { matrices: Vec::new(), ..settings.clone() }, vec![nodes[0].inputs[0]]);
    for node in nodes {
        if let Op::Linear(own) = &node.op {
            settings.matrices.extend(&own.matrices);
            inputs.push(node.inputs[1]);
        }
    }
    inputs.extend(&nodes[0].inputs[2..]);
    let inputs = inputs.into_iter().map(|input| pass.moved(input)).collect::<Result<Vec<_>>>()?;
    pass.credit(nodes.iter().copied());
    pass.emit(Op::Linear(settings), &inputs)
}

/// Whether two layers of one matrix each differ only in that.
fn are_siblings(a: &Node, b: &Node) -> bool {
    let (Op::Linear(first), Op::Linear(second)) = (&a.op, &b.op) else { return false };
    first.allows_int8 == second.allows_int8 && a.inputs[0] == b.inputs[0] && a.inputs[2..] == b.inputs[2..]
}

/// `f(x Aᵀ) * (x Bᵀ)`, as in SwiGLU and GeGLU.
fn join_gate(pass: &mut Pass<'_>, node: &Node, c: &Compilation<'_>) -> Result<Option<Value>> {
    let (old, uses) = (pass.old, pass.uses);
    let Some(Single::Binary(Binary::Mul, Term::Value(a), Term::Value(b))) = Single::from_node(&node.op, &node.inputs)
    else {
        return Ok(None);
    };
    let found = [(a, b), (b, a)].into_iter().find_map(|(activated, up)| {
        let Single::Unary(function, gate) = Single::of(old, activated)? else { return None };
        let layers = [gate, up].map(|value| old.producer(value));
        let settings = single(layers[1], c).and(single(layers[0], c))?;
        let is_private = [activated, gate, up].iter().all(|&value| uses.only_reader(value).is_some());
        (is_private && are_siblings(layers[0], layers[1]) && old.ty(gate) == old.ty(up))
            .then_some((function, layers, settings))
    });
    let Some((function, layers, settings)) = found else { return Ok(None) };
    let saving = Work::storing(old.ty(a)) + Work::steps(1.0);
    if !c.planner.decide(Opportunity::new(FusionKind::DenseDense, "compute both halves of a gate", layers, saving)) {
        return Ok(None);
    }
    let gate =
        Expr::build(&[old.dtype(a); 2], |e, args| e.unary(function, args[0]).and_then(|gate| e.mul(gate, args[1])))?;
    join(pass, &Linear { gate: Some(gate), ..settings.clone() }, &layers).map(Some)
}

/// Makes one layer of those that share their input, with one bias.
fn merge_siblings(graph: &Graph, c: &Compilation<'_>) -> Result<Graph> {
    /// As many as attention has. More would need more buffers than some GPUs bind.
    const MOST: usize = 3;
    let (mut slices, mut taken) = (FxHashMap::default(), FxHashSet::default());
    rebuild(graph, &[], c.options, |pass, node| {
        if let Some(settings) =
            single(node, c).filter(|settings| !settings.has_experts && !taken.contains(&node.output()))
        {
            let is_free = |other: &&Node| single(other, c).is_some() && !taken.contains(&other.output());
            let readers = pass.uses.readers(node.inputs[0]).map(|(_, reader)| reader);
            let family: Vec<_> = readers.filter(is_free).filter(|other| are_siblings(node, other)).take(MOST).collect();
            taken.extend(family.iter().map(|member| member.output()));
            let saving = (Work::touching(graph.ty(node.inputs[0])) + Work::steps(1.0)) * (family.len() as f64 - 1.0);
            let action = "merge products that share their left side";
            if family.len() > 1
                && c.planner.decide(Opportunity::new(FusionKind::DenseDense, action, family.clone(), saving))
            {
                slices.extend(merge(pass, settings, &family)?);
            }
        }
        Ok(node.outputs().next().and_then(|output| slices.remove(&output)))
    })
}

/// Adds the wide layer, and gives the slice of it that stands for each member's result.
fn merge(pass: &mut Pass<'_>, settings: &Linear, family: &[&Node]) -> Result<Vec<(Value, Value)>> {
    let (old, uses) = (pass.old, pass.uses);
    let with_bias = |member: &&Node| {
        let map = uses.only_reader(member.output());
        match map.and_then(|map| per_channel(old, map, member.output())).zip(map) {
            Some(((Binary::Add, bias), map)) => (Some(bias), map.output()),
            _ => (None, member.output()),
        }
    };
    let (members, mut wide): (Vec<_>, _) = (family.iter().map(with_bias).collect(), join(pass, settings, family)?);
    if members.iter().any(|(bias, _)| bias.is_some()) {
        let bias = |&(bias, result): &(Option<Value>, Value)| match bias {
            Some(bias) => pass.moved(bias),
            None => number(pass, (-0f32).into(), 2)
                .and_then(|zero| pass.broadcast(zero, &[Dim::ONE, old.shape(result)[1].clone()])),
        };
        let biases: Vec<_> = members.iter().map(bias).collect::<Result<_>>()?;
        let biases = pass.emit(Op::Concat(1), &biases)?;
        wide = pass.binary(Binary::Add, wide, biases)?;
    }
    let mut end = Dim::ZERO;
    let slice = |(_, result): (_, Value)| {
        let (start, len) = (end.clone(), old.shape(result)[1].clone());
        end = &start + &len;
        Ok((result, pass.emit(Op::Slice { axis: 1, start, len, step: 1 }, &[wide])?))
    };
    members.into_iter().map(slice).collect()
}

/// Has a layer normalize its input by itself, if nothing else reads that.
fn join_norm(pass: &mut Pass<'_>, node: &Node, c: &Compilation<'_>) -> Result<Option<Value>> {
    let (old, uses) = (pass.old, pass.uses);
    let Some(settings) = fusable(node, c) else { return Ok(None) };
    let scaling = old.producer(node.inputs[0]);
    let found = scaling.inputs.iter().find_map(|&normalized| {
        let norm = old.producer(normalized);
        let Op::Normalize { axes, epsilon, center: false } = &norm.op else { return None };
        let (Binary::Mul, gain) = per_channel(old, scaling, normalized)? else { return None };
        let is_private = [normalized, node.inputs[0]].iter().all(|&value| uses.only_reader(value).is_some());
        (is_private && axes[..] == [1]).then_some((norm, *epsilon, gain))
    });
    let Some((norm, epsilon, gain)) = found else { return Ok(None) };
    let saving = Work::storing(old.ty(node.inputs[0])) + Work::steps(1.0);
    if !c.planner.decide(Opportunity::new(FusionKind::Elementwise, "normalize inside the layer", [norm, node], saving))
    {
        return Ok(None);
    }
    let (mut inputs, gain) = (pass.inputs(node)?, pass.moved(gain)?);
    inputs[0] = pass.moved(norm.inputs[0])?;
    inputs.insert(1 + settings.matrices.len(), pass.reshape(gain, &[old.ty(scaling.output()).shape[1].clone()])?);
    pass.emit(Op::Linear(Linear { norm: Some(epsilon), ..settings.clone() }), &inputs).map(Some)
}
