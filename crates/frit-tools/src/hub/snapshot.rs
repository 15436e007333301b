//! The files of one commit of a repository, from the hub or from the cache alone.

use std::cell::OnceCell;
use std::io::{self, Write};
use std::path::PathBuf;

use frit_ir::{ErrorKind, Result, bail, ensure};

use super::cache::{self, Cache};
use super::client::{Answer, Client};
use super::name::Name;
use super::variable;

pub(super) struct Snapshot<'a> {
    pub cache: &'a Cache,
    /// None when only the cache is asked.
    pub client: Option<Client>,
    /// The hub's first answer settles it, so a push during a download can't mix two versions.
    commit: OnceCell<String>,
}

impl Snapshot<'_> {
    /// What `fetch` gives for the named revision: on the hub, or as it was last fetched if the hub fails.
    pub fn fetch(name: &Name, fetch: &dyn Fn(&Snapshot<'_>) -> Result<PathBuf>) -> Result<PathBuf> {
        let (cache, revision) = (&Cache::new(&name.repository)?, &name.revision[..]);
        let pinned = name.is_pinned().then(|| revision.to_owned());
        let snapshot = |client, commit: Option<String>| Snapshot {
            cache,
            client,
            commit: commit.map(OnceCell::from).unwrap_or_default(),
        };
        let cached = fetch(&snapshot(None, pinned.clone().or_else(|| cache.commit(revision))));
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        if variable("HF_HUB_OFFLINE").is_some_and(is_on) {
            return cached.map_err(|error| error.context("HF_HUB_OFFLINE is set"));
        }
        // The cache may know too little to choose the repository's model, but a commit's named file is final.
        if pinned.is_some() && name.file.is_some() && cached.is_ok() {
            return cached;
        }
        let current = snapshot(Some(Client::new(name, cache::token(), cached.is_ok())), pinned);
        match (fetch(&current), cached) {
            (Ok(path), _) => {
                // Only now, so that a download that is cut short leaves the last whole model in use.
                if let Some(commit) = current.commit().filter(|commit| *commit != revision) {
                    cache.set_commit(revision, commit)?;
                }
                Ok(path)
            }
            (Err(error), Ok(path)) if error.kind() == ErrorKind::Io => {
                let _ = writeln!(io::stderr(), "warning: using the cached copy of {}: {error}", name.repository);
                Ok(path)
            }
            (Err(error), _) => Err(error),
        }
    }

    pub fn commit(&self) -> Option<&str> {
        self.commit.get().map(String::as_str)
    }

    /// The path of a file in the cache, after downloading it if need be, or `None` if there is no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let inside = file.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':']));
        ensure!(inside, Invalid, "{file:?} is not the name of a file in a repository");
        let cached = self.commit().and_then(|commit| self.cache.find(commit, file));
        let Some(client) = self.client.as_ref().filter(|_| cached.is_none()) else { return Ok(cached) };
        match client.ask(self.commit(), file)? {
            Answer::Found(version) => {
                self.commit.get_or_init(|| version.commit.clone());
                self.cache.store(file, &version, |to| client.download(file, &version, to)).map(Some)
            }
            Answer::Missing { commit } => {
                if let Some(commit) = commit {
                    self.commit.get_or_init(|| commit);
                }
                Ok(None)
            }
        }
    }

    /// As [`Snapshot::find`], for a file that must be there.
    pub fn file(&self, file: &str) -> Result<PathBuf> {
        match self.find(file)? {
            Some(path) => Ok(path),
            None if self.client.is_none() => bail!(Io, "{file:?} is not in the cache"),
            None => bail!(Io, "the repository has no file {file:?} (404 Not Found)"),
        }
    }
}
