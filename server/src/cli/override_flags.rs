//! llama.cpp's flags that replace settings in a model's files.

use tallow::{Options, Pooling, RopeOverrides, Setting};

#[derive(clap::Args)]
#[command(next_help_heading = "Overrides (what is not given comes from the model's files)")]
pub struct OverrideFlags {
    /// Set a key of the GGUF header or of config.json, as in llama.context_length=int:8192; may be repeated
    #[arg(long, value_name = "KEY=TYPE:VALUE", value_delimiter = ',')]
    override_kv: Vec<Setting>,
    /// How token outputs become an embedding. With mean, cls or last, even a model that generates is run to embed
    #[arg(long, value_name = "TYPE", value_parser = pooling)]
    pooling: Option<PoolingFlag>,
    /// How RoPE is stretched over a longer context
    #[arg(long, value_name = "TYPE", value_parser = ["none", "linear", "yarn"])]
    rope_scaling: Option<String>,
    /// The factor by which it is stretched
    #[arg(long, value_name = "X", overrides_with = "rope_freq_scale")]
    rope_scale: Option<f32>,
    /// The same, as 1 over that factor
    #[arg(long, value_name = "X")]
    rope_freq_scale: Option<f32>,
    /// RoPE's base frequency
    #[arg(long, value_name = "X")]
    rope_freq_base: Option<f32>,
    /// The context that YaRN stretches
    #[arg(long, value_name = "N")]
    yarn_orig_ctx: Option<usize>,
    /// Multiplies the factor that YaRN gives attention
    #[arg(long, value_name = "X")]
    yarn_attn_factor: Option<f32>,
    /// YaRN leaves the dimensions that turn more often than this in that context as they are
    #[arg(long, value_name = "X")]
    yarn_beta_fast: Option<f32>,
    /// YaRN fully stretches those that turn less often than this
    #[arg(long, value_name = "X")]
    yarn_beta_slow: Option<f32>,
}

#[derive(Clone, Copy)]
enum PoolingFlag {
    Embed(Pooling),
    /// A reranker is known by its head, so this changes nothing.
    Rank,
}

fn pooling(text: &str) -> Result<PoolingFlag, &'static str> {
    match text {
        "mean" => Ok(PoolingFlag::Embed(Pooling::Mean)),
        "cls" => Ok(PoolingFlag::Embed(Pooling::First)),
        "last" => Ok(PoolingFlag::Embed(Pooling::Last)),
        "rank" => Ok(PoolingFlag::Rank),
        _ => Err("Tallow gives one vector for each text. Write mean, cls, last or rank"),
    }
}

impl OverrideFlags {
    pub fn apply(&self, options: &mut Options) {
        // As in llama.cpp, 0 and -1 ask for the model's own value.
        let if_positive = |value: Option<f32>| value.filter(|&value| value > 0.0);
        let overrides = &mut options.overrides;
        overrides.settings.clone_from(&self.override_kv);
        if let Some(PoolingFlag::Embed(pooling)) = self.pooling {
            overrides.pooling = Some(pooling);
        }
        overrides.rope = RopeOverrides {
            scaling: self.rope_scaling.clone(),
            base: if_positive(self.rope_freq_base),
            factor: if_positive(self.rope_scale).or(if_positive(self.rope_freq_scale).map(f32::recip)),
            original_context: self.yarn_orig_ctx.filter(|&tokens| tokens > 0),
            attention_factor: if_positive(self.yarn_attn_factor),
            beta_fast: if_positive(self.yarn_beta_fast),
            beta_slow: if_positive(self.yarn_beta_slow),
        };
    }
}
