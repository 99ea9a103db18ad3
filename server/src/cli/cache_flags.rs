//! llama.cpp's `-ctk` and `-ctv`.
//!
//! llama.cpp has many KV cache types, and sets them separately for keys and values. Tallow has two types, and uses the
//! same one for both.

use clap::Args;
use tallow::CacheType;

/// llama.cpp's types of 8 bits or fewer.
const QUANTIZED: [&str; 6] = ["q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"];

#[derive(Args)]
pub struct CacheFlags {
    /// The KV cache's type for keys: f16 or q8_0 (also -ctk)
    #[arg(long, value_name = "TYPE", default_value = "f16", allow_hyphen_values = true)]
    cache_type_k: String,
    /// Its type for values. The cache has 8 bits only if both ask for that (also -ctv)
    #[arg(long, value_name = "TYPE", default_value = "f16", allow_hyphen_values = true)]
    cache_type_v: String,
}

impl CacheFlags {
    /// The nearest type that is no coarser than either flag asks for, or the finest if there is none.
    pub fn cache_type(&self) -> CacheType {
        let keys = self.cache_type_k.to_lowercase();
        let values = self.cache_type_v.to_lowercase();
        let both_quantized = QUANTIZED.contains(&keys.as_str()) && QUANTIZED.contains(&values.as_str());
        let chosen = if both_quantized { CacheType::Q8_0 } else { CacheType::F16 };
        if keys != chosen.to_string() || values != chosen.to_string() {
            tracing::warn!(
                "the KV cache is {chosen}, the nearest to {keys:?} keys and {values:?} values. \
                 It can be f16, or q8_0 with -ctk q8_0 -ctv q8_0"
            );
        }
        chosen
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_is_never_coarser_than_either_flag_asks() {
        for (keys, values, expected) in [
            ("f16", "f16", CacheType::F16),
            ("q8_0", "Q8_0", CacheType::Q8_0),
            ("q4_0", "iq4_nl", CacheType::Q8_0),
            ("q8_0", "f16", CacheType::F16),
            ("bf16", "q4_0", CacheType::F16),
            ("f32", "f32", CacheType::F16),
            ("unheard-of", "q8_0", CacheType::F16),
        ] {
            let flags = CacheFlags { cache_type_k: keys.into(), cache_type_v: values.into() };
            assert_eq!(flags.cache_type(), expected, "-ctk {keys} -ctv {values}");
        }
    }
}
