//! Multi-head latent attention (MLA).
//!
//! All heads share one compressed key and value, so the KV cache has a single head. `kv_b_proj` is absorbed: its key
//! half carries each head's query into the compressed space, and its value half carries the output back.
//!
//! A head of Q or K has two parts, named as in transformers. The *nope* part of a key is its head's own. The *rope*
//! part is shared by all heads. DeepSeek rotates it, and Kimi-Linear does not.
//!
//! DeepSeek's key is the rope part and then the *latent*, which is the value too, so nothing else is stored.
//! Kimi-Linear has them in the other order and stores the latent a second time, since its saved slots are laid out so.

use super::attention::{MAX_HEAD_WIDTH, OUTPUT, QUERY};
use super::{Attention, Bias, Builder, KEY_WIDTH, MixerOutput, Module, Name, VALUE_WIDTH, rope};
use crate::error::Result;
use crate::graph::{Layers, Pairing, ValueId};

const RANK: Name = Name("attention.kv_lora_rank", "kv_lora_rank");
const QUERY_RANK: Name = Name("attention.q_lora_rank", "q_lora_rank");
const ROPE_WIDTH: Name = Name("rope.dimension_count", "qk_rope_head_dim");
/// GGUF's value counts the rope part too, and transformers' does not.
const NOPE_WIDTH: Name = Name("attention.key_length_mla", "qk_nope_head_dim");
const VALUE_HEAD_WIDTH: Name = Name("attention.value_length_mla", "v_head_dim");

/// That of the norms of both low-rank projections, whatever the model's other norms have.
const EPSILON: f32 = 1e-6;

pub(crate) struct LatentAttention {
    layers: Layers,
    nope_width: usize,
    rope_width: usize,
    value_width: usize,
    /// If set, the queries too go through a low-rank projection and a norm.
    query_rank: Option<usize>,
    /// Multiplies the scores.
    scale: f32,
    /// Multiplies the rope part of each query.
    rotated_gain: f32,
}

impl LatentAttention {
    pub fn read(b: &mut Builder) -> Result<LatentAttention> {
        let config = b.config;
        let rank = config.size(RANK, None)?;
        let rope_width = config.size(ROPE_WIDTH, None)?;
        let value_width = config.size(VALUE_HEAD_WIDTH, None)?;
        let mut nope_width = config.size(NOPE_WIDTH, None)?;
        if config.is_gguf {
            nope_width = nope_width.saturating_sub(rope_width);
        }
        let mut query_rank = None;
        if config.get::<usize>(QUERY_RANK)?.is_some_and(|rank| rank > 0) {
            query_rank = Some(config.size(QUERY_RANK, None)?);
        }
        if nope_width == 0 || nope_width.max(value_width) > MAX_HEAD_WIDTH {
            let what =
                format!("latent attention of rank {rank}, with keys of {nope_width} and values of {value_width}");
            return Err(config.unsupported(what, format_args!("Each must have from 1 to {MAX_HEAD_WIDTH} elements.")));
        }
        b.record_sizes([
            (RANK, rank),
            // llama.cpp needs this key even where there is no such projection.
            (QUERY_RANK, query_rank.unwrap_or(0)),
            (ROPE_WIDTH, rope_width),
            (NOPE_WIDTH, nope_width + rope_width),
            (VALUE_HEAD_WIDTH, value_width),
            (KEY_WIDTH, rank + rope_width),
            (VALUE_WIDTH, rank),
        ]);
        let layers = Attention::sized(b, 0, 1, [rank + rope_width, rank])?.layers;
        let scale = ((nope_width + rope_width) as f32).sqrt().recip();
        Ok(LatentAttention { layers, nope_width, rope_width, value_width, query_rank, scale, rotated_gain: 1.0 })
    }

    /// DeepSeek's kind, which rotates the rope part and stores only its keys.
    pub fn with_rope(mut self, b: &mut Builder) -> Result<LatentAttention> {
        let rope::ScaledRope { rope, rotated_gain, score_gain } = rope::read(b, self.rope_width, rope::Kind::Uniform)?;
        self.layers.rope = rope;
        if b.config.get(Name::transformers_only("rope_interleave"))? != Some(false) {
            self.layers.rope.pairing = Pairing::Adjacent;
        }
        self.layers.latent = true;
        self.scale *= score_gain;
        self.rotated_gain = rotated_gain;
        Ok(self)
    }

    /// The key half or the value half of transformers' `kv_b_proj`, which has each head's key rows and then its value
    /// rows. The half is `len` rows of each head, from `first` on.
    fn kv_b_half(&self, gguf_name: &'static str, first: usize, len: usize) -> Module {
        let heads = self.layers.group;
        let rows_per_head = self.nope_width + self.value_width;
        let rows = (0..heads).flat_map(|head| (first..first + len).map(move |row| head * rows_per_head + row));
        Name(gguf_name, "self_attn.kv_b_proj").with_rows(heads * rows_per_head, rows).or_legacy_name("attn_kv_b")
    }

    pub fn build(&self, b: &mut Builder, x: ValueId) -> Result<MixerOutput> {
        let LatentAttention { nope_width, rope_width, value_width, .. } = *self;
        let heads = self.layers.group;
        let rank = self.layers.value_width;
        let query_width = nope_width + rope_width;

        let mut q = match self.query_rank {
            Some(rank) => b.linear(Name("attn_q_a", "self_attn.q_a_proj"), x, rank)?,
            None => b.linear(QUERY, x, heads * query_width)?,
        };
        let kv = b.linear(Name("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"), x, rank + rope_width)?;
        if let Some(rank) = self.query_rank {
            let normed = b.rms_norm(Name("attn_q_a_norm", "self_attn.q_a_layernorm"), q, rank, EPSILON, false)?;
            q = b.linear(Name("attn_q_b", "self_attn.q_b_proj"), normed, heads * query_width)?;
        }
        let compressed = b.slice(kv, 1, 0..rank);
        let k_rope = b.slice(kv, 1, rank..rank + rope_width);
        let compressed =
            b.rms_norm(Name("attn_kv_a_norm", "self_attn.kv_a_layernorm"), compressed, rank, EPSILON, false)?;

        let q_nope = b.slice(q, heads, 0..nope_width);
        let mut q_rope = b.slice(q, heads, nope_width..query_width);
        if self.rotated_gain != 1.0 {
            q_rope = b.scale(q_rope, self.rotated_gain);
        }
        let q_absorbed = b.by_head(self.kv_b_half("attn_k_b", 0, nope_width), q_nope, heads, rank, true)?;
        let attended = if self.layers.latent {
            let q = b.join(q_rope, q_absorbed, heads);
            let k = b.join(k_rope, compressed, 1);
            b.attend(&self.layers, q, Some([k, k]), self.scale)?
        } else {
            let q = b.join(q_absorbed, q_rope, heads);
            let k = b.join(compressed, k_rope, 1);
            b.attend(&self.layers, q, Some([k, compressed]), self.scale)?
        };
        let v_b = self.kv_b_half("attn_v_b", nope_width, value_width);
        let value = b.by_head(v_b, attended, heads, value_width, false)?;
        Ok(MixerOutput { value, output: OUTPUT.into(), bias: Bias::Optional })
    }
}
