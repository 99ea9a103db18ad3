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
const PAUSE: Duration = Duration::from_millis(100);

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
    /// For a request's head, which is also the wait between requests.
    pub idle: Duration,
    /// For a client that takes no more of a response.
    pub unread: Duration,
    pub shutdown: Duration,
}

/// Returns once a signal has come and the requests under way have ended, or the wait for them has.
pub async fn serve(listener: TcpListener, router: Router, timeouts: Timeouts, mut signals: Signals) {
    let (running, mut http) = (GracefulShutdown::new(), http1::Builder::new());
    http.timer(TokioTimer::new()).header_read_timeout(timeouts.idle);
    loop {
        let connection = tokio::select! {
            accepted = listener.accept() => accepted,
            () = signals.next() => break,
        };
        let Ok((socket, _)) = connection.inspect_err(|cause| tracing::warn!("cannot accept a connection: {cause}"))
        else {
            tokio::time::sleep(PAUSE).await;
            continue;
        };
        // Without this, a token can wait for the acknowledgement of the one before.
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
        () = tokio::time::sleep(timeouts.shutdown) => tracing::warn!("requests outlasted --shutdown-timeout, and were cut off"),
        () = signals.next() => {}
    }
}
