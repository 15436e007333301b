//! Keeps compiled kernels: loaded ones in memory, and their binaries on disk.
//!
//! In memory the key is a kernel's structure, and each device has a cache of its own. On disk the key is the printed
//! source with the device's identity, which holds the compiler's version. A precision changes a kernel's types, and so
//! both keys.

mod disk;
#[cfg(test)]
mod tests;

use std::num::NonZeroUsize;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use frit_ir::{Result, Signature};
use lru::LruCache;

pub use disk::{DiskCache, DiskUsage};

/// The most choices that stay in memory.
const CHOICES: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();

/// How a [`KernelCache`] is set up.
#[derive(Clone, Debug)]
pub struct CacheOptions {
    /// The most kernels that stay loaded when nothing else holds them.
    pub capacity: NonZeroUsize,
    /// Where binaries are kept between processes.
    pub disk: Option<DiskCache>,
}

impl Default for CacheOptions {
    fn default() -> Self {
        Self { capacity: const { NonZeroUsize::new(4096).unwrap() }, disk: DiskCache::from_environment() }
    }
}

/// What a cache has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStatistics {
    /// The kernels that were found loaded.
    pub memory_hits: u64,
    /// The kernels that were found on disk.
    pub disk_hits: u64,
    /// The kernels that were compiled.
    pub misses: u64,
    /// The kernels that were dropped from memory to make room.
    pub evictions: u64,
    /// The kernels that are in memory now.
    pub entries: usize,
    /// The most that it keeps there.
    pub capacity: usize,
    /// The time that the misses took, summed over threads.
    pub compile_time: Duration,
    /// The time that the hits took when they were compiled.
    pub time_saved: Duration,
}

/// How a kernel that is not in memory is made.
pub trait Recipe<T> {
    /// Its source code.
    fn source(&self) -> String;
    /// Its binary.
    fn compile(&self, source: &str) -> Result<Vec<u8>>;
    /// The kernel, from a binary that `compile` gave for the same source, in this process or another.
    fn load(&self, binary: &[u8]) -> Result<T>;
}

/// The kernels of one device.
pub struct KernelCache<T> {
    state: Mutex<State<T>>,
    /// With the device's identity.
    disk: Option<(DiskCache, String)>,
}

struct State<T> {
    /// Each kernel, and the time that compiling it took.
    entries: LruCache<Signature, (T, Duration)>,
    /// The candidates that timing has chosen.
    choices: LruCache<Signature, usize>,
    statistics: CacheStatistics,
}

impl<T: Clone> KernelCache<T> {
    /// An empty cache. It only uses the disk for a device that has an `identity`.
    pub fn new(options: CacheOptions, identity: Option<String>) -> Self {
        let mut entries = LruCache::unbounded();
        entries.resize(options.capacity);
        let mut choices = LruCache::unbounded();
        choices.resize(CHOICES);
        let state = Mutex::new(State { entries, choices, statistics: CacheStatistics::default() });
        Self { state, disk: options.disk.zip(identity) }
    }

    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What it has done so far.
    pub fn statistics(&self) -> CacheStatistics {
        let state = self.state();
        CacheStatistics { entries: state.entries.len(), capacity: state.entries.cap().get(), ..state.statistics }
    }

    /// Changes how many kernels it keeps in memory, dropping those that were used longest ago.
    pub fn set_capacity(&self, capacity: NonZeroUsize) {
        let State { entries, statistics, .. } = &mut *self.state();
        statistics.evictions += entries.len().saturating_sub(capacity.get()) as u64;
        entries.resize(capacity);
    }

    /// Which of some candidates was the fastest, if they have been timed in this process or another.
    pub fn choice(&self, candidates: Signature) -> Option<usize> {
        if let Some(&known) = self.state().choices.get(&candidates) {
            return Some(known);
        }
        let (disk, identity) = self.disk.as_ref()?;
        let (bytes, _) = disk.read(Signature::of(&(identity, candidates)))?;
        let stored = u32::from_le_bytes(bytes.try_into().ok()?) as usize;
        Some(*self.state().choices.get_or_insert(candidates, || stored))
    }

    /// Keeps a choice, unless another thread has just made one. Gives the one that stands.
    pub fn keep_choice(&self, candidates: Signature, fastest: usize) -> usize {
        let kept = *self.state().choices.get_or_insert(candidates, || fastest);
        if let Some((disk, identity)) = &self.disk {
            disk.write(Signature::of(&(identity, candidates)), &(kept as u32).to_le_bytes(), Duration::ZERO);
        }
        kept
    }

    /// The kernel with this signature, if it is in memory.
    pub fn get(&self, signature: &Signature) -> Option<T> {
        let mut state = self.state();
        let (kernel, time) = state.entries.get(signature)?.clone();
        state.statistics.memory_hits += 1;
        state.statistics.time_saved += time;
        Some(kernel)
    }

    /// The kernel with this signature: from memory, from disk, or newly compiled. No lock is held while it is made.
    pub fn get_or_make(&self, signature: Signature, recipe: &dyn Recipe<T>) -> Result<T> {
        if let Some(kernel) = self.get(&signature) {
            return Ok(kernel);
        }
        let (start, source) = (Instant::now(), recipe.source());
        let disk = self.disk.as_ref().map(|(disk, identity)| (disk, Signature::of(&(identity, &source))));
        let stored = disk.and_then(|(disk, key)| disk.read(key));
        let found = stored.and_then(|(binary, time)| Some((recipe.load(&binary).ok()?, time)));
        let is_hit = found.is_some();
        let (kernel, time) = match found {
            Some(found) => found,
            None => {
                let binary = recipe.compile(&source)?;
                let (kernel, time) = (recipe.load(&binary)?, start.elapsed());
                // A driver that compiles as it loads has nothing to keep.
                disk.filter(|_| binary != source.as_bytes()).inspect(|(disk, key)| disk.write(*key, &binary, time));
                (kernel, time)
            }
        };
        let State { entries, statistics, .. } = &mut *self.state();
        *if is_hit { &mut statistics.disk_hits } else { &mut statistics.misses } += 1;
        *if is_hit { &mut statistics.time_saved } else { &mut statistics.compile_time } += time;
        let dropped = entries.push(signature, (kernel.clone(), time));
        statistics.evictions += u64::from(dropped.is_some_and(|(other, _)| other != signature));
        Ok(kernel)
    }
}
