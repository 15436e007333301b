//! Compile profiles, and their TOML form.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use frit_formats::file;
use frit_ir::{Context, ensure, error};
use serde::Deserialize;

use crate::{Error, Precision, Result};
use frit_ir::parse_size;

/// The format version that is written, and the newest that is read.
const VERSION: usize = 1;

/// The most threads that a profile may ask for.
const MAX_THREADS: usize = 1024;

/// How a model is compiled. It prints as TOML, and parses from it. Every key may be left out:
///
/// ```
/// let profile: frit::Profile = r#"
///     version = 1
///     precision = "f32"
///     threads = 4
///     fusion = true
///     tuning = true
///     memory_limit = "2GiB"
/// "#.parse()?;
/// assert_eq!(profile, frit::Profile::default().with_threads(4).with_memory_limit(2 << 30));
/// # Ok::<(), frit::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Profile {
    /// The least precision allowed. By default, the model's own types.
    pub precision: Precision,
    /// The CPU threads that one run uses. By default, the physical cores, or fewer if the process may use fewer.
    pub threads: Option<usize>,
    /// Whether operators are fused, as they are by default.
    pub fusion: bool,
    /// Whether a GPU times its candidate kernels for a step and keeps the fastest, as it does by default. Without that,
    /// results have the same bits in every process.
    pub tuning: bool,
    /// The most bytes that the weights and one run may take together. By default, what the machine has.
    pub memory_limit: Option<usize>,
}

impl Default for Profile {
    fn default() -> Self {
        Self { precision: Precision::F32, threads: None, fusion: true, tuning: true, memory_limit: None }
    }
}

impl Profile {
    /// Reads a TOML file.
    ///
    /// # Errors
    /// When the file can't be read, or has a key or a value that a profile does not have.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || std::fs::read(path).map_err(Error::from).and_then(|bytes| file::text(&bytes).parse());
        read().context(|| path.display())
    }

    /// With another [`precision`](Self::precision).
    #[must_use]
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// With this many [`threads`](Self::threads).
    #[must_use]
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// With [`fusion`](Self::fusion) on or off.
    #[must_use]
    pub fn with_fusion(self, fusion: bool) -> Self {
        Self { fusion, ..self }
    }

    /// With [`tuning`](Self::tuning) on or off.
    #[must_use]
    pub fn with_tuning(self, tuning: bool) -> Self {
        Self { tuning, ..self }
    }

    /// With a [`memory_limit`](Self::memory_limit), in bytes.
    #[must_use]
    pub fn with_memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// The number of threads that it stands for on this machine.
    pub(crate) fn thread_count(&self) -> Result<usize> {
        let threads = self.threads.unwrap_or_else(|| frit_cpu::default_threads().min(MAX_THREADS));
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            Invalid,
            "threads must be from 1 to {MAX_THREADS}, not {threads}"
        );
        Ok(threads)
    }
}

/// The file's version, which is read first: a newer format may have keys that this one lacks.
#[derive(Deserialize)]
struct Versioned {
    version: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    #[serde(rename = "version")]
    _version: Option<usize>,
    precision: Option<String>,
    threads: Option<usize>,
    fusion: Option<bool>,
    tuning: Option<bool>,
    memory_limit: Option<Size>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a size must be a number of bytes, or a text such as \"2GiB\"")]
enum Size {
    Bytes(usize),
    Text(String),
}

impl FromStr for Profile {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |cause: toml::de::Error| error!(Invalid, "{}", cause.to_string().trim_end());
        let version = toml::from_str::<Versioned>(text).map_err(invalid)?.version.unwrap_or(1);
        ensure!(
            (1..=VERSION).contains(&version),
            Unsupported,
            "profile version {version} is unknown; this Frit reads {VERSION}"
        );
        let (stored, default) = (toml::from_str::<Stored>(text).map_err(invalid)?, Self::default());
        let bytes = |size| match size {
            Size::Bytes(bytes) => Ok(bytes),
            Size::Text(text) => parse_size(&text).context(|| "memory_limit"),
        };
        let profile = Self {
            precision: stored.precision.map_or(Ok(default.precision), |name| name.parse())?,
            threads: stored.threads,
            fusion: stored.fusion.unwrap_or(default.fusion),
            tuning: stored.tuning.unwrap_or(default.tuning),
            memory_limit: stored.memory_limit.map(bytes).transpose()?,
        };
        profile.thread_count()?;
        Ok(profile)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "version = {VERSION}\nprecision = \"{}\"\nfusion = {}", self.precision, self.fusion)?;
        writeln!(f, "tuning = {}", self.tuning)?;
        let optional = [("threads", self.threads), ("memory_limit", self.memory_limit)];
        optional.iter().try_for_each(|(key, value)| value.map_or(Ok(()), |value| writeln!(f, "{key} = {value}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_printed_profile_parses_back() {
        let custom = Profile::default().with_precision(Precision::Bf16).with_threads(3).with_fusion(false);
        for profile in [Profile::default(), custom.with_tuning(false).with_memory_limit(usize::MAX)] {
            assert_eq!(profile.to_string().parse(), Ok(profile));
        }
    }

    #[test]
    fn files_from_windows_open() {
        let text = "\u{feff}# cores\r\nthreads = 0x1_0\r\n";
        let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &wide] {
            assert_eq!(file::text(bytes).parse(), Ok(Profile::default().with_threads(16)));
        }
        assert_eq!(text.parse(), Ok(Profile::default().with_threads(16)));
    }

    #[test]
    fn mistakes_are_named() {
        for (text, message) in [
            ("thread = 2", "unknown field `thread`"),
            ("threads = 0", "threads must be from 1"),
            ("threads = \"2\"", "threads = \"2\""),
            ("memory_limit = -1", "a size must be"),
            ("precision = \"int8\"", "precision \"int8\" is not"),
            ("memory_limit = \"lots\"", "\"lots\" is not a size"),
            ("anew = 1\nversion = 2", "profile version 2 is unknown"),
            ("fusion = yes", "line 1"),
        ] {
            let error = text.parse::<Profile>().unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
