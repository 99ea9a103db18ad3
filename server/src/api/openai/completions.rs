//! `/v1/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::ser::SerializeStruct;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};
use tallow::{Infill, Model, Prefill, Prompt, Summary, Token, Tokenizer};

use super::Error;
use super::envelope::{Envelope, Names, StreamOptions, finish_reason};
use super::token_ids::{PromptIds, generated_ids, ids_of};
use crate::api::App;
use crate::api::body::Body;
use crate::api::completion::Prompts;
use crate::api::failure::Failure;
use crate::api::generation::{Answer, detokenized_len, text_of};
use crate::api::json::Each;
use crate::api::memory::{Account, Hold};
use crate::api::respond::{Event, ResponseFormat, event, respond};
use crate::api::settings::Settings;

const NAMES: Names = Names { id_prefix: "cmpl-", object: "text_completion", chunk_object: "text_completion" };

#[derive(Deserialize)]
struct Fields {
    prompt: Prompts,
    logprobs: Option<usize>,
    echo: Option<bool>,
    stream_options: Option<StreamOptions>,
    suffix: Option<String>,
    best_of: Option<usize>,
    #[serde(default, deserialize_with = "tallow::ollama::lenient")]
    return_token_ids: Option<bool>,
}

pub async fn complete(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let fields: Fields = body.parse().await?;
    let mut settings = Settings::read(&app, body).await?;
    let suffix = fields.suffix.filter(|suffix| !suffix.is_empty());
    let echo = fields.echo == Some(true);
    Failure::refuse_any([
        ("echo with a suffix", echo && suffix.is_some()),
        ("a best_of above n", fields.best_of.is_some_and(|best_of| best_of > settings.choices_per_prompt)),
    ])?;
    settings.request.logprobs = fields.logprobs;
    settings.request.score_from = (echo && fields.logprobs.is_some()).then_some(1);

    let mut prompts = fields.prompt.resolve(&app, &settings).await?;
    let mut hold = settings.charges.account.hold();
    if let Some(suffix) = suffix {
        hold.grow(suffix.len() * prompts.len()).map_err(Failure::from)?;
        prompts = prompts.into_iter().map(|prompt| with_suffix(prompt, &suffix)).collect::<Result<_, _>>()?;
    }
    let PreparedPrompts { prompts, transcripts, hold } = if echo {
        let served = Arc::clone(&settings.served);
        app.compute(settings.charges.lane, move || PreparedPrompts::echoing(prompts, &served.model, hold)).await?
    } else {
        PreparedPrompts { transcripts: vec![Transcript::default(); prompts.len()], prompts, hold }
    };
    let envelope = Envelope::new(&NAMES, &settings, fields.stream_options);
    let choices_per_prompt = settings.choices_per_prompt;
    let generation = settings.start(&app, prompts).await?;
    let format = TextCompletion {
        prompt_ids: PromptIds::keep(fields.return_token_ids, &generation, choices_per_prompt)?,
        envelope,
        transcripts: transcripts.into_iter().flat_map(|first| std::iter::repeat_n(first, choices_per_prompt)).collect(),
        logprobs: fields.logprobs.is_some(),
        scores_prompt: echo && fields.logprobs.is_some(),
        _echoes: hold,
    };
    Ok(respond(generation, format).await?)
}

fn with_suffix(prompt: Prompt, suffix: &str) -> Result<Prompt, Failure> {
    match prompt {
        Prompt::Text(prefix) => Ok(Prompt::Infill(Infill::new(prefix, suffix))),
        _ => Err(Failure::invalid("a suffix goes only with a prompt that is text. Send text, or leave it out.")),
    }
}

/// A request's prompts, each with the transcript that its choices start from.
struct PreparedPrompts {
    prompts: Vec<Prompt>,
    transcripts: Vec<Transcript>,
    /// Keeps the echoed text charged.
    hold: Hold,
}

impl PreparedPrompts {
    /// Prepares the prompts for `echo`. Each is passed on as token ids, so that it is tokenized only once.
    fn echoing(prompts: Vec<Prompt>, model: &Model, hold: Hold) -> Result<PreparedPrompts, Failure> {
        let tokenizer = model.tokenizer();
        let mut prepared = PreparedPrompts { prompts: Vec::new(), transcripts: Vec::new(), hold };
        for prompt in prompts {
            let (text, ids) = match prompt {
                Prompt::Text(text) => {
                    prepared.hold.grow(text.len())?;
                    let ids = tokenizer.tokenize(&text, true, true);
                    (text, ids)
                }
                Prompt::Tokens(ids) => {
                    prepared.hold.grow(detokenized_len(tokenizer, &ids))?;
                    (tokenizer.detokenize(&ids)?, ids)
                }
                _ => {
                    return Err(Failure::invalid(
                        "a prompt with an image cannot be echoed. Leave out echo or the image.",
                    ));
                }
            };
            let chars_in_tokens: isize = ids.iter().map(|&id| char_count(tokenizer, id)).sum();
            let offset = text.chars().count() as isize - chars_in_tokens;
            let echo = Echo { text: text.into(), first_token: ids.first().copied() };
            prepared.transcripts.push(Transcript { unsent_echo: Some(echo), offset, ..Transcript::default() });
            prepared.prompts.push(Prompt::Tokens(ids));
        }
        Ok(prepared)
    }
}

#[derive(Default, Serialize)]
struct Choice<'a> {
    index: usize,
    text: String,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

/// Four arrays with an item for each token. Items are far larger than tokens, so each is made as it is written.
struct Logprobs<'a> {
    tokenizer: &'a Tokenizer,
    /// The first token of an echo, which comes before `tokens`.
    first_token: Option<u32>,
    tokens: &'a [Token],
    /// The [`Transcript::offset`] of the first token in the arrays.
    offset: isize,
}

impl Logprobs<'_> {
    fn ids(&self) -> impl Iterator<Item = u32> + Clone {
        self.first_token.into_iter().chain(self.tokens.iter().map(|token| token.id))
    }

    /// A token's entry in `top_logprobs`, which always includes the token itself. If two tokens have the same text, the
    /// likelier one is kept.
    fn alternatives(&self, token: &Token) -> Option<Map<String, Value>> {
        let chosen = (token.id, token.logprob?);
        let mut alternatives = Map::new();
        for &(id, logprob) in token.top.iter().chain([&chosen]) {
            alternatives.entry(token_text(self.tokenizer, id)).or_insert(logprob.into());
        }
        Some(alternatives)
    }
}

impl Serialize for Logprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let unscored = self.first_token.map(|_| None);
        let tokens = unscored.into_iter().chain(self.tokens.iter().map(Some));
        let offsets = self.ids().scan(self.offset, |next, id| {
            let offset = *next;
            *next += char_count(self.tokenizer, id);
            Some(offset.max(0))
        });
        let mut fields = serializer.serialize_struct("Logprobs", 4)?;
        fields.serialize_field("tokens", &Each(self.ids().map(|id| token_text(self.tokenizer, id))))?;
        fields.serialize_field("token_logprobs", &Each(tokens.clone().map(|token| token?.logprob.map(f64::from))))?;
        fields.serialize_field("top_logprobs", &Each(tokens.map(|token| self.alternatives(token?))))?;
        fields.serialize_field("text_offset", &Each(offsets))?;
        fields.end()
    }
}

/// A token's text in `logprobs`. A token that is not valid UTF-8 is written as `bytes:\xNN`, so that different partial
/// characters remain different keys of `top_logprobs`.
fn token_text(tokenizer: &Tokenizer, id: u32) -> String {
    let bytes = tokenizer.token_bytes(id).unwrap_or_default();
    if let Ok(text) = str::from_utf8(bytes) {
        return text.to_owned();
    }
    let mut escaped = "bytes:".to_owned();
    for byte in bytes {
        escaped += &format!("\\x{byte:02x}");
    }
    escaped
}

/// How many characters begin in a token: its bytes that are not UTF-8 continuation bytes.
fn char_count(tokenizer: &Tokenizer, id: u32) -> isize {
    tokenizer.token_bytes(id).unwrap_or_default().iter().filter(|&&byte| byte & 0xc0 != 0x80).count() as isize
}

/// A prompt as it is repeated before each of its choices, which share its text.
#[derive(Clone, Default)]
struct Echo {
    text: Arc<str>,
    /// The prompt's first token has no logprob, so no event carries it.
    first_token: Option<u32>,
}

/// How far one choice has been sent.
#[derive(Clone, Default)]
struct Transcript {
    unsent_echo: Option<Echo>,
    /// Where in the choice's text the next token begins, in characters. It starts below 0 where the tokenizer put a BOS
    /// or a space before the prompt.
    offset: isize,
    /// How many tokens have been sent, scored ones included.
    tokens: usize,
}

struct TextCompletion {
    envelope: Envelope,
    transcripts: Vec<Transcript>,
    logprobs: bool,
    /// Whether the prompt's tokens but the first come before the generated ones.
    scores_prompt: bool,
    /// If the request asked for token ids.
    prompt_ids: Option<PromptIds>,
    _echoes: Hold,
}

impl TextCompletion {
    /// The next part of a choice: its echo, if that is still to be sent, and `tokens`.
    fn choice<'a>(&'a self, index: usize, tokens: &'a [Token], summary: Option<&Summary>) -> Choice<'a> {
        let Transcript { unsent_echo, offset, tokens: sent } = self.transcripts[index].clone();
        let Echo { text, first_token } = unsent_echo.unwrap_or_default();
        let logprobs = Logprobs { tokenizer: self.envelope.tokenizer(), first_token, tokens, offset };
        Choice {
            index,
            text: format!("{text}{}", text_of(tokens)),
            logprobs: self.logprobs.then_some(logprobs),
            finish_reason: summary.map(finish_reason),
            prompt_token_ids: self.prompt_ids.as_ref().filter(|_| sent == 0).map(|ids| ids.of(index)),
            token_ids: None,
        }
    }

    /// The chunk with the next part of a streamed choice, or nothing if that chunk would be empty.
    fn advance(&mut self, index: usize, tokens: &[Token], summary: Option<&Summary>) -> Vec<Event> {
        let mut choice = self.choice(index, tokens, summary);
        if let Some(prompt_ids) = &self.prompt_ids {
            let scored = if self.scores_prompt { prompt_ids.of(index).len() - 1 } else { 0 };
            choice.token_ids = Some(if self.transcripts[index].tokens < scored { Vec::new() } else { ids_of(tokens) });
        }
        let ids = choice.logprobs.iter().flat_map(Logprobs::ids);
        let passed: isize = ids.map(|id| char_count(self.envelope.tokenizer(), id)).sum();
        let has_output = self.logprobs || self.prompt_ids.is_some() || summary.is_some() || !choice.text.is_empty();
        let chunk = has_output.then(|| self.envelope.chunk(choice, summary));
        let transcript = &mut self.transcripts[index];
        transcript.unsent_echo = None;
        transcript.offset += passed;
        transcript.tokens += tokens.len();
        Vec::from_iter(chunk)
    }
}

impl ResponseFormat for TextCompletion {
    fn non_streaming(self, answers: &[Answer], account: &Arc<Account>) -> Result<Response, Failure> {
        let choices = answers.iter().enumerate().map(|(index, answer)| Choice {
            token_ids: self.prompt_ids.is_some().then(|| generated_ids(answer)),
            ..self.choice(index, &answer.tokens, Some(&answer.summary))
        });
        self.envelope.non_streaming(Each(choices), answers, None, account)
    }

    fn prefill(&mut self, index: usize, prefill: &Prefill) -> Vec<Event> {
        vec![self.envelope.progress(Choice { index, ..Choice::default() }, prefill)]
    }

    fn token(&mut self, choice: usize, token: Token) -> Vec<Event> {
        self.advance(choice, &[token], None)
    }

    fn done(&mut self, choice: usize, summary: &Summary) -> Vec<Event> {
        self.advance(choice, &[], Some(summary))
    }

    fn close(&mut self, summaries: &[&Summary]) -> Vec<Event> {
        self.envelope.close(summaries)
    }

    fn failed(&mut self, failure: Failure) -> Event {
        event(Error(failure).body())
    }

    fn heartbeat(&mut self) -> Event {
        self.envelope.chunk(Choice::default(), None)
    }
}
