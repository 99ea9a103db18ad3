//! Why a model cannot be used. Every message names the thing, the cause and the way out.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model cannot be found, read or used. Each text is a whole message.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model, or one of its files, does not exist.
    #[error("{0}")]
    NotFound(String),
    /// The files are sound, but use something that Tallow cannot run.
    #[error("{0}")]
    Unsupported(String),
    /// A file is cut short, damaged, or not what it should be.
    #[error("{0}")]
    Corrupt(String),
    /// The hub could not be reached, refused, or sent the wrong bytes.
    #[error("{0}")]
    Download(String),
    /// The chat template is missing or broken, or it refused a conversation.
    #[error("{0}")]
    Template(String),
    /// An image cannot be read, or has no place in its prompt.
    #[error("{0}")]
    Image(String),
    /// The system refused to read or write a file.
    #[error("cannot use {}: {cause}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

impl Error {
    /// `{path} is corrupt: {cause}. Download it again.`
    pub fn corrupt(path: &Path, cause: impl Display) -> Error {
        Error::Corrupt(format!("{} is corrupt: {cause}. Download it again.", path.display()))
    }

    /// `{path} uses {what}, which Tallow does not support. {way_out}`
    pub fn unsupported(path: &Path, what: impl Display, way_out: impl Display) -> Error {
        Error::Unsupported(format!("{} uses {what}, which Tallow does not support. {way_out}", path.display()))
    }

    /// A failed operation on `path`. A missing file becomes [`Error::NotFound`].
    pub fn io(path: &Path, cause: io::Error) -> Error {
        match cause.kind() {
            io::ErrorKind::NotFound => Error::NotFound(format!(
                "{} does not exist. Check the path, or download the model again.",
                path.display()
            )),
            _ => Error::Io { path: path.to_owned(), cause },
        }
    }

    pub(crate) fn cut_short(path: &Path, cause: impl Display) -> Error {
        Error::Corrupt(format!("{} is cut short: {cause}. Download it again.", path.display()))
    }
}

/// A file's or server's text, made safe and short enough for a one-line message.
pub(crate) fn quoted(text: &str) -> String {
    const SHOWN: usize = 120;
    let shown: String = text.chars().take(SHOWN).collect();
    format!("{shown:?}{}", if shown.len() < text.len() { "…" } else { "" })
}

/// Writes a number with thousands separators: `1234567` becomes `1,234,567`.
pub(crate) fn grouped(number: impl Into<u128>) -> String {
    let digits = number.into().to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}
