//! The cache on disk: a real folder, whose requests are served by hand, and late or badly if a test says so.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

use super::fake::{Rig, request, words};
use crate::disk::{self, ReadRequest, Requests, Store};
use crate::kv::image_token;
use crate::scheduler::Pace;
use crate::scheduler::disk::DiskCache;
use crate::{Options, Request};

pub struct SimulatedDisk {
    store: Store,
    requests: Requests,
    folder: PathBuf,
    random: StdRng,
    /// The chance that a waiting request is served before the next turn.
    pub promptness: f64,
    /// The chance that some file is harmed before one is read.
    pub harm: f64,
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().flatten();
    entries.map(|entry| entry.into_path()).filter(|path| path.extension().is_some() && path.is_file()).collect()
}

impl SimulatedDisk {
    pub fn serve(&mut self) {
        while self.random.random_bool(self.promptness)
            && let Ok(request) = self.requests.reads.try_recv()
        {
            if matches!(request, ReadRequest::Load(..)) && self.random.random_bool(self.harm) {
                self.harm_files();
            }
            self.store.serve_read(request);
        }
        while self.random.random_bool(self.promptness)
            && let Ok(request) = self.requests.writes.try_recv()
        {
            self.requests.write_replies.send(self.store.serve_write(request)).unwrap();
        }
    }

    /// A third of the files are deleted, cut, damaged, or replaced by another.
    fn harm_files(&mut self) {
        let files = files_in(&self.folder);
        for file in files.choose_multiple(&mut self.random, files.len() / 3) {
            let mut bytes = fs::read(file).unwrap();
            let at = self.random.random_range(0..=bytes.len());
            match (self.random.random_range(0..4), bytes.get_mut(at)) {
                (0, Some(byte)) => *byte ^= 1 << self.random.random_range(0..8),
                (1, _) => bytes.truncate(at),
                (2, _) => bytes = fs::read(files.choose(&mut self.random).unwrap()).unwrap_or_default(),
                _ => {
                    fs::remove_file(file).unwrap();
                    continue;
                }
            }
            fs::write(file, bytes).unwrap();
        }
    }
}

impl Rig {
    /// Gives it a prompt and sound disk, for which its streams wait however long it takes.
    pub fn attach_disk(&mut self, folder: &Path, limit: u64, seed: u64) -> &mut SimulatedDisk {
        let store = Store::open(folder, limit).unwrap();
        store.set_model([0; 32], "", "fake");
        let (link, requests) = disk::link();
        self.scheduler.kv.start_noting();
        self.scheduler.disk.insert(DiskCache::new(link)).patience = Duration::from_secs(3600);
        let random = StdRng::seed_from_u64(seed);
        self.disk.insert(SimulatedDisk { store, requests, folder: folder.into(), random, promptness: 1.0, harm: 0.0 })
    }
}

fn rig(folder: &TempDir) -> Rig {
    let mut rig = Rig::new(Options { parallel: 3, ..Options::default() }, 40, true);
    rig.attach_disk(folder.path(), u64::MAX, 0);
    rig
}

#[test]
fn a_stream_waits_for_its_pages_while_another_runs_and_its_twin_reads_nothing() {
    let folder = TempDir::new().unwrap();
    rig(&folder).run_exact(request(&words(1, 200), 0));
    let mut rig = rig(&folder);
    rig.disk.as_mut().unwrap().promptness = 0.0;
    let [mut waiting, mut twin] = [0; 2].map(|_| rig.submit(request(&words(1, 200), 3)));
    let mut other = rig.submit(request(&words(2, 10), 20));
    (0..30).for_each(|_| _ = rig.turn());
    rig.exact(&mut other);
    assert_eq!((waiting.read().tokens.len(), rig.turn()), (0, Pace::AwaitsDisk));

    rig.disk.as_mut().unwrap().promptness = 1.0;
    rig.settle();
    assert_eq!(rig.exact(&mut waiting), 192);
    assert!(rig.exact(&mut twin) >= 192);
    let snapshot = rig.snapshot();
    assert_eq!((snapshot.disk_hits, snapshot.disk_tokens, snapshot.disk_read_bytes), (1, 192, 192 * 24));
}

#[test]
fn a_stream_computes_its_prefix_when_the_disk_says_nothing() {
    let folder = TempDir::new().unwrap();
    rig(&folder).run_exact(request(&words(1, 200), 0));
    let mut rig = rig(&folder);
    rig.disk.as_mut().unwrap().promptness = 0.0;
    rig.scheduler.disk.as_mut().unwrap().patience = Duration::ZERO;
    let mut reader = rig.submit(request(&words(1, 200), 3));
    (0..10).for_each(|_| _ = rig.turn());
    assert_eq!(rig.exact(&mut reader), 0);
}

#[test]
fn shifted_pages_are_never_written() {
    let folder = TempDir::new().unwrap();
    let whole = words(1, 300);
    let shortened = [&whole[..70], &whole[100..]].concat();
    let mut first = rig(&folder);
    first.run_exact(request(&whole, 0));
    first.run(Request { cache_reuse: Some(4), ..request(&shortened, 40) });
    assert!(first.snapshot().shifted_tokens > 150);
    assert_eq!(disk::list(folder.path()).unwrap()[0].pages, 300 / 32);
    assert_eq!(rig(&folder).run_exact(request(&shortened, 3)), 64);
}

#[test]
fn images_that_begin_alike_at_a_pages_end_do_not_share_that_page() {
    let folder = TempDir::new().unwrap();
    // The second page ends on the image's first token, which both have.
    let with_image = |rest: u8| {
        let image = [[7; 4], [rest; 4], [rest; 4], [rest; 4]].map(image_token);
        [&words(1, 63)[..], &image, &words(2, 40)].concat()
    };
    rig(&folder).run(request(&with_image(1), 0));
    assert_eq!(rig(&folder).run_exact(request(&with_image(1), 0)), 96);
    assert_eq!(rig(&folder).run_exact(request(&with_image(2), 0)), 32);
    assert_eq!(disk::list(folder.path()).unwrap()[0].pages, 5);
}
