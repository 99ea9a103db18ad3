//! Gemma 4's text model: Gemma 3's layers with wider heads where they see everything, upper layers that share the keys
//! of lower ones, an embedding for each layer, and in the A4B, experts beside the feed-forward block.

use super::gemma3::{LOCAL_BASE, PATTERN};
use crate::blocks::{
    AFTER_FEED_FORWARD, Attention, BEFORE_FEED_FORWARD, Bias, Builder, Decoder, FeedForward, INNER_WIDTH, KEY_WIDTH,
    KV_HEADS, Mixture, Name, PerLayerInput, SLIDING_WINDOW, VALUE_WIDTH, rope,
};
use crate::error::Result;
use crate::graph::{Activation, Graph, Op, ValueId};
use crate::source::Value::{self, Bool, Integer};

pub(super) const DEFAULTS: &[(&str, Value)] =
    &[("head_dim", Integer(256)), ("hidden_size_per_layer_input", Integer(256)), ("tie_word_embeddings", Bool(true))];

const SHARING: Name = Name("attention.shared_kv_layers", "num_kv_shared_layers");
const SLIDING_WIDTHS: [Name; 2] =
    [Name("attention.key_length_swa", "head_dim"), Name("attention.value_length_swa", "")];

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let (config, b) = (builder.config, &mut builder);
    if config.get(Name("", "use_bidirectional_attention"))? == Some("all") {
        return Err(config.unsupported("attention both ways", "Use a Gemma 4 chat model."));
    }
    let mut decoder = Decoder::read(config, Activation::Gelu)?.with_outer_norms();
    let (layers, sharing) = (decoder.layers, config.get(SHARING)?.unwrap_or(0));
    decoder.keeping = layers.saturating_sub(sharing);
    let slides = match config.get::<&[i64]>(Name(PATTERN.0, ""))? {
        Some(flags) => Vec::from_iter((0..layers).map(|layer| flags.get(layer).is_some_and(|&flag| flag != 0))),
        None => config.layers_of("sliding_attention", layers, |layer| (layer + 1) % 6 != 0 && layer + 1 < layers)?,
    };
    let kinds = [attention(b, &slides, false)?, attention(b, &slides, true)?];
    let doubles = |layer| Ok(layer >= decoder.keeping && config.get(Name("", "use_double_wide_mlp"))? == Some(true));
    let inner_width =
        |layer| doubles(layer).and_then(|doubles| Ok(config.size_in(INNER_WIDTH, layer, None)? << u8::from(doubles)));
    let inner_widths = (0..layers).map(inner_width).collect::<Result<Vec<usize>>>()?;
    let has_experts =
        config.get(Name("", "enable_moe_block"))?.unwrap_or(config.get::<usize>(Name("expert_count", ""))? > Some(0));
    let mixture = has_experts.then(|| Mixture::read(b, true)).transpose()?;
    b.note(SHARING, sharing);
    b.note(PATTERN, Value::Bools(slides.clone()));
    b.note(INNER_WIDTH, Value::from_iter(inner_widths.iter().copied()));
    b.note(KV_HEADS, Value::from_iter(slides.iter().map(|&slides| kinds[usize::from(slides)].layers.heads)));

    let ends = decoder.begin(b)?;
    let input = PerLayerInput::build(b, &decoder, ends)?;
    decoder.stack(builder, ends, |b, layer, x| {
        let x = decoder.mix(b, layer, x, |b, x| {
            kinds[usize::from(slides[layer])].build(b, &decoder, x, layer < decoder.keeping)
        })?;
        let normed = decoder.norm(b, BEFORE_FEED_FORWARD, x)?;
        let dense = FeedForward { inner_width: inner_widths[layer], bias: Bias::Optional, mixture: None };
        let out = dense.build(b, decoder.activation, normed)?;
        let out = mixture.map_or(Ok(out), |mixture| with_experts(b, &decoder, mixture, x, out))?;
        let x = decoder.residual(b, AFTER_FEED_FORWARD, x, out)?;
        let x = input.map_or(Ok(x), |input| input.add(b, &decoder, layer, x))?;
        let weight = Some(b.floats(Name("layer_output_scale.weight", "layer_scalar"), "", &[1])?);
        Ok(b.push(Op::Scale { x, by: 1.0, weight }, decoder.width))
    })
}

fn attention(b: &mut Builder, slides: &[bool], sliding: bool) -> Result<Attention> {
    let (config, layer) = (b.config, slides.iter().position(|&own| own == sliding).unwrap_or(0));
    // transformers 5 has a section for each full layer, with an index that may begin with zeros.
    let own = |key: &str| {
        (1..4)
            .find_map(|digits| config.metadata.get(&format!("per_layer_config.{layer:0digits$}.{key}")).transpose())
            .transpose()
    };
    let (mut heads, alike) =
        (config.size_in(KV_HEADS, layer, None)?, config.get(Name("", "attention_k_eq_v"))? == Some(true));
    let width = if sliding {
        config.size(SLIDING_WIDTHS[0], None)?
    } else {
        config.size(Name(KEY_WIDTH.0, "global_head_dim"), own("head_dim")?.or(Some(512)))?
    };
    if alike && !sliding {
        heads = config.size(Name("", "num_global_key_value_heads"), own("num_key_value_heads")?.or(Some(heads)))?;
    }
    b.note_sizes(if sliding { SLIDING_WIDTHS } else { [KEY_WIDTH, VALUE_WIDTH] }.map(|name| (name, width)));
    let lacks_values =
        b.in_layer(layer, slides.len(), |b| config.is_gguf && b.shape(Name("attn_v", ""), "weight").is_none());
    let keys_are_values = !sliding && (alike || lacks_values);
    let attention = Attention {
        scale: 1.0,
        head_norms: true,
        value_norm: true,
        keys_are_values,
        ..Attention::sized(b, layer, heads, [width; 2])?
    };
    if !sliding {
        return attention.rotated(b, rope::Kind::Full { base: 1e6 });
    }
    let base = config.positive(&config.key(LOCAL_BASE), Some(1e4))?;
    Ok(attention.rotated(b, rope::Kind::Sliding { base })?.sliding(b, Some(config.size(SLIDING_WINDOW, None)?)))
}

/// Adds the experts' work on `x` to what the feed-forward block made of it.
fn with_experts(b: &mut Builder, decoder: &Decoder, mixture: Mixture, x: ValueId, dense: ValueId) -> Result<ValueId> {
    let (len, epsilon) = (decoder.width, decoder.epsilon);
    let dense = decoder.norm(b, Name("post_ffw_norm_1", "post_feedforward_layernorm_1"), dense)?;
    let weight = Some(b.floats(Name("ffn_gate_inp.scale", "router.scale"), "", &[len])?);
    let routed = b.push(Op::RmsNorm { x, len, weight, epsilon }, len);
    let scores = mixture.scores(b, routed)?;
    let scores = b.scale(scores, (len as f32).sqrt().recip());
    let gains = b.floats(Name("ffn_down_exps.scale", "router.per_expert_scale"), "", &[mixture.routing.count])?;
    let normed = decoder.norm(b, Name("pre_ffw_norm_2", "pre_feedforward_layernorm_2"), x)?;
    let out = mixture.mix(b, decoder.activation, normed, scores, Some(gains))?;
    let out = decoder.norm(b, Name("post_ffw_norm_2", "post_feedforward_layernorm_2"), out)?;
    Ok(b.add(dense, out))
}
