//! A view of each op as it runs, for profiles, traces and comparing kernels.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

/// One run of an op, or of a few that were fused.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpRun<'a> {
    /// Such as `embed`, `rms_norm`, `matmul` or `attention`.
    pub op: &'static str,
    /// What tells it from others of its kind in a layer, such as its weights' formats and shapes.
    pub detail: &'a str,
    /// The last node of the graph that it computes.
    pub node: usize,
    /// Rows in its output.
    pub tokens: usize,
    /// Bytes of weights, KV pages and activations that it must read and write.
    pub bytes: u64,
    /// Multiply-adds.
    pub macs: u64,
    /// Whether they are of 8-bit integers, rather than floats.
    pub integer: bool,
    /// When it ran.
    pub time: Range<Instant>,
    /// When each compute thread worked on it. Empty without [`Observer::threads`].
    pub threads: &'a [(usize, Range<Instant>)],
    /// The node's output, row by row. Empty without [`Observer::tensors`].
    pub output: &'a [f32],
}

/// A callback for each op. It runs on the engine's thread, so the step waits for it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Observer {
    /// Fills [`OpRun::threads`], at the cost of reading the clock around each task.
    pub threads: bool,
    /// Fills [`OpRun::output`], and turns fusion off so that every node has one. That changes no bit.
    pub tensors: bool,
    pub(crate) listener: Arc<dyn Fn(&OpRun) + Send + Sync>,
}

impl Observer {
    /// Calls `listener` after each op.
    pub fn new(listener: impl Fn(&OpRun) + Send + Sync + 'static) -> Observer {
        Observer { threads: false, tensors: false, listener: Arc::new(listener) }
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observer")
            .field("threads", &self.threads)
            .field("tensors", &self.tensors)
            .finish_non_exhaustive()
    }
}
