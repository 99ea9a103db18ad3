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
    let charges = body.into_charges();
    let texts =
        Vec::from_iter(fields.documents.into_iter().map(|(Document::Plain(text) | Document::Wrapped { text })| text));
    let mut inputs = Inputs::new(&texts);
    let served = app.resolve(fields.model.as_deref()).await?;
    inputs.query = Some(fields.query);
    inputs.truncate = fields.truncate == Some(true);
    let Embedded { vectors: scores, tokens, .. } =
        vectors::embed(&app, &charges, &served, inputs, Encoding::Float).await?;
    let mut ranked = Vec::from_iter(scores.into_iter().flatten().enumerate());
    ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let mut results = Vec::new();
    for (index, score) in ranked.into_iter().take(fields.top_n.unwrap_or(usize::MAX)) {
        let mut result = json!({ "index": index, "relevance_score": score });
        if fields.return_documents == Some(true) {
            result["document"] = json!({ "text": texts[index] });
        }
        results.push(result);
    }
    let list = json!({ "object": "list", "model": served.entry.name, "results": results, "usage": usage(tokens) });
    Ok(off_thread(move || json::respond(&charges.account, &list)).await?)
}
