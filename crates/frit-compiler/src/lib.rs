//! Frit's compiler: from a graph to a [`Program`] of fused steps over planned memory.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

#![forbid(unsafe_code)]

pub mod analysis;
mod backend;
mod cost;
mod dedup;
mod lower;
mod lru;
mod passes;
pub mod plan;
mod precision;
mod program;
mod regroup;
mod report;
pub mod rewrite;
mod running;
pub mod state;
mod uses;
mod verify;
mod view;
mod weight;
mod weight_layout;
mod weight_store;

use frit_ir::{Graph, Limits, Result};

pub use backend::{Backend, DeviceTensor, Executable, Inputs, Operand, Operands, Runner, Stored, Target, TensorRef};
pub use lru::Lru;
pub use passes::{Action, Compilation, Ir, PASSES, Pass, Rewrite};
pub use precision::Precision;
pub use program::{Buffer, BufferId, Epilogue, Home, Program, Step, Terminal};
pub use report::{BufferReport, Engine, Report, Role, StepReport, median_times};
pub use running::Placement;
pub use view::View;
pub use weight::Weight;
pub use weight_layout::NARROW_GROUP;
pub use weight_store::WeightStore;

/// What the compiler may do.
#[derive(Clone, Debug)]
pub struct Options {
    /// Whether operators are fused. Without it, each runs as a step of its own.
    pub fusion: bool,
    /// Bounds the work on constants.
    pub limits: Limits,
    /// The passes to run: [`PASSES`], or the first few of them to stop early.
    pub passes: &'static [Pass],
}

impl Default for Options {
    fn default() -> Self {
        Self { fusion: true, limits: Limits::default(), passes: PASSES }
    }
}

/// Optimizes `graph` and lowers it to steps that `target` can run.
pub fn compile(graph: &Graph, target: &dyn Target, options: &Options) -> Result<Program> {
    compile_with_state(graph, target, options, &[])
}

/// As [`compile`], for a session with this state. If any of it can grow in place, the program has a
/// [`cache_plan`](Program::cache_plan), and only a [`State`](state::State) can run it.
pub fn compile_with_state(
    graph: &Graph,
    target: &dyn Target,
    options: &Options,
    fed_back: &[state::FedBack],
) -> Result<Program> {
    Compilation::new(graph, target, options, fed_back).compile(graph)
}

/// What has become of `graph` and its subgraphs after the last of the options' passes, wherever those stop.
pub fn run_passes(graph: &Graph, target: &dyn Target, options: &Options) -> Result<Ir> {
    Compilation::new(graph, target, options, &[]).run(graph)
}
