//! The `prompt` of a raw completion: text, token ids, a mix of both, text with images, or an array of these.

use std::sync::Arc;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tallow::{Prompt, Tokenizer};

use crate::api::failure::Failure;
use crate::api::generation::count_choices;
use crate::api::settings::Settings;
use crate::api::{App, image};

pub struct Prompts(Vec<WirePrompt>);

enum WirePrompt {
    Ready(Prompt),
    Mixed(Vec<Piece>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Piece {
    Id(u32),
    Text(String),
}

impl WirePrompt {
    /// As in llama-server, a mix gets a BOS only if it begins with text.
    fn resolve(self, tokenizer: &Tokenizer) -> Prompt {
        let pieces = match self {
            WirePrompt::Ready(prompt) => return prompt,
            WirePrompt::Mixed(pieces) => pieces,
        };
        let mut ids = Vec::new();
        for (index, piece) in pieces.into_iter().enumerate() {
            match piece {
                Piece::Id(id) => ids.push(id),
                Piece::Text(text) => ids.extend(tokenizer.tokenize(&text, index == 0, true)),
            }
        }
        Prompt::Tokens(ids)
    }
}

impl Prompts {
    /// The prompts, with those that mix ids and text tokenized.
    pub async fn resolve(self, app: &App, settings: &Settings) -> Result<Vec<Prompt>, Failure> {
        let needs_tokenizer = self.0.iter().any(|prompt| matches!(prompt, WirePrompt::Mixed(_)));
        let served = Arc::clone(&settings.served);
        let resolve = move || Ok(self.0.into_iter().map(|prompt| prompt.resolve(served.model.tokenizer())).collect());
        if needs_tokenizer { app.compute(settings.charges.lane, resolve).await } else { resolve() }
    }
}

#[derive(Deserialize)]
struct Media {
    prompt_string: String,
    multimodal_data: Option<Vec<String>>,
}

/// Parses a single prompt. Returns `None` if the JSON has another shape.
fn parse_one(json: &RawValue) -> Option<Result<WirePrompt, Failure>> {
    if json.get().starts_with('{') {
        let Media { prompt_string, multimodal_data } = serde_json::from_str(json.get()).ok()?;
        let images: Result<_, _> = multimodal_data.iter().flatten().map(|data| image::decode(data)).collect();
        return Some(images.map(|images| WirePrompt::Ready(Prompt::Media(prompt_string, images))));
    }
    if let Ok(text) = serde_json::from_str(json.get()) {
        return Some(Ok(WirePrompt::Ready(Prompt::Text(text))));
    }
    if let Ok(ids) = serde_json::from_str(json.get()) {
        return Some(Ok(WirePrompt::Ready(Prompt::Tokens(ids))));
    }
    let pieces: Vec<Piece> = serde_json::from_str(json.get()).ok()?;
    // An array of texts alone is several prompts.
    pieces.iter().any(|piece| matches!(piece, Piece::Id(_))).then_some(Ok(WirePrompt::Mixed(pieces)))
}

fn read(json: &RawValue) -> Result<Vec<WirePrompt>, Failure> {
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
