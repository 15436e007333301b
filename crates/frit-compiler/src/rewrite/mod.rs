//! Graph rewrites. Each pass builds a new graph from the live nodes of the old one, in time linear in its size.
//!
//! There are two kinds. A *rule* looks at a node as it is added and at the producers of its inputs, and may give
//! something else in its place. A *pattern* looks at the old graph, where it can see who else reads a value.

mod anchors;
mod attention;
mod bytes;
mod chains;
mod concat;
mod elementwise;
mod fuse;
mod idioms;
mod layers;
mod layout;
mod legality;
mod narrow;
mod pools;
mod products;
mod qdq_weights;
mod range;
mod rewriter;
mod sizes;
mod sparse;
#[cfg(test)]
mod tests;
mod views;
mod widen;

use frit_ir::{Graph, Op, Result};

use crate::analysis::Planner;
use crate::{Options, Target};
use rewriter::{Rule, rebuild};
pub(crate) use sizes::unify_sizes;
pub(crate) use widen::factor_type;
pub use widen::widened;

/// The rules that every pass applies.
const TIDY: &[Rule] = &[rewriter::fold_small_constants, views::simplify, elementwise::simplify];

/// Rewrites `graph` to one that computes the same outputs faster.
pub fn optimize(graph: &Graph, target: &dyn Target, options: &Options, planner: &Planner) -> Result<Graph> {
    let sparse = sparse::Sparse { target, options, planner };
    let rules_only = |graph: &Graph, rules: &[Rule]| rebuild(graph, rules, options, |_, _| Ok(None));
    let mut graph = widen::widen(graph, target, options)?;
    if options.fusion {
        // Patterns are matched on maps of one instruction, and before views move, while they are as exporters spell them.
        graph = rules_only(
            &graph,
            &[elementwise::split, elementwise::identities, idioms::activation, idioms::normalization],
        )?;
        graph = sparse.recognize(graph)?;
        graph = attention::fuse_attention(&graph, options, planner)?;
        if pools::has_pooled_product(&graph) {
            graph = pools::pool_first(&graph, options, planner)?;
        }
        let has_bytes = |node: &frit_ir::Node| {
            node.outputs().any(|value| graph.dtype(value).bits() <= 8 && graph.dtype(value).is_integer())
        };
        if graph.nodes().any(has_bytes) {
            if target.multiplies_bytes() {
                if graph.nodes().any(|node| matches!(node.op, Op::Conv { .. })) {
                    graph = rules_only(&graph, &[layout::flatten_convolutions])?;
                }
                graph = bytes::multiply_bytes(&graph, options, planner)?;
            } else {
                graph = qdq_weights::keep_weight_only_quantized(&graph, options)?;
            }
        }
        graph = narrow::narrow_to_slices(graph, options)?;
    }
    graph = rules_only(
        &graph,
        &[
            attention::unmerge_heads,
            pools::widen_codes,
            layout::outer_products,
            layout::flatten_products,
            layout::sink_views,
        ],
    )?;
    if options.fusion {
        if concat::has_many_parts(&graph) {
            graph = concat::share_parts(&graph, options)?;
        }
        graph = sparse.reorder(graph)?;
        graph = products::fold_channel_scales(&graph, options, planner)?;
        if chains::has_chain(&graph) {
            graph = chains::collapse(&graph, options, planner)?;
        }
        graph = products::merge_siblings(&graph, options, planner)?;
        graph = sparse.join(fuse::fuse_maps(&graph, options, planner)?)?;
        graph = layers::join(graph, target, options, planner)?;
    }
    tracing::trace!("optimised graph:\n{graph}");
    Ok(graph)
}
