//! What can be proved about a size's value.

use super::{Atom, Dim, Repr, Symbol, Term};

/// No axis is longer than this, which lets `min(length, i64::MAX)` simplify.
pub(super) const MAX_LENGTH: i64 = 1 << 48;

/// Ends that stand for infinity, and leave room for a sum of many.
const FAR: i128 = 1 << 100;

/// How many minima, maxima and quotients one proof may take apart.
const PROOF_DEPTH: u32 = 4;

/// The least and the greatest value.
#[derive(Clone, Copy)]
pub(super) struct Interval(pub i128, pub i128);

impl Interval {
    fn times(self, other: Self) -> Self {
        let corners = [(self.0, other.0), (self.0, other.1), (self.1, other.0), (self.1, other.1)];
        let products = corners.map(|(a, b)| a.saturating_mul(b).clamp(-FAR, FAR));
        Self(products.into_iter().fold(FAR, i128::min), products.into_iter().fold(-FAR, i128::max))
    }
}

impl Atom {
    fn interval(&self) -> Interval {
        match self {
            Self::Symbol(Symbol::Integer(_)) => Interval(i64::MIN.into(), i64::MAX.into()),
            Self::Symbol(_) => Interval(0, MAX_LENGTH.into()),
            Self::Min(a, b) | Self::Max(a, b) => {
                let pick = if matches!(self, Self::Min(..)) { i128::min } else { i128::max };
                let (a, b) = (a.interval(), b.interval());
                Interval(pick(a.0, b.0), pick(a.1, b.1))
            }
            Self::Div(a, b) => match (a.interval(), b.interval()) {
                (a, b) if b.0 == b.1 && b.0 > 0 => Interval(a.0.div_euclid(b.0), a.1.div_euclid(b.0)),
                (a, b) if b.0 >= 0 => Interval(a.0.min(0), a.1.max(0)),
                _ => Interval(-FAR, FAR),
            },
        }
    }
}

impl Dim {
    pub(super) fn interval(&self) -> Interval {
        let term = |term: &Term| {
            let coefficient = Interval(term.coefficient.into(), term.coefficient.into());
            term.atoms.iter().map(Atom::interval).fold(coefficient, Interval::times)
        };
        // A value that leaves the range of i64 fails when it is evaluated, so the ends may be drawn in.
        let clamp = |end: i128| end.clamp(i64::MIN.into(), i64::MAX.into());
        match &self.0 {
            &Repr::Const(value) => Interval(value.into(), value.into()),
            Repr::Invalid => Interval(-FAR, FAR),
            Repr::Sum(terms, _) => {
                let (low, high) = terms.iter().map(term).fold((0, 0), |sum, term| (sum.0 + term.0, sum.1 + term.1));
                Interval(clamp(low), clamp(high))
            }
        }
    }

    /// Whether it is provably zero or more, for every value of its symbols.
    pub fn is_non_negative(&self) -> bool {
        self.prove_non_negative(PROOF_DEPTH)
    }

    /// Whether it is provably no more than `other`, for every value of their symbols.
    pub fn is_at_most(&self, other: &Dim) -> bool {
        self.interval().1 <= other.interval().0 || (other - self).is_non_negative()
    }

    fn prove_non_negative(&self, depth: u32) -> bool {
        let Interval(low, high) = self.interval();
        let Repr::Sum(terms, _) = &self.0 else { return low >= 0 };
        if low >= 0 || high < 0 || depth == 0 {
            return low >= 0;
        }
        // Take apart the largest operation that stands alone in a term.
        let alone = terms.iter().filter_map(|term| match &term.atoms[..] {
            [atom] if !matches!(atom, Atom::Symbol(_)) => Some((atom, term.coefficient)),
            _ => None,
        });
        let Some((atom, coefficient)) = alone.max_by_key(|(atom, _)| atom.weight()) else { return false };
        let rest = self - Self::from_atom(atom.clone()) * coefficient;
        let holds_with = |value: &Dim| (&rest + value * coefficient).prove_non_negative(depth - 1);
        match atom {
            Atom::Min(a, b) | Atom::Max(a, b) if matches!(atom, Atom::Min(..)) == (coefficient > 0) => {
                holds_with(a) && holds_with(b)
            }
            Atom::Min(a, b) | Atom::Max(a, b) => holds_with(a) || holds_with(b),
            // `divisor * quotient` lies between `a - divisor + 1` and `a`, and the whole sum is an integer.
            Atom::Div(a, divisor) if divisor.as_const().is_some_and(|divisor| divisor > 0) => {
                let scaled = if coefficient > 0 { a - divisor + 1 } else { a.clone() };
                (rest * divisor + scaled * coefficient + divisor - 1).prove_non_negative(depth - 1)
            }
            _ => false,
        }
    }
}
