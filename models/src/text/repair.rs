//! Reshapes a conversation for a template that insists on alternating roles, or has no place for a system message.

use super::{Message, Role};

/// What was changed in a conversation because its template refused it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Repairs {
    /// Adjacent messages of the user, or of the assistant, became one.
    pub merged: bool,
    /// A system message became part of a user turn.
    pub folded_system: bool,
}

/// A conversation after some repairs.
pub struct Repaired {
    pub messages: Vec<Message>,
    pub repairs: Repairs,
}

/// Repaired versions of `messages` to try, the mildest first:
///
/// 1. Adjacent messages of one role are merged.
/// 2. System messages after the first message are folded into user turns too.
/// 3. All system messages are folded.
///
/// A version that equals the one before it is skipped. Each is made only when it is asked for.
pub fn candidates(messages: &[Message]) -> impl Iterator<Item = Repaired> {
    let mut previous = messages.to_vec();
    [usize::MAX, 1, 0].into_iter().filter_map(move |fold_from| {
        let repaired = reshape(messages, fold_from);
        if repaired.messages == previous {
            return None;
        }
        previous = repaired.messages.clone();
        Some(repaired)
    })
}

/// Makes user turns of the system messages from index `fold_from` on, and merges what is then adjacent.
fn reshape(messages: &[Message], fold_from: usize) -> Repaired {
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
        assert_eq!(candidates(&turns).next().unwrap().messages[0].reasoning, "a\n\nb");
    }
}
