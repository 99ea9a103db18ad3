//! Each op of the graph, over Candle tensors.

use candle_core::quantized::QMatMul;
use candle_core::{D, DType, Result, Tensor};
use tallow_kernels::cuda::{Mask, Projector};
use tallow_models::graph::{Gates, Op, Pool, ValueId, WeightId};

use super::attention::{Rotation, attend};
use super::experts::{activate, mix};
use super::{CandleExecutor, Walk, recurrent};

impl CandleExecutor {
    /// A vector, or a matrix of floats.
    fn floats(&self, id: WeightId) -> Result<&Tensor> {
        match &self.weights[id.0][0] {
            QMatMul::Tensor(floats) => Ok(floats),
            _ => Err(candle_core::Error::msg("a weight is not f32")),
        }
    }

    pub(super) fn run(&self, index: usize, walk: &Walk) -> Result<Tensor> {
        use candle_core::Module;
        let (value, device) = (|id| walk.value(id), &self.backend.device);
        match self.graph.nodes[index].op {
            Op::Embed { table, scale, by } => {
                let rows = self.weights[table.0][0].embedding(&Tensor::new(&*walk.batch.rows(by), device)?)?;
                let rows = (rows.to_dtype(DType::F32)? * f64::from(scale))?;
                for &(token, values) in walk.batch.embedded.iter().filter(|_| index == 0) {
                    rows.slice_set(&Tensor::from_slice(values, ((), rows.dim(1)?), device)?, 0, token)?;
                }
                Ok(rows)
            }
            Op::Input => Err(candle_core::Error::msg("an encoder has no input")),
            Op::RmsNorm { x, len, weight, epsilon } => {
                let weight = weight
                    .map_or_else(|| Tensor::ones(len, DType::F32, device), |id| self.floats(id)?.flatten_all())?;
                let parts = value(x).reshape(((), len))?;
                candle_nn::ops::rms_norm(&parts, &weight, epsilon)?.reshape(value(x).shape())
            }
            // Candle's fused op takes the variance as a difference of squares, which loses an encoder's small ones.
            Op::LayerNorm { x, weight, bias, epsilon } => {
                let centred = value(x).broadcast_sub(&value(x).mean_keepdim(D::Minus1)?)?;
                candle_nn::ops::rms_norm(&centred, &self.floats(weight)?.flatten_all()?, epsilon)?
                    .broadcast_add(self.floats(bias)?)
            }
            Op::AddRows { x, table } => value(x) + self.floats(table)?.reshape(value(x).shape())?,
            Op::Merge { x, side, factor, mean } => {
                let squares = value(x).reshape((side / factor, factor, side / factor, factor, ()))?.transpose(1, 2)?;
                let squares = squares.reshape(((side / factor).pow(2), factor * factor, ()))?;
                if mean { squares.mean(1) } else { squares.flatten_from(1) }
            }
            Op::MatMul { x, weight, bias } => {
                let product = self.weights[weight.0][0].forward(value(x))?;
                bias.map_or(Ok(product.clone()), |bias| product.broadcast_add(self.floats(bias)?))
            }
            Op::ByHead { x, weight, heads } => {
                let parts = value(x).chunk(heads, 1)?.into_iter().zip(&self.weights[weight.0]);
                Tensor::cat(&parts.map(|(x, weight)| weight.forward(&x.contiguous()?)).collect::<Result<Vec<_>>>()?, 1)
            }
            Op::Attention { q, kv, pool, layer, scale } => {
                self.attention(walk, (pool, layer), value(q), kv.map(|kv| kv.map(value)), scale)
            }
            Op::Convolve { x, weight, state } => match self.backend.launcher.as_ref().zip(walk.uploaded.as_ref()) {
                Some((launcher, runs)) => {
                    launcher.convolve(value(x), self.floats(weight)?, (&self.states, state), runs)
                }
                None => recurrent::convolve(value(x), self.floats(weight)?, (&self.states, state), &walk.recurrent),
            },
            Op::Delta { x, forget, strength, rate, bias, shape, state } => {
                let gates = Gates {
                    forget: value(forget),
                    strength: value(strength),
                    rate: self.floats(rate)?,
                    bias: self.floats(bias)?,
                };
                match self.backend.launcher.as_ref().zip(walk.uploaded.as_ref()) {
                    Some((launcher, runs)) => launcher.delta(shape, value(x), gates, (&self.states, state), runs),
                    None => recurrent::delta(shape, value(x), gates, (&self.states, state), &walk.recurrent),
                }
            }
            Op::Scale { x, by, weight } => {
                let scaled = if by == 1.0 { value(x).clone() } else { (value(x) * f64::from(by))? };
                weight.map_or(Ok(scaled.clone()), |weight| scaled.broadcast_mul(self.floats(weight)?))
            }
            Op::Weigh { x, gate } => value(x).broadcast_mul(value(gate)),
            Op::Cap { x, cap } => (value(x) / f64::from(cap))?.tanh()? * f64::from(cap),
            Op::Slice { x, each, first, len } => {
                value(x).reshape(((), each))?.narrow(1, first, len)?.force_contiguous()?.reshape((value(x).dim(0)?, ()))
            }
            Op::Join { a, b, parts } => {
                let rows = value(a).dim(0)?;
                Tensor::cat(&[value(a).reshape((rows * parts, ()))?, value(b).reshape((rows * parts, ()))?], 1)?
                    .reshape((rows, ()))
            }
            Op::Activate { x, activation, up } => {
                let bent = activate(value(x), activation)?;
                up.map_or(Ok(bent.clone()), |up| bent * value(up))
            }
            Op::Experts { x, scores, gate, up, down, activation, routing, biases, gains } => {
                let [biases, gains] =
                    [biases, gains].map(|id| id.map(|id| self.floats(id)?.flatten_all()?.to_vec1()).transpose());
                let matrices = [gate, up, down].map(|id| &self.weights[id.0][..]);
                mix(value(x), value(scores), matrices, activation, routing, [biases?, gains?])
            }
            Op::Add { a, b } => value(a) + value(b),
            Op::Select { x } => {
                value(x).index_select(&Tensor::from_iter(walk.batch.wanted.iter().map(|&row| row as u32), device)?, 0)
            }
        }
    }

    fn attention(
        &self,
        walk: &Walk,
        (pool, layer): (Pool, usize),
        q: &Tensor,
        kv: Option<[&Tensor; 2]>,
        scale: f32,
    ) -> Result<Tensor> {
        let pages = self.pools[pool as usize].as_ref().expect("an op names only a pool that has layers");
        let (rows, heads, span) = (&pages.layers[layer], pages.heads, pages.kind.span);
        if let (Some(launcher), Some(step)) = (&self.backend.launcher, &walk.steps[pool as usize]) {
            kv.map_or(Ok(()), |[k, v]| launcher.store(rows, heads, &pages.rope, step, k, v))?;
            return launcher.attend(rows, heads, &pages.rope, step, q, Mask { scale, span, cap: None });
        }
        let runs = Vec::from_iter(walk.runs.iter().map(|run| run.in_pool(pool)));
        let positions = runs.iter().flat_map(|run| run.position..run.position + run.len);
        let rotation = Rotation::new(&pages.kind.rope, positions.map(|at| at as f64), q.device())?;
        kv.map_or(Ok(()), |[k, v]| pages.store(layer, &runs, &rotation.turn(k, heads.key_width)?, v))?;
        attend(pages, layer, &runs, &(rotation.turn(q, heads.key_width)? * f64::from(scale))?, span)
    }

    /// The graph's output, if the nodes from `index` on are a projector that one kernel can run.
    pub(super) fn project(&self, index: usize, walk: &Walk) -> Result<Option<Tensor>> {
        let ops = Vec::from_iter(self.graph.nodes[index..].iter().take(4).map(|node| &node.op));
        let (Some(launcher), &Op::Merge { x, side, factor, mean }) = (&self.backend.launcher, ops[0]) else {
            return Ok(None);
        };
        let (norm, weight) = match ops[1..] {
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
        launcher.project(walk.value(x), Projector { side, factor, norm, weight })
    }
}

impl Walk<'_> {
    pub(super) fn value(&self, id: ValueId) -> &Tensor {
        self.values[id.0].as_ref().expect("a value lives until its last reader")
    }
}
