//! A model's hyperparameters, read alike from a GGUF header and from `config.json`.

use std::fmt::Display;

use crate::error::{Error, Result, quoted};
use crate::source::{FromValue, Metadata, Value};

/// Bounds every size, so that a product of two cannot overflow, and a list that long is no burden.
const MAX_SIZE: usize = 1 << 24;

/// What GGUF and transformers call one setting or tensor, in that order.
#[derive(Clone, Copy)]
pub(crate) struct Name(pub &'static str, pub &'static str);

impl Name {
    /// For a setting or tensor that is only ever looked for in GGUF.
    pub const fn gguf_only(name: &'static str) -> Self {
        Self(name, "")
    }

    /// For a setting or tensor that is only ever looked for in transformers' files.
    pub const fn transformers_only(name: &'static str) -> Self {
        Self("", name)
    }

    pub const fn gguf(self) -> &'static str {
        self.0
    }

    pub const fn transformers(self) -> &'static str {
        self.1
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Config<'a> {
    pub metadata: &'a Metadata,
    /// GGUF's `general.architecture`, which begins its keys, or transformers' `model_type`.
    pub architecture: &'a str,
    pub is_gguf: bool,
}

impl<'a> Config<'a> {
    pub fn new(metadata: &'a Metadata, is_gguf: bool) -> Result<Config<'a>> {
        let architecture = metadata.require(if is_gguf { "general.architecture" } else { "model_type" })?;
        Ok(Config { metadata, architecture, is_gguf })
    }

    /// The setting's full key in this model's files.
    pub fn key(&self, name: Name) -> String {
        if self.is_gguf { format!("{}.{}", self.architecture, name.gguf()) } else { name.transformers().to_owned() }
    }

    pub fn get<T: FromValue<'a>>(&self, name: Name) -> Result<Option<T>> {
        self.metadata.get(&self.key(name))
    }

    /// A count or width. `default` is the value that the file's format defines for a missing key, if it has one.
    pub fn size(&self, name: Name, default: Option<usize>) -> Result<usize> {
        self.size_at(&self.key(name), default)
    }

    /// Like [`Config::size`], for a full key.
    pub fn size_at(&self, key: &str, default: Option<usize>) -> Result<usize> {
        self.checked(key, default, |size| (1..=MAX_SIZE).contains(size))
    }

    /// A size in one layer. GGUF has either one value for all layers, or a list with a value for each.
    pub fn size_in_layer(&self, name: Name, layer: usize, default: Option<usize>) -> Result<usize> {
        let Some(Value::Integers(sizes)) = self.metadata.value(&self.key(name)) else {
            return self.size(name, default);
        };
        let size = sizes.get(layer).and_then(|&size| size.try_into().ok()).filter(|size| (1..=MAX_SIZE).contains(size));
        size.ok_or_else(|| self.corrupt(format_args!("{} has no size for layer {layer}", self.key(name))))
    }

    /// For each layer, whether it is of `layer_type` and not of `full_attention`. The setting `layer_types` decides,
    /// or `fallback` where the files have no such list.
    pub fn layers_of_type(
        &self,
        layer_type: &str,
        layers: usize,
        fallback: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        let Some(types) = self.metadata.get::<&[String]>("layer_types")? else {
            return Ok((0..layers).map(fallback).collect());
        };
        if types.len() != layers {
            return Err(self.corrupt(format_args!("layer_types lists {} of {layers} layers", types.len())));
        }
        if let Some(other) = types.iter().find(|listed| *listed != layer_type && *listed != "full_attention") {
            return Err(self.unsupported(format_args!("layers of type {}", quoted(other)), "Use another model."));
        }
        Ok(types.iter().map(|listed| listed == layer_type).collect())
    }

    /// Fails if a setting is there, and is none of the `supported` words.
    pub fn check_choice(&self, name: Name, supported: &[&str]) -> Result<()> {
        match self.get::<&str>(name)? {
            Some(found) if !supported.contains(&found) => {
                let what = format_args!("{} {}", self.key(name), quoted(found));
                Err(self.unsupported(what, format_args!("It runs {}.", supported.join(" and "))))
            }
            _ => Ok(()),
        }
    }

    /// A number above zero.
    pub fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        self.checked(key, default, |&number| number > 0.0)
    }

    fn checked<T>(&self, key: &str, default: Option<T>, valid: impl Fn(&T) -> bool) -> Result<T>
    where
        T: FromValue<'a> + Display,
    {
        let value = match self.metadata.get(key)?.or(default) {
            Some(value) => value,
            None => self.metadata.require(key)?,
        };
        if valid(&value) { Ok(value) } else { Err(self.corrupt(format_args!("{key} cannot be {value}"))) }
    }

    pub fn corrupt(&self, cause: impl Display) -> Error {
        Error::corrupt(self.metadata.path(), cause)
    }

    pub fn unsupported(&self, what: impl Display, way_out: impl Display) -> Error {
        Error::unsupported(self.metadata.path(), what, way_out)
    }
}
