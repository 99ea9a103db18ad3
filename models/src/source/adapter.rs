//! A LoRA adapter: a PEFT folder, or a GGUF file.

use std::path::{Path, PathBuf};

use super::{Metadata, Source, Tensors, Value, safetensors};
use crate::error::{Error, Result};

const SETTINGS: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

/// PEFT's settings that change what an adapter computes, and that Tallow lacks.
const UNSUPPORTED: [&str; 6] =
    ["use_dora", "fan_in_fan_out", "lora_bias", "use_qalora", "alpha_pattern", "alora_invocation_tokens"];

/// An adapter's pairs of matrices. A module's output gains `scale × B · A · x`.
pub(crate) struct Adapter {
    pub path: PathBuf,
    pub is_gguf: bool,
    /// The architecture that a GGUF file says it is for.
    pub architecture: Option<String>,
    /// Begins its tensors' names among the model's.
    pub prefix: String,
    strength: f32,
    alpha: Option<f32>,
    /// Whether `alpha` is divided by the root of the rank, rather than the rank.
    stabilized: bool,
}

impl Adapter {
    /// Reads the adapter that is number `index` of a model, and adds its tensors to `tensors`.
    pub fn read(path: &Path, strength: f32, index: usize, tensors: &mut Tensors) -> Result<Adapter> {
        let folder = if path.ends_with(WEIGHTS) { path.parent().unwrap_or(path) } else { path };
        let mut adapter = Adapter {
            path: path.to_owned(),
            is_gguf: folder == path && !path.is_dir(),
            architecture: None,
            prefix: format!("adapter {index}: "),
            strength,
            alpha: None,
            stabilized: false,
        };
        let foreign = || {
            Error::Unsupported(format!(
                "{} is not a LoRA adapter. Give a PEFT folder or a GGUF adapter.",
                path.display()
            ))
        };
        let own = if adapter.is_gguf {
            let source = Source::open(path)?;
            let settings = source
                .gguf()
                .filter(|settings| matches!(settings.get("adapter.type"), Ok(Some("lora"))))
                .ok_or_else(foreign)?;
            adapter.architecture = settings.get::<&str>("general.architecture")?.map(str::to_owned);
            adapter.alpha = settings.get("adapter.lora.alpha")?.filter(|&alpha: &f32| alpha != 0.0);
            source.tensors()?
        } else {
            let settings = Metadata::read_json(&folder.join(SETTINGS))?;
            if settings.get("peft_type")? != Some("LORA") {
                return Err(foreign());
            }
            // An empty object has no keys of its own.
            let is_set =
                |key: &&str| !matches!(settings.value(key), Some(Value::Null | Value::Bool(false) | Value::Other));
            if let Some(key) =
                settings.keys().filter(is_set).find(|key| UNSUPPORTED.iter().any(|name| key.starts_with(name)))
            {
                return Err(Error::unsupported(
                    path,
                    key.split('.').next().unwrap_or(key),
                    "Merge the adapter into its model.",
                ));
            }
            (adapter.alpha, adapter.stabilized) =
                (Some(settings.require("lora_alpha")?), settings.get("use_rslora")? == Some(true));
            let (own, vision) = safetensors::file(&folder.join(WEIGHTS))?
                .renamed(|name| name.trim_start_matches("base_model.model.").to_owned())
                .regular()?
                .split();
            if vision.names().next().is_some() {
                return Err(Error::unsupported(path, "adapting a vision encoder", "Merge the adapter into its model."));
            }
            own
        };
        tensors.extend(own.renamed(|name| format!("{}{name}", adapter.prefix)));
        Ok(adapter)
    }

    /// The names of A and B for a module.
    pub fn names(&self, module: &str) -> [String; 2] {
        let parts = if self.is_gguf { ["weight.lora_a", "weight.lora_b"] } else { ["lora_A.weight", "lora_B.weight"] };
        parts.map(|part| format!("{}{module}.{part}", self.prefix))
    }

    pub fn scale(&self, rank: usize) -> f32 {
        let rank = if self.stabilized { (rank as f32).sqrt() } else { rank as f32 };
        self.strength * self.alpha.map_or(1.0, |alpha| alpha / rank)
    }

    pub fn mismatch(&self, cause: impl std::fmt::Display) -> Error {
        Error::Corrupt(format!(
            "{} is an adapter for another model: {cause}. Use it with its own.",
            self.path.display()
        ))
    }
}
