//! The fusion analysis: what the compiler could fuse or reorder, what that saves, and what it decided.

use std::fmt;

use frit_compiler::Options;
use frit_compiler::analysis::{self, Estimate, Obstacle, Opportunity};
use frit_formats::onnx::Specialization;
use frit_ir::{Limits, Sizes};

use crate::{Device, Model, Profile, Result};

/// What is fused with what.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum FusionKind {
    /// Dense products with each other: chains of constants, products that share a side, and attention.
    DenseDense,
    /// Message passing with the dense work in it and around it.
    GraphDense,
    /// The same where the messages are rows times stored values, which makes a sparse matrix's product.
    SparseDense,
    /// Elementwise work with more of it, or with the step that it follows.
    Elementwise,
}

/// The work that each run is spared, by the compiler's estimate. A negative figure is work that is added.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Saving {
    /// Arithmetic operations.
    pub flops: f64,
    /// Bytes read and written.
    pub bytes: f64,
    /// Steps.
    pub steps: f64,
    /// All three as time on a nominal machine, which is what decides.
    pub seconds: f64,
}

/// One opportunity to fuse. Its texts are for people, and may change between releases.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fusion {
    /// What is fused with what.
    pub kind: FusionKind,
    /// What is done, or would be, in a few words.
    pub action: String,
    /// The labels of the nodes that it concerns.
    pub nodes: Vec<String>,
    /// What it saves, or would.
    pub saving: Saving,
    /// Why it was not taken, or nothing if it was.
    pub declined: Option<String>,
}

impl Fusion {
    pub(crate) fn new(Opportunity { kind, action, nodes, saving, obstacle }: Opportunity<Estimate>) -> Self {
        let kind = match kind {
            analysis::FusionKind::DenseDense => FusionKind::DenseDense,
            analysis::FusionKind::GraphDense => FusionKind::GraphDense,
            analysis::FusionKind::SparseDense => FusionKind::SparseDense,
            analysis::FusionKind::Elementwise => FusionKind::Elementwise,
        };
        let saving =
            Saving { flops: saving.flops, bytes: saving.bytes, steps: saving.steps, seconds: saving.seconds() };
        let nodes = crate::explain::node_labels(&nodes);
        Self {
            kind,
            action: action.to_owned(),
            nodes,
            saving,
            declined: obstacle.map(Obstacle::reason).map(str::to_owned),
        }
    }

    /// Whether the compiled program has it.
    pub fn is_taken(&self) -> bool {
        self.declined.is_none()
    }
}

impl fmt::Display for FusionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::DenseDense => "dense-dense",
            Self::GraphDense => "graph-dense",
            Self::SparseDense => "sparse-dense",
            Self::Elementwise => "elementwise",
        })
    }
}

impl Model {
    /// Each opportunity that compiling with these settings decides on. No weight is packed, and nothing runs.
    ///
    /// Savings are estimated with 1,024 for each named size, and ten edges for each node. For those at real sizes, and
    /// for a model whose structure depends on its inputs, see [`Explanation::fusions`](crate::Explanation::fusions).
    pub fn fusions(&self, device: Device, mut profile: Profile) -> Result<Vec<Fusion>> {
        profile.threads = Some(profile.thread_count()?);
        let Some(backend) = device.backend(&profile)? else { return Ok(Vec::new()) };
        let limits = Limits { memory: profile.memory_limit, ..Limits::default() };
        let graph = self.graph(&Specialization::default(), &limits)?;
        let mut programs = vec![frit_compiler::compile(
            &graph,
            &*backend,
            &Options { fusion: profile.fusion, limits, ..Options::default() },
        )?];
        let mut fusions = Vec::new();
        while let Some(program) = programs.pop() {
            fusions.extend(program.fusions.iter().map(|opportunity| Fusion::new(opportunity.at(&Sizes::default()))));
            programs.extend(program.steps.into_iter().flat_map(|step| step.subprograms).rev());
        }
        Ok(fusions)
    }
}
