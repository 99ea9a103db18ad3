//! What can be watched of a running model: its slots and totals, and each op.

mod observer;
mod snapshot;

pub use observer::{Observer, OpRun};
pub use snapshot::{Histogram, Slot, Snapshot};
