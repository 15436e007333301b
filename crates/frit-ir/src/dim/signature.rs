//! The signature of a size, which does not depend on how its symbols sort.

use super::{Atom, Dim, Repr, Symbol, Term};
use crate::Signature;

fn unordered(mut parts: Vec<Signature>) -> Vec<Signature> {
    parts.sort_unstable();
    parts
}

impl Dim {
    /// Its structure, with `identify` standing in for each symbol's name.
    pub(crate) fn signature(&self, identify: &mut dyn FnMut(&Symbol) -> Signature) -> Signature {
        let Repr::Sum(terms, _) = &self.0 else { return Signature::of(&self.as_const()) };
        let mut atom = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => identify(symbol),
            Atom::Div(a, b) => Signature::of(&("div", a.signature(identify), b.signature(identify))),
            Atom::Min(a, b) => Signature::of(&("min", unordered(vec![a.signature(identify), b.signature(identify)]))),
            Atom::Max(a, b) => Signature::of(&("max", unordered(vec![a.signature(identify), b.signature(identify)]))),
        };
        let term =
            |term: &Term| Signature::of(&(term.coefficient, unordered(term.atoms.iter().map(&mut atom).collect())));
        Signature::of(&("sum", unordered(terms.iter().map(term).collect())))
    }
}
