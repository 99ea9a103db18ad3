//! The caller's own step in sampling.

use std::fmt;
use std::sync::Arc;

use crate::error::catch_panic;
use crate::{Error, Result};

/// The stream for which a [`LogitsProcessor`] is called.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LogitsContext<'a> {
    /// The prompt, and then what has been generated. An image's ids are beyond the vocabulary.
    pub tokens: &'a [u32],
    /// How many of those are the prompt's.
    pub prompt_len: usize,
}

type Process = dyn Fn(LogitsContext, &mut [f32]) + Send + Sync;

/// A function that changes the logits before each token is sampled, as a `LogitsProcessor` of transformers does.
///
/// It comes before the grammar, the logit biases and the samplers. To ban a token, set its logit to negative infinity; to
/// pick one yourself, ban all others. If those later steps leave none of your tokens, the request fails. Only a reasoning
/// budget overrides a ban. Reported logprobs stay the model's own.
///
/// It is called once for each generated token, in order, so its stream gets no speculative drafts. It runs on a compute
/// thread, and every stream of the step waits for it. A panic in it fails only its own request.
#[derive(Clone)]
pub struct LogitsProcessor(Arc<Process>);

impl LogitsProcessor {
    /// Calls `process` with a logit for each token of the vocabulary.
    pub fn new(process: impl Fn(LogitsContext, &mut [f32]) + Send + Sync + 'static) -> LogitsProcessor {
        LogitsProcessor(Arc::new(process))
    }

    /// A processed copy of `logits`.
    pub(crate) fn apply(&self, context: LogitsContext, logits: &[f32]) -> Result<Vec<f32>> {
        let mut processed = logits.to_vec();
        let finished = catch_panic(|| {
            (self.0)(context, &mut processed);
            Ok(())
        });
        let fault = if finished.is_err() {
            "panicked"
        } else if processed.iter().any(|&logit| logit.is_nan() || logit == f32::INFINITY) {
            "gave NaN or positive infinity"
        } else if !processed.iter().any(|logit| logit.is_finite()) {
            "banned every token"
        } else {
            return Ok(processed);
        };
        Err(Error::Invalid(format!("the request's logits processor {fault}.")))
    }
}

impl fmt::Debug for LogitsProcessor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LogitsProcessor").finish_non_exhaustive()
    }
}
