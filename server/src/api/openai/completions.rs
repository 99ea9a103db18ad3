//! `/v1/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tallow::{Prompt, Summary, Token, Tokenizer};

use super::Error;
use super::envelope::{Envelope, Names, StreamOptions, finish_reason};
use crate::api::App;
use crate::api::body::Body;
use crate::api::completion::Prompts;
use crate::api::failure::Failure;
use crate::api::generation::{Answer, Generation, text_of};
use crate::api::respond::{Event, Spelling, event, respond};
use crate::api::settings::Settings;

const NAMES: Names = Names { id: "cmpl-", whole: "text_completion", chunk: "text_completion" };

#[derive(Deserialize)]
struct Fields {
    prompt: Prompts,
    logprobs: Option<usize>,
    echo: Option<bool>,
    stream_options: Option<StreamOptions>,
    suffix: Option<String>,
    best_of: Option<usize>,
}

pub async fn complete(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let (fields, settings) = (body.parse().await?, Settings::read(&app, &body).await?);
    let _counted = body.spent();
    let (generation, reply) = app.compute(move || start(fields, settings)).await?;
    Ok(respond(generation, reply).await?)
}

fn start(fields: Fields, mut settings: Settings) -> Result<(Generation, Reply), Failure> {
    Failure::refuse_any([
        ("suffix", fields.suffix.is_some_and(|suffix| !suffix.is_empty())),
        ("a best_of above n", fields.best_of.is_some_and(|best_of| best_of > settings.copies)),
    ])?;
    let (echo, mut prompts) = (fields.echo == Some(true), fields.prompt.0);
    settings.template.logprobs = fields.logprobs;
    settings.template.score_from = (echo && fields.logprobs.is_some()).then_some(1);
    let tokenizer = settings.served.model.tokenizer();
    let begin = |prompt| if echo { Transcript::echoing(prompt, tokenizer) } else { Ok(Transcript::default()) };
    let transcripts = prompts.iter_mut().map(begin).collect::<Result<Vec<_>, _>>()?;
    let generation = settings.start(prompts)?;
    let reply = Reply {
        envelope: Envelope::new(&NAMES, &settings, fields.stream_options),
        transcripts: transcripts.into_iter().flat_map(|first| std::iter::repeat_n(first, settings.copies)).collect(),
        logprobs: fields.logprobs.is_some(),
    };
    Ok((generation, reply))
}

#[derive(Default, Serialize)]
struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

/// A token as a key of `top_logprobs`. Parts of characters are written as bytes, so that they stay apart.
fn spell(tokenizer: &Tokenizer, id: u32) -> String {
    let bytes = tokenizer.token_bytes(id).unwrap_or_default();
    let escaped = || bytes.iter().fold("bytes:".to_owned(), |text, byte| text + &format!("\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(|_| escaped(), str::to_owned)
}

/// The characters that begin in a token.
fn characters(tokenizer: &Tokenizer, id: u32) -> isize {
    tokenizer.token_bytes(id).unwrap_or_default().iter().filter(|&&byte| byte & 0xc0 != 0x80).count() as isize
}

/// How far one choice has been sent.
#[derive(Clone, Default)]
struct Transcript {
    /// The prompt's text, and its first token, which no event brings because it has no logprob.
    unsent_echo: Option<(String, Option<u32>)>,
    /// Where in the choice's text the next token begins, in characters. It starts below 0 where the tokenizer put a BOS
    /// or a space before the prompt.
    offset: isize,
}

impl Transcript {
    /// Turns `prompt` into token ids, so that it is tokenized only once.
    fn echoing(prompt: &mut Prompt, tokenizer: &Tokenizer) -> Result<Transcript, Failure> {
        let (text, ids) = match prompt {
            Prompt::Text(text) => (text.clone(), tokenizer.tokenize(text, true, true)),
            Prompt::Tokens(ids) => (tokenizer.detokenize(ids)?, ids.clone()),
            _ => return Err(Failure::invalid("a prompt with an image cannot be echoed. Leave out echo or the image.")),
        };
        let offset = text.chars().count() as isize - ids.iter().map(|&id| characters(tokenizer, id)).sum::<isize>();
        let unsent_echo = Some((text, ids.first().copied()));
        *prompt = Prompt::Tokens(ids);
        Ok(Transcript { unsent_echo, offset })
    }

    fn logprobs(&mut self, tokenizer: &Tokenizer, first: Option<u32>, tokens: &[Token]) -> Logprobs {
        let mut logprobs = Logprobs::default();
        let scored = tokens.iter().map(|token| (token.id, token.logprob, &token.top[..]));
        for (id, logprob, top) in first.map(|id| (id, None, &[][..])).into_iter().chain(scored) {
            logprobs.tokens.push(spell(tokenizer, id));
            logprobs.token_logprobs.push(logprob.map(f64::from));
            logprobs.top_logprobs.push(logprob.map(|own| {
                // The token itself is always among them. Of two that are spelled alike, the likelier is kept.
                let mut alternatives = Map::new();
                for &(id, logprob) in top.iter().chain([&(id, own)]) {
                    alternatives.entry(spell(tokenizer, id)).or_insert(logprob.into());
                }
                alternatives
            }));
            logprobs.text_offset.push(self.offset.max(0) as usize);
            self.offset += characters(tokenizer, id);
        }
        logprobs
    }
}

struct Reply {
    envelope: Envelope,
    transcripts: Vec<Transcript>,
    logprobs: bool,
}

impl Reply {
    /// The next part of a choice: its echo, if that is still to be sent, and `tokens`.
    fn advance(&mut self, index: usize, tokens: &[Token], summary: Option<&Summary>) -> Choice {
        let transcript = &mut self.transcripts[index];
        let (echo, first) = transcript.unsent_echo.take().unwrap_or_default();
        let logprobs = self.logprobs.then(|| transcript.logprobs(self.envelope.tokenizer(), first, tokens));
        Choice { index, text: echo + &text_of(tokens), logprobs, finish_reason: summary.map(finish_reason) }
    }
}

impl Spelling for Reply {
    fn whole(mut self, answers: &[Answer]) -> Response {
        let choices = answers.iter().enumerate();
        let choices = Vec::from_iter(choices.map(|(index, one)| self.advance(index, &one.tokens, Some(&one.summary))));
        self.envelope.whole(&choices, answers)
    }

    fn token(&mut self, choice: usize, token: Token) -> Vec<Event> {
        let choice = self.advance(choice, &[token], None);
        Vec::from_iter((self.logprobs || !choice.text.is_empty()).then(|| self.envelope.chunk(choice, None)))
    }

    fn done(&mut self, choice: usize, summary: &Summary) -> Vec<Event> {
        let choice = self.advance(choice, &[], Some(summary));
        vec![self.envelope.chunk(choice, Some(summary))]
    }

    fn close(&mut self, summaries: &[&Summary]) -> Vec<Event> {
        self.envelope.close(summaries)
    }

    fn failed(&mut self, failure: Failure) -> Event {
        event(Error(failure).body())
    }

    fn idle(&mut self) -> Event {
        self.envelope.chunk(Choice::default(), None)
    }
}
