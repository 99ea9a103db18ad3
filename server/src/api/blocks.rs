//! An answer as a list of blocks, for the dialects that keep reasoning, text and calls apart and in order.

use tallow::{Token, ToolCall};

#[derive(Clone)]
pub enum Block {
    Reasoning(String),
    Text(String),
    Call(ToolCall),
}

/// An edit to the list of blocks. A streaming dialect turns each one into events.
pub enum Change {
    /// A new block begins. It has no text or arguments yet.
    Open(Block),
    /// This delta is appended to the open block. A tool call arrives in a single delta.
    Add(Block),
    /// The open block ends. This is its full content.
    Close(Block),
}

impl Block {
    /// A block of the same kind without content. A tool call keeps its id and name.
    fn emptied(&self) -> Block {
        match self {
            Block::Reasoning(_) => Block::Reasoning(String::new()),
            Block::Text(_) => Block::Text(String::new()),
            Block::Call(call) => Block::Call(ToolCall::new(&call.id, &call.name, serde_json::json!({}))),
        }
    }
}

/// Groups tokens into blocks. Consecutive text or reasoning is one block, and each tool call is a block of its own.
#[derive(Default)]
pub struct Blocks {
    open: Option<Block>,
}

impl Blocks {
    /// The blocks of a finished answer.
    pub fn of(tokens: &[Token]) -> Vec<Block> {
        let closed = |change| match change {
            Change::Close(block) => Some(block),
            _ => None,
        };
        let mut blocks = Blocks::default();
        let mut finished = Vec::new();
        for token in tokens {
            let changes = blocks.push(token.clone());
            finished.extend(changes.into_iter().filter_map(closed));
        }
        finished.extend(blocks.close().into_iter().filter_map(closed));
        finished
    }

    pub fn push(&mut self, Token { reasoning, text, calls, .. }: Token) -> Vec<Change> {
        let mut changes = Vec::new();
        if !reasoning.is_empty() {
            self.append(Block::Reasoning(reasoning), &mut changes);
        }
        if !text.is_empty() {
            self.append(Block::Text(text), &mut changes);
        }
        for call in calls {
            self.append(Block::Call(call), &mut changes);
        }
        changes
    }

    /// Adds `delta` to the open block if it continues that block, and otherwise starts a new one.
    fn append(&mut self, delta: Block, changes: &mut Vec<Change>) {
        match (&mut self.open, &delta) {
            (Some(Block::Reasoning(all)), Block::Reasoning(more)) => all.push_str(more),
            (Some(Block::Text(all)), Block::Text(more)) => all.push_str(more),
            _ => {
                if let Some(previous) = self.open.replace(delta.clone()) {
                    changes.push(Change::Close(previous));
                }
                changes.push(Change::Open(delta.emptied()));
            }
        }
        changes.push(Change::Add(delta));
    }

    /// Ends the answer. An answer without any content gets one empty text block.
    pub fn close(&mut self) -> Vec<Change> {
        let empty = || Block::Text(String::new());
        match self.open.take() {
            Some(last) => vec![Change::Close(last)],
            None => vec![Change::Open(empty()), Change::Close(empty())],
        }
    }
}
