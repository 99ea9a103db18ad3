//! Reshapes a conversation for a template that would refuse it, or leave some of its text out.

use super::tools::{result_as_text, without_tool_roles};
use super::{Message, Role};

/// The turns that are put in where a template demands one that the conversation lacks.
const USER_FILLER: &str = "Continue.";
const ASSISTANT_FILLER: &str = "(Interrupted.)";

/// What was changed in a conversation for its template.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Repairs {
    /// Adjacent messages of the user, or of the assistant, became one.
    pub merged: bool,
    /// A system message became part of a user turn.
    pub folded_system: bool,
    /// A turn was put in or split, or calls and results became text.
    pub reshaped: bool,
}

/// A conversation after some repairs.
pub struct Repaired {
    pub messages: Vec<Message>,
    pub repairs: Repairs,
}

/// What is done to a conversation besides merging and folding.
#[derive(Clone, Copy)]
struct Steps {
    /// Calls and results become text.
    as_text: bool,
    /// The text beside a call becomes a message of its own.
    split: bool,
    /// Turns are put in until the user and the assistant alternate.
    fill: bool,
}

/// The index from which system messages become user turns.
const FOLD_NONE: usize = usize::MAX;
const FOLD_AFTER_FIRST: usize = 1;
const FOLD_ALL: usize = 0;

const LADDER: [Steps; 5] = [
    Steps { as_text: false, split: false, fill: false },
    Steps { as_text: false, split: false, fill: true },
    Steps { as_text: false, split: true, fill: false },
    Steps { as_text: false, split: true, fill: true },
    Steps { as_text: true, split: false, fill: true },
];

/// Repaired versions of `messages` to try, the mildest first. On each rung of the [`LADDER`]:
///
/// 1. Adjacent messages of one role are merged.
/// 2. System messages after the first message are folded into user turns too.
/// 3. All system messages are folded.
///
/// A version that equals the one before it, or the original, is skipped. Each is made only when it is asked for.
pub fn candidates(messages: &[Message], continue_last: bool) -> impl Iterator<Item = Repaired> {
    let mut previous = Vec::new();
    let all = LADDER
        .into_iter()
        .flat_map(|steps| [FOLD_NONE, FOLD_AFTER_FIRST, FOLD_ALL].map(|fold_from| (steps, fold_from)));
    all.filter_map(move |(steps, fold_from)| {
        let repaired = repair(messages, steps, fold_from, continue_last);
        if repaired.messages == previous || repaired.messages == messages {
            return None;
        }
        previous = repaired.messages.clone();
        Some(repaired)
    })
}

fn repair(original: &[Message], steps: Steps, fold_from: usize, continue_last: bool) -> Repaired {
    let mut messages = original.to_vec();
    if steps.as_text {
        messages = without_tool_roles(messages);
    }
    if steps.fill {
        messages = with_a_question(messages);
    }
    let Repaired { mut messages, mut repairs } = merge(&messages, fold_from);
    if steps.split {
        messages = messages.into_iter().flat_map(split_text_from_calls).collect();
    }
    if steps.fill {
        messages = alternating(messages, continue_last);
    }
    repairs.reshaped = steps.as_text || steps.split || steps.fill;
    Repaired { messages, repairs }
}

/// Makes text of the results that answer no call, and sees that the user says something other than those.
fn with_a_question(messages: Vec<Message>) -> Vec<Message> {
    let as_needed = |message: Message| if message.call_id.is_empty() { result_as_text(message) } else { message };
    let mut messages = Vec::from_iter(messages.into_iter().map(as_needed));
    let is_question = |message: &Message| message.role == Role::User && !message.content.starts_with("<tool_response>");
    if !messages.iter().any(is_question) {
        let after_system = messages.iter().take_while(|message| message.role == Role::System).count();
        messages.insert(after_system, Message::user(USER_FILLER));
    }
    messages
}

fn split_text_from_calls(mut message: Message) -> Vec<Message> {
    if message.calls.is_empty() || message.content.trim().is_empty() {
        return vec![message];
    }
    let mut calling = Message::assistant("");
    calling.calls = std::mem::take(&mut message.calls);
    calling.reasoning = std::mem::take(&mut message.reasoning);
    vec![message, calling]
}

/// Alternation is as Mistral's templates count it: calls and results are part of the assistant's turn, and only a message
/// with neither ends that.
fn alternating(messages: Vec<Message>, continue_last: bool) -> Vec<Message> {
    let continued = continue_last.then(|| messages.len() - 1);
    let mut filled = Vec::new();
    let mut awaits_answer = false;
    for (index, mut message) in messages.into_iter().enumerate() {
        match message.role {
            Role::User if awaits_answer => filled.push(Message::assistant(ASSISTANT_FILLER)),
            Role::Assistant if !awaits_answer => filled.push(Message::user(USER_FILLER)),
            _ => {}
        }
        let ends_turn = message.role == Role::Assistant && message.calls.is_empty();
        if ends_turn && message.content.is_empty() && continued != Some(index) {
            message.content = ASSISTANT_FILLER.into();
        }
        if matches!(message.role, Role::User | Role::Assistant) {
            awaits_answer = !ends_turn;
        }
        filled.push(message);
    }
    filled
}

/// Makes user turns of the system messages from index `fold_from` on, and merges what is then adjacent.
fn merge(messages: &[Message], fold_from: usize) -> Repaired {
    let mut repairs = Repairs::default();
    let mut reshaped: Vec<Message> = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let folds = message.role == Role::System && index >= fold_from;
        let role = if folds { Role::User } else { message.role };
        repairs.folded_system |= folds;
        match reshaped.last_mut() {
            Some(last) if last.role == role && matches!(role, Role::User | Role::Assistant) => {
                last.content += "\n\n";
                last.append(message, String::push_str);
                if !last.reasoning.is_empty() && !message.reasoning.is_empty() {
                    last.reasoning += "\n\n";
                }
                last.reasoning += &message.reasoning;
                last.calls.extend_from_slice(&message.calls);
                repairs.merged |= !folds && messages[index - 1].role == role;
            }
            _ => reshaped.push(Message { role, ..message.clone() }),
        }
    }
    Repaired { messages: reshaped, repairs }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_turns_keep_all_their_reasoning() {
        let turns = ["a", "", "b"].map(|reasoning| {
            let mut turn = Message::assistant("x");
            turn.reasoning = reasoning.into();
            turn
        });
        assert_eq!(candidates(&turns, false).next().unwrap().messages[0].reasoning, "a\n\nb");
    }
}
