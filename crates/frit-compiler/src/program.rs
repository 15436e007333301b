//! A compiled graph: steps in order, over buffers whose sizes are still symbolic.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use frit_ir::{Check, DType, Dim, Expr, Op, TensorType};

use crate::analysis::Opportunity;
use crate::state::CachePlan;
use crate::{Precision, View, Weight};

/// A position in [`Program::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BufferId(pub usize);

/// Who provides a buffer's memory.
#[derive(Clone, Debug)]
pub enum Home {
    /// The caller, as the input at this position.
    Input(usize),
    /// The caller, as the output at this position.
    Output(usize),
    /// The back end, once for all runs.
    Weight(Weight),
    /// The session's arena, for as long as steps use it.
    Arena,
}

/// A run of elements that views point into.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// The type of the elements. Mixed precision may store in 16 bits what views show as `f32`.
    pub dtype: DType,
    /// Their number.
    pub count: Dim,
    /// Who provides the memory.
    pub home: Home,
    /// The first segment in which its size is known.
    pub segment: usize,
}

/// An input or an output of a program. Its buffer is dense.
#[derive(Clone, Debug)]
pub struct Terminal {
    /// What callers know it by.
    pub name: Arc<str>,
    /// Its type. An input's shape gives symbols their values.
    pub ty: TensorType,
    /// Its buffer.
    pub buffer: BufferId,
}

/// Elementwise work on a step's result, before that is stored.
#[derive(Clone, Debug)]
pub struct Epilogue {
    /// Argument 0 is the result, and argument `i + 1` is operand `i`.
    pub expr: Expr,
    /// Each has the result's shape.
    pub operands: Vec<View>,
}

/// One kernel, or one piece of work for the host.
#[derive(Clone, Debug)]
pub struct Step {
    /// Never an input, a constant, a view or a concatenation. A copy is a [`Op::Map`] that changes nothing.
    pub op: Op,
    /// What the operator reads. Those of a map have the output's shape; other operators broadcast axes of length 1.
    pub inputs: Vec<View>,
    /// What happens to its one result.
    pub epilogue: Option<Epilogue>,
    /// Where its results go.
    pub outputs: Vec<View>,
    /// An input that nothing reads later, and whose memory the output takes over. Both have the same layout.
    pub overwrites: Option<usize>,
    /// The operator's subgraphs, compiled.
    pub subprograms: Vec<Program>,
    /// The nodes of the model that it computes.
    pub origins: Vec<Arc<str>>,
}

impl Step {
    /// A step with no epilogue.
    pub fn new(op: Op, inputs: Vec<View>, outputs: Vec<View>) -> Self {
        Self { op, inputs, epilogue: None, outputs, overwrites: None, subprograms: Vec::new(), origins: Vec::new() }
    }

    /// The inputs, then the epilogue's operands.
    pub fn reads(&self) -> impl Iterator<Item = &View> {
        self.inputs.iter().chain(self.epilogue.iter().flat_map(|epilogue| &epilogue.operands))
    }

    /// The inputs, the epilogue's operands, then the outputs.
    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.reads().chain(&self.outputs)
    }

    /// The same, to change.
    pub fn views_mut(&mut self) -> impl Iterator<Item = &mut View> {
        let operands = self.epilogue.iter_mut().flat_map(|epilogue| &mut epilogue.operands);
        self.inputs.iter_mut().chain(operands).chain(&mut self.outputs)
    }

    /// What to call it in a message.
    pub fn label(&self) -> &str {
        self.origins.first().map_or(self.op.name(), |origin| origin)
    }

    /// The operator with its settings and its epilogue, as text.
    pub fn summary(&self) -> String {
        match (&self.op, &self.epilogue) {
            (Op::Map(expr), _) if *expr == Expr::identity(expr.dtype()) => "copy".to_owned(),
            (op, None) => op.to_string(),
            (op, Some(epilogue)) => format!("{op} then {{{}}}", epilogue.expr),
        }
    }
}

/// What a back end runs. One program serves all sizes.
///
/// Its steps fall into *segments*. Each but the last ends with a step that defines symbols, so the sizes of a segment's
/// steps are known when it starts, and those of its last step's outputs when the next one does.
#[derive(Clone, Debug, Default)]
pub struct Program {
    /// The inputs, in the graph's order.
    pub inputs: Vec<Terminal>,
    /// The outputs, in the graph's order.
    pub outputs: Vec<Terminal>,
    /// If some outputs are state that is updated in place, how the inputs and outputs differ from the model's.
    pub cache_plan: Option<Arc<CachePlan>>,
    /// All memory that the steps touch.
    pub buffers: Vec<Buffer>,
    /// The steps, in order.
    pub steps: Vec<Step>,
    /// The steps of each segment. There is at least one.
    pub segments: Vec<Range<usize>>,
    /// For each segment, what must hold before it starts.
    pub checks: Vec<Vec<Check>>,
    /// What matmuls, convolutions and attention may round their operands to.
    pub precision: Precision,
    /// What could be fused, and whether it was.
    pub fusions: Vec<Opportunity>,
}

impl Program {
    /// The buffer that `view` points into.
    pub fn buffer(&self, view: &View) -> &Buffer {
        &self.buffers[view.buffer.0]
    }

    /// The weight that `view` points into, if it does.
    pub fn weight(&self, view: &View) -> Option<&Weight> {
        if let Home::Weight(weight) = &self.buffer(view).home { Some(weight) } else { None }
    }
}

impl fmt::Display for BufferId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}", self.0)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = |view: &View| match self.buffer(view).home {
            Home::Input(_) => format!("input{view}"),
            Home::Output(_) => format!("output{view}"),
            Home::Weight(_) => format!("weight{view}"),
            Home::Arena => view.to_string(),
        };
        for step in &self.steps {
            let outputs: Vec<_> = step.outputs.iter().map(named).collect();
            let reads: Vec<_> = step.reads().map(named).collect();
            let in_place = if step.overwrites.is_some() { " in place" } else { "" };
            writeln!(f, "{} = {} ({}){in_place}", outputs.join(", "), step.summary(), reads.join(", "))?;
        }
        Ok(())
    }
}
