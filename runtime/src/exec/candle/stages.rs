//! Each kind of stage, over Candle tensors.

use candle_core::quantized::QMatMul;
use candle_core::{D, DType, Module, Result, Tensor};
use tallow_kernels::cuda::plain::{Mask, Projector};
use tallow_models::graph::{ExpertBiases, Gates, Op, Pool, ScoreBias, WeightId};

use super::attention::{RotatedAt, Rotation, attend};
use super::experts::{Experts, activate, activate_and_gate, mixture_of_experts};
use super::{CandleExecutor, Pass, recurrent};
use crate::exec::program::{FusedMatMul, Stage};

/// The operands of [`Op::Attention`].
struct AttentionInputs<'a> {
    q: &'a Tensor,
    kv: Option<[&'a Tensor; 2]>,
    scale: f32,
    bias: Option<ScoreBias<Tensor>>,
}

impl CandleExecutor {
    /// A weight that is held as f32: a vector, or a matrix that is not quantized.
    fn floats(&self, id: WeightId) -> Result<&Tensor> {
        match &self.weights[id.0][0] {
            QMatMul::Tensor(floats) => Ok(floats),
            _ => Err(candle_core::Error::msg("a weight is not f32")),
        }
    }

    /// A vector's values on the host, if the op has that weight.
    fn host_vector(&self, id: Option<WeightId>) -> Result<Option<Vec<f32>>> {
        let Some(id) = id else { return Ok(None) };
        self.floats(id)?.flatten_all()?.to_vec1().map(Some)
    }

    /// Adds the outputs of the stage at `index` to the pass.
    pub(super) fn compute(&self, index: usize, pass: &mut Pass) -> Result<()> {
        match &self.program.stages[index] {
            Stage::MatMuls { x, matmuls } => {
                for fused in matmuls {
                    pass.values[fused.out.0] = Some(self.fused_matmul(pass.value(*x), fused, pass)?);
                }
            }
            Stage::Node { op, out, .. } => pass.values[out.0] = Some(self.node(op, index, pass)?),
        }
        Ok(())
    }

    fn fused_matmul(&self, x: &Tensor, fused: &FusedMatMul, pass: &Pass) -> Result<Tensor> {
        let mut out = self.weights[fused.weight.0][0].forward(x)?;
        if let Some(bias) = fused.bias {
            out = out.broadcast_add(self.floats(bias)?)?;
        }
        if let Some(activation) = fused.activation {
            out = match fused.up {
                Some(up) => activate_and_gate(&out, activation, &self.weights[up.0][0].forward(x)?)?,
                None => activate(&out, activation)?,
            };
        }
        if let Some(residual) = fused.residual {
            out = (out + pass.value(residual))?;
        }
        Ok(out)
    }

    fn node(&self, op: &Op, index: usize, pass: &Pass) -> Result<Tensor> {
        let value = |id| pass.value(id);
        let device = &self.backend.device;
        let recurrent_kernels = self.backend.gpu.as_ref().zip(pass.uploaded_recurrent.as_ref());
        match *op {
            Op::Embed { table, scale, by } => {
                let rows =
                    self.weights[table.0][0].embedding(&Tensor::new(&*pass.batch.embedding_rows(by), device)?)?;
                self.with_images(index, pass, (rows.to_dtype(DType::F32)? * f64::from(scale))?)
            }
            Op::ImagePart { .. } => {
                let shape = (pass.batch.tokens.len(), self.program.width(self.program.stages[index].last()));
                self.with_images(index, pass, Tensor::zeros(shape, DType::F32, device)?)
            }
            Op::Input => Err(candle_core::Error::msg("an encoder has no input")),
            Op::RmsNorm { x, len, weight, epsilon } => {
                let weight = match weight {
                    Some(id) => self.floats(id)?.flatten_all()?,
                    None => Tensor::ones(len, DType::F32, device)?,
                };
                let parts = value(x).reshape(((), len))?;
                candle_nn::ops::rms_norm(&parts, &weight, epsilon)?.reshape(value(x).shape())
            }
            // Candle's own layer norm takes the variance as a difference of squares, which loses the small variances of
            // an encoder. So this subtracts the mean first, and then takes the RMS norm.
            Op::LayerNorm { x, weight, bias, epsilon } => {
                let centred = value(x).broadcast_sub(&value(x).mean_keepdim(D::Minus1)?)?;
                candle_nn::ops::rms_norm(&centred, &self.floats(weight)?.flatten_all()?, epsilon)?
                    .broadcast_add(self.floats(bias)?)
            }
            Op::AddRows { x, table } => value(x) + self.floats(table)?.reshape(value(x).shape())?,
            Op::Merge { x, side, factor, mean } => {
                let width = value(x).dim(1)?;
                let squares = value(x).reshape(((), factor, side / factor, factor, width))?.transpose(1, 2)?;
                let squares = squares.reshape(((), factor * factor, width))?;
                if mean { squares.mean(1) } else { squares.flatten_from(1) }
            }
            Op::MatMul { .. } => unreachable!("a matmul is lowered to a stage of its own kind"),
            Op::ByHead { x, weight, heads } => {
                let mut outputs = Vec::new();
                for (head, matrix) in value(x).chunk(heads, 1)?.iter().zip(&self.weights[weight.0]) {
                    outputs.push(matrix.forward(&head.contiguous()?)?);
                }
                Tensor::cat(&outputs, 1)
            }
            Op::Attention { q, kv, pool, layer, scale, bias } => {
                let bias = match bias {
                    Some(bias) => {
                        let numbers = self.floats(bias.into_inner())?.clone();
                        Some(bias.map(|_| numbers))
                    }
                    None => None,
                };
                self.attention(
                    pass,
                    pool,
                    layer,
                    AttentionInputs { q: value(q), kv: kv.map(|kv| kv.map(value)), scale, bias },
                )
            }
            Op::Convolve { x, weight, state } => match recurrent_kernels {
                Some((gpu, sequences)) => {
                    gpu.convolve(value(x), self.floats(weight)?, (&self.states, state), sequences)
                }
                None => recurrent::convolve(value(x), self.floats(weight)?, &self.states, state, &pass.recurrent),
            },
            Op::Delta { x, forget, strength, rate, bias, shape, state } => {
                let gates = Gates {
                    forget: value(forget),
                    strength: value(strength),
                    rate: self.floats(rate)?,
                    bias: self.floats(bias)?,
                };
                match recurrent_kernels {
                    Some((gpu, sequences)) => gpu.delta(shape, value(x), gates, (&self.states, state), sequences),
                    None => recurrent::delta(shape, value(x), gates, &self.states, state, &pass.recurrent),
                }
            }
            Op::Delay { .. } => unreachable!("only an MTP head has it, and Candle runs none"),
            Op::Scale { x, by, weight } => {
                let scaled = if by == 1.0 { value(x).clone() } else { (value(x) * f64::from(by))? };
                match weight {
                    Some(weight) => scaled.broadcast_mul(self.floats(weight)?),
                    None => Ok(scaled),
                }
            }
            Op::Weigh { x, gate } => value(x).broadcast_mul(value(gate)),
            Op::AdapterGain { x, adapter } => {
                let token = |row: usize| if index >= self.program.tail_start { pass.selected[row] } else { row };
                let gains = (0..value(x).dim(0)?).map(|row| pass.batch.adapter_gain(adapter, token(row)));
                value(x).broadcast_mul(&Tensor::from_iter(gains, device)?.unsqueeze(1)?)
            }
            Op::Cap { x, cap } => (value(x) / f64::from(cap))?.tanh()? * f64::from(cap),
            Op::Clamp { x, min, max } => value(x).clamp(min, max),
            Op::Standardize { x, bias, scale } => {
                value(x).broadcast_sub(self.floats(bias)?)?.broadcast_mul(self.floats(scale)?)
            }
            Op::Slice { x, each, first, len } => {
                let rows = value(x).dim(0)?;
                let parts = value(x).reshape(((), each))?;
                parts.narrow(1, first, len)?.force_contiguous()?.reshape((rows, ()))
            }
            Op::Join { a, b, parts } => {
                let rows = value(a).dim(0)?;
                let a_parts = value(a).reshape((rows * parts, ()))?;
                let b_parts = value(b).reshape((rows * parts, ()))?;
                Tensor::cat(&[a_parts, b_parts], 1)?.reshape((rows, ()))
            }
            Op::Activate { x, activation, up: None } => activate(value(x), activation),
            Op::Activate { x, activation, up: Some(up) } => activate_and_gate(value(x), activation, value(up)),
            Op::Experts { x, scores, gate, up, down, projection_biases, activation, routing, biases, gains } => {
                let projection_biases = match projection_biases {
                    Some(ids) => Some(ExpertBiases {
                        gate: self.floats(ids.gate)?,
                        up: self.floats(ids.up)?,
                        down: self.floats(ids.down)?,
                    }),
                    None => None,
                };
                let experts = Experts {
                    gate: &self.weights[gate.0],
                    up: &self.weights[up.0],
                    down: &self.weights[down.0],
                    projection_biases,
                    biases: self.host_vector(biases)?,
                    gains: self.host_vector(gains)?,
                };
                mixture_of_experts(value(x), value(scores), experts, activation, routing)
            }
            Op::Add { a, b } => value(a) + value(b),
            Op::Select { x } => {
                let rows = Tensor::from_iter(pass.selected.iter().map(|&row| row as u32), device)?;
                value(x).index_select(&rows, 0)
            }
        }
    }

    /// Writes the images' rows over those that the stage at `index` gave, if its value takes them.
    fn with_images(&self, index: usize, pass: &Pass, rows: Tensor) -> Result<Tensor> {
        let Some(part) = self.program.graph.image_part(self.program.stages[index].last()) else { return Ok(rows) };
        let width = rows.dim(1)?;
        for image in pass.batch.images {
            let embeddings = Tensor::from_vec(image.part(part, width), (image.tokens, width), rows.device())?;
            rows.slice_set(&embeddings, 0, image.first_token)?;
        }
        Ok(rows)
    }

    /// Stores the batch's keys and values, and attends to the pages. Without `kv`, it reads what another op has stored.
    fn attention(&self, pass: &Pass, pool: Pool, layer: usize, inputs: AttentionInputs) -> Result<Tensor> {
        let AttentionInputs { q, kv, scale, bias } = inputs;
        let pages = self.pools[pool as usize].as_ref().expect("an op names only a pool that has layers");
        let heads = pages.heads;
        let sliding_window = pages.kind.sliding_window;
        if let Some(gpu) = &self.backend.gpu
            && let Some(step) = &pass.uploaded_sequences[pool as usize]
            && bias.is_none()
            && pages.suits_plain_kernels()
        {
            if let Some([k, v]) = kv {
                gpu.store(pages.layer(layer), step, k, v)?;
            }
            return gpu.attend(pages.layer(layer), step, q, Mask { scale, sliding_window, cap: None });
        }
        let mut sequences = Vec::new();
        let mut rotated_at = Vec::new();
        let mut query_scales = Vec::new();
        for sequence in &pass.sequences {
            let seen = sequence.in_layers(&pages.kind);
            let long_rope = seen.long_rope;
            rotated_at.extend(
                sequence.rope_positions().map(|axes| RotatedAt { position: axes.map(|at| at as f64), long_rope }),
            );
            query_scales.extend(sequence.positions().map(|position| scale * seen.query_gain(position)));
            sequences.push(seen);
        }
        let rotation = Rotation::new(&pages.kind.rope, &rotated_at, q.device())?;
        if let Some([k, v]) = kv {
            pages.store(layer, &sequences, &rotation.apply(k, heads.key_width)?, v)?;
        }
        let queries = rotation.apply(q, heads.key_width)?;
        let queries = queries.broadcast_mul(&Tensor::new(query_scales, q.device())?.unsqueeze(1)?)?;
        attend(pages, layer, &sequences, &queries, bias)
    }

    /// The graph's output, if the stages from `index` on are a vision projector that one CUDA kernel can run.
    pub(super) fn run_projector(&self, index: usize, pass: &Pass) -> Result<Option<Tensor>> {
        let Some(gpu) = &self.backend.gpu else { return Ok(None) };
        let Stage::Node { op: Op::Merge { x, side, factor, mean }, out, .. } = self.program.stages[index] else {
            return Ok(None);
        };
        let later_ops = Vec::from_iter(self.program.graph.nodes[out.0 + 1..].iter().map(|node| &node.op));
        let (norm, weight) = match later_ops[..] {
            [&Op::MatMul { weight, bias: None, .. }] if !mean => (None, weight),
            [&Op::RmsNorm { weight: Some(norm), epsilon, .. }, &Op::MatMul { weight, bias: None, .. }] if mean => {
                (Some((self.floats(norm)?, epsilon)), weight)
            }
            _ => return Ok(None),
        };
        let weight = &match &self.weights[weight.0][0] {
            QMatMul::QTensor(blocks) => blocks.dequantize(&self.backend.device)?,
            QMatMul::Tensor(floats) | QMatMul::TensorF16(floats) => floats.to_dtype(DType::F32)?,
        };
        gpu.project(pass.value(x), Projector { side, factor, norm, weight })
    }
}
