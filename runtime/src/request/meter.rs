//! Lets a caller count, and bound, the memory that its requests hold.

use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::Value;

use crate::Result;

/// Counts the memory that a request holds outside the model's [`Plan`](crate::Plan): its tokens, image tiles, grammar
/// and unread events. All that was charged has been released once the request has left the engine and its streams are
/// dropped.
///
/// The engine's thread calls it for each step, so it must not block.
pub trait Meter: Debug + Send + Sync + RefUnwindSafe {
    /// The request is about to hold this many more bytes. An error refuses them, and ends the request with that error.
    fn charge(&self, bytes: usize) -> Result<()>;

    /// The request holds this many fewer.
    fn release(&self, bytes: usize);

    /// Called before each slow step of preparing a prompt, such as decoding an image. An error stops that work, for a
    /// caller who no longer wants it.
    fn check_wanted(&self) -> Result<()> {
        Ok(())
    }
}

/// Bytes that have been charged to a meter, if there is one. What is left is released on drop.
#[derive(Default)]
pub(crate) struct Charge {
    meter: Option<Arc<dyn Meter>>,
    bytes: AtomicUsize,
}

impl Charge {
    pub fn new(meter: Option<Arc<dyn Meter>>) -> Charge {
        Charge { meter, bytes: AtomicUsize::new(0) }
    }

    pub fn add(&self, bytes: usize) -> Result<()> {
        if let Some(meter) = &self.meter {
            meter.charge(bytes)?;
            self.bytes.fetch_add(bytes, Relaxed);
        }
        Ok(())
    }

    /// Releases bytes that were added.
    pub fn remove(&self, bytes: usize) {
        if let Some(meter) = &self.meter {
            self.bytes.fetch_sub(bytes, Relaxed);
            meter.release(bytes);
        }
    }

    /// Moves bytes that were added to a charge of their own.
    pub fn split_off(&self, bytes: usize) -> Charge {
        if self.meter.is_none() {
            return Charge::default();
        }
        self.bytes.fetch_sub(bytes, Relaxed);
        Charge { meter: self.meter.clone(), bytes: AtomicUsize::new(bytes) }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.remove(self.bytes.load(Relaxed));
    }
}

/// About how much memory a JSON value takes.
pub(crate) fn json_bytes(value: &Value) -> usize {
    let inner = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(json_bytes).sum(),
        Value::Object(fields) => fields.iter().map(|(key, value)| field_bytes(key, value)).sum(),
        Value::Null | Value::Bool(_) | Value::Number(_) => 0,
    };
    size_of::<Value>() + inner
}

/// About how much memory one field of a JSON object takes.
fn field_bytes(key: &str, value: &Value) -> usize {
    size_of::<String>() + key.len() + json_bytes(value)
}
