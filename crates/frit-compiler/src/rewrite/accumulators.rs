//! Finds the values that a loop only appends to, such as a list of results, and has the loop stack the new parts instead.
//! Carrying such a value copies all of it in every iteration, which takes quadratic time.

use frit_ir::{Dim, Graph, Node, Op, Result, Results, Symbol, Value};

use super::rewriter::Pass;
use crate::Options;
use crate::uses::Uses;

/// A carried value that each iteration extends by one part of the same shape.
struct Accumulator<'a> {
    /// Its position among the carried values.
    position: usize,
    axis: usize,
    /// The node of the body that joins it and the part.
    concat: &'a Node,
    /// Its length after the loop.
    length: Symbol,
}

fn mentions(node: &Node, symbol: &Symbol) -> bool {
    let mut found = false;
    node.op.for_each_symbol(&mut |other| found |= other == symbol);
    found
}

fn accumulators<'a>(graph: &Graph, node: &'a Node) -> Vec<Accumulator<'a>> {
    let Op::Loop { body, carried, results } = &node.op else { return Vec::new() };
    let uses = Uses::new(body);
    let is_steady = |symbol: &Symbol| {
        node.inputs.iter().flat_map(|&input| graph.shape(input)).any(|dim| dim.any_symbol(|outer| outer == symbol))
    };
    let find = |position: usize| {
        let (before, after) = (body.inputs()[1 + position].value, body.outputs()[1 + position].value);
        let concat = uses.only_reader(before).filter(|concat| concat.outputs().eq([after]))?;
        let (&Op::Concat(axis), &[first, part]) = (&concat.op, &concat.inputs[..]) else { return None };
        let (grown, length) = (body.shape(before)[axis].as_symbol()?, results.types[position].shape[axis].as_symbol()?);

        let is_private =
            uses.readers(after).len() == 0 && body.outputs().iter().filter(|port| port.value == after).count() == 1;
        let mut is_measured = uses.live_nodes().filter(|(_, node)| mentions(node, grown)).count() > 1;
        body.checks().iter().for_each(|check| check.for_each_symbol(&mut |symbol| is_measured |= symbol == grown));
        let lengths =
            results.types.iter().flat_map(|ty| &ty.shape).filter(|dim| dim.any_symbol(|other| other == length));
        let is_own_length = lengths.count() == 1 && results.defines.contains(length);
        let across = |shape: &[Dim]| [&shape[..axis], &shape[axis + 1..]].concat();
        let shapes = [graph.shape(node.inputs[2 + position]), &results.types[position].shape];
        let is_even = shapes.iter().all(|shape| across(shape) == across(body.shape(part)))
            && !body.shape(part).iter().any(|dim| dim.any_symbol(|symbol| !is_steady(symbol)));
        (first == before && is_private && !is_measured && is_own_length && is_even).then(|| Accumulator {
            position,
            axis,
            concat,
            length: length.clone(),
        })
    };
    (0..*carried).filter_map(find).collect()
}

/// A copy of `graph`, where `visit` says whether it has put something in a node's place.
fn copy(
    graph: &Graph,
    options: &Options,
    mut visit: impl FnMut(&mut Pass<'_>, &Node) -> Result<bool>,
) -> Result<Graph> {
    let uses = Uses::new(graph);
    let mut pass = Pass::start(graph, &uses, &[], options);
    graph.checks().iter().for_each(|check| pass.graph.add_check(check.clone()));
    pass.run(&mut |pass, node| if visit(pass, node)? { Ok(()) } else { pass.copy_as(node, node.op.clone()) })
}

pub fn stack_accumulators(graph: Graph, options: &Options) -> Result<Graph> {
    if graph.nodes().all(|node| accumulators(&graph, node).is_empty()) {
        return Ok(graph);
    }
    copy(&graph, options, |pass, node| {
        let (found, Op::Loop { body, carried, results }) = (accumulators(&graph, node), &node.op) else {
            return Ok(false);
        };
        if found.is_empty() {
            return Ok(false);
        }
        // Each accumulator keeps its place, but stays empty.
        let mut parts = vec![None; found.len()];
        let mut new_body = copy(body, options, |pass, node| {
            let Some(at) = found.iter().position(|found| std::ptr::eq(found.concat, node)) else { return Ok(false) };
            parts[at] = Some(pass.moved(node.inputs[1])?);
            pass.moved(node.inputs[0]).map(|empty| pass.replace(node.output(), empty)).map(|()| true)
        })?;
        parts.into_iter().flatten().for_each(|part| new_body.output("", part));

        let (Results { mut types, mut defines }, trips) = (results.clone(), pass.graph.fresh_count());
        let (mut inputs, initial) = (pass.inputs(node)?, pass.inputs(node)?.split_off(2));
        for &Accumulator { position, axis, concat, ref length } in &found {
            inputs[2 + position] =
                pass.emit(Op::Slice { axis, start: Dim::ZERO, len: Dim::ZERO, step: 1 }, &[initial[position]])?;
            types[position].shape[axis] = Dim::ZERO;
            let part = body.ty(concat.inputs[1]);
            types.push(part.with_shape([&[trips.clone().into()], &part.shape[..]].concat()));
            defines.retain(|symbol| symbol != length);
        }
        defines.push(trips);
        let op = Op::Loop { body: new_body.into(), carried: *carried, results: Results { types, defines } };
        let mut outputs: Vec<_> = pass.add(op, &inputs)?.outputs().collect();
        for (found, stack) in found.iter().zip(outputs.split_off(results.types.len())) {
            outputs[found.position] = found.join(pass, initial[found.position], stack)?;
        }
        node.outputs().zip(outputs).for_each(|(old, new)| pass.replace(old, new));
        Ok(true)
    })
}

impl Accumulator<'_> {
    /// The `initial` value followed by the parts that the loop has stacked. It defines the length that the loop did.
    fn join(&self, pass: &mut Pass<'_>, initial: Value, stack: Value) -> Result<Value> {
        let (axis, mut shape) = (self.axis, pass.shape(stack));
        let order: Vec<_> = (1..=axis).chain([0]).chain(axis + 1..shape.len()).collect();
        let trips = shape.remove(0);
        shape[axis] = &shape[axis] * &trips;
        let parts = pass.transpose(stack, &order).and_then(|stack| pass.reshape(stack, &shape))?;
        let whole = pass.emit(Op::Concat(axis), &[initial, parts])?;
        let mut shape = pass.shape(whole);
        let length =
            pass.emit(Op::Sizes(vec![std::mem::replace(&mut shape[axis], self.length.clone().into())]), &[])?;
        pass.add(Op::ReadSizes(vec![self.length.clone()]), &[length])?;
        pass.reshape(whole, &shape)
    }
}
