//! The hub's cache on disk. A repository's folder holds each file's contents as `blobs/ETAG`, a link to that as
//! `snapshots/COMMIT/FILE`, and the newest commit's name in `refs/main`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use frit_formats::tensors::write_whole;
use frit_ir::{Context, Result, error};

use super::client::Version;
use super::{is_word, variable};

fn home() -> Option<PathBuf> {
    let caches =
        || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

/// The user's token: from the environment, or as `hf auth login` saved it.
pub(super) fn token() -> Option<String> {
    let file = || variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(home()?.join("token")));
    let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(file()?).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// One repository's folder.
pub(super) struct Cache(PathBuf);

impl Cache {
    pub fn new(repository: &str) -> Result<Self> {
        let root = variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
        let root = root.ok_or_else(|| error!(Io, "there is no home folder for the cache: set HF_HOME"))?;
        Ok(Self(root.join(format!("models--{}", repository.replace('/', "--")))))
    }

    fn commit(&self) -> Option<String> {
        Some(fs::read_to_string(self.0.join("refs/main")).ok()?.trim().to_owned()).filter(|commit| is_word(commit))
    }

    /// The file as of the last commit that was seen, if it is there.
    pub fn latest(&self, file: &str) -> Option<PathBuf> {
        Some(self.0.join("snapshots").join(self.commit()?).join(file)).filter(|path| path.exists())
    }

    /// The path of this version of a file. `download` supplies its contents if the cache lacks them.
    ///
    /// Every step is atomic, so processes that race need no lock.
    pub fn store(
        &self,
        file: &str,
        version: &Version,
        download: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<PathBuf> {
        let path = self.0.join("snapshots").join(&version.commit).join(file);
        if !path.exists() {
            let blob = self.0.join("blobs").join(&version.etag);
            if !blob.exists() {
                write_whole(with_folder(&blob)?, |to| download(to))?;
            }
            let relative = Path::new(&"../".repeat(file.split('/').count() + 1)).join("blobs").join(&version.etag);
            // It is there already if another process made it, or if it dangled until the blob came back.
            link(&relative, &blob, with_folder(&path)?)
                .or_else(|error| if path.exists() { Ok(()) } else { Err(error) })
                .context(|| format!("cannot write {}", path.display()))?;
        }
        if self.commit().as_ref() != Some(&version.commit) {
            write_whole(with_folder(&self.0.join("refs/main"))?, |to| Ok(to.write_all(version.commit.as_bytes())?))?;
        }
        Ok(path)
    }
}

/// Makes the folder that `path` is in.
fn with_folder(path: &Path) -> Result<&Path> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).context(|| format!("cannot make the folder {}", folder.display()))?;
    Ok(path)
}

#[cfg(unix)]
fn link(relative: &Path, blob: &Path, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(relative, path).or_else(|_| fs::rename(blob, path))
}

#[cfg(not(unix))]
fn link(_relative: &Path, blob: &Path, path: &Path) -> io::Result<()> {
    fs::hard_link(blob, path).or_else(|_| fs::rename(blob, path))
}
