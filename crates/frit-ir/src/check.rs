//! Relations between sizes that could not be proved, and are tested when the sizes are known.

use std::fmt;
use std::sync::Arc;

use crate::{Dim, Error, ErrorKind, Result, Sizes, Symbol};

/// How two sizes must compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Relation {
    /// `left == right`.
    Equal,
    /// `left <= right`.
    AtMost,
}

/// A relation that a graph's types rely on.
#[derive(Clone, Debug)]
pub struct Check {
    /// One size.
    pub left: Dim,
    /// How it must compare with the other.
    pub relation: Relation,
    /// The other size.
    pub right: Dim,
    /// What is wrong if they don't, such as `MatMul "q": the inner axes differ`.
    pub message: Arc<str>,
}

impl Check {
    /// Whether the relation holds for all values of the symbols, for none, or (`None`) for some.
    pub fn decide(left: &Dim, relation: Relation, right: &Dim) -> Option<bool> {
        match (relation, left.as_const().zip(right.as_const())) {
            (Relation::Equal, Some((a, b))) => Some(a == b),
            (Relation::AtMost, Some((a, b))) => Some(a <= b),
            (Relation::Equal, None) => (left == right).then_some(true),
            (Relation::AtMost, None) => left.is_at_most(right).then_some(true),
        }
    }

    /// Calls `visit` with each symbol on either side.
    pub fn for_each_symbol(&self, visit: &mut dyn FnMut(&Symbol)) {
        self.left.for_each_symbol(visit);
        self.right.for_each_symbol(visit);
    }

    /// Whether `sizes` has what [`Check::test`] needs.
    pub fn is_ready(&self, sizes: &Sizes) -> bool {
        sizes.knows(&self.left) && sizes.knows(&self.right)
    }

    /// Fails, with the message and the sizes, unless the relation holds.
    pub fn test(&self, sizes: &Sizes) -> Result<()> {
        let found = sizes.value(&self.left)?;
        let (left, right) = (found.into(), sizes.value(&self.right)?.into());
        if Self::decide(&left, self.relation, &right) == Some(true) {
            return Ok(());
        }
        let values = sizes.about(&[self.left.clone(), self.right.clone()]);
        let error = violation(format_args!("{}, with {values}", self.message), &left, self.relation, &right);
        Err(error.with_failed_check((Arc::clone(&self.message), found)))
    }

    /// If `error` comes from testing this check, or a rewrite's copy of it, the value that the left side had.
    pub fn value_in(&self, error: &Error) -> Option<i64> {
        error.failed_check().filter(|(message, _)| Arc::ptr_eq(message, &self.message)).map(|&(_, value)| value)
    }
}

pub(crate) fn violation(message: impl fmt::Display, left: &Dim, relation: Relation, right: &Dim) -> Error {
    let verb = if relation == Relation::Equal { "is not" } else { "is more than" };
    Error::new(ErrorKind::Shape, format!("{message} ({left} {verb} {right})"))
}

/// The checks that one node adds to its graph.
#[derive(Debug, Default)]
pub struct Assumptions(pub Vec<Check>);

impl Assumptions {
    /// Fails now if the relation can't hold, and records it if it may not.
    pub fn require(&mut self, left: &Dim, relation: Relation, right: &Dim, otherwise: impl fmt::Display) -> Result<()> {
        crate::ensure!(left.is_valid() && right.is_valid(), Shape, "{otherwise}: a size overflows");
        match Check::decide(left, relation, right) {
            Some(true) => {}
            Some(false) => return Err(violation(otherwise, left, relation, right)),
            None => {
                let message = otherwise.to_string().into();
                self.0.push(Check { left: left.clone(), relation, right: right.clone(), message });
            }
        }
        Ok(())
    }

    /// Requires `a == b`, and gives the simpler spelling.
    pub fn equal(&mut self, a: &Dim, b: &Dim, otherwise: impl fmt::Display) -> Result<Dim> {
        if a == b {
            return Ok(a.clone());
        }
        self.require(a, Relation::Equal, b, otherwise)?;
        Ok(std::cmp::min_by_key(a, b, |&dim| (dim.depends_on_data(), dim.complexity(), dim)).clone())
    }

    /// Requires `a <= b`.
    pub fn at_most(&mut self, a: &Dim, b: &Dim, otherwise: impl fmt::Display) -> Result<()> {
        self.require(a, Relation::AtMost, b, otherwise)
    }
}
