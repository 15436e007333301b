//! From an optimized graph to steps: views become strides, and maps after a matmul become its epilogue.

mod epilogues;
mod finish;
mod place;

use frit_ir::{Expr, Graph, Node, Op, Result, Symbol, TensorType, Value, error};
use rustc_hash::FxHashSet;

use crate::uses::Uses;
use crate::{BufferId, Compilation, Epilogue, Options, Program, Step, Target, View};

/// What becomes of the nodes that depend on constants alone.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Constants {
    /// They make up weights.
    Folded,
    /// They are steps, in the program that computes a weight.
    Computed,
}

/// A buffer that may turn out not to be needed, so that a lazy constant is not worked out yet.
struct Draft {
    ty: TensorType,
    source: Source,
}

#[derive(Clone, Copy)]
enum Source {
    Input(usize),
    Output(usize),
    Constant(Value),
    Arena,
}

struct Lowering<'a> {
    graph: &'a Graph,
    uses: Uses<'a>,
    target: &'a dyn Target,
    options: &'a Options,
    constants: Constants,
    /// For each map that is an epilogue, the position of the operand that it follows.
    anchors: Vec<Option<usize>>,
    drafts: Vec<Draft>,
    /// Where each value would best be written.
    wishes: Vec<Option<place::Wish>>,
    /// Where each value is.
    views: Vec<Option<View>>,
    /// The symbols that steps still to come define.
    undefined: FxHashSet<Symbol>,
    steps: Vec<Step>,
}

pub(crate) fn lower(graph: &Graph, c: &Compilation<'_>) -> Result<Program> {
    let &Compilation { target, options, ref planner, constants, .. } = c;
    let uses = Uses::new(graph);
    let anchors = if options.fusion { epilogues::choose(graph, &uses, target, planner, constants) } else { Vec::new() };
    let undefined = graph.nodes().flat_map(|node| node.op.defines()).cloned().collect();
    let (wishes, views) = (vec![None; graph.value_count()], vec![None; graph.value_count()]);
    let (drafts, steps) = (Vec::new(), Vec::new());
    let mut lowering =
        Lowering { graph, uses, target, options, constants, anchors, drafts, wishes, views, undefined, steps };

    // The last inputs are the caches, which lie in their outputs from the start.
    let cache_plan = c.cache_plan.get().cloned();
    let in_place: Vec<_> = cache_plan.iter().flat_map(|plan| plan.state_outputs()).collect();
    let (inputs, caches) = graph.inputs().split_at(graph.inputs().len() - in_place.len());
    for (position, port) in inputs.iter().enumerate() {
        lowering.views[port.value.index()] = Some(lowering.draft(port.value, Source::Input(position)));
    }
    let outputs = graph.outputs().iter().enumerate();
    let outputs: Vec<_> =
        outputs.map(|(position, port)| lowering.draft(port.value, Source::Output(position))).collect();
    for (port, output) in caches.iter().zip(in_place) {
        lowering.views[port.value.index()] = Some(outputs[output].clone());
    }
    lowering.place(&outputs);
    for (_, node) in lowering.uses.live_nodes().collect::<Vec<_>>() {
        lowering.node(node)?;
    }
    for (port, view) in graph.outputs().iter().zip(outputs) {
        lowering.copy(port.value, view)?;
    }
    Ok(Program { cache_plan, fusions: planner.finish(), ..lowering.finish(inputs) })
}

impl<'a> Lowering<'a> {
    /// A new dense buffer for `value`.
    fn draft(&mut self, value: Value, source: Source) -> View {
        let ty = self.graph.ty(value);
        self.drafts.push(Draft { ty: ty.clone(), source });
        View::dense(BufferId(self.drafts.len() - 1), ty)
    }

    fn view(&self, value: Value) -> Result<&View> {
        self.views[value.index()].as_ref().ok_or_else(|| error!(Internal, "{value} is read before it is computed"))
    }

    fn is_weight(&self, value: Value) -> bool {
        match self.constants {
            Constants::Folded => self.graph.is_constant(value),
            Constants::Computed => self.graph.as_constant(value).is_some(),
        }
    }

    fn node(&mut self, node: &'a Node) -> Result<()> {
        if node.op.is_view() {
            let (input, output) = (node.inputs[0], node.output());
            let view = match self.granted_view(node).or(self.view(input)?.apply(&node.op)) {
                Some(view) => view,
                None if self.is_weight(output) => self.draft(output, Source::Constant(output)),
                None => self.reshape_by_copy(input, output)?,
            };
            self.views[output.index()] = Some(view);
            return Ok(());
        }
        match &node.op {
            Op::Input(_) => {}
            _ if node.outputs().any(|output| self.is_weight(output)) => {
                for output in node.outputs() {
                    self.views[output.index()] = Some(self.draft(output, Source::Constant(output)));
                }
            }
            &Op::Concat(axis) => {
                let whole = self.destination(node.output(), |_| true);
                for (part, view) in place::parts(self.graph, node, axis, &whole) {
                    self.copy(part, view)?;
                }
                self.views[node.output().index()] = Some(whole);
            }
            Op::Map(expr) => match self.anchor(node) {
                Some(position) => self.step_with_epilogue(node, expr, position)?,
                None => self.step(node, node, None)?,
            },
            // The map that reads it will take it along.
            _ if self.is_anchor(node) => {}
            _ => self.step(node, node, None)?,
        }
        Ok(())
    }

    /// The position of the operand that `map` is the epilogue of.
    fn anchor(&self, map: &Node) -> Option<usize> {
        *self.anchors.get(self.graph.position(map.outputs().next()?))?
    }

    fn is_anchor(&self, node: &Node) -> bool {
        let taken =
            |value| self.uses.only_reader(value).and_then(|map| Some(map.inputs[self.anchor(map)?])) == Some(value);
        node.outputs().any(taken)
    }

    fn step_with_epilogue(&mut self, map: &'a Node, expr: &Expr, anchor: usize) -> Result<()> {
        let result = map.inputs[anchor];
        let mut order = vec![result];
        order.extend(map.inputs.iter().filter(|&&operand| operand != result));
        let dtypes: Vec<_> = order.iter().map(|&operand| self.graph.dtype(operand)).collect();
        let expr = Expr::build(&dtypes, |builder, args| {
            let moved = |operand| order.iter().position(|other| other == operand).map(|position| args[position]);
            builder.inline(expr, &map.inputs.iter().filter_map(moved).collect::<Vec<_>>())
        })?;
        let operands = order[1..].iter().map(|&operand| self.operand(operand, result)).collect::<Result<_>>()?;
        self.step(self.graph.producer(result), map, Some(Epilogue { expr, operands }))
    }

    /// The view of an elementwise operand, in the shape of `result`.
    fn operand(&self, operand: Value, result: Value) -> Result<View> {
        // Any length but the number 1 is checked to be the result's, however it is spelled.
        Ok(View { shape: self.graph.shape(result).to_vec(), ..self.view(operand)?.clone() })
    }

    /// Adds the step that runs `node`, and gives the outputs of `last`.
    fn step(&mut self, node: &Node, last: &Node, epilogue: Option<Epilogue>) -> Result<()> {
        let inputs = node.inputs.iter().enumerate().map(|(position, &input)| match node.op {
            Op::Map(_) => self.operand(input, node.output()),
            _ => self.readable(&node.op, position, input),
        });
        let inputs = inputs.collect::<Result<_>>()?;
        node.op.defines().iter().for_each(|symbol| _ = self.undefined.remove(symbol));
        let target = self.target;
        let outputs: Vec<_> =
            last.outputs().map(|value| self.destination(value, |view| target.writes(&node.op, view))).collect();
        last.outputs().zip(&outputs).for_each(|(value, view)| self.views[value.index()] = Some(view.clone()));

        let compile = |graph| Compilation::of_subgraph(graph, target, self.options, self.constants).compile(graph);
        let subprograms = node.op.subgraphs().map(compile).collect::<Result<_>>()?;
        let mut origins: Vec<_> = [node, last].iter().filter_map(|node| node.origin.clone()).collect();
        origins.dedup();
        self.steps.push(Step { epilogue, subprograms, origins, ..Step::new(node.op.clone(), inputs, outputs) });
        Ok(())
    }

    /// A view of `value` that `op` can read, which is of a dense copy if need be.
    fn readable(&mut self, op: &Op, position: usize, value: Value) -> Result<View> {
        let view = self.view(value)?;
        let is_weight = matches!(self.drafts[view.buffer.0].source, Source::Constant(_));
        if self.target.reads(op, position, view, is_weight) {
            return Ok(view.clone());
        }
        let dense = self.draft(value, if self.is_weight(value) { Source::Constant(value) } else { Source::Arena });
        if !self.is_weight(value) {
            self.copy(value, dense.clone())?;
        }
        // Later readers share the copy.
        self.views[value.index()] = Some(dense.clone());
        Ok(dense)
    }

    /// Copies `input` to where it can be seen in the shape of `output`, and gives that view.
    fn reshape_by_copy(&mut self, input: Value, output: Value) -> Result<View> {
        let shape = self.graph.shape(input);
        let reshaped = self.destination(output, |view| view.reshape(shape).is_some());
        let dense = || View::dense(reshaped.buffer, self.graph.ty(input));
        self.copy(input, reshaped.reshape(shape).unwrap_or_else(dense))?;
        Ok(reshaped)
    }

    /// Makes sure that `to` holds `value`.
    fn copy(&mut self, value: Value, to: View) -> Result<()> {
        let from = View { shape: to.shape.clone(), ..self.view(value)?.clone() };
        if from != to {
            let origins = self.graph.producer(value).origin.iter().cloned().collect();
            self.steps.push(Step { origins, ..Step::new(Op::Map(Expr::identity(to.dtype)), vec![from], vec![to]) });
        }
        Ok(())
    }
}
