//! The HTTP server. A dialect is a folder of wire types and conversions, with no policy; the files here are the
//! plumbing that all dialects share.

mod anthropic;
mod app;
mod blocks;
mod body;
mod completion;
mod content;
mod embedding_inputs;
mod failure;
mod gemini;
mod generation;
mod guard;
mod image;
mod json;
mod llama;
mod logging;
mod memory;
pub mod ollama;
mod openai;
mod respond;
mod settings;
mod tools;
mod ui;
mod vectors;

use std::sync::Arc;
use std::time::SystemTime;

pub use app::{App, Policy, Served};
use axum::Router;
use axum::http::{Method, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use failure::{Failure, Kind};
pub use guard::Guard;
use tallow::{Catalog, Entry};

/// llama-server's `build_info`, which is also its `system_fingerprint`.
const BUILD_INFO: &str = concat!("tallow ", env!("CARGO_PKG_VERSION"));

pub fn router(app: Arc<App>, guard: Guard) -> Router {
    Router::new()
        .merge(openai::routes())
        .merge(llama::routes())
        .merge(ollama::routes())
        .merge(anthropic::routes())
        .merge(gemini::routes())
        .route("/ui", get(ui::page))
        .fallback(async |uri: Uri| {
            refuse(&uri, Failure::new(Kind::NotFound, format!("there is no route {}.", uri.path())))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            refuse(&uri, Failure::new(Kind::WrongMethod, format!("{} does not take {method}.", uri.path())))
        })
        .layer(from_fn_with_state(Arc::new(guard), guard::admit))
        .layer(from_fn(logging::log))
        .with_state(app)
}

/// An error response for a request that reached no handler, in the dialect that its path suggests.
fn refuse(uri: &Uri, failure: Failure) -> Response {
    match uri.path() {
        path if path.starts_with("/v1/messages") => anthropic::Error(failure).into_response(),
        path if path.starts_with("/v1/") || path.starts_with("/v2/") => openai::Error(failure).into_response(),
        path if path.starts_with("/v1beta/") => gemini::Error(failure).into_response(),
        path if path.starts_with("/api/") => ollama::Error(failure).into_response(),
        _ => llama::Error(failure).into_response(),
    }
}

/// The context length for a request that asks for none. If the model is not loaded, this is an upper bound.
fn offered_window(catalog: &Catalog, entry: &Entry) -> Option<usize> {
    if let Some(model) = catalog.peek(entry) {
        return Some(model.default_window());
    }
    catalog.info(entry).ok().map(|info| info.window)
}

fn random_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", rand::random::<u128>())
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
