//! A model whose MTP head has a layer of the KV cache and a part of the recurrent state, each after the model's own.
//!
//! Slots are saved without those, so that a slot is the same with and without a head. After a restore they are zeros:
//! the head then guesses worse, which changes no answer.

use tallow_kernels::cpu::Team;

use super::{Batch, Executor, GraphChange, KvPart, KvStorage, LogitsSink, PageId, Place, Pool};
use crate::Result;

/// The bytes of something exported.
#[derive(Clone, Copy)]
pub(super) struct ExportedBytes {
    pub without_head: usize,
    pub with_head: usize,
}

impl ExportedBytes {
    fn append_without_head(self, exported: &[u8], out: &mut Vec<u8>) {
        for whole in exported.chunks(self.with_head) {
            out.extend(&whole[..self.without_head]);
        }
    }

    fn with_zeros_for_head(self, saved: &[u8]) -> Vec<u8> {
        let mut padded = Vec::new();
        for of_model in saved.chunks(self.without_head.max(1)) {
            padded.extend(of_model);
            padded.resize(padded.len() + self.with_head - self.without_head, 0);
        }
        padded
    }
}

pub(super) struct WithHead {
    pub inner: Box<dyn Executor>,
    /// Those of a token in the full pool.
    pub token: ExportedBytes,
    pub state: ExportedBytes,
}

impl Executor for WithHead {
    fn prepare_slot(&mut self, slot: usize, window: usize) -> Result<()> {
        self.inner.prepare_slot(slot, window)
    }

    fn step(&mut self, team: &Team, batch: &Batch, sink: &mut dyn LogitsSink) -> Result<()> {
        self.inner.step(team, batch, sink)
    }

    fn change_graph(&mut self, change: GraphChange) -> Result<()> {
        self.inner.change_graph(change)
    }

    fn run_head(&mut self, team: &Team, batch: &Batch, hidden: &[f32], sink: &mut dyn LogitsSink) -> Result<()> {
        self.inner.run_head(team, batch, hidden, sink)
    }
}

impl KvStorage for WithHead {
    fn grow(&mut self, pool: Pool, pages: usize) -> Result<()> {
        self.inner.grow(pool, pages)
    }

    fn copy_tokens(&mut self, pool: Pool, from: Place, to: Place, len: usize, shift: isize) -> Result<()> {
        self.inner.copy_tokens(pool, from, to, len, shift)
    }

    fn export(&self, pool: Pool, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<()> {
        if pool != Pool::Full {
            return self.inner.export(pool, page, len, out);
        }
        let mut exported = Vec::new();
        self.inner.export(pool, page, len, &mut exported)?;
        self.token.append_without_head(&exported, out);
        Ok(())
    }

    fn import(&mut self, pool: Pool, page: PageId, bytes: &[u8]) -> Result<()> {
        match pool {
            Pool::Full => self.inner.import(pool, page, &self.token.with_zeros_for_head(bytes)),
            Pool::Sliding => self.inner.import(pool, page, bytes),
        }
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.inner.copy_state(from, to)
    }

    fn export_state(&self, state: usize, out: &mut Vec<u8>) -> Result<()> {
        let mut exported = Vec::new();
        self.inner.export_state(state, &mut exported)?;
        self.state.append_without_head(&exported, out);
        Ok(())
    }

    fn import_state(&mut self, state: usize, bytes: &[u8]) -> Result<()> {
        self.inner.import_state(state, &self.state.with_zeros_for_head(bytes))
    }

    fn copy_out(&self, part: KvPart, out: &mut Vec<u8>) -> Result<()> {
        self.inner.copy_out(part, out)
    }

    fn copy_in(&mut self, part: KvPart, bytes: &mut &[u8]) -> Result<()> {
        self.inner.copy_in(part, bytes)
    }
}
