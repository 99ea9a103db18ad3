//! Bringing one file into the cache. It gets its name there only once its hash is right.

use std::io::Read;
use std::path::Path;
use std::{fs, io};

use ureq::Body;
use ureq::http::Response;

use super::cache::{Cache, unwritable};
use super::client::{Client, RemoteFile};
use crate::error::{Error, Result, quoted};
use crate::source::gguf::Header;
use crate::source::transfer::{Checksum, Failure, Remote, Transfer};
use crate::source::{Download, Metadata};

/// A GGUF file has its architecture's settings before its vocabulary, and they take far less than this.
const LEADING_BYTES: u64 = 64 << 10;

/// The first settings of a GGUF file, without its weights. None if the file is so small that it may as well be
/// downloaded, or if anything fails, which the download will then report.
pub(super) fn peek(client: &Client, commit: &str, file: &RemoteFile) -> Option<Metadata> {
    if file.size <= LEADING_BYTES {
        return None;
    }
    let mut body = client.open(commit, &file.path, 0).ok()?.into_body().into_reader().take(LEADING_BYTES);
    let mut start = tempfile::NamedTempFile::new().ok()?;
    io::copy(&mut body, &mut start).ok()?;
    Header::leading_settings(start.path(), &Path::new(client.repository).join(&file.path)).ok()
}

pub(super) fn fetch(
    client: &Client,
    cache: &Cache,
    commit: &str,
    file: &RemoteFile,
    progress: &dyn Fn(Download),
) -> Result<()> {
    let is_complete = |path: &Path| path.metadata().is_ok_and(|found| found.len() == file.size);
    let link = cache.snapshot(commit).join(&file.path);
    if is_complete(&link) {
        return Ok(());
    }
    let no_hash = || client.refused(format_args!("it lists no hash for {}", quoted(&file.path)));
    let hash = file.hash().ok_or_else(no_hash)?;
    let _lock = cache.lock(hash)?;
    // Whoever held the lock may have done the work, and may be opening the link now.
    if is_complete(&link) {
        return Ok(());
    }
    let blob = cache.blob(hash);
    if !is_complete(&blob) {
        let partial = blob.with_extension("incomplete");
        let checksum = if file.is_lfs() { Checksum::Sha256(hash) } else { Checksum::Git(hash) };
        let remote = &HubFile { client, commit, path: &file.path };
        Transfer { remote, name: &file.path, size: file.size, checksum, partial_path: &partial, progress }.run()?;
        fs::rename(&partial, &blob).map_err(|cause| unwritable(&blob, cause))?;
    }
    cache.link(commit, &file.path, hash)
}

struct HubFile<'a> {
    client: &'a Client<'a>,
    commit: &'a str,
    path: &'a str,
}

impl Remote for HubFile<'_> {
    fn open(&self, start: u64) -> Result<Response<Body>, Failure> {
        self.client.open(self.commit, self.path, start)
    }

    fn unreachable(&self, cause: &str) -> Failure {
        self.client.unreachable(cause)
    }

    fn damaged(&self) -> Error {
        Error::Download(format!(
            "{} of {} arrived damaged: its hash is not the one that the hub lists. Try again.",
            quoted(self.path),
            self.client.repository
        ))
    }

    fn unwritable(&self, path: &Path, cause: io::Error) -> Error {
        unwritable(path, cause)
    }
}
