//! The executor on Tallow's own CPU kernels. A decoder's step allocates nothing once its lists have grown to fit.

mod arena;
mod encoder;
mod memory;
mod packed_copy;
mod packing;
mod stages;
mod weights;

use std::time::Instant;

use rayon::ThreadPool;
use tallow_kernels::cpu::{Buffer, Kernels, Team};
use tallow_models::graph::{Cache, Graph, Head, ValueId};

use super::cache_shape::shape;
use super::program::{MaxRows, Program, Stage};
use super::report::{Reporter, StageRun};
use super::{
    Batch, Executor, Footprint, GraphChange, KvPart, KvStorage, LogitsSink, PageId, Place, Pool, WeightSource,
    pages_for, take_front,
};
use crate::{Error, Options, Result};
pub(super) use encoder::CpuEncoder;
use memory::Memory;
pub(super) use packed_copy::Original;
pub(crate) use packed_copy::PackedCopy;
use packing::Packing;
use stages::StageCall;
use weights::Weights;

/// The memory that a model takes with streams of `window` tokens.
pub(super) fn footprint(graph: &Graph, kernels: Kernels, options: &Options, rows: MaxRows, window: usize) -> Footprint {
    let packing = Packing::new(graph, kernels);
    let program = Program::new(graph, options, rows, &packing);
    let page_table = pages_for(window) * size_of::<PageId>();
    let page_bytes =
        |layers: &Option<_>| layers.as_ref().map_or(0, |layers| shape(layers, options.cache_type).page_bytes());
    Footprint {
        state: graph.cache.state_bytes(),
        weights: packing.total_bytes(),
        mapped: 0,
        shared: program.arena_bytes(),
        per_stream: size_of::<f32>() * memory::slab_len(&graph.cache, window) + page_table,
        pages: graph.cache.pools.each_ref().map(page_bytes),
    }
}

pub(super) fn log_kernels(kernels: Kernels) {
    tracing::info!("the kernels use {}", kernels.isa());
    if !kernels.exact() {
        tracing::warn!("an inexact kernel was chosen, so an answer may depend on what else is in its batch");
    }
}

fn unmappable(what: &str) -> impl Fn(std::io::Error) -> Error {
    move |error| {
        Error::OutOfMemory(format!("there is no memory for {what}: {error}. Free some, or use a smaller model."))
    }
}

pub(crate) struct CpuExecutor {
    kernels: Kernels,
    program: Program,
    weights: Weights,
    arena: Buffer,
    memory: Memory,
    reporter: Option<Reporter>,
}

/// All that a [`CpuExecutor`] needs to run another graph.
pub(super) struct Replacement {
    program: Program,
    weights: Weights,
    arena: Buffer,
    reporter: Option<Reporter>,
}

impl CpuExecutor {
    pub(super) fn load(
        graph: &Graph,
        WeightSource { read, packed_copy }: WeightSource,
        threads: &ThreadPool,
        options: &Options,
        rows: MaxRows,
        states: usize,
    ) -> Result<Self> {
        let kernels = options.chosen_kernels()?;
        let packing = Packing::new(graph, kernels);
        let program = Program::new(graph, options, rows, &packing);
        Ok(CpuExecutor {
            kernels,
            reporter: Reporter::new(&program, options, |id| packing.weights[id.0].bytes.len()),
            memory: Memory::new(&graph.cache, options.cache_type, states)?,
            weights: match packed_copy {
                Some(copy) => Weights::mapped(packing, copy),
                None => Weights::load(graph, packing, read, threads)?,
            },
            arena: Buffer::new(program.arena_bytes()).map_err(unmappable("the arena"))?,
            program,
        })
    }

    /// The half of [`Executor::change_graph`] that can fail.
    pub(super) fn prepare_change(&self, change: GraphChange) -> Result<Replacement> {
        let weights = self.weights.changed(&self.program.graph, change, self.kernels)?;
        let program = Program::new(change.graph, change.options, self.program.max_rows, &weights.packing);
        Ok(Replacement {
            reporter: Reporter::new(&program, change.options, |id| weights.packing.weights[id.0].bytes.len()),
            arena: Buffer::new(program.arena_bytes()).map_err(unmappable("the arena"))?,
            program,
            weights,
        })
    }

    pub(super) fn finish_change(&mut self, replacement: Replacement) {
        Replacement { program: self.program, weights: self.weights, arena: self.arena, reporter: self.reporter } =
            replacement;
    }

    pub(super) fn cache(&self) -> &Cache {
        &self.program.graph.cache
    }

    pub(super) fn value(&mut self, value: ValueId, rows: usize) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.arena)[self.program.value_range(value, rows)]
    }

    fn output(&mut self, rows: usize) -> &mut [f32] {
        self.value(self.program.output(), rows)
    }

    /// Prepares for the body's stages.
    pub(super) fn begin_body(&mut self, batch: &Batch) {
        self.memory.plan(batch);
    }

    /// Prepares for one run of the tail's stages.
    pub(super) fn begin_tail(&mut self, batch: &Batch, selected: &[usize]) {
        if self.program.tail_attends {
            self.memory.plan_attention(|| batch.selected_sequences(selected));
        }
    }

    /// Prepares for the head's stages.
    pub(super) fn begin_head(&mut self, batch: &Batch, head: Head) {
        if head.stores_keys { self.memory.plan(batch) } else { self.memory.plan_reading(batch) }
    }

    /// Runs a stage of the body on the whole batch, or one of the tail on the tokens `selected`.
    pub(super) fn run_stage(&mut self, team: &Team, index: usize, batch: &Batch, selected: &[usize]) {
        let CpuExecutor { kernels, program, weights, arena, memory, reporter } = self;
        let arena: &mut [f32] = bytemuck::cast_slice_mut(arena);
        let in_tail = index >= program.tail_start;
        let rows = if in_tail { selected.len() } else { batch.tokens.len() };
        let call = StageCall { kernels, team, program, weights, batch, index, rows, selected };
        let Some(reporter) = reporter else { return call.run(arena, memory) };

        let start = Instant::now();
        let mut run = || call.run(arena, memory);
        let ((), busy) = if reporter.observer.threads { team.watch(run) } else { (run(), Vec::new()) };
        let time = start..Instant::now();
        let stage = &program.stages[index];
        let stage_run = StageRun {
            index,
            rows,
            only_wanted: in_tail || matches!(stage, Stage::Node { feeds_only_select: true, .. }),
            time,
            threads: &Vec::from_iter(busy.iter().map(|span| (span.thread, span.start..span.end))),
            output: if reporter.observer.tensors { &arena[program.value_range(stage.last(), rows)] } else { &[] },
        };
        reporter.report(program, batch, stage_run);
    }
}

impl Executor for CpuExecutor {
    fn prepare_slot(&mut self, slot: usize, window: usize) -> Result<()> {
        self.memory.slabs.resize(slot, memory::slab_len(&self.program.graph.cache, window));
        Ok(())
    }

    fn step(&mut self, team: &Team, batch: &Batch, sink: &mut dyn LogitsSink) -> Result<()> {
        self.begin_body(batch);
        for index in self.program.body() {
            self.run_stage(team, index, batch, &[]);
        }
        let tail_rows = self.program.max_rows.tail;
        for (pass, selected) in batch.wanted.chunks(tail_rows).enumerate() {
            self.begin_tail(batch, selected);
            for index in self.program.tail() {
                self.run_stage(team, index, batch, selected);
            }
            let first_row = pass * tail_rows;
            if let Some(hidden) = self.program.hidden_for(sink) {
                sink.take_hidden(first_row..first_row + selected.len(), self.value(hidden, selected.len()));
            }
            sink.take_rows(first_row, self.output(selected.len()));
        }
        Ok(())
    }

    fn change_graph(&mut self, change: GraphChange) -> Result<()> {
        self.finish_change(self.prepare_change(change)?);
        Ok(())
    }

    fn run_head(&mut self, team: &Team, batch: &Batch, hidden: &[f32], sink: &mut dyn LogitsSink) -> Result<()> {
        let head = self.program.graph.head.expect("only a model with a head drafts with one");
        let rows = batch.tokens.len();
        self.begin_head(batch, head);
        self.value(head.input, rows).copy_from_slice(hidden);
        for index in self.program.head() {
            self.run_stage(team, index, batch, batch.wanted);
        }
        sink.take_hidden(0..rows, self.value(head.next_hidden, rows));
        sink.take_rows(0, self.value(self.program.head_output(), rows));
        Ok(())
    }
}

impl KvStorage for CpuExecutor {
    fn grow(&mut self, pool: Pool, pages: usize) -> Result<()> {
        let Some(own) = &mut self.memory.pages[pool as usize] else { return Ok(()) };
        own.grow(pages).map_err(unmappable("more KV pages"))
    }

    fn copy_tokens(&mut self, pool: Pool, from: Place, to: Place, len: usize, shift: isize) -> Result<()> {
        if let Some(pages) = &mut self.memory.pages[pool as usize] {
            pages.copy((from.page, from.offset), (to.page, to.offset), len, shift);
        }
        Ok(())
    }

    fn export(&self, pool: Pool, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<()> {
        if let Some(pages) = &self.memory.pages[pool as usize] {
            pages.export(page, len, out);
        }
        Ok(())
    }

    fn import(&mut self, pool: Pool, page: PageId, bytes: &[u8]) -> Result<()> {
        if let Some(pages) = &mut self.memory.pages[pool as usize] {
            pages.import(page, bytes);
        }
        Ok(())
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.memory.copy_state(from, to);
        Ok(())
    }

    fn export_state(&self, state: usize, out: &mut Vec<u8>) -> Result<()> {
        out.extend(self.memory.state(state).iter().flat_map(|float| float.to_le_bytes()));
        Ok(())
    }

    fn import_state(&mut self, state: usize, bytes: &[u8]) -> Result<()> {
        for (element, float) in self.memory.state_mut(state).iter_mut().zip(super::floats(bytes)) {
            *element = float;
        }
        Ok(())
    }

    fn copy_out(&self, part: KvPart, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(match part {
            KvPart::Page(pool, page) => self.memory.pages[pool as usize].as_ref().map_or(&[], |pages| pages.page(page)),
            KvPart::State(state) => bytemuck::cast_slice(self.memory.state(state)),
        });
        Ok(())
    }

    fn copy_in(&mut self, part: KvPart, bytes: &mut &[u8]) -> Result<()> {
        let own = match part {
            KvPart::Page(pool, page) => match &mut self.memory.pages[pool as usize] {
                Some(pages) => pages.page_mut(page),
                None => return Ok(()),
            },
            KvPart::State(state) => bytemuck::cast_slice_mut(self.memory.state_mut(state)),
        };
        own.copy_from_slice(take_front(bytes, own.len())?);
        Ok(())
    }
}
