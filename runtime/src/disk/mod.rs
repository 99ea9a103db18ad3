//! The prefix cache's files on disk, and the two threads that read and write them.
//!
//! The engine's thread never touches a file. It sends requests over a [`Link`], and picks up the replies between steps.
//!
//! ```text
//! tallow-kv-1/                          the folder's format version is in its name
//!     fingerprints/STAMP                a model's fingerprint, by the stamp of its files
//!     MODEL/name                        MODEL is a hash of the fingerprint and the arithmetic
//!     MODEL/KEY.page                    one full page
//!     MODEL/KEY/KEY.checkpoint          a checkpoint, in a folder that is named after the last full page before it
//! ```
//!
//! There is no index, and no lock. A file gets its name once it is whole, and its modification time tells when it was last
//! used. So any number of processes can share the folder, and each may be killed at any time. The embedded databases that
//! are written in Rust admit one process at a time.

mod folder;
mod key;
mod record;
mod store;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use folder::{CachedModel, clear, list};
pub(crate) use key::{Chain, Entry, Key};
pub(crate) use store::Store;

use crate::{Error, Result};

/// The most bytes of pages that are on their way from the disk, for all streams together. One entry may be larger.
pub(crate) const READ_BUFFER_BYTES: usize = 64 << 20;
/// The same for those on their way to it.
pub(crate) const WRITE_BUFFER_BYTES: usize = 128 << 20;

/// An entry that is on the disk.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Found {
    pub entry: Entry,
    /// The length of the prefix that ends with it.
    pub tokens: usize,
    pub bytes: usize,
}

/// What to look for. Only the chain's pages from `first_page` on are of interest.
pub(crate) struct Search {
    pub chain: Chain,
    pub first_page: usize,
    /// In a model with states, pages are of use only up to a checkpoint, which must be after one of these lengths.
    pub checkpoint_lens: Option<std::ops::RangeInclusive<usize>>,
}

pub(crate) enum ReadRequest {
    Search(Search, flume::Sender<ReadReply>),
    /// The vector is there to be filled.
    Load(Entry, Vec<u8>, flume::Sender<ReadReply>),
}

pub(crate) enum ReadReply {
    /// Consecutive pages, and then maybe a checkpoint.
    Found(Vec<Found>),
    /// An entry's bytes, and how long reading them took.
    Loaded(Vec<u8>, Duration),
    /// The entry is gone, or was damaged.
    Failed,
}

/// An entry, and the time that counts as its last use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Use {
    pub entry: Entry,
    pub time: SystemTime,
}

impl Use {
    /// The use of an entry that has `depth` pages before it, by a stream that `began` at some time.
    ///
    /// Each counts as a little older than the page before it. So the least recently used entry is always a leaf.
    pub fn at_depth(entry: Entry, began: SystemTime, depth: usize) -> Use {
        Use { entry, time: began - Duration::from_micros(depth as u64) }
    }
}

pub(crate) enum WriteRequest {
    /// Marks the entries as used, and asks which of them the disk lacks.
    Touch(Vec<Use>),
    Write(Use, Vec<u8>),
}

/// Each request has one, and they come in the same order.
pub(crate) enum WriteReply {
    /// Indices into the entries that were touched.
    Missing(Vec<usize>),
    /// It gives the bytes back.
    Written { bytes: Vec<u8>, is_stored: bool },
}

/// The engine's end of the way to the disk. Dropping it ends the threads.
pub(crate) struct Link {
    pub reads: flume::Sender<ReadRequest>,
    pub writes: flume::Sender<WriteRequest>,
    pub write_replies: flume::Receiver<WriteReply>,
}

/// The other end.
pub(crate) struct Requests {
    pub reads: flume::Receiver<ReadRequest>,
    pub writes: flume::Receiver<WriteRequest>,
    pub write_replies: flume::Sender<WriteReply>,
}

pub(crate) fn link() -> (Link, Requests) {
    let (read_sender, reads) = flume::unbounded();
    let (write_sender, writes) = flume::unbounded();
    let (write_replies, reply_receiver) = flume::unbounded();
    let link = Link { reads: read_sender, writes: write_sender, write_replies: reply_receiver };
    (link, Requests { reads, writes, write_replies })
}

/// Whose pages a store holds.
pub(crate) struct ModelIdentity {
    /// For `tallow cache` to show.
    pub name: String,
    /// Changes whenever the model's files do, and is quick to get.
    pub stamp: [u8; 32],
    /// Reads all the weights. It is called in the background, and only for a stamp that the folder has not seen.
    pub fingerprint: Box<dyn FnOnce() -> Result<[u8; 32]> + Send>,
    /// All else that decides the bytes of a page.
    pub arithmetic: String,
}

/// Starts the threads for one model's cache in `folder`, which all models together may fill up to `limit` bytes.
pub(crate) fn start(folder: &Path, limit: u64, model: ModelIdentity) -> Result<Link> {
    let ModelIdentity { name, stamp, fingerprint, arithmetic } = model;
    let store = Arc::new(Store::open(folder, limit)?);
    let known_fingerprint = store.recall_fingerprint(stamp);
    if let Some(known) = known_fingerprint {
        store.set_model(known, &arithmetic, &name);
    }
    let (link, Requests { reads, writes, write_replies }) = link();
    let reader = store.clone();
    spawn("tallow-disk-read", move || reads.iter().for_each(|request| reader.serve_read(request)))?;
    spawn("tallow-disk-write", move || {
        if known_fingerprint.is_none() {
            match fingerprint() {
                Ok(computed) => {
                    store.set_model(computed, &arithmetic, &name);
                    store.remember_fingerprint(stamp, computed);
                }
                Err(cause) => store.warn_once(cause),
            }
        }
        for request in writes {
            write_replies.send(store.serve_write(request)).ok();
        }
    })?;
    Ok(link)
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    thread.map(drop).map_err(|cause| Error::Engine(format!("cannot start a thread for the disk cache: {cause}.")))
}
