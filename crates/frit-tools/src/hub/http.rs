//! HTTP requests that bear with an unsteady server, and go through the user's proxy.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use frit_ir::{Result, error};
use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::variable;

/// How often a request is repeated, and a download that makes no headway is taken up again.
pub(super) const RETRIES: u32 = 3;

/// A server that asks for a longer wait than this has refused.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub(super) struct Http(Agent);

impl Http {
    pub fn new() -> Self {
        // It is deprecated for lacking post-quantum key exchange. The alternative builds a large C library.
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("frit/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // The caller follows them, as the token, the proxy and the file's version depend on each hop.
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(10)));
        Self(config.build().into())
    }

    /// Sends a request, and again up to `retries` times while it fails in a way that may pass.
    pub fn send(&self, request: &Request<()>, retries: u32) -> Result<Response<Body>> {
        let (proxy, silence) = (proxy_for(request.uri(), variable)?, longest_silence(request.method()));
        let mut attempt = 0;
        loop {
            let configured = self.0.configure_request(request.clone()).proxy(proxy.clone());
            let answer = self.0.run(configured.timeout_per_read(Some(silence)).build());
            let backoff = Duration::from_millis(500 << attempt);
            let wait = match &answer {
                Ok(response) if may_pass(response.status()) => Some(retry_after(response).unwrap_or(backoff)),
                Err(cause) if is_interruption(cause) => Some(backoff),
                _ => None,
            };
            match wait.filter(|&wait| attempt < retries && wait <= LONGEST_WAIT) {
                Some(wait) => sleep(wait),
                None => {
                    let through = proxy.map(|proxy| format!(" through the proxy {}:{}", proxy.host(), proxy.port()));
                    let (origin, through) = (origin(request.uri()), through.unwrap_or_default());
                    return answer.map_err(|cause| error!(Io, "cannot reach {origin}{through}: {cause}"));
                }
            }
            attempt += 1;
        }
    }
}

fn may_pass(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502..=504)
}

/// Whether a connection was made and then lost. With no network at all, asking again would only keep the user waiting.
fn is_interruption(cause: &ureq::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
    match cause {
        ureq::Error::Timeout(phase) => !matches!(phase, ureq::Timeout::Resolve | ureq::Timeout::Connect),
        ureq::Error::Io(cause) => {
            matches!(cause.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | TimedOut | UnexpectedEof)
        }
        _ => false,
    }
}

fn retry_after(response: &Response<Body>) -> Option<Duration> {
    header(response, "retry-after")?.parse().ok().map(Duration::from_secs)
}

/// How long a server may say nothing, by the variables and the default of the hub's Python client.
fn longest_silence(method: &Method) -> Duration {
    let name = if method == Method::HEAD { "HF_HUB_ETAG_TIMEOUT" } else { "HF_HUB_DOWNLOAD_TIMEOUT" };
    Duration::from_secs(variable(name).and_then(|seconds| seconds.parse().ok()).unwrap_or(10).clamp(1, 86_400))
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port.
pub(super) fn origin(address: &Uri) -> String {
    let port = address.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}", address.scheme_str().unwrap_or_default(), address.host().unwrap_or_default())
}

/// Where a response to a request for `address` redirects to.
pub(super) fn redirect(address: &Uri, response: &Response<Body>) -> Option<Uri> {
    let location = header(response, "location").filter(|_| response.status().is_redirection())?;
    let (scheme, host) = (address.scheme_str()?, address.authority()?);
    let absolute = match location.as_bytes() {
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{host}{location}"),
        _ if location.starts_with("http://") || location.starts_with("https://") => location.into(),
        _ => format!("{scheme}://{host}{}/{location}", address.path().rsplit_once('/')?.0),
    };
    absolute.parse().ok()
}

/// The proxy for an address, as curl chooses it. ureq's own choice ignores the scheme, and skips a proxy that it can't parse.
fn proxy_for(address: &Uri, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    let setting = |name: String| [name.clone(), name.to_uppercase()].into_iter().find_map(|n| Some((variable(&n)?, n)));
    let host = address.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let exempts = |entry: &str| {
        let domain = entry.trim().trim_start_matches(['*', '.']).to_lowercase();
        let is_below = host.strip_suffix(&domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
        entry.trim() == "*" || is_below || address.authority().is_some_and(|authority| *authority == *domain)
    };
    if setting("no_proxy".into()).is_some_and(|(list, _)| list.split(',').any(exempts)) {
        return Ok(None);
    }
    let chosen =
        [address.scheme_str().unwrap_or("https"), "all"].into_iter().find_map(|s| setting(format!("{s}_proxy")));
    // The value is not shown, as it may hold a password.
    let parse = |(proxy, name): (String, String)| {
        Proxy::new(proxy.trim()).map_err(|_| error!(Io, "{name} is not the address of an HTTP or SOCKS proxy"))
    };
    chosen.map(parse).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(address: &str, variables: &[(&str, &str)]) -> Result<Option<u16>> {
        let variable = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        Ok(proxy_for(&address.parse().unwrap(), variable)?.map(|proxy| proxy.port()))
    }

    #[test]
    fn the_proxy_follows_the_scheme_and_the_exemptions() {
        let both = [("HTTPS_PROXY", "http://proxy:1"), ("all_proxy", "socks5://proxy:2")];
        assert_eq!(port("https://hub.example/a", &both).unwrap(), Some(1));
        assert_eq!(port("http://hub.example/a", &both).unwrap(), Some(2));
        assert_eq!(port("http://hub.example/a", &both[..1]).unwrap(), None);
        for (list, expected) in [("*", None), ("a, Example", None), (".example", None), ("ample,", Some(1))] {
            assert_eq!(port("https://hub.example/a", &[both[0], ("NO_PROXY", list)]).unwrap(), expected, "{list}");
        }
        let error =
            port("https://hub.example", &[("https_proxy", "gopher://me:secret@proxy")]).unwrap_err().to_string();
        assert!(error.contains("https_proxy") && !error.contains("secret"), "{error}");
    }
}
