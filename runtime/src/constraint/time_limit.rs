//! Limits the time that one stream's grammar takes out of the steps that all streams share.
//!
//! llguidance limits how many items its parser makes, but not the work of making them. For an ambiguous grammar that
//! work grows with the cube of the answer's length, and nothing that llguidance counts tells such a grammar from a wide
//! and harmless one. So the limit is on time, as a token bucket: a stream earns some with each token, and can save up
//! for a costly one. A watchdog thread interrupts the parser when a token overdraws that.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use llguidance::CancellationHandle;

/// What a stream starts with, and the most that it can save up.
const BUCKET_CAPACITY: Duration = Duration::from_millis(500);
/// What a token earns: a fixed part, and a part for each token of the vocabulary, all of which a mask may have to try.
const EARNED_PER_TOKEN: Duration = Duration::from_millis(5);
const EARNED_PER_CANDIDATE: Duration = Duration::from_nanos(100);
/// The watchdog polls, because waking it for each token would cost more than most masks do.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// The parsers of all streams. The watchdog thread runs for as long as this is not empty.
static WATCHED: Mutex<Vec<Weak<Watched>>> = Mutex::new(Vec::new());

struct Watched {
    parser: CancellationHandle,
    /// None while the parser is idle.
    deadline: Mutex<Option<Instant>>,
}

/// One stream's limit.
pub(super) struct TimeLimit {
    watched: Arc<Watched>,
    earned_per_token: Duration,
    left: Duration,
}

/// The grammar took more time than its stream had left.
pub(super) struct OutOfTime;

impl TimeLimit {
    pub fn new(parser: CancellationHandle, vocabulary: usize) -> std::io::Result<TimeLimit> {
        let watched = Arc::new(Watched { parser, deadline: Mutex::new(None) });
        let mut all = lock(&WATCHED);
        if all.is_empty() {
            std::thread::Builder::new().name("tallow-grammar".into()).spawn(watch)?;
        }
        all.push(Arc::downgrade(&watched));
        let earned_per_token = EARNED_PER_TOKEN + EARNED_PER_CANDIDATE * vocabulary as u32;
        Ok(TimeLimit { watched, earned_per_token, left: BUCKET_CAPACITY })
    }

    pub fn begin_token(&mut self) {
        self.left = BUCKET_CAPACITY.min(self.left + self.earned_per_token);
    }

    /// Runs a call of the parser. After an error, the parser is of no more use.
    pub fn spend<T>(&mut self, call: impl FnOnce() -> T) -> Result<T, OutOfTime> {
        let deadline = Instant::now() + self.left;
        *lock(&self.watched.deadline) = Some(deadline);
        let result = call();
        *lock(&self.watched.deadline) = None;
        self.left = deadline.checked_duration_since(Instant::now()).ok_or(OutOfTime)?;
        Ok(result)
    }
}

fn watch() {
    loop {
        std::thread::sleep(POLL_INTERVAL);
        let mut all = lock(&WATCHED);
        all.retain(|watched| watched.strong_count() > 0);
        if all.is_empty() {
            return;
        }
        for watched in all.iter().filter_map(Weak::upgrade) {
            if lock(&watched.deadline).is_some_and(|deadline| deadline < Instant::now()) {
                watched.parser.cancel();
            }
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_would_never_end_is_interrupted_and_no_other_parser_is() {
        let [stuck, idle] = [(); 2].map(|()| CancellationHandle::default());
        let mut idle_limit = TimeLimit::new(idle.clone(), 0).unwrap();
        assert!(idle_limit.spend(|| ()).is_ok());
        let give_up = Instant::now() + Duration::from_secs(20);
        let outcome = TimeLimit::new(stuck.clone(), 0).unwrap().spend(|| {
            while !stuck.is_cancelled() && Instant::now() < give_up {
                std::thread::sleep(POLL_INTERVAL);
            }
        });
        assert!(outcome.is_err() && stuck.is_cancelled());
        assert!(!idle.is_cancelled());
    }

    #[test]
    fn tokens_that_each_take_more_than_they_earn_run_out_of_time() {
        let mut limit = TimeLimit::new(CancellationHandle::default(), 0).unwrap();
        // Cheap tokens save up nothing beyond the most.
        (0..10_000).for_each(|_| limit.begin_token());
        let runs_out = (0..6).any(|_| {
            limit.begin_token();
            limit.spend(|| std::thread::sleep(BUCKET_CAPACITY / 5)).is_err()
        });
        assert!(runs_out);
    }
}
