//! The executor that runs the program over Candle tensors, with the same page tables as the CPU's.
//!
//! Candle allocates each output itself. So the program's liveness says when a tensor is dropped, and its arena is what
//! the plan sets aside for them. Candle also picks its kernels by batch size, so the bits may depend on the batch.

mod attention;
mod backend;
mod encoder;
mod experts;
mod footprint;
mod pages;
mod recurrent;
mod stages;
mod weights;

use std::time::Instant;

pub(crate) use backend::Backend;
use candle_core::quantized::QMatMul;
use candle_core::{DType, Tensor};
pub(super) use encoder::CandleEncoder;
pub(super) use footprint::footprint;
use pages::TensorPool;
use tallow_kernels::cpu::Team;
use tallow_kernels::cuda::attention::TokenCopy;
use tallow_kernels::cuda::plain::{RecurrentBatch, Step};
use tallow_kernels::ops::RecurrentSequence;
use tallow_models::graph::{Graph, ValueId};

use super::program::{MaxRows, Program};
use super::report::{Reporter, StageRun};
use super::{Batch, Capacity, Executor, KvStorage, LogitsSink, PageId, Place, Pool, ReadRows, Sequence};
use crate::{Error, Options};

pub(crate) struct CandleExecutor {
    program: Program,
    backend: Backend,
    /// Each is one matrix, or one for each expert or head.
    weights: Vec<Vec<QMatMul>>,
    pools: [Option<TensorPool>; 2],
    /// Every recurrent state, end to end.
    states: Tensor,
    reporter: Option<Reporter>,
}

/// What the stages of one forward pass share.
struct Pass<'a> {
    batch: &'a Batch<'a>,
    /// In the tail, the indices in the batch of the tokens that it runs for.
    selected: &'a [usize],
    /// What attention runs on: the batch's sequences in the body, and their selected tokens in the tail.
    sequences: Vec<Sequence<'a>>,
    /// The same for each pool, as the CUDA kernels read it.
    uploaded_sequences: [Option<Step>; 2],
    recurrent: Vec<RecurrentSequence>,
    uploaded_recurrent: Option<RecurrentBatch>,
    /// Each node's value, while it is live.
    values: Vec<Option<Tensor>>,
}

impl Pass<'_> {
    fn value(&self, id: ValueId) -> &Tensor {
        self.values[id.0].as_ref().expect("a value lives until its last reader")
    }
}

impl CandleExecutor {
    pub(super) fn load(
        graph: &Graph,
        read_rows: &ReadRows,
        options: &Options,
        rows: MaxRows,
        capacity: Capacity,
    ) -> Result<CandleExecutor, Error> {
        let backend = Backend::open(options)?;
        let explain = |cause| backend.explain(cause);
        let mut pools = [None, None];
        for pool in Pool::ALL.map(|pool| pool as usize) {
            let Some(layers) = &graph.cache.pools[pool] else { continue };
            if backend.gpu.is_some() {
                super::gpu::check_heads(layers)?;
            }
            pools[pool] = Some(TensorPool::new(layers, capacity.pages[pool], &backend.device).map_err(explain)?);
        }
        // A device has no empty buffers.
        let state_floats = (capacity.states * graph.cache.state_len).max(1);
        let states = Tensor::zeros(state_floats, DType::F32, &backend.device).map_err(explain)?;
        let weights = weights::load(graph, read_rows, &backend)?;
        // Another thread will run the steps.
        backend.device.synchronize().map_err(explain)?;
        let program = footprint::program(graph, options, rows);
        let on_gpu = backend.device.is_cuda();
        let reporter = Reporter::new(&program, options, |id| weights::held_bytes(&graph.weights[id.0], on_gpu));
        Ok(CandleExecutor { program, backend, weights, pools, states, reporter })
    }

    /// The values of a pass that has not begun.
    fn no_values(&self) -> Vec<Option<Tensor>> {
        vec![None; self.program.graph.nodes.len()]
    }

    fn begin<'a>(&self, batch: &'a Batch, values: Vec<Option<Tensor>>) -> candle_core::Result<Pass<'a>> {
        let state_len = self.program.graph.cache.state_len;
        let recurrent = Vec::from_iter(batch.recurrent_sequences(state_len));
        let uploaded_recurrent = (state_len > 0).then(|| RecurrentBatch::new(&recurrent, &self.backend.device));
        Ok(Pass {
            batch,
            selected: &[],
            sequences: batch.sequences.to_vec(),
            uploaded_sequences: self.upload(batch.sequences)?,
            recurrent,
            uploaded_recurrent: uploaded_recurrent.transpose()?,
            values,
        })
    }

    fn upload(&self, sequences: &[Sequence]) -> candle_core::Result<[Option<Step>; 2]> {
        let [full, sliding] = Pool::ALL.map(|pool| {
            let pages = self.pools[pool as usize].as_ref()?;
            let sequences = Vec::from_iter(sequences.iter().map(|sequence| sequence.in_layers(&pages.kind)));
            Some(Step::new(&sequences, pages.heads, pages.kind.group, &self.backend.device))
        });
        Ok([full.transpose()?, sliding.transpose()?])
    }

    /// Runs a stage, reports it, and drops the inputs that no later stage reads.
    fn run_stage(&self, index: usize, pass: &mut Pass) -> candle_core::Result<()> {
        let start = Instant::now();
        self.compute(index, pass)?;
        if let Some(reporter) = &self.reporter {
            self.report(reporter, index, start, pass)?;
        }
        for input in self.program.stages[index].inputs() {
            if self.program.is_dead_after(input, index) {
                pass.values[input.0] = None;
            }
        }
        Ok(())
    }

    fn report(&self, reporter: &Reporter, index: usize, start: Instant, pass: &Pass) -> candle_core::Result<()> {
        self.backend.device.synchronize()?;
        let time = start..Instant::now();
        let value = pass.value(self.program.stages[index].last());
        let output = if reporter.observer.tensors { value.flatten_all()?.to_vec1()? } else { Vec::new() };
        // Candle's threads cannot be watched, so the whole stage counts as the first one's.
        let threads = Vec::from_iter(reporter.observer.threads.then(|| (0, time.clone())));
        let only_wanted = index >= self.program.tail_start;
        let run = StageRun { index, rows: value.dim(0)?, only_wanted, time, threads: &threads, output: &output };
        reporter.report(&self.program, pass.batch, run);
        Ok(())
    }

    fn forward(&self, batch: &Batch, sink: &mut dyn LogitsSink) -> candle_core::Result<()> {
        let mut pass = self.begin(batch, self.no_values())?;
        for index in self.program.body() {
            self.run_stage(index, &mut pass)?;
        }
        let tail_rows = self.program.max_rows.tail;
        for (tail_pass, selected) in batch.wanted.chunks(tail_rows).enumerate() {
            pass.selected = selected;
            if self.program.tail_attends {
                pass.sequences = batch.selected_sequences(selected).collect();
                pass.uploaded_sequences = self.upload(&pass.sequences)?;
            }
            for index in self.program.tail() {
                self.run_stage(index, &mut pass)?;
            }
            let first_row = tail_pass * tail_rows;
            if let Some(hidden) = self.program.hidden_for(sink) {
                sink.take_hidden(first_row..first_row + selected.len(), &pass.value(hidden).flatten_all()?.to_vec1()?);
            }
            sink.take_rows(first_row, &mut self.take_output(&mut pass)?);
        }
        // A launch that fails must fail its own step, and not the next.
        self.backend.device.synchronize()
    }

    /// Moves the graph's output to the host.
    fn take_output(&self, pass: &mut Pass) -> candle_core::Result<Vec<f32>> {
        let output = pass.values[self.program.output().0].take().expect("the last stage has run");
        output.flatten_all()?.to_vec1()
    }

    /// Has `work` use a pool, if the model has layers for it.
    fn with_pool(&self, pool: Pool, work: impl FnOnce(&TensorPool) -> candle_core::Result<()>) -> Result<(), Error> {
        self.pools[pool as usize].as_ref().map_or(Ok(()), work).map_err(|cause| self.backend.explain(cause))
    }

    /// Has `work` use the state with this index, if the model has any.
    fn with_state(&self, state: usize, work: impl FnOnce(Tensor) -> candle_core::Result<()>) -> Result<(), Error> {
        let len = self.program.graph.cache.state_len;
        if len == 0 {
            return Ok(());
        }
        self.states.narrow(0, state * len, len).and_then(work).map_err(|cause| self.backend.explain(cause))
    }
}

impl Executor for CandleExecutor {
    fn prepare_slot(&mut self, _slot: usize, _window: usize) -> Result<(), Error> {
        Ok(())
    }

    fn step(&mut self, _: &Team, batch: &Batch, sink: &mut dyn LogitsSink) -> Result<(), Error> {
        self.forward(batch, sink).map_err(|cause| self.backend.explain(cause))
    }
}

impl KvStorage for CandleExecutor {
    fn grow(&mut self, pool: Pool, pages: usize) -> Result<(), Error> {
        let Some(own) = &mut self.pools[pool as usize] else { return Ok(()) };
        own.grow(pages).map_err(|cause| self.backend.explain(cause))
    }

    fn copy_tokens(&mut self, pool: Pool, from: Place, to: Place, len: usize, shift: isize) -> Result<(), Error> {
        let copy = TokenCopy { from: from.row(), to: to.row(), len, shift };
        self.with_pool(pool, |pages| pages.copy(self.backend.gpu.as_ref(), copy))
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
            let floats: Vec<f32> = own.force_contiguous()?.to_vec1()?;
            out.extend(floats.into_iter().flat_map(f32::to_le_bytes));
            Ok(())
        })
    }

    fn import_state(&mut self, state: usize, bytes: &[u8]) -> Result<(), Error> {
        self.with_state(state, |own| {
            self.states.slice_set(&Tensor::from_iter(super::floats(bytes), own.device())?, 0, state * own.dim(0)?)
        })
    }
}
