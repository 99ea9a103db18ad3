//! Runs texts through an embedding or reranking model, for any dialect.

use std::sync::Arc;

use futures_util::TryStreamExt;
use tallow::Inputs;

use super::failure::Failure;
use super::{App, Served};

/// The vectors of a request are held until all are there.
const MOST_INPUTS: usize = 1 << 14;

/// Each input's vector, and the tokens of all.
pub async fn embed(app: &App, served: &Arc<Served>, inputs: Inputs) -> Result<(Vec<Vec<f32>>, usize), Failure> {
    let (count, model) = (inputs.texts.len(), served.model.clone());
    if count > MOST_INPUTS {
        return Err(Failure::invalid(format!(
            "there are {count} inputs, but the most is {MOST_INPUTS}. Send them in parts."
        )));
    }
    let embeddings = app.compute(move || Ok(model.embed(inputs)?)).await?;
    let tokens = embeddings.tokens();
    let vectors = TryStreamExt::try_collect(embeddings).await?;
    tracing::info!(inputs = count, prompt_tokens = tokens, "embedded");
    Ok((vectors, tokens))
}
