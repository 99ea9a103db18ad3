//! `/v1/responses`. Nothing is stored, so each request brings its whole conversation.

mod answer;
mod input;
mod tools;

use std::sync::Arc;

use answer::ResponseObject;
use axum::extract::State;
use axum::response::Response;
use futures_util::stream;
pub(super) use input::Input;
use serde::Deserialize;
use tallow::Prompt;

use super::Error;
use crate::api::App;
use crate::api::body::Body;
use crate::api::failure::Kind;
use crate::api::respond::{Framing, ResponseFormat, respond};
use crate::api::settings::Settings;
use crate::sampling::SamplingFields;

#[derive(Deserialize)]
struct Fields {
    model: Option<String>,
    stream: Option<bool>,
    max_output_tokens: Option<usize>,
}

pub async fn create(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let fields: Fields = body.parse().await?;
    let input: Input = body.parse().await?;
    let sampling: SamplingFields = body.parse().await?;
    let echo: answer::Echo = body.parse().await?;
    let charges = body.into_charges();
    let streamed = fields.stream == Some(true);
    let mut settings = Settings::new(&app, charges, app.resolve(fields.model.as_deref()).await?, streamed);
    settings.request.sampling = sampling.to_sampling(Vec::new());
    settings.request.max_tokens = fields.max_output_tokens;
    settings.request.format = input.format()?;
    let convert = move || {
        let (tools, origins) = input.tools()?;
        Ok((input.into_chat(tools)?, origins))
    };
    let (chat, origins) = app.compute(settings.charges.lane, convert).await?;
    // The response repeats the request's tools and metadata, so the body's values count until it has been sent.
    let values = std::mem::replace(&mut settings.charges.values, settings.charges.account.hold());
    let mut format = ResponseObject::new(&settings.served.entry.name, echo, values, origins);
    match settings.start(&app, vec![Prompt::Chat(chat)]).await {
        Ok(generation) => Ok(respond(generation, format).await?),
        // A streaming agent shortens its history only if this error arrives as an event, and not as a status code.
        Err(failure) if streamed && matches!(failure.kind, Kind::PromptTooLong { .. }) => {
            Ok(Framing::ServerSent.stream(stream::iter([format.created(), format.failed(failure)])))
        }
        Err(failure) => Err(failure.into()),
    }
}
