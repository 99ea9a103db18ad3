//! Checks each weight against the model's files as it is asked for.
//!
//! A weight always runs as GGUF lays it out. So converting a model is writing its weights down, and an adapter of
//! either kind fits a model of either kind.

use std::sync::Arc;

use tallow_kernels::formats::Format;

use super::{Builder, CurrentLayer, GgufTensor, Name};
use crate::error::{Error, Result, quoted};
use crate::graph::{Map, Op, Transform, ValueId, Weight, WeightId};
use crate::quant::{Quant, Role};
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
    outputs: Option<RowOrder>,
    /// For each of GGUF's columns, the column of transformers' matrix that holds it.
    inputs: Option<Arc<[usize]>>,
    /// What turns one of transformers' values into GGUF's.
    map: Map,
    /// Whether transformers has a row for each input of its matrix, where GGUF has one for each output.
    stored_transposed: bool,
    /// Whether GGUF too has it as some rows of a larger matrix.
    is_fused_in_gguf: bool,
    /// The module's name in older GGUF files. Under that name, it has transformers' layout.
    legacy_name: Option<&'static str>,
}

/// How GGUF's rows are picked from transformers' matrix.
#[derive(Clone)]
struct RowOrder {
    /// The number of rows in transformers' matrix, which is larger than GGUF's if it fuses several projections.
    stored_rows: usize,
    /// For each of GGUF's rows, the row of transformers' matrix that holds it.
    rows: Arc<[usize]>,
}

/// A tensor's name in the model's files, and which layout it has there.
struct StoredName {
    name: String,
    has_gguf_layout: bool,
}

impl From<Name> for Module {
    fn from(name: Name) -> Module {
        Module {
            name,
            outputs: None,
            inputs: None,
            map: Map::Same,
            stored_transposed: false,
            is_fused_in_gguf: false,
            legacy_name: None,
        }
    }
}

impl Name {
    /// A module whose rows in GGUF are these `rows` of the `stored_rows` that transformers has.
    pub fn with_rows(self, stored_rows: usize, rows: impl IntoIterator<Item = usize>) -> Module {
        Module { outputs: Some(RowOrder { stored_rows, rows: rows.into_iter().collect() }), ..self.into() }
    }

    /// A module that is these `rows` of a matrix with `stored_rows`, in both kinds of file. The parts of such a matrix must
    /// be added one after another, in order.
    pub fn fused_part(self, stored_rows: usize, rows: std::ops::Range<usize>) -> Module {
        Module { is_fused_in_gguf: true, ..self.with_rows(stored_rows, rows) }
    }

    /// A module whose columns in GGUF are these of transformers'.
    pub fn with_cols(self, cols: impl IntoIterator<Item = usize>) -> Module {
        Module { inputs: Some(cols.into_iter().collect()), ..self.into() }
    }
}

impl Module {
    pub fn mapped(self, map: Map) -> Module {
        Module { map, ..self }
    }

    pub fn stored_transposed(self) -> Module {
        Module { stored_transposed: true, ..self }
    }

    pub fn or_legacy_name(self, name: &'static str) -> Module {
        Module { legacy_name: Some(name), ..self }
    }

    /// For a matrix that runs with `rows` rows: how many the file has, and what turns its tensor into that matrix.
    pub(super) fn layout(&self, has_gguf_layout: bool, rows: usize) -> (usize, Transform) {
        if has_gguf_layout && !self.is_fused_in_gguf {
            return (rows, Transform::default());
        }
        let stored_rows = self.outputs.as_ref().map_or(rows, |order| order.stored_rows);
        let rows = self.outputs.as_ref().map(|order| order.rows.clone());
        (stored_rows, Transform { rows, cols: self.inputs.clone(), map: self.map, ..Transform::default() })
    }
}

impl<'a> Builder<'a> {
    /// The shape of a module's `weight` or `bias`, if the files have it.
    pub fn shape(&self, module: Name, part: &str) -> Option<&'a [usize]> {
        self.tensors.get(&self.name(module, part, self.config.is_gguf)).map(|tensor| &tensor.shape[..])
    }

    /// The length of the first axis of a module's weight, if the files have that weight.
    pub fn stored_rows(&self, module: Name) -> Option<usize> {
        self.shape(module, "weight")?.first().copied()
    }

    /// Adds a matrix whose tensor has this shape in GGUF. The last `input_axes` axes together make its columns.
    pub fn matrix(
        &mut self,
        module: impl Into<Module>,
        role: Role,
        shape: &[usize],
        input_axes: usize,
    ) -> Result<WeightId> {
        self.matrix_named(module, "weight", role, shape, input_axes)
    }

    /// Like [`Builder::matrix`], for a tensor whose name ends in `part`.
    pub fn matrix_named(
        &mut self,
        module: impl Into<Module>,
        part: &str,
        role: Role,
        shape: &[usize],
        input_axes: usize,
    ) -> Result<WeightId> {
        let module = module.into();
        let mut weight = match *shape {
            [rows, cols] if module.stored_transposed && !self.config.is_gguf => {
                transpose(self.checked_weight(&module, part, &[cols, rows], 1)?, 1)
            }
            _ => self.checked_weight(&module, part, shape, input_axes)?,
        };
        weight.format = self.running_format(weight.format, role, weight.cols);
        Ok(self.add_model_weight(weight, module.name, part, shape))
    }

    /// Multiplies each head of `x` by a matrix of its own. GGUF has the matrices as `[heads, rows, cols]`. transformers
    /// has them as the rows of one matrix, and with `transposed`, each of them transposed.
    pub fn by_head(
        &mut self,
        module: Module,
        x: ValueId,
        heads: usize,
        rows: usize,
        transposed: bool,
    ) -> Result<ValueId> {
        let cols = self.width(x) / heads;
        let has_gguf_layout = self.locate(&module, "weight").has_gguf_layout;
        let shape = [heads, rows, cols];
        let mut weight = match (has_gguf_layout, transposed) {
            (true, _) => self.checked_weight(&module, "weight", &shape, 1)?,
            (false, false) => self.checked_weight(&module, "weight", &[heads * rows, cols], 1)?,
            (false, true) => transpose(self.checked_weight(&module, "weight", &[heads * cols, rows], 1)?, heads),
        };
        weight.format = self.running_format(weight.format, Role::Other, cols);
        let weight = self.add_model_weight(weight, module.name, "weight", &shape);
        Ok(self.push(Op::ByHead { x, weight, heads }, heads * rows))
    }

    /// A matrix that both kinds of file have with a row for each input.
    pub fn transposed(&mut self, module: Name, rows: usize, cols: usize) -> Result<WeightId> {
        let mut weight = transpose(self.checked_weight(&module.into(), "weight", &[cols, rows], 1)?, 1);
        weight.format = self.running_format(weight.format, Role::Other, cols);
        let id = self.add_model_weight(weight, module, "weight", &[cols, rows]);
        self.record.transposed_in_gguf.push(id);
        Ok(id)
    }

    /// The format that a matrix runs in: the file's, unless the model is quantized on load.
    pub(super) fn running_format(&self, stored: Format, role: Role, cols: usize) -> Format {
        let Some(quant) = self.quant else { return stored };
        // A model that is published in MXFP4 was trained for it, and any other format would only be larger.
        if stored == Format::MXFP4 && !self.config.is_gguf && quant != Quant::F32 {
            return stored;
        }
        let layer = self.layer.unwrap_or(CurrentLayer { index: 0, transformers_index: 0, count: 1 });
        quant.format(role, cols, layer.index, layer.count)
    }

    /// Adds a small tensor, which runs as `f32`. `part` is `weight` or `bias`, or empty if the module's names are the
    /// tensor's whole names.
    pub fn f32_weight(&mut self, module: impl Into<Module>, part: &str, shape: &[usize]) -> Result<WeightId> {
        let module = module.into();
        let row_axis = shape.iter().position(|&axis| axis > 1).unwrap_or(0);
        let mut weight = self.checked_weight(&module, part, shape, shape.len() - row_axis - 1)?;
        if weight.cols == 1 {
            // A vector was checked as a column, so that the module's order of rows applies to it. It runs as one row.
            let picked_rows = weight.transform.rows.as_deref().unwrap_or_default();
            if picked_rows.iter().any(|&row| row >= weight.rows) {
                let what = format_args!("the fused tensor {}", quoted(&weight.name));
                return Err(self.config.unsupported(what, "Use a GGUF file of the model."));
            }
            weight.cols = weight.rows;
            weight.rows = 1;
            weight.transform.cols = weight.transform.rows.take();
        }
        Ok(self.add_model_weight(Weight { format: Format::F32, ..weight }, module.name, part, shape))
    }

    /// Like [`Builder::f32_weight`], for a matrix that transformers may have transposed.
    pub fn f32_matrix(&mut self, module: Module, shape: [usize; 2]) -> Result<WeightId> {
        let id = self.matrix(module, Role::Other, &shape, 1)?;
        self.weights[id.0].format = Format::F32;
        Ok(id)
    }

    /// Reads a small vector that shapes the graph itself.
    pub fn read_vector(&mut self, module: Name, len: usize) -> Result<Vec<f32>> {
        let name = self.checked_weight(&module.into(), "weight", &[len], 1)?.name;
        self.tensor(&name)?.values(0..len)
    }

    /// Reads one number that shapes the graph itself, if the files have it, and records it for a conversion.
    pub fn read_scalar(&mut self, module: Name, part: &str) -> Result<Option<f32>> {
        if self.shape(module, part).is_none() {
            return Ok(None);
        }
        let name = self.checked_weight(&module.into(), part, &[1], 1)?.name;
        let values = self.tensor(&name)?.values(0..1)?;
        let value = values[0];
        self.record.constants.push((self.name(module, part, true), values));
        Ok(Some(value))
    }

    /// RMSNorm over each `len` columns. With `zero_centered`, transformers stores the weight less one. GGUF never does.
    pub fn rms_norm(
        &mut self,
        module: Name,
        x: ValueId,
        len: usize,
        epsilon: f32,
        zero_centered: bool,
    ) -> Result<ValueId> {
        let module = Module::from(module).mapped(if zero_centered { Map::PlusOne } else { Map::Same });
        let weight = Some(self.f32_weight(module, "weight", &[len])?);
        Ok(self.push(Op::RmsNorm { x, len, weight, epsilon }, self.width(x)))
    }

    pub fn layer_norm(&mut self, module: Name, x: ValueId, epsilon: f32) -> Result<ValueId> {
        let width = self.width(x);
        let weight = self.f32_weight(module, "weight", &[width])?;
        let bias = self.f32_weight(module, "bias", &[width])?;
        Ok(self.push(Op::LayerNorm { x, weight, bias, epsilon }, width))
    }

    /// A linear layer with `width` outputs. `role` decides the matrix's format when the model is quantized on load.
    pub fn linear_with(
        &mut self,
        module: impl Into<Module>,
        role: Role,
        bias: Bias,
        x: ValueId,
        width: usize,
    ) -> Result<ValueId> {
        let module = module.into();
        let weight = self.matrix(module.clone(), role, &[width, self.width(x)], 1)?;
        self.linear_using(module, weight, bias, x, width)
    }

    /// A linear layer with no special role, which has a bias if the files have one.
    pub fn linear(&mut self, module: impl Into<Module>, x: ValueId, width: usize) -> Result<ValueId> {
        self.linear_with(module, Role::Other, Bias::Optional, x, width)
    }

    /// Like [`Builder::linear_with`], with a matrix that was added already. It adds the bias and the LoRA adapters.
    pub fn linear_using(
        &mut self,
        module: impl Into<Module>,
        weight: WeightId,
        bias: Bias,
        x: ValueId,
        width: usize,
    ) -> Result<ValueId> {
        let module = module.into();
        let has_bias = bias == Bias::Required || self.shape(module.name, "bias").is_some();
        let mut bias = None;
        if has_bias {
            // A bias follows the order of the matrix's rows, and has no columns to reorder.
            let vector = Module { inputs: None, ..module.clone() };
            bias = Some(self.f32_weight(vector, "bias", &[width])?);
        }
        let mut out = self.push(Op::MatMul { x, weight, bias }, width);
        for adapter in self.adapters {
            out = self.adapt(adapter, &module, x, out)?;
        }
        Ok(out)
    }

    /// Lets the files hold tensors of a module, or of a whole layer, that the graph has no use for.
    pub fn allow_unused(&mut self, module: Name) {
        let start = self.name(module, "", self.config.is_gguf).trim_end_matches('.').to_owned() + ".";
        self.used.extend(self.tensors.names().filter(|name| name.starts_with(&start)).map(str::to_owned));
    }

    /// A tensor's full name in GGUF or in transformers' files, inside the layer being built if there is one.
    pub(super) fn name(&self, module: Name, part: &str, is_gguf: bool) -> String {
        let spelling = |name: Name| if is_gguf { name.gguf() } else { name.transformers() };
        let module = match self.layer {
            Some(layer) => {
                let index = if is_gguf { layer.index } else { layer.transformers_index };
                format!("{}.{index}.{}", spelling(self.layer_prefix), spelling(module))
            }
            None => spelling(module).to_owned(),
        };
        if part.is_empty() { module } else { format!("{module}.{part}") }
    }

    fn locate(&self, module: &Module, part: &str) -> StoredName {
        if let Some(legacy_name) = module.legacy_name {
            let name = self.name(Name::gguf_only(legacy_name), part, true);
            if self.tensors.get(&name).is_some() {
                return StoredName { name, has_gguf_layout: false };
            }
        }
        let is_gguf = self.config.is_gguf;
        StoredName { name: self.name(module.name, part, is_gguf), has_gguf_layout: is_gguf }
    }

    fn tensor(&self, name: &str) -> Result<&'a Tensor> {
        if self.tensors.names().next().is_none() {
            return Err(Error::NotFound(format!(
                "{} has no weights. Give the model's full file.",
                self.path.display()
            )));
        }
        self.tensors.get(name).ok_or_else(|| self.unknown_variant(format_args!("tensor {name} is missing")))
    }

    /// The error for tensors that are not what the architecture calls for. Their files have been found whole, so
    /// downloading them again would not help.
    fn unknown_variant(&self, cause: impl std::fmt::Display) -> Error {
        Error::Unsupported(format!(
            "{} is not a kind of {} that Tallow supports: {cause}. Check that its settings and weights belong together.",
            self.path.display(),
            self.config.architecture
        ))
    }

    /// Checks that a tensor has the shape that the settings call for, and marks it as used. Axes of length 1 are
    /// ignored, because writers differ in which of them they keep.
    pub(super) fn checked_weight(
        &mut self,
        module: &Module,
        part: &str,
        shape: &[usize],
        input_axes: usize,
    ) -> Result<Weight> {
        let StoredName { name, has_gguf_layout } = self.locate(module, part);
        let tensor = self.tensor(&name)?;
        let (row_axes, col_axes) = shape.split_at(shape.len() - input_axes);
        let rows: usize = row_axes.iter().product();
        let cols: usize = col_axes.iter().product();
        let (stored_rows, transform) = module.layout(has_gguf_layout, rows);

        let expected = if stored_rows == rows { shape.to_vec() } else { [&[stored_rows], col_axes].concat() };
        if squeezed(&tensor.shape) != squeezed(&expected) {
            let cause =
                format_args!("tensor {name} has shape {:?}, but its settings call for {expected:?}", tensor.shape);
            return Err(self.unknown_variant(cause));
        }
        // Rows are read one at a time, so each must be whole blocks. A vector that keeps its order is read at once.
        let is_plain_vector = input_axes == 0 && transform.rows.is_none();
        if !is_plain_vector && !cols.is_multiple_of(tensor.format.block_len()) {
            return Err(self.unknown_variant(format_args!("tensor {name} cannot be {}", tensor.format)));
        }
        self.used.insert(name.clone());
        Ok(Weight { name, rows, cols, format: tensor.format, transform })
    }

    /// Adds one of the model's own weights to the graph, and records its name and shape in GGUF.
    pub(super) fn add_model_weight(&mut self, weight: Weight, module: Name, part: &str, shape: &[usize]) -> WeightId {
        if let Some(known) = self.known_head_weight(&weight) {
            return known;
        }
        let id = self.add_weight(weight);
        let name = self.name(module, part, true);
        self.record.tensors.push(GgufTensor { weight: id, name, shape: shape.to_vec() });
        id
    }

    pub(super) fn add_weight(&mut self, weight: Weight) -> WeightId {
        self.weights.push(weight);
        WeightId(self.weights.len() - 1)
    }
}

fn squeezed(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&axis| axis != 1).collect()
}

/// Takes the weight's rows as `parts` matrices in turn, and transposes each.
pub(super) fn transpose(weight: Weight, parts: usize) -> Weight {
    // A quantized block runs along a row, so the transposed matrix would have to be quantized anew.
    let format = if weight.format.block_len() > 1 { Format::F16 } else { weight.format };
    let transform = Transform { transposed: Some(parts), ..weight.transform };
    Weight { name: weight.name, rows: parts * weight.cols, cols: weight.rows / parts, format, transform }
}
