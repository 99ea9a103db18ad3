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

/// None if the JSON is not one prompt.
fn one(json: &RawValue) -> Option<Result<Prompt, Failure>> {
    if json.get().starts_with('{') {
        let Media { prompt_string, multimodal_data } = serde_json::from_str(json.get()).ok()?;
        let images: Result<_, _> = multimodal_data.iter().flatten().map(|data| image::decode(data)).collect();
        return Some(images.map(|images| Prompt::Media(prompt_string, images)));
    }
    let text = serde_json::from_str(json.get()).map(Prompt::Text);
    text.or_else(|_| serde_json::from_str(json.get()).map(Prompt::Tokens)).ok().map(Ok)
}

fn read(json: &RawValue) -> Result<Vec<Prompt>, Failure> {
    if let Some(prompt) = one(json) {
        return Ok(vec![prompt?]);
    }
    let misshapen = || Failure::invalid("expected text, token ids from the vocabulary, or an array of either");
    let several: Vec<&RawValue> = serde_json::from_str(json.get()).map_err(|_| misshapen())?;
    several.first().and_then(|first| one(first)).ok_or_else(misshapen)??;
    count_choices(several.len(), 1)?;
    several.into_iter().map(|json| one(json).ok_or_else(misshapen)?).collect()
}

impl<'de> Deserialize<'de> for Prompts {
    /// Tries each shape on the raw text. An untagged enum would first build a tree of many times the body's size.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Prompts, D::Error> {
        let prompts = read(<&RawValue>::deserialize(deserializer)?);
        prompts.map(Prompts).map_err(|failure| D::Error::custom(failure.message.trim_end_matches('.')))
    }
}
