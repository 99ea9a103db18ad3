//! Collects a graph's nodes, and what its layers keep of a stream.

mod lora;
mod notes;
mod weights;

use std::collections::{HashMap, HashSet};
use std::path::Path;

pub(crate) use notes::Notes;
pub(crate) use weights::{Bias, Module};

use super::{Config, Name};
use crate::error::{Error, Result, quoted};
use crate::graph::{Activation, Cache, Graph, Layers, Node, Op, Pool, ValueId, Weight};
use crate::quant::Quant;
use crate::source::{Adapter, Tensors, Value};

pub(crate) struct Builder<'a> {
    pub config: Config<'a>,
    /// What the names of a layer's tensors begin with.
    pub layers: Name,
    /// Whether a decoder ends before its output projection.
    pub embeds: bool,
    /// Whether to repeat the mistake of release 0.1.0, which gave YaRN's gain to all of a partly rotated head. Such a
    /// graph is never run: it gives the fingerprint in the slots that that release saved.
    pub as_release_0_1_0: bool,
    path: &'a Path,
    tensors: &'a Tensors,
    adapters: &'a [Adapter],
    quant: Option<Quant>,
    pub notes: &'a mut Notes,
    /// The layer being built and the number of layers. Tensor names are looked up inside it.
    layer: Option<(usize, usize)>,
    used: HashSet<String>,
    nodes: Vec<Node>,
    weights: Vec<Weight>,
    cache: Cache,
    /// The `Select` of each value that has one.
    selected: HashMap<ValueId, ValueId>,
}

impl<'a> Builder<'a> {
    pub fn new(
        config: Config<'a>,
        path: &'a Path,
        tensors: &'a Tensors,
        quant: Option<Quant>,
        notes: &'a mut Notes,
    ) -> Builder<'a> {
        Builder {
            config,
            notes,
            adapters: &[],
            embeds: false,
            as_release_0_1_0: false,
            layers: Name("blk", "model.layers"),
            path,
            tensors,
            quant,
            layer: None,
            used: HashSet::new(),
            nodes: vec![],
            weights: vec![],
            cache: Cache::default(),
            selected: HashMap::new(),
        }
    }

    /// Runs `build` with tensor names taken as those of layer `index` of `count`.
    pub fn in_layer<T>(&mut self, index: usize, count: usize, build: impl FnOnce(&mut Self) -> T) -> T {
        self.layer = Some((index, count));
        let built = build(self);
        self.layer = None;
        built
    }

    /// Keeps a setting for writing GGUF.
    pub fn note(&mut self, name: Name, value: impl Into<Value>) {
        self.notes.settings.insert(name.0.to_owned(), value.into());
    }

    pub fn note_sizes(&mut self, sizes: impl IntoIterator<Item = (Name, usize)>) {
        sizes.into_iter().for_each(|(name, size)| self.note(name, size));
    }

    pub fn push(&mut self, op: Op, width: usize) -> ValueId {
        self.nodes.push(Node { op, width });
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

    /// Keeps the columns `kept` of each of `parts` parts.
    pub fn slice(&mut self, x: ValueId, parts: usize, kept: std::ops::Range<usize>) -> ValueId {
        self.push(Op::Slice { x, each: self.width(x) / parts, first: kept.start, len: kept.len() }, parts * kept.len())
    }

    pub fn join(&mut self, a: ValueId, b: ValueId, parts: usize) -> ValueId {
        self.push(Op::Join { a, b, parts }, self.width(a) + self.width(b))
    }

    /// The rows of `x` whose logits are wanted. From the first call on, no node may read other rows.
    pub fn select(&mut self, x: ValueId) -> ValueId {
        if let Some(&known) = self.selected.get(&x) {
            return known;
        }
        let selected = self.push(Op::Select { x }, self.width(x));
        *self.selected.entry(x).or_insert(selected)
    }

    /// `x` for the rows that nodes work on by now.
    pub fn current(&mut self, x: ValueId) -> ValueId {
        if self.selected.values().any(|first| first.0 <= x.0) || self.selected.is_empty() { x } else { self.select(x) }
    }

    /// Attention in a new layer like `kind`. Without `kv`, it reads the last such layer's.
    pub fn attend(&mut self, kind: &Layers, q: ValueId, kv: Option<[ValueId; 2]>, scale: f32) -> Result<ValueId> {
        let pool = if kind.sliding_window.is_some() { Pool::Sliding } else { Pool::Full };
        let layers = self.cache.pools[pool as usize].get_or_insert(Layers { count: 0, ..kind.clone() });
        layers.count += usize::from(kv.is_some());
        if layers.count == 0 || *layers != (Layers { count: layers.count, ..kind.clone() }) {
            return Err(self.config.corrupt("a layer has no keys to share, or other heads than the rest of its kind"));
        }
        let op = Op::Attention { q, kv, pool, layer: layers.count - 1, scale };
        Ok(self.push(op, kind.heads * kind.group * kind.value_width))
    }

    /// Lets the next layer's keys and values take the place of the last's.
    pub fn forget_keys(&mut self) {
        self.cache = Cache::default();
    }

    /// The place of `len` more floats in a stream's state.
    pub fn state(&mut self, len: usize) -> usize {
        self.cache.state_len += len;
        self.cache.state_len - len
    }

    /// Fails if a tensor is left over: running without it would give wrong answers and no sign of them.
    pub fn finish(self) -> Result<Graph> {
        // Some checkpoints store rotary frequencies, SigLIP's own head or layers that draft tokens, and transformers ignores them too.
        let spare = |name: &str| {
            name.ends_with(".rotary_emb.inv_freq") || ["head.", "mtp."].iter().any(|start| name.starts_with(start))
        };
        let needed = |name: &&str| !self.used.contains(*name) && !spare(name);
        if let Some(name) = self.tensors.names().find(needed) {
            if let Some((adapter, own)) =
                self.adapters.iter().find_map(|one| Some((one, name.strip_prefix(&one.prefix)?)))
            {
                return Err(adapter.mismatch(format_args!("there is no place for its tensor {}", quoted(own))));
            }
            let what = format_args!("tensor {} in a {} model of its size", quoted(name), self.config.architecture);
            return Err(Error::unsupported(self.path, what, "Check that its settings and weights belong together."));
        }
        Ok(Graph { nodes: self.nodes, weights: self.weights, cache: self.cache })
    }
}
