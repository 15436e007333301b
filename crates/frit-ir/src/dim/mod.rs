//! Symbolic sizes.
//!
//! A [`Dim`] is a polynomial with integer coefficients, kept in one canonical form so that sizes which are spelled
//! differently compare equal. Its variables are symbols, and the floor quotients, minima and maxima that could not be
//! simplified away.

mod bounds;
mod divide;
mod signature;
mod sizes;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

pub use sizes::Sizes;

/// A number that is only known at run time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Symbol {
    /// The length of an axis of the graph's inputs.
    Input(Arc<str>),
    /// A length that a node finds as it runs.
    Count(u32),
    /// An integer of either sign that a node reads from a tensor.
    Integer(u32),
}

/// The length of an axis, or another integer: a number, a named size, or an expression of them.
///
/// ```
/// # use frit_ir::Dim;
/// let (batch, tokens) = (Dim::from("batch"), Dim::from("tokens"));
/// assert_eq!((&batch * &tokens * 768).div_floor(&batch * 64), tokens * 12);
/// ```
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Dim(Repr);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Repr {
    Const(i64),
    /// Terms in descending order of their monomials, and the number of atoms in all of them.
    Sum(Arc<[Term]>, u32),
    /// What overflow, division by zero and runaway growth give. It spreads through all arithmetic.
    Invalid,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Term {
    /// Sorted, with repeats for powers.
    atoms: Vec<Atom>,
    coefficient: i64,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Atom {
    Symbol(Symbol),
    Div(Dim, Dim),
    Min(Dim, Dim),
    Max(Dim, Dim),
}

/// Bounds the time and the stack that any operation on a `Dim` takes.
const MAX_ATOMS: u32 = 400;

impl Term {
    /// Higher degrees come first. Multiplication keeps this order, which long division relies on.
    fn order(&self, other: &Self) -> Ordering {
        other.atoms.len().cmp(&self.atoms.len()).then_with(|| self.atoms.cmp(&other.atoms))
    }
}

impl Atom {
    fn weight(&self) -> u32 {
        match self {
            Self::Symbol(_) => 1,
            Self::Div(a, b) | Self::Min(a, b) | Self::Max(a, b) => 1 + a.complexity() + b.complexity(),
        }
    }
}

impl Dim {
    /// The number zero.
    pub const ZERO: Self = Self(Repr::Const(0));
    /// The number one.
    pub const ONE: Self = Self(Repr::Const(1));
    const INVALID: Self = Self(Repr::Invalid);

    fn from_atom(atom: Atom) -> Self {
        Self::from_terms(vec![Term { atoms: vec![atom], coefficient: 1 }])
    }

    fn from_terms(mut terms: Vec<Term>) -> Self {
        terms.sort_by(Term::order);
        let mut merged: Vec<Term> = Vec::with_capacity(terms.len());
        for term in terms {
            match merged.last_mut() {
                Some(last) if last.atoms == term.atoms => match last.coefficient.checked_add(term.coefficient) {
                    Some(sum) => last.coefficient = sum,
                    None => return Self::INVALID,
                },
                _ => merged.push(term),
            }
        }
        merged.retain(|term| term.coefficient != 0);
        match merged.iter().flat_map(|term| &term.atoms).map(Atom::weight).sum() {
            0 => Self(Repr::Const(merged.first().map_or(0, |term| term.coefficient))),
            atoms @ ..=MAX_ATOMS => Self(Repr::Sum(merged.into(), atoms)),
            _ => Self::INVALID,
        }
    }

    fn terms(&self) -> Vec<Term> {
        match &self.0 {
            Repr::Const(0) | Repr::Invalid => Vec::new(),
            &Repr::Const(coefficient) => vec![Term { atoms: Vec::new(), coefficient }],
            Repr::Sum(terms, _) => terms.to_vec(),
        }
    }

    fn as_atom(&self) -> Option<&Atom> {
        let Repr::Sum(terms, _) = &self.0 else { return None };
        match &terms[..] {
            [Term { atoms, coefficient: 1 }] if atoms.len() == 1 => atoms.first(),
            _ => None,
        }
    }

    /// Its value, if it is a number.
    pub fn as_const(&self) -> Option<i64> {
        if let Repr::Const(value) = self.0 { Some(value) } else { None }
    }

    /// Its value, if it is a number that is not negative.
    pub fn as_usize(&self) -> Option<usize> {
        usize::try_from(self.as_const()?).ok()
    }

    /// The symbol, if it is nothing else.
    pub fn as_symbol(&self) -> Option<&Symbol> {
        if let Some(Atom::Symbol(symbol)) = self.as_atom() { Some(symbol) } else { None }
    }

    /// False after an overflow or a division by zero, and when the expression grew too large to keep.
    pub fn is_valid(&self) -> bool {
        self.0 != Repr::Invalid
    }

    /// The number of symbols and operations in it, which is zero for a number.
    pub fn complexity(&self) -> u32 {
        if let Repr::Sum(_, atoms) = self.0 { atoms } else { 0 }
    }

    /// The product of all `factors`.
    pub fn product<'a>(factors: impl IntoIterator<Item = &'a Dim>) -> Self {
        factors.into_iter().fold(Self::ONE, |product, factor| product * factor)
    }

    /// The smaller of the two. This is not `Ord::min`, which compares spellings.
    #[must_use]
    pub fn minimum(&self, other: impl Into<Dim>) -> Self {
        self.extreme(other.into(), true)
    }

    /// The larger of the two. This is not `Ord::max`, which compares spellings.
    #[must_use]
    pub fn maximum(&self, other: impl Into<Dim>) -> Self {
        self.extreme(other.into(), false)
    }

    fn extreme(&self, other: Self, smaller: bool) -> Self {
        if !self.is_valid() || !other.is_valid() {
            return Self::INVALID;
        }
        for (low, high) in [(self, &other), (&other, self)] {
            if low.is_at_most(high) {
                return if smaller { low } else { high }.clone();
            }
        }
        let (a, b) = if *self < other { (self.clone(), other) } else { (other, self.clone()) };
        Self::from_atom(if smaller { Atom::Min(a, b) } else { Atom::Max(a, b) })
    }

    /// Calls `visit` with each symbol in it, once for each time that it occurs.
    pub fn for_each_symbol(&self, visit: &mut dyn FnMut(&Symbol)) {
        let Repr::Sum(terms, _) = &self.0 else { return };
        for atom in terms.iter().flat_map(|term| &term.atoms) {
            match atom {
                Atom::Symbol(symbol) => visit(symbol),
                Atom::Div(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => {
                    a.for_each_symbol(visit);
                    b.for_each_symbol(visit);
                }
            }
        }
    }

    /// Whether `test` holds for any symbol in it.
    pub fn any_symbol(&self, test: impl Fn(&Symbol) -> bool) -> bool {
        let mut found = false;
        self.for_each_symbol(&mut |symbol| found |= test(symbol));
        found
    }

    /// Whether it depends on more than the shapes of the graph's inputs.
    pub fn depends_on_data(&self) -> bool {
        self.any_symbol(|symbol| !matches!(symbol, Symbol::Input(_)))
    }

    /// Offers each symbol, quotient, minimum and maximum to `replace`, from the inside out, and simplifies the result.
    #[must_use]
    pub fn substitute(&self, replace: &dyn Fn(&Dim) -> Option<Dim>) -> Self {
        let Repr::Sum(terms, _) = &self.0 else { return self.clone() };
        let atom = |atom: &Atom| {
            let rebuilt = match atom {
                Atom::Symbol(symbol) => Self::from(symbol.clone()),
                Atom::Div(a, b) => a.substitute(replace).div_floor(b.substitute(replace)),
                Atom::Min(a, b) => a.substitute(replace).minimum(b.substitute(replace)),
                Atom::Max(a, b) => a.substitute(replace).maximum(b.substitute(replace)),
            };
            replace(&rebuilt).unwrap_or(rebuilt)
        };
        let term = |term: &Term| term.atoms.iter().map(atom).fold(Self::from(term.coefficient), Mul::mul);
        terms.iter().map(term).fold(Self::ZERO, Add::add)
    }

    /// Solves `self == 0` for a symbol, quotient, minimum or maximum, in each way that needs no division.
    pub fn solutions(&self) -> Vec<(Dim, Dim)> {
        let solve = |term: Term| match (&term.atoms[..], term.coefficient) {
            ([atom], sign @ (1 | -1)) => {
                let unknown = Self::from_atom(atom.clone());
                let value = &unknown - self * sign;
                // The unknown must not also occur inside another term.
                let alone = value.substitute(&|part| (*part == unknown).then_some(Self::INVALID)).is_valid();
                alone.then_some((unknown, value))
            }
            _ => None,
        };
        self.terms().into_iter().filter_map(solve).collect()
    }

    fn plus(&self, other: &Self) -> Self {
        match (&self.0, &other.0) {
            (Repr::Invalid, _) | (_, Repr::Invalid) => Self::INVALID,
            (Repr::Const(a), Repr::Const(b)) => a.checked_add(*b).map_or(Self::INVALID, Self::from),
            (Repr::Const(0), _) => other.clone(),
            (_, Repr::Const(0)) => self.clone(),
            _ => Self::from_terms([self.terms(), other.terms()].concat()),
        }
    }

    fn minus(&self, other: &Self) -> Self {
        match (&self.0, &other.0) {
            (Repr::Const(a), Repr::Const(b)) => a.checked_sub(*b).map_or(Self::INVALID, Self::from),
            _ => self.plus(&-other),
        }
    }

    fn times(&self, other: &Self) -> Self {
        match (&self.0, &other.0) {
            (Repr::Invalid, _) | (_, Repr::Invalid) => Self::INVALID,
            (Repr::Const(a), Repr::Const(b)) => a.checked_mul(*b).map_or(Self::INVALID, Self::from),
            (Repr::Const(1), _) => other.clone(),
            (_, Repr::Const(1)) => self.clone(),
            _ => {
                let (left, right) = (self.terms(), other.terms());
                let products = left.iter().flat_map(|a| right.iter().map(move |b| (a, b))).map(|(a, b)| {
                    let mut atoms = [&a.atoms[..], &b.atoms[..]].concat();
                    atoms.sort();
                    Some(Term { atoms, coefficient: a.coefficient.checked_mul(b.coefficient)? })
                });
                products.collect::<Option<_>>().map_or(Self::INVALID, Self::from_terms)
            }
        }
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $body:ident),*) => {$(
        impl<T: Into<Dim>> $trait<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.$body(&other.into())
            }
        }
        impl<T: Into<Dim>> $trait<T> for &Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.$body(&other.into())
            }
        }
    )*};
}

operators!(Add add plus, Sub sub minus, Mul mul times);

impl Neg for &Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        self * -1
    }
}

impl Neg for Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        -&self
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Self(Repr::Const(value))
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        Self(Repr::Const(value.into()))
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        i64::try_from(value).map_or(Self::INVALID, Self::from)
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Self {
        Self::from_atom(Atom::Symbol(symbol))
    }
}

/// A size of the graph's inputs. Axes that have the same name have the same length.
impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Symbol::Input(name.into()).into()
    }
}

impl PartialEq<i64> for Dim {
    fn eq(&self, other: &i64) -> bool {
        self.as_const() == Some(*other)
    }
}

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_word = |name: &str| {
            name.starts_with(char::is_alphabetic) && name.chars().all(|c| c.is_alphanumeric() || "_.".contains(c))
        };
        match self {
            Self::Input(name) if is_word(name) => f.write_str(name),
            Self::Input(name) => write!(f, "{name:?}"),
            Self::Count(id) | Self::Integer(id) => write!(f, "?{id}"),
        }
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(symbol) => write!(f, "{symbol}"),
            Self::Div(a, b) => write!(f, "div({a}, {b})"),
            Self::Min(a, b) => write!(f, "min({a}, {b})"),
            Self::Max(a, b) => write!(f, "max({a}, {b})"),
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = match &self.0 {
            Repr::Const(value) => return write!(f, "{value}"),
            Repr::Invalid => return f.write_str("overflow"),
            Repr::Sum(terms, _) => terms,
        };
        for (position, Term { atoms, coefficient }) in terms.iter().enumerate() {
            let sign = if *coefficient < 0 { "-" } else { ["+", ""][usize::from(position == 0)] };
            let number = (coefficient.unsigned_abs() != 1 || atoms.is_empty()).then(|| coefficient.unsigned_abs());
            let factors = number.iter().map(u64::to_string).chain(atoms.iter().map(Atom::to_string));
            write!(f, "{sign}{}", factors.collect::<Vec<_>>().join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
