//! How a program whose KV caches grow in place is called.

use frit_ir::{Check, Dim, Relation, Result, Scalar, Sizes, Symbol, ensure};

use crate::Inputs;

/// An output of the model that is an input of its next run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FedBack {
    /// The position of the input.
    pub input: usize,
    /// The position of the output.
    pub output: usize,
}

/// State that is updated in place. The program has no input for it, and reads its output instead.
#[derive(Clone, Debug)]
pub(crate) struct Cache {
    pub pair: FedBack,
    pub axis: usize,
    /// The rows in use after a run, if the buffer's axis has the capacity's length.
    pub length: Option<Dim>,
    /// If the model says where it writes, which [`Source::Fill`] guards the rows that are filled.
    pub fill: Option<usize>,
}

/// What one of the program's inputs holds.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// This input of the model.
    Input(usize),
    /// The same, at the start of a tensor of this shape.
    Padded(usize, Vec<Dim>),
    /// The values of [`CachePlan::lengths`].
    Lengths,
    /// For each sequence, the row of some caches from which on all are zeros. The program gives the next values of these
    /// after the model's outputs.
    Fill(usize),
}

/// Where a symbol that is in no input's shape gets its value.
#[derive(Clone, Debug)]
pub(crate) enum Derivation {
    Element { input: usize, index: usize },
    Size(Dim),
}

/// What the KV cache pass has made of a model's inputs and outputs.
#[derive(Clone, Debug)]
pub struct CachePlan {
    /// The length of every growing axis, in the buffers and in the program.
    pub(crate) capacity: Symbol,
    /// The true shapes of the model's inputs.
    pub(crate) inputs: Vec<Vec<Dim>>,
    pub(crate) derived: Vec<(Symbol, Derivation)>,
    /// What must hold of the true sizes.
    pub(crate) checks: Vec<Check>,
    /// The sizes that the capacity must cover.
    pub(crate) bounded: Vec<Dim>,
    /// The true sizes that the program reads as data.
    pub(crate) lengths: Vec<Dim>,
    /// The true sizes that it is bound for.
    pub(crate) outer: Vec<Symbol>,
    /// One for each of the program's inputs.
    pub(crate) sources: Vec<Source>,
    pub(crate) caches: Vec<Cache>,
}

impl CachePlan {
    pub(crate) fn new(inputs: Vec<Vec<Dim>>, derived: Vec<(Symbol, Derivation)>) -> Self {
        let (checks, bounded, lengths, outer, sources, caches) = Default::default();
        let capacity = Symbol::Input("cache capacity".into());
        Self { capacity, inputs, derived, checks, bounded, lengths, outer, sources, caches }
    }

    pub(crate) fn capacity(&self) -> Dim {
        self.capacity.clone().into()
    }

    pub(crate) fn bound(&mut self, size: Dim) {
        if !self.bounded.contains(&size) {
            self.bounded.push(size);
        }
    }

    /// Has a run that breaks this relation fail before it starts, and so take the model as it is.
    pub(crate) fn require(&mut self, left: Dim, relation: Relation, right: Dim) {
        let is_same = |check: &Check| (&check.left, check.relation, &check.right) == (&left, relation, &right);
        if Check::decide(&left, relation, &right) != Some(true) && !self.checks.iter().any(is_same) {
            self.checks.push(Check { left, relation, right, message: "the state can't grow in place".into() });
        }
    }

    /// The positions of the outputs that hold state when a run starts.
    pub fn state_outputs(&self) -> impl ExactSizeIterator<Item = usize> {
        self.caches.iter().map(|cache| cache.pair.output)
    }

    /// Works out the true sizes of a run, and tests them.
    pub(crate) fn learn(&self, sizes: &mut Sizes, inputs: Inputs<'_, '_>) -> Result<()> {
        sizes.clear();
        let shapes = || self.inputs.iter().enumerate().map(|(position, declared)| (declared, inputs(position).shape));
        shapes().try_for_each(|(declared, shape)| sizes.learn(declared, shape))?;
        shapes().try_for_each(|(declared, shape)| sizes.check(declared, shape))?;
        for (symbol, derivation) in &self.derived {
            let value = match *derivation {
                Derivation::Size(ref dim) => sizes.value(dim)?,
                Derivation::Element { input, index } => {
                    let (tensor, size) = (inputs(input), inputs(input).dtype.size());
                    ensure!((index + 1) * size <= tensor.bytes.len(), Shape, "an input has too few sizes");
                    Scalar::read(tensor.dtype, &tensor.bytes[index * size..][..size]).to_i128() as i64
                }
            };
            sizes.set(symbol, value);
        }
        self.checks.iter().try_for_each(|check| check.test(sizes))
    }
}
