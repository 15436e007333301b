//! Files and buffers as memory that tensors can share.
//!
//! A mapping of a user's file would follow that file: `cp` over it mixes two models, and truncating it kills the process
//! with SIGBUS. So a small file is read, and a large one is copied to a *snapshot*, a temporary file with no name, which
//! is mapped in its place. The snapshot's pages can be given back once weights are packed, and read again later.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use frit_ir::{Bytes, Context, Result, Storage, ensure, error};
use memmap2::{Mmap, MmapMut, MmapOptions};

/// A file up to this size is kept in memory.
const LARGEST_READ: usize = 4 << 20;

/// How many bytes tell one kind of file from another.
const HEAD: u64 = 256;

/// The contents of the regular file at `path`. Nothing that happens to the file later changes them, unless the user asks
/// with `FRIT_MMAP=1` to map files where they are.
pub fn open(path: &Path) -> Result<Arc<dyn Storage>> {
    let in_place = std::env::var_os("FRIT_MMAP").is_some_and(|value| value == "1");
    if in_place { map_in_place(path) } else { copy(path, snapshot_folder) }
}

/// The first bytes of a file, by which one of the wrong kind is refused before it is copied.
pub fn head(path: &Path) -> Result<Vec<u8>> {
    let mut head = Vec::new();
    open_regular(path)?.take(HEAD).read_to_end(&mut head).context(|| cannot_read(path))?;
    Ok(head)
}

/// Maps a file that is never written in place.
pub(crate) fn map_in_place(path: &Path) -> Result<Arc<dyn Storage>> {
    let file = open_regular(path)?;
    // SAFETY: the mapping is only read, and only as plain bytes. The file does not change meanwhile: it is a blob of the
    // hub's cache, which is replaced by renaming, or the user promised so by setting `FRIT_MMAP`.
    let map = unsafe { Mmap::map(&file) }.context(|| cannot_read(path))?;
    Ok(Arc::new(Mapped(map)))
}

/// A file's text: UTF-8, or what its byte order mark says.
pub fn text(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// The value in a JSON file.
#[cfg(feature = "tensor-files")]
pub fn json<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_str(&text(bytes)).map_err(|cause| error!(Invalid, "{cause}"))
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

pub(crate) fn open_regular(path: &Path) -> Result<File> {
    // Opening a pipe would wait for a writer, so the kind is looked at first.
    let metadata = fs::metadata(path).context(|| cannot_read(path))?;
    ensure!(!metadata.is_dir(), Io, "{}: it is a folder, not a file", cannot_read(path));
    ensure!(metadata.is_file(), Io, "{}: it is not a regular file", cannot_read(path));
    File::open(path).context(|| cannot_read(path))
}

/// Linux often keeps `/tmp` in memory, and has `/var/tmp` for large files.
fn snapshot_folder() -> PathBuf {
    let is_default = cfg!(target_os = "linux") && std::env::var_os("TMPDIR").is_none_or(|folder| folder.is_empty());
    if is_default { "/var/tmp".into() } else { std::env::temp_dir() }
}

fn copy(path: &Path, folder: impl FnOnce() -> PathBuf) -> Result<Arc<dyn Storage>> {
    let mut file = open_regular(path)?;
    let version = |file: &File| file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()));
    let before = version(&file).context(|| cannot_read(path))?;
    let length = usize::try_from(before.0).map_err(|_| error!(Io, "{}: it is too large", cannot_read(path)))?;
    let contents = if length <= LARGEST_READ {
        read(&mut file, length)
    } else {
        let folder = folder();
        snapshot(&mut file, length, &folder).or_else(|cause| {
            let contents = read(&mut file, length)?;
            tracing::warn!(
                "{} is held in memory, which takes {}, as it cannot be copied to {}: {cause}. Set TMPDIR to a folder \
                 with room",
                path.display(),
                Bytes(length),
                folder.display()
            );
            Ok(contents)
        })
    };
    let is_steady = version(&file).is_ok_and(|after| after == before);
    ensure!(is_steady, Io, "{}: it changed while it was being read", cannot_read(path));
    contents.context(|| cannot_read(path))
}

fn read(file: &mut File, length: usize) -> io::Result<Arc<dyn Storage>> {
    let mut pages = huge_pages(length)?;
    file.rewind()?;
    file.read_exact(&mut pages)?;
    Ok(InMemory::share(pages))
}

fn snapshot(file: &mut File, length: usize, folder: &Path) -> io::Result<Arc<dyn Storage>> {
    let mut copy = tempfile::tempfile_in(folder)?;
    // Address space and disk space come first, so that a lack of either shows before anything is copied.
    reserve(&copy, length as u64)?;
    // SAFETY: the file has no name, so only this function can write it, and it is written whole before the mapping is read.
    let map = unsafe { MmapOptions::new().len(length).map(&copy) }?;
    if io::copy(&mut file.take(length as u64), &mut copy)? < length as u64 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(Arc::new(Mapped(map)))
}

/// Gives `file` this length.
fn reserve(file: &File, length: u64) -> io::Result<()> {
    // Writing past `ulimit -f` raises a signal that ends the process.
    #[cfg(unix)]
    if rustix::process::getrlimit(rustix::process::Resource::Fsize).current.is_some_and(|limit| limit < length) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    #[cfg(target_os = "linux")]
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, length) {
        Err(rustix::io::Errno::OPNOTSUPP) => {}
        reserved => return Ok(reserved?),
    }
    file.set_len(length)
}

/// A file that is mapped read-only. Its pages are read when they are first touched.
struct Mapped(Mmap);

impl Storage for Mapped {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    #[cfg(unix)]
    fn release(&self, range: std::ops::Range<usize>) {
        // A small range shares its pages with its neighbors, and is not worth a system call.
        if range.len() >= 16 << 10 && range.end <= self.0.len() {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the range is inside a shared mapping of a file that is never written, so a dropped page is read
            // again with the same contents. This is only advice, so a failure is of no consequence.
            let _ = unsafe { self.0.unchecked_advise_range(advice, range.start, range.len()) };
        }
    }
}

/// Zeros, in huge pages where the system gives them. Reading at random places then finds its pages at once.
fn huge_pages(length: usize) -> io::Result<MmapMut> {
    let pages = MmapMut::map_anon(length)?;
    // This is only advice, so a failure is of no consequence.
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    Ok(pages)
}

/// A copy of `bytes` in huge pages.
pub fn copy_to_huge_pages(bytes: &[u8]) -> Result<Arc<dyn Storage>> {
    let mut pages = huge_pages(bytes.len()).context(|| "cannot copy a tensor")?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contents_outlive_their_file_with_or_without_a_snapshot() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("weights");
        for (length, snapshots) in [(0, "."), (5, "."), (LARGEST_READ + 5, "."), (LARGEST_READ + 5, "missing")] {
            let written: Vec<_> = (0..length).map(|at| (at % 251) as u8).collect();
            fs::write(&path, &written).unwrap();
            let contents = copy(&path, || folder.path().join(snapshots)).unwrap();
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1, "a snapshot has no name");
            for later in [vec![7; length], Vec::new()] {
                fs::write(&path, later).unwrap();
                contents.release(0..length);
                assert!(contents.bytes() == written);
            }
        }
    }
}
