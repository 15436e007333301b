//! Splits a matmul whose two halves gate each other (GEGLU, SwiGLU) into a matmul for each.
//!
//! The activation and the multiplication then become epilogues, where they would have been a pass over the whole result.

use frit_ir::{Binary, DType, Dim, Graph, Node, Op, Result, Value};

use super::matmuls::per_channel;
use super::rewriter::{Pass, rebuild};
use crate::Options;
use crate::uses::Uses;

/// The matmul and its bias, if `node` is one of two halves of their result that only maps read.
fn gated<'a>(graph: &'a Graph, uses: &Uses<'_>, node: &Node) -> Option<(&'a Node, Option<Value>)> {
    let (Op::Slice { axis, len, .. }, &[whole]) = (&node.op, &node.inputs[..]) else { return None };
    let width = graph.shape(whole).last().filter(|&width| *width == len * 2 && axis + 1 == graph.rank(whole))?;
    let start = |(_, half): (usize, &Node)| match &half.op {
        Op::Slice { axis: along, start, len: own, step: 1 }
            if (along, own) == (axis, len) && !uses.is_output(half.output()) =>
        {
            uses.readers(half.output()).all(|(_, reader)| matches!(reader.op, Op::Map(_))).then(|| start.clone())
        }
        _ => None,
    };
    let starts = uses.readers(whole).map(start).collect::<Option<Vec<_>>>()?;
    (starts.len() == 2 && starts.contains(&Dim::ZERO) && starts.contains(len) && !uses.is_output(whole))
        .then_some(())?;

    let (mut source, mut bias) = (graph.producer(whole), None);
    while source.op != Op::MatMul {
        let &input = source.inputs.iter().find(|&&input| !graph.is_constant(input))?;
        (uses.only_reader(input).is_some() && graph.shape(input).last() == Some(width)).then_some(())?;
        match per_channel(graph, source, input) {
            Some((Binary::Add, constant)) if bias.is_none() => bias = Some(constant),
            _ => matches!(source.op, Op::Reshape(_)).then_some(())?,
        }
        source = graph.producer(input);
    }
    (graph.is_constant(source.inputs[1]) && graph.dtype(whole) == DType::F32).then_some((source, bias))
}

pub fn split_gates(graph: Graph, options: &Options) -> Result<Graph> {
    let uses = Uses::new(&graph);
    if uses.live_nodes().all(|(_, node)| gated(&graph, &uses, node).is_none()) {
        return Ok(graph);
    }
    rebuild(&graph, &[], options, |pass, node| {
        let (Some((product, bias)), Op::Slice { start, len, .. }) = (gated(&graph, &uses, node), &node.op) else {
            return Ok(None);
        };
        let half = |pass: &mut Pass<'_>, old: Value| {
            let slice = Op::Slice { axis: graph.rank(old) - 1, start: start.clone(), len: len.clone(), step: 1 };
            pass.moved(old).and_then(|value| pass.emit(slice, &[value]))
        };
        pass.credit([product]);
        let inputs = [pass.moved(product.inputs[0])?, half(pass, product.inputs[1])?];
        let mut result = pass.emit(Op::MatMul, &inputs)?;
        if let Some(bias) = bias {
            let shape = [vec![Dim::ONE; pass.graph.rank(result) - 1], vec![len.clone()]].concat();
            let bias = half(pass, bias).and_then(|bias| pass.reshape(bias, &shape))?;
            result = pass.binary(Binary::Add, result, bias)?;
        }
        pass.reshape(result, graph.shape(node.output())).map(Some)
    })
}
