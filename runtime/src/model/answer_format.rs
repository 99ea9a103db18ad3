//! The format of a request's answer: the grammar that constrains it, and the reader that splits it into reasoning, text
//! and tool calls.

use tallow_models::text::{AnswerGrammar, Conventions, Coverage, Reader};

use super::Model;
use super::stream::Validation;
use crate::constraint::{self, Compiler, Constraint, Validator};
use crate::scheduler::{ChatReader, ReasoningBudget};
use crate::{Chat, Error, Format, Prompt, Request, Result, Tool, ToolChoice};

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

/// A request's compiled grammar, and what makes up for the keywords that it leaves out.
pub(super) struct Enforcement {
    pub constraint: Constraint,
    /// A phrase for each of those, with its path.
    pub unenforced: Vec<String>,
    pub validation: Option<Validation>,
}

impl Model {
    pub(super) fn reasoning_after(&self, request: &Request, prompt: &[u32]) -> Reasoning {
        let Some(chat) = chat_of(request) else { return Reasoning::Off };
        let text = &self.tokenizer().text;
        let conventions = text.conventions_in(chat);
        let Some([opener, closer]) = conventions.thought else { return Reasoning::Off };
        let tail = text.decode(&prompt[prompt.len().saturating_sub(TAIL_TOKENS)..]);
        let tail = tail.trim_end();
        // Gemma's opener is followed by the name of a channel, as in `<|channel>thought`.
        if tail.strip_suffix("thought").unwrap_or(tail).ends_with(opener) {
            Reasoning::Open
        } else if (tail.ends_with(closer) && !conventions.has_channels()) || chat.continue_last {
            Reasoning::Off
        } else {
            Reasoning::Allowed
        }
    }

    /// The formats that the answer may have.
    fn conventions(&self, request: &Request, reasoning: Reasoning) -> Conventions {
        let all = chat_of(request).map(|chat| self.tokenizer().text.conventions_in(chat)).unwrap_or_default();
        Conventions { thought: all.thought.filter(|_| reasoning != Reasoning::Off), ..all }
    }

    /// The reader that finds the reasoning and tool calls in the answer. None if the answer can have neither.
    pub(super) fn chat_reader(&self, request: &Request, reasoning: Reasoning) -> Option<ChatReader> {
        let chat = chat_of(request)?;
        let text = &self.tokenizer().text;
        let conventions = self.conventions(request, reasoning);
        if reasoning == Reasoning::Off && chat.offered().is_empty() && !conventions.has_channels() {
            return None;
        }
        let reader = Reader::new(conventions, chat.offered(), may_call_again(chat), reasoning == Reasoning::Open);
        let markers = reader.markers().filter_map(|marker| text.control(marker)).collect();
        let mut chat_reader = ChatReader::new(reader, markers, &request.stop);
        chat_reader.inline_markers = conventions.thought.filter(|_| request.inline_reasoning);
        if let (Some(tokens), Some([_, closer])) = (request.reasoning_budget, conventions.thought) {
            let mut closing = text.encode(&request.reasoning_budget_message, false, false);
            closing.extend(text.encode(closer, false, true));
            chat_reader.budget = Some(ReasoningBudget { tokens, closing });
        }
        Some(chat_reader)
    }

    /// Compiles the answer's grammar. None if the request has no format and does not require a tool call.
    pub(super) fn enforcement(&self, request: &Request, reasoning: Reasoning) -> Result<Option<Enforcement>> {
        if !must_call(request) && request.format.is_none() {
            return Ok(None);
        }
        let has_schema = matches!(request.format, Some(Format::Json(_)))
            || chat_of(request).is_some_and(|chat| !chat.offered().is_empty());
        let enforcement = match self.compile(request, reasoning, Coverage::Full) {
            // llguidance may refuse a pattern that looked possible.
            Err(cause) if has_schema => self.compile(request, reasoning, Coverage::Structure).or(Err(cause))?,
            compiled => compiled?,
        };
        if !enforcement.unenforced.is_empty() {
            tracing::warn!(keywords = ?enforcement.unenforced, "the answer's grammar leaves out part of a schema");
        }
        Ok(Some(enforcement))
    }

    fn compile(&self, request: &Request, reasoning: Reasoning, coverage: Coverage) -> Result<Enforcement> {
        let chat = chat_of(request);
        let must_call = must_call(request);
        let text = &self.tokenizer().text;
        let conventions = self.conventions(request, reasoning);
        let mut grammar = AnswerGrammar::new(text, conventions, coverage);
        let mut validation = None;
        // The answer is either text in the format, or tool calls. A required call rules out the first.
        let mut alternatives = Vec::new();
        let mut format_rules = String::new();
        if !must_call && let Some(format) = &request.format {
            let fragment = constraint::format_to_lark(&mut grammar, format, request.strict_format)?;
            alternatives.push(grammar.text_answer(&fragment.expression));
            format_rules = fragment.rules;
            if let Format::Json(schema) = format
                && !grammar.omitted.is_empty()
            {
                let inline_closer = conventions.thought.filter(|_| request.inline_reasoning).map(|[_, closer]| closer);
                validation = Some(Validation { validator: Validator::new(schema, &grammar.omitted)?, inline_closer });
            }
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
        let unenforced = std::mem::take(&mut grammar.omitted);
        let lark = grammar.finish(&alternatives, reasoning_is_open) + &format_rules;

        let compiler = self.inner.grammar_compiler.get_or_init(|| Compiler::new(text, self.info().vocabulary));
        let compiler = compiler.as_ref().map_err(Error::clone)?;
        let name_in_errors = if must_call { "a tool's schema" } else { "the format" };
        Ok(Enforcement { constraint: compiler.compile(lark, name_in_errors)?, unenforced, validation })
    }
}

fn chat_of(request: &Request) -> Option<&Chat> {
    match &request.prompt {
        Prompt::Chat(chat) => Some(chat),
        _ => None,
    }
}

fn must_call(request: &Request) -> bool {
    chat_of(request).is_some_and(|chat| !matches!(chat.tool_choice, ToolChoice::Auto | ToolChoice::None))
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
