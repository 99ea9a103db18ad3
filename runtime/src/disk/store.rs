//! One model's files in the cache, and the answer to each kind of request.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Once, OnceLock};
use std::time::{Instant, SystemTime};

use tallow_kernels::ops::PAGE_TOKENS;

use super::folder::{self, CHECKPOINT, NAME_FILE, PAGE};
use super::{Entry, Found, Key, ReadReply, ReadRequest, Search, Use, WriteReply, WriteRequest, record};
use crate::{Error, Result};

/// The folder is trimmed each time that this share of its limit has been written, and by as much below the limit.
const TRIM_DIVISOR: u64 = 16;

struct Model {
    key: Key,
    name: String,
    folder: PathBuf,
}

impl Model {
    fn path(&self, entry: Entry) -> PathBuf {
        match entry {
            Entry::Page(key) => self.folder.join(key.file_name()).with_extension(PAGE),
            Entry::Checkpoint { after, key } => {
                self.folder.join(after.file_name()).join(key.file_name()).with_extension(CHECKPOINT)
            }
        }
    }

    /// What an entry's file must have in its header.
    fn file_key(&self, entry: Entry) -> Key {
        let (Entry::Page(key) | Entry::Checkpoint { key, .. }) = entry;
        self.key.then("entry", &key.0)
    }

    fn found(&self, entry: Entry, tokens: usize) -> Option<Found> {
        Some(Found { entry, tokens, bytes: self.path(entry).metadata().ok()?.len() as usize })
    }

    fn search(&self, Search { chain, first_page, checkpoint_lens }: Search) -> Vec<Found> {
        let pages =
            (first_page..chain.pages()).map_while(|page| self.found(chain.page(page), (page + 1) * PAGE_TOKENS));
        let mut found = Vec::from_iter(pages);
        let Some(wanted_lens) = checkpoint_lens else { return found };
        // The furthest checkpoint is the best. Most pages have none after them, and so no folder.
        for full_pages in (wanted_lens.start() / PAGE_TOKENS..=first_page + found.len()).rev() {
            if !self.folder.join(chain.key_after(full_pages).file_name()).exists() {
                continue;
            }
            let lens = (full_pages * PAGE_TOKENS..(full_pages + 1) * PAGE_TOKENS).rev();
            let mut lens = lens.filter(|len| wanted_lens.contains(len));
            if let Some(checkpoint) = lens.find_map(|len| self.found(chain.checkpoint(len)?, len)) {
                found.truncate(full_pages.saturating_sub(first_page));
                found.push(checkpoint);
                return found;
            }
        }
        Vec::new()
    }

    /// Returns whether the disk has the entry. Its time only rises, so that it stays after those that build on it.
    fn touch(&self, Use { entry, time }: Use) -> bool {
        let path = self.path(entry);
        let Some(metadata) = path.metadata().ok().filter(|metadata| metadata.is_file()) else { return false };
        if metadata.modified().is_ok_and(|last_used| last_used < time) {
            File::options().write(true).open(path).and_then(|file| file.set_modified(time)).ok();
        }
        true
    }

    fn write(&self, Use { entry, time }: Use, contents: &[u8]) -> io::Result<()> {
        let path = self.path(entry);
        // Another process may have deleted any of the folders.
        folder::create_private(path.parent().expect("an entry is in a folder"))?;
        let name_file = self.folder.join(NAME_FILE);
        if !name_file.exists() {
            crate::files::write_whole(&name_file, [self.name.as_bytes()])?;
        }
        record::write(&path, self.file_key(entry), contents, time)
    }
}

/// Other errors of a read, such as a lack of file descriptors, say nothing of the file.
fn is_the_files_fault(cause: &io::Error) -> bool {
    use io::ErrorKind::{InvalidData, PermissionDenied, UnexpectedEof};
    /// Unix's error for a failed device, for which the standard library has no kind.
    const EIO: i32 = 5;

    let is_bad_sector = cfg!(unix) && cause.raw_os_error() == Some(EIO);
    is_bad_sector || matches!(cause.kind(), InvalidData | UnexpectedEof | PermissionDenied)
}

pub(crate) struct Store {
    own_folder: PathBuf,
    limit: u64,
    /// Until the model's fingerprint is known, nothing is found.
    model: OnceLock<Model>,
    /// The bytes that may be written before the folder has to be trimmed.
    room: AtomicU64,
    warning: Once,
}

impl Store {
    pub fn open(folder: &Path, limit: u64) -> Result<Store> {
        let own_folder = folder::own_folder(folder);
        let made = folder::create_private(&own_folder).and_then(|()| folder::keep_private(&own_folder));
        made.map_err(|cause| Error::Io(format!("cannot use {}: {cause}", own_folder.display())))?;
        Ok(Store { own_folder, limit, model: OnceLock::new(), room: 0.into(), warning: Once::new() })
    }

    pub fn set_model(&self, fingerprint: [u8; 32], arithmetic: &str, name: &str) {
        let key = Key(fingerprint).then("arithmetic", arithmetic.as_bytes());
        self.model.get_or_init(|| Model { key, name: name.into(), folder: self.own_folder.join(key.file_name()) });
    }

    fn fingerprint_path(&self, stamp: [u8; 32]) -> PathBuf {
        self.own_folder.join("fingerprints").join(Key(stamp).file_name())
    }

    pub(super) fn recall_fingerprint(&self, stamp: [u8; 32]) -> Option<[u8; 32]> {
        let mut fingerprint = Vec::new();
        record::read(&self.fingerprint_path(stamp), Key(stamp), &mut fingerprint).ok()?;
        fingerprint.try_into().ok()
    }

    pub(super) fn remember_fingerprint(&self, stamp: [u8; 32], fingerprint: [u8; 32]) {
        let path = self.fingerprint_path(stamp);
        let written = folder::create_private(path.parent().expect("it is in a folder"))
            .and_then(|()| record::write(&path, Key(stamp), &fingerprint, SystemTime::now()));
        if let Err(cause) = written {
            self.warn_once(cause);
        }
    }

    pub(super) fn warn_once(&self, cause: impl Display) {
        let folder = self.own_folder.display();
        self.warning.call_once(|| {
            tracing::warn!("cannot write the cache in {folder}, so prompts may be computed again: {cause}")
        });
    }

    pub fn serve_read(&self, request: ReadRequest) {
        match request {
            ReadRequest::Search(search, reply) => {
                let found = self.model.get().map(|model| model.search(search)).unwrap_or_default();
                reply.send(ReadReply::Found(found)).ok();
            }
            // Its stream no longer waits.
            ReadRequest::Load(_, _, reply) if reply.is_disconnected() => {}
            ReadRequest::Load(entry, buffer, reply) => {
                reply.send(self.load(entry, buffer)).ok();
            }
        }
    }

    fn load(&self, entry: Entry, mut contents: Vec<u8>) -> ReadReply {
        let Some(model) = self.model.get() else { return ReadReply::Failed };
        let start = Instant::now();
        let path = model.path(entry);
        let Err(cause) = record::read(&path, model.file_key(entry), &mut contents) else {
            return ReadReply::Loaded(contents, start.elapsed());
        };
        if is_the_files_fault(&cause) {
            match fs::remove_file(&path) {
                Ok(()) => tracing::warn!("{} is damaged, so it is dropped and computed again", path.display()),
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                Err(cause) => self.warn_once(cause),
            }
        }
        ReadReply::Failed
    }

    pub fn serve_write(&self, request: WriteRequest) -> WriteReply {
        let model = self.model.get();
        match request {
            WriteRequest::Touch(uses) => {
                let is_missing = |&index: &usize| model.is_some_and(|model| !model.touch(uses[index]));
                WriteReply::Missing((0..uses.len()).filter(is_missing).collect())
            }
            WriteRequest::Write(entry_use, bytes) => {
                let is_stored = model.is_some_and(|model| self.write(model, entry_use, &bytes));
                WriteReply::Written { bytes, is_stored }
            }
        }
    }

    fn write(&self, model: &Model, entry_use: Use, contents: &[u8]) -> bool {
        let bytes = folder::disk_bytes(record::file_len(contents));
        if bytes > self.limit {
            self.warn_once("a page or a checkpoint is larger than --cache-disk");
            return false;
        }
        let written = model.write(entry_use, contents).inspect_err(|cause| self.warn_once(cause));
        // The trim comes second, since the new file may be the one that should go.
        match self.room.load(Relaxed).checked_sub(bytes) {
            Some(room) => self.room.store(room, Relaxed),
            None => {
                let room = self.limit / TRIM_DIVISOR;
                folder::trim(&self.own_folder, self.limit - room);
                self.room.store(room, Relaxed);
            }
        }
        written.is_ok()
    }
}
