//! Runs texts through an embedding or reranking model, for any dialect.

use std::sync::Arc;

use futures_util::TryStreamExt;
use serde::Deserialize;
use tallow::Inputs;

use super::body::BodyCharges;
use super::failure::Failure;
use super::memory::Hold;
use super::{App, Served};

const MAX_INPUTS: usize = 1 << 14;

/// How a response encodes the numbers of its vectors.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    Float,
    Base64,
}

impl Encoding {
    /// A lower bound on the bytes that one number takes in JSON.
    fn min_json_bytes(self) -> usize {
        match self {
            Encoding::Float => 11,
            Encoding::Base64 => 5,
        }
    }
}

pub struct Embedded {
    /// One vector for each input.
    pub vectors: Vec<Vec<f32>>,
    /// The number of tokens in all inputs.
    pub tokens: usize,
    /// Keeps the vectors charged to their request.
    pub hold: Hold,
}

pub async fn embed(
    app: &App,
    charges: &BodyCharges,
    served: &Arc<Served>,
    inputs: Inputs,
    encoding: Encoding,
) -> Result<Embedded, Failure> {
    let count = inputs.texts.len();
    if count > MAX_INPUTS {
        return Err(Failure::invalid(format!(
            "there are {count} inputs, but the most is {MAX_INPUTS}. Send them in parts."
        )));
    }
    let given_ids: usize = inputs.token_ids.values().map(Vec::len).sum();
    let text_bytes = given_ids + inputs.texts.iter().chain(&inputs.query).map(String::len).sum::<usize>();
    let model = served.model.clone();
    let mut embeddings = app.compute(charges.lane, move || Ok(model.embed(inputs)?)).await?;
    let tokens = embeddings.tokens();
    // `tokens` counts a rerank query once for each input, but the query is held only once. No text has more tokens than
    // bytes, so the length of the texts caps the charge.
    let mut waiting = charges.account.hold();
    waiting.grow(tokens.min(text_bytes) * size_of::<u32>())?;

    charges.account.begin_answer();
    let mut hold = charges.account.hold();
    let mut vectors = Vec::new();
    while let Some(vector) = embeddings.try_next().await? {
        if vectors.is_empty() {
            // All vectors are as long as the first, so a request that cannot fit is refused before computing the rest.
            charges.account.check_answer(count * vector.len() * (size_of::<f32>() + encoding.min_json_bytes()))?;
            hold.grow(count * size_of_val(&*vector))?;
        }
        vectors.push(vector);
    }
    tracing::info!(inputs = count, prompt_tokens = tokens, "embedded");
    Ok(Embedded { vectors, tokens, hold })
}
