//! A vision encoder on the GPU: an executor of its own, whose one batch is a tile.

use std::time::Instant;

use tallow_kernels::cpu::Team;
use tallow_models::graph::ValueId;
use tallow_models::image::Patches;

use super::GpuExecutor;
use super::runner::Runner;
use super::step::SelectedRun;
use crate::Result;
use crate::exec::tile::TileBatch;
use crate::exec::{ENCODER_TIME_SLICE, Encoder};

/// The stages that are queued before the encoder waits for them, and looks at the time. It is about a layer.
const STAGES_AT_ONCE: usize = 8;

pub(crate) struct GpuEncoder {
    runner: Runner,
    tile: TileBatch,
    next_stage: usize,
}

impl GpuEncoder {
    /// All of `executor` is on the GPU, and it has the pages for the largest tile.
    pub fn new(executor: GpuExecutor) -> GpuEncoder {
        GpuEncoder { runner: executor.runner, tile: TileBatch::default(), next_stage: 0 }
    }

    fn run_time_slice(&mut self) -> candle_core::Result<Option<Vec<f32>>> {
        let GpuEncoder { runner, tile, next_stage } = self;
        let start = Instant::now();
        let sequences = tile.sequences();
        let batch = tile.batch(&sequences);
        let rows = &tile.rows;
        runner.describe(&batch, SelectedRun { selected: rows, needs: &[], attends: false })?;
        while *next_stage < runner.program.tail_start {
            let end = runner.program.tail_start.min(*next_stage + STAGES_AT_ONCE);
            runner.run(*next_stage..end, &batch, batch.tokens.len())?;
            runner.gpu().synchronize()?;
            *next_stage = end;
            if start.elapsed() > ENCODER_TIME_SLICE {
                return Ok(None);
            }
        }
        runner.run(runner.program.tail(), &batch, rows.len())?;
        let mut embeddings = vec![0.0; rows.len() * runner.program.graph.outputs()];
        runner.download(runner.program.output(), 0, &mut embeddings)?;
        Ok(Some(embeddings))
    }
}

impl Encoder for GpuEncoder {
    fn start(&mut self, patches: &Patches) -> Result<()> {
        self.tile = TileBatch::of(patches);
        self.next_stage = 0;
        self.runner.upload(ValueId(0), 0, &patches.values).map_err(|cause| self.runner.connection.explain(cause))
    }

    fn advance(&mut self, _: &Team) -> Result<Option<Vec<f32>>> {
        self.run_time_slice().map_err(|cause| self.runner.connection.explain(cause))
    }
}
