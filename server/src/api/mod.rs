//! The HTTP server. A dialect is a folder of wire types and conversions, with no policy; the files here are the
//! plumbing that all dialects share.

mod anthropic;
mod app;
mod blocks;
mod body;
mod completion;
mod content;
mod failure;
mod gemini;
mod generation;
mod image;
mod llama;
pub mod ollama;
mod openai;
mod respond;
mod settings;
mod tools;
mod vectors;

use std::sync::Arc;
use std::time::SystemTime;

pub use app::{App, Policy, Served};
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{Method, Uri};
use axum::response::{IntoResponse, Response};
use failure::{Failure, Kind};
use tallow::{Catalog, Entry};

pub fn router(app: Arc<App>) -> Router {
    Router::new()
        .merge(openai::routes())
        .merge(llama::routes())
        .merge(ollama::routes())
        .merge(anthropic::routes())
        .merge(gemini::routes())
        .fallback(async |uri: Uri| refuse(&uri, Kind::NotFound, format!("there is no route {}.", uri.path())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            refuse(&uri, Kind::WrongMethod, format!("{} does not take {method}.", uri.path()))
        })
        .layer(DefaultBodyLimit::max(body::LIMIT))
        .with_state(app)
}

/// Fails in the dialect that the path suggests.
fn refuse(uri: &Uri, kind: Kind, message: String) -> Response {
    let failure = Failure::new(kind, message);
    match uri.path() {
        path if path.starts_with("/v1/messages") => anthropic::Error(failure).into_response(),
        path if path.starts_with("/v1/") => openai::Error(failure).into_response(),
        path if path.starts_with("/v1beta/") => gemini::Error(failure).into_response(),
        path if path.starts_with("/api/") => ollama::Error(failure).into_response(),
        _ => llama::Error(failure).into_response(),
    }
}

/// The window that a request which names none would get, or at most get if the model is not loaded.
fn offered_window(catalog: &Catalog, entry: &Entry) -> Option<usize> {
    let loaded = catalog.peek(entry).map(|model| model.window().max(model.plan().window));
    loaded.or_else(|| Some(catalog.info(entry).ok()?.window))
}

fn random_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", rand::random::<u128>())
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
