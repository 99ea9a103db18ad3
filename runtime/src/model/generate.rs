//! From a request to a stream: all the work that can be done before the engine sees it.

use super::{Loaded, Model, claim_window};
use crate::output::Output;
use crate::scheduler::{Job, Work};
use crate::tokenizer::check_ids;
use crate::{Error, Prompt, Request, Result, Stream};

/// Each stop string looks at every byte of the answer, on the thread that all streams share.
const MOST_STOPS: usize = 256;
/// Alternatives for each token are sorted on that thread too, and kept until they are read.
const MOST_LOGPROBS: usize = 1024;

impl Model {
    /// Starts on a request. It is rendered, tokenized and checked on the calling thread, so bad input and a full queue
    /// are errors here, before any event.
    pub fn generate(&self, mut request: Request) -> Result<Stream> {
        let Loaded { info, plan, options, desk, .. } = &*self.0;
        let text = &self.tokenizer().text;
        self.check(&request)?;
        let (tokens, new_turn) = match &mut request.prompt {
            Prompt::Chat(chat) => (self.tokenizer().tokenize_chat(chat)?, !chat.continue_last),
            Prompt::Text(raw) => (text.encode(raw, true, true), false),
            Prompt::Tokens(ids) => (std::mem::take(ids), false),
        };
        let window = request.window.map_or(plan.window, |window| window.min(info.trained_window));
        if tokens.is_empty() {
            return Err(Error::Invalid("the prompt is empty. Give it at least one token.".into()));
        } else if tokens.len() > window {
            return Err(Error::PromptTooLong { tokens: tokens.len(), window });
        }
        check_ids(&tokens, info.vocabulary)?;
        claim_window(&self.0.allowance, window)?;

        request.sampling = request.sampling.or(&info.sampling);
        request.max_tokens = request.max_tokens.or(info.max_tokens);
        request.cache_reuse = request.cache_reuse.or(Some(options.cache_reuse).filter(|&shortest| shortest > 0));
        if request.ignore_eos {
            request.sampling.logit_bias.extend(text.ends().iter().map(|&end| (end, f32::NEG_INFINITY)));
        }
        let stop_bytes: usize = request.stop.iter().map(String::len).sum();
        let ticket = desk.enter(size_of_val(&*tokens) + size_of_val(&*request.sampling.logit_bias) + stop_bytes)?;
        let (output, prompt_tokens) = (Output::new(&request.stop, new_turn && text.marks_first_word()), tokens.len());
        let (job, events) = Job::new(tokens, window, &request, output, ticket);
        self.0.engine.submit(Work::Generate(Box::new(job)));
        Ok(Stream::new(events, prompt_tokens, self.clone()))
    }

    /// Checks all but the prompt.
    fn check(&self, request: &Request) -> Result<()> {
        request.sampling.validate(self.info().vocabulary).map_err(Error::Invalid)?;
        request.slot.map_or(Ok(()), |slot| self.check_slot(slot))?;
        let (stops, logprobs) = (request.stop.len(), request.logprobs.unwrap_or(0));
        if stops > MOST_STOPS {
            return Err(Error::Invalid(format!("there are {stops} stop strings, but the most is {MOST_STOPS}.")));
        } else if logprobs.min(self.info().vocabulary) > MOST_LOGPROBS {
            return Err(Error::Invalid(format!(
                "{logprobs} logprobs were asked for, but the most is {MOST_LOGPROBS}."
            )));
        }
        Ok(())
    }
}
