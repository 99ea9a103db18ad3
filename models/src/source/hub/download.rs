//! Bringing one file into the cache. It gets its name there only once its hash is right.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::cache::{Cache, make_parent, unwritable};
use super::client::{Client, Failure, RemoteFile};
use crate::error::{Error, Result, grouped, quoted};
use crate::source::Download;

/// Tries in a row that may get no further than an earlier one.
const FRUITLESS_TRIES: u32 = 3;
const PAUSE: Duration = Duration::from_millis(250);
const CHUNK_BYTES: usize = 1 << 18;

pub(super) fn fetch(
    client: &Client,
    cache: &Cache,
    commit: &str,
    file: &RemoteFile,
    progress: &dyn Fn(Download),
) -> Result<()> {
    let whole = |path: &Path| path.metadata().is_ok_and(|found| found.len() == file.size);
    let link = cache.snapshot(commit).join(&file.path);
    if whole(&link) {
        return Ok(());
    }
    let masked = || client.refused(format_args!("it lists no hash for {}", quoted(&file.path)));
    let hash = file.hash().ok_or_else(masked)?;
    let _lock = cache.lock(hash)?;
    // Whoever held the lock may have done the work, and may be opening the link now.
    if whole(&link) {
        return Ok(());
    }
    let blob = cache.blob(hash);
    if !whole(&blob) {
        let draft = blob.with_extension("incomplete");
        Transfer { client, commit, file, draft: &draft, progress }.run(hash)?;
        fs::rename(&draft, &blob).map_err(|cause| unwritable(&blob, cause))?;
    }
    cache.link(commit, &file.path, hash)
}

struct Transfer<'a> {
    client: &'a Client<'a>,
    commit: &'a str,
    file: &'a RemoteFile,
    draft: &'a Path,
    progress: &'a dyn Fn(Download),
}

impl Transfer<'_> {
    fn run(&self, hash: &str) -> Result<()> {
        // What an earlier attempt left may be the fault, so a resumed download gets a second go from the start.
        for _ in 0..if self.draft.exists() { 2 } else { 1 } {
            self.complete()?;
            if self.hash().map_err(|cause| Error::io(self.draft, cause))? == hash {
                return Ok(());
            }
            fs::remove_file(self.draft).map_err(|cause| unwritable(self.draft, cause))?;
        }
        Err(Error::Download(format!(
            "{} of {} arrived damaged: its hash is not the one that the hub lists. Try again.",
            quoted(&self.file.path),
            self.client.repository
        )))
    }

    fn complete(&self) -> Result<()> {
        let unwritable = |cause| unwritable(self.draft, cause);
        make_parent(self.draft).map_err(unwritable)?;
        let draft = File::options().append(true).create(true).open(self.draft).map_err(unwritable)?;
        let (mut furthest, mut fruitless) = (0, 0);
        loop {
            let done = draft.metadata().map_err(unwritable)?.len();
            if done >= self.file.size {
                return draft.sync_all().map_err(unwritable);
            }
            (furthest, fruitless) = if done > furthest { (done, 1) } else { (furthest, fruitless + 1) };
            match self.append(&draft, done) {
                Err(Failure::Passing(_)) if fruitless < FRUITLESS_TRIES => std::thread::sleep(PAUSE * fruitless),
                result => result?,
            }
        }
    }

    fn append(&self, mut draft: &File, mut done: u64) -> Result<(), Failure> {
        let (total, unwritable) = (self.file.size, |cause| unwritable(self.draft, cause));
        let response = self.client.open(self.commit, &self.file.path, done)?;
        if response.status() == 200 {
            draft.set_len(0).map_err(unwritable)?;
            done = 0;
        }
        let (mut body, mut chunk) = (response.into_body().into_reader().take(total - done), vec![0; CHUNK_BYTES]);
        loop {
            (self.progress)(Download { file: &self.file.path, done, total });
            if done == total {
                return Ok(());
            }
            let Ok(read @ 1..) = body.read(&mut chunk) else {
                let (name, done, total) = (quoted(&self.file.path), grouped(done), grouped(total));
                return Err(self.client.unreachable(format_args!("{name} broke off at byte {done} of {total}")));
            };
            draft.write_all(&chunk[..read]).map_err(unwritable)?;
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
        let draft = File::open(self.draft)?;
        match self.file.is_large() {
            true => finish(Sha256::new(), draft),
            false => finish(Sha1::new_with_prefix(format!("blob {}\0", self.file.size)), draft),
        }
    }
}
