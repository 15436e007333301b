//! Frit's compiler: from a graph to a [`Program`] of fused steps over planned memory.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

#![forbid(unsafe_code)]

pub mod analysis;
mod backend;
mod cost;
mod lower;
pub mod plan;
mod precision;
mod program;
mod regroup;
mod report;
pub mod rewrite;
mod running;
mod uses;
mod view;
mod weight;

use frit_ir::{Graph, Limits, Result};

pub use backend::{Backend, Executable, Inputs, Runner, Target, TensorRef};
pub use precision::Precision;
pub use program::{Appended, Buffer, BufferId, Epilogue, Home, Program, Step, Terminal};
pub use report::{BufferReport, Engine, Report, Role, StepReport, median_times};
pub use running::Placement;
pub use view::View;
pub use weight::Weight;

/// What the compiler may do.
#[derive(Clone, Debug)]
pub struct Options {
    /// Whether operators are fused. Without it, each runs as a step of its own.
    pub fusion: bool,
    /// Bounds the work on constants.
    pub limits: Limits,
}

impl Default for Options {
    fn default() -> Self {
        Self { fusion: true, limits: Limits::default() }
    }
}

/// Optimises `graph` and lowers it to steps that `target` can run.
pub fn compile(graph: &Graph, target: &dyn Target, options: &Options) -> Result<Program> {
    compile_with_state(graph, target, options, &[])
}

/// As [`compile`], where each pair of positions is an input and the output that will feed it in the next run.
///
/// Those that can grow in place are listed in [`Program::appended`], and are passed in another way.
pub fn compile_with_state(
    graph: &Graph,
    target: &dyn Target,
    options: &Options,
    fed_back: &[(usize, usize)],
) -> Result<Program> {
    let graph = rewrite::unify_sizes(graph, options)?;
    optimize_and_lower(&graph, target, options, lower::Constants::Folded, fed_back)
}

fn optimize_and_lower(
    graph: &Graph,
    target: &dyn Target,
    options: &Options,
    constants: lower::Constants,
    fed_back: &[(usize, usize)],
) -> Result<Program> {
    let planner = analysis::Planner::default();
    let optimized = rewrite::optimize(graph, target, options, &planner)?;
    let program = lower::lower(&optimized, target, options, planner, constants, fed_back)?;
    Ok(Program { factor_type: rewrite::factor_type(graph), ..program })
}
