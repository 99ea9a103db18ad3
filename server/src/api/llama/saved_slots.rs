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

/// What most file systems allow.
const LONGEST_NAME: usize = 255;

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
    let (action, served) = match body.is_empty() || query.model.is_some() {
        true => (query.action, app.resolve(query.model.as_deref()).await?),
        false => (query.action, named_model(&app, &body).await?),
    };
    if action == Action::Erase {
        let erased = off_thread(move || Ok(served.model.erase_slot(id)?)).await?;
        return Ok(Json(json!({ "id_slot": id, "n_erased": erased })));
    }
    let Fields { filename } = body.parse().await?;
    let (path, start) = (path_of(&app, &filename)?, Instant::now());
    let (file, [tokens, bytes, time]) = off_thread(move || match action {
        Action::Save => Ok((served.model.save_slot(id, path)?, ["n_saved", "n_written", "save_ms"])),
        _ => Ok((served.model.restore_slot(id, path)?, ["n_restored", "n_read", "restore_ms"])),
    })
    .await?;
    let timings = json!({ time: start.elapsed().as_secs_f64() * 1e3 });
    Ok(Json(json!({ "id_slot": id, "filename": filename, tokens: file.tokens, bytes: file.bytes, "timings": timings })))
}

/// A name cannot leave the folder on any system, nor be that of a hidden or half-written file.
fn path_of(app: &App, name: &str) -> Result<PathBuf, Failure> {
    let Some(folder) = &app.policy.slot_folder else {
        return Err(Failure::new(Kind::NotEnabled, "this server saves no slots. Start it with --slot-save-path DIR."));
    };
    let forbidden = |c: char| c.is_control() || r#"/\:*?"<>|"#.contains(c);
    if !(1..=LONGEST_NAME).contains(&name.len()) || name.starts_with('.') || name.contains(forbidden) {
        return Err(Failure::invalid(format!(
            r#"filename must be a plain name of 1 to {LONGEST_NAME} bytes, with no leading dot, no control character and none of /\:*?"<>|."#
        )));
    }
    Ok(folder.join(name))
}
