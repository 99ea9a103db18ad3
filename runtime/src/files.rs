//! Where Tallow keeps its own files, how it writes them, and how it shows their sizes.

use std::fmt;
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

/// Displays a number of bytes in binary units, such as `1.5 GiB`.
pub(crate) struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.max(1).ilog2() / 10).min(4) {
            0 => write!(f, "{} B", self.0),
            power => {
                let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
                write!(f, "{:.1} {unit}", self.0 as f64 / (1u64 << (10 * power)) as f64)
            }
        }
    }
}
