//! An answer as a list of blocks, for the dialects that keep reasoning, text and calls apart and in order.

use tallow::{Token, ToolCall};

#[derive(Clone)]
pub enum Block {
    Reasoning(String),
    Text(String),
    Call(ToolCall),
}

/// What a stream has to say as an answer grows.
pub enum Change {
    /// This block begins, with nothing in it yet.
    Open(Block),
    /// The open block gets this much more. A call comes whole.
    Add(Block),
    /// The open block ends, and has all this.
    Close(Block),
}

#[derive(Default)]
pub struct Blocks {
    open: Option<Block>,
}

impl Blocks {
    /// A whole answer's.
    pub fn of(tokens: &[Token]) -> Vec<Block> {
        let mut blocks = Blocks::default();
        let closed = |change| if let Change::Close(block) = change { Some(block) } else { None };
        let mut whole = Vec::from_iter(tokens.iter().flat_map(|token| blocks.push(token.clone())).filter_map(closed));
        whole.extend(blocks.close().into_iter().filter_map(closed));
        whole
    }

    pub fn push(&mut self, Token { reasoning, text, calls, .. }: Token) -> Vec<Change> {
        let reasoning = (!reasoning.is_empty()).then_some(Block::Reasoning(reasoning));
        let pieces = reasoning.into_iter().chain((!text.is_empty()).then_some(Block::Text(text)));
        let mut changes = Vec::new();
        for piece in pieces.chain(calls.into_iter().map(Block::Call)) {
            match (&mut self.open, &piece) {
                (Some(Block::Reasoning(all)), Block::Reasoning(more)) | (Some(Block::Text(all)), Block::Text(more)) => {
                    *all += more
                }
                _ => {
                    changes.extend(self.open.replace(piece.clone()).map(Change::Close));
                    changes.push(Change::Open(match &piece {
                        Block::Reasoning(_) => Block::Reasoning(String::new()),
                        Block::Text(_) => Block::Text(String::new()),
                        Block::Call(call) => Block::Call(ToolCall::new(&call.id, &call.name, serde_json::json!({}))),
                    }));
                }
            }
            changes.push(Change::Add(piece));
        }
        changes
    }

    /// Ends the answer. One that says nothing has one empty text.
    pub fn close(&mut self) -> Vec<Change> {
        let empty = || Block::Text(String::new());
        self.open
            .take()
            .map_or_else(|| vec![Change::Open(empty()), Change::Close(empty())], |last| vec![Change::Close(last)])
    }
}
