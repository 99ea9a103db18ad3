//! `/api/chat` and `/api/generate`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;
use tallow::{Chat, Message, Model, Prompt, Role};

use super::answer::{Reply, Route};
use super::options::Options;
use super::{Error, Named};
use crate::api::App;
use crate::api::body::Body;
use crate::api::content::{Said, any, ends_open, message};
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
    let images = images.into_iter().flatten().map(|data| image::decode(&data).map(Said::Image));
    message(role, images.chain([Ok(Said::Text(text))]), "")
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
        [message.reasoning, message.call_id, message.tool_name] =
            [self.thinking, self.tool_call_id, self.tool_name].map(Option::unwrap_or_default);
        message.calls = tools::calls(self.tool_calls);
        Ok(message)
    }
}

pub async fn chat(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let ChatFields { messages, tools } = body.parse().await?;
    let prompt = messages.filter(|messages| !messages.is_empty()).map(|messages| {
        |_: &Model, options: &Options| {
            let mut chat =
                Chat::new(messages.into_iter().map(WireMessage::into_message).collect::<Result<Vec<_>, _>>()?);
            chat.continue_last = ends_open(&chat);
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

fn given(text: &Option<String>) -> bool {
    text.as_ref().is_some_and(|text| !text.is_empty())
}

impl GenerateFields {
    fn into_prompt(self, model: &Model, options: &Options) -> Result<Prompt, Failure> {
        Failure::refuse_any([
            ("a template in the request", given(&self.template)),
            ("suffix", given(&self.suffix)),
            ("images with context", any(&self.images) && any(&self.context)),
            ("system or context with raw", self.raw == Some(true) && (given(&self.system) || any(&self.context))),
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
        let (turn, start) = (model.tokenize_chat(&chat)?, model.tokenizer().tokenize("", true, false));
        tokens.extend(turn.strip_prefix(&start[..]).unwrap_or(&turn));
        Ok(Prompt::Tokens(tokens))
    }
}

pub async fn generate(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let fields: GenerateFields = body.parse().await?;
    let route = if fields.raw == Some(true) || any(&fields.images) { Route::WithoutContext } else { Route::Generate };
    let prompt = (given(&fields.prompt) || any(&fields.images))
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
    let (name, options) = (body.parse::<Named>().await?.name()?, Options::read(&body).await?);
    let body = body.spent();
    if prompt.is_none() && options.stay.keep_alive == Some(Duration::ZERO) {
        // A model whose file was deleted is no longer listed, but may still be in memory.
        let loaded = app.catalog()?.find_loaded(&name);
        let entry = app.find(&name).await.or_else(|unknown| loaded.ok_or(unknown))?;
        app.catalog()?.unload(&entry);
        return Ok(Reply::new(name, route).without_answer("unload"));
    }
    let entry = app.find(&name).await?;
    let mut reply = Reply::new(name, route);
    let mut settings = Settings::new(app, body, app.load(entry, options.stay).await?, options.is_streamed());
    let Some(prompt) = prompt else {
        options.stay.window.map_or(Ok(()), |window| settings.served.model.set_window(window)).map_err(Failure::from)?;
        return Ok(reply.without_answer("load"));
    };
    reply.loaded(&settings.served);
    options.apply(&mut settings);
    let model = settings.served.model.clone();
    let prompt = app.compute(settings.body.lane, move || prompt(&model, &options)).await?;
    let generation = settings.start(app, vec![prompt]).await?;
    let dropped = generation.streams()[0].dropped_messages();
    reply.begin(generation.streams()[0].prompt());
    let mut response = respond(generation, reply).await?;
    if dropped > 0 {
        response.headers_mut().insert("x-tallow-dropped-messages", dropped.into());
    }
    Ok(response)
}
