//! The executor that walks the graph over Candle tensors, with the same page tables as the CPU's.
//!
//! Candle allocates each op's output and picks its kernels by batch size, so this executor has no arena, and its
//! bits may depend on the batch.

mod attention;
mod pages;
mod weights;

use candle_core::quantized::QMatMul;
use candle_core::{D, Device, Module, Tensor};
use tallow_kernels::cpu::Team;
use tallow_models::graph::{Graph, Op, ValueId, WeightId};

use super::{Batch, Executor, PageId, Place, ReadRows};
use crate::Error;
use attention::{Rotation, attend};
use pages::Pages;
pub(crate) use weights::weights_bytes;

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
    rotation: Rotation,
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

    fn walk(&mut self, batch: &Batch, sink: &mut dyn FnMut(usize, &mut [f32])) -> candle_core::Result<()> {
        let positions = batch.runs.iter().flat_map(|run| run.position..run.position + run.len);
        let rotation = Rotation::new(&self.graph.cache.rope, positions.map(|at| at as f64), &self.device)?;
        let mut walk = Walk { batch, rotation, values: Vec::new() };
        let last = self.graph.nodes.len() - 1;
        for index in 0..if batch.wanted.is_empty() { self.graph.first_selected() } else { last } {
            let value = self.run(index, &walk)?;
            walk.values.push(Some(value));
            for input in self.graph.nodes[index].op.inputs() {
                walk.values[input.0].take_if(|_| self.last_reader[input.0] == index);
            }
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
            Op::Embed { table } => self.weights[table.0].embedding(&Tensor::new(walk.batch.tokens, &self.device)?),
            Op::RmsNorm { x, weight, epsilon } => {
                let size = (value(x).sqr()?.mean_keepdim(D::Minus1)? + f64::from(epsilon))?.sqrt()?;
                value(x).broadcast_div(&size)?.broadcast_mul(vector(weight)?)
            }
            Op::MatMul { x, weight, bias } => {
                let product = self.weights[weight.0].forward(value(x))?;
                match bias {
                    Some(bias) => product.broadcast_add(vector(bias)?),
                    None => Ok(product),
                }
            }
            Op::Attention { q, k, v, layer, scale, span } => {
                let width = self.graph.cache.key_width;
                let (q, k) = (walk.rotation.turn(value(q), width)?, walk.rotation.turn(value(k), width)?);
                // A run may read a page that another fills in this same step, so all are written first.
                self.pages.store(layer, walk.batch.runs, &k, value(v))?;
                attend(&self.pages, layer, walk.batch.runs, &(q * f64::from(scale))?, span)
            }
            Op::SwiGlu { gate, up } => value(gate).silu()? * value(up),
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
