//! What a server says when it refuses a request: its status, its message, and how long to wait.

use std::fmt;
use std::io::Read;
use std::time::Duration;

use jiff::Timestamp;
use ureq::Body;
use ureq::http::{HeaderMap, Response, StatusCode};

/// How much of a refusal's body is read.
const MAX_BODY_BYTES: u64 = 16 << 10;

/// How much of it is shown. The hub's message about a gated model has about 200 characters.
const MAX_SHOWN_CHARS: usize = 400;

/// A response that is neither a success nor a redirect.
pub(super) struct Refusal {
    pub status: StatusCode,
    /// The server's explanation, as one line of plain text. It may be empty.
    message: String,
    /// How long its headers ask the client to wait.
    pub retry_after: Option<Duration>,
}

impl Refusal {
    /// `token` is blanked out, because the message goes to logs and clients, and a proxy may echo the request.
    pub fn read(response: Response<Body>, token: Option<&str>) -> Refusal {
        let (head, body) = response.into_parts();
        let mut message = match head.headers.get("x-error-message") {
            Some(message) => String::from_utf8_lossy(message.as_bytes()).into_owned(),
            None => message_in(body),
        };
        if let Some(token) = token {
            message = message.replace(token, "***");
        }
        let retry_after = retry_after(&head.headers).max(rate_limit_reset(&head.headers));
        Refusal { status: head.status, message: one_plain_line(&message), retry_after }
    }
}

/// As in `403 Forbidden: "Access is restricted."`.
impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.status.as_u16())?;
        if let Some(reason) = self.status.canonical_reason() {
            write!(f, " {reason}")?;
        }
        if !self.message.is_empty() {
            // Debug's form escapes what a terminal would act on, such as a change of direction.
            write!(f, ": {:?}", self.message)?;
        }
        Ok(())
    }
}

/// The hub's API answers in JSON, its file storage in XML, and a proxy in HTML or plain text.
fn message_in(body: Body) -> String {
    let mut bytes = Vec::new();
    // The status is worth reporting even if the body breaks off.
    body.into_reader().take(MAX_BODY_BYTES).read_to_end(&mut bytes).ok();
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.starts_with('<') {
        return without_markup(text);
    }
    let json: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
    let message = ["/error", "/error/message", "/message"].iter().find_map(|place| json.pointer(place)?.as_str());
    message.unwrap_or(text).to_owned()
}

/// The text between a page's tags, but for its scripts and styles.
fn without_markup(page: &str) -> String {
    let mut texts = Vec::new();
    let mut in_code = false;
    for piece in page.split('<') {
        let (tag, text) = piece.split_once('>').unwrap_or((piece, ""));
        match tag.split_whitespace().next().unwrap_or_default().to_ascii_lowercase().as_str() {
            "script" | "style" => in_code = true,
            "/script" | "/style" => in_code = false,
            _ => {}
        }
        if !in_code {
            texts.push(text);
        }
    }
    texts.join(" ")
}

fn one_plain_line(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    let line = Vec::from_iter(words).join(" ");
    match line.char_indices().nth(MAX_SHOWN_CHARS) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line,
    }
}

/// `Retry-After` holds seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let date = |name| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text(name)?).ok();
    if let Ok(seconds) = text("retry-after")?.parse() {
        return Some(Duration::from_secs(seconds));
    }
    // The server's own clock is preferred, because this machine's may be wrong.
    let now = date("date").unwrap_or_else(Timestamp::now);
    Some(date("retry-after")?.duration_since(now).try_into().unwrap_or(Duration::ZERO))
}

/// `RateLimit` lists quotas as in `"api";r=0;t=55`, with `r` requests remaining and `t` seconds until the quota is
/// renewed. Only one that is used up is a reason to wait.
fn rate_limit_reset(headers: &HeaderMap) -> Option<Duration> {
    let lines = headers.get_all("ratelimit").iter().filter_map(|line| line.to_str().ok());
    let quotas = lines.flat_map(|line| line.split(','));
    let used_up = quotas.filter(|quota| parameter(quota, "r") == Some(0));
    used_up.filter_map(|quota| parameter(quota, "t")).max().map(Duration::from_secs)
}

fn parameter(quota: &str, name: &str) -> Option<u64> {
    let (_, value) = quota.split(';').filter_map(|part| part.split_once('=')).find(|(key, _)| key.trim() == name)?;
    value.trim().parse().ok()
}
