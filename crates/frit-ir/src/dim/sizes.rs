//! The values that symbols have in one run.

use std::fmt;

use super::bounds::MAX_LENGTH;
use super::divide::floor_quotient;
use super::{Atom, Dim, Repr, Symbol};
use crate::text::List;
use crate::{Result, ensure, error};

/// A value for each symbol that is known so far.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sizes(Vec<(Symbol, i64)>);

impl Sizes {
    /// The value of `symbol`, if it has one.
    pub fn get(&self, symbol: &Symbol) -> Option<i64> {
        self.0.iter().find(|(known, _)| known == symbol).map(|&(_, value)| value)
    }

    /// Gives `symbol` a value, in place of any that it had.
    pub fn set(&mut self, symbol: &Symbol, value: i64) {
        match self.0.iter_mut().find(|(known, _)| known == symbol) {
            Some(entry) => entry.1 = value,
            None => self.0.push((symbol.clone(), value)),
        }
    }

    /// Forgets every value, and keeps the memory.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Every symbol that has a value, in the order in which they got one.
    pub fn entries(&self) -> &[(Symbol, i64)] {
        &self.0
    }

    /// Whether every symbol in `dim` has a value.
    pub fn knows(&self, dim: &Dim) -> bool {
        !dim.any_symbol(|symbol| self.get(symbol).is_none())
    }

    /// The value of `dim`.
    pub fn value(&self, dim: &Dim) -> Result<i64> {
        self.evaluate(dim).ok_or_else(|| match self.knows(dim) {
            true => error!(Shape, "the size {dim} overflows or divides by zero, with {self}"),
            false => error!(Shape, "the size {dim} is not determined by the inputs"),
        })
    }

    /// The value of `dim`, as the length of an axis.
    pub fn length(&self, dim: &Dim) -> Result<usize> {
        let value = self.value(dim)?;
        usize::try_from(value).map_err(|_| error!(Shape, "an axis of length {dim} would be {value} long, with {self}"))
    }

    /// The lengths of a shape's axes.
    pub fn shape(&self, dims: &[Dim]) -> Result<Vec<usize>> {
        dims.iter().map(|dim| self.length(dim)).collect()
    }

    /// Takes values from a tensor's shape, for each axis that is declared as a symbol which has none yet.
    pub fn learn(&mut self, declared: &[Dim], actual: &[usize]) -> Result<()> {
        for (dim, &length) in declared.iter().zip(actual) {
            if let Some(symbol) = dim.as_symbol().filter(|symbol| self.get(symbol).is_none()) {
                ensure!(length as u64 <= MAX_LENGTH as u64, Shape, "an axis of length {length} is too long");
                self.0.push((symbol.clone(), length as i64));
            }
        }
        Ok(())
    }

    /// Fails unless a tensor's shape is the declared one. Call it after [`Sizes::learn`] has seen every tensor.
    pub fn check(&self, declared: &[Dim], actual: &[usize]) -> Result<()> {
        let same = |(dim, &length): (&Dim, &usize)| self.evaluate(dim) == i64::try_from(length).ok();
        if declared.len() == actual.len() && declared.iter().zip(actual).all(same) {
            return Ok(());
        }
        let symbolic = declared.len() == actual.len() && declared.iter().any(|dim| dim.as_const().is_none());
        let values = if symbolic { format!(", with {}", self.about(declared)) } else { String::new() };
        Err(error!(Shape, "the shape is {}, but must be {}{values}", List(actual), List(declared)))
    }

    /// Only the values that `dims` mention.
    #[must_use]
    pub fn about(&self, dims: &[Dim]) -> Self {
        let mentioned = |symbol| dims.iter().any(|dim| dim.any_symbol(|other| other == symbol));
        Self(self.0.iter().filter(|(symbol, _)| mentioned(symbol)).cloned().collect())
    }

    fn evaluate(&self, dim: &Dim) -> Option<i64> {
        let terms = match &dim.0 {
            &Repr::Const(value) => return Some(value),
            Repr::Invalid => return None,
            Repr::Sum(terms, _) => terms,
        };
        let atom = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => self.get(symbol),
            Atom::Div(a, b) => floor_quotient(self.evaluate(a)?, self.evaluate(b)?),
            Atom::Min(a, b) => Some(self.evaluate(a)?.min(self.evaluate(b)?)),
            Atom::Max(a, b) => Some(self.evaluate(a)?.max(self.evaluate(b)?)),
        };
        // A slice's bound may be near the end of i64's range, so only the whole sum has to fit.
        let sum = terms.iter().try_fold(0i128, |sum, term| {
            let product = |product: i128, factor| product.checked_mul(atom(factor)?.into());
            sum.checked_add(term.atoms.iter().try_fold(term.coefficient.into(), product)?)
        });
        i64::try_from(sum?).ok()
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<_> = self.0.iter().map(|(symbol, value)| format!("{symbol} = {value}")).collect();
        f.write_str(&entries.join(", "))
    }
}
