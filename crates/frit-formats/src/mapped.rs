//! Files and buffers as memory that tensors can share.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use frit_ir::{Context, Result, Storage, ensure};
use memmap2::{Mmap, MmapMut};

/// A file that is mapped read-only. Its pages are read when they are first touched.
pub struct MappedFile(Mmap);

impl MappedFile {
    /// Maps the regular file at `path`. It must not be changed while any tensor refers to it.
    pub fn open(path: &Path) -> Result<Arc<dyn Storage>> {
        let place = || format!("cannot read {}", path.display());
        // Opening a pipe would wait for a writer, so the kind is looked at first.
        let metadata = fs::metadata(path).context(place)?;
        ensure!(!metadata.is_dir(), Io, "{}: it is a folder, not a file", place());
        ensure!(metadata.is_file(), Io, "{}: it is not a regular file", place());
        let file = File::open(path).context(place)?;
        // SAFETY: the mapping is only read, and only as plain bytes. That no other process changes the file meanwhile
        // is a documented condition of loading from a path.
        let map = unsafe { Mmap::map(&file) }.context(place)?;
        Ok(Arc::new(Self(map)))
    }
}

impl Storage for MappedFile {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    #[cfg(unix)]
    fn release(&self, range: std::ops::Range<usize>) {
        // A small range shares its pages with its neighbours, and is not worth a system call.
        if range.len() >= 16 << 10 && range.end <= self.0.len() {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the range is inside a shared mapping of a file that is never written, so a dropped page is read
            // again with the same contents. This is only advice, so a failure is of no consequence.
            let _ = unsafe { self.0.unchecked_advise_range(advice, range.start, range.len()) };
        }
    }
}

/// A copy of `bytes` in huge pages, where the system gives them. Reading at random places then finds its pages at once.
pub fn copy_to_huge_pages(bytes: &[u8]) -> Result<Arc<dyn Storage>> {
    let mut pages = MmapMut::map_anon(bytes.len()).context(|| "cannot copy a tensor")?;
    // This is only advice, so a failure is of no consequence.
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    pages.copy_from_slice(bytes);
    Ok(InMemory::share(pages))
}

/// Bytes that are already in memory, such as a `Vec<u8>` or a `&'static [u8]`.
pub struct InMemory<T>(T);

impl<T: AsRef<[u8]> + Send + Sync + 'static> InMemory<T> {
    /// Shares `bytes` without copying them.
    pub fn share(bytes: T) -> Arc<dyn Storage> {
        Arc::new(Self(bytes))
    }
}

impl<T: AsRef<[u8]> + Send + Sync> Storage for InMemory<T> {
    fn bytes(&self) -> &[u8] {
        self.0.as_ref()
    }
}
