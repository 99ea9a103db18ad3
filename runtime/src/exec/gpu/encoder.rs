//! A vision encoder on the GPU: an executor of its own, whose one batch is a tile.

use std::time::Instant;

use tallow_kernels::cpu::Team;
use tallow_models::graph::ValueId;

use super::GpuExecutor;
use super::runner::Runner;
use crate::Result;
use crate::exec::{Batch, ENCODER_TIME_SLICE, Encoder, PageId, Sequence, pages_for};

/// The stages that are queued before the encoder waits for them, and looks at the time. It is about a layer.
const STAGES_AT_ONCE: usize = 8;

pub(crate) struct GpuEncoder {
    runner: Runner,
    /// They only give the batch its length.
    tokens: Vec<u32>,
    pages: Vec<PageId>,
    /// One for each row of the output.
    rows: Vec<usize>,
    next_stage: usize,
}

impl GpuEncoder {
    /// All of `executor` is on the GPU, and it has the pages for a tile.
    pub fn new(executor: GpuExecutor) -> GpuEncoder {
        let runner = executor.runner;
        let patches = runner.program.max_rows.body;
        let pages = Vec::from_iter(0..pages_for(patches) as PageId);
        let rows = Vec::from_iter(0..runner.program.max_rows.tail);
        GpuEncoder { runner, tokens: vec![0; patches], pages, rows, next_stage: 0 }
    }

    fn run_time_slice(&mut self) -> candle_core::Result<Option<Vec<f32>>> {
        let GpuEncoder { runner, tokens, pages, rows, next_stage } = self;
        let start = Instant::now();
        let sequences = [Sequence::of_patches(tokens.len(), pages)];
        let batch = Batch { tokens, sequences: &sequences, wanted: &[], images: &[] };
        runner.describe(&batch, rows, &[])?;
        while *next_stage < runner.program.tail_start {
            let end = runner.program.tail_start.min(*next_stage + STAGES_AT_ONCE);
            runner.run(*next_stage..end, &batch, tokens.len())?;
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
    fn start(&mut self, input: &[f32]) -> Result<()> {
        self.next_stage = 0;
        self.runner.upload(ValueId(0), 0, input).map_err(|cause| self.runner.connection.explain(cause))
    }

    fn advance(&mut self, _: &Team) -> Result<Option<Vec<f32>>> {
        self.run_time_slice().map_err(|cause| self.runner.connection.explain(cause))
    }
}
