//! LoRA adapters, as two small matmuls beside a module's own. So its weights stay as they are, quantized or not.

use super::{Builder, Name};
use crate::error::{Result, quoted};
use crate::graph::{Op, Pairing, Transform, ValueId, Weight};
use crate::source::Adapter;

impl<'a> Builder<'a> {
    pub fn with_adapters(self, adapters: &'a [Adapter]) -> Result<Builder<'a>> {
        let own = crate::arch::gguf_name(self.config.architecture);
        match adapters.iter().find_map(|one| Some((one, one.architecture.as_ref().filter(|other| **other != own)?))) {
            Some((adapter, other)) => Err(adapter.mismatch(format_args!("its architecture is {}", quoted(other)))),
            None => Ok(Builder { adapters, ..self }),
        }
    }

    /// `out`, which a module made of `x`, plus what the adapter adds to that.
    pub(super) fn adapt(&mut self, adapter: &Adapter, module: Name, x: ValueId, out: ValueId) -> Result<ValueId> {
        let (own, width) = (self.module(module, adapter.is_gguf), self.width(out));
        let [a, b] = adapter.names(&own);
        let (Some(narrowing), Some(widening)) = (self.tensors.get(&a), self.tensors.get(&b)) else { return Ok(out) };
        let (rank, cols) = (widening.cols(), self.width(x));
        if rank == 0 || narrowing.shape != [rank, cols] || widening.shape != [width, rank] {
            let shapes = [&narrowing.shape, &widening.shape];
            return Err(adapter.mismatch(format_args!("its {own} has the shapes {shapes:?}, for {width} by {cols}")));
        }
        let reordered = adapter.is_gguf != self.config.is_gguf;
        let pairing = if self.config.is_gguf { Pairing::Adjacent } else { Pairing::Halves };
        let to = self.reordered_heads(module).filter(|_| reordered).map(|head| (head, pairing));
        self.used.extend([a.clone(), b.clone()]);

        let weight =
            self.add(Weight { name: a, rows: rank, cols, format: narrowing.format, transform: Transform::None });
        let narrow = self.push(Op::MatMul { x, weight, bias: None }, rank);
        let (format, transform) = (super::Format::F32, Transform::Scale { by: adapter.scale(rank), to });
        let weight = self.add(Weight { name: b, rows: width, cols: rank, format, transform });
        let change = self.push(Op::MatMul { x: narrow, weight, bias: None }, width);
        Ok(self.push(Op::Add { a: out, b: change }, width))
    }
}
