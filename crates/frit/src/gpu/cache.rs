//! The kernel cache: each GPU's in memory, and the one on disk that processes share.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;

use frit_ir::error;

use super::Gpu;
use crate::Result;

/// What a GPU's kernel cache has done in this process. Each launch, and each distinct kernel of a model, is one lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStatistics {
    /// The lookups that found a kernel in memory.
    pub memory_hits: u64,
    /// The lookups that found one on disk.
    pub disk_hits: u64,
    /// The lookups that compiled one.
    pub misses: u64,
    /// The kernels that were dropped from memory to make room.
    pub evictions: u64,
    /// The kernels that are in memory now.
    pub entries: usize,
    /// The most that it keeps there.
    pub capacity: usize,
    /// The time that the misses took, summed over threads.
    pub compile_time: Duration,
    /// The time that the hits would have taken to compile.
    pub time_saved: Duration,
}

impl Gpu {
    /// What its kernel cache has done in this process.
    pub fn cache_statistics(&self) -> CacheStatistics {
        let frit_gpu::cache::CacheStatistics {
            memory_hits,
            disk_hits,
            misses,
            evictions,
            entries,
            capacity,
            compile_time,
            time_saved,
            ..
        } = self.inner.cache_statistics();
        CacheStatistics { memory_hits, disk_hits, misses, evictions, entries, capacity, compile_time, time_saved }
    }

    /// Changes how many kernels its cache keeps in memory, from 4,096. Those that were used longest ago go first.
    ///
    /// Programs and recordings keep their own kernels, whatever the cache drops.
    pub fn set_cache_capacity(&self, capacity: NonZeroUsize) {
        self.inner.set_cache_capacity(capacity);
    }
}

/// The folder that keeps compiled CUDA kernels between processes.
#[derive(Clone, Debug)]
pub struct DiskCache(frit_gpu::cache::DiskCache);

/// What a [`DiskCache`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskUsage {
    /// The number of kernels.
    pub entries: usize,
    /// Their size.
    pub bytes: u64,
}

impl DiskCache {
    /// The one that this process uses: in `FRIT_CACHE_DIR`, or else in the user's cache folder.
    ///
    /// # Errors
    /// When there is neither.
    pub fn from_environment() -> Result<Self> {
        let cache = frit_gpu::cache::DiskCache::from_environment();
        cache.map(Self).ok_or_else(|| error!(Io, "this user has no cache folder: set FRIT_CACHE_DIR"))
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        self.0.folder()
    }

    /// The bytes that it may reach.
    pub fn limit(&self) -> u64 {
        self.0.limit()
    }

    /// What it holds.
    ///
    /// # Errors
    /// When the folder cannot be read.
    pub fn usage(&self) -> Result<DiskUsage> {
        self.0.usage().map(usage)
    }

    /// Removes every kernel, and nothing else. Gives what it removed.
    ///
    /// # Errors
    /// When the folder cannot be read, or a kernel cannot be removed.
    pub fn clear(&self) -> Result<DiskUsage> {
        self.0.clear().map(usage)
    }
}

fn usage(frit_gpu::cache::DiskUsage { entries, bytes, .. }: frit_gpu::cache::DiskUsage) -> DiskUsage {
    DiskUsage { entries, bytes }
}
