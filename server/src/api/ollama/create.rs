//! `/api/create` and `/api/blobs`. Ollama's command parses a Modelfile itself, uploads its files as blobs, and then sends
//! its directives as JSON.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tallow::ollama::{Creation, Digest, Directives, Files, StoredMessage, Upload};
use tokio::time::timeout;

use super::{Error, Named, progress};
use crate::api::App;
use crate::api::app::off_thread;
use crate::api::body::Body;
use crate::api::content::TextOr;
use crate::api::failure::{Failure, Kind};

/// An upload is written in pieces of about this size, each on a thread that may block.
const WRITE_BYTES: usize = 1 << 20;

type DigestsByName = BTreeMap<String, String>;

#[derive(Deserialize)]
struct Fields {
    stream: Option<bool>,
    from: Option<String>,
    files: Option<DigestsByName>,
    adapters: Option<DigestsByName>,
    quantize: Option<String>,
    /// The older name of `quantize`.
    quantization: Option<String>,
    template: Option<String>,
    system: Option<String>,
    parameters: Option<Map<String, Value>>,
    messages: Option<Vec<StoredMessage>>,
    license: Option<TextOr<String>>,
    renderer: Option<String>,
    parser: Option<String>,
    remote_host: Option<String>,
    draft_files: Option<DigestsByName>,
}

/// Go's clients write an empty text for one that they leave out.
fn if_given(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

fn parse_digests(files: Option<DigestsByName>) -> tallow::Result<Files> {
    files.into_iter().flatten().map(|(name, digest)| Ok((name, digest.parse()?))).collect()
}

impl Fields {
    fn into_creation(self) -> Result<Creation, Failure> {
        Failure::refuse_any([
            ("remote_host", if_given(self.remote_host).is_some()),
            ("draft_files", self.draft_files.is_some_and(|files| !files.is_empty())),
        ])?;
        let quant = if_given(self.quantize).or(if_given(self.quantization)).map(|name| name.to_lowercase().parse());
        let quant = quant.transpose().map_err(|cause: tallow::UnknownQuant| Failure::invalid(cause.to_string()))?;
        let mut parameters = self.parameters.unwrap_or_default();
        parameters.retain(|_, value| !value.is_null());
        if let Some(stop) = parameters.get_mut("stop").filter(|stop| stop.is_string()) {
            *stop = json!([stop.take()]);
        }
        let directives = Directives {
            template: if_given(self.template),
            system: if_given(self.system),
            parameters,
            messages: self.messages.unwrap_or_default(),
            licenses: self.license.unwrap_or_default().items(|text| text),
            renderer: if_given(self.renderer),
            parser: if_given(self.parser),
        };
        let files = parse_digests(self.files)?;
        let adapters = parse_digests(self.adapters)?;
        Ok(Creation { from: if_given(self.from), files, adapters, quant, directives })
    }
}

pub async fn create(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let name = body.parse::<Named>().await?.name()?;
    let fields: Fields = body.parse().await?;
    let streamed = fields.stream != Some(false);
    let creation = fields.into_creation()?;
    progress::report(&app, "creating model", streamed, move |catalog, report| {
        catalog.create(&name, creation, report).map(drop)
    })
    .await
}

type DigestInPath = Result<Path<String>, PathRejection>;

fn parse_digest(path: DigestInPath) -> Result<Digest, Failure> {
    Ok(path?.0.parse()?)
}

pub async fn has_blob(State(app): State<Arc<App>>, digest: DigestInPath) -> Result<StatusCode, Error> {
    let digest = parse_digest(digest)?;
    let is_here = app.with_catalog(move |catalog| catalog.has_blob(&digest)).await?;
    Ok(if is_here { StatusCode::OK } else { StatusCode::NOT_FOUND })
}

async fn write(mut upload: Upload, bytes: Vec<u8>) -> Result<Upload, Failure> {
    let unwritable = |cause| tallow::Error::Io(format!("cannot write the blob: {cause}."));
    off_thread(move || Ok(upload.write_all(&bytes).map(|()| upload).map_err(unwritable)?)).await
}

/// A blob may be as large as a model, so it goes to disk as it arrives.
pub async fn upload(
    State(app): State<Arc<App>>,
    digest: DigestInPath,
    body: axum::body::Body,
) -> Result<StatusCode, Error> {
    let digest = parse_digest(digest)?;
    let begin = move |catalog: &tallow::Catalog| match catalog.has_blob(&digest)? {
        true => Ok(None),
        false => catalog.begin_blob(digest).map(Some),
    };
    let mut upload = app.with_catalog(begin).await?;
    let too_slow = |_| Failure::new(Kind::Stalled, "the blob came too slowly. Send it again.");
    let mut chunks = body.into_data_stream();
    let mut unwritten = Vec::new();
    // A blob that is here already is read all the same, because clients read no response before they have sent it.
    while let Some(chunk) = timeout(app.policy.idle_timeout, chunks.next()).await.map_err(too_slow)? {
        let chunk = chunk.map_err(|cause| Failure::invalid(format!("the blob cannot be read: {cause}.")))?;
        if upload.is_some() {
            unwritten.extend_from_slice(&chunk);
        }
        if let Some(open) = upload.take_if(|_| unwritten.len() >= WRITE_BYTES) {
            upload = Some(write(open, std::mem::take(&mut unwritten)).await?);
        }
    }
    let Some(upload) = upload else { return Ok(StatusCode::OK) };
    let upload = write(upload, unwritten).await?;
    off_thread(move || Ok(upload.finish()?)).await?;
    Ok(StatusCode::CREATED)
}
