//! Amounts of memory, as people write them.

use crate::{Result, error};

/// Reads a size such as `2GiB`, `1.5 GB` or `1048576`. `K`, `M`, `G` and `T` alone are binary.
pub fn parse_size(text: &str) -> Result<usize> {
    let wrong = || error!(Invalid, "{text:?} is not a size, such as 512MiB or 2GiB");
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim().to_ascii_lowercase();
    let power = unit.chars().next().and_then(|prefix| "kmgt".find(prefix)).map_or(0, |position| position + 1);
    let base: f64 = match (power, &unit[power.min(1)..]) {
        (_, "") | (1.., "i" | "ib") => 1024.0,
        (_, "b") => 1000.0,
        _ => return Err(wrong()),
    };
    let bytes = number.trim().parse::<f64>().map_err(|_| wrong())? * base.powi(power as i32);
    if (0.0..=usize::MAX as f64).contains(&bytes) { Ok(bytes as usize) } else { Err(wrong()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_binary_and_decimal_units() {
        for (text, bytes) in [("2GiB", 2 << 30), ("1.5 MB", 1_500_000), ("64k", 64 << 10), ("12", 12), ("7 B", 7)] {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "GiB", "-1", "2 gigs", "1e3", "3é", "nan"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
