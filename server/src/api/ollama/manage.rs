//! `/api/pull`, `/api/copy` and `/api/delete`.

use std::cell::Cell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tallow::{Catalog, Download};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Error, Named};
use crate::api::App;
use crate::api::body::Body;
use crate::api::failure::Failure;
use crate::api::respond::{Framing, LONGEST_SILENCE, event};

/// The least time from one report of a file's progress to the next.
const PACE: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
struct Pull {
    stream: Option<bool>,
}

/// Clients keep one bar for each digest, so any that is a file's own will do.
fn progress(Download { file, done, total, .. }: Download) -> Value {
    let mut hasher = DefaultHasher::new();
    file.hash(&mut hasher);
    let digest = format!("sha256:{}", format!("{:016x}", hasher.finish()).repeat(4));
    json!({ "status": format!("pulling {file}"), "digest": digest, "total": total, "completed": done })
}

/// A pull goes on after a hang-up, so that asking again finds it further along.
pub async fn pull(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let (name, Pull { stream }) = (body.parse::<Named>().await?.name()?, body.parse().await?);
    let (catalog, (sender, mut reports)) = (Arc::clone(app.catalog()?), mpsc::unbounded_channel());
    tokio::task::spawn_blocking(move || {
        let reported = Cell::new(None::<Instant>);
        let pulled = catalog.pull(&name, |download| {
            if download.done == download.total || reported.get().is_none_or(|last| last.elapsed() >= PACE) {
                reported.set(Some(Instant::now()));
                sender.send(Ok(progress(download))).ok();
            }
        });
        sender.send(pulled.map(|_| json!({ "status": "success" })).map_err(Failure::from)).ok();
    });
    let waiting = || Ok(json!({ "status": "pulling manifest" }));
    if stream == Some(false) {
        let mut last = waiting();
        while let Some(report) = reports.recv().await {
            last = report;
        }
        return Ok(Json(last?).into_response());
    }
    // A name that is refused at once gets its status code.
    let first = timeout(LONGEST_SILENCE, reports.recv()).await.ok().flatten().transpose()?;
    let rest = stream::unfold(reports, move |mut reports| async move {
        Some((timeout(LONGEST_SILENCE, reports.recv()).await.unwrap_or(Some(waiting()))?, reports))
    });
    let reports = stream::iter([waiting()].into_iter().chain(first.map(Ok))).chain(rest);
    Ok(Framing::Lines.stream(reports.map(|report| event(report.unwrap_or_else(|failure| Error(failure).body())))))
}

#[derive(Deserialize)]
struct Copy {
    source: String,
    destination: String,
}

pub async fn copy(State(app): State<Arc<App>>, body: Body) -> Result<(), Error> {
    let Copy { source, destination } = body.parse().await?;
    Ok(app.browse(move |catalog: &Catalog| catalog.copy(&*catalog.find(&source)?, &destination).map(drop)).await?)
}

pub async fn delete(State(app): State<Arc<App>>, body: Body) -> Result<(), Error> {
    let name = body.parse::<Named>().await?.name()?;
    Ok(app.browse(move |catalog: &Catalog| catalog.remove(&*catalog.find(&name)?)).await?)
}
