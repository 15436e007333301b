//! What every request passes first: who may ask, and how large and how slow its body may be. It logs the outcome too.

use std::net::IpAddr;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::extract::{MatchedPath, Request};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout, timeout_at};

use crate::failure::{Answer, Failure};
use crate::{Config, Server, Shared, log};

/// The most bytes of a request that holds text, and not tensors.
const MOST_TEXT_BODY: usize = 16 << 20;

/// Each this many bytes of a body earn its client a second more.
const LEAST_RATE: f64 = 16384.0;

/// How long the rest of a refused body is read. A client that is cut off while it sends would not see the answer.
const LINGER: Duration = Duration::from_secs(5);

/// The bytes of all the bodies that are held at once.
pub fn room(config: &Config) -> usize {
    config.most_body.max(MOST_TEXT_BODY).saturating_mul(8).min(tokio::sync::Semaphore::MAX_PERMITS)
}

pub async fn guard(server: Shared, request: Request, next: Next) -> Response {
    let (start, (parts, body)) = (Instant::now(), request.into_parts());
    let route = parts.extensions.get::<MatchedPath>().map_or("unknown", MatchedPath::as_str).to_owned();
    let (is_inference, mut body) = (parts.uri.path().starts_with("/v2"), body.into_data_stream());
    let most = if is_inference { server.config.most_body } else { MOST_TEXT_BODY };
    let admitted = async { admit(&server, &parts, &route).map(|()| read(&server, &parts, &mut body, most))?.await };
    let mut response = match admitted.await {
        Ok((bytes, _room)) => next.run(Request::from_parts(parts, Body::from(bytes))).await,
        Err(failure) => {
            // One that waits to be asked for its body sends none.
            if !parts.headers.contains_key(header::EXPECT) && failure.status != StatusCode::REQUEST_TIMEOUT {
                tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = body.next().await {} }));
            }
            ([(header::CONNECTION, "close")], failure).into_response()
        }
    };
    let mut entry =
        json!({"route": route, "status": response.status().as_u16(), "ms": start.elapsed().as_micros() as f64 / 1e3});
    if let Some(failure) = response.extensions_mut().remove::<Failure>() {
        // Only the server's own faults are sure to quote nothing of a request.
        if failure.status == StatusCode::INTERNAL_SERVER_ERROR {
            entry["error"] = failure.message.as_str().into();
        }
        if is_inference {
            *response.body_mut() = json!({"error": failure.message}).to_string().into();
            response.headers_mut().remove(header::CONTENT_LENGTH);
        }
    }
    server.metrics.count_request(&route, response.status());
    if !is_health(&route) && route != "/metrics" {
        log::event("request", entry);
    }
    response
}

fn is_health(route: &str) -> bool {
    route == "/health" || route.starts_with("/v2/health/")
}

fn admit(server: &Server, Parts { headers, uri, .. }: &Parts, route: &str) -> Answer<()> {
    let (config, text) = (&server.config, |name| headers.get(name).map(|value| value.to_str().unwrap_or("?")));
    let is_known = |authority: &str| {
        let Some(authority) = authority.parse::<Authority>().ok().filter(|_| !authority.contains('@')) else {
            return false;
        };
        let mut names = config.allowed_hosts.iter().map(String::as_str).chain(["localhost", &config.host]);
        names.any(|name| name.eq_ignore_ascii_case(authority.host()))
            || authority.host().trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
    };
    // A web page can point a name of its own at loopback, and can post to any address without asking.
    let mut hosts = headers
        .get_all(header::HOST)
        .into_iter()
        .map(|host| host.to_str().unwrap_or("?"))
        .chain(uri.authority().map(Authority::as_str));
    if server.is_on_loopback && !hosts.all(is_known) {
        return Err(Failure::new(
            StatusCode::FORBIDDEN,
            "the Host header is not this machine's: --allow-host adds a name",
        ));
    }
    let Some(key) = config.api_key.as_ref() else {
        let is_foreign = text(header::ORIGIN)
            .is_some_and(|origin| !origin.split_once("://").is_some_and(|(_, host)| is_known(host)));
        return if is_foreign {
            Err(Failure::new(StatusCode::FORBIDDEN, "requests from other sites' pages are refused"))
        } else {
            Ok(())
        };
    };
    let given = text(header::AUTHORIZATION)
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    // Hashes are compared in constant time.
    if is_health(route)
        || given.is_some_and(|(_, given)| blake3::hash(given.trim().as_bytes()) == blake3::hash(key.as_bytes()))
    {
        return Ok(());
    }
    Err(Failure::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong: send it as a bearer token")
        .with_code("invalid_api_key"))
}

/// The whole body, with the room that it takes.
async fn read(
    server: &Server,
    parts: &Parts,
    body: &mut BodyDataStream,
    most: usize,
) -> Answer<(Vec<u8>, OwnedSemaphorePermit)> {
    let check = |length: usize| match length <= most {
        true => Ok(()),
        false => Err(Failure::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format_args!("the request's body is longer than {most} bytes"),
        )),
    };
    check(
        parts.headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok()).unwrap_or(0),
    )?;
    if parts.headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(Failure::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "a compressed body is not taken"));
    }
    let take = |bytes: usize| {
        server
            .room
            .clone()
            .try_acquire_many_owned(bytes as u32)
            .map_err(|_| Failure::busy("the server holds too many large requests"))
    };
    let (mut bytes, mut room, start, patience) = (Vec::new(), take(0)?, Instant::now(), server.config.client_timeout);
    loop {
        let earned = start + Duration::from_secs_f64(bytes.len() as f64 / LEAST_RATE);
        let Ok(chunk) = timeout_at(earned.min(Instant::now()) + patience, body.next()).await else {
            return Err(Failure::new(StatusCode::REQUEST_TIMEOUT, "the request's body comes too slowly"));
        };
        let Some(chunk) = chunk.transpose().map_err(|_| Failure::bad("the request's body breaks off"))? else {
            return Ok((bytes, room));
        };
        check(bytes.len() + chunk.len())?;
        room.merge(take(chunk.len())?);
        bytes.extend_from_slice(&chunk);
    }
}
