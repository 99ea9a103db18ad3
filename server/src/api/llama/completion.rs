//! `/completion`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tallow::{Finish, Model, Request, Summary, Token};

use super::Error;
use crate::api::body::Body;
use crate::api::completion::{LogprobList, Prompts, Timings};
use crate::api::failure::Failure;
use crate::api::generation::{Answer, text_of};
use crate::api::json::{self, Each};
use crate::api::memory::Account;
use crate::api::respond::{Event, ResponseFormat, event, respond};
use crate::api::settings::Settings;
use crate::api::{App, Served};

#[derive(Deserialize)]
struct Fields {
    prompt: Prompts,
    n_probs: Option<usize>,
    return_tokens: Option<bool>,
}

pub async fn complete(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let fields: Fields = body.parse().await?;
    let mut settings = Settings::read(&app, body).await?;
    settings.request.logprobs = fields.n_probs.filter(|&count| count > 0);
    let mut format = CompletionResponse {
        served: Arc::clone(&settings.served),
        settings: generation_settings(settings.request.clone(), &settings.served.model),
        with_ids: settings.streamed || fields.return_tokens == Some(true),
        counts: Vec::new(),
    };
    let generation = settings.start(&app, fields.prompt.0).await?;
    format.counts.extend(generation.streams().iter().map(|stream| Counts::new(stream.prompt().len(), 0)));
    Ok(respond(generation, format).await?)
}

/// llama-server's `generation_settings`: a request's settings, once the flags and the model have filled in the rest.
pub fn generation_settings(mut request: Request, model: &Model) -> Value {
    model.fill_in(&mut request);
    let sampling = &request.sampling;
    let or_minus_one = |count: Option<usize>| count.and_then(|count| i64::try_from(count).ok()).unwrap_or(-1);
    let max_tokens = or_minus_one(request.max_tokens);
    json!({
        "seed": sampling.seed.map_or(Value::from(-1), Value::from),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_last_n": or_minus_one(sampling.repeat_last_n),
        "repeat_penalty": sampling.repeat_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "stop": request.stop,
        "max_tokens": max_tokens,
        "n_predict": max_tokens,
        "ignore_eos": request.ignore_eos,
        "n_probs": request.logprobs.unwrap_or(0),
    })
}

#[derive(Clone, Copy, Serialize)]
struct Counts {
    tokens_evaluated: usize,
    tokens_predicted: usize,
}

impl Counts {
    fn new(prompt: usize, generated: usize) -> Counts {
        Counts { tokens_evaluated: prompt, tokens_predicted: generated }
    }
}

/// A whole answer, or a part of a streamed one.
#[derive(Serialize)]
struct Part<'a> {
    index: usize,
    content: String,
    tokens: Vec<u32>,
    stop: bool,
    #[serde(flatten)]
    counts: Counts,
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
    /// Whether the window filled up.
    truncated: bool,
    stop_type: &'static str,
    stopping_word: &'a str,
    /// Tokens whose state is in the slot: all but the last one generated.
    tokens_cached: usize,
    timings: Timings,
}

struct CompletionResponse {
    served: Arc<Served>,
    settings: Value,
    with_ids: bool,
    /// How far each streamed choice has come.
    counts: Vec<Counts>,
}

impl CompletionResponse {
    fn ending<'a>(&'a self, summary: &'a Summary) -> Ending<'a> {
        let (stop_type, stopping_word) = match &summary.finish {
            Finish::Stop(word) => ("word", word.as_str()),
            Finish::Length => ("limit", ""),
            _ => ("eos", ""),
        };
        let Summary { prompt_tokens, generated_tokens, window, .. } = *summary;
        Ending {
            id_slot: summary.slot,
            model: &self.served.entry.name,
            generation_settings: &self.settings,
            truncated: summary.finish == Finish::Length && prompt_tokens + generated_tokens >= window,
            stop_type,
            stopping_word,
            tokens_cached: prompt_tokens + generated_tokens.saturating_sub(1),
            timings: summary.into(),
        }
    }

    fn part<'a>(&'a self, index: usize, tokens: &'a [Token], summary: Option<&'a Summary>) -> Part<'a> {
        Part {
            index,
            content: text_of(tokens),
            tokens: tokens.iter().filter(|_| self.with_ids).map(|token| token.id).collect(),
            stop: summary.is_some(),
            counts: summary.map_or(self.counts[index], |done| Counts::new(done.prompt_tokens, done.generated_tokens)),
            ending: summary.map(|summary| self.ending(summary)),
            completion_probabilities: LogprobList { tokenizer: self.served.model.tokenizer(), tokens },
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

    fn token(&mut self, choice: usize, token: Token) -> Vec<Event> {
        self.counts[choice].tokens_predicted += 1;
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
