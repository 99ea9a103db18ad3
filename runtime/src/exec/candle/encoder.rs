//! A vision encoder over Candle tensors, which can pause between any two stages.

use std::time::Instant;

use candle_core::Tensor;
use tallow_kernels::cpu::Team;
use tallow_models::image::Patches;

use super::CandleExecutor;
use crate::Result;
use crate::exec::tile::TileBatch;
use crate::exec::{ENCODER_TIME_SLICE, Encoder, KvStorage, Pool, pages_for};

pub(crate) struct CandleEncoder {
    executor: CandleExecutor,
    tile: TileBatch,
    /// The values that are live between two time slices.
    values: Vec<Option<Tensor>>,
    next_stage: usize,
}

impl CandleEncoder {
    pub fn new(mut executor: CandleExecutor, max_patches: usize) -> Result<CandleEncoder> {
        executor.grow(Pool::Full, pages_for(max_patches))?;
        Ok(CandleEncoder { executor, tile: TileBatch::default(), values: Vec::new(), next_stage: 0 })
    }

    fn run_time_slice(&mut self) -> candle_core::Result<Option<Vec<f32>>> {
        let executor = &self.executor;
        let start = Instant::now();
        let sequences = self.tile.sequences();
        let batch = self.tile.batch(&sequences);
        let mut pass = executor.begin(&batch, std::mem::take(&mut self.values))?;
        while self.next_stage < executor.program.stages.len() {
            if let Some(embeddings) = executor.run_projector(self.next_stage, &pass)? {
                return embeddings.flatten_all()?.to_vec1().map(Some);
            }
            executor.run_stage(self.next_stage, &mut pass)?;
            executor.backend.device.synchronize()?;
            self.next_stage += 1;
            if start.elapsed() > ENCODER_TIME_SLICE {
                self.values = pass.values;
                return Ok(None);
            }
        }
        executor.take_output(&mut pass).map(Some)
    }
}

impl Encoder for CandleEncoder {
    fn start(&mut self, patches: &Patches) -> Result<()> {
        self.tile = TileBatch::of(patches);
        let backend = &self.executor.backend;
        let input = Tensor::from_slice(&patches.values, (patches.grid.tokens(), ()), &backend.device);
        // The first stage is the input itself.
        self.values = self.executor.no_values();
        self.values[0] = Some(input.map_err(|cause| backend.explain(cause))?);
        self.next_stage = 1;
        Ok(())
    }

    fn advance(&mut self, _: &Team) -> Result<Option<Vec<f32>>> {
        self.run_time_slice().map_err(|cause| self.executor.backend.explain(cause))
    }
}
