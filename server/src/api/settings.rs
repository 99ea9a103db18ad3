//! Everything about a generation request except its prompts, independent of any dialect.

use std::sync::Arc;

use tallow::{Prompt, Request, ToolChoice};

use super::app::Lane;
use super::body::BodyCharges;
use super::failure::Failure;
use super::generation::{Generation, count_choices, min_answer_bytes};
use super::{App, Served};

pub struct Settings {
    pub served: Arc<Served>,
    /// Each prompt's request is a copy of this one, with the prompt filled in.
    pub request: Request,
    /// How many answers each prompt gets: OpenAI's `n`.
    pub choices_per_prompt: usize,
    pub streamed: bool,
    pub charges: BodyCharges,
}

impl Settings {
    /// Starts from the server's defaults, with one choice for each prompt.
    pub fn new(app: &App, charges: BodyCharges, served: Arc<Served>, streamed: bool) -> Settings {
        let mut request = Request::tokens([]);
        request.ignore_eos = app.policy.ignore_eos;
        request.cache_prompt = app.policy.cache_prompt;
        Settings { served, request, choices_per_prompt: 1, streamed, charges }
    }

    /// Prepares each prompt once and starts its choices. Whatever is wrong with any of them is an error here, before a
    /// byte of the response is sent.
    pub async fn start(self, app: &App, prompts: Vec<Prompt>) -> Result<Generation, Failure> {
        let account = Arc::clone(&self.charges.account);
        if count_choices(prompts.len(), self.choices_per_prompt)? > 1 {
            account.begin_choices();
        }
        // Decoding images or compiling a grammar can take seconds, however small the body is.
        let lane = if prompts.iter().any(has_images) {
            Lane::Images
        } else if self.request.format.is_some() || prompts.iter().any(must_call_a_tool) {
            Lane::Slow
        } else {
            self.charges.lane
        };
        account.until_hang_up(app.compute(lane, move || self.start_blocking(prompts))).await
    }

    fn start_blocking(self, prompts: Vec<Prompt>) -> Result<Generation, Failure> {
        let Settings { served, request: mut base, choices_per_prompt, streamed, charges } = self;
        if !streamed {
            let per_prompt = prompts.iter().map(|prompt| min_answer_bytes(&served.model, &base, prompt));
            let total = per_prompt.fold(0, usize::saturating_add).saturating_mul(choices_per_prompt);
            charges.account.check_answer(total)?;
        }
        base.buffered = !streamed;
        base.meter = Some(charges.account.clone());
        let mut streams = Vec::new();
        for prompt in prompts {
            let mut request = base.clone();
            request.prompt = prompt;
            streams.extend(served.model.generate_choices(request, choices_per_prompt)?);
        }
        Ok(Generation::new(streams, streamed, charges))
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
