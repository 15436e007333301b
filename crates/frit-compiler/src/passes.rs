//! The compiler's passes, as one named list. Running only the first few shows what each has done, which is how
//! `frit verify` finds a faulty one. See "The passes" in `docs/architecture.md`.

use std::cell::OnceCell;
use std::sync::Arc;

use frit_ir::{DType, Graph, Result, bail};

use crate::analysis::FusionPlanner;
use crate::lower::{Constants, lower};
use crate::state::{CachePlan, FedBack};
use crate::{Options, Precision, Program, Target, precision, rewrite, weight_layout};

/// Every pass, in order.
pub const PASSES: &[Pass] = &[
    Pass::always("unify-sizes", rewrite::unify_sizes),
    Pass::always("loop-accumulators", rewrite::loop_accumulators),
    Pass::always("upcast", rewrite::upcast),
    // Patterns are matched before views move, while they are still as exporters spell them.
    Pass::fusing("idioms", rewrite::idioms),
    Pass::fusing("message-passing", rewrite::message_passing),
    Pass::fusing("attention", rewrite::attention),
    Pass::fusing("rotary", rewrite::rotary),
    Pass::fusing("pool-first", rewrite::pool_first),
    Pass::fusing("quantized-matmul", rewrite::quantized_matmul),
    Pass::fusing("fp8-matmul", rewrite::fp8_matmul),
    Pass::fusing("gates", rewrite::gates),
    Pass::fusing("subpixel", rewrite::subpixel),
    Pass::fusing("slice-pushdown", rewrite::slice_pushdown),
    Pass::always("layout", rewrite::layout),
    Pass::fusing("concat-sharing", rewrite::concat_sharing),
    Pass::fusing("spmm-order", rewrite::spmm_order),
    Pass::fusing("scale-folding", rewrite::scale_folding),
    Pass::fusing("matmul-chains", rewrite::matmul_chains),
    Pass::fusing("horizontal-fusion", rewrite::horizontal_fusion),
    Pass::fusing("linear-fusion", rewrite::linear_fusion),
    Pass::always("kv-cache", rewrite::kv_cache),
    Pass::fusing("key-ranges", rewrite::key_ranges),
    Pass::fusing("elementwise-fusion", rewrite::elementwise_fusion),
    Pass::fusing("spmm-matmul-fusion", rewrite::spmm_matmul_fusion),
    Pass::fusing("layer-fusion", rewrite::layer_fusion),
    Pass { name: "lowering", action: Action::Lower },
    Pass { name: "mixed-precision", action: Action::Refine(precision::mix) },
    Pass { name: "weight-layout", action: Action::Refine(weight_layout::transpose_weights) },
];

/// One stage of compiling.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    /// What logs, errors and the manual call it.
    pub name: &'static str,
    /// What it does.
    pub action: Action,
}

/// Gives a graph with the same inputs and outputs.
pub type Rewrite = fn(Graph, &Compilation<'_>) -> Result<Graph>;

/// What a [`Pass`] does.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Rewrites the graph.
    Rewrite(Rewrite),
    /// Rewrites the graph, unless [`Options::fusion`] is off.
    Fuse(Rewrite),
    /// Turns the graph into a program.
    Lower,
    /// Changes the program.
    Refine(fn(&mut Program, &Compilation<'_>) -> Result<()>),
}

impl Pass {
    const fn always(name: &'static str, rewrite: Rewrite) -> Self {
        Self { name, action: Action::Rewrite(rewrite) }
    }

    const fn fusing(name: &'static str, rewrite: Rewrite) -> Self {
        Self { name, action: Action::Fuse(rewrite) }
    }
}

/// A model between two passes.
#[derive(Clone, Debug)]
pub enum Ir {
    /// Before lowering.
    Graph(Graph),
    /// After it.
    Program(Program),
}

/// What the passes over one graph share.
pub struct Compilation<'a> {
    pub(crate) target: &'a dyn Target,
    pub(crate) options: &'a Options,
    pub(crate) planner: FusionPlanner,
    /// Whether the graph is a branch or the body of a loop.
    pub(crate) is_subgraph: bool,
    /// See [`precision::operand_type`]. It is noted before any pass changes a type.
    pub(crate) operand_type: Option<DType>,
    /// The state of the session that will run the program.
    pub(crate) fed_back: &'a [FedBack],
    /// What the KV cache pass has made of that.
    pub(crate) cache_plan: OnceCell<Arc<CachePlan>>,
    pub(crate) constants: Constants,
}

impl<'a> Compilation<'a> {
    pub(crate) fn new(graph: &Graph, target: &'a dyn Target, options: &'a Options, fed_back: &'a [FedBack]) -> Self {
        let (planner, operand_type) = (FusionPlanner::default(), precision::operand_type(graph));
        let (cache_plan, constants) = (OnceCell::new(), Constants::Folded);
        Self { target, options, planner, is_subgraph: false, operand_type, fed_back, cache_plan, constants }
    }

    pub(crate) fn of_subgraph(
        graph: &Graph,
        target: &'a dyn Target,
        options: &'a Options,
        constants: Constants,
    ) -> Self {
        Self { is_subgraph: true, constants, ..Self::new(graph, target, options, &[]) }
    }

    /// Whether `f32` values may end up stored as `f16`, and so can't be scaled far down.
    pub(crate) fn may_store_f16(&self) -> bool {
        self.target.precision() == Precision::F16 || self.operand_type == Some(DType::F16)
    }

    /// Runs the passes that the options list.
    pub(crate) fn run(&self, graph: &Graph) -> Result<Ir> {
        let mut ir = Ir::Graph(graph.clone());
        for &Pass { name, action } in self.options.passes {
            ir = match (action, ir) {
                (Action::Fuse(_), ir) if !self.options.fusion => ir,
                (Action::Rewrite(rewrite) | Action::Fuse(rewrite), Ir::Graph(graph)) => {
                    Ir::Graph(rewrite(graph, self)?)
                }
                (Action::Lower, Ir::Graph(graph)) => {
                    tracing::trace!("optimized graph:\n{graph}");
                    Ir::Program(lower(&graph, self)?)
                }
                (Action::Refine(refine), Ir::Program(mut program)) => {
                    refine(&mut program, self)?;
                    Ir::Program(program)
                }
                _ => bail!(Internal, "the pass {name} is on the wrong side of lowering"),
            };
        }
        match ir {
            // Lowering would have taken each subgraph through the passes.
            Ir::Graph(graph) => {
                let run = |inner: &Graph| match Self::of_subgraph(inner, self.target, self.options, self.constants)
                    .run(inner)?
                {
                    Ir::Graph(inner) => Ok(inner),
                    Ir::Program(_) => bail!(Internal, "only a subgraph was lowered"),
                };
                rewrite::map_subgraphs(graph, self.options, &run).map(Ir::Graph)
            }
            program => Ok(program),
        }
    }

    /// As [`Self::run`], where the passes must include lowering.
    pub(crate) fn compile(&self, graph: &Graph) -> Result<Program> {
        match self.run(graph)? {
            Ir::Program(program) => Ok(program),
            Ir::Graph(_) => bail!(Internal, "the passes stop before lowering"),
        }
    }
}
