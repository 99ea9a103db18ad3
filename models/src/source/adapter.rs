//! A LoRA adapter: a PEFT folder, or a GGUF file.

use std::path::{Path, PathBuf};

use super::{Metadata, Source, Tensors, Value, safetensors};
use crate::error::{Error, Result};

const SETTINGS: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

/// PEFT's settings that change what an adapter computes, and that Tallow lacks.
const UNSUPPORTED: [&str; 6] =
    ["use_dora", "fan_in_fan_out", "lora_bias", "use_qalora", "alpha_pattern", "alora_invocation_tokens"];

/// The scale that is multiplied into the weights of an adapter which is loaded at `strength`. It is never 0, since no
/// request could then turn the adapter on.
pub fn scale_in_weights(strength: f32) -> f32 {
    if strength == 0.0 { 1.0 } else { strength }
}

/// An adapter's pairs of matrices. A module's output gains `scale × B · A · x`.
#[derive(Clone, Debug)]
pub struct Adapter {
    pub(crate) path: PathBuf,
    pub(crate) is_gguf: bool,
    /// The architecture that a GGUF file says it is for.
    pub(crate) architecture: Option<String>,
    /// What its tensors' names begin with, once they have been added to the model's.
    pub(crate) prefix: String,
    /// Which of a stream's gains is this adapter's.
    pub index: usize,
    /// The scale that the user gave it.
    pub(crate) strength: f32,
    alpha: Option<f32>,
    /// Whether this is rank-stabilized LoRA, which divides `alpha` by the root of the rank and not by the rank.
    use_rslora: bool,
    pub(crate) tensors: Tensors,
}

impl Adapter {
    /// Reads an adapter's header. `serial` tells it from all others that its model has ever had, while `index` may be that
    /// of one which was dropped.
    pub fn read(path: &Path, strength: f32, index: usize, serial: usize) -> Result<Adapter> {
        let folder = if path.ends_with(WEIGHTS) { path.parent().unwrap_or(path) } else { path };
        let mut adapter = Adapter {
            path: path.to_owned(),
            is_gguf: folder == path && !path.is_dir(),
            architecture: None,
            prefix: format!("adapter {serial}: "),
            index,
            strength,
            alpha: None,
            use_rslora: false,
            tensors: Tensors::default(),
        };
        let adapter_tensors = if adapter.is_gguf { adapter.read_gguf()? } else { adapter.read_peft(folder)? };
        adapter.tensors = adapter_tensors.renamed(|name| format!("{}{name}", adapter.prefix));
        Ok(adapter)
    }

    /// If a weight of a graph is this adapter's, the name that it has in the adapter's file.
    pub fn own_name<'a>(&self, weight: &'a str) -> Option<&'a str> {
        weight.strip_prefix(&self.prefix)
    }

    /// Takes the settings from a GGUF file, and returns its tensors.
    fn read_gguf(&mut self) -> Result<Tensors> {
        let source = Source::open(&self.path)?;
        let is_lora = |settings: &&Metadata| matches!(settings.get("adapter.type"), Ok(Some("lora")));
        let settings = source.gguf().filter(is_lora).ok_or_else(|| self.not_lora())?;
        self.architecture = settings.get::<&str>("general.architecture")?.map(str::to_owned);
        self.alpha = settings.get("adapter.lora.alpha")?.filter(|&alpha: &f32| alpha != 0.0);
        source.tensors()
    }

    /// Takes the settings from a PEFT folder, and returns its tensors.
    fn read_peft(&mut self, folder: &Path) -> Result<Tensors> {
        const WAY_OUT: &str = "Merge the adapter into its model.";
        let settings = Metadata::read_json(&folder.join(SETTINGS))?;
        if settings.get("peft_type")? != Some("LORA") {
            return Err(self.not_lora());
        }
        for key in settings.keys() {
            // An object counts as set only through its members, which have keys of their own.
            let is_set = !matches!(settings.value(key), Some(Value::Null | Value::Bool(false) | Value::Other));
            if is_set && UNSUPPORTED.iter().any(|name| key.starts_with(name)) {
                let outer_key = key.split('.').next().unwrap_or(key);
                return Err(Error::unsupported(&self.path, outer_key, WAY_OUT));
            }
        }
        self.alpha = Some(settings.require("lora_alpha")?);
        self.use_rslora = settings.get("use_rslora")? == Some(true);

        let tensors = safetensors::file(&folder.join(WEIGHTS))?;
        let tensors = tensors.renamed(|name| name.trim_start_matches("base_model.model.").to_owned());
        let (text, vision) = tensors.normalized()?.split_text_and_vision();
        if vision.names().next().is_some() {
            return Err(Error::unsupported(&self.path, "adapting a vision encoder", WAY_OUT));
        }
        Ok(text)
    }

    fn not_lora(&self) -> Error {
        let path = self.path.display();
        Error::Unsupported(format!("{path} is not a LoRA adapter. Give a PEFT folder or a GGUF adapter."))
    }

    /// The names of A and B for a module.
    pub(crate) fn names(&self, module: &str) -> [String; 2] {
        let parts = if self.is_gguf { ["weight.lora_a", "weight.lora_b"] } else { ["lora_A.weight", "lora_B.weight"] };
        parts.map(|part| format!("{}{module}.{part}", self.prefix))
    }

    /// What the adapter's own settings multiply its output by.
    pub(crate) fn own_scale(&self, rank: usize) -> f32 {
        let rank = if self.use_rslora { (rank as f32).sqrt() } else { rank as f32 };
        self.alpha.map_or(1.0, |alpha| alpha / rank)
    }

    pub(crate) fn mismatch(&self, cause: impl std::fmt::Display) -> Error {
        Error::Corrupt(format!(
            "{} is an adapter for another model: {cause}. Use it with its own.",
            self.path.display()
        ))
    }
}
