//! What a request says of its answer's shape: the grammar that it keeps to, and how it is read.

use tallow_models::text::{AnswerGrammar, Reader};

use super::Model;
use crate::constraint::{self, Compiler, Constraint};
use crate::scheduler::ChatReader;
use crate::{Chat, Error, Prompt, Request, Result, Tool, ToolChoice};

/// The last tokens of a prompt, which tell whether it has opened or closed the reasoning.
const TAIL: usize = 16;

impl Model {
    /// Whether a chat's prompt has opened the reasoning. None if the answer can have none.
    pub(super) fn reasoning_after(&self, request: &Request, prompt: &[u32]) -> Option<bool> {
        let (Prompt::Chat(chat), text) = (&request.prompt, &self.tokenizer().text) else { return None };
        let [opener, closer] = text.conventions().thought?;
        let tail = text.decode(&prompt[prompt.len().saturating_sub(TAIL)..]);
        let tail = tail.trim_end();
        match tail.strip_suffix("thought").unwrap_or(tail).ends_with(opener) {
            true => Some(true),
            false => (!tail.ends_with(closer) && !chat.continue_last).then_some(false),
        }
    }

    /// There is one only for a chat that may reason or call tools.
    pub(super) fn reader(&self, request: &Request, reasoning: Option<bool>) -> Option<ChatReader> {
        let (Prompt::Chat(chat), text) = (&request.prompt, &self.tokenizer().text) else { return None };
        let mut conventions = text.conventions();
        conventions.thought = conventions.thought.filter(|_| reasoning.is_some());
        (reasoning.is_some() || !chat.offered().is_empty()).then(|| {
            let reader = Reader::new(conventions, chat.offered(), may_call_again(chat), reasoning == Some(true));
            let markers = reader.markers().filter_map(|marker| text.control(marker)).collect();
            ChatReader { reader, markers }
        })
    }

    pub(super) fn constraint(&self, request: &Request, reasoning: Option<bool>) -> Result<Option<Constraint>> {
        let (chat, text) =
            (if let Prompt::Chat(chat) = &request.prompt { Some(chat) } else { None }, &self.tokenizer().text);
        let must_call = chat.is_some_and(|chat| !matches!(chat.tool_choice, ToolChoice::Auto | ToolChoice::None));
        let (mut grammar, mut answers, mut rules) = (AnswerGrammar::new(text), Vec::new(), String::new());
        if let Some(format) = request.format.as_ref().filter(|_| !must_call) {
            let answer;
            (answer, rules) = constraint::spell(&mut grammar, format)?;
            answers.push(answer);
        } else if !must_call {
            return Ok(None);
        }
        if let Some(chat) = chat.filter(|chat| must_call || !chat.offered().is_empty()) {
            let calls = grammar.calls(&callable(chat)?, may_call_again(chat));
            answers
                .push(calls.map_err(|what| Error::Invalid(format!("{what} cannot be enforced. Simplify the tool.")))?);
        }
        let lark = grammar.finish(&answers, reasoning) + &rules;
        let compiler = self.loaded.compiler.get_or_init(|| Compiler::new(text, self.info().vocabulary));
        compiler
            .as_ref()
            .map_err(Error::clone)?
            .compile(lark, if must_call { "a tool's schema" } else { "the format" })
            .map(Some)
    }
}

/// Whether an answer may go on after a call. A choice that names one tool means one call.
fn may_call_again(chat: &Chat) -> bool {
    chat.parallel_calls && !matches!(&chat.tool_choice, ToolChoice::Named(names) if names.len() == 1)
}

fn callable(chat: &Chat) -> Result<Vec<&Tool>> {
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
