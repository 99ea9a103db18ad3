//! The `prompt` of a raw completion: text, token ids, or an array of either.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tallow::Prompt;

use crate::api::generation::count_choices;

pub struct Prompts(pub Vec<Prompt>);

fn one(json: &RawValue) -> Option<Prompt> {
    let text = serde_json::from_str(json.get()).map(Prompt::Text);
    text.or_else(|_| serde_json::from_str(json.get()).map(Prompt::Tokens)).ok()
}

impl<'de> Deserialize<'de> for Prompts {
    /// Tries each shape on the raw text. An untagged enum would first build a tree of many times the body's size.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Prompts, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?;
        if let Some(prompt) = one(json) {
            return Ok(Prompts(vec![prompt]));
        }
        let misshapen = || D::Error::custom("expected text, token ids from the vocabulary, or an array of either");
        let several: Vec<&RawValue> = serde_json::from_str(json.get()).map_err(|_| misshapen())?;
        several.first().and_then(|first| one(first)).ok_or_else(misshapen)?;
        count_choices(several.len(), 1).map_err(|failure| D::Error::custom(failure.message.trim_end_matches('.')))?;
        several.into_iter().map(one).collect::<Option<_>>().map(Prompts).ok_or_else(misshapen)
    }
}
