//! What callers share with a scheduler, so that they never wait for a step: the bound on its queue, and its last snapshot.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Error, Options, Result, Snapshot};

pub(crate) struct AdmissionControl {
    slots: usize,
    max_queue: usize,
    max_queued_bytes: usize,
    /// It is locked only to count or to copy.
    state: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    /// Requests that are queued or running.
    requests: usize,
    queued_bytes: usize,
    tickets_issued: u64,
    refused: u64,
    published: Snapshot,
}

impl AdmissionControl {
    pub fn new(options: &Options) -> Arc<AdmissionControl> {
        let Options { parallel: slots, max_queue, max_queued_bytes, .. } = *options;
        Arc::new(AdmissionControl { slots, max_queue, max_queued_bytes, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, Counts> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets in a request that holds `bytes`, if it will find a slot or there is room in the queue.
    pub fn admit(self: &Arc<Self>, bytes: usize) -> Result<Ticket> {
        let mut state = self.state();
        if let Some(queued) = state.requests.checked_sub(self.slots)
            && (queued >= self.max_queue || state.queued_bytes + bytes > self.max_queued_bytes)
        {
            state.refused += 1;
            return Err(Error::Busy);
        }
        state.requests += 1;
        state.queued_bytes += bytes;
        state.tickets_issued += 1;
        Ok(Ticket { admission: self.clone(), bytes, serial: state.tickets_issued })
    }

    pub fn publish(&self, snapshot: &Snapshot) {
        self.state().published.clone_from(snapshot);
    }

    /// The queue is counted here, so that it is right even in the middle of a long step.
    pub fn snapshot(&self) -> Snapshot {
        let state = self.state();
        let queued = state.requests.saturating_sub(state.published.running);
        Snapshot { queued, refused: state.refused, ..state.published.clone() }
    }
}

/// One request's place in the count, given up on drop.
pub(crate) struct Ticket {
    admission: Arc<AdmissionControl>,
    bytes: usize,
    /// Rises in order of arrival.
    pub serial: u64,
}

impl Ticket {
    /// Its bytes no longer count as queued.
    pub fn leave_queue(&mut self) {
        self.admission.state().queued_bytes -= std::mem::take(&mut self.bytes);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.leave_queue();
        self.admission.state().requests -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_is_bounded_by_count_and_by_bytes_but_a_free_slot_is_never_refused() {
        let admission =
            AdmissionControl::new(&Options { parallel: 1, max_queue: 2, max_queued_bytes: 100, ..Options::default() });
        let mut running = admission.admit(1000).unwrap();
        running.leave_queue();
        let first = admission.admit(60).unwrap();
        assert_eq!(admission.admit(41).err(), Some(Error::Busy));
        let _second = admission.admit(40).unwrap();
        assert_eq!(admission.admit(0).err(), Some(Error::Busy));
        drop(first);
        assert!(admission.admit(60).is_ok());
        assert_eq!(admission.snapshot().refused, 2);
    }
}
