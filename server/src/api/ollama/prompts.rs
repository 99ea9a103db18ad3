//! `/api/chat` and `/api/generate`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;
use tallow::{Chat, Message, Model, Prompt, Role};

use super::answer::{ChatOrGenerateResponse, Route};
use super::options::Options;
use super::{Error, Named};
use crate::api::App;
use crate::api::body::Body;
use crate::api::content::{ContentPart, ends_with_prefill, has_items, message};
use crate::api::failure::Failure;
use crate::api::respond::respond;
use crate::api::settings::Settings;
use crate::api::{image, tools};

#[derive(Deserialize)]
struct ChatFields {
    messages: Option<Vec<WireMessage>>,
    tools: Option<Vec<Value>>,
}

#[derive(Deserialize)]
struct WireMessage {
    role: String,
    content: Option<String>,
    images: Option<Vec<String>>,
    thinking: Option<String>,
    tool_calls: Option<Vec<Value>>,
    tool_call_id: Option<String>,
    tool_name: Option<String>,
}

/// A message's images come before its text.
fn turn(role: Role, images: Option<Vec<String>>, text: String) -> Result<Message, Failure> {
    let images = images.into_iter().flatten().map(|data| image::decode(&data).map(ContentPart::Image));
    message(role, images.chain([Ok(ContentPart::Text(text))]), "")
}

impl WireMessage {
    fn into_message(self) -> Result<Message, Failure> {
        let role = match self.role.to_lowercase().as_str() {
            "system" | "developer" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "tool" => Role::Tool,
            other => {
                return Err(Failure::invalid(format!(
                    "\"{other:.40}\" is no role. Use system, user, assistant or tool."
                )));
            }
        };
        let mut message = turn(role, self.images, self.content.unwrap_or_default())?;
        message.reasoning = self.thinking.unwrap_or_default();
        message.call_id = self.tool_call_id.unwrap_or_default();
        message.tool_name = self.tool_name.unwrap_or_default();
        message.calls = tools::calls(self.tool_calls);
        Ok(message)
    }
}

pub async fn chat(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let ChatFields { messages, tools } = body.parse().await?;
    let prompt = messages.filter(|messages| !messages.is_empty()).map(|messages| {
        |_: &Model, options: &Options| {
            let messages: Result<Vec<_>, _> = messages.into_iter().map(WireMessage::into_message).collect();
            let mut chat = Chat::new(messages?);
            chat.continue_last = ends_with_prefill(&chat);
            chat.tools = tools::functions(tools)?;
            options.think(&mut chat);
            Ok(Prompt::Chat(chat))
        }
    });
    answer(&app, body, Route::Chat, prompt).await
}

#[derive(Deserialize)]
struct GenerateFields {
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

impl GenerateFields {
    fn into_prompt(self, model: &Model, options: &Options) -> Result<Prompt, Failure> {
        Failure::refuse_any([
            ("a template in the request", has_text(&self.template)),
            ("suffix", has_text(&self.suffix)),
            ("images with context", has_items(&self.images) && has_items(&self.context)),
            (
                "system or context with raw",
                self.raw == Some(true) && (has_text(&self.system) || has_items(&self.context)),
            ),
        ])?;
        let text = self.prompt.unwrap_or_default();
        if self.raw == Some(true) {
            let images = self.images.iter().flatten().map(|data| image::decode(data)).collect::<Result<Vec<_>, _>>()?;
            return Ok(if images.is_empty() { Prompt::Text(text) } else { Prompt::Media(text, images) });
        }
        let system = self.system.filter(|system| !system.is_empty()).map(Message::system);
        let mut chat = Chat::new(system.into_iter().chain([turn(Role::User, self.images, text)?]));
        options.think(&mut chat);
        let Some(mut tokens) = self.context.filter(|context| !context.is_empty()) else {
            return Ok(Prompt::Chat(chat));
        };
        // The context already begins with the BOS token, if the model has one, so the new turn must not repeat it.
        let turn = model.tokenize_chat(&chat)?;
        let bos = model.tokenizer().tokenize("", true, false);
        tokens.extend(turn.strip_prefix(&bos[..]).unwrap_or(&turn));
        Ok(Prompt::Tokens(tokens))
    }
}

pub async fn generate(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let fields: GenerateFields = body.parse().await?;
    let route =
        if fields.raw == Some(true) || has_items(&fields.images) { Route::WithoutContext } else { Route::Generate };
    let prompt = (has_text(&fields.prompt) || has_items(&fields.images))
        .then_some(|model: &Model, options: &Options| fields.into_prompt(model, options));
    answer(&app, body, route, prompt).await
}

/// With no prompt, the model is only loaded, or unloaded.
async fn answer(
    app: &App,
    body: Body,
    route: Route,
    prompt: Option<impl FnOnce(&Model, &Options) -> Result<Prompt, Failure> + Send + 'static>,
) -> Result<Response, Error> {
    let name = body.parse::<Named>().await?.name()?;
    let options = Options::read(&body).await?;
    let charges = body.into_charges();
    if prompt.is_none() && options.stay.keep_alive == Some(Duration::ZERO) {
        // A model whose file was deleted is no longer listed, but may still be in memory.
        let loaded = app.catalog()?.find_loaded(&name);
        let entry = app.find(&name).await.or_else(|unknown| loaded.ok_or(unknown))?;
        app.catalog()?.unload(&entry);
        return Ok(ChatOrGenerateResponse::new(name, route).without_answer("unload"));
    }
    let entry = app.find(&name).await?;
    let mut format = ChatOrGenerateResponse::new(name, route);
    let mut settings = Settings::new(app, charges, app.load(entry, options.stay).await?, options.is_streamed());
    let Some(prompt) = prompt else {
        if let Some(window) = options.stay.window {
            settings.served.model.set_window(window).map_err(Failure::from)?;
        }
        return Ok(format.without_answer("load"));
    };
    format.loaded(&settings.served);
    options.apply(&mut settings);
    let model = settings.served.model.clone();
    let prompt = app.compute(settings.charges.lane, move || prompt(&model, &options)).await?;
    let generation = settings.start(app, vec![prompt]).await?;
    let dropped = generation.streams()[0].dropped_messages();
    format.begin(generation.streams()[0].prompt());
    let mut response = respond(generation, format).await?;
    if dropped > 0 {
        response.headers_mut().insert("x-tallow-dropped-messages", dropped.into());
    }
    Ok(response)
}
