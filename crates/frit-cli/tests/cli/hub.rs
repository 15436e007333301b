//! `hf:` models, from a steady hub and from an unsteady one.

use crate::mock_hub::{Reply, Request, Server, commit, serve};
use crate::models::*;
use crate::shell::{Done, Shell};

const RUN: &str = "run hf:owner/repo";
const OFFLINE: [(&str, &str); 1] = [("HF_HUB_OFFLINE", "1")];
const BLOBS: &str = ".cache/huggingface/hub/models--owner--repo/blobs";

/// A model with external data, which prints `{-1.0, -2.0}`.
fn steady(request: &Request) -> Reply {
    let files = [("onnx/model.onnx", external("weights.bin").as_ref().to_vec()), ("onnx/weights.bin", one_and_two())];
    serve(request, 'a', &files.each_ref().map(|(name, contents)| (*name, &contents[..])))
}

/// The next commit, whose model prints `{-0.0, -0.0}`.
fn pushed(request: &Request) -> Reply {
    serve(request, 'b', &[("onnx/model.onnx", external("weights.bin").as_ref()), ("onnx/weights.bin", &[0; 8])])
}

#[track_caller]
fn is_right(done: Done) -> Done {
    let done = done.succeeds();
    assert_eq!(done.stdout, "y: f32[2] {-1.0, -2.0}\n");
    done
}

fn is_download(request: &Request) -> bool {
    request.method == "GET" && request.path.ends_with("weights.bin")
}

#[test]
fn a_model_and_its_external_data_are_downloaded_once() {
    let private = |request: &Request| match request.header("authorization") {
        Some("bearer secret") => steady(request),
        _ => Reply::new(401, ""),
    };
    let (shell, hub, token) = (Shell::new(), Server::new(private), [("HF_TOKEN", "secret")]);
    hub.frit(&shell, RUN, &[]).fails(&["hf:owner/repo", "HF_TOKEN", "401"]);
    hub.frit(&shell, RUN, &OFFLINE).fails(&["HF_HUB_OFFLINE"]);
    hub.frit(&shell, "run hf:owner", &token).fails(&["hf:OWNER/REPO"]);
    hub.frit(&shell, "run hf:owner/repo/other.onnx", &token).fails(&["\"other.onnx\"", "404", "onnx/model.onnx"]);
    is_right(hub.frit(&shell, RUN, &token)).says(&["downloading \"onnx/weights.bin\""]);
    for variables in [token, OFFLINE] {
        assert_eq!(is_right(hub.frit(&shell, "run hf:owner/repo/onnx/model.onnx", &variables)).stderr, "");
    }
}

#[test]
fn a_damaged_download_is_not_kept() {
    let (shell, hub) = (Shell::new(), Server::new(|request| steady(request).with("X-Linked-Etag", &"0".repeat(64))));
    hub.frit(&shell, RUN, &[]).fails(&["checksum"]);
    hub.change(|request| if request.method == "GET" { Reply::new(200, [b'<'; 999]) } else { steady(request) });
    hub.frit(&shell, RUN, &[]).fails(&["length"]);
    assert_eq!(std::fs::read_dir(shell.path(BLOBS)).unwrap().count(), 0);
}

#[test]
fn a_busy_hub_is_asked_again() {
    for (method, status) in [("HEAD", 429), ("GET", 429), ("GET", 503)] {
        let mut refusal = Some(Reply::new(status, "").with("Retry-After", "0"));
        let hub = Server::new(move |request| {
            refusal.take_if(|_| request.method == method).unwrap_or_else(|| steady(request))
        });
        is_right(hub.frit(&Shell::new(), RUN, &[]));
    }
    for (wait, requests) in [("0", 4), ("3600", 1)] {
        let hub = Server::new(move |_| Reply::new(429, "").with("Retry-After", wait));
        hub.frit(&Shell::new(), RUN, &[]).fails(&["429"]);
        assert_eq!(hub.requests().len(), requests);
    }
}

#[test]
fn a_stalled_download_is_taken_up_again() {
    let impatient = [("HF_HUB_DOWNLOAD_TIMEOUT", "1")];
    for takes_ranges in [true, false] {
        let hub = Server::new(move |request| match request.header("range") {
            Some("bytes=4-") if takes_ranges => {
                Reply::new(206, &one_and_two()[4..]).with("Content-Range", "bytes 4-7/8")
            }
            None if is_download(request) => steady(request).stalling(),
            _ => steady(request),
        });
        is_right(hub.frit(&Shell::new(), RUN, &impatient));
    }
    let hub = Server::new(|request| if is_download(request) { steady(request).stalling() } else { steady(request) });
    hub.frit(&Shell::new(), RUN, &impatient).fails(&["weights.bin", "broke off after 4 bytes"]);
}

#[test]
fn the_cache_serves_when_the_hub_fails() {
    let (shell, hub) = (Shell::new(), Server::new(steady));
    is_right(hub.frit(&shell, RUN, &[]));
    for status in [401, 429, 500, 200] {
        hub.change(move |_| Reply::new(status, "<html>sign in</html>"));
        is_right(hub.frit(&shell, RUN, &[])).says(&["cached copy", &status.to_string()]);
    }
    // An update that is cut short leaves the old model whole.
    hub.change(|request| if is_download(request) { Reply::new(403, "") } else { pushed(request) });
    is_right(hub.frit(&shell, RUN, &[]));
    is_right(hub.frit(&shell, RUN, &OFFLINE));
    hub.change(pushed);
    assert_eq!(hub.frit(&shell, RUN, &[]).succeeds().stdout, "y: f32[2] {-0.0, -0.0}\n");
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let (token, other) = ([("HF_TOKEN", "secret")], Server::new(steady));
    let moved = other.address.clone();
    let hub = Server::new(move |request| Reply::new(308, "").with("Location", &format!("{moved}{}", request.path)));
    is_right(hub.frit(&Shell::new(), RUN, &token));
    assert!(other.requests().iter().all(|request| request.header("authorization").is_none()));

    hub.change(|request| match &request.path[..] {
        "/storage" => Reply::new(200, one_and_two()).with("ETag", "\"another\""),
        path if path.ends_with("weights.bin") => Reply::new(302, "")
            .with("Location", "/storage")
            .with("X-Repo-Commit", &commit('a'))
            .with("X-Linked-Etag", "\"linked\""),
        path if path.starts_with("/owner/") => Reply::new(307, "").with("Location", &path.replace("owner", "new")),
        _ => steady(request),
    });
    let shell = Shell::new();
    is_right(hub.frit(&shell, RUN, &token));
    assert!(shell.path(BLOBS).join("linked").exists());
}

#[test]
fn every_file_comes_from_one_commit() {
    let mut asked = 0;
    let hub = Server::new(move |request| {
        asked += 1;
        if asked > 1 && request.path.contains("/main/") { pushed(request) } else { steady(request) }
    });
    is_right(hub.frit(&Shell::new(), RUN, &[]));
}

#[test]
fn a_mirror_may_know_only_branches() {
    let hub =
        Server::new(|request| if request.path.contains("/main/") { steady(request) } else { Reply::new(404, "") });
    is_right(hub.frit(&Shell::new(), RUN, &[]));
}

#[test]
fn a_revision_may_be_named() {
    let (shell, hub) = (Shell::new(), Server::new(steady));
    let pinned = format!("run hf:owner/repo@{}/onnx/model.onnx", commit('a'));
    hub.frit(&shell, "run hf:owner/repo@v2", &[]).fails(&["no such branch, tag or commit", "404"]);
    for line in [&pinned, "run hf:owner/repo@v1"] {
        is_right(hub.frit(&shell, line, &[]));
        is_right(hub.frit(&shell, line, &OFFLINE));
    }
    hub.frit(&shell, RUN, &OFFLINE).fails(&["not in the cache"]);
    hub.change(pushed);
    is_right(hub.frit(&shell, &pinned, &[]));
    assert!(hub.requests().is_empty());
}

#[test]
fn the_only_model_is_found_offline_and_one_of_several_is_not() {
    let hub_of = |names: &'static [&'static str]| {
        let (model, weights) = (external("weights.bin"), one_and_two());
        Server::new(move |request| {
            let models = names.iter().map(|&name| (name, model.as_ref()));
            serve(request, 'a', &models.chain([("weights.bin", &weights[..])]).collect::<Vec<_>>())
        })
    };
    let (shell, hub) = (Shell::new(), hub_of(&["net.onnx"]));
    is_right(hub.frit(&shell, RUN, &[]));
    is_right(hub.frit(&shell, RUN, &OFFLINE));

    let (shell, hub) = (Shell::new(), hub_of(&["net.onnx", "int8.onnx"]));
    is_right(hub.frit(&shell, "run hf:owner/repo/int8.onnx", &[]));
    hub.frit(&shell, RUN, &[]).fails(&["several models"]);
    hub.frit(&shell, RUN, &OFFLINE).fails(&["not in the cache"]);
}

#[test]
fn a_type_picks_all_parts_of_its_gguf_file_and_no_other() {
    let names = ["m-Q4_0.gguf", "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"];
    let (shell, hub) =
        (Shell::new(), Server::new(move |request| serve(request, 'a', &names.map(|name| (name, &b"text"[..])))));
    hub.frit(&shell, "generate hf:owner/repo:Q5_0 a", &[]).fails(&["no GGUF file of the type \"q5_0\"", names[0]]);
    hub.frit(&shell, "generate hf:owner/repo a", &[]).fails(&["several GGUF files"]);
    hub.frit(&shell, "generate hf:owner/repo:Q8_0 a", &[]).fails(&[names[2], "not a GGUF file"]);
    hub.frit(&shell, "generate hf:owner/repo:q8_0 a", &OFFLINE).fails(&[names[1], "not a GGUF file"]);
    hub.frit(&shell, "generate hf:owner/repo:Q4_0 a", &OFFLINE).fails(&["not in the cache"]);
}

#[test]
fn a_tilde_is_the_home_folder() {
    let shell = Shell::new();
    is_right(Server::new(steady).frit(&shell, RUN, &[("HF_HOME", "~/hf")]));
    assert!(shell.path("hf/hub").exists() && !shell.path("~").exists());
}

#[test]
fn no_request_goes_around_a_proxy() {
    let (hub, proxy) = (Server::new(steady), Server::new(|_| Reply::new(403, "")));
    // A port that nothing listens on, since an HTTP server would wait for the end of a SOCKS greeting.
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let socks = format!("socks5://{closed}");
    for variables in [
        &[("http_proxy", &proxy.address[..]), ("all_proxy", &socks)][..],
        &[("ALL_PROXY", &socks)],
        &[("http_proxy", "no address")],
    ] {
        hub.frit(&Shell::new(), RUN, variables).fails(&["proxy"]);
    }
    assert!(hub.requests().is_empty() && proxy.requests().len() == 1);
    is_right(hub.frit(&Shell::new(), RUN, &[("http_proxy", &proxy.address), ("no_proxy", "127.0.0.1")]));
}
