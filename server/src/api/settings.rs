//! All of a request but its prompts, in no dialect.

use std::sync::Arc;

use tallow::{Prompt, Request, ToolChoice};

use super::app::Lane;
use super::body::Spent;
use super::failure::Failure;
use super::generation::{Generation, count_choices, least_memory};
use super::{App, Served};

pub struct Settings {
    pub served: Arc<Served>,
    /// What each prompt's request starts as.
    pub template: Request,
    /// Choices for each prompt.
    pub copies: usize,
    pub streamed: bool,
    pub body: Spent,
}

impl Settings {
    /// The server's defaults.
    pub fn new(app: &App, body: Spent, served: Arc<Served>, streamed: bool) -> Settings {
        let mut template = Request::tokens([]);
        template.ignore_eos = app.policy.ignore_eos;
        template.cache_prompt = app.policy.cache_prompt;
        Settings { served, template, copies: 1, streamed, body }
    }

    /// Prepares each prompt once and starts its choices. Whatever is wrong with any of them is an error here, before a
    /// byte of the response is sent.
    pub async fn start(self, app: &App, prompts: Vec<Prompt>) -> Result<Generation, Failure> {
        let account = Arc::clone(&self.body.account);
        if count_choices(prompts.len(), self.copies)? > 1 {
            account.begin_choices();
        }
        // Decoding images or compiling a grammar can take seconds, however small the body is.
        let lane = if prompts.iter().any(has_images) {
            Lane::Images
        } else if self.template.format.is_some() || prompts.iter().any(must_call_a_tool) {
            Lane::Slow
        } else {
            self.body.lane
        };
        account.until_hang_up(app.compute(lane, move || self.start_blocking(prompts))).await
    }

    fn start_blocking(self, prompts: Vec<Prompt>) -> Result<Generation, Failure> {
        let Settings { served, mut template, copies, streamed, body } = self;
        if !streamed {
            let least = prompts.iter().map(|prompt| least_memory(&served.model, &template, prompt));
            body.account.check_answer(least.fold(0, usize::saturating_add).saturating_mul(copies))?;
        }
        template.buffered = !streamed;
        template.meter = Some(body.account.clone());
        let mut streams = Vec::new();
        for prompt in prompts {
            let mut request = template.clone();
            request.prompt = prompt;
            streams.extend(served.model.generate_choices(request, copies)?);
        }
        Ok(Generation::new(streams, streamed, body))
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
