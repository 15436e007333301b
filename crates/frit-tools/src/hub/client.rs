//! The hub's HTTP interface.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use frit_ir::{Bytes, Error, Result, bail, ensure, error};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::digest;
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{is_word, variable};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');
const MAX_REDIRECTS: usize = 5;

/// One version of a file. Both names are safe as file names.
pub(super) struct Version {
    pub commit: String,
    /// For a large file, the SHA-256 of its contents.
    pub etag: String,
}

/// What the hub says about a file.
pub(super) enum Answer {
    Found(Version),
    Missing,
    Unreachable(Error),
}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
}

impl Client {
    pub fn new(repository: &str, token: Option<String>) -> Self {
        // It is deprecated for lacking post-quantum key exchange. The alternative builds a large C library.
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("frit/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // The token must not follow a redirect to the servers that hold large files.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_recv_response(Some(Duration::from_secs(300)));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        Self { agent: config.build().into(), endpoint, repository: repository.into(), token }
    }

    fn address(&self, file: &str) -> String {
        format!("{}/{}/resolve/main/{}", self.endpoint, self.repository, utf8_percent_encode(file, ESCAPED))
    }

    fn send(&self, request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        let request = self
            .token
            .iter()
            .fold(request, |request, token| request.header("Authorization", format!("Bearer {token}")));
        request.call().map_err(|cause| error!(Io, "cannot reach {}: {cause}", self.endpoint))
    }

    /// Finds the current version of a file. It is in the hub's own answer, not in that of the server it points to.
    pub fn ask(&self, file: &str) -> Result<Answer> {
        let mut address = self.address(file);
        for _ in 0..MAX_REDIRECTS {
            let response = match self.send(self.agent.head(&address).config().max_redirects(0).build()) {
                Ok(response) => response,
                Err(error) => return Ok(Answer::Unreachable(error)),
            };
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            match (response.status().as_u16(), header("location").filter(|location| location.starts_with('/'))) {
                // A repository that was renamed.
                (300..400, Some(path)) => {
                    address = format!("{}{path}", self.endpoint.splitn(4, '/').take(3).collect::<Vec<_>>().join("/"));
                }
                (200..400, _) => {
                    let etag = header("x-linked-etag").or(header("etag")).unwrap_or_default();
                    let (etag, commit) = (etag.trim_start_matches("W/").trim_matches('"'), header("x-repo-commit"));
                    let Some(commit) = commit.filter(|commit| is_word(commit) && is_word(etag)) else {
                        bail!(Io, "{} does not answer as the hub does: it names no version of {file:?}", self.endpoint)
                    };
                    return Ok(Answer::Found(Version { commit: commit.into(), etag: etag.into() }));
                }
                (404, _) if header("x-error-code") != Some("RepoNotFound") => return Ok(Answer::Missing),
                (429 | 500.., _) => return Ok(Answer::Unreachable(self.refusal(&response))),
                _ => return Err(self.refusal(&response)),
            }
        }
        bail!(Io, "{} redirects {file:?} without end", self.endpoint)
    }

    fn refusal(&self, response: &Response<Body>) -> Error {
        let (status, Self { endpoint, repository, .. }) = (response.status(), self);
        if !matches!(status.as_u16(), 401 | 403 | 404) {
            return error!(Io, "{endpoint} answers {status}");
        }
        // The hub does not tell a private repository from one that does not exist.
        let cause = match response.headers().get("x-error-code").is_some_and(|code| code == "GatedRepo") {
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

    fn get(&self, address: &str) -> Result<Body> {
        let response = self.send(self.agent.get(address))?;
        if response.status().is_success() { Ok(response.into_body()) } else { Err(self.refusal(&response)) }
    }

    /// The contents from byte `start` on, if the server will give them.
    fn rest(&self, address: &str, start: u64) -> Option<Body> {
        let response = self.send(self.agent.get(address).header("Range", format!("bytes={start}-"))).ok()?;
        let range = response.headers().get("content-range")?.to_str().ok()?;
        (response.status() == 206 && range.starts_with(&format!("bytes {start}-"))).then(|| response.into_body())
    }

    /// Writes a file's contents, and fails unless they are whole. A connection that breaks while it is making headway is
    /// taken up again.
    pub fn download(&self, file: &str, version: &Version, to: &mut dyn Write) -> Result<()> {
        let address = self.address(file);
        let body = self.get(&address)?;
        let (bar, mut from) = (progress(file, body.content_length()), body.into_reader());
        let (mut hash, mut buffer) = (digest::Context::new(&digest::SHA256), vec![0; 1 << 16]);
        let (mut received, mut resumed_at) = (0, 0);
        loop {
            match from.read(&mut buffer) {
                Ok(0) => break,
                Ok(count) => {
                    hash.update(&buffer[..count]);
                    to.write_all(&buffer[..count])?;
                    received += count as u64;
                    bar.set_position(received);
                }
                Err(cause) => {
                    let rest = (received > resumed_at).then(|| self.rest(&address, received)).flatten();
                    from = rest.ok_or_else(|| error!(Io, "the download of {file:?} broke off: {cause}"))?.into_reader();
                    resumed_at = received;
                }
            }
        }
        let hash: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let intact = version.etag.len() != hash.len() || version.etag == hash;
        ensure!(intact, Io, "the download of {file:?} is damaged: its checksum is wrong");
        Ok(())
    }

    /// The names of the repository's models.
    pub fn onnx_files(&self) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Listing {
            siblings: Vec<Entry>,
        }
        #[derive(Deserialize)]
        struct Entry {
            rfilename: String,
        }
        let text = self.get(&format!("{}/api/models/{}", self.endpoint, self.repository))?.read_to_vec();
        let listing = text.map_err(ureq::Error::into_io).and_then(|text| Ok(serde_json::from_slice::<Listing>(&text)?));
        let listing = listing.map_err(|cause| error!(Io, "cannot list the repository's files: {cause}"))?;
        Ok(listing.siblings.into_iter().map(|entry| entry.rfilename).filter(|file| file.ends_with(".onnx")).collect())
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
