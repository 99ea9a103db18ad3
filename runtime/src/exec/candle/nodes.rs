//! Each op of the graph, over Candle tensors.

use candle_core::quantized::QMatMul;
use candle_core::{D, DType, Result, Tensor};
use tallow_kernels::cuda::{Mask, Projector};
use tallow_models::graph::{Op, ValueId, WeightId};

use super::attention::{Rotation, attend};
use super::experts::{activate, mix};
use super::{CandleExecutor, Walk};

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
            Op::Embed { table, scale } => {
                let rows = self.weights[table.0][0].embedding(&walk.step.extra(0, walk.batch.tokens.len())?)?;
                let rows = (rows.to_dtype(DType::F32)? * f64::from(scale))?;
                for &(token, values) in walk.batch.embedded {
                    rows.slice_set(&Tensor::from_slice(values, ((), rows.dim(1)?), device)?, 0, token)?;
                }
                Ok(rows)
            }
            Op::Input => Err(candle_core::Error::msg("an encoder has no input")),
            Op::RmsNorm { x, weight, epsilon } => {
                let weight = self.floats(weight)?.flatten_all()?;
                let parts = value(x).reshape(((), weight.dim(0)?))?;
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
            Op::Attention { q, k, v, layer, scale, span } => {
                self.attention(walk, layer, [q, k, v].map(value), Mask { scale, span, cap: None })
            }
            Op::Activate { x, activation, up } => {
                let bent = activate(value(x), activation)?;
                up.map_or(Ok(bent.clone()), |up| bent * value(up))
            }
            Op::Experts { x, scores, gate, up, down, activation, routing } => {
                mix(value(x), value(scores), [gate, up, down].map(|id| &self.weights[id.0][..]), activation, routing)
            }
            Op::Add { a, b } => value(a) + value(b),
            Op::Select { x } => {
                value(x).index_select(&walk.step.extra(walk.batch.tokens.len(), walk.batch.wanted.len())?, 0)
            }
        }
    }

    fn attention(&self, walk: &Walk, layer: usize, [q, k, v]: [&Tensor; 3], mask: Mask) -> Result<Tensor> {
        let (pool, heads, rope) = (&self.pages.layers[layer], self.pages.heads, self.graph.cache.rope_of[layer]);
        if let Some(launcher) = &self.backend.launcher {
            launcher.store(pool, heads, &self.ropes[rope], &walk.step, k, v)?;
            return launcher.attend(pool, heads, &self.ropes[rope], &walk.step, q, mask);
        }
        let positions = walk.batch.runs.iter().flat_map(|run| run.position..run.position + run.len);
        let rotation = Rotation::new(&self.graph.cache.ropes[rope], positions.map(|at| at as f64), q.device())?;
        self.pages.store(layer, walk.batch.runs, &rotation.turn(k, heads.key_width)?, v)?;
        attend(
            &self.pages,
            layer,
            walk.batch.runs,
            &(rotation.turn(q, heads.key_width)? * f64::from(mask.scale))?,
            mask.span,
        )
    }

    /// The graph's output, if the nodes from `index` on are a projector that one kernel can run.
    pub(super) fn project(&self, index: usize, walk: &Walk) -> Result<Option<Tensor>> {
        let ops = Vec::from_iter(self.graph.nodes[index..].iter().take(4).map(|node| &node.op));
        let (Some(launcher), &Op::Merge { x, side, factor, mean }) = (&self.backend.launcher, ops[0]) else {
            return Ok(None);
        };
        let (norm, weight) = match ops[1..] {
            [&Op::MatMul { weight, bias: None, .. }] if !mean => (None, weight),
            [&Op::RmsNorm { weight: norm, epsilon, .. }, &Op::MatMul { weight, bias: None, .. }] if mean => {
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
    fn value(&self, id: ValueId) -> &Tensor {
        self.values[id.0].as_ref().expect("a value lives until its last reader")
    }
}
