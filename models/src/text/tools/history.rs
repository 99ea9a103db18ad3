//! Adapts the tool calls and results in a conversation to what its chat template can render.

use std::collections::VecDeque;

use serde_json::{Value, json};

use super::{CallFormat, Tool, ToolCall, parse};
use crate::text::{Message, Role};

/// An earlier tool call, and the message with its result, if there is one.
struct Exchange {
    call: ToolCall,
    result: Option<Message>,
}

/// In the returned messages, each call has an object for its arguments, and each result follows its call and has that
/// call's id and name. A call or a result that cannot be put in this form becomes plain text.
pub fn adapt_history(messages: &[Message], tools: &[Tool], format: &CallFormat) -> Vec<Message> {
    let mut adapter = Adapter { format, adapted: Vec::new(), generated_ids: 0 };
    for turn in messages.chunk_by(|_, next| next.role == Role::Tool) {
        adapter.add_turn(&turn[0], &turn[1..]);
    }
    let adapted = adapter.adapted;
    if !format.is_generic() || (tools.is_empty() && adapted.iter().all(|message| message.calls.is_empty())) {
        return adapted;
    }
    let plain = without_tool_roles(adapted);
    if tools.is_empty() { plain } else { with_instructions(plain, &generic_instructions(tools, format), "\n") }
}

struct Adapter<'a> {
    format: &'a CallFormat,
    adapted: Vec<Message>,
    generated_ids: u32,
}

impl Adapter<'_> {
    /// Adds one message, and the tool results that follow it.
    fn add_turn(&mut self, original: &Message, results: &[Message]) {
        let mut message = original.clone();
        let mut unmatched = VecDeque::from(results.to_vec());
        let mut exchanges = Vec::new();
        for call in std::mem::take(&mut message.calls) {
            let position = unmatched.iter().position(|result| is_result_of(result, &call));
            let result = position.and_then(|index| unmatched.remove(index));
            match parse::arguments(call.arguments.clone()) {
                Some(arguments) if !call.name.is_empty() => {
                    exchanges.push(self.exchange(ToolCall { arguments, ..call }, result));
                }
                _ => {
                    append_line(&mut message, &call_as_text(&call));
                    unmatched.extend(result.map(result_as_text));
                }
            }
        }

        // Where a template renders one call in a turn, each further call gets an assistant turn of its own.
        let calls_per_turn = if self.format.template.one_call_per_turn { 1 } else { usize::MAX };
        let mut groups = exchanges.chunks(calls_per_turn);
        self.push_with_results(message, groups.next().unwrap_or_default());
        for group in groups {
            self.push_with_results(Message::assistant(""), group);
        }

        for result in unmatched {
            // A result that refers to no call at all is left for the template to accept or refuse.
            let refers_to_no_call = original.calls.is_empty() && result.call_id.is_empty();
            self.adapted.push(if refers_to_no_call { result } else { result_as_text(result) });
        }
    }

    /// Gives the call an id that the template accepts, and gives the result that id and the tool's name.
    fn exchange(&mut self, mut call: ToolCall, mut result: Option<Message>) -> Exchange {
        // A counter gives a call the same id in every later prompt of the conversation.
        if self.format.template.short_ids || call.id.is_empty() {
            call.id = format!("call{:05}", self.generated_ids % 100_000);
            self.generated_ids += 1;
        }
        if let Some(result) = &mut result {
            result.call_id = call.id.clone();
            result.tool_name = call.name.clone();
        }
        Exchange { call, result }
    }

    /// Adds `message` with the calls of `exchanges`, and then their results.
    fn push_with_results(&mut self, mut message: Message, exchanges: &[Exchange]) {
        message.calls = exchanges.iter().map(|exchange| exchange.call.clone()).collect();
        self.adapted.push(message);
        self.adapted.extend(exchanges.iter().filter_map(|exchange| exchange.result.clone()));
    }
}

/// Matches by id if both have one, and otherwise by the tool's name, if the result has that.
fn is_result_of(result: &Message, call: &ToolCall) -> bool {
    if !result.call_id.is_empty() && !call.id.is_empty() {
        return result.call_id == call.id;
    }
    result.role == Role::Tool && (result.tool_name.is_empty() || result.tool_name == call.name)
}

fn append_line(message: &mut Message, line: &str) {
    if !message.content.is_empty() {
        message.content += "\n";
    }
    message.content += line;
}

/// A call in the Hermes format. Arguments that are a string are written as they are.
fn call_as_text(ToolCall { name, arguments, .. }: &ToolCall) -> String {
    let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned);
    format!("<tool_call>\n{{\"name\": {}, \"arguments\": {arguments}}}\n</tool_call>", json!(name))
}

/// Makes a user message of a tool result. Any other message is returned as it is.
pub fn result_as_text(result: Message) -> Message {
    if result.role != Role::Tool {
        return result;
    }
    let mut text = Message::user("<tool_response>\n");
    text.append(&result, String::push_str);
    text.content += "\n</tool_response>";
    text
}

/// Rewrites a conversation for a template that knows no tools. Calls become text in the assistant's turns, and results
/// become user turns.
pub fn without_tool_roles(messages: Vec<Message>) -> Vec<Message> {
    let mut plain: Vec<Message> = Vec::new();
    for mut message in messages {
        for call in std::mem::take(&mut message.calls) {
            append_line(&mut message, &call_as_text(&call));
        }
        if message.role == Role::Tool
            && let Some(last) = plain.last_mut()
            && last.role == Role::User
        {
            last.content += "\n";
            last.append(&result_as_text(message), String::push_str);
        } else {
            plain.push(result_as_text(message));
        }
    }
    plain
}

/// Adds to the system message, after `separator` if that has text.
pub fn with_instructions(mut messages: Vec<Message>, instructions: &str, separator: &str) -> Vec<Message> {
    if messages.first().is_none_or(|first| first.role != Role::System) {
        messages.insert(0, Message::system(""));
    }
    let system = &mut messages[0].content;
    system.extend([if system.is_empty() { "" } else { separator }, instructions]);
    messages
}

fn generic_instructions(tools: &[Tool], format: &CallFormat) -> String {
    let listed = Value::from_iter(tools.iter().map(|tool| tool.definition(format)));
    format!(
        "You have access to the following tools:\n<tools>{listed}</tools>\n\nTo call a tool, answer in this format \
         and add no other text:\n<tool_call>\n{{\"name\": \"tool_name\", \"arguments\": {{\"argument\": \
         \"value\"}}}}\n</tool_call>\nThe result will come inside <tool_response> tags. Once you have it, answer \
         the user in plain words."
    )
}
