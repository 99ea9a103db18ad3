//! How a model is loaded and run.

mod kernels;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use kernels::CANDLE_MATMUL;

use crate::{Download, Error, Observer, Quant, Result, Sampling};

/// How a model is loaded and run. Start from [`Options::default`] and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The context length: the tokens that each stream can hold, prompt and answer together. By default the trained
    /// one, cut to what memory holds for one stream.
    pub window: Option<usize>,
    /// The context length of a model that gets none from `window` or its preset. It is cut to the trained one.
    pub default_window: Option<usize>,
    /// Slots: how many streams run at once. Default 4. An encoder gets at least 16.
    pub parallel: usize,
    /// The most tokens in one step. Default 512.
    pub batch_size: usize,
    /// Compute threads. By default the performance cores that affinity and the cgroup quota allow.
    pub threads: Option<usize>,
    /// What the weights are quantized to on load. By default GGUF stays as it is, and safetensors become Q8_0, or F16
    /// in an encoder.
    pub quant: Option<Quant>,
    /// The folder in which weights that are quantized on load are kept for the next start. By default `quantized` in
    /// `TALLOW_HOME`, or in `~/.tallow`.
    pub quantized_copies: Option<std::path::PathBuf>,
    /// Whether the weights on the CPU run from a packed copy that is mapped read-only. A second start is then immediate,
    /// processes share the memory, and a model may be larger than memory. By default they do only if they do not fit.
    pub mmap: Option<bool>,
    /// The folder of those copies. By default `packed` in `TALLOW_HOME`, or in `~/.tallow`.
    pub packed_copies: Option<std::path::PathBuf>,
    /// A GGUF file with the model's vision encoder and projector. A transformers folder has its own, and a hub
    /// repository's is found.
    pub projector: Option<std::path::PathBuf>,
    /// Whether to leave out a vision encoder that [`Options::projector`] does not name, so that the model takes only text.
    pub text_only: bool,
    /// An image is scaled up to at least so many tokens, if the model takes images of any size.
    pub image_min_tokens: Option<usize>,
    /// An image is scaled down rather than take more tokens than this. It always gets one tile.
    pub image_max_tokens: Option<usize>,
    /// LoRA adapters, with the scales of a request that has no [`Request::lora_scales`](crate::Request::lora_scales).
    pub loras: Vec<Lora>,
    /// The kind of speculative decoding. It changes the speed of an answer, and nothing else where there is batch
    /// invariance. Default [`Speculation::Off`].
    pub speculation: Speculation,
    /// The most tokens that are drafted at once. Default 15.
    pub draft_max: usize,
    /// Jinja source to use in place of the model's chat template.
    pub chat_template: Option<String>,
    /// Variables for the chat template, such as `enable_thinking`, where a chat does not set them.
    pub template_variables: serde_json::Map<String, serde_json::Value>,
    /// Settings in place of those in the model's files.
    #[doc(hidden)]
    pub overrides: tallow_models::source::Overrides,
    /// Values for whatever a request leaves unset. They come before the model's own.
    pub sampling: Sampling,
    /// The token limit of a request that names none.
    pub max_tokens: Option<usize>,
    /// Where the model runs. By default the first GPU in a build with the `cuda` feature, and else the CPU.
    pub device: Device,
    /// On a GPU, how many layers run there, as with llama.cpp's `-ngl`: the output counts as the last layer, and the
    /// first layers stay on the CPU. If neither this nor [`Options::cpu_moe_layers`] is set, as much goes to the GPU as
    /// fits.
    pub gpu_layers: Option<usize>,
    /// On a GPU, in how many of the first layers the routed experts stay on the CPU, as with `--n-cpu-moe`.
    pub cpu_moe_layers: Option<usize>,
    /// The most bytes of a GPU that count as free. With it, [`Plan::of`](crate::Plan::of) needs no GPU.
    pub gpu_memory: Option<u64>,
    /// The program that stands in for the GPU of [`Device::Cuda`], or puts the plain path's CUDA kernels into
    /// [`Device::CandleCpu`]. For tests.
    #[doc(hidden)]
    pub cuda_emulator: Option<std::path::PathBuf>,
    /// Counts what the model asks of its GPU. For tests.
    #[doc(hidden)]
    pub gpu_counters: Arc<tallow_kernels::cuda::Counters>,
    /// Kernel variants to use in place of the defaults, each as `op=name`.
    pub kernels: Vec<String>,
    /// Is called for each op that runs.
    pub observer: Option<Observer>,
    /// Bytes in the pool of KV pages. By default a full window for each slot. Never more than memory holds.
    pub kv_memory: Option<u64>,
    /// How the KV cache stores keys and values. Default f16.
    pub cache_type: CacheType,
    /// How many checkpoints to keep for each slot, as far as memory allows. A model with sliding-window or recurrent
    /// layers can use its cache only from one. Default 4.
    pub checkpoints: usize,
    /// A folder in which the prefix cache is kept too, so that it outlasts evictions and restarts. Several processes may
    /// share one. By default there is none, since it holds what can be read as the users' text.
    pub cache_dir: Option<std::path::PathBuf>,
    /// The most bytes in that folder, for all models together. Default 16 GiB.
    pub cache_disk: u64,
    /// Requests that may wait for a slot before the next gets [`Error::Busy`]. Default 512.
    pub max_queue: usize,
    /// Bytes that waiting requests may hold before the next gets [`Error::Busy`]. Default 256 MiB.
    pub max_queued_bytes: usize,
    /// [`Request::cache_reuse`](crate::Request::cache_reuse) for a request that names none. Default 0, which is off.
    pub cache_reuse: usize,
    /// How long a stream whose reader has fallen far behind keeps its slot. Default 60 seconds.
    pub stall_timeout: Duration,
    /// Download nothing, and take a hub repository from its cache.
    pub offline: bool,
    /// Is called with the progress of downloads.
    pub progress: Progress,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            window: None,
            default_window: None,
            parallel: 4,
            batch_size: 512,
            threads: None,
            quant: None,
            quantized_copies: crate::files::home().map(|home| home.join("quantized")),
            mmap: None,
            packed_copies: crate::files::home().map(|home| home.join("packed")),
            projector: None,
            text_only: false,
            image_min_tokens: None,
            image_max_tokens: None,
            loras: Vec::new(),
            speculation: Speculation::Off,
            draft_max: 15,
            chat_template: None,
            template_variables: serde_json::Map::new(),
            overrides: Default::default(),
            sampling: Sampling::default(),
            max_tokens: None,
            device: Device::default(),
            gpu_layers: None,
            cpu_moe_layers: None,
            gpu_memory: None,
            cuda_emulator: None,
            gpu_counters: Arc::default(),
            kernels: Vec::new(),
            observer: None,
            kv_memory: None,
            cache_type: CacheType::F16,
            checkpoints: 4,
            cache_dir: None,
            cache_disk: 16 << 30,
            max_queue: 512,
            max_queued_bytes: 256 << 20,
            cache_reuse: 0,
            stall_timeout: Duration::from_secs(60),
            offline: false,
            progress: Progress::default(),
        }
    }
}

impl Options {
    pub(crate) fn is_for_gpu(&self) -> bool {
        matches!(self.device, Device::Cuda(_))
    }

    pub(crate) fn maps_weights(&self) -> bool {
        self.mmap == Some(true)
    }

    /// An observer of tensors wants every node's output, and fusion would leave some out.
    pub(crate) fn fuses(&self) -> bool {
        !self.observer.as_ref().is_some_and(|observer| observer.tensors)
    }

    /// The upper bounds are far beyond any use, and keep the plan's sums from overflowing.
    pub(crate) fn validate(&self) -> Result<()> {
        if let Some(Lora { path, scale }) = self.loras.iter().find(|lora| !lora.scale.is_finite()) {
            return Err(Error::Invalid(format!("the scale of {} is {scale}, but must be finite.", path.display())));
        }
        check_count("the window", self.window.or(self.default_window), 1 << 30)?;
        check_count("the number of parallel streams", Some(self.parallel), 1 << 12)?;
        check_count("the batch size", Some(self.batch_size), 1 << 20)?;
        check_count("the number of threads", self.threads, 1 << 10)
    }
}

fn check_count(name: &str, value: Option<usize>, max: usize) -> Result<()> {
    match value {
        Some(value) if !(1..=max).contains(&value) => {
            Err(Error::Invalid(format!("{name} is {value}, but must be from 1 to {max}.")))
        }
        _ => Ok(()),
    }
}

/// Where the drafts of speculative decoding come from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// No tokens are drafted.
    Off,
    /// Prompt lookup: from what followed an earlier occurrence of the last tokens. It pays where an answer repeats its
    /// prompt.
    Ngram,
    /// From a smaller model of the same family, named as for [`Model::load`](crate::Model::load). It may also name an MTP
    /// head that is published apart from its model, such as Gemma 4's assistant.
    Model(String),
    /// Where there is batch invariance, so that it changes no bit: in each step, the more promising of
    /// [`Speculation::Ngram`] and [`Speculation::Mtp`]. Otherwise none. The `tallow` command has this by default.
    Auto,
    /// From the head for multi-token prediction that the model's own files have. Without one it is [`Speculation::Auto`].
    Mtp,
}

/// How the KV cache stores keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheType {
    /// Half-precision floats: `f16`.
    F16,
    /// 8-bit integers, with a scale for each token and head: `q8_0`. It takes little more than half the memory, and
    /// attention runs on integer dot products. Candle's kernels lack it, so with those the cache stays f16.
    Q8_0,
}

impl fmt::Display for CacheType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            CacheType::F16 => f.pad("f16"),
            CacheType::Q8_0 => f.pad("q8_0"),
        }
    }
}

/// A LoRA adapter.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lora {
    /// A PEFT folder or a GGUF file.
    pub path: std::path::PathBuf,
    /// Multiplies what it adds. 1 is as it was trained.
    pub scale: f32,
}

impl Lora {
    /// An adapter at this scale.
    pub fn new(path: impl Into<std::path::PathBuf>, scale: f32) -> Lora {
        Lora { path: path.into(), scale }
    }
}

/// Where a model runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Tallow's own CPU kernels: `cpu`.
    Cpu,
    /// Candle's CPU backend: `candle-cpu`. Slower, and its bits may depend on the batch.
    CandleCpu,
    /// The NVIDIA GPU with this index: `cuda` or `cuda:N`. It needs the `cuda` feature. Some of a model may stay on
    /// the CPU: see [`Options::gpu_layers`].
    Cuda(usize),
}

impl Default for Device {
    fn default() -> Device {
        if cfg!(feature = "cuda") { Device::Cuda(0) } else { Device::Cpu }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Cpu => f.pad("cpu"),
            Device::CandleCpu => f.pad("candle-cpu"),
            Device::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Device> {
        match name {
            "cpu" => Ok(Device::Cpu),
            "candle-cpu" => Ok(Device::CandleCpu),
            "cuda" => Ok(Device::Cuda(0)),
            _ => match name.strip_prefix("cuda:").map(str::parse) {
                Some(Ok(ordinal)) => Ok(Device::Cuda(ordinal)),
                _ => Err(Error::Invalid(format!(
                    "there is no device {name:?}. Choose from cpu, candle-cpu, cuda and cuda:N."
                ))),
            },
        }
    }
}

type Listener = dyn Fn(Download) + Send + Sync;

/// A listener to downloads. The default one does nothing.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<Listener>>);

impl Progress {
    /// Calls `listener` on the loading thread as each file's bytes arrive.
    pub fn new(listener: impl Fn(Download) + Send + Sync + 'static) -> Progress {
        Progress(Some(Arc::new(listener)))
    }

    pub(crate) fn report(&self, download: Download) {
        if let Some(listener) = &self.0 {
            listener(download);
        }
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}
