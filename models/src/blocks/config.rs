//! A model's hyperparameters, read alike from a GGUF header and from `config.json`.

use std::fmt::Display;

use crate::error::{Error, Result, quoted};
use crate::source::{FromValue, Metadata, Value};

/// Bounds every size, so that a product of two cannot overflow, and a list that long is no burden.
const MAX_SIZE: usize = 1 << 24;

/// What GGUF and transformers call one setting or tensor, in that order.
#[derive(Clone, Copy)]
pub(crate) struct Name(pub &'static str, pub &'static str);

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

    pub fn key(&self, name: Name) -> String {
        if self.is_gguf { format!("{}.{}", self.architecture, name.0) } else { name.1.to_owned() }
    }

    pub fn get<T: FromValue<'a>>(&self, name: Name) -> Result<Option<T>> {
        self.metadata.get(&self.key(name))
    }

    /// A count or width. `absent` is the value that the file's format defines for a missing key, if it has one.
    pub fn size(&self, name: Name, absent: Option<usize>) -> Result<usize> {
        self.checked(&self.key(name), absent, |size| (1..=MAX_SIZE).contains(size))
    }

    /// A size of one layer. GGUF has one for all, or a list.
    pub fn size_in(&self, name: Name, layer: usize, absent: Option<usize>) -> Result<usize> {
        let Some(Value::Integers(sizes)) = self.metadata.value(&self.key(name)) else { return self.size(name, absent) };
        let size = sizes.get(layer).and_then(|&size| size.try_into().ok()).filter(|size| (1..=MAX_SIZE).contains(size));
        size.ok_or_else(|| self.corrupt(format_args!("{} has no size for layer {layer}", self.key(name))))
    }

    /// For each layer, whether it is of a `kind`: as `layer_types` says, or else as `unlisted` does.
    pub fn layers_of(&self, kind: &str, layers: usize, unlisted: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let Some(kinds) = self.metadata.get::<&[String]>("layer_types")? else {
            return Ok((0..layers).map(unlisted).collect());
        };
        if kinds.len() != layers {
            return Err(self.corrupt(format_args!("layer_types lists {} of {layers} layers", kinds.len())));
        } else if let Some(other) = kinds.iter().find(|own| ![kind, "full_attention"].contains(&own.as_str())) {
            return Err(self.unsupported(format_args!("layers of type {}", quoted(other)), "Use another model."));
        }
        Ok(kinds.iter().map(|own| own == kind).collect())
    }

    /// A number above zero.
    pub fn positive(&self, key: &str, absent: Option<f32>) -> Result<f32> {
        self.checked(key, absent, |&number| number > 0.0)
    }

    fn checked<T>(&self, key: &str, absent: Option<T>, valid: impl Fn(&T) -> bool) -> Result<T>
    where
        T: FromValue<'a> + Display,
    {
        let value = self.metadata.get(key)?.or(absent).map_or_else(|| self.metadata.require(key), Ok)?;
        if valid(&value) { Ok(value) } else { Err(self.corrupt(format_args!("{key} cannot be {value}"))) }
    }

    pub fn corrupt(&self, cause: impl Display) -> Error {
        Error::corrupt(self.metadata.path(), cause)
    }

    pub fn unsupported(&self, what: impl Display, way_out: impl Display) -> Error {
        Error::unsupported(self.metadata.path(), what, way_out)
    }
}
