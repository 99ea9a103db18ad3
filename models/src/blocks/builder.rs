//! Collects a graph's nodes, and checks each weight against the model's files as it is asked for.

use std::collections::HashSet;
use std::path::Path;

use tallow_kernels::formats::Format;

use super::{Config, Name};
use crate::error::{Error, Result, quoted};
use crate::graph::{Cache, Graph, Node, Op, ValueId, Weight, WeightId};
use crate::quant::{Quant, Role};
use crate::source::{Tensor, Tensors};

pub(crate) struct Builder<'a> {
    pub config: Config<'a>,
    path: &'a Path,
    tensors: &'a Tensors,
    quant: Option<Quant>,
    /// The layer being built and the number of layers. Tensor names are looked up inside it.
    layer: Option<(usize, usize)>,
    used: HashSet<String>,
    nodes: Vec<Node>,
    weights: Vec<Weight>,
}

impl<'a> Builder<'a> {
    pub fn new(config: Config<'a>, path: &'a Path, tensors: &'a Tensors, quant: Option<Quant>) -> Builder<'a> {
        Builder { config, path, tensors, quant, layer: None, used: HashSet::new(), nodes: vec![], weights: vec![] }
    }

    /// Runs `build` with tensor names taken as those of layer `index` of `count`.
    pub fn in_layer<T>(&mut self, index: usize, count: usize, build: impl FnOnce(&mut Self) -> T) -> T {
        self.layer = Some((index, count));
        let built = build(self);
        self.layer = None;
        built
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
        let (name, tensor) = self.take(module, "weight", &[rows, cols])?;
        let (layer, layers) = self.layer.unwrap_or((0, 1));
        let format = self.quant.map_or(tensor.format, |quant| quant.format(role, cols, layer, layers));
        Ok(self.add(Weight { name, rows, cols, format }))
    }

    pub fn vector(&mut self, module: Name, part: &str, len: usize) -> Result<WeightId> {
        let (name, _) = self.take(module, part, &[len])?;
        Ok(self.add(Weight { name, rows: 1, cols: len, format: Format::F32 }))
    }

    /// Reads a small vector that shapes the graph itself.
    pub fn constants(&mut self, module: Name, len: usize) -> Result<Vec<f32>> {
        let (_, tensor) = self.take(module, "weight", &[len])?;
        let (mut bytes, mut values) = (Vec::new(), vec![0.0; len]);
        tensor.read_rows(0..1, &mut bytes)?;
        tensor.format.dequantize(&bytes, &mut values);
        Ok(values)
    }

    /// Lets the files hold a weight that the graph has no use for.
    pub fn skip(&mut self, module: Name) {
        self.used.insert(self.name(module, "weight"));
    }

    /// Fails if a tensor is left over: running without it would give wrong answers and no sign of them.
    pub fn finish(self, cache: Cache) -> Result<Graph> {
        // Old checkpoints store the rotary frequencies, which transformers ignores too.
        let needed = |name: &&str| !self.used.contains(*name) && !name.ends_with(".rotary_emb.inv_freq");
        if let Some(name) = self.tensors.names().find(needed) {
            let what = format_args!("tensor {} in a {} model of its size", quoted(name), self.config.architecture);
            return Err(Error::unsupported(self.path, what, "Check that its settings and weights belong together."));
        }
        Ok(Graph { nodes: self.nodes, weights: self.weights, cache })
    }

    fn name(&self, module: Name, part: &str) -> String {
        let (layers, module) = if self.config.is_gguf { ("blk", module.0) } else { ("model.layers", module.1) };
        match self.layer {
            Some((layer, _)) => format!("{layers}.{layer}.{module}.{part}"),
            None => format!("{module}.{part}"),
        }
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
        Ok((name, tensor))
    }

    fn add(&mut self, weight: Weight) -> WeightId {
        self.weights.push(weight);
        WeightId(self.weights.len() - 1)
    }
}
