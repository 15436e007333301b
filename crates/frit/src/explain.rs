//! What a compiled program does in one run.

use std::collections::HashSet;
use std::sync::Arc;

use frit_compiler::{Report, StepReport};

use crate::Fusion;

/// What runs a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// One of the device's kernels.
    Kernel,
    /// The host, by design: sizes, control flow and custom operators.
    Host,
    /// The reference interpreter, or the host of a GPU, for want of a kernel.
    Fallback,
}

/// One step of a run. Its texts are for people, and may change between releases.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepInfo {
    /// How many branches and loop bodies enclose it.
    pub depth: usize,
    /// The operator, with its settings and the elementwise work that follows it.
    pub operation: String,
    /// The nodes of the model that were fused into it.
    pub origins: Vec<String>,
    /// The types that it reads.
    pub inputs: Vec<String>,
    /// The types that it writes.
    pub outputs: Vec<String>,
    /// What runs it.
    pub engine: Engine,
    /// The algorithm that was chosen.
    pub kernel: String,
    /// The arithmetic operations of the plain algorithm.
    pub flops: f64,
    /// The bytes that it reads and writes, each counted once.
    pub bytes: f64,
    /// Its median time, if it was timed.
    pub seconds: Option<f64>,
}

/// The steps of one run, and the memory that it takes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The number of operators before any were fused.
    pub node_count: usize,
    /// The steps, in order.
    pub steps: Vec<StepInfo>,
    /// What could be fused, and whether it was, with the savings at this run's sizes.
    pub fusions: Vec<Fusion>,
    /// The size of the arena, which holds the intermediate results.
    pub arena_bytes: usize,
    /// The largest sum of intermediate results that are alive at once.
    pub live_bytes: usize,
    /// What kernels use beside the arena, while they run.
    pub scratch_bytes: usize,
    /// The weights, as the device holds them.
    pub weight_bytes: usize,
}

impl Explanation {
    pub(crate) fn new(node_count: usize, report: Report) -> Self {
        let Report { arena_bytes, live_bytes, scratch_bytes, weight_bytes, .. } = report;
        let steps = report.steps.into_iter().map(StepInfo::new).collect();
        let fusions = report.fusions.into_iter().map(Fusion::new).collect();
        Self { node_count, steps, fusions, arena_bytes, live_bytes, scratch_bytes, weight_bytes }
    }

    /// The steps that have no kernel on the device.
    pub fn fallbacks(&self) -> impl Iterator<Item = &StepInfo> {
        self.steps.iter().filter(|step| step.engine == Engine::Fallback)
    }
}

impl StepInfo {
    fn new(step: StepReport) -> Self {
        let StepReport { depth, operation, inputs, outputs, kernel, flops, bytes, seconds, .. } = step;
        let engine = match step.engine {
            frit_compiler::Engine::Kernel => Engine::Kernel,
            frit_compiler::Engine::Host => Engine::Host,
            frit_compiler::Engine::Fallback => Engine::Fallback,
        };
        let origins = node_labels(&step.origins);
        Self { depth, operation, origins, inputs, outputs, engine, kernel, flops, bytes, seconds }
    }
}

/// The label of each node, once. The compiler joins those of the nodes that it fuses, and quotes the names in them.
pub fn node_labels(origins: &[Arc<str>]) -> Vec<String> {
    const JOINT: &str = " + ";
    let mut labels = Vec::new();
    for origin in origins {
        let (mut start, mut is_quoted, mut is_escaped) = (0, false, false);
        for (at, character) in origin.char_indices() {
            if !is_quoted && at >= start && origin[at..].starts_with(JOINT) {
                labels.push(&origin[start..at]);
                start = at + JOINT.len();
            }
            is_quoted ^= character == '"' && !is_escaped;
            is_escaped = character == '\\' && !is_escaped;
        }
        labels.push(&origin[start..]);
    }
    let mut seen = HashSet::new();
    labels.into_iter().filter(|label| seen.insert(*label)).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fused_labels_come_apart_but_names_stay_whole() {
        let origins = [r#"Conv "a""#, r#"Conv "a" + Add "x \" + y\\" + Relu "é""#].map(Arc::from);
        assert_eq!(node_labels(&origins), [r#"Conv "a""#, r#"Add "x \" + y\\""#, r#"Relu "é""#]);
    }
}
