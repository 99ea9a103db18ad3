//! `/infill`, which editor plugins such as llama.vim call.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use tallow::{EditorContext, Infill, Prompt, Snippet};

use super::{Error, completion};
use crate::api::App;
use crate::api::body::Body;
use crate::api::settings::Settings;

#[derive(Deserialize)]
struct Fields {
    input_prefix: String,
    input_suffix: String,
    /// The current line, up to the cursor.
    prompt: Option<String>,
    input_extra: Option<Vec<Extra>>,
}

#[derive(Deserialize)]
struct Extra {
    text: String,
    filename: Option<String>,
}

pub async fn infill(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let fields: Fields = body.parse().await?;
    let extras = body.parse().await?;
    let settings = Settings::read(&app, body).await?;
    let to_snippet = |Extra { text, filename }| Snippet { filename: filename.unwrap_or_else(|| "tmp".into()), text };
    let mut defaults = app.policy.defaults.clone();
    settings.served.model.fill_in(&mut defaults);
    let servers_limit = defaults.max_tokens;
    let mut infill = Infill::new(fields.input_prefix, fields.input_suffix);
    infill.editor = Some(EditorContext {
        line_start: fields.prompt.unwrap_or_default(),
        snippets: fields.input_extra.into_iter().flatten().map(to_snippet).collect(),
        near_tokens: app.policy.infill_tokens,
        reserved_tokens: servers_limit.map_or(-1, |limit| limit.try_into().unwrap_or(isize::MAX)).saturating_mul(2),
        answer_tokens: settings.request.max_tokens.unwrap_or(1),
        suffix_first: app.policy.suffix_first,
    });
    Ok(completion::answer(&app, settings, vec![Prompt::Infill(infill)], extras).await?)
}
