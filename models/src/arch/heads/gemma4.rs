//! Gemma 4's drafter, which Google calls its assistant and publishes apart from it. It is a few narrow layers of Gemma 4
//! that store nothing: each reads the keys and values of the model's last layer of the same kind.

use tallow_kernels::formats::Format;

use crate::arch::gemma4::{Attentions, KV_SHARED_LAYERS, scale_layer_output};
use crate::blocks::{
    Builder, CONTEXT_LENGTH, Config, Decoder, EMBEDDING, EPSILON, FeedForward, HIDDEN_SIZE, INTERMEDIATE_SIZE, LAYERS,
    MTP_LAYERS, Name, OUTPUT_NORM, Target,
};
use crate::error::Result;
use crate::graph::{Activation, Cache, Graph, Head, Index, Layers, Node, Op, Transform, Weight, WeightId};
use crate::quant::Role;

pub(crate) const GGUF_NAME: &str = "gemma4-assistant";
/// The width of the hidden states of the model that it drafts for.
pub(crate) const MODEL_WIDTH: Name = Name("embedding_length_out", "backbone_hidden_size");

const INWARD: Name = Name("nextn.pre_projection", "pre_projection");
const OUTWARD: Name = Name("nextn.post_projection", "post_projection");

pub(crate) fn is_drafter(config: Config) -> bool {
    config.architecture == GGUF_NAME || config.metadata.value(MODEL_WIDTH.transformers()).is_some()
}

fn read_decoder(config: Config) -> Result<Decoder> {
    let mut decoder = Decoder::with_layers(config, Activation::Gelu, config.size(LAYERS, None)?)?.with_post_norms();
    decoder.caching_layers = 0;
    Ok(decoder)
}

pub(super) fn build(mut builder: Builder, target: Target) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    let decoder = read_decoder(config)?;
    let layers = decoder.layers;
    let model_width = config.size(MODEL_WIDTH, None)?;
    b.check_sizes(target, model_width, EMBEDDING)?;
    let attention = Attentions::read(b, layers)?;
    let intermediate_size = config.size_in_layer(INTERMEDIATE_SIZE, 0, None)?;
    let feed_forward = FeedForward::dense(intermediate_size);
    b.record_sizes([(LAYERS, layers), (MTP_LAYERS, layers), (KV_SHARED_LAYERS, layers)]);
    b.record_sizes([(HIDDEN_SIZE, decoder.width), (MODEL_WIDTH, model_width), (INTERMEDIATE_SIZE, intermediate_size)]);
    b.record_setting(CONTEXT_LENGTH, config.size(CONTEXT_LENGTH, None)?);
    b.record_setting(EPSILON, decoder.epsilon);

    let model_hidden = b.start_from(target);
    let input = b.push(Op::Input, model_width);
    let embedded = b.embed_as(target);
    let both = b.join(embedded, input, 1);
    let mut x = b.linear(INWARD, both, decoder.width)?;
    for layer in 0..layers {
        let own = attention.of(layer);
        let of_model = b.layers_like(target, &own.layers)?;
        x = b.in_layer(layer, layers, |b| {
            let x = decoder.mixer_block(b, layer, x, |b, x| own.build_over(b, &decoder, x, of_model))?;
            let x = decoder.feed_forward_block(b, &feed_forward, x)?;
            scale_layer_output(b, x)
        })?;
    }
    let x = decoder.norm(b, OUTPUT_NORM, x)?;
    let next_hidden = b.linear(OUTWARD, x, model_width)?;
    // Its own table of embeddings serves only as its output matrix.
    let output = b.matrix(EMBEDDING, Role::Output, &[target.graph.vocabulary(), decoder.width], 1)?;
    let head = Head { input, model_hidden, next_hidden, stores_keys: false };
    Ok(builder.finish_head(target, head, x, output))
}

/// A graph with just the sizes that the drafter expects of its model. It lets a drafter be converted alone.
pub(crate) fn stand_in_model(mut builder: Builder) -> Result<Graph> {
    let b = &mut builder;
    let layers = read_decoder(b.config)?.layers;
    let attention = Attentions::read(b, layers)?;
    let mut cache = Cache::default();
    for kind in (0..layers).map(|layer| &attention.of(layer).layers) {
        cache.pools[kind.pool() as usize] = Some(Layers { count: 1, ..kind.clone() });
    }
    let width = b.config.size(MODEL_WIDTH, None)?;
    let rows = b.stored_rows(EMBEDDING).unwrap_or(1);
    let table = Weight { name: String::new(), rows, cols: width, format: Format::F32, transform: Transform::default() };
    let embed = Node { op: Op::Embed { table: WeightId(0), scale: 1.0, by: Index::Token }, width, layer: None };
    Ok(Graph { nodes: vec![embed], weights: vec![table], cache, hidden: None, head: None })
}
