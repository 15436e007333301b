//! The choice of instruction set, made at run time.

use std::fmt;

#[cfg(target_arch = "aarch64")]
use crate::simd::Neon;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512};
use crate::simd::{Portable, Simd};

/// The values of `FRIT_ISA`, from the widest vectors to the narrowest. The first is AVX-512 with more micro-kernels.
const NAMES: [&str; 5] = ["amx", "avx512", "avx2", "neon", "portable"];

/// An instruction set that this machine has. Each variant holds the token that proves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// AVX-512 F, BW, DQ and VL.
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    /// AVX2 with FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    /// Arm's Advanced SIMD.
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    /// Plain Rust, for every other machine.
    Portable(Portable),
    /// AVX-512's geometry in plain Rust.
    #[cfg(test)]
    Emulated(crate::simd::Emulated),
}

/// Evaluates an expression with a [`Simd`] token, compiled once for each instruction set.
///
/// Only code that is inlined into the expression gets the instruction set, so mark every function and closure that
/// touches a vector `#[inline(always)]`, and don't pass vectors through `array::map`, `from_fn` or iterator adapters.
///
/// ```
/// use frit_simd::{Isa, Simd, dispatch};
///
/// let sum = dispatch!(Isa::best(), |s| s.sum_lanes(s.splat(1.0)));
/// assert_eq!(sum, Isa::best().lanes() as f32);
/// ```
#[macro_export]
macro_rules! dispatch {
    ($isa:expr, |$token:ident| $body:expr) => {
        $crate::with_token!($isa, |$token| $crate::Simd::enter(
            $token,
            #[inline(always)]
            || $body
        ))
    };
}

/// Like [`dispatch!`], for an expression that needs the token's type but runs no vector code itself.
#[cfg(not(test))]
#[macro_export]
macro_rules! with_token {
    ($isa:expr, |$token:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512($token) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2($token) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon($token) => $body,
            $crate::Isa::Portable($token) => $body,
        }
    };
}

/// The same, with the emulated token. A `cfg` on the arm would be judged in the crate that uses the macro.
#[cfg(test)]
#[macro_export]
macro_rules! with_token {
    ($isa:expr, |$token:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512($token) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2($token) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon($token) => $body,
            $crate::Isa::Portable($token) => $body,
            $crate::Isa::Emulated($token) => $body,
        }
    };
}

impl Isa {
    /// The instruction sets that a kernel's tests cover: those of this machine, and one with sixteen lanes.
    #[cfg(test)]
    pub(crate) fn for_tests() -> Vec<Self> {
        let mut sets = Self::available();
        if cfg!(target_arch = "aarch64") {
            // Arm code is tested in a slow emulator, and x86 covers the other sets.
            sets.truncate(1);
        } else if sets[0].lanes() < crate::simd::MAX_LANES {
            sets.push(Self::Emulated(crate::simd::Emulated));
        }
        sets
    }

    /// Every instruction set that this machine has, best first. The last is always the portable one.
    pub fn available() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Self::Neon),
            Some(Self::Portable(Portable)),
        ];
        detected.into_iter().flatten().collect()
    }

    /// The best instruction set that this machine has, whatever `FRIT_ISA` says.
    pub fn best() -> Self {
        Self::available()[0]
    }

    /// The best instruction set that this machine has and that the `FRIT_ISA` environment variable allows.
    ///
    /// # Errors
    /// When the variable is set to something other than an instruction set's name.
    pub fn from_env() -> Result<Self, UnknownIsa> {
        match std::env::var_os("FRIT_ISA") {
            Some(cap) if !cap.is_empty() => Self::capped(&cap.to_string_lossy()),
            _ => Ok(Self::best()),
        }
    }

    /// The best instruction set that this machine has, among `cap` and those that are narrower.
    ///
    /// # Errors
    /// When `cap` is not the name of an instruction set.
    pub fn capped(cap: &str) -> Result<Self, UnknownIsa> {
        let first = NAMES.iter().position(|name| *name == cap).ok_or_else(|| UnknownIsa(cap.to_owned()))?;
        let allowed = Self::available().into_iter().find(|isa| NAMES[first..].contains(&isa.name()));
        Ok(allowed.unwrap_or(Self::Portable(Portable)))
    }

    /// The name that `FRIT_ISA` knows it by.
    pub fn name(self) -> &'static str {
        fn name<S: Simd>(_: S) -> &'static str {
            S::NAME
        }
        with_token!(self, |s| name(s))
    }

    /// The number of `f32` values in one vector.
    pub fn lanes(self) -> usize {
        fn lanes<S: Simd>(_: S) -> usize {
            S::LANES
        }
        with_token!(self, |s| lanes(s))
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A value of `FRIT_ISA` that names no instruction set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownIsa(String);

impl fmt::Display for UnknownIsa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FRIT_ISA is {:?}, but must be one of {}", self.0, NAMES.join(", "))
    }
}

impl std::error::Error for UnknownIsa {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_available_set_is_chosen_by_its_name() {
        for isa in Isa::available() {
            assert_eq!(Isa::capped(isa.name()), Ok(isa));
        }
        assert_eq!([Isa::capped("amx"), Isa::capped("avx512")], [Ok(Isa::best()), Ok(Isa::best())]);
    }

    #[cfg(not(target_arch = "aarch64"))]
    #[test]
    fn tests_always_cover_sixteen_lanes() {
        let sums: Vec<f32> =
            Isa::for_tests().into_iter().map(|isa| dispatch!(isa, |s| s.sum_lanes(s.splat(1.0)))).collect();
        assert!(sums.contains(&16.0), "{sums:?}");
    }

    #[test]
    fn an_unknown_name_is_refused() {
        let message = Isa::capped("sse9").unwrap_err().to_string();
        assert_eq!(message, "FRIT_ISA is \"sse9\", but must be one of amx, avx512, avx2, neon, portable");
    }
}
