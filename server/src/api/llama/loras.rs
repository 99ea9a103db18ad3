//! `/lora-adapters`: the scales of the requests that name none.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::Error;
use super::monitoring::{ModelQuery, name};
use crate::api::App;
use crate::api::body::Body;
use crate::api::completion::LoraScale;
use crate::api::failure::Failure;

pub async fn list(State(app): State<Arc<App>>, query: ModelQuery) -> Result<Json<Value>, Error> {
    let loras = app.resolve(name(&query)).await?.model.loras();
    let listed = loras.iter().enumerate();
    let listed = listed.map(|(id, lora)| json!({ "id": id, "path": lora.path.to_string_lossy(), "scale": lora.scale }));
    Ok(Json(listed.collect()))
}

pub async fn set(State(app): State<Arc<App>>, query: ModelQuery, body: Body) -> Result<Json<Value>, Error> {
    let listed = body.parse_list().await?;
    let served = app.resolve(name(&query)).await?;
    let scales = LoraScale::resolve(&listed, &served.model)?;
    served.model.set_lora_scales(&scales).map_err(Failure::from)?;
    Ok(Json(json!({ "success": true })))
}
