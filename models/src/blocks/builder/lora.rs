//! LoRA adapters, as two small matmuls beside a module's own. So its weights stay as they are, quantized or not.

use tallow_kernels::formats::Format;

use super::{Builder, Module};
use crate::error::{Result, quoted};
use crate::graph::{Map, Op, Transform, ValueId, Weight};
use crate::source::Adapter;

impl<'a> Builder<'a> {
    pub fn with_adapters(self, adapters: &'a [Adapter]) -> Result<Builder<'a>> {
        let own = crate::arch::gguf_name(self.config.architecture);
        match adapters.iter().find_map(|one| Some((one, one.architecture.as_ref().filter(|other| *other != own)?))) {
            Some((adapter, other)) => Err(adapter.mismatch(format_args!("its architecture is {}", quoted(other)))),
            None => Ok(Builder { adapters, ..self }),
        }
    }

    /// `out`, which a module made of `x`, plus what the adapter adds to that.
    pub(super) fn adapt(&mut self, adapter: &Adapter, module: &Module, x: ValueId, out: ValueId) -> Result<ValueId> {
        let (own, width) = (self.name(module.name, "", adapter.is_gguf), self.width(out));
        let [a, b] = adapter.names(&own);
        let (Some(narrowing), Some(widening)) = (self.tensors.get(&a), self.tensors.get(&b)) else { return Ok(out) };
        let (rank, cols) = (widening.cols(), self.width(x));
        let (stored, Transform { rows, cols: order, .. }) = module.layout(adapter.is_gguf, width);
        if rank == 0 || narrowing.shape != [rank, cols] || widening.shape != [stored, rank] {
            let shapes = [&narrowing.shape, &widening.shape];
            return Err(adapter.mismatch(format_args!("its {own} has the shapes {shapes:?}, for {stored} by {cols}")));
        }
        self.used.extend([a.clone(), b.clone()]);
        let transform = Transform { cols: order, ..Transform::default() };
        let weight = self.weight(Weight { name: a, rows: rank, cols, format: narrowing.format, transform });
        let narrow = self.push(Op::MatMul { x, weight, bias: None }, rank);
        let transform = Transform { rows, map: Map::Times(adapter.scale(rank)), ..Transform::default() };
        let weight = self.weight(Weight { name: b, rows: width, cols: rank, format: Format::F32, transform });
        let change = self.push(Op::MatMul { x: narrow, weight, bias: None }, width);
        Ok(self.add(out, change))
    }
}
