//! Runs texts through an embedding or reranking model, for any dialect.

use std::sync::Arc;

use futures_util::TryStreamExt;
use serde::Deserialize;
use tallow::Inputs;

use super::body::Spent;
use super::failure::Failure;
use super::memory::Hold;
use super::{App, Served};

const MOST_INPUTS: usize = 1 << 14;

/// How a response spells the numbers of its vectors.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    Float,
    Base64,
}

impl Encoding {
    /// A little less than one number takes in JSON.
    fn least_bytes(self) -> usize {
        match self {
            Encoding::Float => 11,
            Encoding::Base64 => 5,
        }
    }
}

pub struct Embedded {
    /// One for each input.
    pub vectors: Vec<Vec<f32>>,
    /// The tokens of all inputs.
    pub tokens: usize,
    /// Counts the vectors against their request's memory.
    pub hold: Hold,
}

pub async fn embed(
    app: &App,
    body: &Spent,
    served: &Arc<Served>,
    inputs: Inputs,
    encoding: Encoding,
) -> Result<Embedded, Failure> {
    let count = inputs.texts.len();
    if count > MOST_INPUTS {
        return Err(Failure::invalid(format!(
            "there are {count} inputs, but the most is {MOST_INPUTS}. Send them in parts."
        )));
    }
    let text_bytes: usize = inputs.texts.iter().chain(&inputs.query).map(String::len).sum();
    let model = served.model.clone();
    let mut embeddings = app.compute(body.lane, move || Ok(model.embed(inputs)?)).await?;
    let tokens = embeddings.tokens();
    // A query is among the tokens of each input, but is held only once. No text has more tokens than bytes.
    let mut waiting = body.account.hold();
    waiting.grow(tokens.min(text_bytes) * size_of::<u32>())?;

    body.account.begin_answer();
    let mut hold = body.account.hold();
    let mut vectors = Vec::new();
    while let Some(vector) = embeddings.try_next().await? {
        if vectors.is_empty() {
            // All vectors are as long as the first, so a request that cannot fit is refused before the rest are computed.
            body.account.check_answer(count * vector.len() * (size_of::<f32>() + encoding.least_bytes()))?;
            hold.grow(count * size_of_val(&*vector))?;
        }
        vectors.push(vector);
    }
    tracing::info!(inputs = count, prompt_tokens = tokens, "embedded");
    Ok(Embedded { vectors, tokens, hold })
}
