//! A request's JSON body, under any content type: `curl -d` says that it sends a form.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;
use tokio::time::{Instant, timeout_at};

use super::App;
use super::app::Lane;
use super::failure::{Failure, Kind};
use super::memory::{Account, Hold};

const LIMIT: usize = 64 << 20;
/// What a parsed value takes, however few bytes it is spelled with.
const VALUE_BYTES: usize = size_of::<serde_json::Value>();
const MOST_VALUES: usize = 1 << 21;
/// A whole body may take this many times its longest pause.
const PAUSES: u32 = 10;

/// A body up to this size is parsed sooner than it could be handed to another thread.
const SMALL: usize = 16 << 10;
/// A body beyond this size takes a tenth of a second or more to tokenize, and so goes in the slow lane.
const LARGE: usize = 1 << 20;

/// An error that quotes a request's value is cut to this many characters.
const LONGEST_CAUSE: usize = 300;

/// The body, or why it could not be read. That waits for [`Body::parse`], so that the handler's dialect spells it.
pub struct Body {
    bytes: Result<Bytes, Failure>,
    app: Arc<App>,
    spent: Spent,
}

/// What stays of a body once it has been parsed: the charges for what was made of it.
pub struct Spent {
    pub account: Arc<Account>,
    /// Where work that grows with the body belongs.
    pub lane: Lane,
    /// The body's length, which stands for the text that was parsed from it.
    pub text: Hold,
    /// Its JSON values. A route that has turned them into a prompt no longer holds them.
    pub values: Hold,
}

impl FromRequest<Arc<App>> for Body {
    type Rejection = Infallible;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Body, Infallible> {
        let account = app.memory.open_account();
        let spent = Spent { lane: Lane::Quick, text: account.hold(), values: account.hold(), account };
        let mut body = Body { bytes: Ok(Bytes::new()), app: Arc::clone(app), spent };
        body.bytes = match body.receive(request.into_body()).await {
            Ok(bytes) => body.charge_values(&bytes).await.map(|()| bytes),
            Err(failure) => Err(failure),
        };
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
        let deadline = Instant::now() + PAUSES * pause;
        let mut chunks = body.into_data_stream();
        let mut len = 0;
        let mut kept = Ok(Vec::new());
        while len <= 2 * LIMIT
            && let Some(chunk) =
                timeout_at(deadline.min(Instant::now() + pause), chunks.next()).await.map_err(too_slow)?
        {
            let chunk =
                chunk.map_err(|cause| Failure::invalid(format!("the request's body cannot be read: {cause}.")))?;
            len += chunk.len();
            if len > LIMIT || announced > LIMIT as u64 {
                kept = Err(too_large());
            } else if kept.is_ok()
                && let Err(refusal) = self.spent.text.grow(chunk.len())
            {
                kept = Err(refusal.into());
            }
            match &mut kept {
                Ok(bytes) => bytes.extend_from_slice(&chunk),
                Err(_) => self.spent.text.clear(),
            }
        }
        if len > LARGE {
            self.spent.lane = Lane::Slow;
        }
        kept.map(Bytes::from)
    }

    /// Charges for the values in a body before any of them is parsed.
    async fn charge_values(&mut self, bytes: &Bytes) -> Result<(), Failure> {
        let values = if bytes.len() <= SMALL {
            count_values(bytes)
        } else {
            let bytes = bytes.clone();
            self.app.compute(self.spent.lane, move || Ok(count_values(&bytes))).await?
        };
        if values > MOST_VALUES {
            return Err(Failure::invalid(format!("the request's body has more than {MOST_VALUES} values. Send less.")));
        }
        Ok(self.spent.values.grow(values * VALUE_BYTES)?)
    }

    /// Frees the bytes. They count until the result is dropped, in place of what was parsed from them.
    pub fn spent(self) -> Spent {
        self.spent
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.as_ref().is_ok_and(Bytes::is_empty)
    }

    /// Reads the fields that `T` has, and ignores the rest. Groups of fields that several routes share are read by a
    /// call each: with `#[serde(flatten)]`, an error could not name its field.
    pub async fn parse<T: DeserializeOwned + Send + 'static>(&self) -> Result<T, Failure> {
        let bytes = self.bytes.clone()?;
        if bytes.len() <= SMALL {
            from_json(&bytes)
        } else {
            self.app.compute(self.spent.lane, move || from_json(&bytes)).await
        }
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
