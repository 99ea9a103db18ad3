//! Latent attention, without rotation. All heads share one short key and value: each head's query is carried into
//! their space, and its output back.

use super::attention::{MAX_HEAD_WIDTH, OUTPUT, QUERY};
use super::{Attention, Bias, Builder, KEY_WIDTH, Mixed, Name, VALUE_WIDTH};
use crate::error::Result;
use crate::graph::{Layers, ValueId};

const RANK: Name = Name("attention.kv_lora_rank", "kv_lora_rank");
const SHARED: Name = Name("rope.dimension_count", "qk_rope_head_dim");
/// GGUF's counts the shared part too.
const OWN: Name = Name("attention.key_length_mla", "qk_nope_head_dim");
const VALUES: Name = Name("attention.value_length_mla", "v_head_dim");

pub(crate) struct Latent {
    layers: Layers,
    /// The elements of a key that are its head's own, and those that all heads share.
    own: usize,
    shared: usize,
    value_width: usize,
}

impl Latent {
    pub fn read(b: &mut Builder) -> Result<Latent> {
        let config = b.config;
        let (rank, shared, value_width) =
            (config.size(RANK, None)?, config.size(SHARED, None)?, config.size(VALUES, None)?);
        let own = config.size(OWN, None)?.saturating_sub(if config.is_gguf { shared } else { 0 });
        if config.get::<usize>(Name("attention.q_lora_rank", "q_lora_rank"))?.is_some_and(|rank| rank > 0) {
            return Err(config.unsupported("q_lora_rank", "Use another model."));
        } else if own == 0 || own.max(value_width) > MAX_HEAD_WIDTH {
            let what = format_args!("latent attention of rank {rank}, with keys of {own} and values of {value_width}");
            return Err(config.unsupported(what, format_args!("Each must have from 1 to {MAX_HEAD_WIDTH} elements.")));
        }
        b.note_sizes([(RANK, rank), (SHARED, shared), (OWN, own + shared), (VALUES, value_width)]);
        b.note_sizes([(KEY_WIDTH, rank + shared), (VALUE_WIDTH, rank)]);
        Ok(Latent { layers: Attention::sized(b, 0, 1, [rank + shared, rank])?.layers, own, shared, value_width })
    }

    pub fn build(&self, b: &mut Builder, x: ValueId) -> Result<Mixed> {
        let (&Latent { own, shared, value_width, .. }, heads, rank) =
            (self, self.layers.group, self.layers.value_width);
        let part = |name, first: usize, len: usize| {
            let rows = (0..heads * len).map(|at| at / len * (own + value_width) + first + at % len);
            Name(name, "self_attn.kv_b_proj").outputs(heads * (own + value_width), rows).or_older("attn_kv_b")
        };
        let q = b.plain(QUERY, x, heads * (own + shared))?;
        let kv = b.plain(Name("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"), x, rank + shared)?;
        let [v, shared_key] = [0..rank, rank..rank + shared].map(|kept| b.slice(kv, 1, kept));
        let v = b.rms_norm(Name("attn_kv_a_norm", "self_attn.kv_a_layernorm"), v, rank, 1e-6, false)?;
        let [own_query, shared_query] = [0..own, own..own + shared].map(|kept| b.slice(q, heads, kept));
        let own_query = b.by_head(part("attn_k_b", 0, own), own_query, heads, rank, true)?;
        let (q, k) = (b.join(own_query, shared_query, heads), b.join(v, shared_key, 1));
        let mixed = b.attend(&self.layers, q, Some([k, v]), ((own + shared) as f32).sqrt().recip())?;
        let value = b.by_head(part("attn_v_b", own, value_width), mixed, heads, value_width, false)?;
        Ok(Mixed { value, output: OUTPUT.into(), bias: Bias::Optional })
    }
}
