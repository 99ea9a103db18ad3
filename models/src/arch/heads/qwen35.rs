//! The head of Qwen3.5 and Qwen3-Next: one more layer of gated attention, which shares the model's embeddings and output.
//!
//! At each position it takes that token's embedding and the hidden state of the token before. So it needs keys of its own
//! for the whole context, and every step of the model stores them. They then follow the model's through the prefix cache.
//!
//! ```text
//! body:  the model's layers → hidden → Delay → combine with the embedding → store the head's keys
//! tail:  Select(hidden) → the model's logits
//! head:  Input → combine with the embedding → the whole layer, on the same keys → norm → the head's logits
//! ```

use crate::arch::qwen35::{Parts, Variant, read_parts};
use crate::blocks::{Builder, Decoder, EMBEDDING, KvSource, LAYERS, MIXER_NORM, MTP_LAYERS, Name, Target};
use crate::error::Result;
use crate::graph::{Graph, Head, Layers, Op, Pool, ValueId};
use crate::source::Tensors;

const EMBEDDING_NORM: Name = Name("nextn.enorm", "pre_fc_norm_embedding");
const HIDDEN_NORM: Name = Name("nextn.hnorm", "pre_fc_norm_hidden");
const PROJECTION: Name = Name("nextn.eh_proj", "fc");
const OUTPUT_NORM: Name = Name("nextn.shared_head_norm", "norm");

/// A model's first value.
const TOKEN_EMBEDDINGS: ValueId = ValueId(0);

pub(super) fn is_in(tensors: &Tensors) -> bool {
    tensors.names().any(|name| name == "mtp.fc.weight" || name.ends_with(".nextn.eh_proj.weight"))
}

pub(super) fn build(mut builder: Builder, target: Target, variant: Variant) -> Result<Graph> {
    let b = &mut builder;
    let Parts { decoder, feed_forward, mut attention, .. } = read_parts(b, variant)?;
    if target.graph.cache.state_len == 0 {
        return Err(b.mismatch(target, "the layers of another family"));
    }
    b.check_sizes(target, decoder.width, EMBEDDING)?;
    let layer = decoder.layers;
    if layer != target.graph.layers() {
        return Err(b.mismatch(target, format_args!("its place after {layer} layers, not {}", target.graph.layers())));
    }
    // RoPE follows the model's settings, which the user may have overridden.
    attention.layers = Layers { count: 0, ..b.layers_like(target, &attention.layers)?.clone() };
    b.record_sizes([(LAYERS, layer + 1), (MTP_LAYERS, 1)]);
    b.layer_prefix = Name("blk", "mtp.layers");

    let model_hidden = b.start_with_every_row(target, |b, hidden| {
        let state = b.reserve_state(decoder.width);
        let earlier_hidden = b.push(Op::Delay { x: hidden, state }, decoder.width);
        b.in_renumbered_layer(layer, 0, layer + 1, |b| {
            let x = combine(b, &decoder, TOKEN_EMBEDDINGS, earlier_hidden)?;
            let normed = decoder.norm(b, MIXER_NORM, x)?;
            attention.build(b, &decoder, normed, KvSource::Own).map(drop)
        })
    })?;

    let input = b.push(Op::Input, decoder.width);
    let embedded = b.embed_as(target);
    b.reopen_last_layer(Pool::Full);
    let next_hidden = b.in_renumbered_layer(layer, 0, layer + 1, |b| {
        let x = combine(b, &decoder, embedded, input)?;
        let x = decoder.mixer_block(b, layer, x, |b, x| attention.build(b, &decoder, x, KvSource::Own))?;
        let x = decoder.feed_forward_block(b, &feed_forward, x)?;
        decoder.norm(b, OUTPUT_NORM, x)
    })?;
    let head = Head { input, model_hidden, next_hidden, stores_keys: true };
    Ok(builder.finish_head(target, head, next_hidden, target.output()))
}

/// The input of the head's layer.
fn combine(b: &mut Builder, decoder: &Decoder, embedded: ValueId, hidden: ValueId) -> Result<ValueId> {
    let embedded = decoder.norm(b, EMBEDDING_NORM, embedded)?;
    let hidden = decoder.norm(b, HIDDEN_NORM, hidden)?;
    let both = b.join(embedded, hidden, 1);
    b.linear(PROJECTION, both, decoder.width)
}
