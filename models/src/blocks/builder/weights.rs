//! Checks each weight against the model's files as it is asked for.
//!
//! A weight always runs as GGUF lays it out. So converting a model is writing its weights down, and an adapter of
//! either kind fits a model of either kind.

use std::sync::Arc;

use tallow_kernels::formats::Format;

use super::{Builder, Name};
use crate::error::{Error, Result, quoted};
use crate::graph::{Map, Op, Transform, ValueId, Weight, WeightId};
use crate::quant::Role;
use crate::source::Tensor;

/// Whether a projection's bias must be in the files. One that is there is always used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bias {
    Required,
    Optional,
}

/// A module's names, and how transformers' layout of it differs from GGUF's.
#[derive(Clone)]
pub(crate) struct Module {
    pub name: Name,
    /// How many outputs transformers has, and which of them GGUF has in turn.
    outputs: Option<(usize, Arc<[usize]>)>,
    inputs: Option<Arc<[usize]>>,
    map: Map,
    /// Whether transformers has a row for each input of its matrix, where GGUF has one for each output.
    stored_transposed: bool,
    /// What an older GGUF file calls it, which then has transformers' layout.
    older: Option<&'static str>,
}

impl From<Name> for Module {
    fn from(name: Name) -> Module {
        Module { name, outputs: None, inputs: None, map: Map::Same, stored_transposed: false, older: None }
    }
}

impl Name {
    pub fn outputs(self, stored: usize, taken: impl IntoIterator<Item = usize>) -> Module {
        Module { outputs: Some((stored, taken.into_iter().collect())), ..self.into() }
    }

    pub fn inputs(self, taken: impl IntoIterator<Item = usize>) -> Module {
        Module { inputs: Some(taken.into_iter().collect()), ..self.into() }
    }
}

impl Module {
    pub fn mapped(self, map: Map) -> Module {
        Module { map, ..self }
    }

    pub fn stored_transposed(self) -> Module {
        Module { stored_transposed: true, ..self }
    }

    pub fn or_older(self, name: &'static str) -> Module {
        Module { older: Some(name), ..self }
    }

    /// The outputs in a file, given those that run, and what to do to its tensor.
    pub(super) fn layout(&self, as_gguf: bool, outputs: usize) -> (usize, Transform) {
        if as_gguf {
            return (outputs, Transform::default());
        }
        let (stored, rows) = self.outputs.clone().unzip();
        (stored.unwrap_or(outputs), Transform { rows, cols: self.inputs.clone(), transposed: None, map: self.map })
    }
}

impl<'a> Builder<'a> {
    /// The shape of a module's `weight` or `bias`, if the files have it.
    pub fn shape(&self, module: Name, part: &str) -> Option<&'a [usize]> {
        self.tensors.get(&self.name(module, part, self.config.is_gguf)).map(|tensor| &tensor.shape[..])
    }

    /// A matrix whose tensor has this shape in GGUF. Its last `inputs` axes are its columns.
    pub fn matrix(
        &mut self,
        module: impl Into<Module>,
        role: Role,
        shape: &[usize],
        inputs: usize,
    ) -> Result<WeightId> {
        let module = module.into();
        let mut weight = match *shape {
            [rows, cols] if module.stored_transposed && !self.config.is_gguf => {
                transpose(self.take(&module, "weight", &[cols, rows], 1)?, 1)
            }
            _ => self.take(&module, "weight", shape, inputs)?,
        };
        weight.format = self.format(weight.format, role, weight.cols);
        Ok(self.keep(weight, module.name, "weight", shape))
    }

    /// A matrix for each head, `[heads, rows, cols]`, which transformers has as rows of one matrix, and maybe transposed.
    pub fn by_head(
        &mut self,
        module: Module,
        x: ValueId,
        heads: usize,
        rows: usize,
        transposed: bool,
    ) -> Result<ValueId> {
        let (cols, as_gguf) = (self.width(x) / heads, self.locate(&module, "weight").1);
        let shape = [heads, rows, cols];
        let mut weight = match (as_gguf, transposed) {
            (true, _) => self.take(&module, "weight", &shape, 1)?,
            (false, false) => self.take(&module, "weight", &[heads * rows, cols], 1)?,
            (false, true) => transpose(self.take(&module, "weight", &[heads * cols, rows], 1)?, heads),
        };
        weight.format = self.format(weight.format, Role::Other, cols);
        let weight = self.keep(weight, module.name, "weight", &shape);
        Ok(self.push(Op::ByHead { x, weight, heads }, heads * rows))
    }

    /// A matrix that both kinds of file have with a row for each input.
    pub fn transposed(&mut self, module: Name, rows: usize, cols: usize) -> Result<WeightId> {
        let mut weight = transpose(self.take(&module.into(), "weight", &[cols, rows], 1)?, 1);
        weight.format = self.format(weight.format, Role::Other, cols);
        let id = self.keep(weight, module, "weight", &[cols, rows]);
        self.notes.transposed_in_gguf.push(id);
        Ok(id)
    }

    fn format(&self, own: Format, role: Role, cols: usize) -> Format {
        let (layer, layers) = self.layer.unwrap_or((0, 1));
        self.quant.map_or(own, |quant| quant.format(role, cols, layer, layers))
    }

    /// A small tensor, as `f32`. An empty `part` takes the module's names for the tensor's own.
    pub fn floats(&mut self, module: impl Into<Module>, part: &str, shape: &[usize]) -> Result<WeightId> {
        let (module, outer) = (module.into(), shape.iter().position(|&axis| axis > 1).unwrap_or(0));
        let mut weight = self.take(&module, part, shape, shape.len() - outer - 1)?;
        if weight.cols == 1 {
            if weight.transform.rows.as_deref().unwrap_or_default().iter().any(|&row| row >= weight.rows) {
                let what = format_args!("the fused tensor {}", quoted(&weight.name));
                return Err(self.config.unsupported(what, "Use a GGUF file of the model."));
            }
            (weight.rows, weight.cols, weight.transform.cols) = (1, weight.rows, weight.transform.rows.take());
        }
        Ok(self.keep(Weight { format: Format::F32, ..weight }, module.name, part, shape))
    }

    /// Reads a small vector that shapes the graph itself.
    pub fn constants(&mut self, module: Name, len: usize) -> Result<Vec<f32>> {
        let name = self.take(&module.into(), "weight", &[len], 1)?.name;
        self.tensor(&name)?.values(0..len)
    }

    /// With `from_one`, transformers stores the weight less one. GGUF never does.
    pub fn rms_norm(&mut self, module: Name, x: ValueId, len: usize, epsilon: f32, from_one: bool) -> Result<ValueId> {
        let module = Module::from(module).mapped(if from_one { Map::PlusOne } else { Map::Same });
        let weight = Some(self.floats(module, "weight", &[len])?);
        Ok(self.push(Op::RmsNorm { x, len, weight, epsilon }, self.width(x)))
    }

    pub fn layer_norm(&mut self, module: Name, x: ValueId, epsilon: f32) -> Result<ValueId> {
        let width = self.width(x);
        let (weight, bias) = (self.floats(module, "weight", &[width])?, self.floats(module, "bias", &[width])?);
        Ok(self.push(Op::LayerNorm { x, weight, bias, epsilon }, width))
    }

    pub fn linear(
        &mut self,
        module: impl Into<Module>,
        role: Role,
        bias: Bias,
        x: ValueId,
        width: usize,
    ) -> Result<ValueId> {
        let module = module.into();
        let weight = self.matrix(module.clone(), role, &[width, self.width(x)], 1)?;
        self.project(module, weight, bias, x, width)
    }

    /// Like [`Builder::linear`], in the usual case.
    pub fn plain(&mut self, module: impl Into<Module>, x: ValueId, width: usize) -> Result<ValueId> {
        self.linear(module, Role::Other, Bias::Optional, x, width)
    }

    /// Like [`Builder::linear`], with a weight that was taken already.
    pub fn project(
        &mut self,
        module: impl Into<Module>,
        weight: WeightId,
        bias: Bias,
        x: ValueId,
        width: usize,
    ) -> Result<ValueId> {
        let module = module.into();
        let has_bias = bias == Bias::Required || self.shape(module.name, "bias").is_some();
        let bias =
            has_bias.then(|| self.floats(Module { inputs: None, ..module.clone() }, "bias", &[width])).transpose()?;
        let out = self.push(Op::MatMul { x, weight, bias }, width);
        self.adapters.iter().try_fold(out, |out, adapter| self.adapt(adapter, &module, x, out))
    }

    /// Lets the files hold tensors of a module, or of a whole layer, that the graph has no use for.
    pub fn skip(&mut self, module: Name) {
        let start = self.name(module, "", self.config.is_gguf).trim_end_matches('.').to_owned() + ".";
        self.used.extend(self.tensors.names().filter(|name| name.starts_with(&start)).map(str::to_owned));
    }

    pub(super) fn name(&self, module: Name, part: &str, is_gguf: bool) -> String {
        let (layers, module) = if is_gguf { (self.layers.0, module.0) } else { (self.layers.1, module.1) };
        let module = self.layer.map_or(module.to_owned(), |(layer, _)| format!("{layers}.{layer}.{module}"));
        if part.is_empty() { module } else { format!("{module}.{part}") }
    }

    /// A tensor's name in the files, and whether it has GGUF's layout.
    fn locate(&self, module: &Module, part: &str) -> (String, bool) {
        let older = module
            .older
            .map(|older| self.name(Name(older, ""), part, true))
            .filter(|name| self.tensors.get(name).is_some());
        older.map_or((self.name(module.name, part, self.config.is_gguf), self.config.is_gguf), |name| (name, false))
    }

    fn tensor(&self, name: &str) -> Result<&'a Tensor> {
        self.tensors.get(name).ok_or_else(|| Error::corrupt(self.path, format_args!("tensor {name} is missing")))
    }

    /// Axes of one are free to come and go, as they do between writers.
    fn take(&mut self, module: &Module, part: &str, shape: &[usize], inputs: usize) -> Result<Weight> {
        let (name, as_gguf) = self.locate(module, part);
        let (tensor, (outer, inner)) = (self.tensor(&name)?, shape.split_at(shape.len() - inputs));
        let (rows, cols): (usize, usize) = (outer.iter().product(), inner.iter().product());
        let (stored, transform) = module.layout(as_gguf, rows);
        let expected = if stored == rows { shape.to_vec() } else { [&[stored], inner].concat() };
        if tensor.shape.iter().filter(|&&axis| axis != 1).ne(expected.iter().filter(|&&axis| axis != 1)) {
            let cause =
                format_args!("tensor {name} has shape {:?}, but its settings call for {expected:?}", tensor.shape);
            return Err(Error::corrupt(self.path, cause));
        } else if inputs == 0 && transform.rows.is_none() || cols.is_multiple_of(tensor.format.block_len()) {
            self.used.insert(name.clone());
            return Ok(Weight { name, rows, cols, format: tensor.format, transform });
        }
        Err(Error::corrupt(self.path, format_args!("tensor {name} cannot be {}", tensor.format)))
    }

    fn keep(&mut self, weight: Weight, module: Name, part: &str, shape: &[usize]) -> WeightId {
        self.notes.tensors.push((WeightId(self.weights.len()), self.name(module, part, true), shape.to_vec()));
        self.weight(weight)
    }

    pub(super) fn weight(&mut self, weight: Weight) -> WeightId {
        self.weights.push(weight);
        WeightId(self.weights.len() - 1)
    }
}

fn transpose(weight: Weight, parts: usize) -> Weight {
    // Its blocks would have to be made anew.
    let format = if weight.format.block_len() > 1 { Format::F16 } else { weight.format };
    let transform = Transform { transposed: Some(parts), ..weight.transform };
    Weight { name: weight.name, rows: parts * weight.cols, cols: weight.rows / parts, format, transform }
}
