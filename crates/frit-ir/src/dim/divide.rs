//! Floor division, simplified wherever that is exact.

use super::{Atom, Dim, Repr, Term};

impl Dim {
    /// The quotient, rounded toward negative infinity.
    ///
    /// Common factors cancel, so where a symbolic divisor turns out to be zero, the result may be a number.
    #[must_use]
    pub fn div_floor(&self, divisor: impl Into<Dim>) -> Self {
        let divisor = divisor.into();
        match (&self.0, &divisor.0) {
            (Repr::Invalid, _) | (_, Repr::Invalid | Repr::Const(0)) => Self::INVALID,
            (&Repr::Const(a), &Repr::Const(b)) => floor_quotient(a, b).map_or(Self::INVALID, Self::from),
            (_, &Repr::Const(number @ 1..)) => self.div_by_positive(number),
            (_, Repr::Const(_)) => (-self).div_floor(-divisor),
            _ => {
                // Dividing out the divisor's numeric factor last turns `n*k / (4*k)` into `div(n, 4)`.
                let factor = divisor.terms().iter().fold(0, |factor, term| gcd(factor, term.coefficient)).max(1);
                match divisor.div_exact(&factor.into()).and_then(|rest| self.div_exact(&rest)) {
                    Some(quotient) => quotient.div_floor(factor),
                    None => Self::from_atom(Atom::Div(self.clone(), divisor)),
                }
            }
        }
    }

    /// The quotient by a positive divisor, rounded toward positive infinity.
    #[must_use]
    pub fn div_ceil(&self, divisor: impl Into<Dim>) -> Self {
        let divisor = divisor.into();
        match (self.as_const(), divisor.as_const()) {
            (Some(1..), Some(_)) => (self - 1).div_floor(divisor) + 1,
            _ => self.div_exact(&divisor).unwrap_or_else(|| (self + &divisor - 1).div_floor(divisor)),
        }
    }

    /// The quotient, if the division provably leaves nothing over.
    pub fn div_exact(&self, divisor: &Dim) -> Option<Self> {
        if let (Some(a), Some(b)) = (self.as_const(), divisor.as_const()) {
            return (a.checked_rem(b)? == 0).then(|| (a / b).into());
        }
        let lead = divisor.terms().into_iter().next()?;
        let (mut quotient, mut rest) = (Self::ZERO, self.clone());
        while let Some(Term { mut atoms, coefficient }) = rest.terms().into_iter().next() {
            for atom in &lead.atoms {
                atoms.remove(atoms.iter().position(|candidate| candidate == atom)?);
            }
            if coefficient.checked_rem(lead.coefficient)? != 0 {
                return None;
            }
            let part = Self::from_terms(vec![Term { atoms, coefficient: coefficient / lead.coefficient }]);
            rest = rest - &part * divisor;
            quotient = quotient + part;
            if !quotient.is_valid() {
                return None;
            }
        }
        rest.is_valid().then_some(quotient)
    }

    fn div_by_positive(&self, divisor: i64) -> Self {
        // Whole multiples move out of the quotient, and what stays is reduced to lowest terms.
        let (mut whole, mut rest, mut offset) = (Vec::new(), Vec::new(), 0);
        for Term { atoms, coefficient } in self.terms() {
            if atoms.is_empty() {
                offset = coefficient.rem_euclid(divisor);
                whole.push(Term { atoms, coefficient: coefficient.div_euclid(divisor) });
            } else if coefficient % divisor == 0 {
                whole.push(Term { atoms, coefficient: coefficient / divisor });
            } else {
                rest.push(Term { atoms, coefficient });
            }
        }
        let common = rest.iter().fold(divisor, |common, term| gcd(common, term.coefficient)).max(1);
        rest.iter_mut().for_each(|term| term.coefficient /= common);
        let (rest, offset, divisor) = (Self::from_terms(rest), offset / common, divisor / common);
        let fraction = match rest.as_atom() {
            _ if rest == 0 => Self::ZERO,
            // Strided layers in a row nest quotients, which merge into one.
            Some(Atom::Div(inner, by)) if by.as_const().is_some() => (inner + by * offset).div_floor(by * divisor),
            _ => Self::from_atom(Atom::Div(rest + offset, divisor.into())),
        };
        Self::from_terms(whole) + fraction
    }
}

pub(super) fn floor_quotient(a: i64, b: i64) -> Option<i64> {
    let quotient = a.checked_div(b)?;
    Some(quotient - i64::from(a % b != 0 && (a < 0) != (b < 0)))
}

fn gcd(a: i64, b: i64) -> i64 {
    let (mut a, mut b) = (a.unsigned_abs(), b.unsigned_abs());
    while b != 0 {
        (a, b) = (b, a % b);
    }
    i64::try_from(a).unwrap_or(1)
}
