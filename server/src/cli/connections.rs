//! Accepts connections, ends those that go silent, and drains them all on a signal.

use std::time::Duration;

use anyhow::Result;
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio_io_timeout::TimeoutWriter;

/// The wait after `accept` fails, as it does when no file descriptor is left.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// SIGTERM and SIGINT. They are caught from the moment that this is made.
pub struct Signals(#[cfg(unix)] [tokio::signal::unix::Signal; 2]);

impl Signals {
    #[cfg(unix)]
    pub fn catch() -> Result<Signals> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Signals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    #[cfg(unix)]
    async fn next(&mut self) {
        futures_util::future::select_all(self.0.each_mut().map(|signal| Box::pin(signal.recv()))).await;
    }

    #[cfg(not(unix))]
    pub fn catch() -> Result<Signals> {
        Ok(Signals())
    }

    #[cfg(not(unix))]
    async fn next(&mut self) {
        tokio::signal::ctrl_c().await.ok();
    }
}

pub struct Timeouts {
    /// How long to wait for a request's headers. This also limits the wait between two requests.
    pub idle: Duration,
    /// How long to wait for a client that has stopped reading its response.
    pub unread: Duration,
    /// How long running requests may continue after a signal.
    pub shutdown: Duration,
}

/// Serves until a signal. Then returns once the running requests end, the shutdown timeout passes, or a second signal
/// comes.
pub async fn serve(listener: TcpListener, router: Router, timeouts: Timeouts, mut signals: Signals) {
    let running = GracefulShutdown::new();
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(timeouts.idle);
    loop {
        let connection = tokio::select! {
            accepted = listener.accept() => accepted,
            () = signals.next() => break,
        };
        let socket = match connection {
            Ok((socket, _)) => socket,
            Err(cause) => {
                tracing::warn!("cannot accept a connection: {cause}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        // With Nagle's algorithm, a token could wait for the acknowledgement of the one before.
        socket.set_nodelay(true).ok();
        let mut socket = TimeoutWriter::new(socket);
        socket.set_timeout(Some(timeouts.unread));
        let connection =
            http.serve_connection(TokioIo::new(Box::pin(socket)), TowerToHyperService::new(router.clone()));
        tokio::spawn(running.watch(connection));
    }
    drop(listener);
    tracing::info!("shutting down once the running requests have ended");
    tokio::select! {
        () = running.shutdown() => {}
        () = tokio::time::sleep(timeouts.shutdown) => {
            tracing::warn!("requests outlasted --shutdown-timeout, and were cut off");
        }
        () = signals.next() => {}
    }
}
