//! The operators. Each is one function, and one row in its file's `OPERATORS`.

mod activation;
mod arithmetic;
mod attention;
mod cast;
mod classical;
mod control;
mod determinant;
mod experimental;
mod generate;
mod grouped;
mod image;
mod indexing;
mod matrix;
mod microsoft;
mod normalize;
mod quantized;
pub(super) mod ragged;
mod random;
mod recurrent;
mod reduce;
mod sequence;
mod shape;
mod signal;
mod slicing;
mod training;
mod unique;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use frit_ir::{Result, Value};

use super::context::Context;
use super::item::Item;
use super::syntax::OperatorName;

/// Every file's table.
const FAMILIES: &[&[Operator]] = &[
    // One line for each file, so that additions merge.
    activation::OPERATORS,
    arithmetic::OPERATORS,
    attention::OPERATORS,
    cast::OPERATORS,
    classical::categories::OPERATORS,
    classical::features::OPERATORS,
    classical::models::OPERATORS,
    classical::svm::OPERATORS,
    classical::text::OPERATORS,
    classical::trees::OPERATORS,
    control::OPERATORS,
    determinant::OPERATORS,
    experimental::OPERATORS,
    generate::OPERATORS,
    grouped::OPERATORS,
    image::blocks::OPERATORS,
    image::conv::OPERATORS,
    image::pool::OPERATORS,
    image::regions::OPERATORS,
    image::resize::OPERATORS,
    image::sample::OPERATORS,
    image::suppress::OPERATORS,
    indexing::OPERATORS,
    matrix::OPERATORS,
    microsoft::attention::OPERATORS,
    microsoft::experts::OPERATORS,
    microsoft::fused::OPERATORS,
    microsoft::grouped_query::OPERATORS,
    microsoft::normalize::OPERATORS,
    microsoft::previews::OPERATORS,
    microsoft::qlinear::OPERATORS,
    microsoft::tensors::OPERATORS,
    microsoft::weights::OPERATORS,
    normalize::OPERATORS,
    quantized::gguf::OPERATORS,
    quantized::linear::OPERATORS,
    quantized::packing::OPERATORS,
    quantized::products::OPERATORS,
    random::OPERATORS,
    recurrent::layers::OPERATORS,
    recurrent::linear_attention::OPERATORS,
    reduce::OPERATORS,
    sequence::OPERATORS,
    shape::OPERATORS,
    signal::OPERATORS,
    slicing::OPERATORS,
    training::OPERATORS,
    unique::OPERATORS,
];

/// A function that adds the current node to the graph, and gives its outputs in order.
///
/// It may leave out the last outputs if the node does not name them, and may give anything for an unnamed one.
#[derive(Clone, Copy)]
pub(super) enum Importer {
    One(fn(&mut Context) -> Result<Value>),
    Many(fn(&mut Context) -> Result<Vec<Value>>),
    Items(fn(&mut Context) -> Result<Vec<Item>>),
}

/// A row of the operator table.
#[derive(Clone, Copy)]
pub(super) struct Operator {
    pub domain: &'static str,
    pub name: &'static str,
    /// What it lacks, or how it runs, for the documentation.
    pub note: &'static str,
    pub importer: Importer,
}

impl Operator {
    /// An operator of the default domain that gives one tensor.
    pub const fn one(name: &'static str, import: fn(&mut Context) -> Result<Value>) -> Self {
        Self { domain: "", name, note: "", importer: Importer::One(import) }
    }

    /// An operator of the default domain that gives several tensors.
    pub const fn many(name: &'static str, import: fn(&mut Context) -> Result<Vec<Value>>) -> Self {
        Self { domain: "", name, note: "", importer: Importer::Many(import) }
    }

    /// An operator of the default domain that may give sequences or optionals.
    pub const fn items(name: &'static str, import: fn(&mut Context) -> Result<Vec<Item>>) -> Self {
        Self { domain: "", name, note: "", importer: Importer::Items(import) }
    }

    /// The same, in another domain.
    pub const fn domain(self, domain: &'static str) -> Self {
        Self { domain, ..self }
    }

    /// The same, with a note in the documentation.
    pub const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }
}

/// Every operator.
pub(super) fn all() -> impl Iterator<Item = &'static Operator> {
    FAMILIES.iter().copied().flatten()
}

pub(super) fn find(name: &OperatorName) -> Option<&'static Operator> {
    // valgrind takes a static hash table for a leak, as only a pointer into its middle is kept.
    static BY_NAME: LazyLock<BTreeMap<&str, Vec<&Operator>>> = LazyLock::new(|| {
        let mut table: BTreeMap<_, Vec<_>> = BTreeMap::default();
        all().for_each(|operator| table.entry(operator.name).or_default().push(operator));
        table
    });
    BY_NAME.get(name.name.as_str())?.iter().copied().find(|operator| operator.domain == name.domain)
}
