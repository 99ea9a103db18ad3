//! The contents of pages and states, which a split model holds partly on each side.
//!
//! The CPU has the first layers. So in an exported token or state, the CPU's bytes come before the GPU's.

use super::GpuExecutor;
use super::memory::Pages;
use crate::Result;
use crate::exec::{KvPart, KvStorage, PageId, Place, Pool, take_front};

impl GpuExecutor {
    /// Has `work` use the GPU's pages of a pool, if it has any.
    fn with_pages(&self, pool: Pool, work: impl FnOnce(&Pages) -> candle_core::Result<()>) -> Result<()> {
        let pages = self.runner.memory.pools[pool as usize].as_ref();
        pages.map_or(Ok(()), work).map_err(|cause| self.explain(cause))
    }

    /// The bytes of an exported token that the CPU holds, and those that the GPU does.
    fn token_bytes(&self, pool: Pool) -> [usize; 2] {
        let of = |cache| crate::exec::cache_shape::token_bytes(cache, pool, self.cache_type);
        [self.cpu.as_ref().map_or(0, |cpu| of(cpu.cache())), of(&self.runner.program.graph.cache)]
    }
}

impl KvStorage for GpuExecutor {
    fn grow(&mut self, pool: Pool, pages: usize) -> Result<()> {
        self.cpu.iter_mut().try_for_each(|cpu| cpu.grow(pool, pages))?;
        self.runner.grow(pool, pages).map_err(|cause| self.explain(cause))
    }

    fn copy_tokens(&mut self, pool: Pool, from: Place, to: Place, len: usize, shift: isize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        self.cpu.iter_mut().try_for_each(|cpu| cpu.copy_tokens(pool, from, to, len, shift))?;
        self.with_pages(pool, |pages| pages.copy(self.runner.gpu(), from, to, len, shift))
    }

    fn export(&self, pool: Pool, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<()> {
        let mut from_cpu = Vec::new();
        let mut from_gpu = Vec::new();
        self.cpu.iter().try_for_each(|cpu| cpu.export(pool, page, len, &mut from_cpu))?;
        self.with_pages(pool, |pages| pages.export(self.runner.gpu(), page, len, &mut from_gpu))?;
        let [cpu_bytes, gpu_bytes] = self.token_bytes(pool);
        for token in 0..len {
            out.extend(&from_cpu[token * cpu_bytes..][..cpu_bytes]);
            out.extend(&from_gpu[token * gpu_bytes..][..gpu_bytes]);
        }
        Ok(())
    }

    fn import(&mut self, pool: Pool, page: PageId, bytes: &[u8]) -> Result<()> {
        let [cpu_bytes, gpu_bytes] = self.token_bytes(pool);
        let mut for_cpu = Vec::new();
        let mut for_gpu = Vec::new();
        for token in bytes.chunks_exact((cpu_bytes + gpu_bytes).max(1)) {
            for_cpu.extend(&token[..cpu_bytes]);
            for_gpu.extend(&token[cpu_bytes..]);
        }
        self.cpu.iter_mut().try_for_each(|cpu| cpu.import(pool, page, &for_cpu))?;
        self.with_pages(pool, |pages| pages.import(self.runner.gpu(), page, &for_gpu))
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.cpu.iter_mut().try_for_each(|cpu| cpu.copy_state(from, to))?;
        let [Some(from), Some(to)] = [from, to].map(|state| self.runner.memory.state(state)) else { return Ok(()) };
        self.runner.gpu().copy(&from, &to).map_err(|cause| self.explain(cause))
    }

    fn export_state(&self, state: usize, out: &mut Vec<u8>) -> Result<()> {
        self.cpu.iter().try_for_each(|cpu| cpu.export_state(state, out))?;
        let Some(own) = self.runner.memory.state(state) else { return Ok(()) };
        let start = out.len();
        out.resize(start + own.size(), 0);
        self.runner.gpu().download(&own, &mut out[start..]).map_err(|cause| self.explain(cause))
    }

    fn import_state(&mut self, state: usize, bytes: &[u8]) -> Result<()> {
        let (for_cpu, for_gpu) = bytes.split_at(self.cpu.as_ref().map_or(0, |cpu| cpu.cache().state_bytes()));
        self.cpu.iter_mut().try_for_each(|cpu| cpu.import_state(state, for_cpu))?;
        let Some(own) = self.runner.memory.state(state) else { return Ok(()) };
        self.runner.gpu().upload(for_gpu, &own).map_err(|cause| self.explain(cause))
    }

    fn copy_out(&self, part: KvPart, out: &mut Vec<u8>) -> Result<()> {
        self.cpu.iter().try_for_each(|cpu| cpu.copy_out(part, out))?;
        for span in self.runner.memory.spans(part) {
            let start = out.len();
            out.resize(start + span.size(), 0);
            self.runner.gpu().download(&span, &mut out[start..]).map_err(|cause| self.explain(cause))?;
        }
        Ok(())
    }

    fn copy_in(&mut self, part: KvPart, bytes: &mut &[u8]) -> Result<()> {
        self.cpu.iter_mut().try_for_each(|cpu| cpu.copy_in(part, bytes))?;
        for span in self.runner.memory.spans(part) {
            self.runner.gpu().upload(take_front(bytes, span.size())?, &span).map_err(|cause| self.explain(cause))?;
        }
        Ok(())
    }
}
