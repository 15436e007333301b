//! Accepts connections, drops those that stall, and lets the others finish at the end.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use frit::{Error, Result};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket};
use tokio_io_timeout::TimeoutStream;

use crate::failure::Failure;
use crate::log;

/// It is below the usual limit on a process's open files.
const MOST_CONNECTIONS: usize = 960;

/// The most bytes of a request's headers.
const MOST_HEADERS: usize = 64 << 10;

/// The signals that end the server.
struct Signals(#[cfg(unix)] tokio::signal::unix::Signal, #[cfg(unix)] tokio::signal::unix::Signal);

impl Signals {
    #[cfg(unix)]
    fn watch() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self(signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?))
    }

    #[cfg(not(unix))]
    fn watch() -> io::Result<Self> {
        Ok(Self())
    }

    async fn next(&mut self) {
        #[cfg(unix)]
        tokio::select! { _ = self.0.recv() => {}, _ = self.1.recv() => {} }
        #[cfg(not(unix))]
        drop(tokio::signal::ctrl_c().await);
    }
}

pub struct Listener(TcpListener, Signals);

impl Listener {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(cfg!(unix))?;
            socket.bind(address)?;
            socket.listen(MOST_CONNECTIONS as u32)
        };
        let listener =
            bind().map_err(|cause| Error::from(cause).context(format_args!("cannot listen on {address}")))?;
        let signals = Signals::watch()?;
        log::event("listening", json!({"url": format!("http://{}", listener.local_addr()?)}));
        Ok(Self(listener, signals))
    }

    /// Serves until a signal comes, and then until all that was accepted is done or a second one comes.
    pub async fn serve(self, routes: Router, timeout: Duration) -> Result<()> {
        let (Self(listener, mut signals), open, mut http) = (self, GracefulShutdown::new(), http1::Builder::new());
        http.timer(TokioTimer::new()).header_read_timeout(timeout).max_buf_size(MOST_HEADERS);
        loop {
            let accepted = tokio::select! {
                biased;
                () = signals.next() => break,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                // There may be no file descriptor left, until a connection ends.
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
                Ok((stream, _)) if open.count() >= MOST_CONNECTIONS => _ = stream.into_std().and_then(turn_away),
                Ok((stream, _)) => {
                    // Without it, tokens would only come later.
                    let _ = stream.set_nodelay(true);
                    let mut stream = TimeoutStream::new(stream);
                    stream.set_write_timeout(Some(timeout));
                    let connection =
                        http.serve_connection(TokioIo::new(Box::pin(stream)), TowerToHyperService::new(routes.clone()));
                    tokio::spawn(open.watch(connection));
                }
            }
        }
        drop(listener);
        log::event("stopping", json!({"connections": open.count()}));
        // Connections first read the requests that have arrived, or they would count as idle.
        tokio::time::sleep(Duration::from_millis(20)).await;
        tokio::select! { () = open.shutdown() => {}, () = signals.next() => {} }
        Ok(())
    }
}

fn turn_away(mut stream: std::net::TcpStream) -> io::Result<()> {
    let body = Failure::busy(format_args!("the server has its {MOST_CONNECTIONS} connections")).to_json().to_string();
    let head =
        "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\ncontent-type: application/json";
    stream.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())
}
