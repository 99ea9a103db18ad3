//! `POST /slots/{id}?action=save|restore|erase`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Error, named_model};
use crate::api::App;
use crate::api::app::off_thread;
use crate::api::body::Body;
use crate::api::failure::{Failure, Kind};

/// The longest file name that most file systems allow.
const MAX_NAME_BYTES: usize = 255;

#[derive(Deserialize)]
pub struct Parameters {
    action: Action,
    model: Option<String>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Action {
    Save,
    Restore,
    Erase,
}

#[derive(Deserialize)]
struct Fields {
    filename: String,
}

/// Each action waits until its slot is idle, so it gets a thread of its own rather than one of the workers.
pub async fn act(
    State(app): State<Arc<App>>,
    id: Result<Path<usize>, PathRejection>,
    query: Result<Query<Parameters>, QueryRejection>,
    body: Body,
) -> Result<Json<Value>, Error> {
    let Path(id) = id.map_err(|_| Failure::invalid("a slot's id must be a number from 0 up."))?;
    let query = query.map_err(|_| Failure::invalid("the URL must end in ?action=save, restore or erase."))?;
    let action = query.action;
    let served = if body.is_empty() || query.model.is_some() {
        app.resolve(query.model.as_deref()).await?
    } else {
        named_model(&app, &body).await?
    };
    if action == Action::Erase {
        let erased = off_thread(move || Ok(served.model.erase_slot(id)?)).await?;
        return Ok(Json(json!({ "id_slot": id, "n_erased": erased })));
    }
    let Fields { filename } = body.parse().await?;
    let path = path_of(&app, &filename)?;
    let start = Instant::now();
    let file = off_thread(move || match action {
        Action::Save => Ok(served.model.save_slot(id, path)?),
        _ => Ok(served.model.restore_slot(id, path)?),
    })
    .await?;
    let [tokens_key, bytes_key, time_key] = match action {
        Action::Save => ["n_saved", "n_written", "save_ms"],
        _ => ["n_restored", "n_read", "restore_ms"],
    };
    let timings = json!({ time_key: start.elapsed().as_secs_f64() * 1e3 });
    Ok(Json(json!({
        "id_slot": id,
        "filename": filename,
        tokens_key: file.tokens,
        bytes_key: file.bytes,
        "timings": timings,
    })))
}

/// The path of a saved slot. Refuses a name that could leave the folder on any operating system, and a name with a
/// leading dot, which would be a hidden or half-written file.
fn path_of(app: &App, name: &str) -> Result<PathBuf, Failure> {
    let Some(folder) = &app.policy.slot_folder else {
        return Err(Failure::new(Kind::NotEnabled, "this server saves no slots. Start it with --slot-save-path DIR."));
    };
    let forbidden = |c: char| c.is_control() || r#"/\:*?"<>|"#.contains(c);
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.starts_with('.') || name.contains(forbidden) {
        return Err(Failure::invalid(format!(
            "filename must be a plain name of 1 to {MAX_NAME_BYTES} bytes, with no leading dot, no control character \
             and none of /\\:*?\"<>|."
        )));
    }
    Ok(folder.join(name))
}
