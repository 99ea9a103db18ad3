//! The files of models that were created, or pulled from a registry. They are in Tallow's home, named by their contents:
//!
//! ```text
//! blobs/sha256-HEX       a file that a record uses
//! blobs/folder-HEX/      several files under their own names, such as safetensors or GGUF shards
//! incoming/              the same, for what no record uses yet, and partial downloads
//! ```
//!
//! A file gets its name only once its digest is checked, and leaves `incoming` only when its record is written. So a
//! pull or a creation that fails adds nothing to `blobs`, and a retry finds what had arrived.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use sha2::{Digest as _, Sha256};
use tallow_models::pending::{PendingFile, Readers};
use tallow_models::source::hex;

use super::entry::hash;
use super::home::unwritable;
use crate::{Error, Result};

/// What has been in `incoming` for this long is taken for abandoned.
const MAX_INCOMING_AGE: Duration = Duration::from_secs(7 * 24 * 3600);

/// A SHA-256, written as `sha256:HEX`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Digest(String);

impl FromStr for Digest {
    type Err = Error;

    /// It is strict, since a digest becomes part of a path and of a URL.
    fn from_str(text: &str) -> Result<Digest> {
        match text.strip_prefix("sha256:").or(text.strip_prefix("sha256-")) {
            Some(digits) if digits.len() == 64 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()) => {
                Ok(Digest(digits.to_ascii_lowercase()))
            }
            _ => Err(Error::Invalid(format!("\"{text:.80}\" is no digest. Write sha256: and 64 hex digits."))),
        }
    }
}

impl Digest {
    pub(super) fn of_file(path: &Path) -> Result<Digest> {
        let mut hasher = Hasher::default();
        io::copy(&mut open(path)?, &mut hasher).map_err(|cause| unreadable(path, cause))?;
        Ok(hasher.finish())
    }

    pub(super) fn digits(&self) -> &str {
        &self.0
    }

    pub(super) fn file_name(&self) -> String {
        format!("sha256-{}", self.0)
    }
}

#[derive(Default)]
struct Hasher(Sha256);

impl Hasher {
    fn finish(self) -> Digest {
        Digest(hex(&self.0.finalize()))
    }
}

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn open(path: &Path) -> Result<impl io::Read> {
    Ok(io::BufReader::with_capacity(1 << 20, File::open(path).map_err(|cause| unreadable(path, cause))?))
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    tallow_models::Error::io(path, cause).into()
}

/// A blob that is being written. Dropping it before [`Upload::finish`] keeps nothing.
pub struct Upload {
    pending: PendingFile,
    hasher: Hasher,
    digest: Digest,
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pending.file().write_all(bytes)?;
        self.hasher.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload {
    /// Keeps the blob, if it has the digest that it was announced with.
    pub fn finish(self) -> Result<()> {
        let Upload { pending, hasher, digest: Digest(expected) } = self;
        let Digest(found) = hasher.finish();
        if found != expected {
            return Err(Error::Invalid(format!("the blob has the digest {found}, not {expected}. Send it again.")));
        }
        let path = pending.destination().to_owned();
        pending.commit().map_err(|cause| unwritable(&path, cause))
    }
}

pub(super) struct Blobs {
    pub kept: PathBuf,
    incoming: PathBuf,
}

impl Blobs {
    pub fn new(home: &Path) -> Blobs {
        Blobs { kept: home.join("blobs"), incoming: home.join("incoming") }
    }

    fn find_named(&self, name: &str) -> Option<PathBuf> {
        [&self.kept, &self.incoming].into_iter().map(|folder| folder.join(name)).find(|path| path.exists())
    }

    pub fn find(&self, digest: &Digest) -> Option<PathBuf> {
        self.find_named(&digest.file_name())
    }

    pub fn require(&self, digest: &Digest) -> Result<PathBuf> {
        let missing = || Error::Invalid(format!("there is no blob sha256:{}. Send it to /api/blobs first.", digest.0));
        self.find(digest).ok_or_else(missing)
    }

    /// Where a new file goes. This makes its folder.
    pub fn incoming_path(&self, name: &str) -> Result<PathBuf> {
        fs::create_dir_all(&self.incoming).map_err(|cause| unwritable(&self.incoming, cause))?;
        Ok(self.incoming.join(name))
    }

    pub fn begin(&self, digest: Digest) -> Result<Upload> {
        let path = self.incoming_path(&digest.file_name())?;
        let pending = PendingFile::create(&path, Readers::Usual).map_err(|cause| unwritable(&path, cause))?;
        Ok(Upload { pending, hasher: Hasher::default(), digest })
    }

    /// Copies a user's file in, unless it is here already.
    pub fn import(&self, path: &Path) -> Result<Digest> {
        let digest = Digest::of_file(path)?;
        if self.find(&digest).is_none() {
            let mut upload = self.begin(digest.clone())?;
            io::copy(&mut open(path)?, &mut upload).map_err(|cause| unwritable(&self.incoming, cause))?;
            upload.finish()?;
        }
        Ok(digest)
    }

    /// Like [`Blobs::import`], for a blob of Ollama's store. That never changes, so a hard link will do.
    pub fn adopt(&self, blob: &Path) -> Result<Digest> {
        let digest = Digest::of_file(blob)?;
        if self.find(&digest).is_none() && fs::hard_link(blob, self.incoming_path(&digest.file_name())?).is_err() {
            return self.import(blob);
        }
        // A link has the age of Ollama's file, so this one tells the sweep that it is new.
        File::create(self.incoming_path(&format!("{}.new", digest.file_name()))?).ok();
        Ok(digest)
    }

    /// A folder with these blobs under these relative paths.
    pub fn folder_of(&self, files: &BTreeMap<String, Digest>) -> Result<PathBuf> {
        let listing = String::from_iter(files.iter().map(|(name, digest)| format!("{} {name}\n", digest.0)));
        let name = format!("folder-{}", hash(listing));
        if let Some(folder) = self.find_named(&name) {
            return Ok(folder);
        }
        let folder = self.incoming_path(&name)?;
        let unwritable = |cause| unwritable(&folder, cause);
        let pending = tempfile::tempdir_in(&self.incoming).map_err(unwritable)?;
        for (name, digest) in files {
            if name.contains(['\\', ':'])
                || !Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
            {
                return Err(Error::Invalid(format!("\"{name:.80}\" is not a relative path inside a model's folder.")));
            }
            let blob = self.require(digest)?;
            let path = pending.path().join(name);
            path.parent().map_or(Ok(()), fs::create_dir_all).map_err(unwritable)?;
            fs::hard_link(&blob, &path).or_else(|_| fs::copy(&blob, &path).map(drop)).map_err(unwritable)?;
        }
        match fs::rename(pending.path(), &folder) {
            // Another creation has made the same folder meanwhile.
            Err(_) if folder.exists() => Ok(folder),
            renamed => renamed.map_err(unwritable).map(|()| folder),
        }
    }

    /// The file or folder in `blobs` that `path` is, or is inside.
    pub fn containing(&self, path: &Path) -> Option<PathBuf> {
        Some(self.kept.join(path.strip_prefix(&self.kept).ok()?.iter().next()?))
    }

    /// Moves a path out of `incoming`, if it is in there. The caller holds the lock on the records.
    pub fn keep(&self, path: &mut PathBuf) -> Result<()> {
        let Ok(relative) = path.strip_prefix(&self.incoming) else { return Ok(()) };
        let name = relative.iter().next().unwrap_or_default();
        let kept = self.kept.join(name);
        if !kept.exists() {
            let moved = fs::create_dir_all(&self.kept).and_then(|()| fs::rename(self.incoming.join(name), &kept));
            moved.map_err(|cause| unwritable(&kept, cause))?;
        }
        *path = self.kept.join(relative);
        Ok(())
    }

    /// Deletes a file or folder, if it is in `incoming`. What cannot be deleted now is swept later.
    pub fn discard_incoming(&self, path: &Path) {
        if let Some(name) = path.strip_prefix(&self.incoming).ok().and_then(|relative| relative.iter().next()) {
            remove(&self.incoming.join(name)).ok();
        }
    }

    pub fn sweep_incoming(&self) {
        let age = |path: &Path| path.metadata().and_then(|found| found.modified()).ok()?.elapsed().ok();
        for path in super::folder::children(&self.incoming) {
            if age(&path.with_extension("new")).or_else(|| age(&path)) > Some(MAX_INCOMING_AGE) {
                self.discard_incoming(&path);
            }
        }
    }
}

/// Deletes a file or a folder. It may be gone already.
pub(super) fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(unwritable(path, cause)),
        _ => Ok(()),
    }
}
