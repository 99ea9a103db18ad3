//! The format of a request's answer: the grammar that constrains it, and the reader that splits it into reasoning, text
//! and tool calls.

use tallow_models::text::{AnswerGrammar, Reader};

use super::Model;
use crate::constraint::{self, Compiler, Constraint};
use crate::scheduler::{ChatReader, ReasoningBudget};
use crate::{Chat, Error, Prompt, Request, Result, Tool, ToolChoice};

/// How many of a prompt's last tokens are decoded to tell whether it has opened or closed the reasoning.
const TAIL_TOKENS: usize = 16;

/// Where a prompt leaves the model's reasoning.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reasoning {
    /// The answer can have none.
    Off,
    /// The answer may open it.
    Allowed,
    /// The prompt has opened it, so the answer begins inside it.
    Open,
}

impl Model {
    pub(super) fn reasoning_after(&self, request: &Request, prompt: &[u32]) -> Reasoning {
        let Some(chat) = chat_of(request) else { return Reasoning::Off };
        let text = &self.tokenizer().text;
        let Some([opener, closer]) = text.conventions_in(chat).thought else { return Reasoning::Off };
        let tail = text.decode(&prompt[prompt.len().saturating_sub(TAIL_TOKENS)..]);
        let tail = tail.trim_end();
        // Gemma's opener is followed by the name of a channel, as in `<|channel>thought`.
        if tail.strip_suffix("thought").unwrap_or(tail).ends_with(opener) {
            Reasoning::Open
        } else if tail.ends_with(closer) || chat.continue_last {
            Reasoning::Off
        } else {
            Reasoning::Allowed
        }
    }

    /// The reader that finds the reasoning and tool calls in the answer. None if the answer can have neither.
    pub(super) fn chat_reader(&self, request: &Request, reasoning: Reasoning) -> Option<ChatReader> {
        let chat = chat_of(request)?;
        if reasoning == Reasoning::Off && chat.offered().is_empty() {
            return None;
        }
        let text = &self.tokenizer().text;
        let mut conventions = text.conventions_in(chat);
        if reasoning == Reasoning::Off {
            conventions.thought = None;
        }
        let reader = Reader::new(conventions, chat.offered(), may_call_again(chat), reasoning == Reasoning::Open);
        let markers = reader.markers().filter_map(|marker| text.control(marker)).collect();
        let mut chat_reader = ChatReader::new(reader, markers);
        chat_reader.inline_markers = conventions.thought.filter(|_| request.inline_reasoning);
        if let (Some(tokens), Some([_, closer])) = (request.reasoning_budget, conventions.thought) {
            let mut closing = text.encode(&request.reasoning_budget_message, false, false);
            closing.extend(text.encode(closer, false, true));
            chat_reader.budget = Some(ReasoningBudget { tokens, closing });
        }
        Some(chat_reader)
    }

    /// Compiles the answer's grammar. None if the request has no format and does not require a tool call.
    pub(super) fn constraint(&self, request: &Request, reasoning: Reasoning) -> Result<Option<Constraint>> {
        let chat = chat_of(request);
        let must_call = chat.is_some_and(|chat| !matches!(chat.tool_choice, ToolChoice::Auto | ToolChoice::None));
        if !must_call && request.format.is_none() {
            return Ok(None);
        }
        let text = &self.tokenizer().text;
        let mut grammar = AnswerGrammar::new(text, chat.map(|chat| text.conventions_in(chat)).unwrap_or_default());
        // The answer is either text in the format, or tool calls. A required call rules out the first.
        let mut alternatives = Vec::new();
        let mut format_rules = String::new();
        if !must_call && let Some(format) = &request.format {
            let fragment = constraint::format_to_lark(&mut grammar, format)?;
            alternatives.push(fragment.expression);
            format_rules = fragment.rules;
        }
        if let Some(chat) = chat
            && (must_call || !chat.offered().is_empty())
        {
            let calls = grammar
                .calls(&callable_tools(chat)?, may_call_again(chat))
                .map_err(|what| Error::Invalid(format!("{what} cannot be enforced. Simplify the tool.")))?;
            alternatives.push(calls);
        }
        let reasoning_is_open = match reasoning {
            Reasoning::Off => None,
            Reasoning::Allowed => Some(false),
            Reasoning::Open => Some(true),
        };
        let lark = grammar.finish(&alternatives, reasoning_is_open) + &format_rules;

        let compiler = self.inner.grammar_compiler.get_or_init(|| Compiler::new(text, self.info().vocabulary));
        let compiler = compiler.as_ref().map_err(Error::clone)?;
        let name_in_errors = if must_call { "a tool's schema" } else { "the format" };
        compiler.compile(lark, name_in_errors).map(Some)
    }
}

fn chat_of(request: &Request) -> Option<&Chat> {
    match &request.prompt {
        Prompt::Chat(chat) => Some(chat),
        _ => None,
    }
}

/// Whether an answer may go on after a call. A choice that names one tool means one call.
fn may_call_again(chat: &Chat) -> bool {
    chat.parallel_calls && !matches!(&chat.tool_choice, ToolChoice::Named(names) if names.len() == 1)
}

/// The tools that the tool choice names, or else all. There must be at least one.
fn callable_tools(chat: &Chat) -> Result<Vec<&Tool>> {
    let find = |name: &String| {
        let found = chat.tools.iter().find(|tool| tool.name == *name);
        found.ok_or_else(|| {
            Error::Invalid(format!("the tool choice names \"{name:.60}\", which is not among the tools."))
        })
    };
    let tools: Vec<_> = match &chat.tool_choice {
        ToolChoice::Named(names) => names.iter().map(find).collect::<Result<_>>()?,
        _ => chat.tools.iter().collect(),
    };
    if tools.is_empty() {
        Err(Error::Invalid("a call is required, but there is no tool. Send one.".into()))
    } else {
        Ok(tools)
    }
}
