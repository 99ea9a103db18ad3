//! The executor that walks the graph over Candle tensors, with the same page tables as the CPU's.
//!
//! Candle allocates each op's output and picks its kernels by batch size, so this executor has no arena, and its
//! bits may depend on the batch.

mod attention;
mod backend;
mod encoder;
mod experts;
mod nodes;
mod pages;
mod weights;

use std::time::Instant;

pub(crate) use backend::{Backend, free_memory};
use candle_core::Tensor;
use candle_core::quantized::QMatMul;
pub(super) use encoder::CandleEncoder;
use pages::Pages;
use tallow_kernels::cpu::Team;
use tallow_kernels::cuda::{Rope, Step};
use tallow_models::graph::{Graph, Op, Pairing};

use super::device::Rows;
use super::{Batch, Executor, Footprint, PAGE_TOKENS, PageId, Place, ReadRows, Run, token_bytes};
use crate::{Device, Error, Observer, OpRun, Options};

/// Rows of logits computed at a time, since each is as long as the vocabulary.
const LOGIT_ROWS: usize = 64;

/// What Candle's and cuBLAS's own kernels and workspaces take of a GPU.
const LIBRARY_BYTES: usize = 512 << 20;

/// Candle allocates as it goes, so these are budgets: a few of the widest activations and one tile of logits. For a
/// stream, the partials of its attention on a GPU; else one layer's keys and values, gathered and widened.
pub(super) fn footprint(graph: &Graph, device: Device, rows: Rows, window: usize) -> Footprint {
    let widest = graph.nodes[..graph.first_selected()].iter().map(|node| node.width).max().unwrap_or(0);
    let (on_gpu, layer_bytes) = (matches!(device, Device::Cuda(_)), token_bytes(graph) / graph.cache.layers);
    Footprint {
        weights: weights::weights_bytes(graph, on_gpu),
        shared: 4 * (6 * widest * rows.all + 2 * LOGIT_ROWS * graph.vocabulary()) + usize::from(on_gpu) * LIBRARY_BYTES,
        per_stream: if on_gpu {
            2 * window.div_ceil(256) * graph.group() * layer_bytes
        } else {
            5 * window * layer_bytes
        },
        page: PAGE_TOKENS * token_bytes(graph),
    }
}

pub(crate) struct CandleExecutor {
    graph: Graph,
    backend: Backend,
    /// Each is one matrix, or one for each expert.
    weights: Vec<Vec<QMatMul>>,
    ropes: Vec<Rope>,
    pages: Pages,
    /// For each value, the last node that reads it.
    last_reader: Vec<usize>,
    observer: Option<Observer>,
}

/// What the nodes of one step share.
struct Walk<'a> {
    batch: &'a Batch<'a>,
    /// Its own words are the batch's tokens, and then the wanted ones' indices.
    step: Step,
    values: Vec<Option<Tensor>>,
}

impl CandleExecutor {
    /// `pages` is the planned size of the pool.
    pub fn load(graph: &Graph, read_rows: &ReadRows, options: &Options, pages: usize) -> Result<CandleExecutor, Error> {
        let (backend, mut last_reader) = (Backend::open(options)?, vec![0; graph.nodes.len()]);
        for (index, node) in graph.nodes.iter().enumerate() {
            node.op.inputs().into_iter().for_each(|input| last_reader[input.0] = index);
        }
        let (device, explain) = (&backend.device, |cause| backend.explain(cause));
        let pages = Pages::new(&graph.cache, pages, device).map_err(explain)?;
        if backend.launcher.is_some() && !pages.heads.are_supported() {
            return Err(Error::Unsupported(format!(
                "the model's heads have {} elements, and the CUDA kernels take multiples of 8 up to 576. Use --device cpu.",
                pages.heads.key_width
            )));
        }
        let ropes = graph
            .cache
            .ropes
            .iter()
            .map(|rope| Rope::new(&rope.frequencies, rope.pairing == Pairing::Adjacent, device));
        let (ropes, weights) =
            (ropes.collect::<Result<_, _>>().map_err(explain)?, weights::load(graph, read_rows, &backend)?);
        Ok(CandleExecutor {
            graph: graph.clone(),
            backend,
            weights,
            ropes,
            pages,
            last_reader,
            observer: options.observer.clone(),
        })
    }

    fn begin<'a>(&self, batch: &'a Batch, values: Vec<Option<Tensor>>) -> candle_core::Result<Walk<'a>> {
        let runs = Vec::from_iter(batch.runs.iter().map(Run::for_kernels));
        let extra = Vec::from_iter(batch.tokens.iter().copied().chain(batch.wanted.iter().map(|&row| row as u32)));
        Ok(Walk {
            batch,
            step: Step::new(&runs, self.pages.heads, self.graph.group(), &extra, &self.backend.device)?,
            values,
        })
    }

    /// Runs the next node, or a projector's several.
    fn next(&self, walk: &mut Walk) -> candle_core::Result<()> {
        let index = walk.values.len();
        if let Some(output) = self.project(index, walk)? {
            walk.values = vec![None; self.graph.nodes.len() - 1];
            walk.values.push(Some(output));
            return Ok(());
        }
        let value = self.observed(index, walk)?;
        walk.values.push(Some(value));
        for input in self.graph.nodes[index].op.inputs() {
            walk.values[input.0].take_if(|_| self.last_reader[input.0] == index);
        }
        Ok(())
    }

    fn observed(&self, index: usize, walk: &Walk) -> candle_core::Result<Tensor> {
        let Some(observer) = &self.observer else { return self.run(index, walk) };
        let (start, value) = (Instant::now(), self.run(index, walk)?);
        self.backend.device.synchronize()?;
        let (time, op, tokens) = (start..Instant::now(), &self.graph.nodes[index].op, value.dim(0)?);
        let (mut detail, mut bytes, mut macs) = (String::new(), 8 * value.elem_count(), 0);
        if let Op::MatMul { weight, .. } = op {
            let weight = &self.graph.weights[weight.0];
            (detail, macs) =
                (format!("{} {}x{}", weight.format, weight.rows, weight.cols), tokens * weight.rows * weight.cols);
            bytes += weight.format.bytes(weight.rows * weight.cols);
        } else if let Op::Attention { span, .. } = *op {
            (bytes, macs) = walk.batch.attention_work(self.pages.heads.row_len(), self.graph.group(), span, false);
        }
        let output = &if observer.tensors { value.flatten_all()?.to_vec1()? } else { Vec::new() };
        let (bytes, macs, threads) = (bytes as u64, macs as u64, &[(0, time.clone())][..observer.threads.into()]);
        (observer.listener)(&OpRun {
            op: op.name(),
            detail: &detail,
            node: index,
            tokens,
            bytes,
            macs,
            integer: false,
            time,
            threads,
            output,
        });
        Ok(value)
    }

    fn walk(&self, batch: &Batch, sink: &mut dyn FnMut(usize, &mut [f32])) -> candle_core::Result<()> {
        let (mut walk, last) = (self.begin(batch, Vec::new())?, self.graph.nodes.len() - 1);
        while walk.values.len() < if batch.wanted.is_empty() { self.graph.first_selected() } else { last } {
            self.next(&mut walk)?;
        }
        // Only the last node's inputs are still alive.
        let inputs = std::mem::take(&mut walk.values);
        for first in (0..batch.wanted.len()).step_by(LOGIT_ROWS) {
            let tile = |value: &Tensor| value.narrow(0, first, LOGIT_ROWS.min(batch.wanted.len() - first));
            walk.values = inputs.iter().map(|value| value.as_ref().map(tile).transpose()).collect::<Result<_, _>>()?;
            sink(first, &mut self.observed(last, &walk)?.flatten_all()?.to_vec1()?);
        }
        // A launch that fails must fail its own step, and not the next.
        self.backend.device.synchronize()
    }
}

impl Executor for CandleExecutor {
    fn seat(&mut self, _slot: usize, _window: usize) -> Result<(), Error> {
        Ok(())
    }

    fn grow(&mut self, pages: usize) -> Result<(), Error> {
        self.pages.grow(pages).map_err(|cause| self.backend.explain(cause))
    }

    fn step(&mut self, _: &Team, batch: &Batch, sink: &mut dyn FnMut(usize, &mut [f32])) -> Result<(), Error> {
        self.walk(batch, sink).map_err(|cause| self.backend.explain(cause))
    }

    fn copy_tokens(&mut self, from: Place, to: Place, len: usize, shift: isize) -> Result<(), Error> {
        let (pages, rows, cache) = (&self.pages, [from.row(), to.row(), len], &self.graph.cache);
        let copy = |(layer, &rope): (usize, &usize)| match &self.backend.launcher {
            Some(launcher) => launcher.copy(&pages.layers[layer], pages.heads, &self.ropes[rope], rows, shift),
            None => pages.copy(layer, &cache.ropes[rope], rows, shift),
        };
        cache.rope_of.iter().enumerate().try_for_each(copy).map_err(|cause| self.backend.explain(cause))
    }

    fn export(&self, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<(), Error> {
        self.pages.export(page, len, out).map_err(|cause| self.backend.explain(cause))
    }

    fn import(&mut self, page: PageId, bytes: &[u8]) -> Result<(), Error> {
        self.pages.import(page, bytes).map_err(|cause| self.backend.explain(cause))
    }
}

fn failed(cause: candle_core::Error) -> Error {
    Error::Engine(format!("Candle failed: {cause}"))
}
