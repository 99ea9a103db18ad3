//! Adding an MTP head to the graph of the model that it drafts for.
//!
//! The head may come from other files than the model, so its weights' names get a prefix.

use super::{Builder, Name};
use crate::error::{Error, Result};
use crate::graph::{Graph, Head, Layers, Node, Op, Pool, ValueId, Weight, WeightId};

/// What the names of a head's weights begin with, in the graph.
pub(crate) const HEAD_PREFIX: &str = "head:";

/// Where the output matrix is costly, a head guesses among this many tokens. A BPE or SentencePiece vocabulary is in
/// the order in which it was learned, so its first tokens are about the commonest.
const COMMON_TOKENS: usize = 1 << 16;
/// The share of a step's weights from which an output matrix counts as costly.
const COSTLY_SHARE: f64 = 0.1;

/// The model that a head is to draft for.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub name: &'a str,
    pub graph: &'a Graph,
    /// The output of its final norm.
    pub hidden: ValueId,
}

impl Target<'_> {
    pub fn width(&self) -> usize {
        self.graph.nodes[self.hidden.0].width
    }

    /// Its output matrix, which the node after the final norm multiplies by.
    pub fn output(&self) -> WeightId {
        self.graph.nodes[self.hidden.0 + 1].op.matrices().0[0]
    }
}

impl Builder<'_> {
    /// Starts from the target's whole graph, and returns its hidden state.
    pub fn start_from(&mut self, target: Target) -> ValueId {
        self.nodes = target.graph.nodes.clone();
        self.weights = target.graph.weights.clone();
        self.cache = target.graph.cache.clone();
        self.model_weights = Some(self.weights.len());
        target.hidden
    }

    /// Like [`Builder::start_from`], for a head that keeps keys of its own for every token. The target's last layer
    /// then runs for all rows, and `store_keys` gets their hidden state before any rows are selected.
    pub fn start_with_every_row(
        &mut self,
        target: Target,
        store_keys: impl FnOnce(&mut Self, ValueId) -> Result<()>,
    ) -> Result<ValueId> {
        self.start_from(target);
        let (to_hidden, after_hidden) = target.graph.nodes.split_at(target.hidden.0 + 1);
        self.nodes.clear();
        // For each of the target's values, what it is in the new graph.
        let mut moved = Vec::new();
        self.copy_without_selects(to_hidden, &mut moved);
        let all_rows = moved[target.hidden.0];
        store_keys(self, all_rows)?;
        // What follows the attention that stored them is of no use.
        let stored = self.nodes.iter().rposition(|node| matches!(node.op, Op::Attention { .. }));
        self.nodes.truncate(stored.expect("it has stored keys") + 1);
        self.nodes[all_rows.0..].iter_mut().for_each(|node| node.layer = None);

        let hidden = self.push(Op::Select { x: all_rows }, target.width());
        moved[target.hidden.0] = hidden;
        self.copy_without_selects(after_hidden, &mut moved);
        Ok(hidden)
    }

    fn copy_without_selects(&mut self, nodes: &[Node], moved: &mut Vec<ValueId>) {
        for mut node in nodes.iter().cloned() {
            for input in node.op.inputs_mut() {
                *input = moved[input.0];
            }
            if let Op::Select { x } = node.op {
                moved.push(x);
            } else {
                moved.push(ValueId(self.nodes.len()));
                self.nodes.push(node);
            }
        }
    }

    /// Has the next layer that stores keys in a pool write those of the pool's last layer again.
    pub fn reopen_last_layer(&mut self, pool: Pool) {
        self.cache.pools[pool as usize].iter_mut().for_each(|layers| layers.count -= 1);
    }

    /// Each token's embedding in the target.
    pub fn embed_as(&mut self, target: Target) -> ValueId {
        self.push(target.graph.nodes[0].op.clone(), target.width())
    }

    /// A head may use one of its weights in two places.
    pub(super) fn known_head_weight(&self, weight: &Weight) -> Option<WeightId> {
        (self.model_weights?..self.weights.len()).find(|&index| self.weights[index] == *weight).map(WeightId)
    }

    /// The error for a head that is another model's. `difference` completes "it has".
    pub fn mismatch(&self, target: Target, difference: impl std::fmt::Display) -> Error {
        let path = self.path.display();
        Error::Unsupported(format!(
            "{path} cannot draft for {}: it has {difference}. Use the drafter that was published with the model.",
            target.name
        ))
    }

    /// Fails unless the head is for hidden states as wide as the target's, and for as many tokens.
    pub fn check_sizes(&self, target: Target, width: usize, table: Name) -> Result<()> {
        if width != target.width() {
            return Err(self.mismatch(target, format_args!("hidden states of {width}, not {}", target.width())));
        }
        match self.stored_rows(table) {
            Some(tokens) if tokens != target.graph.vocabulary() => {
                Err(self.mismatch(target, format_args!("{tokens} tokens, not {}", target.graph.vocabulary())))
            }
            _ => Ok(()),
        }
    }

    /// The target's layers that a head's layers of this `kind` can join or read.
    pub fn layers_like<'t>(&self, target: Target<'t>, kind: &Layers) -> Result<&'t Layers> {
        let heads = |layers: &Layers| [layers.heads, layers.key_width, layers.value_width];
        let of_model = target.graph.cache.pools[kind.pool() as usize].as_ref();
        let fitting = of_model.filter(|layers| heads(layers) == heads(kind) && layers.group >= kind.group);
        fitting.ok_or_else(|| self.mismatch(target, "other attention heads"))
    }

    /// Ends the head with its logits, which are `x` times the `output` matrix.
    pub fn finish_head(mut self, target: Target, head: Head, x: ValueId, mut output: WeightId) -> Graph {
        let model_weights = self.model_weights.expect("it has started from a model");
        for weight in &mut self.weights[model_weights..] {
            weight.name.insert_str(0, HEAD_PREFIX);
        }
        let whole = &self.weights[output.0];
        let is_costly = whole.bytes() as f64 > COSTLY_SHARE * target.graph.bytes_read(&target.graph.nodes);
        if is_costly && whole.rows > COMMON_TOKENS {
            output = self.add_weight(Weight { rows: COMMON_TOKENS, ..whole.clone() });
        }
        self.push(Op::MatMul { x, weight: output, bias: None }, self.weights[output.0].rows);
        // Where a model is split, the head goes with its output.
        self.nodes[head.input.0..].iter_mut().for_each(|node| node.layer = None);
        Graph {
            nodes: self.nodes,
            weights: self.weights,
            cache: self.cache,
            hidden: Some(head.model_hidden),
            head: Some(head),
        }
    }
}
