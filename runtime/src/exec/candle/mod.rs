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
mod recurrent;
mod report;
mod weights;

pub(crate) use backend::{Backend, free_memory};
use candle_core::quantized::QMatMul;
use candle_core::{DType, Tensor};
pub(super) use encoder::CandleEncoder;
use pages::TensorPool;
use tallow_kernels::cpu::Team;
use tallow_kernels::cuda::{MAX_WIDTH, RecurrentBatch, SPLIT, Step};
use tallow_models::graph::{Graph, Layers, ValueId};

use super::device::Rows;
use super::{Batch, Capacity, Executor, Footprint, PAGE_TOKENS, PageId, Place, Pool, ReadRows, Run};
use crate::{Device, Error, Observer, Options};

/// Rows of logits computed at a time, since each is as long as the vocabulary.
const LOGIT_ROWS: usize = 64;

/// What Candle's and cuBLAS's own kernels and workspaces take of a GPU.
const LIBRARY_BYTES: usize = 512 << 20;

/// Candle allocates as it goes, so these are budgets: a few of the widest activations and one tile of logits. For a
/// stream, the partials of its attention on a GPU; else one layer's keys and values, gathered and widened.
pub(super) fn footprint(graph: &Graph, device: Device, rows: Rows, window: usize) -> Footprint {
    let widest = graph.nodes[..graph.first_selected()].iter().map(|node| node.width).max().unwrap_or(0);
    let on_gpu = matches!(device, Device::Cuda(_));
    let per_stream = |layers: &Layers| {
        layers.row_len() * if on_gpu { 4 * window.div_ceil(SPLIT) * layers.group } else { 10 * window }
    };
    Footprint {
        state: graph.cache.state_bytes(),
        weights: weights::weights_bytes(graph, on_gpu),
        shared: 4 * (6 * widest * rows.all + 2 * LOGIT_ROWS * graph.outputs()) + usize::from(on_gpu) * LIBRARY_BYTES,
        per_stream: graph.cache.pools.iter().flatten().map(per_stream).max().unwrap_or(0),
        pages: Pool::ALL.map(|pool| PAGE_TOKENS * graph.cache.token_bytes(pool)),
    }
}

pub(crate) struct CandleExecutor {
    graph: Graph,
    backend: Backend,
    /// Each is one matrix, or one for each expert.
    weights: Vec<Vec<QMatMul>>,
    pools: [Option<TensorPool>; 2],
    /// Every recurrent state, end to end.
    states: Tensor,
    /// For each value, the last node that reads it.
    last_reader: Vec<usize>,
    observer: Option<Observer>,
}

/// What the nodes of one step share.
struct Walk<'a> {
    batch: &'a Batch<'a>,
    /// Those of the rows that nodes work on by now, and the same in each pool for a launcher.
    runs: Vec<Run<'a>>,
    steps: [Option<Step>; 2],
    recurrent: Vec<tallow_kernels::ops::RecurrentSequence>,
    uploaded: Option<RecurrentBatch>,
    values: Vec<Option<Tensor>>,
}

impl CandleExecutor {
    pub fn load(
        graph: &Graph,
        read_rows: &ReadRows,
        options: &Options,
        capacity: Capacity,
    ) -> Result<CandleExecutor, Error> {
        let (backend, mut last_reader) = (Backend::open(options)?, vec![0; graph.nodes.len()]);
        for (index, node) in graph.nodes.iter().enumerate() {
            node.op.inputs().into_iter().for_each(|input| last_reader[input.0] = index);
        }
        let (device, explain) = (&backend.device, |cause| backend.explain(cause));
        let [full, sliding] = Pool::ALL.map(|pool| pool as usize).map(|pool| {
            graph.cache.pools[pool]
                .as_ref()
                .map(|kind| TensorPool::new(kind, capacity.pages[pool], device).map_err(explain))
                .transpose()
        });
        let pools = [full?, sliding?];
        if let Some(pages) =
            pools.iter().flatten().find(|pages| backend.launcher.is_some() && !pages.heads.are_supported())
        {
            return Err(Error::Unsupported(format!(
                "the model's keys have {} elements and its values {}, and the CUDA kernels take multiples of 8 up to \
                 {MAX_WIDTH}. Use --device cpu.",
                pages.heads.key_width, pages.heads.value_width
            )));
        }
        // A device has no empty buffers.
        let states =
            Tensor::zeros((capacity.states * graph.cache.state_len).max(1), DType::F32, device).map_err(explain)?;
        let (weights, observer) = (weights::load(graph, read_rows, &backend)?, options.observer.clone());
        Ok(CandleExecutor { graph: graph.clone(), backend, weights, pools, states, last_reader, observer })
    }

    fn begin<'a>(&self, batch: &'a Batch, values: Vec<Option<Tensor>>) -> candle_core::Result<Walk<'a>> {
        let (runs, state_len) = (batch.runs.to_vec(), self.graph.cache.state_len);
        let recurrent = Vec::from_iter(batch.recurrent(state_len));
        let uploaded = (state_len > 0).then(|| RecurrentBatch::new(&recurrent, &self.backend.device)).transpose()?;
        Ok(Walk { batch, steps: self.upload(&runs)?, runs, recurrent, uploaded, values })
    }

    fn upload(&self, runs: &[Run]) -> candle_core::Result<[Option<Step>; 2]> {
        let [full, sliding] = Pool::ALL.map(|pool| {
            let runs = Vec::from_iter(runs.iter().map(|run| run.in_pool(pool)));
            let upload = |pages: &TensorPool| Step::new(&runs, pages.heads, pages.kind.group, &self.backend.device);
            self.pools[pool as usize].as_ref().map(upload).transpose()
        });
        Ok([full?, sliding?])
    }

    fn with_pool(&self, pool: Pool, work: impl FnOnce(&TensorPool) -> candle_core::Result<()>) -> Result<(), Error> {
        self.pools[pool as usize].as_ref().map_or(Ok(()), work).map_err(|cause| self.backend.explain(cause))
    }

    /// Has `work` use the state with this index, if the model has any.
    fn with_state(&self, state: usize, work: impl FnOnce(Tensor) -> candle_core::Result<()>) -> Result<(), Error> {
        let len = self.graph.cache.state_len;
        if len == 0 {
            return Ok(());
        }
        self.states.narrow(0, state * len, len).and_then(work).map_err(|cause| self.backend.explain(cause))
    }

    /// RecurrentBatch the next node, or a projector's several.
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

    fn walk(&self, batch: &Batch, sink: &mut dyn FnMut(usize, &mut [f32])) -> candle_core::Result<()> {
        let (mut walk, head) = (self.begin(batch, Vec::new())?, self.graph.head());
        (0..self.graph.first_selected()).try_for_each(|_| self.next(&mut walk))?;
        if !batch.wanted.is_empty() {
            if self.graph.attends_after_selecting() {
                walk.runs = batch.narrowed(batch.wanted).collect();
                walk.steps = self.upload(&walk.runs)?;
            }
            (walk.values.len()..head).try_for_each(|_| self.next(&mut walk))?;
        }
        // Only the head's inputs are still alive.
        let inputs = std::mem::take(&mut walk.values);
        for first in (0..batch.wanted.len()).step_by(LOGIT_ROWS) {
            let tile = |value: &Tensor| value.narrow(0, first, LOGIT_ROWS.min(batch.wanted.len() - first));
            walk.values = inputs.iter().map(|value| value.as_ref().map(tile).transpose()).collect::<Result<_, _>>()?;
            (head..self.graph.nodes.len()).try_for_each(|_| self.next(&mut walk))?;
            sink(first, &mut walk.value(ValueId(self.graph.nodes.len() - 1)).flatten_all()?.to_vec1()?);
        }
        // A launch that fails must fail its own step, and not the next.
        self.backend.device.synchronize()
    }
}

impl Executor for CandleExecutor {
    fn seat(&mut self, _slot: usize, _window: usize) -> Result<(), Error> {
        Ok(())
    }

    fn grow(&mut self, pool: Pool, pages: usize) -> Result<(), Error> {
        self.pools[pool as usize]
            .iter_mut()
            .try_for_each(|own| own.grow(pages))
            .map_err(|cause| self.backend.explain(cause))
    }

    fn step(&mut self, _: &Team, batch: &Batch, sink: &mut dyn FnMut(usize, &mut [f32])) -> Result<(), Error> {
        self.walk(batch, sink).map_err(|cause| self.backend.explain(cause))
    }

    fn copy_tokens(&mut self, pool: Pool, from: Place, to: Place, len: usize, shift: isize) -> Result<(), Error> {
        self.with_pool(pool, |pages| pages.copy(self.backend.launcher.as_ref(), [from.row(), to.row(), len], shift))
    }

    fn export(&self, pool: Pool, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<(), Error> {
        self.with_pool(pool, |pages| pages.export(page, len, out))
    }

    fn import(&mut self, pool: Pool, page: PageId, bytes: &[u8]) -> Result<(), Error> {
        self.with_pool(pool, |pages| pages.import(page, bytes))
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<(), Error> {
        self.with_state(from, |state| self.states.slice_set(&state.force_contiguous()?, 0, to * state.dim(0)?))
    }

    fn export_state(&self, state: usize, out: &mut Vec<u8>) -> Result<(), Error> {
        self.with_state(state, |own| {
            own.force_contiguous()?.to_vec1().map(|floats| out.extend(floats.into_iter().flat_map(f32::to_le_bytes)))
        })
    }

    fn import_state(&mut self, state: usize, bytes: &[u8]) -> Result<(), Error> {
        self.with_state(state, |own| {
            self.states.slice_set(&Tensor::from_iter(super::floats(bytes), own.device())?, 0, state * own.dim(0)?)
        })
    }
}

fn failed(cause: candle_core::Error) -> Error {
    Error::Engine(format!("Candle failed: {cause}"))
}
