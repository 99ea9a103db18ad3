//! `/api/pull`, `/api/copy` and `/api/delete`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use tallow::Catalog;
use tallow::ollama::lenient;

use super::{Error, Named, progress};
use crate::api::App;
use crate::api::body::Body;

#[derive(Deserialize)]
struct Pull {
    stream: Option<bool>,
    /// Whether a registry that the name has gets plain HTTP.
    #[serde(default, deserialize_with = "lenient")]
    insecure: Option<bool>,
}

pub async fn pull(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let mut name = body.parse::<Named>().await?.name()?;
    let Pull { stream, insecure } = body.parse().await?;
    if insecure == Some(true) && !name.contains("://") {
        name.insert_str(0, "http://");
    }
    let streamed = stream != Some(false);
    progress::report(&app, "pulling manifest", streamed, move |catalog, report| catalog.pull(&name, report).map(drop))
        .await
}

#[derive(Deserialize)]
struct Copy {
    source: String,
    destination: String,
}

pub async fn copy(State(app): State<Arc<App>>, body: Body) -> Result<(), Error> {
    let Copy { source, destination } = body.parse().await?;
    Ok(app
        .with_catalog(move |catalog: &Catalog| catalog.copy(&*catalog.find(&source)?, &destination).map(drop))
        .await?)
}

pub async fn delete(State(app): State<Arc<App>>, body: Body) -> Result<(), Error> {
    let name = body.parse::<Named>().await?.name()?;
    Ok(app.with_catalog(move |catalog: &Catalog| catalog.remove(&*catalog.find(&name)?)).await?)
}
