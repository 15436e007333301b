//! Compile profiles, and their TOML form.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use frit_ir::{Context, bail, ensure, error};
use toml::de::{DeTable, DeValue};

use crate::memory::parse_size;
use crate::{Error, Precision, Result};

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
    /// The CPU threads that one run uses. By default, the cores that the process may use.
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
        let read = || std::fs::read(path).map_err(Error::from).and_then(|bytes| decode(&bytes)?.parse());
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

    fn set(&mut self, key: &str, value: &DeValue<'_>) -> Result<()> {
        let wrong = |wanted: &str| error!(Invalid, "it must be {wanted}");
        match key {
            "version" => {}
            "precision" => {
                self.precision = value.as_str().ok_or_else(|| wrong("a string, such as \"f32\""))?.parse()?
            }
            "threads" => self.threads = Some(count(value)?),
            "fusion" => self.fusion = value.as_bool().ok_or_else(|| wrong("true or false"))?,
            "tuning" => self.tuning = value.as_bool().ok_or_else(|| wrong("true or false"))?,
            "memory_limit" => self.memory_limit = Some(value.as_str().map_or_else(|| count(value), parse_size)?),
            _ => bail!(
                Invalid,
                "there is no such key; a profile has version, precision, threads, fusion, tuning and memory_limit"
            ),
        }
        self.thread_count().map(drop)
    }
}

fn count(value: &DeValue<'_>) -> Result<usize> {
    let number = value.as_integer().and_then(|integer| usize::from_str_radix(integer.as_str(), integer.radix()).ok());
    number.ok_or_else(|| error!(Invalid, "it must be a whole number that is not negative"))
}

/// UTF-8, or the UTF-16 that some Windows tools save.
fn decode(bytes: &[u8]) -> Result<String> {
    let wide = |unit: fn([u8; 2]) -> u16| {
        let (units, rest) = bytes.as_chunks();
        String::from_utf16(&units.iter().copied().map(unit).collect::<Vec<_>>()).ok().filter(|_| rest.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec()).ok(),
    };
    text.ok_or_else(|| error!(Invalid, "a profile must be text in UTF-8"))
}

impl FromStr for Profile {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let table = DeTable::parse(text.trim_start_matches('\u{feff}'));
        let table = table.map_err(|cause| error!(Invalid, "{}", cause.to_string().trim_end()))?.into_inner();
        let entries = || table.iter().map(|(key, value)| (&**key.get_ref(), value.get_ref()));
        // A newer format may have keys that this one lacks, so its version is the better message.
        if let Some((_, version)) = entries().find(|(key, _)| *key == "version") {
            let version = count(version).context(|| "version")?;
            ensure!(
                (1..=VERSION).contains(&version),
                Unsupported,
                "profile version {version} is unknown; this Frit reads {VERSION}"
            );
        }
        let mut profile = Self::default();
        entries().try_for_each(|(key, value)| profile.set(key, value).context(|| format!("key {key:?}")))?;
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
        for profile in [Profile::default(), custom.with_tuning(false).with_memory_limit(123)] {
            assert_eq!(profile.to_string().parse(), Ok(profile));
        }
    }

    #[test]
    fn files_from_windows_open() {
        let text = "\u{feff}# cores\r\nthreads = 0x1_0\r\n";
        let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &wide] {
            assert_eq!(decode(bytes).unwrap().parse(), Ok(Profile::default().with_threads(16)));
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, message) in [
            ("thread = 2", "key \"thread\": there is no such key"),
            ("threads = 0", "threads must be from 1"),
            ("threads = \"2\"", "must be a whole number"),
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
