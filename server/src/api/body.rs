//! Reads a request's body as JSON. The content type is ignored, because `curl -d` declares a form.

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

const MAX_BYTES: usize = 64 << 20;
/// The least memory that a parsed JSON value takes, however short its text is.
const VALUE_BYTES: usize = size_of::<serde_json::Value>();
const MAX_VALUES: usize = 1 << 21;
/// A whole body must arrive within this many idle timeouts.
const IDLE_TIMEOUTS_PER_BODY: u32 = 10;

/// A body up to this size is parsed sooner than it could be handed to another thread.
const SMALL_BODY: usize = 16 << 10;
/// A body beyond this size takes a tenth of a second or more to tokenize, and so goes in the slow lane.
const LARGE_BODY: usize = 1 << 20;

/// An error that quotes a request's value is cut to this many characters.
const MAX_CAUSE_CHARS: usize = 300;

/// A request's body, or the reason why it could not be read.
///
/// Extracting it never fails. [`Body::parse`] returns the failure, so that it is sent in the handler's own dialect.
pub struct Body {
    bytes: Result<Bytes, Failure>,
    app: Arc<App>,
    charges: BodyCharges,
}

/// The memory charges for a body. They outlive its bytes, and then stand for what was parsed from them.
pub struct BodyCharges {
    pub account: Arc<Account>,
    /// The lane for work whose cost grows with the body's size.
    pub lane: Lane,
    /// The charge for the body's length, which stands for the strings that were parsed from it.
    pub text: Hold,
    /// The charge for its JSON values. It is released once the route has turned them into a prompt.
    pub values: Hold,
}

impl FromRequest<Arc<App>> for Body {
    type Rejection = Infallible;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Body, Infallible> {
        let account = app.memory.open_account();
        let charges = BodyCharges { lane: Lane::Quick, text: account.hold(), values: account.hold(), account };
        let mut body = Body { bytes: Ok(Bytes::new()), app: Arc::clone(app), charges };
        body.bytes = match body.receive(request.into_body()).await {
            Ok(bytes) => body.charge_values(&bytes).await.map(|()| bytes),
            Err(failure) => Err(failure),
        };
        Ok(body)
    }
}

impl Body {
    /// Reads the body, and charges for it as it arrives. A refused body is still drained, up to twice the size limit,
    /// because many clients read no response before they have finished sending.
    async fn receive(&mut self, body: axum::body::Body) -> Result<Bytes, Failure> {
        let too_large =
            || Failure::new(Kind::TooLarge, format!("the request is larger than {} MiB. Send less.", MAX_BYTES >> 20));
        let too_slow = |_| Failure::new(Kind::Stalled, "the request's body came too slowly. Send it again.");
        let idle_timeout = self.app.policy.idle_timeout;
        let announced = body.size_hint().lower();
        if announced > 2 * MAX_BYTES as u64 {
            return Err(too_large());
        }
        let body_deadline = Instant::now() + IDLE_TIMEOUTS_PER_BODY * idle_timeout;
        let mut chunks = body.into_data_stream();
        let mut len = 0;
        let mut kept = Ok(Vec::new());
        while len <= 2 * MAX_BYTES {
            let deadline = body_deadline.min(Instant::now() + idle_timeout);
            let Some(chunk) = timeout_at(deadline, chunks.next()).await.map_err(too_slow)? else { break };
            let chunk =
                chunk.map_err(|cause| Failure::invalid(format!("the request's body cannot be read: {cause}.")))?;
            len += chunk.len();
            if len > MAX_BYTES || announced > MAX_BYTES as u64 {
                kept = Err(too_large());
            } else if kept.is_ok()
                && let Err(refusal) = self.charges.text.grow(chunk.len())
            {
                kept = Err(refusal.into());
            }
            match &mut kept {
                Ok(bytes) => bytes.extend_from_slice(&chunk),
                Err(_) => self.charges.text.clear(),
            }
        }
        if len > LARGE_BODY {
            self.charges.lane = Lane::Slow;
        }
        let mut bytes = kept?;
        mend_surrogates(&mut bytes);
        Ok(bytes.into())
    }

    /// Charges for the values in a body before any of them is parsed.
    async fn charge_values(&mut self, bytes: &Bytes) -> Result<(), Failure> {
        let values = if bytes.len() <= SMALL_BODY {
            count_values(bytes)
        } else {
            let bytes = bytes.clone();
            self.app.compute(self.charges.lane, move || Ok(count_values(&bytes))).await?
        };
        if values > MAX_VALUES {
            return Err(Failure::invalid(format!("the request's body has more than {MAX_VALUES} values. Send less.")));
        }
        Ok(self.charges.values.grow(values * VALUE_BYTES)?)
    }

    /// Frees the bytes. Their charges last until the result is dropped, and stand for what was parsed from them.
    pub fn into_charges(self) -> BodyCharges {
        self.charges
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.charges.account
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.as_ref().is_ok_and(Bytes::is_empty)
    }

    /// Reads the fields that `T` has, and ignores the rest. Groups of fields that several routes share are read by a
    /// call each: with `#[serde(flatten)]`, an error could not name its field.
    pub async fn parse<T: DeserializeOwned + Send + 'static>(&self) -> Result<T, Failure> {
        self.parse_as(Outermost::Object).await
    }

    /// For the few routes whose body is a list.
    pub async fn parse_list<T: DeserializeOwned + Send + 'static>(&self) -> Result<Vec<T>, Failure> {
        self.parse_as(Outermost::Array).await
    }

    async fn parse_as<T: DeserializeOwned + Send + 'static>(&self, outermost: Outermost) -> Result<T, Failure> {
        let bytes = self.bytes.clone()?;
        if bytes.len() <= SMALL_BODY {
            from_json(&bytes, outermost)
        } else {
            self.app.compute(self.charges.lane, move || from_json(&bytes, outermost)).await
        }
    }
}

/// Replaces the escape of half a surrogate pair with that of U+FFFD. JavaScript clients write one wherever they have cut a
/// text inside an emoji, and serde refuses it.
fn mend_surrogates(json: &mut [u8]) {
    const ESCAPE_LEN: usize = r"\u0000".len();
    let unit_at = |json: &[u8], at: usize| {
        let digits = json.get(at..at + ESCAPE_LEN)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(distance) = json.get(at..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        at += distance;
        match (unit_at(json, at), unit_at(json, at + ESCAPE_LEN)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => at += ESCAPE_LEN,
            (Some(0xd800..=0xdfff), _) => json[at..at + ESCAPE_LEN].copy_from_slice(br"\ufffd"),
            _ => {}
        }
        // The escaped character is skipped too, since it may be a backslash.
        at += 2;
    }
}

/// Estimates how many values some JSON holds, by counting the commas and opening brackets outside its strings.
fn count_values(bytes: &[u8]) -> usize {
    let mut count = 0;
    let mut in_string = false;
    let mut escaped = false;
    for &byte in bytes {
        if byte == b'"' && !escaped {
            in_string = !in_string;
        }
        escaped = byte == b'\\' && !escaped;
        if !in_string && matches!(byte, b',' | b'[' | b'{') {
            count += 1;
        }
    }
    count
}

#[derive(Clone, Copy, PartialEq)]
enum Outermost {
    Object,
    Array,
}

fn from_json<T: DeserializeOwned>(bytes: &[u8], outermost: Outermost) -> Result<T, Failure> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    // Serde would fill a struct from an array.
    if outermost == Outermost::Object && !bytes.trim_ascii_start().starts_with(b"{") {
        return Err(Failure::invalid("the request's body must be a JSON object."));
    }
    let refuse = |place: &str, cause: &serde_json::Error| {
        let what = if cause.is_data() { "does not fit this route" } else { "is not valid JSON" };
        let cause: String = format!("{place}{cause}").chars().take(MAX_CAUSE_CHARS).collect();
        Failure::invalid(format!("the request's body {what}: {cause}."))
    };
    let mut json = serde_json::Deserializer::from_slice(bytes);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        let has_path = error.path().iter().next_back().is_some_and(|last| !matches!(last, Segment::Unknown));
        let place = if has_path { format!("{:.100}: ", error.path().to_string()) } else { String::new() };
        refuse(&place, error.inner())
    })?;
    json.end().map_err(|cause| refuse("", &cause))?;
    Ok(value)
}
