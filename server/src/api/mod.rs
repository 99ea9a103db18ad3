//! The HTTP server. A dialect is a folder of wire types and conversions, with no policy; the files here are the
//! plumbing that all dialects share.

mod app;
mod body;
mod completion;
mod failure;
mod generation;
mod llama;
mod openai;
mod respond;

use std::sync::Arc;
use std::time::SystemTime;

pub use app::{App, Policy, Served};
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{Method, Uri};
use axum::response::{IntoResponse, Response};
use failure::{Failure, Kind};

pub fn router(app: Arc<App>) -> Router {
    Router::new()
        .merge(openai::routes())
        .merge(llama::routes())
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
    if uri.path().starts_with("/v1/") {
        openai::Error(failure).into_response()
    } else {
        llama::Error(failure).into_response()
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
