//! From a request to a stream: all the work that can be done before the engine sees it.

use std::sync::{Arc, Mutex, PoisonError};

use tallow_models::image::{Image, TILE_TOKEN};

use super::prompt::{Encoded, cut_to_fit};
use super::stream::SharedPrompt;
use super::tokenizer::check_ids;
use super::{Inner, Model};
use crate::constraint::Constraint;
use crate::output::Output;
use crate::request::Charge;
use crate::sample::Breakers;
use crate::scheduler::{Job, PromptImages, Submission};
use crate::{Error, Request, Result, Sampling, Stream};

/// Each stop string looks at every byte of the answer, on the thread that all streams share.
const MAX_STOPS: usize = 256;
/// Alternatives for each token are sorted on that thread too, and kept until they are read.
const MAX_LOGPROBS: usize = 1024;
/// What a job holds besides what [`choice_bytes`] counts: its own fields, its channel and its sampler.
const JOB_BYTES: usize = 2 << 10;
/// An image with more pixels than this is large.
const SMALL_IMAGE_PIXELS: u64 = 4 << 20;

/// Held while a large image is decoded and scaled. A file of a few bytes can decode to hundreds of megabytes, so the
/// process has only one such image in memory at a time. Other requests wait for it, which does not take long.
static LARGE_IMAGE_LOCK: Mutex<()> = Mutex::new(());

/// A prompt that is ready for any number of choices.
struct PreparedPrompt {
    shared: SharedPrompt,
    tiles: PromptImages,
    tile_bytes: usize,
    /// Whether the answer begins a turn.
    new_turn: bool,
}

/// The bytes of what each choice has its own copy of: the prompt, logit biases, stops and grammar.
fn choice_bytes(request: &Request, prompt: &[u32], constraint: Option<&Constraint>) -> usize {
    let stops: usize = request.stop.iter().map(|stop| size_of::<String>() + stop.len()).sum();
    let grammar = constraint.map_or(0, |constraint| constraint.bytes);
    size_of_val(prompt)
        + size_of_val(&*request.sampling.logit_bias)
        + size_of_val(&*request.stop_tokens)
        + stops
        + grammar
}

/// Fails if the caller has cancelled the request since the last slow step. Only the request's meter can tell that.
fn check_wanted(request: &Request) -> Result<()> {
    request.meter.as_ref().map_or(Ok(()), |meter| meter.check_wanted())
}

impl Model {
    /// Starts on a request. It is rendered, tokenized and checked on the calling thread, so bad input and a full queue
    /// are errors here, before any event.
    pub fn generate(&self, request: Request) -> Result<Stream> {
        let mut streams = self.generate_choices(request, 1)?;
        Ok(streams.remove(0))
    }

    /// Starts `count` answers to one request, as [`Model::generate`] starts one. The prompt is rendered and tokenized,
    /// its images are decoded and its grammar is compiled once for all. With a seed, choice *i* uses that seed + *i*.
    pub fn generate_choices(&self, mut request: Request, count: usize) -> Result<Vec<Stream>> {
        self.fill_in(&mut request);
        self.validate(&request)?;
        request.rows.iter_mut().for_each(|rows| rows.positions.sort_unstable());
        let adapters = self.adapter_gains(request.lora_scales.as_deref())?;
        let window = self.window_for(request.window);
        let PreparedPrompt { mut shared, tiles, tile_bytes, new_turn } = self.prepare_prompt(&mut request, window)?;
        let text = &self.tokenizer().text;
        if request.ignore_eos {
            request.sampling.logit_bias.extend(text.ends().iter().map(|&end| (end, f32::NEG_INFINITY)));
        }
        let suppressed =
            self.inner.definition.generation.suppressed.iter().filter(|&&id| (id as usize) < self.info().vocabulary);
        request.sampling.logit_bias.extend(suppressed.map(|&id| (id, f32::NEG_INFINITY)));
        request.sampling.sum_biases();
        request.stop_tokens.retain(|&id| (id as usize) < self.info().vocabulary);
        request.stop_tokens.sort_unstable();
        request.stop_tokens.dedup();
        check_wanted(&request)?;
        let reasoning = self.reasoning_after(&request, &shared.tokens);
        let constraint = self.enforcement(&request, reasoning)?.map(|enforcement| {
            shared.unenforced = enforcement.unenforced;
            shared.validation = enforcement.validation;
            enforcement.constraint
        });
        let shared = Arc::new(shared);
        let reader = self.chat_reader(&request, reasoning);
        let breakers = Arc::new(self.dry_breakers(&request.sampling));

        // All choices are charged at once, so that a request which cannot fit is refused before any of them starts.
        let choice_bytes = choice_bytes(&request, &shared.tokens, constraint.as_ref());
        let all_choices = Charge::new(request.meter.clone());
        all_choices.add((JOB_BYTES + choice_bytes).saturating_mul(count))?;
        let mut tickets = Vec::new();
        for choice in 0..count {
            // The last choice leaves the queue last, so the tiles that all share are counted with it.
            let shared_bytes = if choice + 1 == count { tile_bytes } else { 0 };
            tickets.push(self.inner.admission.admit(choice_bytes + shared_bytes)?);
        }
        if let Some(window) = request.window {
            self.set_window(window)?;
        }

        let first_seed = request.sampling.seed;
        let mut streams = Vec::new();
        for (choice, ticket) in (0..).zip(tickets) {
            request.sampling.seed = first_seed.map(|seed| seed.wrapping_add(choice));
            // A chat's reader watches for the stop strings itself.
            let stops = if reader.is_some() { &[] } else { &request.stop[..] };
            let output = Output::new(stops, new_turn && text.marks_first_word());
            let (mut job, events) = Job::new(shared.tokens.clone(), window, &request, output, ticket);
            job.images.clone_from(&tiles);
            job.adapters = adapters.clone();
            job.long_rope = self.takes_long_rope(window);
            job.sampler.set_breakers(Arc::clone(&breakers));
            job.constraint = constraint.as_ref().map(Constraint::fork).transpose()?;
            job.chat_reader = reader.clone();
            job.charge = all_choices.split_off(JOB_BYTES + choice_bytes);
            streams.push(Stream::new(events, job.unread(), Arc::clone(&shared), self.clone()));
            self.inner.engine.submit(Submission::Generate(Box::new(job)));
        }
        Ok(streams)
    }

    fn dry_breakers(&self, sampling: &Sampling) -> Breakers {
        let is_on = sampling.dry_multiplier.is_some_and(|multiplier| multiplier != 0.0);
        let Some(texts) = sampling.dry_sequence_breakers.as_ref().filter(|_| is_on) else { return Breakers::default() };
        let text = &self.tokenizer().text;
        let vocabulary = (0..text.len() as u32).map(|id| text.token_bytes(id));
        Breakers::find(texts, vocabulary, |tail| text.encode(tail, false, false))
    }

    /// Turns a request's prompt into tokens that fit the window, and its images into tiles.
    fn prepare_prompt(&self, request: &mut Request, window: usize) -> Result<PreparedPrompt> {
        check_wanted(request)?;
        let Encoded { mut tokens, new_turn, dropped_messages, images } = self.encode(request, window)?;
        if tokens.is_empty() {
            return Err(Error::Invalid("the prompt is empty. Give it at least one token.".into()));
        }
        request.keep = request.keep.saturating_add(self.tokenizer().text.adds_bos().into());
        let may_cut = request.cut_prompt && images.is_empty();
        let dropped_tokens = if may_cut { cut_to_fit(&mut tokens, request, window) } else { 0 };
        if tokens.len() > window {
            return Err(Error::PromptTooLong { tokens: tokens.len(), window });
        }
        self.check_text_tokens(&tokens)?;
        let charge = Charge::new(request.meter.clone());
        charge.add(size_of_val(&*tokens))?;
        let (tiles, tile_bytes) = self.place_images(&mut tokens, &images, request, &charge)?;
        if dropped_messages > 0 {
            tracing::info!("dropped the {dropped_messages} oldest messages of a chat, to fit a window of {window}");
        }
        if dropped_tokens > 0 {
            tracing::warn!("dropped {dropped_tokens} early tokens of a prompt, to fit a window of {window}");
        }
        let shared =
            SharedPrompt { tokens, dropped_messages, dropped_tokens, _charge: charge, ..SharedPrompt::default() };
        Ok(PreparedPrompt { shared, tiles, tile_bytes, new_turn })
    }

    /// A tokenizer may have more tokens than its model, so even its own output is checked. The placeholders of images
    /// are outside the vocabulary by design.
    fn check_text_tokens(&self, tokens: &[u32]) -> Result<()> {
        let text_tokens = Vec::from_iter(tokens.iter().copied().filter(|&id| id != TILE_TOKEN));
        check_ids(&text_tokens, self.info().vocabulary)
    }

    /// Decodes and scales the images, now that their tokens are known to fit. Also returns the bytes of their tiles.
    fn place_images(
        &self,
        tokens: &mut [u32],
        images: &[Image],
        request: &mut Request,
        charge: &Charge,
    ) -> Result<(PromptImages, usize)> {
        if images.is_empty() {
            return Ok((PromptImages::default(), 0));
        }
        if request.score_from.is_some() {
            return Err(Error::Invalid("a prompt with an image cannot be scored. Leave out echo or the image.".into()));
        }
        if request.rows.as_ref().is_some_and(|rows| rows.has_any(0..tokens.len() - 1)) {
            return Err(Error::Invalid("a prompt with an image has rows only from its last token on.".into()));
        }
        // A prompt with images is never shifted, so cache reuse takes only its exact prefix.
        request.cache_reuse = request.cache_reuse.map(|_| 0);
        request.context_shift = false;
        let processor = self.tokenizer().text.processor()?;
        let mut tiles = Vec::new();
        let mut bytes = 0;
        for image in images {
            let is_large = image.pixel_count() > SMALL_IMAGE_PIXELS;
            let _large_image = is_large.then(|| LARGE_IMAGE_LOCK.lock().unwrap_or_else(PoisonError::into_inner));
            check_wanted(request)?;
            let image_tiles = processor.tiles(image)?;
            let image_bytes = image_tiles.iter().map(|tile| tile.pixels.len()).sum();
            charge.add(image_bytes)?;
            bytes += image_bytes;
            tiles.extend(image_tiles);
        }
        Ok((PromptImages::place(tokens, tiles, processor), bytes))
    }

    /// Gives what a request leaves unset the options' value, else its catalog entry's, else the model's.
    /// [`Model::generate`] does this by itself.
    pub fn fill_in(&self, request: &mut Request) {
        let Inner { info, options, .. } = &*self.inner;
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
        if request.cache_reuse.is_none() && options.cache_reuse > 0 {
            request.cache_reuse = Some(options.cache_reuse);
        }
        let graph = self.graph();
        let can_shift = self.plan().state_bytes == 0 && !graph.learns_positions() && graph.long_rope_above().is_none();
        if request.cache_reuse.is_some_and(|min_chunk| min_chunk > 0) && !can_shift {
            self.inner.cannot_shift_warning.call_once(|| {
                tracing::warn!(
                    "sliding-window and recurrent layers, learned positions and LongRoPE cannot be shifted, so cache \
                     reuse takes only the exact prefix"
                );
            });
            request.cache_reuse = request.slot.is_none().then_some(0);
        }
    }

    /// Checks all but the prompt.
    fn validate(&self, request: &Request) -> Result<()> {
        if self.info().task != crate::Task::Generate {
            return Err(Error::Invalid(format!("{} only embeds or ranks. Use a chat model.", self.info().name)));
        }
        request.sampling.validate(self.info().vocabulary).map_err(Error::Invalid)?;
        if let Some(slot) = request.slot {
            self.check_slot(slot)?;
        }
        if request.rows.as_ref().is_some_and(|rows| rows.hidden) && self.graph().hidden.is_none() {
            return Err(Error::Unsupported(format!("{} has no final hidden state to report.", self.info().name)));
        }
        let stops = request.stop.len();
        if stops > MAX_STOPS {
            return Err(Error::Invalid(format!("there are {stops} stop strings, but the most is {MAX_STOPS}.")));
        }
        let logprobs = request.logprobs.unwrap_or(0);
        if logprobs.min(self.info().vocabulary) > MAX_LOGPROBS {
            return Err(Error::Invalid(format!("{logprobs} logprobs were asked for, but the most is {MAX_LOGPROBS}.")));
        }
        Ok(())
    }
}
