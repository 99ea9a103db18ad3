//! One repository's part of the standard Hugging Face cache:
//!
//! ```text
//! .locks/models--OWNER--NAME/HASH.lock
//! models--OWNER--NAME/blobs/HASH              a verified file, or HASH.incomplete while it downloads
//! models--OWNER--NAME/snapshots/COMMIT/FILE   a link to its blob
//! models--OWNER--NAME/refs/main               the commit last seen
//! ```

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repository: &str) -> Cache {
        let name = format!("models--{}", repository.replace('/', "--"));
        Cache { folder: root.join(&name), locks: root.join(".locks").join(&name) }
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The snapshots: that of `main` first, and then the newest first. An older one may hold a quantization that
    /// `main`'s does not.
    pub fn snapshots(&self) -> Vec<PathBuf> {
        let main = self.snapshot(self.main().trim());
        let mut snapshots = entries(&self.folder.join("snapshots"));
        snapshots.sort_by_cached_key(|path| Reverse((*path == main, path.metadata().and_then(|m| m.modified()).ok())));
        snapshots
    }

    pub fn set_main(&self, commit: &str) -> Result<()> {
        if self.main() == commit {
            return Ok(());
        }
        let _lock = self.lock("main")?;
        let partial = self.folder.join("main.incomplete");
        let main = self.folder.join("refs/main");
        let write = || {
            make_parent(&main)?;
            fs::write(&partial, commit)?;
            fs::rename(&partial, &main)
        };
        write().map_err(|cause| unwritable(&main, cause))
    }

    /// Takes a lock, after waiting for any other process that holds it, such as huggingface_hub. The lock lasts until
    /// the returned file is dropped or the process ends.
    pub fn lock(&self, name: &str) -> Result<File> {
        let path = self.locks.join(format!("{name}.lock"));
        let lock = || {
            make_parent(&path)?;
            // Windows cannot lock a file that is open only for appending.
            let file = File::options().read(true).append(true).create(true).open(&path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    tracing::info!("waiting for another download of the same file");
                    file.lock()?;
                }
                // Some network file systems have no locks. The hash still keeps a spoilt file from being used.
                Err(TryLockError::Error(cause)) => tracing::warn!("cannot lock {}: {cause}", path.display()),
                Ok(()) => {}
            }
            Ok(file)
        };
        lock().map_err(|cause| unwritable(&path, cause))
    }

    /// Makes a blob appear as `file` in a snapshot. The link is relative, so the cache can be moved.
    pub fn link(&self, commit: &str, file: &str, hash: &str) -> Result<()> {
        let link = self.snapshot(commit).join(file);
        let make = || {
            make_parent(&link)?;
            if link.symlink_metadata().is_ok() {
                fs::remove_file(&link)?;
            }
            #[cfg(unix)]
            {
                let target = format!("{}blobs/{hash}", "../".repeat(2 + file.matches('/').count()));
                if std::os::unix::fs::symlink(target, &link).is_ok() {
                    return Ok(());
                }
            }
            fs::hard_link(self.blob(hash), &link).or_else(|_| fs::rename(self.blob(hash), &link))
        };
        make().map_err(|cause| unwritable(&link, cause))
    }

    fn main(&self) -> String {
        fs::read_to_string(self.folder.join("refs/main")).unwrap_or_default()
    }
}

/// The files of a snapshot whose blobs are there, named as the repository names them.
pub(super) fn files_in(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for path in entries(folder) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if path.is_file() {
            files.push(name.into_owned());
        } else if !path.is_symlink() {
            files.extend(files_in(&path).iter().map(|inner| format!("{name}/{inner}")));
        }
    }
    files
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

pub(super) fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

pub(super) fn unwritable(path: &Path, cause: io::Error) -> Error {
    Error::Download(format!("cannot write {}: {cause}. Make room, or set HF_HOME to another folder.", path.display()))
}
