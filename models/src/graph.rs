//! The static graph that an architecture builds once per load, and that every executor walks.
//!
//! A value is a matrix of `f32` with one row per token, and node `i` produces value `i`. The batch (streams,
//! positions, page tables) is an argument of the walk, so the graph is the same for any number of streams.

use std::sync::Arc;

use tallow_kernels::formats::Format;
pub use tallow_kernels::ops::{
    Activation, DISTANCES, Delta, ExpertBiases, ExpertGroups, Gates, MAX_DISTANCE, Routing, ScoreBias, Temperature,
};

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
    /// What turns the file's tensor into this weight.
    pub transform: Transform,
}

impl Weight {
    /// Its size in the format that it runs in.
    pub fn bytes(&self) -> usize {
        self.format.bytes(self.rows * self.cols)
    }
}

/// What is done to a tensor as it is read, in this order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transform {
    /// The stored rows to take.
    pub rows: Option<Arc<[usize]>>,
    /// The stored columns to take.
    pub cols: Option<Arc<[usize]>>,
    /// If set, the rows are this many matrices, one after another, and each is transposed.
    pub transposed: Option<usize>,
    /// In a transposed matrix, the stored column that gives its first row.
    pub first_col: usize,
    /// If set, only every second row is kept, from this one on.
    pub alternate_rows: Option<usize>,
    /// The function that is applied to each value.
    pub map: Map,
}

/// A function of one value.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub enum Map {
    #[default]
    Same,
    PlusOne,
    Times(f32),
    /// `−eˣ`.
    NegativeExp,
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
    /// With M-RoPE, the axis of a [`RopePosition`](tallow_kernels::grid::RopePosition) that each pair follows.
    pub axes: Vec<u8>,
    /// With LongRoPE, what takes the place of `frequencies` in a stream with a long window.
    pub long: Option<LongRope>,
}

/// LongRoPE's second set of frequencies.
#[derive(Clone, Debug, PartialEq)]
pub struct LongRope {
    /// A window is long if it has more tokens than this.
    pub original_window: usize,
    /// As many as the usual ones.
    pub frequencies: Vec<f32>,
}

impl Rope {
    /// A rotation by one position for each token, with one set of frequencies.
    pub fn new(pairing: Pairing, frequencies: Vec<f32>) -> Rope {
        Rope { pairing, frequencies, axes: Vec::new(), long: None }
    }

    /// The frequencies for long windows, which are none without LongRoPE.
    pub fn long_frequencies(&self) -> &[f32] {
        self.long.as_ref().map_or(&[], |long| &long.frequencies)
    }
}

/// Where an attention layer keeps its keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// The pool for layers that keep the keys and values of every token.
    Full,
    /// The pool for layers that keep only those of a sliding window.
    Sliding,
}

impl Pool {
    /// Both, in the order of `as usize`.
    pub const ALL: [Pool; 2] = [Pool::Full, Pool::Sliding];
}

/// The attention layers of one pool, which are all alike.
#[derive(Clone, Debug, PartialEq)]
pub struct Layers {
    /// How many layers store keys and values of their own. A layer that shares another's is not counted.
    pub count: usize,
    /// KV heads in each layer.
    pub heads: usize,
    /// Query heads for each KV head.
    pub group: usize,
    /// Elements in a query or key head.
    pub key_width: usize,
    /// Elements in a value head.
    pub value_width: usize,
    /// Whether a value is the last elements of its key, so that only keys are stored, as in multi-head latent attention.
    pub latent: bool,
    /// The rotation of queries and keys.
    pub rope: Rope,
    /// The most keys that a token sees up to itself, its own included.
    pub sliding_window: Option<usize>,
    /// Whether a token that sees later ones sees only as far ahead as the sliding window reaches back.
    pub window_is_symmetric: bool,
    /// How queries grow with their position, if they do.
    pub temperature: Option<Temperature>,
}

impl Layers {
    /// Full attention with no RoPE, in a pool that has no layer yet.
    pub fn new(heads: usize, group: usize, key_width: usize, value_width: usize) -> Layers {
        Layers {
            count: 0,
            heads,
            group,
            key_width,
            value_width,
            latent: false,
            rope: Rope::new(Pairing::Halves, Vec::new()),
            sliding_window: None,
            window_is_symmetric: false,
            temperature: None,
        }
    }

    /// The pool that they belong in.
    pub fn pool(&self) -> Pool {
        if self.sliding_window.is_some() { Pool::Sliding } else { Pool::Full }
    }

    /// Elements that one layer keeps of a token.
    pub fn row_len(&self) -> usize {
        self.heads * (self.key_width + if self.latent { 0 } else { self.value_width })
    }
}

/// The shape of a stream's KV cache and recurrent state.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cache {
    /// The layers of each pool, indexed by [`Pool`].
    pub pools: [Option<Layers>; 2],
    /// Floats in the state of all recurrent layers.
    pub state_len: usize,
}

impl Cache {
    /// Bytes in a stream's recurrent state.
    pub fn state_bytes(&self) -> usize {
        self.state_len * size_of::<f32>()
    }

    /// Whether some layers store only a latent, which is always f16.
    pub fn is_latent(&self) -> bool {
        self.pools.iter().flatten().any(|layers| layers.latent)
    }

    /// The layers of a pool that an op names.
    pub fn layers(&self, pool: Pool) -> &Layers {
        self.pools[pool as usize].as_ref().expect("an op names only a pool that has layers")
    }
}

/// Which property of a token picks its row of an embedding table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Index {
    /// Its id.
    Token,
    /// Its position.
    Position,
    /// Its token type, which is 1 in the second text of a pair and 0 otherwise.
    Segment,
    /// In a vision encoder, one of the [`PATCH_LOOKUPS`] rows that the image processor names for each patch.
    Patch(usize),
}

/// How many rows of a table of positions a patch can take.
pub const PATCH_LOOKUPS: usize = 4;

/// One coarse operation.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Op {
    /// Each token's row of `table`, times `scale`. In the first node, an image's rows come from the batch instead.
    Embed { table: WeightId, scale: f32, by: Index },
    /// Zeros for text, and for an image's tokens this part of what the encoder gave. Part 0 is their embeddings, and
    /// the others are added to later layers (DeepStack).
    ImagePart { part: usize },
    /// Rows that the executor is given: an encoder's patches, or the hidden states that a [`Head`] takes.
    Input,
    /// `x / sqrt(mean(x²) + epsilon) × weight`, over each `len` columns.
    RmsNorm { x: ValueId, len: usize, weight: Option<WeightId>, epsilon: f32 },
    /// `(x − mean) / sqrt(variance + epsilon) × weight + bias`.
    LayerNorm { x: ValueId, weight: WeightId, bias: WeightId, epsilon: f32 },
    /// `x · weightᵀ + bias`.
    MatMul { x: ValueId, weight: WeightId, bias: Option<WeightId> },
    /// A [`Op::MatMul`] of each of `heads` parts of `x` by its own part of the rows.
    ByHead { x: ValueId, weight: WeightId, heads: usize },
    /// Rotates `q` and the key, stores the key and value in a pool's layer, and attends with scores `scale × q · k`.
    /// Without `kv`, it reads what an earlier node stored. In latent layers, both of `kv` are the key.
    Attention {
        q: ValueId,
        kv: Option<[ValueId; 2]>,
        pool: Pool,
        layer: usize,
        scale: f32,
        bias: Option<ScoreBias<WeightId>>,
    },
    /// SiLU of a causal convolution of each column, by its row of `weight`. `state` is the offset of the earlier inputs
    /// in a stream's recurrent state.
    Convolve { x: ValueId, weight: WeightId, state: usize },
    /// The gated delta rule: see [`Delta`].
    Delta { x: ValueId, forget: ValueId, strength: ValueId, rate: WeightId, bias: WeightId, shape: Delta, state: usize },
    /// The row of the token before, which `state` holds between steps. A stream's first token gets zeros.
    Delay { x: ValueId, state: usize },
    /// `activation(x)`, times `up` if there is one.
    Activate { x: ValueId, activation: Activation, up: Option<ValueId> },
    /// Each token's mixture of `down(activation(gate(x)) × up(x))` over the experts with its best `scores`. Each weight
    /// has the rows of all experts in turn. [`Routing::choose`] explains `biases` and `gains`.
    Experts {
        x: ValueId,
        scores: ValueId,
        gate: WeightId,
        up: WeightId,
        down: WeightId,
        projection_biases: Option<ExpertBiases<WeightId>>,
        activation: Activation,
        routing: Routing,
        biases: Option<WeightId>,
        gains: Option<WeightId>,
    },
    /// `x × by`, times the one value of `weight` if there is one.
    Scale { x: ValueId, by: f32, weight: Option<WeightId> },
    /// `x × gate`, where `gate` has one column.
    Weigh { x: ValueId, gate: ValueId },
    /// `x` times the gain that each token's stream has for this LoRA adapter.
    AdapterGain { x: ValueId, adapter: usize },
    /// `cap × tanh(x / cap)`.
    Cap { x: ValueId, cap: f32 },
    /// `x`, but no less than `min` and no more than `max`.
    Clamp { x: ValueId, min: f32, max: f32 },
    /// `(x − bias) × scale`, where both are vectors with a value for each column.
    Standardize { x: ValueId, bias: WeightId, scale: WeightId },
    /// Cuts a row into groups of `each` columns, and keeps `len` columns of each group, from `first` on.
    Slice { x: ValueId, each: usize, first: usize, len: usize },
    /// Cuts the rows of `a` and `b` into `parts` equal parts, and puts each part of `b` after that of `a`.
    Join { a: ValueId, b: ValueId, parts: usize },
    /// `a + b`.
    Add { a: ValueId, b: ValueId },
    /// `x + table`, where `table` is a vector of all of an encoder's rows.
    AddRows { x: ValueId, table: WeightId },
    /// Makes one row of each `factor` × `factor` square of an encoder's rows, which are a grid with `side` columns:
    /// their mean, or else all of them end to end. It selects, in the sense of [`Op::Select`].
    Merge { x: ValueId, side: usize, factor: usize, mean: bool },
    /// Keeps the rows whose logits are wanted. From the first `Select` on, every node works on those rows alone,
    /// and reads earlier values only through a `Select`.
    Select { x: ValueId },
}

impl Op {
    /// What profiles call it.
    pub fn name(&self) -> &'static str {
        match self {
            Op::Embed { .. } | Op::ImagePart { .. } => "embed",
            Op::Input => "input",
            Op::RmsNorm { .. } => "rms_norm",
            Op::LayerNorm { .. } => "layer_norm",
            Op::MatMul { .. } | Op::ByHead { .. } => "matmul",
            Op::Convolve { .. } => "convolve",
            Op::Delta { .. } => "delta_rule",
            Op::Scale { .. } | Op::Weigh { .. } | Op::AdapterGain { .. } | Op::Cap { .. } => "scale",
            Op::Clamp { .. } | Op::Standardize { .. } => "scale",
            Op::Slice { .. } | Op::Join { .. } | Op::Delay { .. } => "copy",
            Op::Attention { .. } => "attention",
            Op::Activate { .. } => "activate",
            Op::Add { .. } | Op::AddRows { .. } => "add",
            Op::Experts { .. } => "experts",
            Op::Merge { .. } => "merge",
            Op::Select { .. } => "select",
        }
    }

    /// The matrices that it multiplies by, and the fraction of each that one token uses.
    pub fn matrices(&self) -> (Vec<WeightId>, f64) {
        match *self {
            Op::MatMul { weight, .. } | Op::ByHead { weight, .. } => (vec![weight], 1.0),
            Op::Experts { gate, up, down, routing, .. } => {
                (vec![gate, up, down], routing.used as f64 / routing.count as f64)
            }
            _ => (Vec::new(), 0.0),
        }
    }

    /// Every weight that it reads.
    pub fn weights(&self) -> Vec<WeightId> {
        match *self {
            Op::Embed { table, .. } | Op::AddRows { table, .. } => vec![table],
            Op::RmsNorm { weight, .. } | Op::Scale { weight, .. } => weight.into_iter().collect(),
            Op::LayerNorm { weight, bias, .. } => vec![weight, bias],
            Op::MatMul { weight, bias, .. } => std::iter::once(weight).chain(bias).collect(),
            Op::ByHead { weight, .. } | Op::Convolve { weight, .. } => vec![weight],
            Op::Delta { rate, bias, .. } => vec![rate, bias],
            Op::Standardize { bias, scale, .. } => vec![bias, scale],
            Op::Experts { gate, up, down, projection_biases, biases, gains, .. } => {
                let projection_biases = projection_biases.into_iter().flat_map(|of| [of.gate, of.up, of.down]);
                [gate, up, down].into_iter().chain(projection_biases).chain(biases).chain(gains).collect()
            }
            Op::Attention { bias, .. } => bias.map(ScoreBias::into_inner).into_iter().collect(),
            Op::Input | Op::Activate { .. } | Op::Weigh { .. } | Op::Cap { .. } => Vec::new(),
            Op::Slice { .. } | Op::Join { .. } | Op::Add { .. } | Op::Merge { .. } | Op::Select { .. } => Vec::new(),
            Op::AdapterGain { .. } | Op::Clamp { .. } | Op::ImagePart { .. } | Op::Delay { .. } => Vec::new(),
        }
    }

    /// The values that this op reads.
    pub fn inputs(&self) -> Vec<ValueId> {
        self.clone().inputs_mut().into_iter().map(|input| *input).collect()
    }

    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut ValueId> {
        match self {
            Op::Embed { .. } | Op::ImagePart { .. } | Op::Input => vec![],
            Op::RmsNorm { x, .. } | Op::LayerNorm { x, .. } | Op::MatMul { x, .. } => vec![x],
            Op::AddRows { x, .. } | Op::Merge { x, .. } | Op::Select { x } => vec![x],
            Op::Activate { x, up, .. } => std::iter::once(x).chain(up).collect(),
            Op::Add { a, b } | Op::Experts { x: a, scores: b, .. } => vec![a, b],
            Op::ByHead { x, .. } | Op::Convolve { x, .. } | Op::Scale { x, .. } => vec![x],
            Op::AdapterGain { x, .. } | Op::Cap { x, .. } | Op::Slice { x, .. } => vec![x],
            Op::Clamp { x, .. } | Op::Standardize { x, .. } | Op::Delay { x, .. } => vec![x],
            Op::Weigh { x: a, gate: b } | Op::Join { a, b, .. } => vec![a, b],
            Op::Delta { x, forget, strength, .. } => vec![x, forget, strength],
            Op::Attention { q, kv, .. } => std::iter::once(q).chain(kv.iter_mut().flatten()).collect(),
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
    /// The index of its layer. A node before the first layer, or after the last, has none.
    pub layer: Option<usize>,
}

/// The nodes at a graph's end that guess a later token, for multi-token prediction (MTP). They run apart from the rest,
/// with one row for each stream that drafts, and the graph's last node gives their logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    /// Its first node, an [`Op::Input`]. It takes the hidden state from which the stream's last token was picked.
    pub input: ValueId,
    /// The model's own hidden state, in the rows whose logits are wanted. It is the input for a first guess.
    pub model_hidden: ValueId,
    /// The head's own hidden state, which is the input for the guess after.
    pub next_hidden: ValueId,
    /// Whether it has a layer of the KV cache, the last of the full pool. If not, it reads the model's keys.
    pub stores_keys: bool,
}

/// A model's computation, from token ids to logits; or an encoder's, from patches to embeddings.
#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    /// The nodes in running order. The last one before any head gives the logits.
    pub nodes: Vec<Node>,
    /// The weights. Each is listed once, however many nodes use it.
    pub weights: Vec<Weight>,
    /// The shape of the KV cache.
    pub cache: Cache,
    /// In a model that generates, the output of the final norm, from which the logits are made.
    pub hidden: Option<ValueId>,
    /// Its MTP head, if it runs with one.
    pub head: Option<Head>,
}

impl Graph {
    /// The size of the vocabulary: the rows of the token embedding table.
    pub fn vocabulary(&self) -> usize {
        if let Op::Embed { table, .. } = self.nodes[0].op { self.weights[table.0].rows } else { 0 }
    }

    /// How many layers it has.
    pub fn layers(&self) -> usize {
        self.nodes.iter().filter_map(|node| node.layer).max().map_or(0, |last| last + 1)
    }

    /// Whether a token's embedding includes a row for its position. Such a model has no position beyond its context
    /// length, and its cached keys and values cannot be moved to another.
    pub fn learns_positions(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::Embed { by: Index::Position, .. }))
    }

    /// The part of an image's rows that replaces a value's own, if any does.
    pub fn image_part(&self, value: ValueId) -> Option<usize> {
        match self.nodes[value.0].op {
            Op::Embed { .. } if value.0 == 0 => Some(0),
            Op::ImagePart { part } => Some(part),
            _ => None,
        }
    }

    /// How many values it takes for each token of an image.
    pub fn image_width(&self) -> usize {
        let takes_image = |&index: &usize| self.image_part(ValueId(index)).is_some();
        (0..self.nodes.len()).filter(takes_image).map(|index| self.nodes[index].width).sum()
    }

    /// Whether RoPE places an image's tokens on a grid (M-RoPE).
    pub fn has_rope_axes(&self) -> bool {
        self.cache.pools.iter().flatten().any(|layers| !layers.rope.axes.is_empty())
    }

    /// With LongRoPE, the longest window that takes the usual frequencies.
    pub fn long_rope_above(&self) -> Option<usize> {
        self.cache.pools.iter().flatten().find_map(|layers| Some(layers.rope.long.as_ref()?.original_window))
    }

    /// How many values it gives for a token: its logits, or the elements of its embedding.
    pub fn outputs(&self) -> usize {
        self.model_nodes().last().map_or(0, |node| node.width)
    }

    /// The nodes that run in a step, which are all but the head's.
    pub fn model_nodes(&self) -> &[Node] {
        &self.nodes[..self.head.map_or(self.nodes.len(), |head| head.input.0)]
    }

    /// The nodes of its head, if it has one.
    pub fn head_nodes(&self) -> &[Node] {
        &self.nodes[self.model_nodes().len()..]
    }

    /// The bytes of the matrices that one token takes in these nodes. A step of one token waits for just those.
    pub fn bytes_read(&self, nodes: &[Node]) -> f64 {
        let mut bytes = 0.0;
        for (matrices, share) in nodes.iter().map(|node| node.op.matrices()) {
            bytes += share * matrices.iter().map(|id| self.weights[id.0].bytes()).sum::<usize>() as f64;
        }
        bytes
    }

    /// For each weight that is a matrix, how many equal parts its rows make: one for each expert or head that has its
    /// own, and otherwise 1. A vector has `None`.
    pub fn matrix_parts(&self) -> Vec<Option<usize>> {
        let mut parts = vec![None; self.weights.len()];
        for node in &self.nodes {
            match node.op {
                Op::Embed { table: weight, .. } | Op::MatMul { weight, .. } => parts[weight.0] = Some(1),
                Op::ByHead { weight, heads, .. } => parts[weight.0] = Some(heads),
                Op::Experts { gate, up, down, routing, .. } => {
                    for weight in [gate, up, down] {
                        parts[weight.0] = Some(routing.count);
                    }
                }
                _ => {}
            }
        }
        parts
    }

    /// Whether a node that works on selected rows reads the cache.
    pub fn attends_after_selecting(&self) -> bool {
        self.model_nodes()[self.first_selected()..].iter().any(|node| matches!(node.op, Op::Attention { .. }))
    }

    /// The index of the first node that works on selected rows.
    pub fn first_selected(&self) -> usize {
        self.nodes
            .iter()
            .position(|node| matches!(node.op, Op::Select { .. } | Op::Merge { .. }))
            .unwrap_or(self.nodes.len())
    }
}
