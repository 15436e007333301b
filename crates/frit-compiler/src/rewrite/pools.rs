//! Rewrites of pools.

use frit_ir::{DType, Graph, Node, Op, Reduction, Result, Value, Window};

use super::rewriter::{Pass, rebuild};
use crate::analysis::{FusionKind, Obstacle, Opportunity, Work};
use crate::{Compilation, Target};

/// The pointwise convolution whose result `pool` sums over windows that are fewer than its pixels.
fn pooled_matmul<'a>(graph: &'a Graph, pool: &Node) -> Option<&'a Node> {
    let Op::Pool { kind: Reduction::Sum, window, .. } = &pool.op else { return None };
    let product = graph.producer(pool.inputs[0]);
    let Op::Conv { window: own, .. } = &product.op else { return None };
    let axes = own.strides.len();
    let is_pointwise =
        *own == Window::plain(axes) && graph.shape(product.inputs[1])[1..=axes].iter().all(|taps| *taps == 1);
    let shrinks = window.strides.iter().any(|&stride| stride > 1);
    (is_pointwise && shrinks && graph.dtype(pool.output()) == DType::F32).then_some(product)
}

/// Whether `graph` has anything for [`pool_first`] to do.
pub fn has_pooled_matmul(graph: &Graph) -> bool {
    graph.nodes().any(|node| pooled_matmul(graph, node).is_some())
}

/// Both are linear, and after the pool the convolution has a fraction of the pixels.
pub fn pool_first(graph: &Graph, c: &Compilation<'_>) -> Result<Graph> {
    rebuild(graph, &[], c.options, |pass, pool| {
        let Some(product) = pooled_matmul(graph, pool) else { return Ok(None) };
        let filters = product.inputs[1];
        let work = |node: &Node| Work::flops(2.0, graph.shape(node.output()).iter().chain(graph.shape(filters).last()));
        let action = "pool before the pointwise convolution";
        let opportunity = Opportunity::new(FusionKind::DenseDense, action, [product, pool], work(product) - work(pool))
            .unless(pass.uses.only_reader(product.output()).is_none(), Obstacle::SharedValue);
        let check = || pass.legality.rounds(filters, 0).and_then(|()| pass.legality.distributes(filters));
        if !c.planner.decide_if_legal(opportunity, check) {
            return Ok(None);
        }
        let (scale, filters) = pass.with_headroom(product, c.may_store_f16())?;
        let x = pass.moved(product.inputs[0]).and_then(|x| pass.scaled(x, scale))?;
        let inputs = [pass.emit(pool.op.clone(), &[x])?, filters];
        pass.credit([product]);
        pass.emit(product.op.clone(), &inputs).map(Some)
    })
}

/// Takes the maximum of quantized codes in `f32`, which holds them exactly and which every device has a pool for.
pub fn widen_codes(pass: &mut Pass<'_>, node: &Node, target: &dyn Target) -> Result<Option<Value>> {
    let (Op::Pool { kind: Reduction::Max, .. }, &[x]) = (&node.op, &node.inputs[..]) else { return Ok(None) };
    let narrow = pass.old.dtype(x);
    if !matches!(narrow, DType::U8 | DType::I8) || target.slides_over_bytes(&node.op, pass.old.shape(x)) {
        return Ok(None);
    }
    let wide = pass.moved(x).and_then(|x| pass.cast(x, DType::F32))?;
    let pooled = pass.emit(node.op.clone(), &[wide])?;
    pass.cast(pooled, narrow).map(Some)
}
