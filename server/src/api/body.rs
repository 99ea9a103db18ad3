//! A request's JSON body, under any content type: `curl -d` says that it sends a form.

use std::convert::Infallible;
use std::sync::Arc;

use std::sync::atomic::Ordering::Relaxed;

use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;
use tokio::time::{Instant, timeout_at};

use super::App;
use super::failure::{Failure, Kind};

const LIMIT: usize = 64 << 20;
/// A parsed value takes some 70 bytes, however few it is spelled with.
const MOST_VALUES: usize = 1 << 21;
/// A whole body may take this many times its longest pause.
const PAUSES: u32 = 10;

/// A body up to this size is parsed sooner than it could be handed to another thread.
const SMALL: usize = 16 << 10;

/// An error that quotes a request's value is cut to this many characters.
const LONGEST_CAUSE: usize = 300;

/// The body, or why it could not be read. That waits for [`Body::parse`], so that the handler's dialect spells it.
pub struct Body {
    bytes: Result<Bytes, Failure>,
    app: Arc<App>,
    /// What it has added to the app's count.
    held: usize,
}

impl Drop for Body {
    fn drop(&mut self) {
        self.app.held.fetch_sub(self.held, Relaxed);
    }
}

impl FromRequest<Arc<App>> for Body {
    type Rejection = Infallible;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Body, Infallible> {
        let mut body = Body { bytes: Ok(Bytes::new()), app: Arc::clone(app), held: 0 };
        body.bytes = body.receive(request.into_body()).await;
        Ok(body)
    }
}

impl Body {
    /// A body that is refused is still read to its end, or many clients would miss the answer.
    async fn receive(&mut self, body: axum::body::Body) -> Result<Bytes, Failure> {
        let too_large =
            || Failure::new(Kind::TooLarge, format!("the request is larger than {} MiB. Send less.", LIMIT >> 20));
        let too_slow = |_| Failure::new(Kind::Stalled, "the request's body came too slowly. Send it again.");
        let (pause, announced) = (self.app.policy.idle_timeout, body.size_hint().lower());
        if announced > 2 * LIMIT as u64 {
            return Err(too_large());
        }
        let (deadline, mut chunks, mut len, mut kept) =
            (Instant::now() + PAUSES * pause, body.into_data_stream(), 0, Ok(Vec::new()));
        while len <= 2 * LIMIT
            && let Some(chunk) =
                timeout_at(deadline.min(Instant::now() + pause), chunks.next()).await.map_err(too_slow)?
        {
            let chunk =
                chunk.map_err(|cause| Failure::invalid(format!("the request's body cannot be read: {cause}.")))?;
            len += chunk.len();
            let others = self.app.held.load(Relaxed) - self.held;
            if len > LIMIT || announced > LIMIT as u64 {
                kept = Err(too_large());
            } else if len > SMALL && others > SMALL && others + len > self.app.policy.body_bytes {
                kept = Err(Failure::new(
                    Kind::Unavailable,
                    "other requests take all the memory there is for them. Try again shortly.",
                ));
            }
            kept.iter_mut().for_each(|bytes| bytes.extend_from_slice(&chunk));
            let held = kept.as_ref().map_or(0, Vec::len);
            self.app.held.fetch_add(held, Relaxed);
            self.app.held.fetch_sub(std::mem::replace(&mut self.held, held), Relaxed);
        }
        let bytes = Bytes::from(kept?);
        if bytes.len() <= MOST_VALUES {
            return Ok(bytes);
        }
        let too_many =
            || Failure::invalid(format!("the request's body has more than {MOST_VALUES} values. Send less."));
        self.app.compute(move || if count_values(&bytes) > MOST_VALUES { Err(too_many()) } else { Ok(bytes) }).await
    }

    /// Frees the bytes. They count until the result is dropped, in place of what was parsed from them.
    pub fn spent(mut self) -> Body {
        self.bytes = Ok(Bytes::new());
        self
    }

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

/// About how many values some JSON holds.
fn count_values(bytes: &[u8]) -> usize {
    let (mut in_string, mut escaped) = (false, false);
    let begins_value = |byte: &&u8| {
        in_string ^= **byte == b'"' && !escaped;
        escaped = **byte == b'\\' && !escaped;
        !in_string && matches!(byte, b',' | b'[' | b'{')
    };
    bytes.iter().filter(begins_value).count()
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
        refuse(&if named { format!("{:.100}: ", error.path().to_string()) } else { String::new() }, error.inner())
    })?;
    json.end().map_err(|cause| refuse("", &cause))?;
    Ok(value)
}
