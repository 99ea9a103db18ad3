//! The `prompt` of a raw completion: text, token ids, text with images, or an array of these.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tallow::Prompt;

use crate::api::failure::Failure;
use crate::api::generation::count_choices;
use crate::api::image;

pub struct Prompts(pub Vec<Prompt>);

#[derive(Deserialize)]
struct Media {
    prompt_string: String,
    multimodal_data: Option<Vec<String>>,
}

/// Parses a single prompt. Returns `None` if the JSON has another shape.
fn parse_one(json: &RawValue) -> Option<Result<Prompt, Failure>> {
    if json.get().starts_with('{') {
        let Media { prompt_string, multimodal_data } = serde_json::from_str(json.get()).ok()?;
        let images: Result<_, _> = multimodal_data.iter().flatten().map(|data| image::decode(data)).collect();
        return Some(images.map(|images| Prompt::Media(prompt_string, images)));
    }
    if let Ok(text) = serde_json::from_str(json.get()) {
        return Some(Ok(Prompt::Text(text)));
    }
    let ids = serde_json::from_str(json.get()).ok()?;
    Some(Ok(Prompt::Tokens(ids)))
}

fn read(json: &RawValue) -> Result<Vec<Prompt>, Failure> {
    if let Some(prompt) = parse_one(json) {
        return Ok(vec![prompt?]);
    }
    let wrong_shape = || Failure::invalid("expected text, token ids from the vocabulary, or an array of either");
    let several: Vec<&RawValue> = serde_json::from_str(json.get()).map_err(|_| wrong_shape())?;
    // The first item is checked before the count, so that a long array of bad token ids is not reported as too many
    // prompts.
    several.first().and_then(|first| parse_one(first)).ok_or_else(wrong_shape)??;
    count_choices(several.len(), 1)?;
    several.into_iter().map(|json| parse_one(json).ok_or_else(wrong_shape)?).collect()
}

impl<'de> Deserialize<'de> for Prompts {
    /// Tries each shape on the raw text. An untagged enum would first build a tree of many times the body's size.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Prompts, D::Error> {
        let prompts = read(<&RawValue>::deserialize(deserializer)?);
        prompts.map(Prompts).map_err(|failure| D::Error::custom(failure.message.trim_end_matches('.')))
    }
}
