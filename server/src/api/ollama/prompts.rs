//! `/api/chat`, and the steps that `/api/generate` shares with it.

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
use crate::api::content::{ContentPart, ends_with_prefill, message};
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
pub(super) fn turn(role: Role, images: Option<Vec<String>>, text: String) -> Result<Message, Failure> {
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

/// With no prompt, the model is only loaded, or unloaded.
pub(super) async fn answer(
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
    // Where a chat would lose its oldest turns, a prompt has only tokens to lose.
    settings.request.cut_prompt = settings.request.drop_oldest && route != Route::Chat;
    let model = settings.served.model.clone();
    let prompt = app.compute(settings.charges.lane, move || prompt(&model, &options)).await?;
    let generation = settings.start(app, vec![prompt]).await?;
    format.begin(generation.streams()[0].prompt());
    Ok(respond(generation, format).await?)
}
