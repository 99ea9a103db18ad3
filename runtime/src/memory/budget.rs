//! The one byte budget under which every model's weights, arena and pool of pages grow.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Bytes that no model has claimed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Room {
    /// On the models' device.
    pub memory: u64,
    /// On the host, if that device is a GPU. It is measured for each load, and not shared out.
    pub host: u64,
    /// What is left under the cap on KV pages, if there is one.
    pub kv: Option<u64>,
}

impl Room {
    /// The bytes that KV pages may still take.
    fn for_pages(&self) -> u64 {
        self.memory.min(self.kv.unwrap_or(u64::MAX))
    }
}

pub(crate) struct Budget(Mutex<Room>);

impl Budget {
    pub fn new(room: Room) -> Arc<Budget> {
        Arc::new(Budget(Mutex::new(room)))
    }

    pub fn room(&self) -> MutexGuard<'_, Room> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One model's share of a [`Budget`], returned on drop.
///
/// A window's pages are claimed before any stream runs in it. So a stream can always finish once it is alone, whatever
/// other pools take.
pub(crate) struct Allowance {
    budget: Arc<Budget>,
    /// The weights and the arena.
    fixed_bytes: u64,
    page_bytes: u64,
    /// The pool evicts rather than grow past this, unless one window needs more.
    planned_pages: usize,
    /// This only grows. Its lock is taken before the budget's.
    claimed_pages: Mutex<usize>,
}

impl Allowance {
    pub fn new(budget: Arc<Budget>, fixed_bytes: u64, page_bytes: u64, planned_pages: usize) -> Arc<Allowance> {
        let mut room = budget.room();
        let fixed_bytes = fixed_bytes.min(room.memory);
        room.memory -= fixed_bytes;
        drop(room);
        Arc::new(Allowance { budget, fixed_bytes, page_bytes, planned_pages, claimed_pages: Mutex::new(0) })
    }

    /// Takes enough from the budget for the pool to have `pages` in all. The error is the most that it could have.
    pub fn claim(&self, pages: usize) -> Result<(), usize> {
        let mut claimed = self.claimed_pages.lock().unwrap_or_else(PoisonError::into_inner);
        let extra_bytes = (pages.saturating_sub(*claimed) as u64).saturating_mul(self.page_bytes);
        let mut room = self.budget.room();
        if extra_bytes > room.for_pages() {
            return Err(*claimed + (room.for_pages() / self.page_bytes) as usize);
        }
        room.memory -= extra_bytes;
        room.kv = room.kv.map(|left| left - extra_bytes);
        *claimed = pages.max(*claimed);
        Ok(())
    }

    /// The pages that the pool can grow to as things stand.
    pub fn capacity(&self) -> usize {
        let claimed = *self.claimed_pages.lock().unwrap_or_else(PoisonError::into_inner);
        let unclaimed = (self.budget.room().for_pages() / self.page_bytes) as usize;
        self.planned_pages.clamp(claimed, claimed.saturating_add(unclaimed))
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        let claimed = *self.claimed_pages.get_mut().unwrap_or_else(PoisonError::into_inner);
        let kv_bytes = claimed as u64 * self.page_bytes;
        let mut room = self.budget.room();
        room.memory += self.fixed_bytes + kv_bytes;
        room.kv = room.kv.map(|left| left + kv_bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_one_model_claims_another_cannot_until_it_is_dropped() {
        for room in [Room { memory: 130, host: 0, kv: None }, Room { memory: 1000, host: 0, kv: Some(100) }] {
            let budget = Budget::new(room);
            let small = Allowance::new(budget.clone(), 10, 5, 12);
            let large = Allowance::new(budget.clone(), 20, 10, 4);
            assert_eq!((small.capacity(), large.capacity()), (12, 4));
            assert_eq!(large.claim(7), Ok(()));
            assert_eq!((small.capacity(), large.capacity(), small.claim(7)), (6, 7, Err(6)));
            drop(large);
            assert_eq!((small.claim(7), small.capacity()), (Ok(()), 12));
            assert_eq!(budget.room().memory, room.memory - 45);
        }
    }
}
