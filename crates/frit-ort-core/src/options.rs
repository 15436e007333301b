//! The options of sessions and runs, and what each means to Frit.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use frit::{CancelToken, Loader, Precision, Profile};

use crate::{Error, Result};

const EXTERNAL_FOLDER: &str = "session.model_external_initializers_file_folder_path";
const DENORMALS: &str = "session.set_denormal_as_zero";
const SHRINK_ARENA: &str = "memory.enable_memory_arena_shrinkage";

/// The starts of the configuration entries that Frit follows, or that change neither results nor speed.
const HARMLESS_ENTRIES: &[&str] = &[
    EXTERNAL_FOLDER,
    DENORMALS,
    "session.load_model_format",
    "session.save_",
    "session.optimized_model_",
    "session.use_ort_model_bytes",
    "session.use_env_allocators",
    "session.use_device_allocator_for_initializers",
    "session.strict_shape_type_inference",
    "session.allow_released_opsets_only",
    "session.record_ep_graph_assignment_info",
];

/// ONNX Runtime's own entries start so. An application may keep others beside them.
const ENTRY_FAMILIES: &[&str] = &["session.", "optimization.", "mlas.", "ep."];

static SEED: Mutex<Option<u64>> = Mutex::new(None);

/// Makes the random operators repeatable in the models that are loaded from now on.
pub fn set_seed(seed: i64) {
    *lock(&SEED) = Some(seed.cast_unsigned());
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where a model is.
pub enum Source<'a> {
    /// In a file.
    Path(&'a Path),
    /// In memory.
    Bytes(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

pub(crate) struct SharedBytes(pub Arc<dyn AsRef<[u8]> + Send + Sync>);

impl AsRef<[u8]> for SharedBytes {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

/// How a session is made. The default is ONNX Runtime's.
#[derive(Clone, Default)]
pub struct SessionOptions {
    /// Free-dimension overrides, replaced initializers, and external data in memory.
    pub loader: Loader,
    /// The CPU threads of one run. With 0, Frit chooses.
    pub intra_op_threads: usize,
    /// Whether the level of optimization is `ORT_DISABLE_ALL`.
    pub disables_optimization: bool,
    /// Whether the execution mode is `ORT_PARALLEL`.
    pub is_parallel: bool,
    /// Whether results must have the same bits in every process.
    pub is_deterministic: bool,
    /// How the profile's file name starts, if there is to be one.
    pub profile_prefix: Option<PathBuf>,
    /// Where ONNX Runtime would write its optimized model.
    pub optimized_model_path: Option<PathBuf>,
    /// The configuration entries.
    pub entries: BTreeMap<String, String>,
    /// Frit's own setting, which overrides a provider's `use_tf32`.
    pub precision: Option<Precision>,
    /// Frit's own setting, which overrides a provider's `gpu_mem_limit`.
    pub memory_limit: Option<usize>,
}

impl SessionOptions {
    pub(crate) fn complete_loader(&self) -> Loader {
        let mut loader = self.loader.clone();
        if let Some(folder) = self.entries.get(EXTERNAL_FOLDER).filter(|folder| !folder.is_empty()) {
            loader.external_folder(folder);
        }
        if let Some(seed) = *lock(&SEED) {
            loader.seed(seed);
        }
        loader
    }

    pub(crate) fn flushes_subnormals(&self) -> bool {
        self.entries.get(DENORMALS).is_some_and(|value| value == "1")
    }

    /// Changes `profile` where these options say so.
    pub(crate) fn apply(&self, profile: &mut Profile) {
        profile.threads = Some(self.intra_op_threads).filter(|&threads| threads > 0).or(profile.threads);
        profile.fusion &= !self.disables_optimization;
        profile.tuning &= !self.is_deterministic;
        profile.precision = self.precision.unwrap_or(profile.precision);
        profile.memory_limit = self.memory_limit.or(profile.memory_limit);
    }

    /// A warning for each setting that would change ONNX Runtime's results or speed, and that Frit ignores.
    pub(crate) fn ignored(&self) -> impl Iterator<Item = String> {
        let starts_with_any = |key: &str, starts: &[&str]| starts.iter().any(|start| key.starts_with(start));
        let entries = self
            .entries
            .iter()
            .filter(move |(key, _)| starts_with_any(key, ENTRY_FAMILIES) && !starts_with_any(key, HARMLESS_ENTRIES));
        let mode = "Frit ignores the execution mode ORT_PARALLEL: it divides each step among the intra-op threads";
        let entries = entries.map(|(key, value)| format!("Frit ignores the configuration entry {key} = {value:?}"));
        self.is_parallel.then(|| mode.to_owned()).into_iter().chain(entries)
    }

    /// The value of a configuration entry.
    ///
    /// # Errors
    /// When there is none.
    pub fn entry(&self, key: &str) -> Result<&str> {
        self.entries.get(key).map(String::as_str).ok_or_else(|| no_entry(key))
    }
}

fn no_entry(key: &str) -> Error {
    Error::invalid(format!("there is no configuration entry {key:?}"))
}

/// Options that any number of runs may share, and that any thread may change.
#[derive(Default)]
pub struct RunOptions {
    stop: Mutex<CancelToken>,
    entries: Mutex<BTreeMap<String, String>>,
}

impl RunOptions {
    /// While this is set, the runs with these options fail.
    pub fn set_terminate(&self, terminate: bool) {
        let mut stop = lock(&self.stop);
        if terminate {
            stop.cancel();
        } else if stop.is_cancelled() {
            *stop = CancelToken::default();
        }
    }

    /// Whether that is set.
    pub fn terminate(&self) -> bool {
        lock(&self.stop).is_cancelled()
    }

    /// Keeps a configuration entry.
    pub fn set_entry(&self, key: &str, value: &str) {
        lock(&self.entries).insert(key.to_owned(), value.to_owned());
    }

    /// The value of a configuration entry.
    ///
    /// # Errors
    /// When there is none.
    pub fn entry(&self, key: &str) -> Result<String> {
        lock(&self.entries).get(key).cloned().ok_or_else(|| no_entry(key))
    }

    /// Whether a run is to free its memory when it ends.
    pub fn shrinks_arena(&self) -> bool {
        lock(&self.entries).get(SHRINK_ARENA).is_some_and(|devices| !devices.is_empty())
    }

    pub(crate) fn token(&self) -> CancelToken {
        lock(&self.stop).clone()
    }
}
