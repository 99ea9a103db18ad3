//! Telling an [`Observer`](crate::Observer) what a node did.

use std::time::Instant;

use candle_core::Tensor;
use tallow_models::graph::Op;

use super::{CandleExecutor, Walk};
use crate::{CacheType, OpRun};

impl CandleExecutor {
    pub(super) fn observed(&self, index: usize, walk: &Walk) -> candle_core::Result<Tensor> {
        let Some(observer) = &self.observer else { return self.run(index, walk) };
        let (start, value) = (Instant::now(), self.run(index, walk)?);
        self.backend.device.synchronize()?;
        let (time, op, tokens) = (start..Instant::now(), &self.graph.nodes[index].op, value.dim(0)?);
        let (mut detail, mut bytes, mut macs) = (String::new(), 8 * value.elem_count(), 0);
        if let Op::MatMul { weight, .. } = op {
            let weight = &self.graph.weights[weight.0];
            (detail, macs) =
                (format!("{} {}x{}", weight.format, weight.rows, weight.cols), tokens * weight.rows * weight.cols);
            bytes += weight.format.bytes(weight.rows * weight.cols);
        } else if let Op::Attention { pool, .. } = *op {
            let only_wanted = index > self.graph.first_selected();
            (bytes, macs) = walk.batch.attention_work(self.graph.cache.layers(pool), CacheType::F16, only_wanted);
        }
        let output = &if observer.tensors { value.flatten_all()?.to_vec1()? } else { Vec::new() };
        let (bytes, macs, threads) = (bytes as u64, macs as u64, &[(0, time.clone())][..observer.threads.into()]);
        (observer.listener)(&OpRun {
            op: op.name(),
            detail: &detail,
            node: index,
            tokens,
            bytes,
            macs,
            integer: false,
            time,
            threads,
            output,
        });
        Ok(value)
    }
}
