//! The request fields that Ollama's chat, generate and embed routes share.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use tallow::ollama::Parameters;
use tallow::{Chat, Format, Stay};

use crate::api::body::Body;
use crate::api::content::TextOr;
use crate::api::failure::Failure;
use crate::api::settings::Settings;
use crate::api::tools;

/// Ollama's default for `num_keep`.
const KEPT_TOKENS: usize = 4;

#[derive(Deserialize)]
struct Fields {
    stream: Option<bool>,
    options: Option<OtherOptions>,
    keep_alive: Option<Value>,
    truncate: Option<bool>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    format: Option<Value>,
    think: Option<Value>,
}

/// What `options` holds besides [`Parameters`].
#[derive(Deserialize)]
struct OtherOptions {
    stop: Option<TextOr<String>>,
    mirostat: Option<Value>,
}

/// The same `options` object, read for its numbers.
#[derive(Deserialize)]
struct Numbers {
    options: Option<Parameters>,
}

pub struct Options {
    fields: Fields,
    parameters: Parameters,
    pub stay: Stay,
}

impl Options {
    pub async fn read(body: &Body) -> Result<Options, Failure> {
        let fields: Fields = body.parse().await?;
        let numbers: Numbers = body.parse().await?;
        let parameters = numbers.options.unwrap_or_default();
        let mut stay = Stay::default();
        stay.window = parameters.window();
        if let Some(value) = &fields.keep_alive {
            let parsed = match value {
                Value::String(text) => keep_alive(text),
                number => keep_alive(&number.to_string()),
            };
            let invalid = |way_out| Failure::invalid(format!("keep_alive cannot be read: {way_out}."));
            stay.keep_alive = Some(parsed.map_err(invalid)?);
        }
        Ok(Options { fields, parameters, stay })
    }

    pub fn is_streamed(&self) -> bool {
        self.fields.stream != Some(false)
    }

    pub fn think(&self, chat: &mut Chat) {
        if let Some(asked) = &self.fields.think {
            tools::think(chat, asked);
        }
    }

    pub fn apply(&self, settings: &mut Settings) {
        let request = &mut settings.request;
        request.sampling = self.parameters.sampling();
        request.window = self.stay.window;
        request.max_tokens = self.parameters.max_tokens();
        let mirostat = self.fields.options.as_ref().and_then(|options| options.mirostat.as_ref()?.as_f64());
        if mirostat.is_some_and(|version| version > 0.0) {
            crate::sampling::log_unsupported("mirostat");
        }
        let stop = self.fields.options.as_ref().and_then(|options| options.stop.clone());
        request.stop = stop.unwrap_or_default().items(|text| text);
        let format = self.fields.format.clone().filter(|format| format != "");
        request.format = format.map(|format| if format == "json" { tools::any_object() } else { Format::Json(format) });
        request.drop_oldest = self.fields.truncate != Some(false);
        let stored = settings.served.entry.directives.typed_parameters().unwrap_or_default();
        let keep = self.parameters.num_keep.or(stored.num_keep);
        request.keep = keep.map_or(KEPT_TOKENS, |count| usize::try_from(count.0).unwrap_or(usize::MAX));
        request.logprobs = (self.fields.logprobs == Some(true)).then_some(self.fields.top_logprobs.unwrap_or(0));
    }
}

/// Parses seconds, or a duration such as `5m` or `1h30m`. A negative one keeps the model loaded forever.
pub fn keep_alive(text: &str) -> Result<Duration, &'static str> {
    let with_units = || text.trim().parse::<jiff::SignedDuration>().ok().map(|duration| duration.as_secs_f64());
    let seconds = text.trim().parse::<f64>().ok().filter(|seconds| !seconds.is_nan()).or_else(with_units);
    let seconds = seconds.ok_or("write seconds, or a duration such as 5m or 1h30m; -1 is for good")?;
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keep_alive_is_spelled_as_in_go() {
        for (text, millis) in [("0", 0), ("0s", 0), ("90", 90_000), ("1.5", 1500), ("5m", 300_000), ("250ms", 250)] {
            assert_eq!(keep_alive(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        assert_eq!([keep_alive("1h30m0s"), keep_alive("1.5h")], [Ok(Duration::from_secs(5400)); 2]);
        assert_eq!(["-1", "-1m", "-0.5", "1e99"].map(keep_alive), [Ok(Duration::MAX); 4]);
        assert!(["", "soon", "NaN", "true"].map(keep_alive).iter().all(Result::is_err));
    }
}
