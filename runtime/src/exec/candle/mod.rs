//! The executor that walks the graph over Candle tensors, with the same page tables as the CPU's.
//!
//! Candle allocates each op's output and picks its kernels by batch size, so this executor has no arena, and its
//! bits may depend on the batch.

mod attention;
mod encoder;
mod pages;
mod weights;

use candle_core::quantized::QMatMul;
use candle_core::{D, Device, Module, Tensor};
use tallow_kernels::cpu::Team;
use tallow_models::graph::{Activation, Graph, Op, ValueId, WeightId};

use super::device::Rows;
use super::{Batch, Executor, Footprint, PAGE_TOKENS, PageId, Place, ReadRows, token_bytes};
use crate::Error;
use attention::{Rotation, attend};
pub(super) use encoder::CandleEncoder;
use pages::Pages;

/// Candle allocates as it goes, so these are budgets: a few of the widest activations and one tile of logits, and for a
/// stream one layer's keys and values, gathered and widened.
pub(super) fn footprint(graph: &Graph, rows: Rows, window: usize) -> Footprint {
    let widest = graph.nodes[..graph.first_selected()].iter().map(|node| node.width).max().unwrap_or(0);
    Footprint {
        weights: weights::weights_bytes(graph),
        shared: (6 * widest * rows.all + 2 * LOGIT_ROWS * graph.vocabulary()) * size_of::<f32>(),
        per_stream: 5 * window * token_bytes(graph) / graph.cache.layers,
        page: PAGE_TOKENS * token_bytes(graph),
    }
}

/// Rows of logits computed at a time, since each is as long as the vocabulary.
pub(super) const LOGIT_ROWS: usize = 64;

pub(crate) struct CandleExecutor {
    graph: Graph,
    device: Device,
    weights: Vec<QMatMul>,
    pages: Pages,
    /// For each value, the last node that reads it.
    last_reader: Vec<usize>,
}

/// What the nodes of one step share.
struct Walk<'a> {
    batch: &'a Batch<'a>,
    rotations: Vec<Rotation>,
    values: Vec<Option<Tensor>>,
}

impl CandleExecutor {
    pub fn load(graph: &Graph, read_rows: &ReadRows) -> Result<CandleExecutor, Error> {
        let device = Device::Cpu;
        let mut last_reader = vec![0; graph.nodes.len()];
        for (index, node) in graph.nodes.iter().enumerate() {
            node.op.inputs().into_iter().for_each(|input| last_reader[input.0] = index);
        }
        Ok(CandleExecutor {
            weights: weights::load(graph, read_rows, &device)?,
            pages: Pages::new(&graph.cache, &device),
            graph: graph.clone(),
            device,
            last_reader,
        })
    }

    fn begin<'a>(&self, batch: &'a Batch, values: Vec<Option<Tensor>>) -> candle_core::Result<Walk<'a>> {
        let positions = batch.runs.iter().flat_map(|run| run.position..run.position + run.len).map(|at| at as f64);
        let rotations = self.graph.cache.ropes.iter().map(|rope| Rotation::new(rope, positions.clone(), &self.device));
        Ok(Walk { batch, rotations: rotations.collect::<Result<_, _>>()?, values })
    }

    /// Runs the next node.
    fn next(&mut self, walk: &mut Walk) -> candle_core::Result<()> {
        let index = walk.values.len();
        let value = self.run(index, walk)?;
        walk.values.push(Some(value));
        for input in self.graph.nodes[index].op.inputs() {
            walk.values[input.0].take_if(|_| self.last_reader[input.0] == index);
        }
        Ok(())
    }

    fn walk(&mut self, batch: &Batch, sink: &mut dyn FnMut(usize, &mut [f32])) -> candle_core::Result<()> {
        let (mut walk, last) = (self.begin(batch, Vec::new())?, self.graph.nodes.len() - 1);
        while walk.values.len() < if batch.wanted.is_empty() { self.graph.first_selected() } else { last } {
            self.next(&mut walk)?;
        }
        // Only the last node's inputs are still alive.
        let inputs = std::mem::take(&mut walk.values);
        for first in (0..batch.wanted.len()).step_by(LOGIT_ROWS) {
            let tile = |value: &Tensor| value.narrow(0, first, LOGIT_ROWS.min(batch.wanted.len() - first));
            walk.values = inputs.iter().map(|value| value.as_ref().map(tile).transpose()).collect::<Result<_, _>>()?;
            sink(first, &mut self.run(last, &walk)?.flatten_all()?.to_vec1()?);
        }
        Ok(())
    }

    fn run(&mut self, index: usize, walk: &Walk) -> candle_core::Result<Tensor> {
        let value = |id: ValueId| walk.values[id.0].as_ref().expect("a value lives until its last reader");
        let vector = |id: WeightId| match &self.weights[id.0] {
            QMatMul::Tensor(vector) => Ok(vector),
            _ => Err(candle_core::Error::msg("a vector is not f32")),
        };
        match self.graph.nodes[index].op {
            Op::Embed { table, scale } => {
                let rows = self.weights[table.0].embedding(&Tensor::new(walk.batch.tokens, &self.device)?)?;
                let rows = (rows * f64::from(scale))?;
                for &(token, values) in walk.batch.embedded {
                    rows.slice_set(&Tensor::from_slice(values, ((), rows.dim(1)?), &self.device)?, 0, token)?;
                }
                Ok(rows)
            }
            Op::Input => Err(candle_core::Error::msg("an encoder has no input")),
            Op::RmsNorm { x, weight, epsilon } => {
                let parts = value(x).reshape(((), vector(weight)?.dim(1)?))?;
                normed(&parts, epsilon)?.broadcast_mul(vector(weight)?)?.reshape(value(x).shape())
            }
            Op::LayerNorm { x, weight, bias, epsilon } => {
                let centred = value(x).broadcast_sub(&value(x).mean_keepdim(D::Minus1)?)?;
                normed(&centred, epsilon)?.broadcast_mul(vector(weight)?)?.broadcast_add(vector(bias)?)
            }
            Op::AddRows { x, table } => value(x) + vector(table)?.reshape(value(x).shape())?,
            Op::Merge { x, side, factor, mean } => {
                let squares = value(x).reshape((side / factor, factor, side / factor, factor, ()))?.transpose(1, 2)?;
                let squares = squares.reshape(((side / factor).pow(2), factor * factor, ()))?;
                if mean { squares.mean(1) } else { squares.flatten_from(1) }
            }
            Op::MatMul { x, weight, bias } => {
                let product = self.weights[weight.0].forward(value(x))?;
                match bias {
                    Some(bias) => product.broadcast_add(vector(bias)?),
                    None => Ok(product),
                }
            }
            Op::Attention { q, k, v, layer, scale, span } => {
                let (width, rotation) = (self.graph.cache.key_width, &walk.rotations[self.graph.cache.rope_of[layer]]);
                let (q, k) = (rotation.turn(value(q), width)?, rotation.turn(value(k), width)?);
                // A run may read a page that another fills in this same step, so all are written first.
                self.pages.store(layer, walk.batch.runs, &k, value(v))?;
                attend(&self.pages, layer, walk.batch.runs, &(q * f64::from(scale))?, span)
            }
            Op::Activate { x, activation, up } => {
                let bent = if activation == Activation::Silu { value(x).silu()? } else { value(x).gelu()? };
                up.map_or(Ok(bent.clone()), |up| bent * value(up))
            }
            Op::Add { a, b } => value(a) + value(b),
            Op::Select { x } => {
                let rows = walk.batch.wanted.iter().map(|&row| row as u32);
                value(x).index_select(&Tensor::from_iter(rows, &self.device)?, 0)
            }
        }
    }
}

impl Executor for CandleExecutor {
    fn seat(&mut self, _slot: usize, _window: usize) -> Result<(), Error> {
        Ok(())
    }

    fn grow(&mut self, pages: usize) -> Result<(), Error> {
        self.pages.grow(pages);
        Ok(())
    }

    fn step(&mut self, _: &Team, batch: &Batch, sink: &mut dyn FnMut(usize, &mut [f32])) -> Result<(), Error> {
        self.walk(batch, sink).map_err(failed)
    }

    fn copy_tokens(&mut self, from: Place, to: Place, len: usize, shift: isize) -> Result<(), Error> {
        self.pages.copy(from, to, len, shift).map_err(failed)
    }

    fn export(&self, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<(), Error> {
        self.pages.export(page, len, out).map_err(failed)
    }

    fn import(&mut self, page: PageId, bytes: &[u8]) -> Result<(), Error> {
        self.pages.import(page, bytes).map_err(failed)
    }
}

fn failed(cause: candle_core::Error) -> Error {
    Error::Engine(format!("Candle failed: {cause}"))
}

fn normed(x: &Tensor, epsilon: f32) -> candle_core::Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(epsilon))?.sqrt()?)
}
