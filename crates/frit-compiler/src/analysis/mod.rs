//! The fusion analysis. A pass that could fuse something asks the [`FusionPlanner`], and does as it is told, so the list of
//! opportunities is the record of the decisions themselves.

mod batching;
mod work;

use std::cell::RefCell;
use std::sync::Arc;

use frit_ir::{Dim, Node, Sizes, Symbol};
use rustc_hash::FxHashMap;

pub use batching::has_independent_rows;
pub use work::Estimate;
pub(crate) use work::Work;

/// The length that is assumed for a symbol.
const ASSUMED_LENGTH: i64 = 1 << 10;
/// The entries that are assumed for each row of a sparse matrix, if their number is a symbol.
const ASSUMED_DEGREE: i64 = 10;

/// What is fused with what.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FusionKind {
    /// Dense matmuls with each other.
    DenseDense,
    /// Message passing with the dense work in it and around it.
    GraphDense,
    /// The same where the messages are rows times stored values, which makes a sparse matrix's matmul.
    SparseDense,
    /// Elementwise work with more of it, or with the step that it follows.
    Elementwise,
}

/// Why an opportunity was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "`Obstacle::reason` says what each means")]
pub enum Obstacle {
    NoSaving,
    MoreArithmetic,
    SharedValue,
    Recomputation,
    RegionTooLarge,
    OtherOperandChosen,
    NoKernel,
    LargeWeights,
    CompactWeights,
    UnrelatedSizes,
    ColumnsDisagree,
    UnknownWeights,
    ExactProduct,
    ExactDifference,
    NegativeEntries,
    RepeatedEntries,
    OutOfRange,
    LargeShift,
    SignsOfInfinity,
}

impl Obstacle {
    /// A clause that says why.
    pub fn reason(self) -> &'static str {
        match self {
            Self::NoSaving => "it would not be faster",
            Self::MoreArithmetic => "it would take more arithmetic",
            Self::SharedValue => "the value in between is needed elsewhere too",
            Self::Recomputation => "the value is broadcast, and would be computed many times",
            Self::RegionTooLarge => "the fused expression is as long as it may be",
            Self::OtherOperandChosen => "the work is fused with another of its operands",
            Self::NoKernel => "the device has no kernel for the fused form",
            Self::LargeWeights => "the weights may not stay in the cache",
            Self::CompactWeights => "the weights are stored in fewer bits than their product would be",
            Self::UnrelatedSizes => "the saving depends on sizes that are not known until a run",
            Self::ColumnsDisagree => "the indices differ between columns, or cover only some of them",
            Self::UnknownWeights => "only the weights' values could show that it is safe, and they are not known yet",
            Self::ExactProduct => "weights such as 1 and -1 may take exact differences or counts, which would round",
            Self::ExactDifference => "a difference of large, close values would lose its digits",
            Self::NegativeEntries => "the sparse matrix may have negative entries, and so take exact differences",
            Self::RepeatedEntries => "entries at one position may cancel each other",
            Self::OutOfRange => "a factor may be infinite, or may overflow or underflow where it would be moved",
            Self::LargeShift => "a bias is so much larger than the weights that it may cancel exactly",
            Self::SignsOfInfinity => "an infinite input would give NaN in other places",
        }
    }
}

/// What an opportunity saves at any sizes.
#[derive(Clone, Debug)]
pub struct Saving {
    work: Work,
    /// The estimate that it was decided on.
    assumed: Estimate,
}

/// Something that could be fused or reordered.
#[derive(Clone, Debug)]
pub struct Opportunity<S = Saving> {
    /// What is fused with what.
    pub kind: FusionKind,
    /// What would be done, in a few words.
    pub action: &'static str,
    /// The labels of the nodes that it concerns.
    pub nodes: Vec<Arc<str>>,
    /// The work that each run is spared, which is negative for a loss.
    pub saving: S,
    /// Nothing if it was taken.
    pub obstacle: Option<Obstacle>,
}

impl Opportunity {
    pub(crate) fn new<'a>(
        kind: FusionKind,
        action: &'static str,
        nodes: impl IntoIterator<Item = &'a Node>,
        saving: Work,
    ) -> Self {
        let label = |node: &Node| node.origin.clone().unwrap_or_else(|| node.op.name().into());
        let mut nodes: Vec<_> = nodes.into_iter().map(label).collect();
        nodes.dedup();
        Self { kind, action, nodes, saving: Saving { work: saving, assumed: Estimate::default() }, obstacle: None }
    }

    /// Rules it out if `condition` holds. The first obstacle is the one that is reported.
    pub(crate) fn unless(mut self, condition: bool, obstacle: Obstacle) -> Self {
        self.obstacle = self.obstacle.or(condition.then_some(obstacle));
        self
    }

    /// The same with its saving at these sizes, or at the assumed ones if they leave any open.
    pub fn at(&self, sizes: &Sizes) -> Opportunity<Estimate> {
        let saving = self
            .saving
            .work
            .at(|dim| sizes.length(dim).ok().map(|length| length as f64))
            .unwrap_or(self.saving.assumed);
        Opportunity { kind: self.kind, action: self.action, nodes: self.nodes.clone(), saving, obstacle: self.obstacle }
    }
}

/// Decides each opportunity of one graph, and keeps the list.
#[derive(Default)]
pub struct FusionPlanner {
    found: RefCell<Vec<Opportunity>>,
    /// The values that are assumed for symbols that count edges.
    assumed: RefCell<FxHashMap<Symbol, i64>>,
}

impl FusionPlanner {
    /// Notes that `entries` counts the edges into `rows` nodes, and so is probably the larger.
    pub(crate) fn assume_edges(&self, entries: &Dim, rows: &Dim) {
        let value = (self.length(rows) as i64).saturating_mul(ASSUMED_DEGREE);
        entries.for_each_symbol(&mut |symbol| {
            if !rows.any_symbol(|other| other == symbol) {
                self.assumed.borrow_mut().entry(symbol.clone()).or_insert(value);
            }
        });
    }

    fn length(&self, dim: &Dim) -> f64 {
        let assumed = self.assumed.borrow();
        let value =
            |part: &Dim| part.as_symbol().map(|symbol| assumed.get(symbol).copied().unwrap_or(ASSUMED_LENGTH).into());
        dim.substitute(&value).as_const().map_or(ASSUMED_LENGTH, |length| length.max(0)) as f64
    }

    /// `work` at the assumed sizes.
    pub(crate) fn estimate(&self, work: &Work) -> Estimate {
        work.at(|dim| Some(self.length(dim))).unwrap_or_default()
    }

    /// Whether to take it: if nothing rules it out, and it saves time at the assumed sizes.
    pub(crate) fn decide(&self, opportunity: Opportunity) -> bool {
        self.decide_if_legal(opportunity, || Ok(()))
    }

    /// As [`Self::decide`], for one that reorders arithmetic. `check` may read weights, so it is asked last.
    pub(crate) fn decide_if_legal(
        &self,
        mut opportunity: Opportunity,
        check: impl FnOnce() -> Result<(), Obstacle>,
    ) -> bool {
        opportunity.saving.assumed = self.estimate(&opportunity.saving.work);
        let saves = opportunity.saving.assumed.seconds() > 0.0;
        let mut opportunity = opportunity.unless(!saves, Obstacle::NoSaving);
        opportunity.obstacle = opportunity.obstacle.or_else(|| check().err());
        let taken = opportunity.obstacle.is_none();
        self.found.borrow_mut().push(opportunity);
        taken
    }

    /// All that it has decided, in that order.
    pub(crate) fn finish(&self) -> Vec<Opportunity> {
        self.found.take()
    }
}
