//! The static graph that an architecture builds once per load, and that every executor walks.
//!
//! A value is a matrix of `f32` with one row per token, and node `i` produces value `i`. The batch (streams,
//! positions, page tables) is an argument of the walk, so the graph is the same for any number of streams.

use tallow_kernels::formats::Format;

/// The output of the node with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueId(pub usize);

/// An index into [`Graph::weights`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightId(pub usize);

/// A tensor of the model's files, as the executor will get it. A vector is one row of [`Format::F32`].
#[derive(Clone, Debug, PartialEq)]
pub struct Weight {
    /// The name in the model's files.
    pub name: String,
    /// Outputs of a matrix.
    pub rows: usize,
    /// Inputs of a matrix: whole blocks of `format`.
    pub cols: usize,
    /// The format that it runs in, which differs from the file's when it is quantized on load.
    pub format: Format,
}

/// Which elements of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2i` with `2i + 1`.
    Adjacent,
    /// `i` with `i + pairs`.
    Halves,
}

/// Rotary position embedding over the first `2 × frequencies.len()` elements of each head.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Which elements form a pair.
    pub pairing: Pairing,
    /// Radians per position of each pair, with any scaling applied.
    pub frequencies: Vec<f32>,
}

/// What the attention layers keep of each token.
#[derive(Clone, Debug, PartialEq)]
pub struct Cache {
    /// Attention layers.
    pub layers: usize,
    /// Key and value heads in each layer.
    pub heads: usize,
    /// Elements in a query or key head.
    pub key_width: usize,
    /// Elements in a value head.
    pub value_width: usize,
    /// The rotation of queries and keys.
    pub rope: Rope,
}

/// One coarse operation.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Op {
    /// Each token's row of `table`.
    Embed { table: WeightId },
    /// `x / sqrt(mean(x²) + epsilon) × weight`.
    RmsNorm { x: ValueId, weight: WeightId, epsilon: f32 },
    /// `x · weightᵀ + bias`.
    MatMul { x: ValueId, weight: WeightId, bias: Option<WeightId> },
    /// Rotates `q` and `k`, stores `k` and `v` in cache layer `layer`, and attends causally with scores
    /// `scale × q · k`. With a `span`, a token sees only that many keys, its own included.
    Attention { q: ValueId, k: ValueId, v: ValueId, layer: usize, scale: f32, span: Option<usize> },
    /// `silu(gate) × up`.
    SwiGlu { gate: ValueId, up: ValueId },
    /// `a + b`.
    Add { a: ValueId, b: ValueId },
    /// Keeps the rows whose logits are wanted. From the first `Select` on, every node works on those rows alone,
    /// and reads earlier values only through a `Select`.
    Select { x: ValueId },
}

impl Op {
    /// The values that this op reads.
    pub fn inputs(&self) -> Vec<ValueId> {
        match *self {
            Op::Embed { .. } => vec![],
            Op::RmsNorm { x, .. } | Op::MatMul { x, .. } | Op::Select { x } => vec![x],
            Op::SwiGlu { gate: a, up: b } | Op::Add { a, b } => vec![a, b],
            Op::Attention { q, k, v, .. } => vec![q, k, v],
        }
    }
}

/// An op and the shape of its output.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// Elements in each output row.
    pub width: usize,
}

/// A model's computation, from token ids to logits.
#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    /// In running order. The last one gives the logits.
    pub nodes: Vec<Node>,
    /// Each listed once, however many nodes use it.
    pub weights: Vec<Weight>,
    /// The shape of the KV cache.
    pub cache: Cache,
}

impl Graph {
    /// Logits per token.
    pub fn vocabulary(&self) -> usize {
        self.nodes.last().map_or(0, |node| node.width)
    }

    /// The index of the first node that works on selected rows.
    pub fn first_selected(&self) -> usize {
        self.nodes.iter().position(|node| matches!(node.op, Op::Select { .. })).unwrap_or(self.nodes.len())
    }
}
