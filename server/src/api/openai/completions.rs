//! `/v1/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::ser::SerializeStruct;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};
use tallow::{Model, Prompt, Summary, Token, Tokenizer};

use super::Error;
use super::envelope::{Envelope, Names, StreamOptions, finish_reason};
use crate::api::App;
use crate::api::body::Body;
use crate::api::completion::Prompts;
use crate::api::failure::Failure;
use crate::api::generation::{Answer, spelled_bytes, text_of};
use crate::api::json::Each;
use crate::api::memory::{Account, Hold};
use crate::api::respond::{Event, ResponseFormat, event, respond};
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
    let fields: Fields = body.parse().await?;
    let mut settings = Settings::read(&app, body).await?;
    Failure::refuse_any([
        ("suffix", fields.suffix.is_some_and(|suffix| !suffix.is_empty())),
        ("a best_of above n", fields.best_of.is_some_and(|best_of| best_of > settings.copies)),
    ])?;
    let echo = fields.echo == Some(true);
    settings.template.logprobs = fields.logprobs;
    settings.template.score_from = (echo && fields.logprobs.is_some()).then_some(1);

    let prompts = fields.prompt.0;
    let hold = settings.body.account.hold();
    let Begun { prompts, transcripts, hold } = if echo {
        let served = Arc::clone(&settings.served);
        app.compute(settings.body.lane, move || Begun::echoing(prompts, &served.model, hold)).await?
    } else {
        Begun { transcripts: vec![Transcript::default(); prompts.len()], prompts, hold }
    };
    let envelope = Envelope::new(&NAMES, &settings, fields.stream_options);
    let copies = settings.copies;
    let generation = settings.start(&app, prompts).await?;
    let reply = Reply {
        envelope,
        transcripts: transcripts.into_iter().flat_map(|first| std::iter::repeat_n(first, copies)).collect(),
        logprobs: fields.logprobs.is_some(),
        _echoes: hold,
    };
    Ok(respond(generation, reply).await?)
}

/// A request's prompts, each with the transcript that its choices start from.
struct Begun {
    prompts: Vec<Prompt>,
    transcripts: Vec<Transcript>,
    /// Counts the text of the echoes.
    hold: Hold,
}

impl Begun {
    /// Turns the prompts into token ids, so that each is tokenized only once.
    fn echoing(prompts: Vec<Prompt>, model: &Model, hold: Hold) -> Result<Begun, Failure> {
        let tokenizer = model.tokenizer();
        let mut begun = Begun { prompts: Vec::new(), transcripts: Vec::new(), hold };
        for prompt in prompts {
            let (text, ids) = match prompt {
                Prompt::Text(text) => {
                    begun.hold.grow(text.len())?;
                    let ids = tokenizer.tokenize(&text, true, true);
                    (text, ids)
                }
                Prompt::Tokens(ids) => {
                    begun.hold.grow(spelled_bytes(tokenizer, &ids))?;
                    (tokenizer.detokenize(&ids)?, ids)
                }
                _ => {
                    return Err(Failure::invalid(
                        "a prompt with an image cannot be echoed. Leave out echo or the image.",
                    ));
                }
            };
            let spelled: isize = ids.iter().map(|&id| characters(tokenizer, id)).sum();
            let offset = text.chars().count() as isize - spelled;
            let echo = Echo { text: text.into(), first_token: ids.first().copied() };
            begun.transcripts.push(Transcript { unsent_echo: Some(echo), offset });
            begun.prompts.push(Prompt::Tokens(ids));
        }
        Ok(begun)
    }
}

#[derive(Default, Serialize)]
struct Choice<'a> {
    index: usize,
    text: String,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

/// Four arrays with an item for each token. Items are far larger than tokens, so each is made as it is written.
struct Logprobs<'a> {
    tokenizer: &'a Tokenizer,
    /// The first token of an echo, which comes before `tokens`.
    first_token: Option<u32>,
    tokens: &'a [Token],
    /// The [`Transcript::offset`] of the first of all these.
    offset: isize,
}

impl Logprobs<'_> {
    fn ids(&self) -> impl Iterator<Item = u32> + Clone {
        self.first_token.into_iter().chain(self.tokens.iter().map(|token| token.id))
    }

    /// The token itself is always among them. Of two that are spelled alike, the likelier is kept.
    fn alternatives(&self, token: &Token) -> Option<Map<String, Value>> {
        let own = (token.id, token.logprob?);
        let mut alternatives = Map::new();
        for &(id, logprob) in token.top.iter().chain([&own]) {
            alternatives.entry(spell(self.tokenizer, id)).or_insert(logprob.into());
        }
        Some(alternatives)
    }
}

impl Serialize for Logprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let unscored = self.first_token.map(|_| None);
        let tokens = unscored.into_iter().chain(self.tokens.iter().map(Some));
        let offsets = self.ids().scan(self.offset, |next, id| {
            let own = *next;
            *next += characters(self.tokenizer, id);
            Some(own.max(0))
        });
        let mut fields = serializer.serialize_struct("Logprobs", 4)?;
        fields.serialize_field("tokens", &Each(self.ids().map(|id| spell(self.tokenizer, id))))?;
        fields.serialize_field("token_logprobs", &Each(tokens.clone().map(|token| token?.logprob.map(f64::from))))?;
        fields.serialize_field("top_logprobs", &Each(tokens.map(|token| self.alternatives(token?))))?;
        fields.serialize_field("text_offset", &Each(offsets))?;
        fields.end()
    }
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

/// A prompt as it is repeated before each of its choices, which share its text.
#[derive(Clone, Default)]
struct Echo {
    text: Arc<str>,
    /// No event brings this one, because it has no logprob.
    first_token: Option<u32>,
}

/// How far one choice has been sent.
#[derive(Clone, Default)]
struct Transcript {
    unsent_echo: Option<Echo>,
    /// Where in the choice's text the next token begins, in characters. It starts below 0 where the tokenizer put a BOS
    /// or a space before the prompt.
    offset: isize,
}

struct Reply {
    envelope: Envelope,
    transcripts: Vec<Transcript>,
    logprobs: bool,
    _echoes: Hold,
}

impl Reply {
    /// The next part of a choice: its echo, if that is still to be sent, and `tokens`.
    fn choice<'a>(&'a self, index: usize, tokens: &'a [Token], summary: Option<&Summary>) -> Choice<'a> {
        let Transcript { unsent_echo, offset } = self.transcripts[index].clone();
        let Echo { text, first_token } = unsent_echo.unwrap_or_default();
        let logprobs = Logprobs { tokenizer: self.envelope.tokenizer(), first_token, tokens, offset };
        Choice {
            index,
            text: format!("{text}{}", text_of(tokens)),
            logprobs: self.logprobs.then_some(logprobs),
            finish_reason: summary.map(finish_reason),
        }
    }

    /// The chunk with the next part of a streamed choice, unless that would say nothing.
    fn advance(&mut self, index: usize, tokens: &[Token], summary: Option<&Summary>) -> Vec<Event> {
        let choice = self.choice(index, tokens, summary);
        let ids = choice.logprobs.iter().flat_map(Logprobs::ids);
        let passed: isize = ids.map(|id| characters(self.envelope.tokenizer(), id)).sum();
        let says_something = self.logprobs || summary.is_some() || !choice.text.is_empty();
        let chunk = says_something.then(|| self.envelope.chunk(choice, summary));
        let transcript = &mut self.transcripts[index];
        transcript.unsent_echo = None;
        transcript.offset += passed;
        Vec::from_iter(chunk)
    }
}

impl ResponseFormat for Reply {
    fn whole(self, answers: &[Answer], account: &Arc<Account>) -> Result<Response, Failure> {
        let choices =
            answers.iter().enumerate().map(|(index, one)| self.choice(index, &one.tokens, Some(&one.summary)));
        self.envelope.whole(Each(choices), answers, account)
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

    fn idle(&mut self) -> Event {
        self.envelope.chunk(Choice::default(), None)
    }
}
