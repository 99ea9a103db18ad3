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

/// Other shapes of `messages` to try, the mildest first: merged; with system messages after the first turn folded
/// too; with all of them folded. Each differs from the one before it.
pub fn candidates(messages: &[Message]) -> impl Iterator<Item = (Vec<Message>, Repairs)> {
    let mut last = messages.to_vec();
    let shapes = [usize::MAX, 1, 0].into_iter().map(|fold_from| reshape(messages, fold_from));
    shapes.filter(move |(shape, _)| std::mem::replace(&mut last, shape.clone()) != *shape)
}

/// Makes user turns of the system messages from index `fold_from` on, and merges what is then adjacent.
fn reshape(messages: &[Message], fold_from: usize) -> (Vec<Message>, Repairs) {
    let mut repairs = Repairs::default();
    let mut shape: Vec<Message> = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let folds = message.role == Role::System && index >= fold_from;
        let role = if folds { Role::User } else { message.role };
        repairs.folded_system |= folds;
        match shape.last_mut() {
            Some(last) if last.role == role && matches!(role, Role::User | Role::Assistant) => {
                last.content += "\n\n";
                last.append(message, String::push_str);
                let between = if last.reasoning.is_empty() || message.reasoning.is_empty() { "" } else { "\n\n" };
                last.reasoning.extend([between, &message.reasoning]);
                last.calls.extend_from_slice(&message.calls);
                repairs.merged |= !folds && messages[index - 1].role == role;
            }
            _ => shape.push_mut(message.clone()).role = role,
        }
    }
    (shape, repairs)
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
        assert_eq!(candidates(&turns).next().unwrap().0[0].reasoning, "a\n\nb");
    }
}
