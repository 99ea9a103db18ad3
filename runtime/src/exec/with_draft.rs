//! A model and its draft model behind one set of page tables and states.
//!
//! The draft model takes every step and every copy with the main one, so its cache follows each prefix hit, shift and
//! checkpoint. Slots are saved without it: after a restore it drafts badly, which changes no answer.

use tallow_kernels::cpu::Team;

use super::{Batch, Executor, GraphChange, KvPart, KvStorage, LogitsSink, PageId, Place, Pool, Sequence};
use crate::Result;

pub(super) struct WithDraft {
    pub main: Box<dyn Executor>,
    pub draft: Box<dyn Executor>,
    pub draft_vocabulary: usize,
    /// A batch's tokens, cut to the draft model's vocabulary.
    pub tokens: Vec<u32>,
}

impl WithDraft {
    fn both(&mut self, work: impl Fn(&mut dyn Executor) -> Result<()>) -> Result<()> {
        work(&mut *self.main).and_then(|()| work(&mut *self.draft))
    }
}

impl Executor for WithDraft {
    fn prepare_slot(&mut self, slot: usize, window: usize) -> Result<()> {
        self.both(|own| own.prepare_slot(slot, window))
    }

    fn step(&mut self, team: &Team, batch: &Batch, sink: &mut dyn LogitsSink) -> Result<()> {
        self.main.step(team, batch, sink)?;
        self.draft(team, &Batch { wanted: &[], ..*batch }, &mut |_, _: &mut [f32]| ())
    }

    fn change_graph(&mut self, change: GraphChange) -> Result<()> {
        self.main.change_graph(change)
    }

    fn draft(&mut self, team: &Team, batch: &Batch, sink: &mut dyn LogitsSink) -> Result<()> {
        // The larger models of a family have more padding in their vocabulary.
        self.tokens.clear();
        self.tokens.extend(batch.tokens.iter().map(|&token| token.min(self.draft_vocabulary as u32 - 1)));
        // It sees no image, so it takes an image's tokens as text, in a line.
        let sequences = Vec::from_iter(batch.sequences.iter().map(|&sequence| Sequence { grids: &[], ..sequence }));
        self.draft.step(team, &Batch { tokens: &self.tokens, sequences: &sequences, images: &[], ..*batch }, sink)
    }
}

impl KvStorage for WithDraft {
    fn grow(&mut self, pool: Pool, pages: usize) -> Result<()> {
        self.both(|own| own.grow(pool, pages))
    }

    fn copy_tokens(&mut self, pool: Pool, from: Place, to: Place, len: usize, shift: isize) -> Result<()> {
        self.both(|own| own.copy_tokens(pool, from, to, len, shift))
    }

    fn export(&self, pool: Pool, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<()> {
        self.main.export(pool, page, len, out)
    }

    fn import(&mut self, pool: Pool, page: PageId, bytes: &[u8]) -> Result<()> {
        self.main.import(pool, page, bytes)
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.both(|own| own.copy_state(from, to))
    }

    fn export_state(&self, state: usize, out: &mut Vec<u8>) -> Result<()> {
        self.main.export_state(state, out)
    }

    fn import_state(&mut self, state: usize, bytes: &[u8]) -> Result<()> {
        self.main.import_state(state, bytes)
    }

    fn copy_out(&self, part: KvPart, out: &mut Vec<u8>) -> Result<()> {
        self.main.copy_out(part, out)?;
        self.draft.copy_out(part, out)
    }

    fn copy_in(&mut self, part: KvPart, bytes: &mut &[u8]) -> Result<()> {
        self.main.copy_in(part, bytes)?;
        self.draft.copy_in(part, bytes)
    }
}
