//! The executor on Tallow's own CPU kernels. A decoder's step allocates nothing once its lists have grown to fit.

mod encoder;
mod memory;
mod program;
mod report;
mod stages;
mod weights;

use std::time::Instant;

use tallow_kernels::cpu::attention::{Layer, MAX_WIDTH};
use tallow_kernels::cpu::matmul::{Experts, Product};
use tallow_kernels::cpu::{Buffer, Kernels, Team};
use tallow_kernels::ops::MAX_FUSED_MATMULS;
use tallow_models::graph::{Gates, Graph, Op, ValueId};

use super::cache_shape::shape;
use super::device::Rows;
use super::{Batch, Executor, Footprint, PageId, Place, Pool, ReadRows};
use crate::kv::pages_for;
use crate::{Error, Options, Result, arena};
pub(super) use encoder::CpuEncoder;
use memory::Memory;
use program::Program;
use report::Reporter;
use stages::Stage;
use weights::Weights;

/// The weight of a norm that has none, for any head.
static ONES: [f32; MAX_WIDTH] = [1.0; MAX_WIDTH];

fn program(graph: &Graph, kernels: Kernels, options: &Options, rows: Rows) -> Program {
    let fuse = !options.observer.as_ref().is_some_and(|observer| observer.tensors);
    Program::new(graph, kernels, rows, fuse)
}

/// The memory that a model takes with streams of `window` tokens.
pub(super) fn footprint(graph: &Graph, kernels: Kernels, options: &Options, rows: Rows, window: usize) -> Footprint {
    let program = program(graph, kernels, options, rows);
    let page_table = pages_for(window) * size_of::<PageId>();
    Footprint {
        state: graph.cache.state_bytes(),
        weights: program.weights_bytes,
        shared: program.arena_bytes(),
        per_stream: 4 * memory::slab_len(&graph.cache, window) + page_table,
        pages: graph
            .cache
            .pools
            .each_ref()
            .map(|layers| layers.as_ref().map_or(0, |layers| shape(layers, options.cache_type).page_bytes())),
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

impl CpuExecutor {
    pub(super) fn load(
        graph: &Graph,
        read: &ReadRows,
        team: &Team,
        options: &Options,
        rows: Rows,
        states: usize,
    ) -> Result<Self> {
        let kernels = options.chosen_kernels()?;
        let program = program(graph, kernels, options, rows);
        Ok(CpuExecutor {
            kernels,
            memory: Memory::new(&graph.cache, options.cache_type, states)?,
            weights: Weights::load(graph, &program, read, team)?,
            arena: Buffer::new(program.arena_bytes()).map_err(unmappable("the arena"))?,
            reporter: options
                .observer
                .clone()
                .map(|observer| Reporter::new(observer, graph, &program, options.cache_type)),
            program,
        })
    }

    fn value(&mut self, value: ValueId, rows: usize) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.arena)[self.program.value(value, rows)]
    }

    fn output(&mut self, rows: usize) -> &mut [f32] {
        self.value(ValueId(self.program.widths.len() - 1), rows)
    }

    /// Runs a stage: on the whole batch, or in the tail on the tokens `selected`.
    fn observed(&mut self, team: &Team, index: usize, batch: &Batch, selected: &[usize]) {
        let rows = if index < self.program.tail { batch.tokens.len() } else { selected.len() };
        let Some(threads) = self.reporter.as_ref().map(|reporter| reporter.observer.threads) else {
            return self.run(team, index, rows, batch, selected);
        };
        let start = Instant::now();
        let mut run = || self.run(team, index, rows, batch, selected);
        let ((), shifts) = if threads { team.watch(run) } else { (run(), Vec::new()) };
        let (time, output) = (start..Instant::now(), self.program.value(self.program.stages[index].last(), rows));
        if let Some(reporter) = &self.reporter {
            reporter.report(&self.program, index, batch, (time, shifts), &bytemuck::cast_slice(&self.arena)[output]);
        }
    }

    fn run(&mut self, team: &Team, index: usize, rows: usize, batch: &Batch, selected: &[usize]) {
        let CpuExecutor { kernels, program, weights, arena, memory, .. } = self;
        let (program, arena) = (&*program, bytemuck::cast_slice_mut(arena));
        let (matrix, vector) = (|id| weights.matrix(program, id), |id| weights.vector(program, id));
        let (op, out, only_selected) = match &program.stages[index] {
            Stage::Node { op, out, selected } => (op, *out, *selected),
            Stage::Products { x, products } => {
                let writes: [_; 1 + MAX_FUSED_MATMULS] = std::array::from_fn(|write| match write {
                    0 => program.space(index),
                    _ => products.get(write - 1).map_or(0..0, |fused| program.value(fused.out, rows)),
                });
                let ([space, outs @ ..], rest) = arena::split(arena, writes);
                let read = |value| rest.read(program.value(value, rows));
                let products = products.iter().zip(outs).map(|(fused, out)| Product {
                    weight: matrix(fused.weight),
                    bias: fused.bias.map(vector),
                    activation: fused.activation,
                    up: fused.up.map(matrix),
                    residual: fused.residual.map(read),
                    out,
                });
                return kernels.matmul(team, read(*x), program.widths[x.0], bytemuck::cast_slice_mut(space), products);
            }
        };
        let ([out, space], rest) = arena::split(arena, [program.value(out, rows), program.space(index)]);
        let read = |value| rest.read(program.value(value, rows));
        match *op {
            Op::Embed { table, scale, by } => {
                kernels.embed(team, matrix(table), &batch.rows(by), out);
                out.iter_mut().filter(|_| scale != 1.0).for_each(|value| *value *= scale);
                for &(token, values) in batch.embedded.iter().filter(|_| index == 0) {
                    out[token * program.widths[0]..][..values.len()].copy_from_slice(values);
                }
            }
            // The encoder has written it.
            Op::Input => {}
            Op::LayerNorm { x, weight, bias, epsilon } => {
                kernels.layer_norm(team, read(x), [weight, bias].map(vector), epsilon, out)
            }
            Op::AddRows { x, table } => kernels.add(team, read(x), vector(table), out),
            Op::Merge { x, side, factor, mean } => {
                kernels.merge(team, rest.read(program.value(x, batch.tokens.len())), side, factor, mean, out);
            }
            Op::RmsNorm { x, len, weight, epsilon } => {
                kernels.rms_norm(team, read(x), weight.map_or_else(|| &ONES[..len], vector), epsilon, out)
            }
            Op::MatMul { .. } => unreachable!("matmuls are lowered to products"),
            Op::ByHead { x, weight, .. } => kernels.by_head(team, read(x), matrix(weight), space, out),
            Op::Attention { q, kv, pool, layer, scale } => {
                let (kv, wanted) = (kv.map(|kv| kv.map(read)), only_selected.then_some(batch.wanted));
                memory.attend(kernels, team, pool, Layer { index: layer, q: read(q), kv, scale, wanted }, out);
            }
            Op::Convolve { x, weight, state } => {
                let taps = vector(weight).len() / program.widths[x.0];
                kernels.convolve(team, read(x), vector(weight), taps, memory.layer(state), out);
            }
            Op::Delta { x, forget, strength, rate, bias, shape, state } => {
                let gates =
                    Gates { forget: read(forget), strength: read(strength), rate: vector(rate), bias: vector(bias) };
                kernels.delta(team, shape, read(x), gates, memory.layer(state), out);
            }
            Op::Scale { x, by, weight } => {
                let factor = by * weight.map_or(1.0, |weight| vector(weight)[0]);
                kernels.scale(team, read(x), program.widths[x.0], |_| factor, out);
            }
            Op::Weigh { x, gate } => {
                let gates = read(gate);
                kernels.scale(team, read(x), program.widths[x.0], |row| gates[row], out);
            }
            Op::Cap { x, cap } => kernels.cap(team, read(x), cap, out),
            Op::Slice { x, each, first, len } => kernels.slice(team, read(x), each, first..first + len, out),
            Op::Join { a, b, parts } => {
                kernels.join(team, [a, b].map(read), [a, b].map(|one| program.widths[one.0] / parts), out)
            }
            Op::Activate { x, activation, up } => kernels.activate(team, activation, read(x), up.map(read), out),
            Op::Experts { x, scores, gate, up, down, activation, routing, biases, gains } => {
                let ([gate, up, down], [biases, gains]) =
                    ([gate, up, down].map(matrix), [biases, gains].map(|id| id.map(vector)));
                let experts = Experts { gate, up, down, activation, routing, biases, gains };
                kernels.experts(team, read(x), read(scores), experts, space, out);
            }
            Op::Add { a, b } => kernels.add(team, read(a), read(b), out),
            Op::Select { x } => {
                let (all, width) = (rest.read(program.value(x, batch.tokens.len())), program.widths[x.0]);
                for (out, token) in out.chunks_exact_mut(width).zip(selected) {
                    out.copy_from_slice(&all[token * width..][..width]);
                }
            }
        }
    }
}

impl Executor for CpuExecutor {
    fn seat(&mut self, slot: usize, window: usize) -> Result<()> {
        self.memory.slabs.resize(slot, memory::slab_len(&self.program.cache, window));
        Ok(())
    }

    fn grow(&mut self, pool: Pool, pages: usize) -> Result<()> {
        self.memory.pages[pool as usize]
            .iter_mut()
            .try_for_each(|own| own.grow(pages))
            .map_err(unmappable("more KV pages"))
    }

    fn step(&mut self, team: &Team, batch: &Batch, sink: &mut dyn FnMut(usize, &mut [f32])) -> Result<()> {
        self.memory.plan(batch);
        let Program { tail, tail_rows, tail_attends, .. } = self.program;
        (0..tail).for_each(|index| self.observed(team, index, batch, &[]));
        for (tile, selected) in batch.wanted.chunks(tail_rows).enumerate() {
            if tail_attends {
                self.memory.plan_attention(|| batch.narrowed(selected));
            }
            (tail..self.program.stages.len()).for_each(|index| self.observed(team, index, batch, selected));
            sink(tile * tail_rows, self.output(selected.len()));
        }
        Ok(())
    }

    fn copy_tokens(&mut self, pool: Pool, from: Place, to: Place, len: usize, shift: isize) -> Result<()> {
        let (from, to) = ((from.page, from.offset), (to.page, to.offset));
        self.memory.pages[pool as usize].iter_mut().for_each(|pages| pages.copy(from, to, len, shift));
        Ok(())
    }

    fn export(&self, pool: Pool, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<()> {
        self.memory.pages[pool as usize].iter().for_each(|pages| pages.export(page, len, out));
        Ok(())
    }

    fn import(&mut self, pool: Pool, page: PageId, bytes: &[u8]) -> Result<()> {
        self.memory.pages[pool as usize].iter_mut().for_each(|pages| pages.import(page, bytes));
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
        self.memory.state_mut(state).iter_mut().zip(super::floats(bytes)).for_each(|(to, from)| *to = from);
        Ok(())
    }
}
