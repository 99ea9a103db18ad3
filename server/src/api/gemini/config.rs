//! A request's `generationConfig`.

use serde::Deserialize;
use serde_json::{Value, json};
use tallow::Format;
use tallow::ollama::Integer;

use super::contents::Thinking;
use super::schema::to_json_schema;
use crate::api::failure::Failure;
use crate::api::settings::Settings;
use crate::sampling::SamplingFields;

#[derive(Deserialize)]
pub struct Config {
    temperature: Option<f32>,
    #[serde(alias = "topP")]
    top_p: Option<f32>,
    #[serde(alias = "topK")]
    top_k: Option<Integer>,
    #[serde(alias = "presencePenalty")]
    presence_penalty: Option<f32>,
    #[serde(alias = "frequencyPenalty")]
    frequency_penalty: Option<f32>,
    seed: Option<i64>,
    #[serde(alias = "maxOutputTokens")]
    max_output_tokens: Option<usize>,
    #[serde(alias = "stopSequences")]
    stop_sequences: Option<Vec<String>>,
    #[serde(alias = "candidateCount")]
    candidate_count: Option<usize>,
    #[serde(alias = "responseLogprobs")]
    response_logprobs: Option<bool>,
    logprobs: Option<usize>,
    #[serde(alias = "responseMimeType")]
    response_mime_type: Option<String>,
    #[serde(alias = "responseModalities")]
    response_modalities: Option<Vec<String>>,
    #[serde(alias = "responseSchema")]
    response_schema: Option<Value>,
    #[serde(alias = "responseJsonSchema")]
    response_json_schema: Option<Value>,
    #[serde(alias = "thinkingConfig")]
    pub thinking_config: Option<Thinking>,
}

impl Config {
    pub fn configure(&self, settings: &mut Settings) -> Result<(), Failure> {
        let request = &mut settings.request;
        let only_text = self.response_modalities.iter().flatten().all(|kind| kind.eq_ignore_ascii_case("text"));
        Failure::refuse_any([("a modality other than text", !only_text)])?;
        request.format = self.format()?;
        let Config { temperature, top_p, top_k, presence_penalty, frequency_penalty, seed, .. } = *self;
        let sampling = SamplingFields {
            temperature,
            top_p,
            top_k,
            presence_penalty,
            frequency_penalty,
            seed: seed.map(i128::from),
            ..SamplingFields::default()
        };
        request.sampling = sampling.to_sampling(Vec::new());
        request.max_tokens = self.max_output_tokens;
        request.stop = self.stop_sequences.clone().unwrap_or_default();
        request.logprobs = (self.response_logprobs == Some(true)).then_some(self.logprobs.unwrap_or(0));
        settings.choices_per_prompt = self.candidate_count.unwrap_or(1);
        Ok(())
    }

    fn format(&self) -> Result<Option<Format>, Failure> {
        let schema = self.response_json_schema.clone().or(self.response_schema.as_ref().map(to_json_schema));
        match (self.response_mime_type.as_deref(), schema) {
            (None | Some("text/plain"), None) => Ok(None),
            (None | Some("application/json"), schema) => {
                Ok(Some(Format::Json(schema.unwrap_or(json!({ "type": ["object", "array"] })))))
            }
            (Some("text/x.enum"), Some(ref schema)) if let Some(words) = schema["enum"].as_array() => {
                let alternatives = Vec::from_iter(words.iter().map(Value::to_string)).join(" | ");
                Ok(Some(Format::Grammar(format!("root ::= {alternatives}"))))
            }
            _ => Err(Failure::invalid(
                "responseMimeType must be application/json, text/x.enum with an enum, or text/plain with no schema.",
            )),
        }
    }
}
