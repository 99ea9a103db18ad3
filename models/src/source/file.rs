//! Reading a model's files. Weights are read by position and never mapped, so a file that shrinks gives an error
//! instead of SIGBUS, and its pages do not count against the process.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::error::{Error, Result, grouped};

/// The limit on a text file. It is far above the largest tokenizer, and far below a weight file given by mistake.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// An open regular file, and how it looked when it was opened.
#[derive(Debug)]
pub(crate) struct OpenFile {
    pub path: PathBuf,
    pub file: File,
    opened: fs::Metadata,
}

impl OpenFile {
    pub fn open(path: &Path) -> Result<OpenFile> {
        let failed = |cause| Error::io(path, cause);
        // Opening a pipe would wait for a writer.
        if !fs::metadata(path).map_err(failed)?.is_file() {
            return Err(Error::Corrupt(format!("{} is not a regular file. Check the path.", path.display())));
        }
        let file = File::open(path).map_err(failed)?;
        Ok(OpenFile { path: path.to_owned(), opened: file.metadata().map_err(failed)?, file })
    }

    pub fn len(&self) -> u64 {
        self.opened.len()
    }

    pub fn modified(&self) -> Option<std::time::SystemTime> {
        self.opened.modified().ok()
    }

    /// Text that differs once the file has been written to or replaced, even by one with the same size and date.
    pub fn stamp(&self) -> String {
        #[cfg(unix)]
        let changed = {
            use std::os::unix::fs::MetadataExt;
            [self.opened.ctime(), self.opened.ctime_nsec()]
        };
        #[cfg(not(unix))]
        let changed = self.opened.created().ok();
        format!("{:?} {} {:?} {changed:?}", self.path.canonicalize().ok(), self.len(), self.modified())
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        read_exact_at(&self.file, offset, out).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => {
                let end = u128::from(offset) + out.len() as u128;
                Error::cut_short(&self.path, format_args!("it ends before byte {}", grouped(end)))
            }
            _ => Error::io(&self.path, cause),
        })
    }

    /// Enough of the file's start to tell its kind.
    pub fn start(&self) -> Result<Vec<u8>> {
        let mut start = vec![0; self.len().min(64) as usize];
        self.read_at(0, &mut start)?;
        Ok(start)
    }

    /// Fails if the file was written to after it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        let now = self.file.metadata().map_err(|cause| Error::io(&self.path, cause))?;
        if now.len() == self.len() && now.modified().ok() == self.modified() {
            return Ok(());
        }
        Err(Error::Corrupt(format!("{} changed after the model was loaded. Load it again.", self.path.display())))
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < out.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut out[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => done += read,
        }
    }
    Ok(())
}

/// The error for a file that is not `expected`, if its start shows what it is instead.
pub(crate) fn recognize(path: &Path, start: &[u8], expected: &str) -> Option<Error> {
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start().to_ascii_lowercase();
    let (what, way_out) = if start.is_empty() {
        ("empty", "Download it again.")
    } else if text.starts_with(b"version https://git-lfs") {
        ("a Git LFS pointer", "Run `git lfs pull` in its repository.")
    } else if text.starts_with(b"<!doctype") || text.starts_with(b"<html") {
        ("a web page", "Download the file itself: on the hub, its address has /resolve/ in place of /blob/.")
    } else if start.starts_with(b"PK\x03\x04") {
        ("a zip archive or PyTorch checkpoint", "Use the model's GGUF or safetensors files.")
    } else if [b"lmgg", b"fmgg", b"tjgg"].iter().any(|magic| start.starts_with(*magic)) {
        ("in the old GGML format", "Use a GGUF file of the model.")
    } else {
        return None;
    };
    Some(Error::Corrupt(format!("{} is {what}, not {expected}. {way_out}", path.display())))
}

/// Reads UTF-8 text. It drops a byte order mark, and turns CRLF into LF.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| Error::io(path, cause))? as u64 > MAX_TEXT_BYTES {
        return Err(Error::Corrupt(format!("{} is too large for a text file. Check the path.", path.display())));
    }
    let mut text = String::from_utf8(bytes).map_err(|error| {
        let at = grouped(error.utf8_error().valid_up_to() as u64);
        Error::Corrupt(format!("{} is not UTF-8 text, at byte {at}. Save it as UTF-8.", path.display()))
    })?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n") } else { text })
}

/// Reads a JSON file through [`read_text`].
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    serde_json::from_str(&text).map_err(|cause| {
        let start = &text.as_bytes()[..text.len().min(64)];
        recognize(path, start, "JSON")
            .unwrap_or_else(|| if cause.is_eof() { Error::cut_short(path, cause) } else { Error::corrupt(path, cause) })
    })
}
