//! The cache's folder as a whole, with the files of all models: making it, keeping it under its limit, and emptying it.

use std::fs::{self, DirBuilder};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::record::PARTIAL;
use crate::{Error, Result};

/// Tallow touches nothing in the user's folder but this one.
const OWN_FOLDER: &str = "tallow-kv-1";
pub(super) const PAGE: &str = "page";
pub(super) const CHECKPOINT: &str = "checkpoint";
pub(super) const NAME_FILE: &str = "name";

/// A partial file that has not been written to for so long has lost its writer.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

pub(super) fn own_folder(folder: &Path) -> PathBuf {
    folder.join(OWN_FOLDER)
}

/// Makes a folder and any that it is in, for their owner alone.
pub(super) fn create_private(folder: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)
}

/// Fails if other users can open the folder, and this one cannot change that.
pub(super) fn keep_private(folder: &Path) -> io::Result<()> {
    let permissions = folder.metadata()?.permissions();
    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        if permissions.mode() & 0o077 != 0 {
            fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?;
        }
    }
    let _ = permissions;
    Ok(())
}

/// What a file of this length takes of the disk.
pub(super) fn disk_bytes(len: u64) -> u64 {
    len.next_multiple_of(4096)
}

struct CacheFile {
    path: PathBuf,
    bytes: u64,
    last_used: SystemTime,
}

impl CacheFile {
    fn is(&self, kind: &str) -> bool {
        self.path.extension().is_some_and(|extension| extension == kind)
    }
}

/// The pages, checkpoints and partial files under a folder. Other processes may be deleting some.
fn files_in(folder: &Path) -> impl Iterator<Item = CacheFile> {
    let files = walkdir::WalkDir::new(folder).into_iter().flatten().filter_map(|entry| {
        let metadata = entry.metadata().ok().filter(|metadata| metadata.is_file())?;
        let last_used = metadata.modified().ok()?;
        Some(CacheFile { path: entry.into_path(), bytes: disk_bytes(metadata.len()), last_used })
    });
    files.filter(|file| [PAGE, CHECKPOINT, PARTIAL].iter().any(|kind| file.is(kind)))
}

/// Deletes the least recently used files until the rest take at most `limit` bytes.
pub(super) fn trim(own_folder: &Path, limit: u64) {
    let mut files = Vec::from_iter(files_in(own_folder));
    files.sort_unstable_by_key(|file| file.last_used);
    let mut total: u64 = files.iter().map(|file| file.bytes).sum();
    for file in files {
        let is_abandoned = file.is(PARTIAL) && file.last_used.elapsed().is_ok_and(|age| age > ABANDONED_AFTER);
        if is_abandoned || (total > limit && !file.is(PARTIAL)) {
            total -= file.bytes;
            fs::remove_file(&file.path).ok();
        }
        if let Some(checkpoints) = file.path.parent().filter(|_| file.is(CHECKPOINT) && !file.path.exists()) {
            // This fails unless it is empty.
            fs::remove_dir(checkpoints).ok();
        }
    }
}

/// What a cache on disk has of one model, under one arithmetic.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CachedModel {
    /// The name that the model last ran under.
    pub name: String,
    /// Its full KV pages.
    pub pages: usize,
    /// Its checkpoints.
    pub checkpoints: usize,
    /// What those take of the disk.
    pub bytes: u64,
    /// When a request last used one of them.
    pub last_used: SystemTime,
}

fn io_error(path: &Path, cause: io::Error) -> Error {
    Error::Io(format!("cannot use the cache in {}: {cause}.", path.display()))
}

/// The models that have something in the cache of [`Options::cache_dir`](crate::Options::cache_dir), latest first.
pub fn list(folder: &Path) -> Result<Vec<CachedModel>> {
    folder.metadata().map_err(|cause| io_error(folder, cause))?;
    let entries = match own_folder(folder).read_dir() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.map_err(|cause| io_error(folder, cause))?,
    };
    let mut models = Vec::new();
    for entry in entries.flatten() {
        let files = Vec::from_iter(files_in(&entry.path()));
        let Some(last_used) = files.iter().map(|file| file.last_used).max() else { continue };
        let count = |kind| files.iter().filter(|file| file.is(kind)).count();
        models.push(CachedModel {
            name: fs::read_to_string(entry.path().join(NAME_FILE)).unwrap_or_else(|_| "unnamed".into()),
            pages: count(PAGE),
            checkpoints: count(CHECKPOINT),
            bytes: files.iter().map(|file| file.bytes).sum(),
            last_used,
        });
    }
    models.sort_by_key(|model| std::cmp::Reverse(model.last_used));
    Ok(models)
}

/// Deletes all pages and checkpoints of that cache, and returns their bytes. Models that use it may go on running.
pub fn clear(folder: &Path) -> Result<u64> {
    // This fails for a folder that cannot be read, which would otherwise seem empty.
    list(folder)?;
    let own_folder = own_folder(folder);
    let mut bytes = 0;
    for file in files_in(&own_folder) {
        match fs::remove_file(&file.path) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(io_error(folder, cause)),
            _ => bytes += file.bytes,
        }
        if let Some(checkpoints) = file.path.parent().filter(|_| file.is(CHECKPOINT)) {
            fs::remove_dir(checkpoints).ok();
        }
    }
    Ok(bytes)
}
