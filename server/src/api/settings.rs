//! All of a request but its prompts, in no dialect.

use std::sync::Arc;

use tallow::{Prompt, Request};

use super::failure::Failure;
use super::generation::{Generation, count_choices};
use super::{App, Served};

/// Bytes of stop strings and biases. Each choice gets a copy, which must not multiply a large body.
const MOST_COPIED_BYTES: usize = 64 << 20;

pub struct Settings {
    pub served: Arc<Served>,
    /// What each prompt's request starts as.
    pub template: Request,
    /// Choices for each prompt.
    pub copies: usize,
    pub streamed: bool,
}

impl Settings {
    /// The server's defaults.
    pub fn new(app: &App, served: Arc<Served>, streamed: bool) -> Settings {
        let mut template = Request::tokens([]);
        (template.ignore_eos, template.cache_prompt) = (app.policy.ignore_eos, app.policy.cache_prompt);
        Settings { served, template, copies: 1, streamed }
    }

    /// See [`Generation::start`].
    pub fn start(&self, prompts: Vec<Prompt>) -> Result<Generation, Failure> {
        let Request { stop, sampling, .. } = &self.template;
        let bytes =
            size_of_val(&**stop) + stop.iter().map(String::len).sum::<usize>() + size_of_val(&*sampling.logit_bias);
        if bytes * count_choices(prompts.len(), self.copies)? > MOST_COPIED_BYTES {
            return Err(Failure::invalid("stop and logit_bias are too long for this many choices. Shorten them."));
        }
        let requests = prompts.into_iter().map(|prompt| {
            let mut request = self.template.clone();
            request.prompt = prompt;
            request
        });
        Generation::start(&self.served.model, requests.collect(), self.copies, self.streamed)
    }
}
