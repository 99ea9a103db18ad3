//! A vision encoder on the CPU: an executor of its own, whose one batch is a tile and can pause between any two stages.

use std::time::Instant;

use tallow_kernels::cpu::Team;
use tallow_models::graph::ValueId;
use tallow_models::image::Patches;

use super::CpuExecutor;
use crate::Result;
use crate::exec::tile::TileBatch;
use crate::exec::{ENCODER_TIME_SLICE, Encoder, Executor, KvStorage, Pool, pages_for};

pub(crate) struct CpuEncoder {
    executor: CpuExecutor,
    tile: TileBatch,
    next_stage: usize,
}

impl CpuEncoder {
    pub fn new(mut executor: CpuExecutor, max_patches: usize) -> Result<CpuEncoder> {
        executor.prepare_slot(0, max_patches)?;
        executor.grow(Pool::Full, pages_for(max_patches))?;
        Ok(CpuEncoder { executor, tile: TileBatch::default(), next_stage: 0 })
    }
}

impl Encoder for CpuEncoder {
    fn start(&mut self, patches: &Patches) -> Result<()> {
        self.tile = TileBatch::of(patches);
        self.executor.value(ValueId(0), patches.grid.tokens()).copy_from_slice(&patches.values);
        self.executor.begin_body(&self.tile.batch(&self.tile.sequences()));
        self.next_stage = 0;
        Ok(())
    }

    fn advance(&mut self, team: &Team) -> Result<Option<Vec<f32>>> {
        let CpuEncoder { executor, tile, next_stage } = self;
        let start = Instant::now();
        let sequences = tile.sequences();
        let batch = tile.batch(&sequences);
        while *next_stage < executor.program.stages.len() {
            if start.elapsed() > ENCODER_TIME_SLICE {
                return Ok(None);
            }
            executor.run_stage(team, *next_stage, &batch, &tile.rows);
            *next_stage += 1;
        }
        Ok(Some(executor.output(tile.rows.len()).to_vec()))
    }
}
