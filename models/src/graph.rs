//! The static graph that an architecture builds once per load, and that every executor walks.
//!
//! A value is a matrix of `f32` with one row per token, and node `i` produces value `i`. The batch (streams,
//! positions, page tables) is an argument of the walk, so the graph is the same for any number of streams.

pub use tallow_kernels::cpu::Activation;
pub use tallow_kernels::cpu::matmul::Routing;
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
    /// How it comes of the file's tensor.
    pub transform: Transform,
}

/// What is done to a tensor as it is read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transform {
    /// Nothing.
    None,
    /// One is added to each value.
    PlusOne,
    /// The file has a row for each input.
    Transpose,
    /// Each value is multiplied, and the rows of each head may change from one [`Pairing`] to the other.
    Scale {
        /// The factor.
        by: f32,
        /// A head's width, and the pairing that its rows are to have.
        to: Option<(usize, Pairing)>,
    },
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
    /// The rotations of queries and keys.
    pub ropes: Vec<Rope>,
    /// For each layer, its index into `ropes`.
    pub rope_of: Vec<usize>,
}

/// One coarse operation.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Op {
    /// Each token's row of `table`, times `scale`. The batch itself brings the rows of an image's tokens.
    Embed { table: WeightId, scale: f32 },
    /// An encoder's input: a row for each patch.
    Input,
    /// `x / sqrt(mean(x²) + epsilon) × weight`, over each part of a row that is as long as `weight`.
    RmsNorm { x: ValueId, weight: WeightId, epsilon: f32 },
    /// `(x − mean) / sqrt(variance + epsilon) × weight + bias`.
    LayerNorm { x: ValueId, weight: WeightId, bias: WeightId, epsilon: f32 },
    /// `x · weightᵀ + bias`.
    MatMul { x: ValueId, weight: WeightId, bias: Option<WeightId> },
    /// Rotates `q` and `k`, stores `k` and `v` in cache layer `layer`, and attends with scores
    /// `scale × q · k`. With a `span`, a token sees only that many keys, its own included.
    Attention { q: ValueId, k: ValueId, v: ValueId, layer: usize, scale: f32, span: Option<usize> },
    /// `activation(x)`, times `up` if there is one.
    Activate { x: ValueId, activation: Activation, up: Option<ValueId> },
    /// Each token's mixture of `down(activation(gate(x)) × up(x))` over the experts with its best `scores`. Each weight
    /// has the rows of all experts in turn.
    Experts {
        x: ValueId,
        scores: ValueId,
        gate: WeightId,
        up: WeightId,
        down: WeightId,
        activation: Activation,
        routing: Routing,
    },
    /// `a + b`.
    Add { a: ValueId, b: ValueId },
    /// `x + table`, where `table` is a vector of all of an encoder's rows.
    AddRows { x: ValueId, table: WeightId },
    /// Makes one row of each `factor` × `factor` square of an encoder's grid of rows: their mean, or else all of them
    /// end to end. It selects, in the sense of [`Op::Select`].
    Merge { x: ValueId, side: usize, factor: usize, mean: bool },
    /// Keeps the rows whose logits are wanted. From the first `Select` on, every node works on those rows alone,
    /// and reads earlier values only through a `Select`.
    Select { x: ValueId },
}

impl Op {
    /// What profiles call it.
    pub fn name(&self) -> &'static str {
        match self {
            Op::Embed { .. } => "embed",
            Op::Input => "input",
            Op::RmsNorm { .. } => "rms_norm",
            Op::LayerNorm { .. } => "layer_norm",
            Op::MatMul { .. } => "matmul",
            Op::Attention { .. } => "attention",
            Op::Activate { .. } => "activate",
            Op::Add { .. } | Op::AddRows { .. } => "add",
            Op::Experts { .. } => "experts",
            Op::Merge { .. } => "merge",
            Op::Select { .. } => "select",
        }
    }

    /// The matrices that it multiplies by, and the part of each that one token takes.
    pub fn matrices(&self) -> (Vec<WeightId>, f64) {
        match *self {
            Op::MatMul { weight, .. } => (vec![weight], 1.0),
            Op::Experts { gate, up, down, routing, .. } => {
                (vec![gate, up, down], routing.used as f64 / routing.count as f64)
            }
            _ => (Vec::new(), 0.0),
        }
    }

    /// The values that this op reads.
    pub fn inputs(&self) -> Vec<ValueId> {
        match *self {
            Op::Embed { .. } | Op::Input => vec![],
            Op::RmsNorm { x, .. } | Op::LayerNorm { x, .. } | Op::MatMul { x, .. } => vec![x],
            Op::AddRows { x, .. } | Op::Merge { x, .. } | Op::Select { x } => vec![x],
            Op::Activate { x, up, .. } => std::iter::once(x).chain(up).collect(),
            Op::Add { a, b } | Op::Experts { x: a, scores: b, .. } => vec![a, b],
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

/// A model's computation, from token ids to logits; or an encoder's, from patches to embeddings.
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

    /// Query heads for each KV head.
    pub fn group(&self) -> usize {
        let mixed = self.nodes.iter().find(|node| matches!(node.op, Op::Attention { .. }));
        mixed.map_or(1, |node| node.width / (self.cache.heads * self.cache.value_width))
    }

    /// The index of the first node that works on selected rows.
    pub fn first_selected(&self) -> usize {
        self.nodes
            .iter()
            .position(|node| matches!(node.op, Op::Select { .. } | Op::Merge { .. }))
            .unwrap_or(self.nodes.len())
    }
}
