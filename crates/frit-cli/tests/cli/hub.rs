//! `hf:` models, from a stand-in for the hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use crate::models::*;
use crate::shell::{Done, Shell};

const TOKEN: &str = "test-token";

/// Serves the private repository `owner/repo` until the process ends, and gives its address.
fn serve() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || listener.incoming().for_each(|stream| answer(&stream.unwrap())));
    endpoint
}

fn answer(mut stream: &TcpStream) {
    let request: Vec<_> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let Some((method, rest)) = request.first().and_then(|line| line.split_once(' ')) else { return };
    let (status, body) = match rest.split([' ', '?']).next().unwrap() {
        _ if !request.iter().any(|line| line.ends_with(TOKEN)) => (401, Vec::new()),
        "/owner/repo/resolve/main/onnx/model.onnx" => (200, external("weights.bin").as_ref().to_vec()),
        "/owner/repo/resolve/main/onnx/weights.bin" => (200, one_and_two()),
        "/owner/repo/resolve/main/damaged.onnx" => (200, vec![0; 100]),
        "/api/models/owner/repo" => {
            (200, br#"{"id":"owner/repo","siblings":[{"rfilename":"onnx/model.onnx"}]}"#.to_vec())
        }
        _ => (404, Vec::new()),
    };
    let (length, commit) = (body.len(), "c".repeat(40));
    let etag = if rest.contains("damaged") { "0".repeat(64) } else { format!("blob{length}") };
    let headers = format!("ETag: \"{etag}\"\r\nX-Repo-Commit: {commit}\r\nContent-Length: {length}");
    write!(stream, "HTTP/1.1 {status} -\r\n{headers}\r\nConnection: close\r\n\r\n").unwrap();
    if method == "GET" {
        stream.write_all(&body).unwrap();
    }
}

#[test]
fn a_model_and_its_external_data_are_downloaded_once() {
    let (shell, endpoint) = (Shell::new(), serve());
    let frit = |line: &str, variables: &[(&str, &str)]| {
        let mut command = shell.command(line);
        command.env_clear().envs(std::env::vars().filter(|(name, _)| name == "PATH" || name.starts_with("SSL_")));
        command.env("HF_HOME", shell.path("home")).env("HF_ENDPOINT", &endpoint).envs(variables.iter().copied());
        Done::from(command.output().unwrap())
    };
    let (token, offline) = ([("HF_TOKEN", TOKEN)], [("HF_HUB_OFFLINE", "1")]);
    frit("run hf:owner/repo", &[]).fails(&["hf:owner/repo", "HF_TOKEN"]);
    frit("run hf:owner/repo", &offline).fails(&["HF_HUB_OFFLINE"]);
    frit("run hf:owner", &token).fails(&["hf:OWNER/REPO"]);
    frit("run hf:owner/repo/other.onnx", &token).fails(&["\"other.onnx\"", "onnx/model.onnx"]);
    frit("run hf:owner/repo/damaged.onnx", &token).fails(&["checksum"]);
    assert_eq!(std::fs::read_dir(shell.path("home/hub/models--owner--repo/blobs")).unwrap().count(), 0);

    let printed = "y: f32[2] {-1.0, -2.0}\n";
    assert_eq!(
        frit("run hf:owner/repo", &token).succeeds().says(&["downloading \"onnx/weights.bin\""]).stdout,
        printed
    );
    assert!(shell.path("home/hub/models--owner--repo/blobs/blob8").exists());
    for variables in [token, offline] {
        let done = frit("run hf:owner/repo/onnx/model.onnx", &variables).succeeds();
        assert_eq!((&done.stdout[..], &done.stderr[..]), (printed, ""));
    }
}
