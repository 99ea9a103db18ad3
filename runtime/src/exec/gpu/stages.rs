//! The launches of each kind of stage. They follow from the step's layout alone, so a graph of them can be replayed.

use tallow_kernels::cuda::attention::{Attention, Projection};
use tallow_kernels::cuda::experts::{self, Experts, Operands};
use tallow_kernels::cuda::matmul::{self, Product};
use tallow_kernels::cuda::recurrent::{self, States};
use tallow_kernels::cuda::rows::{self, Norm};
use tallow_kernels::cuda::{Launch, Span, Value, candidates};
use tallow_kernels::ops::Merge;
use tallow_models::graph::{Gates, Op, Pool, ValueId, WeightId};

use super::forms::Form;
use super::runner::Runner;
use super::step::{Rows, lookup_index};
use crate::exec::program::{FusedMatMul, Stage};

impl Runner {
    /// The rows of the body or of the tail, whichever computes this value.
    fn rows_of(&self, value: ValueId) -> &Rows {
        if self.program.is_in_tail(value) { &self.layout.tail } else { &self.layout.body }
    }

    /// A value in the arena, with its prepared form if it has one.
    pub(super) fn value(&self, id: ValueId) -> Value {
        let buffer = self.scratch.arena.words(self.program.buffer_range(id));
        let max_rows =
            if self.program.is_in_tail(id) { self.program.max_rows.tail } else { self.program.max_rows.body };
        let prepared = matches!(self.forms.of(id), Form::PreparedByWriter | Form::PreparedByReader)
            .then(|| buffer.part(size_of::<f32>() * self.forms.prepared_start(id, max_rows)..buffer.size()));
        Value { floats: buffer, prepared, rows: self.rows_of(id).padded, width: self.program.width(id) }
    }

    /// A value, with only the forms that its own stage writes.
    fn output(&self, id: ValueId) -> Value {
        let value = self.value(id);
        if self.forms.of(id) == Form::PreparedByWriter { value } else { Value { prepared: None, ..value } }
    }

    fn workspace(&self, index: usize) -> Span {
        self.scratch.arena.words(self.program.workspace_range(index))
    }

    /// Appends the launches of the stage at `index`. The tail's last stage also finds the candidates, if any are wanted.
    pub(super) fn append_launches(&self, index: usize, launches: &mut Vec<Launch>) {
        let stage = &self.program.stages[index];
        if let Some(x) = self.forms.prepared_input(stage).filter(|&x| self.forms.of(x) == Form::PreparedByReader) {
            launches.push(rows::prepare(&self.value(x)));
        }
        match *stage {
            Stage::MatMuls { x, ref matmuls } => launches.push(self.matmuls(x, matmuls)),
            Stage::Node { out, .. } if matches!(self.forms.of(out), Form::Folded(_)) => {}
            Stage::Node { ref op, out, .. } => launches.extend(self.node(op, out, index)),
        }
        if let Some(wants_mass) = self.layout.wants_mass.filter(|_| index + 1 == self.program.head_start) {
            let wants_mass = wants_mass.of(&self.scratch.description);
            launches.extend(candidates::find(&self.value(stage.last()), &wants_mass, &self.scratch.candidates));
        }
    }

    fn matmuls(&self, x: ValueId, matmuls: &[FusedMatMul]) -> Launch {
        let products = matmuls.iter().map(|fused| Product {
            weight: self.weights.matrix(fused.weight),
            bias: fused.bias.map(|id| self.weights.vector(id)),
            activation: fused.activation,
            up: fused.up.map(|id| self.weights.matrix(id)),
            up_bias: None,
            residual: fused.residual.map(|id| self.value(id).floats),
            out: self.output(fused.out),
        });
        matmul::multiply(self.connection.tiling, &self.value(x), &Vec::from_iter(products))
    }

    fn node(&self, op: &Op, out_id: ValueId, index: usize) -> Vec<Launch> {
        let description = &self.scratch.description;
        let out = &self.output(out_id);
        let value = |id| self.value(id);
        let vector = |id| self.weights.vector(id);
        let matrix = |id| self.weights.matrix(id);
        let launch = match *op {
            Op::Embed { table, scale, by } => {
                matmul::embed(&matrix(table), &self.layout.lookups[lookup_index(by)].of(description), scale, out)
            }
            Op::ImagePart { .. } => rows::zeros(out),
            // It has been uploaded already.
            Op::Input => return Vec::new(),
            Op::RmsNorm { x, len, weight, epsilon } => rows::norm(&value(x), self.rms_norm(len, weight, epsilon), out),
            Op::LayerNorm { x, weight, bias, epsilon } => {
                let norm = Norm { bias: Some(vector(bias)), ..self.rms_norm(out.width, Some(weight), epsilon) };
                rows::norm(&value(x), norm, out)
            }
            Op::MatMul { .. } => unreachable!("a matmul is lowered to a stage of its own kind"),
            Op::ByHead { x, weight, .. } => return self.by_head(x, weight, index, out),
            Op::Attention { q, kv, pool, layer, scale, bias } => {
                let bias = bias.map(|bias| bias.map(vector));
                return Attention { bias, ..self.attention(q, kv, pool, layer, scale, index) }.launches(out);
            }
            Op::Convolve { x, weight, state } => {
                recurrent::convolve(&value(x), &vector(weight), self.states(state), out)
            }
            Op::Delta { x, forget, strength, rate, bias, shape, state } => {
                let [forget, strength] = [forget, strength].map(|id| value(id).floats);
                let gates = Gates { forget, strength, rate: vector(rate), bias: vector(bias) };
                recurrent::delta(shape, &value(x), gates, self.states(state), out)
            }
            Op::Delay { x, state } => recurrent::delay(&value(x), self.states(state), out),
            Op::Activate { x, activation, up } => rows::activate(&value(x), activation, up.map(value).as_ref(), out),
            Op::Experts { x, scores, gate, up, down, projection_biases, activation, routing, biases, gains } => {
                let [gate, up, down] = [gate, up, down].map(matrix);
                let [biases, gains] = [biases, gains].map(|id| id.map(vector));
                let projection_biases = projection_biases.map(|ids| ids.map(vector));
                let experts = Experts { gate, up, down, projection_biases, activation, routing, biases, gains };
                let operands = Operands {
                    x: value(x),
                    scores: value(scores),
                    tokens: self.rows_of(out_id).count.of(description),
                    arrivals: self.scratch.arrivals.clone(),
                    workspace: self.workspace(index),
                };
                return experts::mix(self.connection.tiling, experts, operands, out).into();
            }
            Op::Scale { x, by, weight } => rows::scale(&value(x), by, weight.map(vector), out),
            Op::Weigh { x, gate } => rows::weigh(&value(x), &value(gate), out),
            Op::AdapterGain { x, adapter } => {
                let gains = self.rows_of(out_id).adapter_gains.of(description);
                let floats = gains.words(adapter * out.rows..(adapter + 1) * out.rows);
                rows::weigh(&value(x), &Value { floats, prepared: None, rows: out.rows, width: 1 }, out)
            }
            Op::Cap { x, cap } => rows::cap(&value(x), cap, out),
            Op::Clamp { x, min, max } => rows::clamp(&value(x), min, max, out),
            Op::Standardize { x, bias, scale } => rows::standardize(&value(x), &vector(bias), &vector(scale), out),
            Op::Slice { x, each, first, len } => rows::slice(&value(x), each, first..first + len, out),
            Op::Join { a, b, parts } => rows::join(&value(a), &value(b), parts, out),
            Op::Add { a, b } => rows::add(&value(a), &value(b).floats, out),
            Op::AddRows { x, table } => rows::add(&value(x), &vector(table), out),
            Op::Merge { x, side, factor, mean } => rows::merge(&value(x), Merge { side, factor, mean }, out),
            Op::Select { x } => rows::select(&value(x), &self.layout.selected.of(description), out),
        };
        vec![launch]
    }

    fn rms_norm(&self, len: usize, weight: Option<WeightId>, epsilon: f32) -> Norm {
        Norm { len, weight: weight.map(|id| self.weights.vector(id)), bias: None, epsilon }
    }

    /// Each head of each token is a row of its own, which takes its head's part of the stack.
    fn by_head(&self, x: ValueId, weight: WeightId, index: usize, out: &Value) -> Vec<Launch> {
        let weight = self.weights.matrix(weight);
        let layout = weight.layout;
        let mut heads = self.value(x).reshaped(layout.cols);
        let mut launches = Vec::new();
        if Value::needs_preparing(layout.format, layout.cols) {
            heads.prepared = Some(self.workspace(index));
            launches.push(rows::prepare(&heads));
        }
        let product = Product::new(weight, out.reshaped(layout.rows));
        launches.push(matmul::multiply(self.connection.tiling, &heads, &[product]));
        launches
    }

    fn attention(
        &self,
        q: ValueId,
        kv: Option<[ValueId; 2]>,
        pool: Pool,
        layer: usize,
        scale: f32,
        index: usize,
    ) -> Attention<'_> {
        let pages = self.memory.pools[pool as usize].as_ref().expect("an op names only a pool that has layers");
        let projection = |id: ValueId| match (self.forms.of(id), &self.program.graph.nodes[id.0].op) {
            (Form::Folded(x), &Op::RmsNorm { len, weight, epsilon, .. }) => {
                Projection { x: self.value(x), norm: Some(self.rms_norm(len, weight, epsilon)) }
            }
            _ => Projection { x: self.value(id), norm: None },
        };
        Attention {
            shape: pages.shape,
            format: pages.format,
            rope: &pages.rope,
            pool: &pages.layers[layer],
            q: projection(q),
            kv: kv.map(|kv| kv.map(projection)),
            scale,
            bias: None,
            work: self.rows_of(q).attention[pool as usize].expect("its rows have been described"),
            description: &self.scratch.description,
            tables: self.layout.tables,
            partials: &self.scratch.partials,
            arrivals: &self.scratch.arrivals,
            workspace: self.workspace(index),
        }
    }

    fn states(&self, offset: usize) -> States {
        States {
            all: self.memory.states.clone(),
            offset,
            sequences: self.layout.sequences.of(&self.scratch.description),
        }
    }
}
