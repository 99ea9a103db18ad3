//! From what the user typed to files on this machine.

use std::path::{Path, PathBuf};

use crate::Quant;
use crate::error::{Error, Result};

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Download<'a> {
    /// Its name in the repository.
    pub file: &'a str,
    /// Bytes on disk, those of an earlier attempt included.
    pub done: u64,
    /// Bytes in the whole file.
    pub total: u64,
}

/// Where a model is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// What to give [`super::Source::open`].
    pub path: PathBuf,
    /// What `owner/name:quant` asked for, if the repository holds safetensors, which are quantized on load.
    pub quant: Option<Quant>,
}

/// Finds a GGUF file or transformers folder.
pub fn locate(model: &str, _progress: &dyn Fn(Download)) -> Result<Location> {
    let path = Path::new(model);
    path.metadata().map_err(|cause| Error::io(path, cause))?;
    Ok(Location { path: path.to_owned(), quant: None })
}
