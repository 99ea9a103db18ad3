//! Collects a graph's nodes, and checks each weight against the model's files as it is asked for.

mod lora;

use std::collections::HashSet;
use std::path::Path;

use tallow_kernels::formats::Format;

use super::{Config, Name};
use crate::convert::Notes;
use crate::error::{Error, Result, quoted};
use crate::graph::{Cache, Graph, Node, Op, Transform, ValueId, Weight, WeightId};
use crate::quant::{Quant, Role};
use crate::source::{Adapter, Tensor, Tensors, Value};

/// Whether a projection's bias must be in the files. One that is there is always used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bias {
    Required,
    Optional,
}

pub(crate) struct Builder<'a> {
    pub config: Config<'a>,
    /// What the names of a layer's tensors begin with.
    pub layers: Name,
    path: &'a Path,
    tensors: &'a Tensors,
    adapters: &'a [Adapter],
    /// The width of the heads of Q and K, if GGUF has their rows in another order than transformers.
    pub reordered_heads: Option<usize>,
    quant: Option<Quant>,
    pub notes: &'a mut Notes,
    /// The layer being built and the number of layers. Tensor names are looked up inside it.
    layer: Option<(usize, usize)>,
    used: HashSet<String>,
    nodes: Vec<Node>,
    weights: Vec<Weight>,
}

impl<'a> Builder<'a> {
    pub fn new(
        config: Config<'a>,
        path: &'a Path,
        tensors: &'a Tensors,
        quant: Option<Quant>,
        notes: &'a mut Notes,
    ) -> Builder<'a> {
        let layers = Name("blk", "model.layers");
        Builder {
            config,
            notes,
            adapters: &[],
            reordered_heads: None,
            layers,
            path,
            tensors,
            quant,
            layer: None,
            used: HashSet::new(),
            nodes: vec![],
            weights: vec![],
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

    pub fn push(&mut self, op: Op, width: usize) -> ValueId {
        self.nodes.push(Node { op, width });
        ValueId(self.nodes.len() - 1)
    }

    pub fn width(&self, value: ValueId) -> usize {
        self.nodes[value.0].width
    }

    /// The shape of a module's `weight` or `bias`, if the files have it.
    pub fn shape(&self, module: Name, part: &str) -> Option<&'a [usize]> {
        self.tensors.get(&self.name(module, part)).map(|tensor| &tensor.shape[..])
    }

    pub fn matrix(&mut self, module: Name, role: Role, rows: usize, cols: usize) -> Result<WeightId> {
        self.stored_as(module, &[rows, cols], role, Transform::None)
    }

    /// A matrix whose tensor has this shape. All axes but the first make one.
    pub fn stored_as(&mut self, module: Name, shape: &[usize], role: Role, transform: Transform) -> Result<WeightId> {
        let (name, tensor) = self.take(module, "weight", shape)?;
        let (outer, inner) = (shape[0], shape[1..].iter().product());
        let (rows, cols, own) = match transform {
            // Its blocks would have to be made anew.
            Transform::Transpose if tensor.format.block_len() > 1 => (inner, outer, Format::F16),
            Transform::Transpose => (inner, outer, tensor.format),
            _ => (outer, inner, tensor.format),
        };
        let format = self.format(own, role, cols);
        Ok(self.add(Weight { name, rows, cols, format, transform }))
    }

    /// The matrices of several experts as one: `[experts, rows, cols]`.
    pub fn stacked(&mut self, module: Name, role: Role, shape @ [count, rows, cols]: [usize; 3]) -> Result<WeightId> {
        let (name, tensor) = self.take(module, "weight", &shape)?;
        let format = self.format(tensor.format, role, cols);
        Ok(self.add(Weight { name, rows: count * rows, cols, format, transform: Transform::None }))
    }

    fn format(&self, own: Format, role: Role, cols: usize) -> Format {
        let (layer, layers) = self.layer.unwrap_or((0, 1));
        self.quant.map_or(own, |quant| quant.format(role, cols, layer, layers))
    }

    pub fn vector(&mut self, module: Name, part: &str, len: usize) -> Result<WeightId> {
        self.floats(module, part, &[len], Transform::None)
    }

    /// A table as one vector.
    pub fn table(&mut self, module: Name, rows: usize, cols: usize) -> Result<WeightId> {
        self.floats(module, "weight", &[rows, cols], Transform::None)
    }

    fn floats(&mut self, module: Name, part: &str, shape: &[usize], transform: Transform) -> Result<WeightId> {
        let (name, _) = self.take(module, part, shape)?;
        Ok(self.add(Weight { name, rows: 1, cols: shape.iter().product(), format: Format::F32, transform }))
    }

    /// Reads a small vector that shapes the graph itself.
    pub fn constants(&mut self, module: Name, len: usize) -> Result<Vec<f32>> {
        self.take(module, "weight", &[len])?.1.values(0..len)
    }

    /// With `from_one`, transformers stores the weight less one. GGUF never does.
    pub fn rms_norm(&mut self, module: Name, x: ValueId, len: usize, epsilon: f32, from_one: bool) -> Result<ValueId> {
        let transform = if from_one && !self.config.is_gguf { Transform::PlusOne } else { Transform::None };
        let weight = self.floats(module, "weight", &[len], transform)?;
        Ok(self.push(Op::RmsNorm { x, weight, epsilon }, self.width(x)))
    }

    pub fn linear(&mut self, module: Name, role: Role, bias: Bias, x: ValueId, width: usize) -> Result<ValueId> {
        let weight = self.matrix(module, role, width, self.width(x))?;
        self.project(module, weight, bias, x, width)
    }

    /// Like [`Builder::linear`], with a weight that was taken already.
    pub fn project(&mut self, module: Name, weight: WeightId, bias: Bias, x: ValueId, width: usize) -> Result<ValueId> {
        let has_bias = bias == Bias::Required || self.shape(module, "bias").is_some();
        let bias = has_bias.then(|| self.vector(module, "bias", width)).transpose()?;
        let out = self.push(Op::MatMul { x, weight, bias }, width);
        self.adapters.iter().try_fold(out, |out, adapter| self.adapt(adapter, module, x, out))
    }

    /// Lets the files hold a weight that the graph has no use for.
    pub fn skip(&mut self, module: Name) {
        self.used.insert(self.name(module, "weight"));
    }

    /// Fails if a tensor is left over: running without it would give wrong answers and no sign of them.
    pub fn finish(self, cache: Cache) -> Result<Graph> {
        // Some checkpoints store rotary frequencies or SigLIP's own head, which transformers ignores too.
        let spare = |name: &str| name.ends_with(".rotary_emb.inv_freq") || name.starts_with("head.");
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
        Ok(Graph { nodes: self.nodes, weights: self.weights, cache })
    }

    fn name(&self, module: Name, part: &str) -> String {
        format!("{}.{part}", self.module(module, self.config.is_gguf))
    }

    /// The width of a module's heads, if GGUF has their rows in another order than transformers.
    fn reordered_heads(&self, module: Name) -> Option<usize> {
        self.reordered_heads.filter(|_| matches!(module.0, "attn_q" | "attn_k"))
    }

    fn module(&self, module: Name, is_gguf: bool) -> String {
        let (layers, module) = if is_gguf { (self.layers.0, module.0) } else { (self.layers.1, module.1) };
        self.layer.map_or(module.to_owned(), |(layer, _)| format!("{layers}.{layer}.{module}"))
    }

    fn take(&mut self, module: Name, part: &str, shape: &[usize]) -> Result<(String, &'a Tensor)> {
        let name = self.name(module, part);
        let missing = || Error::corrupt(self.path, format_args!("tensor {name} is missing"));
        let tensor = self.tensors.get(&name).ok_or_else(missing)?;
        if tensor.shape != shape {
            let cause = format_args!("tensor {name} has shape {:?}, but its settings call for {shape:?}", tensor.shape);
            return Err(Error::corrupt(self.path, cause));
        }
        self.used.insert(name.clone());
        let heads = self.reordered_heads(module);
        self.notes.names.insert(name.clone(), (format!("{}.{part}", self.module(module, true)), heads));
        Ok((name, tensor))
    }

    fn add(&mut self, weight: Weight) -> WeightId {
        self.weights.push(weight);
        WeightId(self.weights.len() - 1)
    }
}
