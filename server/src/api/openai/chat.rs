//! `/v1/chat/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tallow::{Prompt, Summary, Token, ToolCall};

use super::envelope::{Envelope, Names, StreamOptions, finish_reason};
use super::{Conversation, Error};
use crate::api::App;
use crate::api::body::Body;
use crate::api::completion::LogprobList;
use crate::api::failure::Failure;
use crate::api::generation::{Answer, calls_of, reasoning_of, says_something, text_of};
use crate::api::json::Each;
use crate::api::memory::Account;
use crate::api::respond::{Event, ResponseFormat, event, respond};
use crate::api::settings::Settings;

const NAMES: Names = Names { id: "chatcmpl-", whole: "chat.completion", chunk: "chat.completion.chunk" };

#[derive(Deserialize)]
struct Fields {
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    stream_options: Option<StreamOptions>,
    modalities: Option<Vec<String>>,
}

pub async fn complete(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let (conversation, fields): (Conversation, Fields) = (body.parse().await?, body.parse().await?);
    let only_text = fields.modalities.iter().flatten().all(|modality| modality == "text");
    Failure::refuse_any([("a modality other than text", !only_text)])?;
    let mut settings = Settings::read(&app, body).await?;
    let logprobs = fields.logprobs.unwrap_or(fields.top_logprobs.is_some_and(|count| count > 0));
    settings.template.logprobs = logprobs.then_some(fields.top_logprobs.unwrap_or(0));
    let envelope = Envelope::new(&NAMES, &settings, fields.stream_options);

    let chat = app.compute(settings.body.lane, move || conversation.into_chat()).await?;
    let generation = settings.start(&app, vec![Prompt::Chat(chat)]).await?;
    let reply = Reply { envelope, calls: vec![0; generation.streams().len()], logprobs };
    Ok(respond(generation, reply).await?)
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    said: Said,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Said {
    Message(Turn),
    Delta(Turn),
}

#[derive(Default, Serialize)]
struct Turn {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
}

impl Turn {
    /// `calls` is how many calls came before these tokens.
    fn more(tokens: &[Token], calls: usize) -> Turn {
        let spell = |(index, ToolCall { id, name, arguments, .. }): (usize, &ToolCall)| {
            let function = json!({ "name": name, "arguments": arguments.to_string() });
            json!({ "index": index, "id": id, "type": "function", "function": function })
        };
        let (text, tool_calls) = (text_of(tokens), Vec::from_iter((calls..).zip(calls_of(tokens)).map(spell)));
        let content = Some(if text.is_empty() && !tool_calls.is_empty() { Value::Null } else { text.into() });
        Turn { role: None, content, reasoning_content: reasoning_of(tokens), tool_calls }
    }

    fn opening(tokens: &[Token]) -> Turn {
        Turn { role: Some("assistant"), ..Turn::more(tokens, 0) }
    }
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: LogprobList<'a>,
}

struct Reply {
    envelope: Envelope,
    /// How many each choice has streamed.
    calls: Vec<usize>,
    logprobs: bool,
}

impl Reply {
    fn choice<'a>(
        &'a self,
        index: usize,
        said: Said,
        tokens: Option<&'a [Token]>,
        summary: Option<&Summary>,
    ) -> Choice<'a> {
        let listed = |tokens| Logprobs { content: LogprobList { tokenizer: self.envelope.tokenizer(), tokens } };
        let logprobs = tokens.filter(|_| self.logprobs).map(listed);
        Choice { index, said, logprobs, finish_reason: summary.map(finish_reason) }
    }

    fn chunk(&self, index: usize, delta: Turn, tokens: Option<&[Token]>, summary: Option<&Summary>) -> Event {
        self.envelope.chunk(self.choice(index, Said::Delta(delta), tokens, summary), summary)
    }
}

impl ResponseFormat for Reply {
    fn whole(self, answers: &[Answer], account: &Arc<Account>) -> Result<Response, Failure> {
        let choices = answers.iter().enumerate().map(|(index, Answer { tokens, summary })| {
            self.choice(index, Said::Message(Turn::opening(tokens)), Some(tokens), Some(summary))
        });
        self.envelope.whole(Each(choices), answers, account)
    }

    fn open(&mut self) -> Vec<Event> {
        (0..self.calls.len()).map(|choice| self.chunk(choice, Turn::opening(&[]), None, None)).collect()
    }

    fn token(&mut self, choice: usize, token: Token) -> Vec<Event> {
        let (tokens, before) = (std::slice::from_ref(&token), self.calls[choice]);
        self.calls[choice] += token.calls.len();
        Vec::from_iter(
            says_something(&token).then(|| self.chunk(choice, Turn::more(tokens, before), Some(tokens), None)),
        )
    }

    fn done(&mut self, choice: usize, summary: &Summary) -> Vec<Event> {
        vec![self.chunk(choice, Turn::default(), None, Some(summary))]
    }

    fn close(&mut self, summaries: &[&Summary]) -> Vec<Event> {
        self.envelope.close(summaries)
    }

    fn failed(&mut self, failure: Failure) -> Event {
        event(Error(failure).body())
    }

    fn idle(&mut self) -> Event {
        self.chunk(0, Turn::more(&[], 0), None, None)
    }
}
