//! Compiled kernels on disk, one in each file.
//!
//! A file holds a checksum, the time that compiling took, and the binary. The checksum covers the key too, so a file
//! that is cut short, changed or renamed is a miss. Files appear by renaming, so processes need no lock. Whatever goes
//! wrong here costs only time.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use frit_ir::{Context, Result, Signature};

const EXTENSION: &str = "frit-kernel";

/// A folder of compiled kernels with a bound on its size.
#[derive(Clone, Debug)]
pub struct DiskCache {
    folder: PathBuf,
    limit: u64,
    /// What this process may still write before it measures the folder again.
    allowance: Arc<AtomicU64>,
}

/// What a [`DiskCache`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskUsage {
    /// The number of kernels.
    pub entries: usize,
    /// Their size.
    pub bytes: u64,
}

struct Entry {
    path: PathBuf,
    bytes: u64,
    used: SystemTime,
}

impl DiskCache {
    /// The size that a folder may reach unless it is given another.
    pub const DEFAULT_LIMIT: u64 = 1 << 30;

    /// A cache in `folder`, which is made when it is first written to.
    pub fn new(folder: impl Into<PathBuf>, limit: u64) -> Self {
        Self { folder: folder.into(), limit, allowance: Arc::default() }
    }

    /// The cache in `FRIT_CACHE_DIR`, or else in the user's cache folder, if there is one.
    pub fn from_environment() -> Option<Self> {
        let chosen = std::env::var_os("FRIT_CACHE_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let folder = chosen.or_else(|| Some(dirs::cache_dir()?.join("frit").join("kernels")))?;
        Some(Self::new(folder, Self::DEFAULT_LIMIT))
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The size that it may reach.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// What it holds.
    pub fn usage(&self) -> Result<DiskUsage> {
        Ok(total(&self.entries().context(|| self.folder.display())?))
    }

    /// Removes every kernel, and nothing else. Gives what it removed.
    pub fn clear(&self) -> Result<DiskUsage> {
        let entries = self.entries().context(|| self.folder.display())?;
        entries.iter().try_for_each(|entry| remove(&entry.path).context(|| entry.path.display()))?;
        Ok(total(&entries))
    }

    fn path(&self, key: Signature) -> PathBuf {
        self.folder.join(format!("{key}.{EXTENSION}"))
    }

    fn entries(&self) -> io::Result<Vec<Entry>> {
        let files = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            files => files?,
        };
        // Another process may remove a file at any moment.
        let entry = |file: fs::DirEntry| {
            let (path, metadata) = (file.path(), file.metadata().ok()?);
            let is_kernel = metadata.is_file() && path.extension()? == EXTENSION;
            is_kernel.then_some(Entry { path, bytes: metadata.len(), used: metadata.modified().ok()? })
        };
        Ok(files.flatten().filter_map(entry).collect())
    }

    /// The binary, and the time that compiling it took.
    pub(super) fn read(&self, key: Signature) -> Option<(Vec<u8>, Duration)> {
        let (file, mut bytes) = (File::open(self.path(key)).ok()?, Vec::new());
        (&file).take(self.limit).read_to_end(&mut bytes).ok()?;
        let (stored, contents) = bytes.split_first_chunk::<32>()?;
        let (micros, binary) = contents.split_first_chunk::<8>()?;
        if checksum(key, contents) != *stored {
            tracing::debug!("{} is damaged, and its kernel will be compiled again", self.path(key).display());
            return None;
        }
        // The time of the last use decides what is removed first.
        _ = file.set_modified(SystemTime::now());
        Some((binary.to_vec(), Duration::from_micros(u64::from_le_bytes(*micros))))
    }

    pub(super) fn write(&self, key: Signature, binary: &[u8], time: Duration) {
        if let Err(error) = self.try_write(key, &[&(time.as_micros() as u64).to_le_bytes(), binary].concat()) {
            tracing::debug!("a kernel is not kept in {}: {error}", self.folder.display());
        }
    }

    fn try_write(&self, key: Signature, contents: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        // With the same extension, what a killed process leaves behind is counted and removed like any other file.
        let mut file = tempfile::Builder::new().suffix(&format!(".{EXTENSION}")).tempfile_in(&self.folder)?;
        file.write_all(&checksum(key, contents))?;
        file.write_all(contents)?;
        file.persist(self.path(key))?;
        let spend = |allowance: u64| allowance.checked_sub(contents.len() as u64 + 32);
        if self.allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_err() {
            self.trim()?;
        }
        Ok(())
    }

    /// Removes the kernels that were used longest ago, until an eighth of the limit is free.
    fn trim(&self) -> io::Result<()> {
        let (mut entries, room) = (self.entries()?, self.limit / 8);
        entries.sort_unstable_by_key(|entry| entry.used);
        let mut bytes = total(&entries).bytes;
        for entry in entries {
            if bytes > self.limit - room {
                remove(&entry.path)?;
                bytes -= entry.bytes;
            }
        }
        self.allowance.store(room, Ordering::Relaxed);
        Ok(())
    }
}

fn checksum(key: Signature, contents: &[u8]) -> [u8; 32] {
    *blake3::Hasher::new().update(key.to_string().as_bytes()).update(contents).finalize().as_bytes()
}

fn total(entries: &[Entry]) -> DiskUsage {
    DiskUsage { entries: entries.len(), bytes: entries.iter().map(|entry| entry.bytes).sum() }
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
