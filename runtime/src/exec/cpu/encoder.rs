//! A vision encoder on the CPU: an executor of its own, whose one batch is a tile and can rest between any two stages.

use std::time::Instant;

use tallow_kernels::cpu::Team;
use tallow_models::graph::ValueId;

use super::CpuExecutor;
use crate::Result;
use crate::exec::{Batch, Encoder, Executor, PIECE, PageId, Pool, Run};
use crate::kv::pages_for;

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
        executor.seat(0, patches)?;
        executor.grow(Pool::Full, pages.len())?;
        let rows = Vec::from_iter(0..executor.program.tail_rows);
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
        let runs = [Run { mutual: true, ..Run::new(0, 0, tokens.len(), [pages, &[]], 0) }];
        let (batch, start) = (Batch { tokens, runs: &runs, wanted: &[], embedded: &[] }, Instant::now());
        executor.memory.plan(&batch);
        while *next_stage < executor.program.stages.len() {
            if start.elapsed() > PIECE {
                return Ok(None);
            }
            executor.observed(team, *next_stage, &batch, rows);
            *next_stage += 1;
        }
        Ok(Some(executor.output(rows.len()).to_vec()))
    }
}
