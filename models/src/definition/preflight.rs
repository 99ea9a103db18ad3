//! What can be checked of a model before its weights are downloaded.

use std::path::Path;

use super::{Embedding, Settings};
use crate::arch;
use crate::blocks::{BuildRecord, Builder, Config};
use crate::error::{Error, Result};
use crate::source::{Metadata, Source, Tensors};
use crate::text::Text;

/// Fails if a folder's settings or tokenizer are such that it could not be loaded.
pub(crate) fn check_folder(folder: &Path) -> Result<()> {
    let source = Source::open(folder)?;
    let settings = Settings::read(&source)?;
    let config = settings.config()?;
    check_settings(config)?;
    only_if_unsupported(Embedding::read(&source, config, &mut Tensors::default()))?;
    Text::load(&source, None).map(drop)
}

/// Fails if the first settings of a GGUF file name something that Tallow does not run.
pub(crate) fn check_leading_settings(settings: &Metadata) -> Result<()> {
    let Ok(config) = Config::new(settings, true) else { return Ok(()) };
    // Such a file is no model, but may be wanted beside one.
    if arch::heads::is_gemma4_drafter(config) {
        return Ok(());
    }
    only_if_unsupported(check_settings(config))
}

/// Builds the graph as far as its first tensor. An architecture reads all its settings before that.
fn check_settings(config: Config) -> Result<()> {
    let build = arch::find(config)?;
    if arch::heads::is_gemma4_drafter(config) {
        return Ok(());
    }
    let path = config.metadata.path();
    only_if_unsupported(build(Builder::new(config, path, &Tensors::default(), None, &mut BuildRecord::default())))
}

/// Any other error may come from the weights not being there yet.
fn only_if_unsupported<T>(result: Result<T>) -> Result<()> {
    match result {
        Err(error @ Error::Unsupported(_)) => Err(error),
        _ => Ok(()),
    }
}
