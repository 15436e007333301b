//! The hub's cache on disk. A repository's folder holds each file's contents as `blobs/ETAG`, a link to that as
//! `snapshots/COMMIT/FILE`, and the commit of a branch or a tag in `refs/NAME`. Frit adds `.default_model/COMMIT`, which
//! names the file that the repository's name alone stands for.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use frit_formats::file::text;
use frit_formats::tensors::write_whole;
use frit_ir::{Context, Result, error};

use super::client::Version;
use super::{is_word, variable};

/// A path from the environment. Container files and `.env` files set these with a `~` that no shell has expanded.
fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(std::env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

fn home() -> Option<PathBuf> {
    let caches = || path_variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

/// The user's token: from the environment, or as `hf auth login` saved it.
pub(super) fn token() -> Option<String> {
    let file = || path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
    let token = variable("HF_TOKEN").or_else(|| Some(text(&fs::read(file()?).ok()?).into()))?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// One repository's folder. Every change to it is atomic, so processes that race need no lock.
pub(super) struct Cache(PathBuf);

impl Cache {
    pub fn new(repository: &str) -> Result<Self> {
        let root = path_variable("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
        let root = root.ok_or_else(|| error!(Io, "there is no home folder for the cache: set HF_HOME"))?;
        Ok(Self(root.join(format!("models--{}", repository.replace('/', "--")))))
    }

    /// The commit that a branch or a tag had when a model was last fetched from it.
    pub fn commit(&self, revision: &str) -> Option<String> {
        self.note("refs", revision).filter(|commit| is_word(commit))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        self.set_note("refs", revision, commit)
    }

    pub fn default_model(&self, commit: &str) -> Option<String> {
        self.note(".default_model", commit)
    }

    pub fn set_default_model(&self, commit: &str, file: &str) -> Result<()> {
        self.set_note(".default_model", commit, file)
    }

    fn note(&self, folder: &str, name: &str) -> Option<String> {
        Some(fs::read_to_string(self.0.join(folder).join(name)).ok()?.trim().to_owned())
    }

    /// Writes only a change, so that a cache that is up to date may be read-only.
    fn set_note(&self, folder: &str, name: &str, text: &str) -> Result<()> {
        if self.note(folder, name).as_deref() == Some(text) {
            return Ok(());
        }
        write_whole(with_folder(&self.0.join(folder).join(name))?, |to| Ok(to.write_all(text.as_bytes())?))
    }

    /// The path of a commit's file, if it is there.
    pub fn find(&self, commit: &str, file: &str) -> Option<PathBuf> {
        Some(self.0.join("snapshots").join(commit).join(file)).filter(|path| path.exists())
    }

    /// The path of this version of a file. `download` supplies its contents if the cache lacks them.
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
