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
use crate::api::respond::{Framing, HEARTBEAT_INTERVAL, event};

/// The least time from one report of a file's progress to the next.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
struct Pull {
    stream: Option<bool>,
}

/// Clients only use the digest to keep one progress bar for each file, so a hash of the file's name will do.
fn progress(Download { file, done, total, .. }: Download) -> Value {
    let mut hasher = DefaultHasher::new();
    file.hash(&mut hasher);
    let digest = format!("sha256:{}", format!("{:016x}", hasher.finish()).repeat(4));
    json!({ "status": format!("pulling {file}"), "digest": digest, "total": total, "completed": done })
}

/// A pull continues after the client hangs up, so that a retry finds it further along.
pub async fn pull(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let name = body.parse::<Named>().await?.name()?;
    let Pull { stream } = body.parse().await?;
    let catalog = Arc::clone(app.catalog()?);
    let (sender, mut reports) = mpsc::unbounded_channel();
    tokio::task::spawn_blocking(move || {
        let reported = Cell::new(None::<Instant>);
        let pulled = catalog.pull(&name, |download| {
            if download.done == download.total || reported.get().is_none_or(|last| last.elapsed() >= PROGRESS_INTERVAL)
            {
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
    // The stream begins only after the first report, so that a name which is refused at once gets its status code.
    let first = timeout(HEARTBEAT_INTERVAL, reports.recv()).await.ok().flatten().transpose()?;
    let rest = stream::unfold(reports, move |mut reports| async move {
        let report = match timeout(HEARTBEAT_INTERVAL, reports.recv()).await {
            Ok(Some(report)) => report,
            Ok(None) => return None,
            Err(_) => waiting(),
        };
        Some((report, reports))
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
    Ok(app
        .with_catalog(move |catalog: &Catalog| catalog.copy(&*catalog.find(&source)?, &destination).map(drop))
        .await?)
}

pub async fn delete(State(app): State<Arc<App>>, body: Body) -> Result<(), Error> {
    let name = body.parse::<Named>().await?.name()?;
    Ok(app.with_catalog(move |catalog: &Catalog| catalog.remove(&*catalog.find(&name)?)).await?)
}
