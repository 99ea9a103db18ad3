//! Gives each request an id, which its response and every line logged for it carry.

use std::time::Instant;

use axum::extract::{MatchedPath, Request};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tracing::Instrument;

/// The route is logged as its pattern, since a URL may hold a key or any text at all.
pub async fn log(request: Request, next: Next) -> Response {
    let id = format!("{:016x}", rand::random::<u64>());
    let start = Instant::now();
    let method = request.method().clone();
    let route = request.extensions().get::<MatchedPath>().map_or("unknown", MatchedPath::as_str).to_owned();
    let span = tracing::info_span!("request", id);
    let response = next.run(request).instrument(span.clone()).await;
    let status = response.status().as_u16();
    let ms = start.elapsed().as_millis() as u64;
    // Health checks and metrics scrapers poll every few seconds, and would flood the log at the info level.
    if matches!(method, Method::GET | Method::HEAD) && !response.status().is_client_error() {
        tracing::debug!(parent: &span, route, status, ms, "responded");
    } else {
        tracing::info!(parent: &span, route, status, ms, "responded");
    }
    ([("x-request-id", id)], response).into_response()
}
