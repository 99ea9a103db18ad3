//! A vision encoder over Candle tensors, which can rest between any two nodes.

use std::time::Instant;

use candle_core::Tensor;
use tallow_kernels::cpu::Team;

use super::CandleExecutor;
use crate::Result;
use crate::exec::{Batch, Encoder, Executor, PIECE, PageId, Pool, Run};
use crate::kv::pages_for;

pub(crate) struct CandleEncoder {
    executor: CandleExecutor,
    patches: usize,
    pages: Vec<PageId>,
    /// Those of the nodes that have run.
    values: Vec<Option<Tensor>>,
}

impl CandleEncoder {
    pub fn new(mut executor: CandleExecutor, patches: usize) -> Result<CandleEncoder> {
        let pages = Vec::from_iter(0..pages_for(patches) as PageId);
        executor.grow(Pool::Full, pages.len())?;
        Ok(CandleEncoder { executor, patches, pages, values: Vec::new() })
    }

    fn piece(&mut self) -> candle_core::Result<Option<Vec<f32>>> {
        let runs = [Run { mutual: true, ..Run::new(0, 0, self.patches, [&self.pages, &[]], 0) }];
        let (batch, start) = (Batch { tokens: &[], runs: &runs, wanted: &[], embedded: &[] }, Instant::now());
        let mut walk = self.executor.begin(&batch, std::mem::take(&mut self.values))?;
        while walk.values.len() < self.executor.graph.nodes.len() {
            self.executor.next(&mut walk)?;
            self.executor.backend.device.synchronize()?;
            if start.elapsed() > PIECE {
                self.values = walk.values;
                return Ok(None);
            }
        }
        walk.values.pop().flatten().map(|output| output.flatten_all()?.to_vec1()).transpose()
    }
}

impl Encoder for CandleEncoder {
    fn start(&mut self, input: &[f32]) -> Result<()> {
        let backend = &self.executor.backend;
        let input = Tensor::from_slice(input, (self.patches, ()), &backend.device);
        self.values = vec![Some(input.map_err(|cause| backend.explain(cause))?)];
        Ok(())
    }

    fn advance(&mut self, _: &Team) -> Result<Option<Vec<f32>>> {
        self.piece().map_err(|cause| self.executor.backend.explain(cause))
    }
}
