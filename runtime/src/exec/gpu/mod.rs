//! The executor on Tallow's own CUDA kernels. Where a model is split, it has a CPU executor run the other stages.
//!
//! A steady decode step uploads its description, replays two graphs, and downloads each row's candidates.
//!
//! | File | What it holds |
//! |---|---|
//! | `split.rs`, `split_program.rs` | Which stages run on which side, and the memory that each side takes |
//! | `runner.rs`, `stages.rs`, `step.rs` | The GPU's side: its graphs, the launches of each stage, and a batch's description |
//! | `forms.rs`, `scratch.rs`, `weights.rs`, `memory.rs` | What that side holds, and how large it is |
//! | `storage.rs` | Pages and states across both sides |
//! | `connection.rs`, `check/` | Opening the GPU, and checking its kernels against the CPU's |

pub(super) mod check;
pub(super) mod connection;
mod encoder;
mod forms;
mod memory;
mod runner;
mod scratch;
mod split;
mod split_program;
mod stages;
mod step;
mod storage;
mod weights;

use std::ops::Range;

use bytemuck::Zeroable;
use connection::Connection;
pub(super) use encoder::GpuEncoder;
use rayon::ThreadPool;
use runner::Runner;
pub(crate) use split::Split;
use split::{Segment, Side};
pub(super) use split_program::SplitProgram;
use step::SelectedRun;
use tallow_kernels::cpu::Team;
use tallow_kernels::cuda::attention::{Heads, MAX_WIDTH, Shape};
use tallow_kernels::ops::Candidates;
use tallow_models::graph::{Layers, ValueId};

use super::cpu::CpuExecutor;
use super::{Batch, Capacity, Executor, GraphChange, LogitsSink, Need, WeightSource};
use crate::{CacheType, Error, Options, Result};

fn attention_shape(layers: &Layers) -> Shape {
    let Layers { heads, key_width, value_width, latent, group, sliding_window, .. } = *layers;
    Shape { heads: Heads { count: heads, key_width, value_width, latent }, group, sliding_window }
}

/// Fails unless the CUDA kernels take the heads of these layers.
pub(super) fn check_heads(layers: &Layers) -> Result<()> {
    let Layers { key_width, value_width, .. } = *layers;
    if attention_shape(layers).heads.are_supported() {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "the model's keys have {key_width} elements and its values {value_width}, and the CUDA kernels take multiples \
         of 8 up to {MAX_WIDTH}. Use --device cpu."
    )))
}

pub(crate) struct GpuExecutor {
    runner: Runner,
    cpu: Option<CpuExecutor>,
    split: Split,
    segments: Vec<Segment>,
    cache_type: CacheType,
    /// What the sink needs of each row of the tail's present run.
    needs: Vec<Need>,
    /// Buffers for what comes down.
    candidates: Vec<Candidates>,
    floats: Vec<f32>,
}

impl GpuExecutor {
    pub(super) fn load(
        connection: Connection,
        split_program: SplitProgram,
        weights: WeightSource,
        threads: &ThreadPool,
        options: &Options,
        capacity: Capacity,
    ) -> Result<GpuExecutor> {
        let SplitProgram { program, forms, cpu_graph, segments, split } = split_program;
        program.graph.cache.pools.iter().flatten().try_for_each(check_heads)?;
        let rows = program.max_rows;
        let runner = Runner::load(connection, forms, program, weights.read, threads, options, capacity)?;
        let load_cpu = |graph| CpuExecutor::load(&graph, weights, threads, options, rows, capacity.states);
        let cpu = cpu_graph.map(load_cpu).transpose()?;
        Ok(GpuExecutor {
            runner,
            cpu,
            split,
            segments,
            cache_type: options.cache_type,
            needs: Vec::new(),
            candidates: Vec::new(),
            floats: Vec::new(),
        })
    }

    fn explain(&self, cause: candle_core::Error) -> Error {
        self.runner.connection.explain(cause)
    }

    /// The index of the first segment that starts at this stage or after it.
    fn segment_at(&self, stage: usize) -> usize {
        self.segments.partition_point(|segment| segment.stages.start < stage)
    }

    fn output_side(&self) -> Side {
        self.segments[..self.segment_at(self.runner.program.head_start)].last().map_or(Side::Gpu, |last| last.side)
    }

    fn forward(&mut self, team: &Team, batch: &Batch, sink: &mut dyn LogitsSink) -> candle_core::Result<()> {
        let tail_rows = self.runner.program.max_rows.tail;
        let tail_start = self.segment_at(self.runner.program.tail_start);
        let head_start = self.segment_at(self.runner.program.head_start);
        // The body's description has the tail's first run in it, which is usually its only one.
        self.describe(batch, 0, batch.wanted.chunks(tail_rows).next().unwrap_or_default(), sink)?;
        self.cpu.iter_mut().for_each(|cpu| cpu.begin_body(batch));
        for segment in 0..tail_start {
            self.run_segment(segment, team, batch, &[])?;
        }
        for (pass, selected) in batch.wanted.chunks(tail_rows).enumerate() {
            if pass > 0 {
                self.describe(batch, pass * tail_rows, selected, sink)?;
            }
            self.cpu.iter_mut().for_each(|cpu| cpu.begin_tail(batch, selected));
            for segment in tail_start..head_start {
                self.run_segment(segment, team, batch, selected)?;
            }
            let first_row = pass * tail_rows;
            if let Some(hidden) = self.runner.program.hidden_for(sink) {
                let rows = first_row..first_row + selected.len();
                match (self.output_side(), &mut self.cpu) {
                    (Side::Cpu, Some(cpu)) => sink.take_hidden(rows, cpu.value(hidden, selected.len())),
                    _ => sink.take_hidden(rows, self.download(hidden, 0..selected.len())?),
                }
            }
            self.deliver(first_row, selected.len(), sink)?;
        }
        // A launch that fails must fail its own step, and not the next.
        self.runner.gpu().synchronize()
    }

    /// A head's input and results are on the GPU under any split, as the model's output is.
    fn forward_head(
        &mut self,
        team: &Team,
        batch: &Batch,
        hidden: &[f32],
        sink: &mut dyn LogitsSink,
    ) -> candle_core::Result<()> {
        let head = self.runner.program.graph.head.expect("only a model with a head drafts with one");
        self.runner.describe(batch, SelectedRun { selected: batch.wanted, needs: &[], attends: true })?;
        self.cpu.iter_mut().for_each(|cpu| cpu.begin_head(batch, head));
        self.runner.upload(head.input, 0, hidden)?;
        for segment in self.segment_at(self.runner.program.head_start)..self.segments.len() {
            self.run_segment(segment, team, batch, batch.wanted)?;
        }
        let rows = 0..batch.tokens.len();
        sink.take_hidden(rows.clone(), self.download(head.next_hidden, rows.clone())?);
        sink.take_rows(0, self.download(self.runner.program.head_output(), rows)?);
        Ok(())
    }

    fn download(&mut self, value: ValueId, rows: Range<usize>) -> candle_core::Result<&mut [f32]> {
        let len = rows.len() * self.runner.program.width(value);
        self.floats.resize(len.max(self.floats.len()), 0.0);
        self.runner.download(value, rows.start, &mut self.floats[..len])?;
        Ok(&mut self.floats[..len])
    }

    /// `selected` are the wanted tokens from index `first_row` on.
    fn describe(
        &mut self,
        batch: &Batch,
        first_row: usize,
        selected: &[usize],
        sink: &dyn LogitsSink,
    ) -> candle_core::Result<()> {
        self.needs.clear();
        self.needs.extend((first_row..first_row + selected.len()).map(|row| sink.need(row)));
        let attends = self.runner.program.tail_attends;
        self.runner.describe(batch, SelectedRun { selected, needs: &self.needs, attends })
    }

    /// Copies a segment's inputs to its side, and runs it. `selected` is empty in the body.
    fn run_segment(
        &mut self,
        segment: usize,
        team: &Team,
        batch: &Batch,
        selected: &[usize],
    ) -> candle_core::Result<()> {
        let Segment { side, ref stages, ref imports } = self.segments[segment];
        let runner = &mut self.runner;
        if let Some(cpu) = &mut self.cpu {
            for &value in imports {
                let rows = if runner.program.is_in_tail(value) { selected.len() } else { batch.tokens.len() };
                match side {
                    Side::Cpu => runner.download(value, 0, cpu.value(value, rows))?,
                    Side::Gpu => runner.upload(value, 0, cpu.value(value, rows))?,
                }
            }
            if side == Side::Cpu {
                stages.clone().for_each(|index| cpu.run_stage(team, index, batch, selected));
                return Ok(());
            }
        }
        let rows = if selected.is_empty() { batch.tokens.len() } else { selected.len() };
        // The queue stops after each stage that takes images, for their rows to be written over the tokens' own.
        let mut next = stages.start;
        for index in stages.clone().filter(|_| !batch.images.is_empty()) {
            let value = runner.program.stages[index].last();
            let Some(part) = runner.program.graph.image_part(value) else { continue };
            runner.run(next..index + 1, batch, rows)?;
            for image in batch.images {
                runner.upload(value, image.first_token, &image.part(part, runner.program.width(value)))?;
            }
            next = index + 1;
        }
        runner.run(next..stages.end, batch, rows)
    }

    /// Gives the sink what it needs of the tail's `rows`: first the candidates, and then any rows that it still needs.
    fn deliver(&mut self, first_row: usize, rows: usize, sink: &mut dyn LogitsSink) -> candle_core::Result<()> {
        let output = self.runner.program.output();
        if self.output_side() == Side::Cpu
            && let Some(cpu) = &mut self.cpu
        {
            sink.take_rows(first_row, cpu.value(output, rows));
            return Ok(());
        }
        if self.runner.layout.wants_mass.is_some() {
            self.candidates.resize(rows, Candidates::zeroed());
            self.runner.download_candidates(&mut self.candidates)?;
            sink.take_candidates(first_row, &self.candidates);
        }
        // They come down in one piece, together with any rows between them.
        let is_needed = |row: &usize| sink.need(first_row + row) != Need::Nothing;
        let (Some(first), Some(last)) = ((0..rows).find(is_needed), (0..rows).rfind(is_needed)) else { return Ok(()) };
        sink.take_rows(first_row + first, self.download(output, first..last + 1)?);
        Ok(())
    }
}

impl Executor for GpuExecutor {
    fn prepare_slot(&mut self, slot: usize, window: usize) -> Result<()> {
        self.cpu.iter_mut().try_for_each(|cpu| cpu.prepare_slot(slot, window))
    }

    fn step(&mut self, team: &Team, batch: &Batch, sink: &mut dyn LogitsSink) -> Result<()> {
        self.forward(team, batch, sink).map_err(|cause| self.explain(cause))
    }

    fn change_graph(&mut self, change: GraphChange) -> Result<()> {
        let SplitProgram { program, forms, cpu_graph, segments, .. } =
            SplitProgram::new(change.graph, self.split, change.options, self.runner.program.max_rows);
        let cpu_side = self.cpu.as_ref().zip(cpu_graph.as_ref());
        let for_cpu = cpu_side.map(|(cpu, graph)| cpu.prepare_change(GraphChange { graph, ..change })).transpose()?;
        self.runner.change_program(program, forms, change)?;
        if let Some((cpu, replacement)) = self.cpu.as_mut().zip(for_cpu) {
            cpu.finish_change(replacement);
        }
        self.segments = segments;
        Ok(())
    }

    fn run_head(&mut self, team: &Team, batch: &Batch, hidden: &[f32], sink: &mut dyn LogitsSink) -> Result<()> {
        self.forward_head(team, batch, hidden, sink).map_err(|cause| self.explain(cause))
    }
}
