//! Chooses the maps that run as the epilogue of a step before them.

use frit_ir::{Graph, Node, Op};

use super::Constants;
use crate::Target;
use crate::analysis::{FusionKind, FusionPlanner, Obstacle, Opportunity, Work};
use crate::uses::Uses;

/// For each node that is such a map, the position of the operand whose step takes it along.
pub(super) fn choose(
    graph: &Graph,
    uses: &Uses<'_>,
    target: &dyn Target,
    planner: &FusionPlanner,
    constants: Constants,
) -> Vec<Option<usize>> {
    let mut anchors = vec![None; graph.nodes().len()];
    for (position, map) in uses.live_nodes() {
        anchors[position] = anchor(graph, uses, target, planner, map, constants);
    }
    anchors
}

fn anchor(
    graph: &Graph,
    uses: &Uses<'_>,
    target: &dyn Target,
    planner: &FusionPlanner,
    map: &Node,
    constants: Constants,
) -> Option<usize> {
    let Op::Map(expr) = &map.op else { return None };
    let mut operands: Vec<_> = map.inputs.iter().copied().enumerate().collect();
    // The latest operand leaves least waiting in memory, so it is asked about first.
    operands.sort_by_key(|&(_, operand)| std::cmp::Reverse(operand));
    let mut chosen = None;
    for (position, operand) in operands {
        let (producer, dtype) = (graph.producer(operand), graph.dtype(operand));
        let takes = |result| target.takes_epilogue(&producer.op, dtype, result);
        if constants == Constants::Folded && graph.is_constant(operand) || !takes(expr.dtype()) && !takes(dtype) {
            continue;
        }
        let saving = Work::storing(graph.ty(operand));
        let opportunity = Opportunity::new(FusionKind::Elementwise, "run as an epilogue", [producer, map], saving)
            .unless(uses.only_reader(operand).is_none(), Obstacle::SharedValue)
            .unless(graph.shape(operand) != graph.shape(map.output()), Obstacle::Recomputation)
            .unless(!takes(expr.dtype()) || !target.runs_as_epilogue(expr), Obstacle::NoKernel)
            .unless(chosen.is_some(), Obstacle::OtherOperandChosen);
        if planner.decide(opportunity) {
            chosen = Some(position);
        }
    }
    chosen
}
