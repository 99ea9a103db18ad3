//! A request's JSON body, under any content type: `curl -d` says that it sends a form.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;

use super::App;
use super::failure::{Failure, Kind};

pub const LIMIT: usize = 64 << 20;

/// A body up to this size is parsed sooner than it could be handed to another thread.
const SMALL: usize = 16 << 10;

/// An error that quotes a request's value is cut to this many characters.
const LONGEST_CAUSE: usize = 300;

/// The body, or why it could not be read. That waits for [`Body::parse`], so that the handler's dialect spells it.
pub struct Body {
    bytes: Result<Bytes, Failure>,
    app: Arc<App>,
}

impl FromRequest<Arc<App>> for Body {
    type Rejection = Infallible;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Body, Infallible> {
        let bytes = Bytes::from_request(request, app).await.map_err(|rejection| match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => {
                Failure::new(Kind::TooLarge, format!("the request is larger than {} MiB. Send less.", LIMIT >> 20))
            }
            _ => Failure::invalid(rejection.body_text()),
        });
        Ok(Body { bytes, app: Arc::clone(app) })
    }
}

impl Body {
    pub fn is_empty(&self) -> bool {
        self.bytes.as_ref().is_ok_and(Bytes::is_empty)
    }

    /// Reads the fields that `T` has, and ignores the rest. Groups of fields that several routes share are read by a
    /// call each: with `#[serde(flatten)]`, an error could not name its field.
    pub async fn parse<T: DeserializeOwned + Send + 'static>(&self) -> Result<T, Failure> {
        let bytes = self.bytes.clone()?;
        if bytes.len() <= SMALL { from_json(&bytes) } else { self.app.compute(move || from_json(&bytes)).await }
    }
}

fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Failure> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    if !bytes.trim_ascii_start().starts_with(b"{") {
        return Err(Failure::invalid("the request's body must be a JSON object."));
    }
    let refuse = |place: &str, cause: &serde_json::Error| {
        let what = if cause.is_data() { "does not fit this route" } else { "is not valid JSON" };
        let cause: String = format!("{place}{cause}").chars().take(LONGEST_CAUSE).collect();
        Failure::invalid(format!("the request's body {what}: {cause}."))
    };
    let mut json = serde_json::Deserializer::from_slice(bytes);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        let named = error.path().iter().next_back().is_some_and(|last| !matches!(last, Segment::Unknown));
        refuse(&if named { format!("{}: ", error.path()) } else { String::new() }, error.inner())
    })?;
    json.end().map_err(|cause| refuse("", &cause))?;
    Ok(value)
}
