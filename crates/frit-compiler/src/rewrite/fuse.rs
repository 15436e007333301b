//! Elementwise fusion: joins neighboring maps into one, so that the values between them never reach memory.

use frit_ir::{ExprBuilder, Graph, Node, Op, Reg, Result, Value};
use rustc_hash::FxHashMap;

use super::anchors::Anchors;
use super::rewriter::{Pass, rebuild};
use crate::Options;
use crate::analysis::{FusionKind, FusionPlanner, Obstacle, Opportunity, Work};
use crate::uses::Uses;

/// The most maps of several operands in one region, which bounds the registers and the operands that a kernel needs.
const MAX_MEMBERS: usize = 32;

/// The most maps of any kind. One of a single operand needs no more of either. A quantization is a chain of them.
const MAX_CHAINED: usize = 128;

/// For each map that ends a region of several, the region's maps from last to first.
///
/// A map joins a region when all its readers are in it and it has the region's shape, so nothing is computed twice.
fn regions<'a>(graph: &'a Graph, planner: &FusionPlanner) -> FxHashMap<Value, Vec<&'a Node>> {
    let uses = Uses::new(graph);
    let anchors = Anchors::new(graph, &uses);
    let mut root_of: Vec<Option<Value>> = vec![None; graph.nodes().len()];
    let mut regions: FxHashMap<Value, Vec<&Node>> = FxHashMap::default();
    for (position, node) in uses.live_nodes().rev().filter(|(_, node)| matches!(node.op, Op::Map(_))) {
        let value = node.output();
        let mut readers = uses.readers(value);
        let first = readers.clone().find_map(|(position, reader)| Some((root_of[position]?, reader)));
        let joined = first.filter(|&(root, reader)| {
            let is_private = !uses.is_output(value) && readers.all(|(position, _)| root_of[position] == Some(root));
            let joining = regions[&root].iter().filter(|member| member.inputs.len() > 1).count();
            let has_room = joining < MAX_MEMBERS && regions[&root].len() < MAX_CHAINED;
            let is_repeated = graph.shape(value) != graph.shape(root);
            // Work on constants is done once, whatever becomes of it.
            if graph.is_constant(value) {
                return graph.is_constant(root) && is_private && has_room && !is_repeated;
            }
            let opportunity = Opportunity::new(
                FusionKind::Elementwise,
                "join in one loop",
                [node, reader],
                Work::storing(graph.ty(value)),
            )
            .unless(!is_private, Obstacle::SharedValue)
            .unless(is_repeated, Obstacle::Recomputation)
            .unless(anchors.stays_behind(value, &regions[&root]), Obstacle::OtherOperandChosen)
            .unless(!has_room, Obstacle::RegionTooLarge);
            planner.decide(opportunity)
        });
        let joined = joined.map(|(root, _)| root);
        root_of[position] = joined.or(Some(value));
        regions.entry(joined.unwrap_or(value)).or_default().push(node);
    }
    regions.retain(|_, members| members.len() > 1);
    regions
}

pub fn fuse_maps(graph: &Graph, options: &Options, planner: &FusionPlanner) -> Result<Graph> {
    let regions = regions(graph, planner);
    rebuild(graph, &[], options, |pass, node| {
        let members = node.outputs().next().and_then(|root| regions.get(&root));
        members.map(|members| fuse(pass, members)).transpose()
    })
}

fn fuse(pass: &mut Pass<'_>, members: &[&Node]) -> Result<Value> {
    let mut builder = ExprBuilder::default();
    let mut regs: FxHashMap<Value, Reg> = FxHashMap::default();
    let mut operands = Vec::new();
    for member in members.iter().rev() {
        let Op::Map(expr) = &member.op else { continue };
        for &input in &member.inputs {
            regs.entry(input).or_insert_with(|| {
                operands.push(input);
                builder.arg(operands.len() - 1, pass.old.dtype(input))
            });
        }
        let args: Vec<_> = member.inputs.iter().map(|input| regs[input]).collect();
        regs.insert(member.output(), builder.inline(expr, &args)?);
    }
    let operands: Vec<_> = operands.into_iter().map(|operand| pass.moved(operand)).collect::<Result<_>>()?;
    pass.credit(members.iter().rev().copied());
    pass.emit(Op::Map(builder.finish(regs[&members[0].output()])), &operands)
}
