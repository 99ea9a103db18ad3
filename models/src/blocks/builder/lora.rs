//! LoRA adapters. Each runs as two small matmuls beside a module's own, so the model's weights stay as they are,
//! quantized or not.

use tallow_kernels::formats::Format;

use super::{Builder, Module};
use crate::error::{Result, quoted};
use crate::graph::{Map, Op, Transform, ValueId, Weight};
use crate::source::{Adapter, scale_in_weights};

impl<'a> Builder<'a> {
    pub fn with_adapters(self, adapters: &'a [Adapter]) -> Result<Builder<'a>> {
        let expected = crate::arch::gguf_name(self.config.architecture);
        for adapter in adapters {
            if let Some(architecture) = &adapter.architecture
                && architecture != expected
            {
                return Err(adapter.mismatch(format_args!("its architecture is {}", quoted(architecture))));
            }
        }
        Ok(Builder { adapters, ..self })
    }

    /// `out + scale × B · A · x`, where `out` is the module's own output for `x`. If the adapter leaves the module
    /// alone, this is just `out`.
    pub(super) fn adapt(&mut self, adapter: &Adapter, module: &Module, x: ValueId, out: ValueId) -> Result<ValueId> {
        let name = self.name(module.name, "", adapter.is_gguf);
        let [a_name, b_name] = adapter.names(&name);
        let Some(lora_a) = self.tensors.get(&a_name) else { return Ok(out) };
        let Some(lora_b) = self.tensors.get(&b_name) else { return Ok(out) };
        let inputs = self.width(x);
        let outputs = self.width(out);
        let rank = lora_b.cols();
        let (stored_rows, reordering) = module.layout(adapter.is_gguf, outputs);
        if rank == 0 || lora_a.shape != [rank, inputs] || lora_b.shape != [stored_rows, rank] {
            let shapes = [&lora_a.shape, &lora_b.shape];
            let cause = format_args!("its {name} has the shapes {shapes:?}, for {stored_rows} by {inputs}");
            return Err(adapter.mismatch(cause));
        }
        self.used.extend([a_name.clone(), b_name.clone()]);

        // Where the module's matrix is reordered, A takes the order of its columns and B that of its rows.
        let transform = Transform { cols: reordering.cols, ..Transform::default() };
        let weight =
            self.add_weight(Weight { name: a_name, rows: rank, cols: inputs, format: lora_a.format, transform });
        let mut low_rank = self.push(Op::MatMul { x, weight, bias: None }, rank);
        let mut strength = adapter.strength;
        if !self.fixes_adapters {
            strength = scale_in_weights(strength);
            low_rank = self.push(Op::AdapterGain { x: low_rank, adapter: adapter.index }, rank);
        }

        let map = Map::Times(strength * adapter.own_scale(rank));
        let transform = Transform { rows: reordering.rows, map, ..Transform::default() };
        let weight =
            self.add_weight(Weight { name: b_name, rows: outputs, cols: rank, format: Format::F32, transform });
        let delta = self.push(Op::MatMul { x: low_rank, weight, bias: None }, outputs);
        Ok(self.add(out, delta))
    }
}
