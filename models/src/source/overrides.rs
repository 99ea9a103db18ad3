//! Settings that the user gives in place of those in a model's files, as with llama.cpp's `--override-kv`.

use std::str::FromStr;

use super::{Metadata, Value};
use crate::Pooling;
use crate::text::built_in_template;

/// What is to differ from a model's files. By default nothing does.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides {
    /// Keys of a GGUF header, or of a `config.json`.
    pub settings: Vec<Setting>,
    /// The RoPE of the layers with full attention.
    pub rope: RopeOverrides,
    /// With this, even a model that generates is run to embed.
    pub pooling: Option<Pooling>,
    /// Ollama's name for the code that renders the model's chats. It chooses a built-in template for a file that has none.
    pub renderer: Option<String>,
}

/// One key and its value, written as `KEY=TYPE:VALUE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    key: String,
    value: Value,
}

impl FromStr for Setting {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Setting, Self::Err> {
        let parse = || {
            let (key, typed) = text.split_once('=')?;
            let value = match typed.split_once(':')? {
                ("int", number) => Value::Integer(number.parse().ok()?),
                ("float", number) => Value::Float(number.parse().ok()?),
                ("bool", flag) => Value::Bool(flag.parse().ok()?),
                ("str", text) => Value::Text(text.to_owned()),
                _ => return None,
            };
            Some(Setting { key: key.to_owned(), value })
        };
        parse()
            .ok_or("write KEY=TYPE:VALUE with a type of int, float, bool or str, as in llama.context_length=int:8192")
    }
}

/// llama.cpp's `--rope-*` and `--yarn-*` flags.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct RopeOverrides {
    /// `none`, `linear` or `yarn`.
    pub scaling: Option<String>,
    pub base: Option<f32>,
    pub factor: Option<f32>,
    pub original_context: Option<usize>,
    /// Multiplies the factor that YaRN gives attention.
    pub attention_factor: Option<f32>,
    pub beta_fast: Option<f32>,
    pub beta_slow: Option<f32>,
}

/// Where one kind of file keeps those.
struct RopeKeys {
    scaling: String,
    base: String,
    factor: String,
    original_context: String,
    beta_fast: String,
    beta_slow: String,
    context: String,
}

impl Overrides {
    /// Gives a GGUF file that has no chat template the built-in one for its renderer.
    pub(super) fn fill_in_template(&self, header: &mut Metadata) {
        let Some(renderer) = self.renderer.as_deref() else { return };
        // Of Gemma 4's two formats, the small models have the first. Only they have embeddings for each layer.
        let is_small = header.get("gemma4.embedding_length_per_layer_input").ok().flatten() > Some(0usize);
        let name = match renderer {
            "gemma4" if is_small => "gemma4-small",
            "gemma4" => "gemma4-large",
            name => name,
        };
        if let Some(template) = built_in_template(name) {
            header.default_to("tokenizer.chat_template", &Value::Text(template));
        }
    }

    pub(super) fn apply_to_gguf(&self, header: &mut Metadata) {
        self.apply_settings(header);
        let architecture = header.get::<&str>("general.architecture").ok().flatten().unwrap_or_default().to_owned();
        let key = |name: &str| format!("{architecture}.{name}");
        if let Some(factor) = self.rope.attention_factor {
            header.set(&key("rope.scaling.attn_factor"), &factor.into());
        }
        let keys = RopeKeys {
            scaling: key("rope.scaling.type"),
            base: key("rope.freq_base"),
            factor: key("rope.scaling.factor"),
            original_context: key("rope.scaling.original_context_length"),
            beta_fast: key("rope.scaling.yarn_beta_fast"),
            beta_slow: key("rope.scaling.yarn_beta_slow"),
            context: key("context_length"),
        };
        self.rope.apply(header, &keys, "none");
    }

    /// `config` has the language model's settings from a `config.json`.
    pub(crate) fn apply_to_config(&self, config: &mut Metadata) {
        self.apply_settings(config);
        let has_section = |section: &&str| config.keys().any(|key| key.starts_with(&format!("{section}.")));
        let sections = ["rope_scaling", "rope_parameters.full_attention"];
        let section = sections.into_iter().find(has_section).unwrap_or("rope_parameters");
        let key = |name: &str| format!("{section}.{name}");
        if let Some(kind) = config.value(&key("type")).cloned() {
            config.default_to(&key("rope_type"), &kind);
        }
        let keys = RopeKeys {
            scaling: key("rope_type"),
            base: key("rope_theta"),
            factor: key("factor"),
            original_context: key("original_max_position_embeddings"),
            beta_fast: key("beta_fast"),
            beta_slow: key("beta_slow"),
            context: "max_position_embeddings".to_owned(),
        };
        self.rope.apply(config, &keys, "default");
        // transformers' factor replaces YaRN's own, where llama.cpp's multiplies it.
        if let (Some(multiplier), Ok(Some(factor))) = (self.rope.attention_factor, config.get::<f32>(&keys.factor)) {
            let own = 0.1 * libm::logf(factor.max(1.0)) + 1.0;
            config.set(&key("attention_factor"), &(own * multiplier).into());
        }
    }

    fn apply_settings(&self, settings: &mut Metadata) {
        for Setting { key, value } in &self.settings {
            if settings.value(key).is_none() {
                tracing::info!("{} has no setting {key:?}, so the override adds it", settings.path().display());
            }
            settings.set(key, value);
        }
    }
}

impl RopeOverrides {
    /// `unscaled` is what the file calls the kind of scaling that does nothing.
    fn apply(&self, settings: &mut Metadata, keys: &RopeKeys, unscaled: &str) {
        let numbers = [
            (&keys.base, self.base.map(Value::from)),
            (&keys.factor, self.factor.map(Value::from)),
            (&keys.original_context, self.original_context.map(Value::from)),
            (&keys.beta_fast, self.beta_fast.map(Value::from)),
            (&keys.beta_slow, self.beta_slow.map(Value::from)),
        ];
        for (key, value) in numbers {
            if let Some(value) = value {
                settings.set(key, &value);
            }
        }
        let own = settings.get::<&str>(&keys.scaling).ok().flatten().filter(|own| *own != unscaled);
        let scaling = match (self.scaling.as_deref(), self.factor) {
            (Some("none"), _) => return settings.set(&keys.scaling, &Value::Text(unscaled.into())),
            (Some(scaling), _) => scaling,
            (None, Some(_)) => own.unwrap_or("linear"),
            (None, None) => return,
        };
        settings.set(&keys.scaling, &Value::Text(scaling.into()));
        settings.default_to(&keys.factor, &Value::Float(1.0));
        let Ok(Some(context)) = settings.get::<usize>(&keys.context) else { return };
        settings.default_to(&keys.original_context, &context.into());

        // Scaling is asked for to get a longer context, so that counts as the trained one.
        if let (Ok(Some(original)), Some(factor)) = (settings.get::<usize>(&keys.original_context), self.factor) {
            settings.set(&keys.context, &context.max((original as f32 * factor) as usize).into());
        }
    }
}
