//! The executor on Tallow's own CPU kernels. A step allocates nothing once its lists have grown to fit.

mod encoder;
mod program;
mod report;
mod stages;
mod weights;

use std::time::Instant;

use tallow_kernels::cpu::attention::{self, Layer, MAX_WIDTH, Pages, Rotation, Schedule, Slabs};
use tallow_kernels::cpu::matmul::{Experts, MAX_PRODUCTS, Product};
use tallow_kernels::cpu::{Buffer, Kernels, Team};
use tallow_models::graph::{Graph, Op, Pairing, Rope, ValueId};

use super::device::Rows;
use super::{Batch, Executor, Footprint, PAGE_TOKENS, PageId, Place, ReadRows, Run};
use crate::{Error, Options, Result, arena};
pub(super) use encoder::CpuEncoder;
use program::Program;
use report::Reporter;
use stages::Stage;
use weights::Weights;

fn program(graph: &Graph, kernels: Kernels, options: &Options, rows: Rows) -> Program {
    let fuse = !options.observer.as_ref().is_some_and(|observer| observer.tensors);
    Program::new(graph, kernels, rows, fuse)
}

/// The memory that a model takes with streams of `window` tokens.
pub(super) fn footprint(graph: &Graph, kernels: Kernels, options: &Options, rows: Rows, window: usize) -> Footprint {
    let program = program(graph, kernels, options, rows);
    let page_table = window.div_ceil(PAGE_TOKENS) * size_of::<PageId>();
    Footprint {
        weights: program.weights_bytes,
        shared: program.arena_bytes(),
        per_stream: 4 * attention::slab_len(&program.shape, program.group, window) + page_table,
        page: program.shape.page_bytes(),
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
    pages: Pages,
    slabs: Slabs,
    schedule: Schedule,
    reporter: Option<Reporter>,
}

impl CpuExecutor {
    pub(super) fn load(graph: &Graph, read: &ReadRows, team: &Team, options: &Options, rows: Rows) -> Result<Self> {
        let width = graph.cache.key_width.max(graph.cache.value_width);
        if width > MAX_WIDTH {
            return Err(Error::Unsupported(format!(
                "the model's attention heads have {width} elements, and the CPU kernels take at most {MAX_WIDTH}. \
                 Try the candle-cpu device."
            )));
        }
        let kernels = options.chosen_kernels()?;
        let (program, cache) = (program(graph, kernels, options, rows), &graph.cache);
        let rotation = |rope: &Rope| Rotation {
            adjacent: rope.pairing == Pairing::Adjacent,
            frequencies: rope.frequencies.clone(),
        };
        Ok(CpuExecutor {
            kernels,
            weights: Weights::load(graph, &program, read, team)?,
            arena: Buffer::new(program.arena_bytes()).map_err(unmappable("the arena"))?,
            pages: Pages::with_rotations(
                program.shape,
                cache.ropes.iter().map(rotation).collect(),
                cache.rope_of.clone(),
            ),
            slabs: Slabs::default(),
            schedule: Schedule::default(),
            reporter: options.observer.clone().map(|observer| Reporter::new(observer, graph, &program)),
            program,
        })
    }

    fn value(&mut self, value: ValueId, rows: usize) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.arena)[self.program.value(value, rows)]
    }

    fn output(&mut self, rows: usize) -> &mut [f32] {
        self.value(ValueId(self.program.widths.len() - 1), rows)
    }

    fn plan(&mut self, batch: &Batch) {
        self.schedule.plan(&self.pages, self.program.group, batch.runs.iter().map(Run::for_kernels));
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
        let CpuExecutor { kernels, program, weights, arena, pages, slabs, schedule, .. } = self;
        let (program, arena) = (&*program, bytemuck::cast_slice_mut(arena));
        let (matrix, vector) = (|id| weights.matrix(program, id), |id| weights.vector(program, id));
        let (op, out, only_selected) = match &program.stages[index] {
            Stage::Node { op, out, selected } => (op, *out, *selected),
            Stage::Products { x, products } => {
                let writes: [_; 1 + MAX_PRODUCTS] = std::array::from_fn(|write| match write {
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
            Op::Embed { table, scale } => {
                kernels.embed(team, matrix(table), batch.tokens, out);
                out.iter_mut().filter(|_| scale != 1.0).for_each(|value| *value *= scale);
                for &(token, values) in batch.embedded {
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
            Op::RmsNorm { x, weight, epsilon } => kernels.rms_norm(team, read(x), vector(weight), epsilon, out),
            Op::MatMul { .. } => unreachable!("matmuls are lowered to products"),
            Op::Attention { q, k, v, layer, scale, span } => {
                let wanted = only_selected.then_some(batch.wanted);
                let layer = Layer { index: layer, q: read(q), k: read(k), v: read(v), scale, span, wanted };
                kernels.attention(team, pages, slabs, schedule, layer, out);
            }
            Op::Activate { x, activation, up } => kernels.activate(team, activation, read(x), up.map(read), out),
            Op::Experts { x, scores, gate, up, down, activation, routing } => {
                let [gate, up, down] = [gate, up, down].map(matrix);
                kernels.experts(
                    team,
                    read(x),
                    read(scores),
                    Experts { gate, up, down, activation, routing },
                    space,
                    out,
                );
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
        self.slabs.resize(slot, attention::slab_len(&self.program.shape, self.program.group, window));
        Ok(())
    }

    fn grow(&mut self, pages: usize) -> Result<()> {
        self.pages.grow(pages).map_err(unmappable("more KV pages"))
    }

    fn step(&mut self, team: &Team, batch: &Batch, sink: &mut dyn FnMut(usize, &mut [f32])) -> Result<()> {
        self.plan(batch);
        let Program { tail, tail_rows, .. } = self.program;
        (0..tail).for_each(|index| self.observed(team, index, batch, &[]));
        for (tile, selected) in batch.wanted.chunks(tail_rows).enumerate() {
            (tail..self.program.stages.len()).for_each(|index| self.observed(team, index, batch, selected));
            sink(tile * tail_rows, self.output(selected.len()));
        }
        Ok(())
    }

    fn copy_tokens(&mut self, from: Place, to: Place, len: usize, shift: isize) -> Result<()> {
        self.pages.copy((from.page, from.offset), (to.page, to.offset), len, shift);
        Ok(())
    }

    fn export(&self, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<()> {
        self.pages.export(page, len, out);
        Ok(())
    }

    fn import(&mut self, page: PageId, bytes: &[u8]) -> Result<()> {
        self.pages.import(page, bytes);
        Ok(())
    }
}
