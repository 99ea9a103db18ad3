//! Collects a graph's nodes and weights, and the shape of its KV cache and recurrent state.

mod head;
mod lora;
mod record;
mod stacks;
mod weights;

use std::collections::{HashMap, HashSet};
use std::path::Path;

pub(crate) use head::{HEAD_PREFIX, Target};
pub(crate) use record::{BuildRecord, GgufTensor, whole_shape};
pub(crate) use stacks::Interleaved;
pub(crate) use weights::{Bias, Module};

use super::{Config, Name};
use crate::error::{Error, Result, quoted};
use crate::graph::{Activation, Cache, Graph, Layers, Node, Op, ScoreBias, ValueId, Weight, WeightId};
use crate::quant::Quant;
use crate::source::{Adapter, Tensors, Value};

#[derive(Clone, Copy)]
struct CurrentLayer {
    index: usize,
    /// The number in its tensors' names in transformers' files.
    transformers_index: usize,
    /// The number of layers in the model.
    count: usize,
}

pub(crate) struct Builder<'a> {
    pub config: Config<'a>,
    /// What the names of a layer's tensors begin with.
    pub layer_prefix: Name,
    /// Whether this is an embedding model, whose decoder ends before the output projection.
    pub is_embedder: bool,
    /// Whether to repeat the mistake of release 0.1.0, which gave YaRN's gain to all of a partly rotated head. Such a
    /// graph is never run: it gives the fingerprint in the slots that that release saved.
    pub as_release_0_1_0: bool,
    /// Whether the adapters keep the scales that they are loaded with, and take no gain from each stream. Such a graph
    /// is never run either: it gives the model's fingerprint.
    pub fixes_adapters: bool,
    /// See [`Graph::hidden`].
    pub hidden: Option<ValueId>,
    path: &'a Path,
    tensors: &'a Tensors,
    adapters: &'a [Adapter],
    quant: Option<Quant>,
    pub record: &'a mut BuildRecord,
    /// The layer being built. Tensor names are looked up inside it.
    layer: Option<CurrentLayer>,
    /// The names of the tensors that the graph uses, or that may be left unused.
    used: HashSet<String>,
    nodes: Vec<Node>,
    weights: Vec<Weight>,
    cache: Cache,
    keeps_cache: bool,
    /// The `Select` of each value that has one.
    selected: HashMap<ValueId, ValueId>,
    /// While a head is added to a model's graph, the number of weights that are the model's.
    model_weights: Option<usize>,
}

impl<'a> Builder<'a> {
    pub fn new(
        config: Config<'a>,
        path: &'a Path,
        tensors: &'a Tensors,
        quant: Option<Quant>,
        record: &'a mut BuildRecord,
    ) -> Builder<'a> {
        Builder {
            config,
            record,
            adapters: &[],
            hidden: None,
            is_embedder: false,
            as_release_0_1_0: false,
            fixes_adapters: false,
            layer_prefix: Name("blk", "model.layers"),
            path,
            tensors,
            quant,
            layer: None,
            used: HashSet::new(),
            nodes: vec![],
            weights: vec![],
            cache: Cache::default(),
            keeps_cache: true,
            selected: HashMap::new(),
            model_weights: None,
        }
    }

    /// Runs `build` with tensor names taken as those of layer `index` of `count`.
    pub fn in_layer<T>(&mut self, index: usize, count: usize, build: impl FnOnce(&mut Self) -> T) -> T {
        self.in_renumbered_layer(index, index, count, build)
    }

    /// Like [`Builder::in_layer`], for a layer that has another number in transformers' files than in GGUF.
    pub fn in_renumbered_layer<T>(
        &mut self,
        index: usize,
        transformers_index: usize,
        count: usize,
        build: impl FnOnce(&mut Self) -> T,
    ) -> T {
        self.layer = Some(CurrentLayer { index, transformers_index, count });
        let built = build(self);
        self.layer = None;
        built
    }

    /// Records a setting, so that a conversion can write it to GGUF.
    pub fn record_setting(&mut self, name: Name, value: impl Into<Value>) {
        self.record.settings.insert(name.gguf().to_owned(), value.into());
    }

    pub fn record_sizes(&mut self, sizes: impl IntoIterator<Item = (Name, usize)>) {
        for (name, size) in sizes {
            self.record_setting(name, size);
        }
    }

    pub fn push(&mut self, op: Op, width: usize) -> ValueId {
        self.nodes.push(Node { op, width, layer: self.layer.map(|layer| layer.index) });
        ValueId(self.nodes.len() - 1)
    }

    pub fn width(&self, value: ValueId) -> usize {
        self.nodes[value.0].width
    }

    pub fn add(&mut self, a: ValueId, b: ValueId) -> ValueId {
        self.push(Op::Add { a, b }, self.width(a))
    }

    pub fn scale(&mut self, x: ValueId, by: f32) -> ValueId {
        self.push(Op::Scale { x, by, weight: None }, self.width(x))
    }

    /// `activation(x) × up`.
    pub fn gate(&mut self, activation: Activation, x: ValueId, up: ValueId) -> ValueId {
        self.push(Op::Activate { x, activation, up: Some(up) }, self.width(x))
    }

    /// Cuts each row of `x` into `parts` equal parts, such as heads, and keeps the columns `kept` of each.
    pub fn slice(&mut self, x: ValueId, parts: usize, kept: std::ops::Range<usize>) -> ValueId {
        let op = Op::Slice { x, each: self.width(x) / parts, first: kept.start, len: kept.len() };
        self.push(op, parts * kept.len())
    }

    /// Cuts each row of `a` and of `b` into `parts` equal parts, and puts each part of `b` after that of `a`.
    pub fn join(&mut self, a: ValueId, b: ValueId, parts: usize) -> ValueId {
        self.push(Op::Join { a, b, parts }, self.width(a) + self.width(b))
    }

    /// The rows of `x` whose logits are wanted. From the first call on, no node may read other rows.
    pub fn select(&mut self, x: ValueId) -> ValueId {
        if let Some(&known) = self.selected.get(&x) {
            return known;
        }
        let selected = self.push(Op::Select { x }, self.width(x));
        self.selected.insert(x, selected);
        selected
    }

    /// `x` with the rows that nodes work on at this point of the graph. Once the graph has a `Select`, a value from
    /// before it must be selected too.
    pub fn select_if_needed(&mut self, x: ValueId) -> ValueId {
        let first_select = self.selected.values().map(|select| select.0).min();
        if first_select.is_some_and(|first| x.0 < first) { self.select(x) } else { x }
    }

    /// Attention in a layer with the shape of `kind`. With `kv`, the layer is added to its pool of the KV cache.
    /// Without, it shares the keys and values of the pool's last layer.
    pub fn attend(&mut self, kind: &Layers, q: ValueId, kv: Option<[ValueId; 2]>, scale: f32) -> Result<ValueId> {
        self.attend_with_bias(kind, q, kv, scale, None)
    }

    /// Like [`Builder::attend`], with sinks or a relative position bias.
    pub fn attend_with_bias(
        &mut self,
        kind: &Layers,
        q: ValueId,
        kv: Option<[ValueId; 2]>,
        scale: f32,
        bias: Option<ScoreBias<WeightId>>,
    ) -> Result<ValueId> {
        let pool = kind.pool();
        let layers = self.cache.pools[pool as usize].get_or_insert(Layers { count: 0, ..kind.clone() });
        if kv.is_some() {
            layers.count = if self.keeps_cache { layers.count + 1 } else { 1 };
        }
        let matches_pool = *layers == Layers { count: layers.count, ..kind.clone() };
        if layers.count == 0 || !matches_pool {
            return Err(self.config.corrupt("a layer has no keys to share, or other heads than the rest of its kind"));
        }
        let op = Op::Attention { q, kv, pool, layer: layers.count - 1, scale, bias };
        Ok(self.push(op, kind.heads * kind.group * kind.value_width))
    }

    /// Lets each layer's keys and values overwrite those of the layer before. An encoder gets its whole input in one step,
    /// so each pool of its KV cache needs only one layer.
    pub fn keep_no_cache(&mut self) {
        self.keeps_cache = false;
    }

    /// Adds `len` floats to a stream's recurrent state, and returns their offset in it.
    pub fn reserve_state(&mut self, len: usize) -> usize {
        let offset = self.cache.state_len;
        self.cache.state_len += len;
        offset
    }

    /// Fails if a tensor is left over: running without it would give wrong answers and no sign of them.
    pub fn finish(self) -> Result<Graph> {
        let left_over = self.tensors.names().find(|name| !self.used.contains(*name) && !is_ignorable(name));
        if let Some(name) = left_over {
            for adapter in self.adapters {
                if let Some(name) = name.strip_prefix(&adapter.prefix) {
                    return Err(adapter.mismatch(format_args!("there is no place for its tensor {}", quoted(name))));
                }
            }
            let what = format_args!("tensor {} in a {} model of its size", quoted(name), self.config.architecture);
            return Err(Error::unsupported(self.path, what, "Check that its settings and weights belong together."));
        }
        Ok(Graph { nodes: self.nodes, weights: self.weights, cache: self.cache, hidden: self.hidden, head: None })
    }
}

/// Some checkpoints store RoPE's frequencies or SigLIP's own head, which transformers ignores too. An MTP head is built
/// apart from its model.
fn is_ignorable(tensor: &str) -> bool {
    tensor.ends_with(".rotary_emb.inv_freq") || tensor.starts_with("head.") || tensor.starts_with("mtp.")
}
