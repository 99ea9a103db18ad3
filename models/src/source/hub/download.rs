//! Bringing one file into the cache. It gets its name there only once its hash is right.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::cache::{Cache, make_parent, unwritable};
use super::client::{Client, Failure, RemoteFile};
use crate::error::{Error, Result, grouped, quoted};
use crate::source::Download;

/// A download fails after this many tries in a row that get no further than an earlier one.
const MAX_STALLED_TRIES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const CHUNK_BYTES: usize = 1 << 18;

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
        Transfer { client, commit, file, partial_path: &partial, progress }.run(hash)?;
        fs::rename(&partial, &blob).map_err(|cause| unwritable(&blob, cause))?;
    }
    cache.link(commit, &file.path, hash)
}

struct Transfer<'a> {
    client: &'a Client<'a>,
    commit: &'a str,
    file: &'a RemoteFile,
    /// The file that the bytes are written to, until its hash has been checked.
    partial_path: &'a Path,
    progress: &'a dyn Fn(Download),
}

impl Transfer<'_> {
    fn run(&self, hash: &str) -> Result<()> {
        // A wrong hash may be the fault of what an earlier attempt left, so a resumed download gets a second attempt
        // from the start.
        let attempts = if self.partial_path.exists() { 2 } else { 1 };
        for _ in 0..attempts {
            self.download_rest()?;
            if self.hash().map_err(|cause| Error::io(self.partial_path, cause))? == hash {
                return Ok(());
            }
            fs::remove_file(self.partial_path).map_err(|cause| unwritable(self.partial_path, cause))?;
        }
        Err(Error::Download(format!(
            "{} of {} arrived damaged: its hash is not the one that the hub lists. Try again.",
            quoted(&self.file.path),
            self.client.repository
        )))
    }

    /// Downloads what the partial file lacks, and tries again after a failure that may pass.
    fn download_rest(&self) -> Result<()> {
        let unwritable = |cause| unwritable(self.partial_path, cause);
        make_parent(self.partial_path).map_err(unwritable)?;
        // Windows cannot cut a file that is open only for appending.
        let opened = File::options().write(true).create(true).truncate(false).open(self.partial_path);
        let partial = opened.map_err(unwritable)?;
        let mut furthest = 0;
        let mut stalled_tries = 0;
        loop {
            let done = partial.metadata().map_err(unwritable)?.len();
            if done >= self.file.size {
                return partial.sync_all().map_err(unwritable);
            }
            if done > furthest {
                furthest = done;
                stalled_tries = 0;
            }
            stalled_tries += 1;
            match self.append(&partial, done) {
                Err(Failure::Transient(_)) if stalled_tries < MAX_STALLED_TRIES => {
                    std::thread::sleep(RETRY_PAUSE * stalled_tries)
                }
                result => result?,
            }
        }
    }

    fn append(&self, mut partial: &File, mut done: u64) -> Result<(), Failure> {
        let total = self.file.size;
        let unwritable = |cause| unwritable(self.partial_path, cause);
        let response = self.client.open(self.commit, &self.file.path, done)?;
        if response.status() == 200 {
            // The server sends the whole file, and not only the rest.
            partial.set_len(0).map_err(unwritable)?;
            done = 0;
        }
        partial.seek(SeekFrom::Start(done)).map_err(unwritable)?;
        let mut body = response.into_body().into_reader().take(total - done);
        let mut chunk = vec![0; CHUNK_BYTES];
        loop {
            (self.progress)(Download { file: &self.file.path, done, total });
            if done == total {
                return Ok(());
            }
            let Ok(read @ 1..) = body.read(&mut chunk) else {
                let name = quoted(&self.file.path);
                let done = grouped(done);
                let total = grouped(total);
                return Err(self.client.unreachable(format_args!("{name} broke off at byte {done} of {total}")));
            };
            partial.write_all(&chunk[..read]).map_err(unwritable)?;
            done += read as u64;
        }
    }

    /// Hashes what is on disk, so that a resumed download is checked whole.
    fn hash(&self) -> io::Result<String> {
        fn finish(mut hash: impl Digest, mut file: File) -> io::Result<String> {
            let mut chunk = vec![0; CHUNK_BYTES];
            while let read @ 1.. = file.read(&mut chunk)? {
                hash.update(&chunk[..read]);
            }
            Ok(crate::source::hex(&hash.finalize()))
        }
        let partial = File::open(self.partial_path)?;
        match self.file.is_lfs() {
            true => finish(Sha256::new(), partial),
            false => finish(Sha1::new_with_prefix(format!("blob {}\0", self.file.size)), partial),
        }
    }
}
