//! Writing a model as GGUF.

use std::path::{Path, PathBuf};

use tallow_models::source::Source;

use crate::memory::host;
use crate::{Options, Quant, Result};

/// Writes a transformers folder or hub repository as standard GGUF, whole or not at all, and its vision projector
/// beside it as `mmproj-NAME`. Returns the files.
///
/// Of `options`, it reads `quant`, `threads` and `progress`. `written` is called with a file's path, the bytes written
/// so far, and the file's total bytes.
pub fn convert(
    model: &str,
    out: impl AsRef<Path>,
    options: &Options,
    written: impl Fn(&Path, u64, u64),
) -> Result<Vec<PathBuf>> {
    let location = super::find(model, options)?;
    let quant = options.quant.or(location.quant).unwrap_or(Quant::Q8_0);
    let source = Source::open(&location.path)?;
    host::with_thread_pool(options, |pool| {
        Ok(tallow_models::convert::convert(&source, quant, out.as_ref(), pool, &written)?)
    })
}
