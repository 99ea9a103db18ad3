//! A vision encoder on the CPU: an executor of its own, whose one batch is a tile and can pause between any two stages.

use std::time::Instant;

use tallow_kernels::cpu::Team;
use tallow_models::graph::ValueId;

use super::CpuExecutor;
use crate::Result;
use crate::exec::{Batch, ENCODER_TIME_SLICE, Encoder, Executor, KvStorage, PageId, Pool, Sequence, pages_for};

pub(crate) struct CpuEncoder {
    executor: CpuExecutor,
    /// They only give the batch its length.
    tokens: Vec<u32>,
    pages: Vec<PageId>,
    /// One for each row of the output.
    rows: Vec<usize>,
    next_stage: usize,
}

impl CpuEncoder {
    pub fn new(mut executor: CpuExecutor, patches: usize) -> Result<CpuEncoder> {
        let pages = Vec::from_iter(0..pages_for(patches) as PageId);
        executor.prepare_slot(0, patches)?;
        executor.grow(Pool::Full, pages.len())?;
        let rows = Vec::from_iter(0..executor.program.max_rows.tail);
        Ok(CpuEncoder { executor, tokens: vec![0; patches], pages, rows, next_stage: 0 })
    }
}

impl Encoder for CpuEncoder {
    fn start(&mut self, input: &[f32]) -> Result<()> {
        self.executor.value(ValueId(0), self.tokens.len()).copy_from_slice(input);
        self.next_stage = 0;
        Ok(())
    }

    fn advance(&mut self, team: &Team) -> Result<Option<Vec<f32>>> {
        let CpuEncoder { executor, tokens, pages, rows, next_stage } = self;
        let start = Instant::now();
        let sequences = [Sequence::of_patches(tokens.len(), pages)];
        let batch = Batch { tokens, sequences: &sequences, wanted: &[], images: &[] };
        executor.memory.plan(&batch);
        while *next_stage < executor.program.stages.len() {
            if start.elapsed() > ENCODER_TIME_SLICE {
                return Ok(None);
            }
            executor.run_stage(team, *next_stage, &batch, rows);
            *next_stage += 1;
        }
        Ok(Some(executor.output(rows.len()).to_vec()))
    }
}
