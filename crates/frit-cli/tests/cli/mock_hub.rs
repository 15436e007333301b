//! A stand-in for the hub on the loopback interface, whose answers a test can spoil.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::shell::{Done, Shell};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// In lower case.
    headers: Vec<String>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

#[derive(Default)]
pub struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    stalls: bool,
}

impl Reply {
    pub fn new(status: u16, body: impl AsRef<[u8]>) -> Self {
        Self { status, body: body.as_ref().into(), ..Self::default() }
    }

    pub fn with(self, name: &str, value: &str) -> Self {
        Self { headers: format!("{}{name}: {value}\r\n", self.headers), ..self }
    }

    /// It sends half of its body, and then nothing.
    pub fn stalling(self) -> Self {
        Self { stalls: true, ..self }
    }
}

type Handler = Box<dyn FnMut(&Request) -> Reply + Send>;

pub struct Server {
    pub address: String,
    state: Arc<Mutex<(Handler, Vec<Request>)>>,
}

impl Server {
    /// Serves until the process ends.
    pub fn new(handler: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new((Box::new(handler) as Handler, Vec::new())));
        let shared = state.clone();
        thread::spawn(move || {
            for stream in listener.incoming() {
                let state = shared.clone();
                thread::spawn(move || answer(&stream.unwrap(), &state));
            }
        });
        Self { address, state }
    }

    pub fn change(&self, handler: impl FnMut(&Request) -> Reply + Send + 'static) {
        *self.state.lock().unwrap() = (Box::new(handler), Vec::new());
    }

    /// Those since the last change.
    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().unwrap().1.clone()
    }

    /// Runs `frit` with this as its hub, and the shell's folder as its home.
    pub fn frit(&self, shell: &Shell, line: &str, variables: &[(&str, &str)]) -> Done {
        let mut command = shell.command(line);
        command.env_clear().envs(std::env::vars().filter(|(name, _)| name == "PATH" || name.starts_with("SSL_")));
        command.env("HOME", shell.path("")).env("HF_ENDPOINT", &self.address).envs(variables.iter().copied());
        command.output().unwrap().into()
    }
}

fn answer(mut stream: &TcpStream, state: &Mutex<(Handler, Vec<Request>)>) {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next().unwrap_or_default();
    let [method, path, _] = first.split(' ').collect::<Vec<_>>()[..] else { return };
    let request =
        Request { method: method.into(), path: path.into(), headers: lines.map(|l| l.to_lowercase()).collect() };
    let Reply { status, headers, body, stalls } = {
        let (handler, requests) = &mut *state.lock().unwrap();
        requests.push(request.clone());
        handler(&request)
    };
    let head = format!("HTTP/1.1 {status} -\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    let sent = if method != "GET" {
        0
    } else if stalls {
        body.len() / 2
    } else {
        body.len()
    };
    // The client may hang up at any time, and a stall lasts until it does.
    let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
    if stalls {
        let _ = stream.read(&mut [0]);
    }
}

/// A commit's name, from one digit.
pub fn commit(digit: char) -> String {
    digit.to_string().repeat(40)
}

/// The hub's answer from a repository whose only commit has these files, and is on `main` and on the tag `v1`.
pub fn serve(request: &Request, digit: char, files: &[(&str, &[u8])]) -> Reply {
    let commit = commit(digit);
    if request.path.starts_with("/api/") {
        let siblings: Vec<_> = files.iter().map(|file| serde_json::json!({"rfilename": file.0})).collect();
        return Reply::new(200, serde_json::json!({"siblings": siblings}).to_string());
    }
    let (revision, name) = request.path.split_once("/resolve/").unwrap().1.split_once('/').unwrap();
    if !["main", "v1", &commit].contains(&revision) {
        return Reply::new(404, "").with("X-Error-Code", "RevisionNotFound");
    }
    let reply = match files.iter().position(|file| file.0 == name) {
        Some(index) => Reply::new(200, files[index].1).with("ETag", &format!("\"blob{digit}{index}\"")),
        None => Reply::new(404, "").with("X-Error-Code", "EntryNotFound"),
    };
    reply.with("X-Repo-Commit", &commit)
}
