//! The groups of flags that several subcommands share, and how they become the library's options.

use std::path::PathBuf;

use anyhow::Result;
use tallow::{Device, Lora, Options, Quant, Speculation};

use super::cache_flags::CacheFlags;
use super::disk_cache::DiskCacheFlags;
use super::mmap_flags::MmapFlags;
use super::override_flags::OverrideFlags;
use super::progress;
use super::split_flags::SplitFlags;
use super::template_flags::TemplateFlags;
use crate::sampling::SamplingFields;

/// How a model is loaded.
#[derive(clap::Args)]
#[command(next_help_heading = "Loading")]
pub struct LoadFlags {
    /// The window of each stream, in tokens [default: the trained one, cut to what memory holds]
    #[arg(short = 'c', long, value_name = "N")]
    ctx_size: Option<i64>,
    /// Compute threads [default: the performance cores available]
    #[arg(short, long, value_name = "N")]
    threads: Option<i64>,
    /// The GGUF file of the model's vision encoder and projector (also -mm)
    #[arg(long, value_name = "FILE")]
    pub mmproj: Vec<PathBuf>,
    /// Leave out the model's own vision encoder, and take only text
    #[arg(long, alias = "no-mmproj-auto", overrides_with = "no_mmproj")]
    no_mmproj: bool,
    /// A LoRA adapter: a PEFT folder or a GGUF file; may be repeated
    #[arg(long, value_name = "PATH", value_delimiter = ',', value_parser = unscaled)]
    pub lora: Vec<Lora>,
    /// An adapter and what to multiply it by; may be repeated
    #[arg(long, value_name = "PATH:SCALE", value_delimiter = ',', value_parser = scaled)]
    pub lora_scaled: Vec<Lora>,
    /// Load the adapters with a scale of 0, for requests to turn on
    #[arg(long)]
    lora_init_without_apply: bool,
    /// Download nothing, and use only models that are already here
    #[arg(long)]
    offline: bool,
    /// Scale an image up to at least this many tokens, if the model takes any size
    #[arg(long, value_name = "N")]
    image_min_tokens: Option<i64>,
    /// Scale an image down rather than give it more tokens than this
    #[arg(long, value_name = "N")]
    image_max_tokens: Option<i64>,
    /// Guess tokens ahead from the context, or with the model's MTP head. auto does both wherever that changes no answer
    #[arg(long, value_name = "TYPE", value_enum, value_delimiter = ',', default_value = "auto")]
    spec_type: Vec<SpecType>,
    /// Guess tokens ahead with this smaller model of the same family, or this MTP head (also -md)
    #[arg(long, alias = "spec-draft-model", value_name = "MODEL")]
    pub model_draft: Vec<String>,
    /// The most tokens to guess at once
    #[arg(
        long,
        aliases = ["draft", "draft-n", "spec-draft-n-max"],
        value_name = "N",
        default_value_t = Options::default().draft_max
    )]
    draft_max: usize,
    #[command(flatten)]
    compute: ComputeFlags,
    #[command(flatten)]
    overrides: OverrideFlags,
    #[command(flatten)]
    disk_cache: DiskCacheFlags,
}

#[derive(Clone, PartialEq, clap::ValueEnum)]
enum SpecType {
    Auto,
    #[value(alias = "draft-simple")]
    None,
    #[value(aliases = ["ngram-simple", "ngram-mod", "ngram-cache", "ngram-map-k", "ngram-map-k4v"])]
    Ngram,
    DraftMtp,
    /// Speculation changes no answer, so a kind that Tallow lacks is no error.
    #[value(
        hide = true,
        name = "draft-eagle3",
        aliases = ["draft-dflash", "draft-dflash2", "draft-dspark", "draft-lilicorr"]
    )]
    Lacking,
}

/// How a model's steps are computed.
#[derive(clap::Args)]
#[command(next_help_heading = "Loading")]
pub struct ComputeFlags {
    /// The most tokens in one step
    #[arg(short, long, value_name = "N", default_value_t = Options::default().batch_size)]
    batch_size: usize,
    /// What the weights become on load: f32, f16, bf16, q8_0, q4_0 or q4_k_m [default: q8_0; f16 for BERT; GGUF as it is]
    #[arg(long)]
    quant: Option<Quant>,
    /// Keep no copy of weights that are quantized on load
    #[arg(long)]
    no_quant_cache: bool,
    /// Where the model runs: cpu, candle-cpu, or cuda[:N] in a CUDA build (also -dev)
    #[arg(long, default_value_t, value_parser = device)]
    device: Device,
    #[arg(long, hide = true)]
    cuda_emulator: Option<PathBuf>,
    /// Use another variant of a kernel, as in matmul=plain, or matmul=candle on a GPU; may be repeated
    #[arg(long, value_name = "OP=NAME")]
    kernel: Vec<String>,
    #[command(flatten)]
    cache: CacheFlags,
    #[command(flatten)]
    mmap: MmapFlags,
    #[command(flatten)]
    split: SplitFlags,
}

impl ComputeFlags {
    pub fn apply(&self, options: &mut Options) {
        options.batch_size = self.batch_size;
        options.quant = self.quant;
        if self.no_quant_cache {
            options.quantized_copies = None;
        }
        options.mmap = self.mmap.mmap();
        options.device = self.device;
        options.cuda_emulator.clone_from(&self.cuda_emulator);
        options.kernels.clone_from(&self.kernel);
        options.cache_type = self.cache.cache_type();
        self.split.apply(options);
    }
}

/// A flag's value if it is positive. As in llama.cpp, 0 and -1 ask for the default.
fn if_positive(value: Option<i64>) -> Option<usize> {
    value.and_then(|value| usize::try_from(value).ok()).filter(|&value| value > 0)
}

impl LoadFlags {
    /// The options for running one stream at a time.
    pub fn options(&self) -> Options {
        let mut options = progress::options();
        options.window = if_positive(self.ctx_size);
        options.parallel = 1;
        options.threads = if_positive(self.threads);
        options.projector = self.mmproj.last().cloned();
        options.loras = self.loras();
        options.offline = self.offline;
        if self.spec_type.contains(&SpecType::Lacking) {
            tracing::info!("ignoring a --spec-type that Tallow lacks, which changes no answer");
        }
        options.text_only = self.no_mmproj;
        options.image_min_tokens = if_positive(self.image_min_tokens);
        options.image_max_tokens = if_positive(self.image_max_tokens);
        options.speculation = self.model_draft.last().cloned().map_or(self.spec_type(), Speculation::Model);
        options.draft_max = self.draft_max;
        self.compute.apply(&mut options);
        self.overrides.apply(&mut options);
        self.disk_cache.apply(&mut options);
        options
    }

    /// The adapters of --lora, and then those of --lora-scaled.
    pub fn loras(&self) -> Vec<Lora> {
        let mut loras = [&self.lora[..], &self.lora_scaled].concat();
        if self.lora_init_without_apply {
            loras.iter_mut().for_each(|lora| lora.scale = 0.0);
        }
        loras
    }

    /// How a model without a draft model speculates.
    pub fn spec_type(&self) -> Speculation {
        match self.spec_type.iter().rfind(|&kind| *kind != SpecType::Lacking) {
            Some(SpecType::None) => Speculation::Off,
            Some(SpecType::Ngram) => Speculation::Ngram,
            Some(SpecType::DraftMtp) => Speculation::Mtp,
            _ => Speculation::Auto,
        }
    }
}

/// How many streams a model is planned for.
#[derive(clap::Args)]
#[command(next_help_heading = "Streams")]
pub struct StreamFlags {
    /// Slots: how many streams run at once (also -np) [default: 4; BERT gets at least 16]
    #[arg(long, value_name = "N")]
    pub parallel: Option<i64>,
    /// Cap the pool of KV pages, as in 64M or 8G [default: a window for each slot, or what memory holds]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    kv_memory: Option<u64>,
    /// Checkpoints for each slot of a sliding-window or recurrent model (also -ctxcp)
    #[arg(long, alias = "swa-checkpoints", value_name = "N", default_value_t = Options::default().checkpoints)]
    ctx_checkpoints: usize,
}

impl StreamFlags {
    pub fn apply(&self, options: &mut Options) {
        options.parallel = if_positive(self.parallel).unwrap_or(Options::default().parallel);
        options.kv_memory = self.kv_memory;
        options.checkpoints = self.ctx_checkpoints;
    }
}

/// How a model answers.
#[derive(clap::Args)]
#[command(next_help_heading = "Answers")]
pub struct AnswerFlags {
    /// The most tokens in an answer [default: until the window is full]
    #[arg(short = 'n', long, aliases = ["predict", "max-tokens"], value_name = "N")]
    n_predict: Option<i64>,
    /// Add to a token's logit, as in 15043+1.5 or 2-inf; may be repeated
    #[arg(short, long, value_name = "ID±X", value_parser = bias)]
    pub logit_bias: Vec<(u32, f32)>,
    #[command(flatten)]
    sampling: SamplingFields,
    #[command(flatten)]
    pub template: TemplateFlags,
}

impl AnswerFlags {
    pub fn apply(&self, options: &mut Options) -> Result<()> {
        options.max_tokens = self.n_predict.and_then(|count| usize::try_from(count).ok());
        self.template.apply(options)?;
        options.sampling = self.sampling.to_sampling(self.logit_bias.clone());
        Ok(())
    }
}

/// Takes llama.cpp's names for devices too.
fn device(name: &str) -> tallow::Result<Device> {
    let name = name.to_lowercase();
    match name.strip_prefix("cuda").map(str::parse) {
        Some(Ok(ordinal)) => Ok(Device::Cuda(ordinal)),
        _ if name == "none" => Ok(Device::Cpu),
        _ => name.parse(),
    }
}

fn unscaled(path: &str) -> Result<Lora, String> {
    Ok(Lora::new(path, 1.0))
}

pub fn scaled(text: &str) -> Result<Lora, &'static str> {
    let lora = text.rsplit_once(':').and_then(|(path, scale)| Some(Lora::new(path, scale.parse().ok()?)));
    lora.ok_or("write a path and a number, as in adapter.gguf:0.5")
}

fn bias(text: &str) -> Result<(u32, f32), &'static str> {
    const WAY_OUT: &str = "write a token id, a sign and a number, as in 15043+1.5";
    let sign = text.find(['+', '-']).ok_or(WAY_OUT)?;
    let (id, bias) = text.split_at(sign);
    let id = id.parse().map_err(|_| WAY_OUT)?;
    let bias = bias.parse().map_err(|_| WAY_OUT)?;
    Ok((id, bias))
}

/// Bytes, or a number of K, M, G or T. Units are powers of 1,024, with or without a `B` or `iB`.
pub fn size(text: &str) -> Result<u64, &'static str> {
    const WAY_OUT: &str = "write a size such as 64M or 8G";
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = match unit.to_ascii_uppercase().as_str() {
        "" | "B" => 0,
        "K" | "KB" | "KIB" => 1,
        "M" | "MB" | "MIB" => 2,
        "G" | "GB" | "GIB" => 3,
        "T" | "TB" | "TIB" => 4,
        _ => return Err(WAY_OUT),
    };
    let number: f64 = number.trim().parse().map_err(|_| WAY_OUT)?;
    let bytes = number * 1024f64.powi(power);
    if bytes >= 1.0 { Ok(bytes as u64) } else { Err(WAY_OUT) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_in_powers_of_1024() {
        for (text, bytes) in [("4096", 4096), ("64M", 64 << 20), ("8g", 8 << 30), ("1.5 GiB", 3 << 29), ("2kb", 2048)] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "M", "0", "-1G", "8X", "inf", "1e9"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_bias_is_an_id_and_a_signed_number() {
        assert_eq!((bias("15043+1.5"), bias("2-inf")), (Ok((15043, 1.5)), Ok((2, f32::NEG_INFINITY))));
        assert!(bias("7").is_err() && bias("-1").is_err() && bias("7+x").is_err());
    }
}
