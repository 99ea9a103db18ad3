//! The response of a route that may download: a line for each report of progress, and then one for how it ended.

use std::cell::Cell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tallow::{Catalog, Download};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::Error;
use crate::api::App;
use crate::api::failure::Failure;
use crate::api::respond::{Framing, HEARTBEAT_INTERVAL, event};

/// The least time from one report of a file's progress to the next.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

fn describe(Download { file, done, total, .. }: Download) -> Value {
    if let Some(digits) = file.strip_prefix("sha256:") {
        return json!({ "status": format!("pulling {digits:.12}"), "digest": file, "total": total, "completed": done });
    }
    // Clients only use the digest to keep one progress bar for each file, so a hash of a hub file's name will do.
    let mut hasher = DefaultHasher::new();
    file.hash(&mut hasher);
    let digest = format!("sha256:{}", format!("{:016x}", hasher.finish()).repeat(4));
    json!({ "status": format!("pulling {file}"), "digest": digest, "total": total, "completed": done })
}

/// Runs `work`, and reports `status` whenever there is nothing else to say. The work continues after the client hangs up,
/// so that a retry finds it further along.
pub async fn report(
    app: &App,
    status: &'static str,
    streamed: bool,
    work: impl FnOnce(&Catalog, &dyn Fn(Download)) -> tallow::Result<()> + Send + 'static,
) -> Result<Response, Error> {
    let catalog = Arc::clone(app.catalog()?);
    let (sender, mut reports) = mpsc::unbounded_channel();
    tokio::task::spawn_blocking(move || {
        let reported = Cell::new(None::<Instant>);
        let outcome = work(&catalog, &|download| {
            if download.done == download.total || reported.get().is_none_or(|last| last.elapsed() >= PROGRESS_INTERVAL)
            {
                reported.set(Some(Instant::now()));
                sender.send(Ok(describe(download))).ok();
            }
        });
        sender.send(outcome.map(|()| json!({ "status": "success" })).map_err(Failure::from)).ok();
    });
    let waiting = move || Ok(json!({ "status": status }));
    if !streamed {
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
