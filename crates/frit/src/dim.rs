//! Lengths that need not be known until a run.

use std::fmt;
use std::ops::{Add, Mul, Sub};

/// The length of an axis: a number, a named size, or an expression of them.
///
/// Two are equal when Frit can prove it for all values of the names.
///
/// ```
/// use frit::Dim;
///
/// let (batch, tokens) = (Dim::from("batch"), Dim::from("tokens"));
/// assert_eq!((&batch * &tokens * 768).div_floor(&batch * 64), tokens * 12);
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Dim(pub(crate) frit_ir::Dim);

impl Dim {
    /// The number 0.
    pub const ZERO: Self = Self(frit_ir::Dim::ZERO);
    /// The number 1, which is the only length that broadcasts.
    pub const ONE: Self = Self(frit_ir::Dim::ONE);

    /// Its value, if it is a number that is not negative.
    pub fn as_usize(&self) -> Option<usize> {
        self.0.as_usize()
    }

    /// The product of all `factors`.
    pub fn product<'a>(factors: impl IntoIterator<Item = &'a Dim>) -> Self {
        Self(frit_ir::Dim::product(factors.into_iter().map(|factor| &factor.0)))
    }

    /// The quotient, rounded down.
    #[must_use]
    pub fn div_floor(&self, divisor: impl Into<Dim>) -> Self {
        Self(self.0.div_floor(divisor.into().0))
    }

    /// The quotient, rounded up.
    #[must_use]
    pub fn div_ceil(&self, divisor: impl Into<Dim>) -> Self {
        Self(self.0.div_ceil(divisor.into().0))
    }

    /// The smaller of the two.
    #[must_use]
    pub fn minimum(&self, other: impl Into<Dim>) -> Self {
        Self(self.0.minimum(other.into().0))
    }

    /// The larger of the two.
    #[must_use]
    pub fn maximum(&self, other: impl Into<Dim>) -> Self {
        Self(self.0.maximum(other.into().0))
    }

    pub(crate) fn wrap_all(shape: &[frit_ir::Dim]) -> Vec<Self> {
        shape.iter().cloned().map(Self).collect()
    }

    pub(crate) fn unwrap_all(shape: impl AsRef<[Self]>) -> Vec<frit_ir::Dim> {
        shape.as_ref().iter().map(|dim| dim.0.clone()).collect()
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<T: Into<Dim>> $trait<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                (&self).$method(other)
            }
        }
        impl<T: Into<Dim>> $trait<T> for &Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                Dim((&self.0).$method(other.into().0))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul);

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl From<$type> for Dim {
            fn from(number: $type) -> Self {
                Self(number.into())
            }
        }
    )*};
}

numbers!(i32, i64, usize);

/// A size of the graph's inputs. Axes that have the same name have the same length.
impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}
