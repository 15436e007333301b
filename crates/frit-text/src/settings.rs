//! A model's JSON files and GGUF metadata, read key by key so that what is left over can be refused.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;

use frit::{Checkpoint, Error, Result};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::error::{Context, invalid};

/// The largest size that a setting may give. Products of two then can't overflow.
const MOST_SIZE: usize = 1 << 24;

/// A file's text: UTF-8, or what its byte order mark says.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(Error::from).context(format_args!("cannot read {}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// A JSON object. A key whose value is `null` counts as missing.
#[derive(Default)]
pub(crate) struct Settings {
    /// What errors put before a key.
    prefix: String,
    /// Each value, and whether it has been read.
    values: BTreeMap<String, (Box<RawValue>, Cell<bool>)>,
}

impl Settings {
    pub fn parse(json: &str) -> Result<Self> {
        let values: BTreeMap<String, Box<RawValue>> = serde_json::from_str(json).map_err(invalid)?;
        let values = values.into_iter().map(|(key, value)| (key, (value, Cell::new(false)))).collect();
        Ok(Self { prefix: String::new(), values })
    }

    pub fn open(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path)?).context(path.display())
    }

    /// With no keys, if there is no such file.
    pub fn open_optional(path: &Path) -> Result<Self> {
        if path.exists() { Self::open(path) } else { Ok(Self::default()) }
    }

    pub fn of_gguf(path: &Path) -> Result<Self> {
        let is_weights = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors"));
        ensure!(!is_weights, Invalid, "{} holds only weights: give its folder", path.display());
        Self::parse(&Checkpoint::read_metadata(path)?)
    }

    /// Whether the key is there, even as `null`.
    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    pub fn get<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some((value, is_read)) = self.values.get(key) else { return Ok(None) };
        is_read.set(true);
        serde_json::from_str(value.get()).map_err(|cause| {
            let cause = cause.to_string();
            // The position counts from the value's start, and would mislead.
            error!(Invalid, "{}: {}", self.name(key), cause.split(" at line ").next().unwrap_or_default())
        })
    }

    pub fn require<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| error!(Invalid, "{} is missing", self.name(key)))
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// A positive size, which is required unless there is a default.
    pub fn size(&self, key: &str, default: impl Into<Option<usize>>) -> Result<usize> {
        let size = self.get(key)?.or(default.into()).map_or_else(|| self.require(key), Ok)?;
        self.checked(key, size)
    }

    pub fn checked(&self, key: &str, size: usize) -> Result<usize> {
        ensure!(
            (1..=MOST_SIZE).contains(&size),
            Invalid,
            "{} must be from 1 to {MOST_SIZE}, not {size}",
            self.name(key)
        );
        Ok(size)
    }

    /// A positive number, which is required unless there is a default.
    pub fn positive(&self, key: &str, default: impl Into<Option<f32>>) -> Result<f32> {
        let number: f32 = self.get(key)?.or(default.into()).map_or_else(|| self.require(key), Ok)?;
        ensure!(number > 0.0 && number.is_finite(), Invalid, "{} must be positive, not {number}", self.name(key));
        Ok(number)
    }

    /// A list, or one value that stands for `count` equal ones.
    pub fn list<'a, T: Deserialize<'a> + Clone>(&'a self, key: &str, count: usize) -> Result<Option<Vec<T>>> {
        match self.values.get(key) {
            Some((value, _)) if value.get().starts_with('[') => self.get(key),
            _ => Ok(self.get(key)?.map(|value| vec![value; count])),
        }
    }

    /// A value for each of `count` layers, or one for all.
    pub fn per_layer<'a, T: Deserialize<'a> + Clone>(&'a self, key: &str, count: usize) -> Result<Option<Vec<T>>> {
        let list = self.list(key, count)?;
        let found = list.as_ref().map_or(count, Vec::len);
        ensure!(found >= count, Invalid, "{} has {found} entries for {count} layers", self.name(key));
        Ok(list)
    }

    pub fn nested(&self, key: &str) -> Result<Option<Self>> {
        let Some(value) = self.get::<&RawValue>(key)? else { return Ok(None) };
        let nested = Self::parse(value.get()).context(self.name(key))?;
        Ok(Some(Self { prefix: format!("{}{key}.", self.prefix), ..nested }))
    }

    /// The settings whose dotted keys start with `section`.
    pub fn section(&self, section: &str) -> Self {
        let prefix = format!("{section}.");
        let inside =
            self.values.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.into(), value.clone())));
        Self { values: inside.collect(), prefix }
    }

    /// Refuses the first key that has not been read, is not switched off, and `matters`.
    pub fn refuse_unread(&self, matters: impl Fn(&str) -> bool) -> Result<()> {
        for (key, (value, is_read)) in &self.values {
            let is_off = matches!(value.get(), "null" | "false" | "0" | "0.0" | "[]" | "{}");
            ensure!(is_read.get() || is_off || !matters(key), Unsupported, "Frit does not know {}", self.name(key));
        }
        Ok(())
    }

    /// The error for a value that Frit does not know.
    pub fn unknown(&self, key: &str, value: &str) -> Error {
        error!(Unsupported, "{} is {value:?}, which Frit does not know", self.name(key))
    }

    fn name(&self, key: &str) -> String {
        format!("the setting {:?}", format!("{}{key}", self.prefix))
    }
}
