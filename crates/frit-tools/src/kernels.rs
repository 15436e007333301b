//! The source of a model's GPU kernels, and the cache that keeps them compiled.

use frit::Profile;
use frit::gpu::{DiskCache, KernelSource, Language};
use frit_ir::{Bytes, Result};

use crate::feed::Feed;
use crate::runner::{Runner, arguments};

/// Every distinct kernel of a model, each under a comment that says what it computes.
pub fn sources(model: &Runner, feed: &Feed, language: Language, profile: Profile) -> Result<String> {
    let kernels = model.program().model().kernel_sources(language, profile, arguments(feed))?;
    let print = |(KernelSource { operation, source, .. }, number): (_, usize)| {
        format!("// Kernel {number}: {}\n{source}", operation.escape_debug())
    };
    Ok(kernels.into_iter().zip(1..).map(print).collect::<Vec<_>>().join("\n"))
}

/// Where the cache is, and what it holds.
pub fn cache_info() -> Result<String> {
    let cache = DiskCache::from_environment()?;
    let usage = cache.usage()?;
    let [bytes, limit] = [usage.bytes, cache.limit()].map(|bytes| Bytes(bytes as usize));
    Ok(format!(
        "folder   {}\nkernels  {}\nsize     {bytes}, of {limit} at most",
        cache.folder().display(),
        usage.entries
    ))
}

/// Empties the cache, and says what it held.
pub fn clear_cache() -> Result<String> {
    let cache = DiskCache::from_environment()?;
    let removed = cache.clear()?;
    Ok(format!(
        "removed {} kernels ({}) from {}",
        removed.entries,
        Bytes(removed.bytes as usize),
        cache.folder().display()
    ))
}
