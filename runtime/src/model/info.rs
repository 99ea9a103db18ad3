//! A model's metadata, from its header.

use tallow_models::graph::Op;
use tallow_models::{Definition, Generation};

use crate::{Options, Sampling};

/// What a model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// [`Model::generate`](crate::Model::generate).
    Generate,
    /// [`Model::embed`](crate::Model::embed).
    Embed,
    /// [`Model::embed`](crate::Model::embed), with a query.
    Rank,
}

/// A model's metadata.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Info {
    /// The name that its files give it.
    pub name: String,
    /// Its architecture, such as `llama`.
    pub architecture: String,
    /// The precision that it runs in, such as `Q4_K_M`.
    pub precision: String,
    /// Values in its weights.
    pub parameters: u64,
    /// Whether it takes images.
    pub vision: bool,
    /// What it is for.
    pub task: Task,
    /// Its layers.
    pub layers: usize,
    /// Values in a token's embedding.
    pub width: usize,
    /// Logits per token. Token ids are below this.
    pub vocabulary: usize,
    /// The window that it was trained with.
    pub trained_window: usize,
    /// The window that the options ask for, or else the trained one. The plan may have to cut that.
    pub window: usize,
    /// The sampling of a request that sets none: the options', then the model's own, then Tallow's.
    pub sampling: Sampling,
    /// The token limit of a request that names none.
    pub max_tokens: Option<usize>,
}

impl Info {
    pub(crate) fn new(definition: &Definition, options: &Options) -> Info {
        let graph = &definition.text.graph;
        let task = match definition.embedding {
            None => Task::Generate,
            Some(embedding) if embedding.ranks.is_some() => Task::Rank,
            Some(_) => Task::Embed,
        };
        // Each layer has one op that mixes tokens: attention, or the delta rule.
        let layers = graph.nodes.iter().filter(|node| matches!(node.op, Op::Attention { .. } | Op::Delta { .. }));
        Info {
            name: definition.name.clone(),
            architecture: definition.architecture.clone(),
            precision: definition.precision.clone(),
            parameters: graph.weights.iter().map(|weight| (weight.rows * weight.cols) as u64).sum(),
            vision: definition.vision.is_some(),
            task,
            layers: layers.count(),
            width: graph.nodes[0].width,
            vocabulary: graph.vocabulary(),
            trained_window: definition.trained_window,
            window: options.window.unwrap_or(definition.trained_window),
            sampling: options.sampling.clone().or(&recommended(&definition.generation)).or(&Sampling::built_in()),
            max_tokens: options.max_tokens,
        }
    }
}

/// The sampling that a model recommends, if it is usable.
fn recommended(generation: &Generation) -> Sampling {
    let Generation { temperature, top_k, top_p, min_p, repeat_penalty, repeat_last_n, .. } = *generation;
    let repeat_last_n = repeat_last_n.map(|count| count.try_into().unwrap_or(usize::MAX));
    let sampling = Sampling { temperature, top_k, top_p, min_p, repeat_penalty, repeat_last_n, ..Sampling::default() };
    // The vocabulary's size matters only for logit biases, and there are none.
    if let Err(cause) = sampling.validate(0) {
        tracing::warn!("the model's own sampling settings are ignored: {cause}");
        return Sampling::default();
    }
    sampling
}
