//! Each kind of stage, on the CPU's kernels and in the arena.

use tallow_kernels::cpu::attention::Layer;
use tallow_kernels::cpu::matmul::{Experts, Product};
use tallow_kernels::cpu::{Kernels, Team};
use tallow_kernels::ops::{MAX_FUSED_MATMULS, Merge};
use tallow_models::graph::{Gates, Op, ValueId};

use super::arena;
use super::memory::Memory;
use super::weights::Weights;
use crate::exec::Batch;
use crate::exec::program::{FusedMatMul, Program, Stage};

/// One stage, about to run.
pub(super) struct StageCall<'a> {
    pub kernels: &'a Kernels,
    pub team: &'a Team,
    pub program: &'a Program,
    pub weights: &'a Weights,
    pub batch: &'a Batch<'a>,
    /// The stage's index in the program.
    pub index: usize,
    /// The rows that it works on: the batch's tokens in the body, and `selected` in the tail.
    pub rows: usize,
    /// In the tail, the indices in the batch of the tokens that it runs for.
    pub selected: &'a [usize],
}

impl StageCall<'_> {
    pub fn run(&self, arena: &mut [f32], memory: &mut Memory) {
        match self.program.stages[self.index] {
            Stage::MatMuls { x, ref matmuls } => self.run_matmuls(x, matmuls, arena),
            Stage::Node { ref op, out, feeds_only_select } => self.run_node(op, out, feeds_only_select, arena, memory),
        }
    }

    fn run_matmuls(&self, x: ValueId, matmuls: &[FusedMatMul], arena: &mut [f32]) {
        let &StageCall { kernels, team, program, weights, index, rows, .. } = self;
        let writes: [_; 1 + MAX_FUSED_MATMULS] = std::array::from_fn(|write| match write {
            0 => program.workspace_range(index),
            _ => matmuls.get(write - 1).map_or(0..0, |fused| program.value_range(fused.out, rows)),
        });
        let ([workspace, outs @ ..], readable) = arena::split(arena, writes);
        let read = |value| readable.read(program.value_range(value, rows));
        let products = matmuls.iter().zip(outs).map(|(fused, out)| Product {
            weight: weights.matrix(fused.weight),
            bias: fused.bias.map(|id| weights.vector(id)),
            activation: fused.activation,
            up: fused.up.map(|id| weights.matrix(id)),
            up_bias: None,
            residual: fused.residual.map(read),
            out,
        });
        kernels.matmul(team, read(x), program.width(x), bytemuck::cast_slice_mut(workspace), products);
    }

    /// Writes the images' rows over those of a value, if it takes them.
    fn place_images(&self, value: ValueId, out: &mut [f32]) {
        let Some(part) = self.program.graph.image_part(value) else { return };
        let width = self.program.width(value);
        for image in self.batch.images {
            out[image.first_token * width..][..image.tokens * width].copy_from_slice(&image.part(part, width));
        }
    }

    fn run_node(&self, op: &Op, value: ValueId, only_wanted: bool, arena: &mut [f32], memory: &mut Memory) {
        let &StageCall { kernels, team, program, weights, batch, index, rows, selected } = self;
        let out_width = program.width(value);
        let writes = [program.value_range(value, rows), program.workspace_range(index)];
        let ([out, workspace], readable) = arena::split(arena, writes);
        let read = |value| readable.read(program.value_range(value, rows));
        let read_whole_batch = |value| readable.read(program.value_range(value, batch.tokens.len()));
        let matrix = |id| weights.matrix(id);
        let vector = |id| weights.vector(id);
        match *op {
            Op::Embed { table, scale, by } => {
                kernels.embed(team, matrix(table), &batch.embedding_rows(by), out);
                if scale != 1.0 {
                    out.iter_mut().for_each(|value| *value *= scale);
                }
                self.place_images(value, out);
            }
            Op::ImagePart { .. } => {
                out.fill(0.0);
                self.place_images(value, out);
            }
            // It has been written already.
            Op::Input => {}
            Op::LayerNorm { x, weight, bias, epsilon } => {
                kernels.layer_norm(team, read(x), [weight, bias].map(vector), epsilon, out)
            }
            Op::AddRows { x, table } => kernels.add(team, read(x), vector(table), out),
            Op::Merge { x, side, factor, mean } => {
                kernels.merge(team, read_whole_batch(x), program.width(x), Merge { side, factor, mean }, out)
            }
            Op::RmsNorm { x, len, weight, epsilon } => {
                kernels.rms_norm(team, read(x), len, weight.map(vector), epsilon, out)
            }
            Op::MatMul { .. } => unreachable!("a matmul is lowered to a stage of its own kind"),
            Op::ByHead { x, weight, .. } => kernels.by_head(team, read(x), matrix(weight), workspace, out),
            Op::Attention { q, kv, pool, layer, scale, bias } => {
                let bias = bias.map(|bias| bias.map(vector));
                let kv = kv.map(|kv| kv.map(read));
                let wanted = only_wanted.then_some(batch.wanted);
                memory.attend(kernels, team, pool, Layer { index: layer, q: read(q), kv, scale, bias, wanted }, out);
            }
            Op::Convolve { x, weight, state } => {
                let taps = vector(weight).len() / program.width(x);
                kernels.convolve(team, read(x), vector(weight), taps, memory.layer(state), out);
            }
            Op::Delta { x, forget, strength, rate, bias, shape, state } => {
                let gates =
                    Gates { forget: read(forget), strength: read(strength), rate: vector(rate), bias: vector(bias) };
                kernels.delta(team, shape, read(x), gates, memory.layer(state), out);
            }
            Op::Delay { x, state } => kernels.delay(read(x), out_width, memory.layer(state), out),
            Op::Scale { x, by, weight } => {
                let factor = by * weight.map_or(1.0, |weight| vector(weight)[0]);
                kernels.scale(team, read(x), out_width, |_| factor, out);
            }
            Op::Weigh { x, gate } => {
                let gates = read(gate);
                kernels.scale(team, read(x), out_width, |row| gates[row], out);
            }
            Op::AdapterGain { x, adapter } => {
                let token = |row: usize| if index >= program.tail_start { selected[row] } else { row };
                kernels.scale(team, read(x), out_width, |row| batch.adapter_gain(adapter, token(row)), out);
            }
            Op::Cap { x, cap } => kernels.cap(team, read(x), cap, out),
            Op::Clamp { x, min, max } => kernels.clamp(team, read(x), min, max, out),
            Op::Standardize { x, bias, scale } => kernels.standardize(team, read(x), vector(bias), vector(scale), out),
            Op::Slice { x, each, first, len } => kernels.slice(team, read(x), each, first..first + len, out),
            Op::Join { a, b, parts } => {
                kernels.join(team, [a, b].map(read), [a, b].map(|value| program.width(value) / parts), out)
            }
            Op::Activate { x, activation, up } => kernels.activate(team, activation, read(x), up.map(read), out),
            Op::Experts { x, scores, gate, up, down, projection_biases, activation, routing, biases, gains } => {
                let [gate, up, down] = [gate, up, down].map(matrix);
                let [biases, gains] = [biases, gains].map(|id| id.map(vector));
                let projection_biases = projection_biases.map(|ids| ids.map(vector));
                let on_disk = weights.on_disk();
                let experts =
                    Experts { gate, up, down, projection_biases, activation, routing, biases, gains, on_disk };
                kernels.experts(team, read(x), read(scores), experts, workspace, out);
            }
            Op::Add { a, b } => kernels.add(team, read(a), read(b), out),
            Op::Select { x } => {
                let all = read_whole_batch(x);
                for (row, token) in out.chunks_exact_mut(out_width).zip(selected) {
                    row.copy_from_slice(&all[token * out_width..][..out_width]);
                }
            }
        }
    }
}
