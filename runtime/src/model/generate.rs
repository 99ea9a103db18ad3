//! From a request to a stream: all the work that can be done before the engine sees it.

use tallow_models::image::{Image, TILE_TOKEN};

use super::prompt::Encoded;
use super::{Loaded, Model};
use crate::output::Output;
use crate::scheduler::vision::{self, Placed};
use crate::scheduler::{Job, Work};
use crate::tokenizer::check_ids;
use crate::{Error, Request, Result, Stream};

/// Each stop string looks at every byte of the answer, on the thread that all streams share.
const MOST_STOPS: usize = 256;
/// Alternatives for each token are sorted on that thread too, and kept until they are read.
const MOST_LOGPROBS: usize = 1024;

impl Model {
    /// Starts on a request. It is rendered, tokenized and checked on the calling thread, so bad input and a full queue
    /// are errors here, before any event.
    pub fn generate(&self, mut request: Request) -> Result<Stream> {
        let (Loaded { info, desk, .. }, text) = (&*self.loaded, &self.tokenizer().text);
        self.fill_in(&mut request);
        self.check(&request)?;
        let window = self.window_for(request.window);
        let Encoded { mut tokens, new_turn, dropped_messages, images } = self.encode(&mut request, window)?;
        if tokens.is_empty() {
            return Err(Error::Invalid("the prompt is empty. Give it at least one token.".into()));
        } else if tokens.len() > window {
            return Err(Error::PromptTooLong { tokens: tokens.len(), window });
        }
        // A tokenizer may have more tokens than its model.
        check_ids(&Vec::from_iter(tokens.iter().copied().filter(|&id| id != TILE_TOKEN)), info.vocabulary)?;
        let (tiles, tile_bytes) = self.place_images(&mut tokens, &images, &mut request)?;
        if dropped_messages > 0 {
            tracing::info!("dropped the {dropped_messages} oldest messages of a chat, to fit a window of {window}");
        }
        if request.ignore_eos {
            request.sampling.logit_bias.extend(text.ends().iter().map(|&end| (end, f32::NEG_INFINITY)));
        }
        let reasoning = self.reasoning_after(&request, &tokens);
        let (constraint, reader) = (self.constraint(&request, reasoning)?, self.reader(&request, reasoning));
        let rule_bytes: usize =
            request.stop.iter().map(String::len).chain(constraint.iter().map(|own| own.bytes)).sum();
        let ticket =
            desk.enter(size_of_val(&*tokens) + size_of_val(&*request.sampling.logit_bias) + rule_bytes + tile_bytes)?;
        request.window.map_or(Ok(()), |window| self.set_window(window))?;
        let (output, prompt) = (Output::new(&request.stop, new_turn && text.marks_first_word()), tokens.clone());
        let (mut job, events) = Job::new(tokens, window, &request, output, ticket);
        (job.tiles, job.constraint, job.reader) = (tiles, constraint, reader);
        self.loaded.engine.submit(Work::Generate(Box::new(job)));
        Ok(Stream::new(events, prompt, dropped_messages, self.clone()))
    }

    /// Decodes and scales the images, now that their tokens are known to fit. Also returns the bytes of their tiles.
    fn place_images(
        &self,
        tokens: &mut [u32],
        images: &[Image],
        request: &mut Request,
    ) -> Result<(Vec<Placed>, usize)> {
        if images.is_empty() {
            return Ok((Vec::new(), 0));
        } else if request.score_from.is_some() {
            return Err(Error::Invalid("a prompt with an image cannot be scored. Leave out echo or the image.".into()));
        }
        // A prompt with images is never shifted.
        request.cache_reuse = request.cache_reuse.map(|_| 0);
        let (processor, mut tiles) = (self.tokenizer().text.processor()?, Vec::new());
        for image in images {
            tiles.extend(processor.tiles(image)?);
        }
        let bytes = tiles.iter().map(|tile| tile.pixels.len()).sum();
        Ok((vision::place(tokens, tiles, processor.tile_tokens), bytes))
    }

    /// Gives what a request leaves unset the options' value, else its catalog entry's, else the model's.
    /// [`Model::generate`] does this by itself.
    pub fn fill_in(&self, request: &mut Request) {
        let Loaded { info, options, .. } = &*self.loaded;
        let mut sampling = std::mem::take(&mut request.sampling).or(&options.sampling);
        request.max_tokens = request.max_tokens.or(options.max_tokens);
        if let Some(preset) = self.preset() {
            sampling = sampling.or(&preset.sampling);
            request.max_tokens = request.max_tokens.or(preset.max_tokens);
            if request.stop.is_empty() {
                request.stop.clone_from(&preset.stop);
            }
        }
        request.sampling = sampling.or(&info.sampling);
        request.cache_reuse = request.cache_reuse.or(Some(options.cache_reuse).filter(|&shortest| shortest > 0));
        if request.cache_reuse > Some(0) && self.plan().state_bytes > 0 {
            self.loaded.cannot_shift.call_once(|| {
                tracing::warn!(
                    "sliding-window and recurrent layers cannot be shifted, so cache reuse takes only the exact prefix"
                );
            });
            request.cache_reuse = request.slot.is_none().then_some(0);
        }
    }

    /// Checks all but the prompt.
    fn check(&self, request: &Request) -> Result<()> {
        if self.info().task != crate::Task::Generate {
            return Err(Error::Invalid(format!("{} only embeds or ranks. Use a chat model.", self.info().name)));
        }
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
