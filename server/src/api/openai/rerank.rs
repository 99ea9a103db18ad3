//! `/v1/rerank`, as Jina, Cohere and llama-server have it.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use serde_json::json;
use tallow::Inputs;

use super::Error;
use super::embeddings::usage;
use crate::api::app::off_thread;
use crate::api::body::Body;
use crate::api::vectors::{self, Embedded, Encoding};
use crate::api::{App, json};

#[derive(Deserialize)]
struct Rerank {
    model: Option<String>,
    query: String,
    #[serde(alias = "texts")]
    documents: Vec<Document>,
    top_n: Option<usize>,
    return_documents: Option<bool>,
    truncate: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with a text")]
enum Document {
    Plain(String),
    Wrapped { text: String },
}

pub async fn rerank(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let fields: Rerank = body.parse().await?;
    let body = body.spent();
    let texts =
        Vec::from_iter(fields.documents.into_iter().map(|(Document::Plain(text) | Document::Wrapped { text })| text));
    let (mut inputs, served) = (Inputs::new(&texts), app.resolve(fields.model.as_deref()).await?);
    (inputs.query, inputs.truncate) = (Some(fields.query), fields.truncate == Some(true));
    let Embedded { vectors: scores, tokens, .. } =
        vectors::embed(&app, &body, &served, inputs, Encoding::Float).await?;
    let mut ranked = Vec::from_iter(scores.into_iter().flatten().enumerate());
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let results = ranked.into_iter().take(fields.top_n.unwrap_or(usize::MAX)).map(|(index, score)| {
        let mut result = json!({ "index": index, "relevance_score": score });
        if fields.return_documents == Some(true) {
            result["document"] = json!({ "text": texts[index] });
        }
        result
    });
    let results = Vec::from_iter(results);
    let list = json!({ "object": "list", "model": served.entry.name, "results": results, "usage": usage(tokens) });
    Ok(off_thread(move || json::respond(&body.account, &list)).await?)
}
