//! Where Tallow keeps its own files, and how it writes them.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tallow_models::pending::{PendingFile, Readers};

/// A path from the environment, unless it is empty.
pub(crate) fn path_from_env(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The folder in which Tallow keeps its own files.
pub(crate) fn home() -> Option<PathBuf> {
    path_from_env("TALLOW_HOME").or_else(|| Some(std::env::home_dir()?.join(".tallow")))
}

/// Writes a file atomically: after an error, it is as it was. Only its owner can read it.
pub(crate) fn write_whole<'a>(path: &Path, parts: impl IntoIterator<Item = &'a [u8]>) -> io::Result<()> {
    let pending = PendingFile::create(path, Readers::Owner)?;
    for part in parts {
        pending.file().write_all(part)?;
    }
    pending.commit()
}
