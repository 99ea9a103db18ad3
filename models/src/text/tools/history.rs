//! Fits the calls and results in a conversation to what its template can spell.

use std::collections::VecDeque;

use serde_json::{Value, json};

use super::{Syntax, Tool, ToolCall, parse};
use crate::text::{Message, Role};

/// Afterwards each call has an object for its arguments, and each result its call's id and name. What cannot be made
/// so is text.
pub fn fit(messages: &[Message], tools: &[Tool], syntax: Syntax) -> Vec<Message> {
    let (mut fitted, mut count) = (Vec::new(), 0..);
    for turn in messages.chunk_by(|_, next| next.role == Role::Tool) {
        let (mut first, mut results) = (turn[0].clone(), VecDeque::from(turn[1..].to_vec()));
        let mut calls = Vec::new();
        for mut call in std::mem::take(&mut first.calls) {
            let result =
                results.iter().position(|result| answers(result, &call)).and_then(|index| results.remove(index));
            let Some(arguments) = parse::arguments(call.arguments.clone()).filter(|_| !call.name.is_empty()) else {
                say(&mut first, &spell(&call));
                results.extend(result.map(as_text));
                continue;
            };
            // Mistral takes nine letters or digits. Counting gives a call the same ones in every later turn.
            if matches!(syntax, Syntax::Mistral | Syntax::MistralList) || call.id.is_empty() {
                call.id = format!("call{:05}", count.next().unwrap_or(0) % 100_000);
            }
            let result =
                result.map(|result| Message { call_id: call.id.clone(), tool_name: call.name.clone(), ..result });
            calls.push((ToolCall { arguments, ..call }, result));
        }
        // A result that refers to no call at all is the template's to judge.
        let strays = results
            .into_iter()
            .map(|one| if turn[0].calls.is_empty() && one.call_id.is_empty() { one } else { as_text(one) });
        if syntax == Syntax::Gemma && !calls.is_empty() {
            // Its template would put the text after the results, and end the turn there.
            first.reasoning += &std::mem::take(&mut first.content);
        }
        // Llama's template spells one call in a turn.
        let mut groups = calls.chunks(if syntax == Syntax::Llama { 1 } else { usize::MAX });
        let groups = [groups.next().unwrap_or_default()].into_iter().chain(groups);
        let turns = [first].into_iter().chain(std::iter::repeat(Message::assistant("")));
        for (turn, group) in turns.zip(groups) {
            fitted.push(Message { calls: group.iter().map(|pair| pair.0.clone()).collect(), ..turn });
            fitted.extend(group.iter().filter_map(|pair| pair.1.clone()));
        }
        fitted.extend(strays);
    }
    if syntax == Syntax::Generic && (!tools.is_empty() || fitted.iter().any(|message| !message.calls.is_empty())) {
        return without_tool_roles(fitted, tools);
    }
    fitted
}

fn answers(result: &Message, call: &ToolCall) -> bool {
    match result.call_id.is_empty() || call.id.is_empty() {
        true => result.role == Role::Tool && (result.tool_name.is_empty() || result.tool_name == call.name),
        false => result.call_id == call.id,
    }
}

fn say(message: &mut Message, more: &str) {
    message.content.extend([if message.content.is_empty() { "" } else { "\n" }, more]);
}

fn spell(ToolCall { name, arguments, .. }: &ToolCall) -> String {
    let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned);
    format!("<tool_call>\n{{\"name\": {}, \"arguments\": {arguments}}}\n</tool_call>", json!(name))
}

fn as_text(result: Message) -> Message {
    if result.role != Role::Tool {
        return result;
    }
    let mut text = Message::user("<tool_response>\n");
    text.append(&result, String::push_str);
    text.content += "\n</tool_response>";
    text
}

/// The generic convention: the system message explains calls, and results come from the user.
fn without_tool_roles(messages: Vec<Message>, tools: &[Tool]) -> Vec<Message> {
    let mut plain: Vec<Message> = Vec::new();
    for mut message in messages {
        std::mem::take(&mut message.calls).iter().for_each(|call| say(&mut message, &spell(call)));
        match plain.last_mut().filter(|last| last.role == Role::User && message.role == Role::Tool) {
            Some(last) => {
                last.content += "\n";
                last.append(&as_text(message), String::push_str);
            }
            None => plain.push(as_text(message)),
        }
    }
    if !tools.is_empty() {
        if plain.first().is_none_or(|first| first.role != Role::System) {
            plain.insert(0, Message::system(""));
        }
        let listed = Value::from_iter(tools.iter().map(Tool::definition));
        let explained = format!(
            "You have access to the following tools:\n<tools>{listed}</tools>\n\nTo call a tool, answer in this format \
             and add no other text:\n<tool_call>\n{{\"name\": \"tool_name\", \"arguments\": {{\"argument\": \
             \"value\"}}}}\n</tool_call>\nThe result will come inside <tool_response> tags. Once you have it, answer \
             the user in plain words."
        );
        say(&mut plain[0], &explained);
    }
    plain
}
