//! `/v1/responses`. A request brings its whole conversation, or refers to recent responses.

mod answer;
mod input;
mod items;
mod store;
mod tools;

use std::sync::Arc;

use answer::{History, ResponseObject};
use axum::extract::State;
use axum::response::Response;
use futures_util::stream;
use input::Conversation;
pub(super) use input::Input;
use serde::Deserialize;
pub use store::Store;
use tallow::Prompt;
use tallow::ollama::lenient;

use super::Error;
use crate::api::App;
use crate::api::body::Body;
use crate::api::completion::BudgetFields;
use crate::api::failure::Kind;
use crate::api::respond::{Framing, ResponseFormat, respond};
use crate::api::settings::Settings;
use crate::sampling::SamplingFields;

#[derive(Deserialize)]
struct Fields {
    model: Option<String>,
    stream: Option<bool>,
    max_output_tokens: Option<usize>,
    #[serde(default, deserialize_with = "lenient")]
    store: Option<bool>,
}

pub async fn create(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let fields: Fields = body.parse().await?;
    let input: Input = body.parse().await?;
    let sampling: SamplingFields = body.parse().await?;
    let budget: BudgetFields = body.parse().await?;
    let echo: answer::Echo = body.parse().await?;
    let charges = body.into_charges();
    let streamed = fields.stream == Some(true);
    let mut settings = Settings::new(&app, charges, app.resolve(fields.model.as_deref()).await?, streamed);
    settings.request.sampling = sampling.to_sampling(Vec::new());
    settings.request.max_tokens = fields.max_output_tokens;
    budget.apply(&mut settings.request);
    input.configure(&mut settings.request)?;
    let store = Arc::clone(&app.responses);
    let mut recalled = settings.charges.account.hold();
    let read = move || Ok((input.read(&store, &mut recalled)?, recalled));
    let (Conversation { chat, mut origins, items }, _recalled) = app.compute(settings.charges.lane, read).await?;
    settings.ignored = std::mem::take(&mut origins.ignored);
    let history = (fields.store != Some(false)).then(|| History { store: Arc::clone(&app.responses), items });
    // The response repeats the request's tools and metadata, so the body's values count until it has been sent.
    let values = std::mem::replace(&mut settings.charges.values, settings.charges.account.hold());
    let mut format = ResponseObject::new(&settings.served.entry.name, echo, values, origins, history);
    match settings.start(&app, vec![Prompt::Chat(chat)]).await {
        Ok(generation) => Ok(respond(generation, format).await?),
        // A streaming agent shortens its history only if this error arrives as an event, and not as a status code.
        Err(failure) if streamed && matches!(failure.kind, Kind::PromptTooLong { .. }) => {
            Ok(Framing::ServerSent.stream(stream::iter([format.created(), format.failed(failure)])))
        }
        Err(failure) => Err(failure.into()),
    }
}
