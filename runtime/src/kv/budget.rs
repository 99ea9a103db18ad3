//! The one byte budget under which every model's pool of pages grows.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

/// Bytes that no pool has claimed.
pub(crate) struct Budget(AtomicU64);

impl Budget {
    pub fn new(bytes: u64) -> Arc<Budget> {
        Arc::new(Budget(AtomicU64::new(bytes)))
    }
}

/// One pool's share of a [`Budget`], returned on drop.
///
/// A window's pages are claimed before any stream runs in it. So a stream can always finish once it is alone, whatever
/// other pools take.
pub(crate) struct Allowance {
    budget: Arc<Budget>,
    page_bytes: u64,
    /// The pool evicts rather than grow past this, unless one window needs more.
    planned: usize,
    claimed: Mutex<usize>,
}

impl Allowance {
    pub fn new(budget: Arc<Budget>, page_bytes: u64, planned: usize) -> Arc<Allowance> {
        Arc::new(Allowance { budget, page_bytes, planned, claimed: Mutex::new(0) })
    }

    /// Makes sure that the pool may have this many pages. If it cannot, tells the most that it could.
    pub fn claim(&self, pages: usize) -> Result<(), usize> {
        let mut claimed = self.claimed.lock().unwrap_or_else(PoisonError::into_inner);
        let more = (pages.saturating_sub(*claimed) as u64).saturating_mul(self.page_bytes);
        let taken = self.budget.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(more));
        taken.map_err(|left| *claimed + (left / self.page_bytes) as usize)?;
        *claimed = pages.max(*claimed);
        Ok(())
    }

    /// The pages that the pool can grow to as things stand.
    pub fn capacity(&self) -> usize {
        let claimed = *self.claimed.lock().unwrap_or_else(PoisonError::into_inner);
        let unclaimed = (self.budget.0.load(Relaxed) / self.page_bytes) as usize;
        self.planned.clamp(claimed, claimed.saturating_add(unclaimed))
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        let claimed = *self.claimed.get_mut().unwrap_or_else(PoisonError::into_inner);
        self.budget.0.fetch_add(claimed as u64 * self.page_bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_one_pool_claims_another_cannot_until_it_is_dropped() {
        let budget = Budget::new(100);
        let (small, large) = (Allowance::new(budget.clone(), 5, 12), Allowance::new(budget, 10, 4));
        assert_eq!((small.capacity(), large.capacity()), (12, 4));
        assert_eq!(large.claim(7), Ok(()));
        assert_eq!((small.capacity(), large.capacity(), small.claim(7)), (6, 7, Err(6)));
        drop(large);
        assert_eq!((small.claim(7), small.capacity()), (Ok(()), 12));
    }
}
