//! Attention whose memory is one matrix for each head.

use frit_ir::{Binary, DType, Dim, Graph, Result, Unary, Value, ensure};

use super::repeat;
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::attention::scaled_queries;
use frit_nn::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[Operator::many("LinearAttention", linear_attention)];

/// From `[batch, time, heads * rows * columns]` to `f32[time, batch, heads, rows, columns]`.
fn by_time(graph: &mut Graph, x: Value, heads: usize, rows: usize, role: &str) -> Result<Value> {
    let [_, _, width] = graph.axes(x, role)?;
    let columns = graph.quotient(&width, Dim::from(heads) * rows, "the last axis")?;
    let x = graph.split_axis(x, 2, &[heads.into(), rows.into(), columns])?;
    graph.move_axis(x, 1, 0).and_then(|x| graph.cast(x, DType::F32))
}

/// With each head, on axis 2, repeated next to itself until there are `heads`.
fn repeat_heads(graph: &mut Graph, x: Value, heads: usize) -> Result<Value> {
    let times = graph.quotient(&heads.into(), graph.shape(x)[2].clone(), "the number of value heads")?;
    let x = graph.unsqueeze(x, 3)?;
    let shape = graph.ty(x).with_axis(3, times).shape;
    graph.broadcast(x, &shape).and_then(|x| graph.merge_axes(x, 2..4))
}

/// Each value head has a state. Queries and keys may have fewer heads, which are shared, and queries may have more.
pub(in crate::onnx::ops) struct HeadCounts {
    pub queries: usize,
    pub keys: usize,
    pub values: usize,
}

fn linear_attention(cx: &mut Context) -> Result<Vec<Value>> {
    let (queries, keys) = (cx.required("q_num_heads")?, cx.required("kv_num_heads")?);
    let values = Some(cx.attribute_or("v_num_heads", 0usize)?).filter(|&heads| heads > 0).unwrap_or(keys);
    ensure!(values == keys || queries == keys, Invalid, "queries and values can't both have more heads than keys");
    attend_linearly(cx, HeadCounts { queries, keys, values })
}

pub(in crate::onnx::ops) fn attend_linearly(cx: &mut Context, counts: HeadCounts) -> Result<Vec<Value>> {
    let rules =
        [("gated_delta", (true, true)), ("linear", (false, false)), ("gated", (true, false)), ("delta", (false, true))];
    let (query, key, value) = (cx.input(0)?, cx.input(1)?, cx.input(2)?);
    let (past, decay, beta) = (cx.optional(3)?, cx.optional(4)?, cx.optional(5)?);
    let fits = cx.choice("update_rule", &rules)? == (decay.is_some(), beta.is_some());
    ensure!(fits, Invalid, "the gated rules and no others take a decay, and the delta rules and no others a beta");
    let (scale, keeps_states) = (cx.attribute::<f32>("scale")?.filter(|&scale| scale != 0.0), cx.wants(2));

    let g = &mut cx.graph;
    let (dtype, state_type) = (g.dtype(query), g.dtype(past.unwrap_or(query)));
    let (heads, groups) = (counts.values, counts.queries.min(counts.values));
    g.quotient(&counts.queries.into(), groups, "the number of query heads")?;
    let q = by_time(g, query, groups, counts.queries / groups, "the queries")?;
    let q = scaled_queries(g, q, scale).and_then(|q| repeat_heads(g, q, heads))?;
    let k = by_time(g, key, counts.keys, 1, "the keys").and_then(|k| repeat_heads(g, k, heads))?;
    let v = by_time(g, value, heads, 1, "the values")?;
    let retention = decay.map(|decay| {
        let logarithms = by_time(g, decay, heads, 1, "the decay").and_then(|rows| g.flip_matrices(rows))?;
        g.unary(Unary::Exp, logarithms)
    });
    let retention = retention.transpose()?;
    let rate = beta.map(|beta| {
        let [batch, time, rates] = g.axes(beta, "beta")?;
        let rates = g.reshape(beta, &[batch, time, rates, Dim::ONE, Dim::ONE])?;
        g.move_axis(rates, 1, 0).and_then(|rates| g.cast(rates, DType::F32))
    });
    let (rate, [batch, time, _]) = (rate.transpose()?, g.axes(query, "the queries")?);
    let state_shape = [batch.clone(), heads.into(), g.width(k)?, g.width(v)?];
    for operand in [k, v].into_iter().chain(retention).chain(rate) {
        g.require_equal(&g.shape(operand)[0].clone(), &time, "the inputs differ in length")?;
    }
    let state = match past {
        Some(past) => g.require_shape(past, &state_shape, "the past state").and_then(|()| g.cast(past, DType::F32))?,
        None => g.zeros(DType::F32, &state_shape)?,
    };

    let results = repeat(cx, &time, &[state], |step, state| {
        let (q, k, mut written, mut memory) = (step.current(q)?, step.current(k)?, step.current(v)?, state[0]);
        if let Some(retention) = retention {
            memory = step.current(retention).and_then(|retention| step.graph.binary(Binary::Mul, memory, retention))?;
        }
        if let Some(rate) = rate {
            let operands = [written, step.graph.matmul(k, memory)?, step.current(rate)?];
            written =
                step.graph.map(&operands, |e, args| e.sub(args[0], args[1]).and_then(|news| e.mul(news, args[2])))?;
        }
        let g = &mut step.graph;
        let operands = [memory, g.flip_matrices(k)?, written];
        let memory = g.map(&operands, |e, args| e.mul(args[1], args[2]).and_then(|outer| e.add(args[0], outer)))?;
        g.require_shape(memory, &state_shape, "the state")?;
        Ok([memory, g.matmul(q, memory)?].into_iter().chain(keeps_states.then_some(memory)).collect())
    })?;

    let g = &mut cx.graph;
    let y = g.move_axis(results[1], 0, 1).and_then(|y| g.merge_axes(y, 2..5))?;
    let mut outputs = vec![g.cast(y, dtype)?, g.cast(results[0], state_type)?];
    if let Some(&states) = results.get(2) {
        outputs.push(g.move_axis(states, 0, 1).and_then(|states| g.cast(states, state_type))?);
    }
    Ok(outputs)
}
