//! Everything about a generation request except its prompts, independent of any dialect.

use std::sync::Arc;

use tallow::{Error, Format, Prompt, Request, ToolChoice};

use super::app::Lane;
use super::body::BodyCharges;
use super::failure::Failure;
use super::generation::{Generation, count_choices, min_answer_bytes};
use super::{App, Served};

/// Further parts that are ignored go unnamed.
const MAX_IGNORED: usize = 16;

pub struct Settings {
    pub served: Arc<Served>,
    /// Each prompt's request is a copy of this one, with the prompt filled in.
    pub request: Request,
    /// The format of a request that has no other. If it cannot be enforced, the answer goes without it.
    pub optional_format: Option<Format>,
    /// The parts of the request that have no effect. The log and a header name them.
    pub ignored: Vec<String>,
    /// How many answers each prompt gets: OpenAI's `n`.
    pub choices_per_prompt: usize,
    pub streamed: bool,
    pub charges: BodyCharges,
}

impl Settings {
    /// Starts from the server's defaults, with one choice for each prompt.
    pub fn new(app: &App, charges: BodyCharges, served: Arc<Served>, streamed: bool) -> Settings {
        let request = app.policy.defaults.clone();
        Settings {
            served,
            request,
            optional_format: None,
            ignored: Vec::new(),
            choices_per_prompt: 1,
            streamed,
            charges,
        }
    }

    /// Prepares each prompt once and starts its choices. Whatever is wrong with any of them is an error here, before a
    /// byte of the response is sent.
    pub async fn start(mut self, app: &App, prompts: Vec<Prompt>) -> Result<Generation, Failure> {
        app.policy.fill_in(&mut self.request);
        let account = Arc::clone(&self.charges.account);
        if count_choices(prompts.len(), self.choices_per_prompt)? > 1 {
            account.begin_choices();
        }
        // Decoding images or compiling a grammar can take seconds, however small the body is.
        let lane = if prompts.iter().any(has_images) {
            Lane::Images
        } else if self.request.format.is_some()
            || self.optional_format.is_some()
            || prompts.iter().any(must_call_a_tool)
        {
            Lane::Slow
        } else {
            self.charges.lane
        };
        account.until_hang_up(app.compute(lane, move || self.start_blocking(prompts))).await
    }

    fn start_blocking(self, prompts: Vec<Prompt>) -> Result<Generation, Failure> {
        let Settings {
            served,
            request: mut base,
            mut optional_format,
            mut ignored,
            choices_per_prompt,
            streamed,
            charges,
        } = self;
        if !streamed {
            let per_prompt = prompts.iter().map(|prompt| min_answer_bytes(&served.model, &base, prompt));
            let total = per_prompt.fold(0, usize::saturating_add).saturating_mul(choices_per_prompt);
            charges.account.check_answer(total)?;
        }
        base.buffered = !streamed;
        base.meter = Some(charges.account.clone());
        let mut streams = Vec::new();
        if !ignored.is_empty() {
            ignored.truncate(MAX_IGNORED);
            tracing::info!(?ignored, "part of the request has no effect");
        }
        for prompt in prompts {
            let mut request = base.clone();
            request.prompt = prompt;
            if let Some(format) = optional_format.take() {
                let mut guided = request.clone();
                guided.format = Some(format.clone());
                match served.model.generate_choices(guided, choices_per_prompt) {
                    Err(Error::Invalid(cause)) => {
                        tracing::warn!(?cause, "answering without the request's guided format");
                        ignored.push("guided format".into());
                    }
                    started => {
                        streams.extend(started?);
                        optional_format = Some(format);
                        continue;
                    }
                }
            }
            streams.extend(served.model.generate_choices(request, choices_per_prompt)?);
        }
        let mut generation = Generation::new(streams, streamed, charges);
        generation.list_in_header("x-tallow-ignored", &ignored);
        Ok(generation)
    }
}

fn has_images(prompt: &Prompt) -> bool {
    match prompt {
        Prompt::Chat(chat) => chat.messages.iter().any(|message| message.images().next().is_some()),
        Prompt::Media(_, images) => !images.is_empty(),
        _ => false,
    }
}

fn must_call_a_tool(prompt: &Prompt) -> bool {
    matches!(prompt, Prompt::Chat(chat) if !matches!(chat.tool_choice, ToolChoice::Auto | ToolChoice::None))
}
