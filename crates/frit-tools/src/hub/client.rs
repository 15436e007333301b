//! The hub's HTTP interface.

use std::io::{self, Read, Write};

use frit_ir::{Bytes, Error, Result, bail, ensure, error};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::digest;
use serde::Deserialize;
use ureq::Body;
use ureq::http::{Method, Request, Response, StatusCode, Uri};

use super::http::{Http, RETRIES, header, origin, redirect};
use super::name::Name;
use super::{is_word, variable};

const IN_PART: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const IN_PATH: &AsciiSet = &IN_PART.remove(b'/');
const MAX_REDIRECTS: usize = 8;

/// One version of a file. Both names are safe as file names.
pub(super) struct Version {
    pub commit: String,
    /// For a large file, the SHA-256 of its contents.
    pub etag: String,
    size: Option<u64>,
}

/// What the hub says about a file.
pub(super) enum Answer {
    Found(Version),
    Missing { commit: Option<String> },
}

pub(super) struct Client {
    http: Http,
    endpoint: String,
    repository: String,
    /// The branch, tag or commit that the user named.
    revision: String,
    token: Option<String>,
    /// How often a question is repeated. Downloads are always retried.
    retries: u32,
}

impl Client {
    /// With `has_fallback`, a hub that does not answer a question is not asked again.
    pub fn new(name: &Name, token: Option<String>, has_fallback: bool) -> Self {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let (endpoint, retries) = (endpoint.trim_end_matches('/').into(), if has_fallback { 0 } else { RETRIES });
        Self {
            http: Http::new(),
            endpoint,
            repository: name.repository.clone(),
            revision: name.revision.clone(),
            token,
            retries,
        }
    }

    /// Has `request` ask for `commit`, and for the named revision if that is unknown: some mirrors serve only branches.
    fn at(
        &self,
        commit: Option<&str>,
        mut request: impl FnMut(&str) -> Result<Response<Body>>,
    ) -> Result<Response<Body>> {
        if let Some(commit) = commit.filter(|commit| *commit != self.revision) {
            let response = request(commit)?;
            if !matches!(response.status().as_u16(), 400..=404) {
                return Ok(response);
            }
        }
        request(&utf8_percent_encode(&self.revision, IN_PART).to_string())
    }

    fn file_path(&self, revision: &str, file: &str) -> String {
        format!("{}/resolve/{revision}/{}", self.repository, utf8_percent_encode(file, IN_PATH))
    }

    /// Requests the hub's `path` from byte `start` on, and follows redirects until `is_enough` takes one.
    fn request(
        &self,
        method: Method,
        path: &str,
        start: u64,
        is_enough: &mut dyn FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>> {
        let address = format!("{}/{path}", self.endpoint).parse().ok().filter(|address: &Uri| address.host().is_some());
        let mut address = address.ok_or_else(|| error!(Io, "HF_ENDPOINT is not an address such as https://HOST"))?;
        let (hub, retries) = (origin(&address), if method == Method::HEAD { self.retries } else { RETRIES });
        for _ in 0..MAX_REDIRECTS {
            let mut request = Request::builder().method(&method).uri(&address);
            // The token must not follow a redirect to the servers that hold large files.
            if let Some(token) = self.token.as_ref().filter(|_| origin(&address) == hub) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("Range", format!("bytes={start}-"));
            }
            let request = request.body(()).map_err(|_| error!(Io, "the token has characters that no token has"))?;
            let response = self.http.send(&request, retries)?;
            match (is_enough(&response), redirect(&address, &response)) {
                (false, Some(next)) => address = next,
                _ => return Ok(response),
            }
        }
        bail!(Io, "{} redirects {path:?} without end", self.endpoint)
    }

    /// Finds the version that a file has in the `pinned` commit, or else in the named revision.
    pub fn ask(&self, pinned: Option<&str>, file: &str) -> Result<Answer> {
        // The hub names the version as it redirects to the file's storage, which has tags of its own.
        let mut commit = None;
        let response = self.at(pinned, |revision| {
            commit = None;
            self.request(Method::HEAD, &self.file_path(revision, file), 0, &mut |response| {
                let named = header(response, "x-repo-commit").filter(|commit| is_word(commit));
                commit = commit.take().or(named.map(String::from));
                commit.is_some() && header(response, "x-linked-etag").is_some()
            })
        })?;
        let (status, header) = (response.status(), |name| header(&response, name));
        match status.as_u16() {
            200..400 => {
                let etag = header("x-linked-etag").or(header("etag")).unwrap_or_default();
                let etag = etag.trim_start_matches("W/").trim_matches('"');
                let Some(commit) = commit.filter(|_| is_word(etag)) else {
                    let endpoint = &self.endpoint;
                    bail!(Io, "{endpoint} does not answer as the hub does: its {status} names no version of {file:?}")
                };
                // The branch has moved on since, and the pinned commit did not have the file.
                if pinned.is_some_and(|pinned| pinned != commit) {
                    return Ok(Answer::Missing { commit: None });
                }
                let size = header("x-linked-size").or(header("content-length").filter(|_| status.is_success()));
                // Some mirrors give every answer to HEAD a length of 0.
                let size = size.and_then(|size| size.parse().ok()).filter(|&size| size > 0);
                Ok(Answer::Found(Version { commit, etag: etag.into(), size }))
            }
            404 if !matches!(header("x-error-code"), Some("RepoNotFound" | "RevisionNotFound")) => {
                Ok(Answer::Missing { commit })
            }
            _ => Err(self.refusal(&response)),
        }
    }

    fn refusal(&self, response: &Response<Body>) -> Error {
        let (status, endpoint, repository) = (response.status(), &self.endpoint, &self.repository);
        if !matches!(status.as_u16(), 401 | 403 | 404) {
            return error!(Io, "{endpoint} answers {status}");
        }
        if header(response, "x-error-code") == Some("RevisionNotFound") {
            return error!(Io, "the repository has no such branch, tag or commit ({status})");
        }
        // The hub does not tell a private repository from one that does not exist.
        let cause = match header(response, "x-error-code") == Some("GatedRepo") {
            true => "the repository is gated. To get access",
            false => "the repository does not exist, or is private or gated. If its name is right",
        };
        let sent = if self.token.is_some() { "the token that was sent has no access" } else { "no token was sent" };
        error!(
            Io,
            "{cause}:\n  \
             1. ask for access at {endpoint}/{repository}, and wait until it is granted\n  \
             2. make a token that may read it at {endpoint}/settings/tokens\n  \
             3. set HF_TOKEN to that token\n\
             ({status}; {sent})"
        )
    }

    /// A file's contents, and the byte that they begin at: `start`, or 0 from a server that takes no ranges.
    fn get(&self, file: &str, commit: &str, start: u64) -> Result<(Body, u64)> {
        let mut has_moved = false;
        let response = self.at(Some(commit), |revision| {
            self.request(Method::GET, &self.file_path(revision, file), start, &mut |response| {
                has_moved = header(response, "x-repo-commit").is_some_and(|named| named != commit);
                has_moved
            })
        })?;
        ensure!(!has_moved, Io, "the repository changed during the download of {file:?}: try again");
        let is_asked_for = |range: &str| range.starts_with(&format!("bytes {start}-"));
        match response.status() {
            StatusCode::OK => Ok((response.into_body(), 0)),
            StatusCode::PARTIAL_CONTENT if header(&response, "content-range").is_some_and(is_asked_for) => {
                Ok((response.into_body(), start))
            }
            _ => Err(self.refusal(&response)),
        }
    }

    /// Writes a file's contents, and fails unless they are whole. A download that breaks or stalls is taken up again.
    pub fn download(&self, file: &str, version: &Version, to: &mut dyn Write) -> Result<()> {
        let mut bar = None;
        let (mut hash, mut buffer) = (digest::Context::new(&digest::SHA256), vec![0; 1 << 16]);
        let (mut received, mut failures) = (0, 0);
        loop {
            let (body, mut position) = self.get(file, &version.commit, received)?;
            let bar = bar.get_or_insert_with(|| progress(file, version.size.or(body.content_length())));
            let mut body = body.into_reader();
            let cause = loop {
                let count = match body.read(&mut buffer) {
                    Ok(0) if version.size.is_some_and(|size| received < size) => break Some("it ended early".into()),
                    Ok(0) => break None,
                    Ok(count) => count,
                    Err(cause) => break Some(cause.to_string()),
                };
                let new = &buffer[(received - position).min(count as u64) as usize..count];
                position += count as u64;
                if !new.is_empty() {
                    hash.update(new);
                    to.write_all(new)?;
                    (received, failures) = (position, 0);
                    bar.set_position(received);
                }
            };
            let Some(cause) = cause else { break };
            failures += 1;
            ensure!(failures <= RETRIES, Io, "the download of {file:?} broke off after {received} bytes: {cause}");
        }
        let hash: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let damaged = |what| error!(Io, "the download of {file:?} is damaged: its {what} is wrong");
        match version {
            Version { size: Some(size), .. } if *size != received => Err(damaged("length")),
            Version { etag, .. } if etag.len() == hash.len() && *etag != hash => Err(damaged("checksum")),
            _ => Ok(()),
        }
    }

    /// The names of the files with this extension in a commit, or else in the named revision.
    pub fn files(&self, commit: Option<&str>, extension: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Listing {
            siblings: Vec<Entry>,
        }
        #[derive(Deserialize)]
        struct Entry {
            rfilename: String,
        }
        let response = self.at(commit, |revision| {
            let suffix = if revision == "main" { String::new() } else { format!("/revision/{revision}") };
            self.request(Method::GET, &format!("api/models/{}{suffix}", self.repository), 0, &mut |_| false)
        })?;
        if !response.status().is_success() {
            return Err(self.refusal(&response));
        }
        let text = response.into_body().read_to_vec();
        let listing = text.map_err(ureq::Error::into_io).and_then(|text| Ok(serde_json::from_slice::<Listing>(&text)?));
        let listing = listing.map_err(|cause| error!(Io, "cannot list the repository's files: {cause}"))?;
        let files = listing.siblings.into_iter().map(|entry| entry.rfilename);
        Ok(files.filter(|file| file.to_ascii_lowercase().ends_with(extension)).collect())
    }
}

/// Shows a download on standard error: as a bar on a terminal, and otherwise as one line.
fn progress(file: &str, bytes: Option<u64>) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let bar = bytes.map_or_else(ProgressBar::no_length, ProgressBar::new);
    if bar.is_hidden() {
        let size = bytes.map(|bytes| format!(", {}", Bytes(bytes as usize))).unwrap_or_default();
        let _ = writeln!(io::stderr(), "downloading {file:?}{size}");
    }
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(file.escape_debug().to_string())
        .with_finish(ProgressFinish::AndClear)
}
