//! The prompt of `/api/generate`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use tallow::{Chat, Infill, Message, Model, Prompt, Role};

use super::Error;
use super::answer::Route;
use super::options::Options;
use super::prompts::{answer, turn};
use crate::api::body::Body;
use crate::api::content::has_items;
use crate::api::failure::Failure;
use crate::api::{App, image};

#[derive(Deserialize)]
struct Fields {
    prompt: Option<String>,
    system: Option<String>,
    raw: Option<bool>,
    /// The tokens of an earlier exchange.
    context: Option<Vec<u32>>,
    template: Option<String>,
    suffix: Option<String>,
    images: Option<Vec<String>>,
}

fn has_text(text: &Option<String>) -> bool {
    text.as_ref().is_some_and(|text| !text.is_empty())
}

/// Whether the prompt reaches the model as it is: the model is a base model, or the template adds nothing. Editors send
/// their own control tokens through such a template, so these must be parsed.
fn is_untemplated(model: &Model, requested_template: Option<&str>) -> bool {
    match requested_template.or(model.go_template_for_chats()) {
        Some(template) => template.split_whitespace().collect::<String>() == "{{.Prompt}}",
        None => !model.can_chat(),
    }
}

/// The context already begins with the BOS token, if the model has one, so what follows must not repeat it.
fn after_context(model: &Model, mut context: Vec<u32>, tokens: &[u32]) -> Prompt {
    let bos = model.tokenizer().tokenize("", true, false);
    context.extend(tokens.strip_prefix(&bos[..]).unwrap_or(tokens));
    Prompt::Tokens(context)
}

impl Fields {
    fn into_prompt(self, model: &Model, options: &Options) -> Result<Prompt, Failure> {
        let is_raw = self.raw == Some(true);
        let is_infill = has_text(&self.suffix) && !is_raw;
        let needs_template = has_text(&self.template) || has_text(&self.system) || has_items(&self.context);
        Failure::refuse_any([
            ("images with context", has_items(&self.images) && has_items(&self.context)),
            ("images or context with suffix", is_infill && (has_items(&self.images) || has_items(&self.context))),
            ("template, system or context with raw", is_raw && needs_template),
        ])?;
        let text = self.prompt.unwrap_or_default();
        let template = self.template.filter(|template| !template.is_empty());
        let context = self.context.filter(|context| !context.is_empty());
        if is_infill {
            let mut infill = Infill::new(text, self.suffix.unwrap_or_default());
            infill.go_template = template;
            return Ok(Prompt::Infill(infill));
        }
        if is_raw || is_untemplated(model, template.as_deref()) {
            let images = self.images.iter().flatten().map(|data| image::decode(data)).collect::<Result<Vec<_>, _>>()?;
            return Ok(match context {
                Some(context) => after_context(model, context, &model.tokenizer().tokenize(&text, true, true)),
                None if images.is_empty() => Prompt::Text(text),
                None => Prompt::Media(text, images),
            });
        }
        let system = self.system.filter(|system| !system.is_empty()).map(Message::system);
        let mut chat = Chat::new(system.into_iter().chain([turn(Role::User, self.images, text)?]));
        chat.go_template = template;
        options.think(&mut chat);
        Ok(match context {
            Some(context) => after_context(model, context, &model.tokenize_later_turn(&chat)?),
            None => Prompt::Chat(chat),
        })
    }
}

pub async fn generate(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let fields: Fields = body.parse().await?;
    let route =
        if fields.raw == Some(true) || has_items(&fields.images) { Route::WithoutContext } else { Route::Generate };
    let prompt = (has_text(&fields.prompt) || has_items(&fields.images))
        .then_some(|model: &Model, options: &Options| fields.into_prompt(model, options));
    answer(&app, body, route, prompt).await
}
