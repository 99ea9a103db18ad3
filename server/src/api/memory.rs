//! The one budget for all that requests make the server hold: bodies, prompts, unread events, answers and their JSON.
//!
//! Each request has an [`Account`], which is charged as the request grows. Nothing is reserved for the longest answer
//! that a request could have, because most name no token limit and end long before their window does.
//!
//! Overload should refuse new and large requests, and spare the ordinary answers that are under way. So the last eighth
//! of the budget is kept for those, and a tiny request is never refused.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tallow::{Error, Meter};

/// A request that holds no more than this is never refused. Its connection's buffers take about as much.
const TINY: usize = 64 << 10;

/// The floor of the budget's capacity. A smaller limit keeps new requests out, but answers may still grow to this.
const MIN_CAPACITY: usize = 32 << 20;

/// An answer is ordinary while it holds at most one part in this many of the budget.
const ORDINARY_SHARE: usize = 64;

#[derive(Debug)]
pub struct Budget {
    /// The operator's `--max-queue-memory`.
    limit: usize,
    used: Mutex<usize>,
}

/// What is left of `bytes` without the part that is kept for ordinary answers.
fn without_reserve(bytes: usize) -> usize {
    bytes - bytes / 8
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Budget> {
        Arc::new(Budget { limit, used: Mutex::new(0) })
    }

    /// The bytes that all requests hold now.
    pub fn used(&self) -> usize {
        *lock(&self.used)
    }

    pub fn open_account(self: &Arc<Self>) -> Arc<Account> {
        let balance = Balance { phase: Phase::Reading, held: 0, uncounted: 0 };
        Arc::new(Account { budget: Arc::clone(self), balance: Mutex::new(balance), hung_up: AtomicBool::new(false) })
    }

    /// The most that all requests may hold.
    fn capacity(&self) -> usize {
        self.limit.max(MIN_CAPACITY)
    }

    /// The most that all requests together may hold, if one of them is in `phase` and grows to `held` bytes.
    fn ceiling(&self, phase: Phase, held: usize, is_alone: bool) -> usize {
        let is_ordinary = |held_before| held.saturating_sub(held_before) <= self.capacity() / ORDINARY_SHARE;
        match phase {
            // Only an ordinary answer may use the reserve.
            Phase::Answering { held_before } if is_ordinary(held_before) => self.capacity(),
            // A new request that is not alone is held to the operator's limit, even one below `MIN_CAPACITY`.
            Phase::Reading | Phase::StartingChoices if !is_alone => without_reserve(self.limit),
            _ => without_reserve(self.capacity()),
        }
    }

    fn too_large(&self) -> Error {
        Error::OutOfMemory(format!(
            "the request needs more than the {} MiB of memory that one request may hold. Ask for fewer choices, \
             inputs, tokens or logprobs, stream the answer and read it as it comes, or raise --max-queue-memory.",
            without_reserve(self.capacity()) >> 20
        ))
    }
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// The request holds its body and at most one prompt. These have size limits of their own, so a request that is
    /// alone may hold them even if they exceed the budget.
    Reading,
    /// The request is starting several choices.
    StartingChoices,
    Answering {
        /// What the request held when its answer began.
        held_before: usize,
    },
}

#[derive(Debug)]
struct Balance {
    phase: Phase,
    held: usize,
    /// The part of `held` that the budget does not count, because a lone request's body and prompt did not fit. Such a
    /// request counts as half the budget, which leaves room for its answer and keeps a second one like it out.
    uncounted: usize,
}

impl Balance {
    fn counted(&self) -> usize {
        self.held - self.uncounted
    }
}

/// What one request holds. The library charges it as a [`Meter`], and the server through a [`Hold`].
#[derive(Debug)]
pub struct Account {
    budget: Arc<Budget>,
    /// Lock order: this first, and then `Budget::used`.
    balance: Mutex<Balance>,
    hung_up: AtomicBool,
}

impl Account {
    /// Starts an empty charge, which [`Hold::grow`] adds to.
    pub fn hold(self: &Arc<Self>) -> Hold {
        Hold { account: Arc::clone(self), bytes: 0 }
    }

    /// Marks that the charges from here on grow with the number of choices.
    pub fn begin_choices(&self) {
        lock(&self.balance).phase = Phase::StartingChoices;
    }

    /// Marks that the charges from here on are for the answer.
    pub fn begin_answer(&self) {
        let mut balance = lock(&self.balance);
        if !matches!(balance.phase, Phase::Answering { .. }) {
            balance.phase = Phase::Answering { held_before: balance.held };
        }
    }

    /// Refuses an answer that is sure to need `bytes`, if even an idle server could not hold those.
    pub fn check_answer(&self, bytes: usize) -> Result<(), Error> {
        if bytes > without_reserve(self.budget.capacity()) { Err(self.budget.too_large()) } else { Ok(()) }
    }

    /// Awaits work that runs on another thread. A hang-up drops this future, and the work fails at its next
    /// call of [`Meter::check_wanted`].
    pub async fn until_hang_up<T>(&self, work: impl Future<Output = T>) -> T {
        struct Waiting<'a>(&'a AtomicBool);

        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }

        let waiting = Waiting(&self.hung_up);
        let outcome = work.await;
        std::mem::forget(waiting);
        outcome
    }
}

impl Meter for Account {
    fn check_wanted(&self) -> Result<(), Error> {
        if self.hung_up.load(Relaxed) { Err(Error::Invalid("the client has hung up.".into())) } else { Ok(()) }
    }

    fn charge(&self, bytes: usize) -> Result<(), Error> {
        let budget = &self.budget;
        let mut balance = lock(&self.balance);
        let mut used = lock(&budget.used);
        let others = *used - balance.counted();
        // A request still counts as alone while the others hold little.
        let is_alone = others <= TINY.max(budget.limit / 8);
        let held = balance.held.saturating_add(bytes);
        let counted = held - balance.uncounted;
        let fits = held <= TINY || others.saturating_add(counted) <= budget.ceiling(balance.phase, held, is_alone);
        let is_reading = matches!(balance.phase, Phase::Reading);
        // A body arrives in chunks, so one that has once exceeded the budget stays at half of it.
        if is_reading && is_alone && (!fits || balance.uncounted > 0) {
            balance.uncounted = held.saturating_sub(budget.capacity() / 2);
        } else if !fits {
            // Waiting for the others to end is of no use if they hold next to nothing.
            let could_never_fit = others <= TINY || counted > without_reserve(budget.capacity());
            if !is_reading && could_never_fit {
                return Err(budget.too_large());
            }
            let message = "other requests take all the memory there is for them. Try again shortly.";
            return Err(Error::Overloaded(message.into()));
        }
        balance.held = held;
        *used = others + balance.counted();
        Ok(())
    }

    fn release(&self, bytes: usize) {
        let mut balance = lock(&self.balance);
        let mut used = lock(&self.budget.used);
        let others = *used - balance.counted();
        balance.held -= bytes;
        balance.uncounted = balance.uncounted.min(balance.held.saturating_sub(self.budget.capacity() / 2));
        *used = others + balance.counted();
    }
}

/// Bytes that are charged to an account until this is dropped.
pub struct Hold {
    account: Arc<Account>,
    bytes: usize,
}

impl Hold {
    pub fn grow(&mut self, bytes: usize) -> Result<(), Error> {
        self.account.check_wanted()?;
        self.account.charge(bytes)?;
        self.bytes += bytes;
        Ok(())
    }

    pub fn shrink(&mut self, bytes: usize) {
        self.bytes -= bytes;
        self.account.release(bytes);
    }

    pub fn clear(&mut self) {
        self.shrink(self.bytes);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn answering(budget: &Arc<Budget>) -> Hold {
        let account = budget.open_account();
        account.begin_answer();
        account.hold()
    }

    #[test]
    fn a_large_answer_leaves_an_eighth_for_ordinary_ones_and_keeps_new_requests_out() {
        let budget = Budget::new(64 * MIB);
        let mut large = answering(&budget);
        large.grow(56 * MIB).unwrap();
        assert!(matches!(large.grow(1), Err(Error::OutOfMemory(_))));
        assert!(matches!(budget.open_account().hold().grow(MIB), Err(Error::Overloaded(_))));
        assert!(matches!(answering(&budget).grow(2 * MIB), Err(Error::Overloaded(_))));

        let mut ordinary = Vec::from_iter((0..8).map(|_| answering(&budget)));
        ordinary.iter_mut().for_each(|hold| hold.grow(MIB).unwrap());
        assert!(matches!(answering(&budget).grow(MIB), Err(Error::Overloaded(_))));
        budget.open_account().hold().grow(TINY).unwrap();

        drop((large, ordinary));
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn only_a_lone_requests_input_may_exceed_the_budget_and_it_can_still_be_answered() {
        let budget = Budget::new(64 * MIB);
        let account = budget.open_account();
        let mut body = account.hold();
        body.grow(100 * MIB).unwrap();
        assert!(matches!(budget.open_account().hold().grow(100 * MIB), Err(Error::Overloaded(_))));

        account.begin_choices();
        assert!(matches!(account.hold().grow(100 * MIB), Err(Error::OutOfMemory(_))));
        account.begin_answer();
        account.hold().grow(20 * MIB).unwrap();

        body.shrink(90 * MIB);
        assert_eq!(budget.used(), 10 * MIB);
    }

    #[test]
    fn a_body_over_the_budget_counts_as_half_of_it_in_however_many_chunks_it_arrives() {
        for chunks in [57, 79, 100] {
            let budget = Budget::new(64 * MIB);
            let mut body = budget.open_account().hold();
            for _ in 0..chunks {
                body.grow(MIB).unwrap();
            }
            assert_eq!(budget.used(), 32 * MIB, "a body of {chunks} MiB");
        }
    }

    #[test]
    fn an_answer_that_would_fit_alone_is_told_to_try_again() {
        let budget = Budget::new(64 * MIB);
        let mut other = answering(&budget);
        other.grow(7 * MIB).unwrap();
        assert!(matches!(answering(&budget).grow(50 * MIB), Err(Error::Overloaded(_))));
        assert!(matches!(answering(&budget).grow(57 * MIB), Err(Error::OutOfMemory(_))));
        drop(other);
        answering(&budget).grow(50 * MIB).unwrap();
    }
}
