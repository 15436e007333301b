//! Which format each matrix gets when a model is quantized while it loads.

use std::fmt;
use std::str::FromStr;

use frit::{Error, Result};

/// Each format, and the one that stands in for it where rows are not whole blocks of 256.
const FORMATS: &[(&str, &str)] = &[
    ("q8_0", "q8_0"),
    ("q6_k", "q8_0"),
    ("q5_k", "q5_1"),
    ("q5_1", "q5_1"),
    ("q5_0", "q5_0"),
    ("q4_k", "q5_0"),
    ("q4_1", "q4_1"),
    ("q4_0", "q4_0"),
    ("iq4_nl", "iq4_nl"),
    ("iq4_xs", "iq4_nl"),
    ("mxfp4", "mxfp4"),
    ("q3_k", "iq4_nl"),
    ("q2_k", "iq4_nl"),
];

/// The rows of [`FORMATS`] that the more sensitive matrices get.
const Q6_K: usize = 1;
const Q4_K: usize = 5;

/// A GGUF type to round a model's weights to. It parses from a name such as `Q8_0` or `Q4_K_M`, in either case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantization {
    format: usize,
    /// Whether some layers get more bits where they count most, as `_M` asks.
    is_mixed: bool,
}

/// How much a matrix's rounding matters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Ordinary,
    /// Attention's values, and the last matrix of a feed-forward block.
    Sensitive,
    /// The embeddings and the output.
    Vocabulary,
    /// Small, and it decides which experts run.
    Exact,
}

impl Quantization {
    /// The format of a matrix with rows of this length, in a layer of so many. With none, it stays as it is.
    pub(crate) fn format(self, role: Role, layer: Option<(usize, usize)>, inputs: usize) -> Option<&'static str> {
        let gets_more =
            |(layer, count): (usize, usize)| layer < count / 8 || layer >= count - count / 8 || layer % 3 == 2;
        let (whole, fallback) = FORMATS[match role {
            Role::Exact => return None,
            Role::Vocabulary => self.format.min(Q6_K),
            Role::Sensitive if self.is_mixed && layer.is_some_and(gets_more) => {
                if self.format > Q4_K {
                    Q4_K
                } else {
                    self.format.min(Q6_K)
                }
            }
            _ => self.format,
        }];
        inputs.is_multiple_of(32).then_some(if inputs.is_multiple_of(256) { whole } else { fallback })
    }
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_ascii_lowercase();
        let sized = ["_s", "_m"].iter().find_map(|size| name.strip_suffix(size).filter(|name| name.ends_with("_k")));
        let Some(format) = FORMATS.iter().position(|row| row.0 == sized.unwrap_or(&name)) else {
            let known: Vec<_> = FORMATS.iter().map(|row| row.0.to_ascii_uppercase()).collect();
            bail!(Invalid, "the type {text:?} is not one of {}; one that ends in K may add _S or _M", known.join(", "))
        };
        Ok(Self { format, is_mixed: name.ends_with("_k_m") })
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", FORMATS[self.format].0.to_ascii_uppercase(), if self.is_mixed { "_M" } else { "" })
    }
}
