//! `/completion`, whose response `/infill` shares.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};
use tallow::{Finish, Prefill, Prompt, Summary, Token, Tokenizer};

use super::Error;
use super::settings::generation_settings;
use crate::api::body::Body;
use crate::api::completion::{LogprobList, PromptProgress, Prompts, Timings};
use crate::api::failure::Failure;
use crate::api::generation::{Answer, text_of};
use crate::api::json::{self, Each};
use crate::api::memory::{Account, Hold};
use crate::api::respond::{Event, ResponseFormat, event, respond};
use crate::api::settings::Settings;
use crate::api::{App, Served};

#[derive(Deserialize)]
struct Fields {
    prompt: Prompts,
}

/// What the response is to have besides the text.
#[derive(Deserialize)]
pub(super) struct Extras {
    n_probs: Option<usize>,
    return_tokens: Option<bool>,
}

pub async fn complete(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let Fields { prompt } = body.parse().await?;
    let extras = body.parse().await?;
    let settings = Settings::read(&app, body).await?;
    let prompts = prompt.resolve(&app, &settings).await?;
    Ok(answer(&app, settings, prompts, extras).await?)
}

pub(super) async fn answer(
    app: &App,
    mut settings: Settings,
    prompts: Vec<Prompt>,
    extras: Extras,
) -> Result<Response, Failure> {
    settings.request.logprobs = extras.n_probs.filter(|&count| count > 0);
    app.policy.fill_in(&mut settings.request);
    let choices_per_prompt = settings.choices_per_prompt;
    let mut format = CompletionResponse {
        served: Arc::clone(&settings.served),
        settings: generation_settings(settings.request.clone(), &settings.served.model),
        with_ids: settings.streamed || extras.return_tokens == Some(true),
        as_probabilities: settings.request.logprobs_after_sampling,
        choices: Vec::new(),
        prompts: settings.charges.account.hold(),
    };
    let generation = settings.start(app, prompts).await?;
    for stream in generation.streams().iter().step_by(choices_per_prompt) {
        format.prompts.grow(size_of_val(stream.prompt()))?;
        let choice = Choice { prompt: stream.prompt().into(), streamed_tokens: 0, has_new_line: false };
        format.choices.extend(std::iter::repeat_n(choice, choices_per_prompt));
    }
    respond(generation, format).await
}

/// A choice's prompt, and what has been streamed of its answer.
#[derive(Clone)]
struct Choice {
    prompt: Arc<[u32]>,
    streamed_tokens: usize,
    has_new_line: bool,
}

/// Serializes as the text of some tokens, which is made only then. Images have none.
struct PromptText<'a> {
    tokenizer: &'a Tokenizer,
    ids: &'a [u32],
}

impl Serialize for PromptText<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = Vec::from_iter(self.ids.iter().filter_map(|&id| self.tokenizer.token_bytes(id))).concat();
        serializer.serialize_str(&String::from_utf8_lossy(&bytes))
    }
}

/// A whole answer, or a part of a streamed one.
#[derive(Serialize)]
struct Part<'a> {
    index: usize,
    content: String,
    tokens: Vec<u32>,
    stop: bool,
    tokens_evaluated: usize,
    tokens_predicted: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_progress: Option<PromptProgress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
    #[serde(flatten)]
    ending: Option<Ending<'a>>,
    #[serde(skip_serializing_if = "LogprobList::is_empty")]
    completion_probabilities: LogprobList<'a>,
}

#[derive(Serialize)]
struct Ending<'a> {
    id_slot: usize,
    model: &'a str,
    generation_settings: &'a Value,
    prompt: PromptText<'a>,
    has_new_line: bool,
    /// Whether the window filled up.
    truncated: bool,
    stop_type: &'static str,
    stopping_word: &'a str,
    /// Tokens whose state is in the slot: all but the last one generated.
    tokens_cached: usize,
}

struct CompletionResponse {
    served: Arc<Served>,
    settings: Value,
    with_ids: bool,
    as_probabilities: bool,
    choices: Vec<Choice>,
    /// Keeps the choices' prompts charged.
    prompts: Hold,
}

impl CompletionResponse {
    fn ending<'a>(&'a self, choice: &'a Choice, tokens: &[Token], summary: &'a Summary) -> Ending<'a> {
        let (stop_type, stopping_word) = match &summary.finish {
            Finish::Stop(word) => ("word", word.as_str()),
            Finish::Length => ("limit", ""),
            _ => ("eos", ""),
        };
        let Summary { prompt_tokens, generated_tokens, window, discarded_tokens, .. } = *summary;
        Ending {
            id_slot: summary.slot,
            model: &self.served.entry.name,
            generation_settings: &self.settings,
            prompt: PromptText { tokenizer: self.served.model.tokenizer(), ids: &choice.prompt },
            has_new_line: choice.has_new_line || tokens.iter().any(|token| token.text.contains('\n')),
            truncated: discarded_tokens > 0
                || summary.finish == Finish::Length && prompt_tokens + generated_tokens >= window,
            stop_type,
            stopping_word,
            tokens_cached: (prompt_tokens + generated_tokens.saturating_sub(1)).saturating_sub(discarded_tokens),
        }
    }

    fn part<'a>(&'a self, index: usize, tokens: &'a [Token], summary: Option<&'a Summary>) -> Part<'a> {
        let choice = &self.choices[index];
        Part {
            index,
            content: text_of(tokens),
            tokens: tokens.iter().filter(|_| self.with_ids).map(|token| token.id).collect(),
            stop: summary.is_some(),
            tokens_evaluated: choice.prompt.len(),
            tokens_predicted: summary.map_or(choice.streamed_tokens, |summary| summary.generated_tokens),
            prompt_progress: None,
            timings: summary.map(Timings::from),
            ending: summary.map(|summary| self.ending(choice, tokens, summary)),
            completion_probabilities: LogprobList {
                tokenizer: self.served.model.tokenizer(),
                tokens,
                as_probabilities: self.as_probabilities,
            },
        }
    }
}

impl ResponseFormat for CompletionResponse {
    fn non_streaming(self, answers: &[Answer], account: &Arc<Account>) -> Result<Response, Failure> {
        let parts =
            answers.iter().enumerate().map(|(index, answer)| self.part(index, &answer.tokens, Some(&answer.summary)));
        match answers {
            [only] => json::respond(account, &self.part(0, &only.tokens, Some(&only.summary))),
            _ => json::respond(account, &Each(parts)),
        }
    }

    fn prefill(&mut self, choice: usize, prefill: &Prefill) -> Vec<Event> {
        vec![event(Part {
            prompt_progress: Some(prefill.into()),
            timings: Some(prefill.into()),
            ..self.part(choice, &[], None)
        })]
    }

    fn token(&mut self, choice: usize, token: Token) -> Vec<Event> {
        self.choices[choice].streamed_tokens += 1;
        self.choices[choice].has_new_line |= token.text.contains('\n');
        vec![event(self.part(choice, &[token], None))]
    }

    fn done(&mut self, choice: usize, summary: &Summary) -> Vec<Event> {
        vec![event(self.part(choice, &[], Some(summary)))]
    }

    fn failed(&mut self, failure: Failure) -> Event {
        event(Error(failure).body())
    }

    fn heartbeat(&mut self) -> Event {
        event(json!({ "index": 0, "content": "", "tokens": [], "stop": false }))
    }
}
