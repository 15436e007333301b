//! How exactly floats are computed.

use std::fmt;
use std::str::FromStr;

use frit_ir::{Error, error};

/// The least precision that `f32` arithmetic may be done in. Inputs and outputs keep their declared types.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// The model's own types, and never less.
    #[default]
    F32,
    /// Matrix products may round their operands to 10 bits of mantissa.
    Tf32,
    /// Matrix products may round their operands to `bf16`, and on a GPU their results too.
    Bf16,
    /// Values may be stored as `f16`.
    F16,
}

const NAMES: [(Precision, &str); 4] =
    [(Precision::F32, "f32"), (Precision::Tf32, "tf32"), (Precision::Bf16, "bf16"), (Precision::F16, "f16")];

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        found
            .map(|&(precision, _)| precision)
            .ok_or_else(|| error!(Invalid, "precision {text:?} is not f32, tf32, bf16 or f16"))
    }
}
