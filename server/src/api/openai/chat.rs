//! `/v1/chat/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tallow::{Prefill, Prompt, Summary, Token, ToolCall};

use super::envelope::{Envelope, Names, StreamOptions, finish_reason};
use super::token_ids::{PromptIds, ids_of};
use super::{Conversation, Error};
use crate::api::App;
use crate::api::body::Body;
use crate::api::completion::LogprobList;
use crate::api::failure::Failure;
use crate::api::generation::{Answer, calls_of, has_output, reasoning_of, text_of};
use crate::api::json::Each;
use crate::api::memory::Account;
use crate::api::respond::{Event, ResponseFormat, event, respond};
use crate::api::settings::Settings;

const NAMES: Names = Names { id_prefix: "chatcmpl-", object: "chat.completion", chunk_object: "chat.completion.chunk" };

#[derive(Deserialize)]
struct Fields {
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    stream_options: Option<StreamOptions>,
    modalities: Option<Vec<String>>,
    #[serde(default, deserialize_with = "tallow::ollama::lenient")]
    return_token_ids: Option<bool>,
}

pub async fn complete(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let conversation: Conversation = body.parse().await?;
    let fields: Fields = body.parse().await?;
    let only_text = fields.modalities.iter().flatten().all(|modality| modality == "text");
    Failure::refuse_any([("a modality other than text", !only_text)])?;
    let mut settings = Settings::read(&app, body).await?;
    let logprobs = fields.logprobs.unwrap_or(fields.top_logprobs.is_some_and(|count| count > 0));
    settings.request.logprobs = logprobs.then_some(fields.top_logprobs.unwrap_or(0));
    let envelope = Envelope::new(&NAMES, &settings, fields.stream_options);
    let as_probabilities = settings.request.logprobs_after_sampling;

    let chat = app.compute(settings.charges.lane, move || conversation.into_chat()).await?;
    let choices = settings.choices_per_prompt;
    let generation = settings.start(&app, vec![Prompt::Chat(chat)]).await?;
    let prompt_ids = PromptIds::keep(fields.return_token_ids, &generation, choices)?;
    let format = ChatCompletion { envelope, calls: vec![0; choices], logprobs, as_probabilities, prompt_ids };
    Ok(respond(generation, format).await?)
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    message: MessageOrDelta,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum MessageOrDelta {
    Message(AssistantMessage),
    Delta(AssistantMessage),
}

#[derive(Default, Serialize)]
struct AssistantMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
}

impl AssistantMessage {
    /// The delta for `tokens`. Its tool calls are numbered from `calls_before`.
    fn delta(tokens: &[Token], calls_before: usize) -> AssistantMessage {
        let text = text_of(tokens);
        let mut tool_calls = Vec::new();
        for (index, ToolCall { id, name, arguments, .. }) in (calls_before..).zip(calls_of(tokens)) {
            let function = json!({ "name": name, "arguments": arguments.to_string() });
            tool_calls.push(json!({ "index": index, "id": id, "type": "function", "function": function }));
        }
        let content = Some(if text.is_empty() && !tool_calls.is_empty() { Value::Null } else { text.into() });
        AssistantMessage { role: None, content, reasoning_content: reasoning_of(tokens), tool_calls }
    }

    fn opening(tokens: &[Token]) -> AssistantMessage {
        AssistantMessage { role: Some("assistant"), ..AssistantMessage::delta(tokens, 0) }
    }
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: LogprobList<'a>,
}

struct ChatCompletion {
    envelope: Envelope,
    /// How many tool calls each choice has streamed.
    calls: Vec<usize>,
    logprobs: bool,
    as_probabilities: bool,
    /// If the request asked for token ids.
    prompt_ids: Option<PromptIds>,
}

impl ChatCompletion {
    fn prompt_ids(&self) -> Option<&[u32]> {
        self.prompt_ids.as_ref().map(|ids| ids.of(0))
    }

    fn choice<'a>(
        &'a self,
        index: usize,
        message: MessageOrDelta,
        tokens: Option<&'a [Token]>,
        summary: Option<&Summary>,
    ) -> Choice<'a> {
        let tokenizer = self.envelope.tokenizer();
        let listed =
            |tokens| Logprobs { content: LogprobList { tokenizer, tokens, as_probabilities: self.as_probabilities } };
        let logprobs = tokens.filter(|_| self.logprobs).map(listed);
        let token_ids = tokens.filter(|_| self.prompt_ids.is_some()).map(ids_of);
        Choice { index, message, logprobs, finish_reason: summary.map(finish_reason), token_ids }
    }

    fn chunk(
        &self,
        index: usize,
        delta: AssistantMessage,
        tokens: Option<&[Token]>,
        summary: Option<&Summary>,
    ) -> Event {
        self.envelope.chunk(self.choice(index, MessageOrDelta::Delta(delta), tokens, summary), summary)
    }
}

impl ResponseFormat for ChatCompletion {
    fn non_streaming(self, answers: &[Answer], account: &Arc<Account>) -> Result<Response, Failure> {
        let choices = answers.iter().enumerate().map(|(index, Answer { tokens, summary })| {
            self.choice(index, MessageOrDelta::Message(AssistantMessage::opening(tokens)), Some(tokens), Some(summary))
        });
        self.envelope.non_streaming(Each(choices), answers, self.prompt_ids(), account)
    }

    fn open(&mut self) -> Vec<Event> {
        let opening = |index| self.choice(index, MessageOrDelta::Delta(AssistantMessage::opening(&[])), None, None);
        (0..self.calls.len()).map(|index| self.envelope.opening(opening(index), self.prompt_ids())).collect()
    }

    fn prefill(&mut self, choice: usize, prefill: &Prefill) -> Vec<Event> {
        let nothing = MessageOrDelta::Delta(AssistantMessage::delta(&[], 0));
        vec![self.envelope.progress(self.choice(choice, nothing, None, None), prefill)]
    }

    fn token(&mut self, choice: usize, token: Token) -> Vec<Event> {
        let calls_before = self.calls[choice];
        self.calls[choice] += token.calls.len();
        if !has_output(&token) && self.prompt_ids.is_none() {
            return Vec::new();
        }
        let tokens = std::slice::from_ref(&token);
        vec![self.chunk(choice, AssistantMessage::delta(tokens, calls_before), Some(tokens), None)]
    }

    fn done(&mut self, choice: usize, summary: &Summary) -> Vec<Event> {
        vec![self.chunk(choice, AssistantMessage::default(), None, Some(summary))]
    }

    fn close(&mut self, summaries: &[&Summary]) -> Vec<Event> {
        self.envelope.close(summaries)
    }

    fn failed(&mut self, failure: Failure) -> Event {
        event(Error(failure).body())
    }

    fn heartbeat(&mut self) -> Event {
        self.chunk(0, AssistantMessage::delta(&[], 0), None, None)
    }
}
