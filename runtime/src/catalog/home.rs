//! What was pulled or copied: one JSON record for each name, as `models/HASH OF THE NAME.json` in Tallow's home.
//!
//! A record points to files and holds none. Pulled ones are in the Hugging Face cache.
//!
//! Whoever changes records holds the lock on `models/.lock`. Readers need none, as each record is replaced whole.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tallow_models::source::{pull, read_json};

use super::entry::{Entry, Origin, hash, plain, real};
use super::{folder, ollama};
use crate::{Download, Error, Result};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    name: String,
    path: PathBuf,
    projector: Option<PathBuf>,
    quant: Option<String>,
    /// The manifest in an Ollama store that this is a copy of.
    manifest: Option<PathBuf>,
    /// The cache's links to what a pull had to download. Files that were there already are somebody else's.
    downloaded: BTreeSet<PathBuf>,
}

impl Record {
    fn read(file: &Path) -> Result<Record> {
        let json: serde_json::Value = read_json(file)?;
        if json["version"].as_u64() > Some(VERSION.into()) {
            return Err(Error::Unsupported(format!("{} is from a newer Tallow. Upgrade.", file.display())));
        }
        let corrupt = |cause| Error::Corrupt(format!("{} is corrupt: {cause}. Pull the model again.", file.display()));
        Record::deserialize(json).map_err(corrupt)
    }

    fn entry(self, file: &Path) -> Entry {
        let quant = self.quant.and_then(|quant| quant.parse().ok());
        let entry = match self.manifest.as_deref().and_then(|manifest| Some((manifest.ancestors().nth(5)?, manifest))) {
            Some((store, manifest)) => ollama::entry(store, manifest, self.name),
            None => Entry::new(self.name, self.path, self.projector, quant, Origin::Home),
        };
        let modified = file.metadata().and_then(|file| file.modified()).unwrap_or(entry.modified);
        Entry { origin: Origin::Home, modified, ..entry }
    }

    /// Whether it needs the file behind a link. In the cache, each commit that has a file has its own link to it.
    fn uses(&self, link: &Path) -> bool {
        let blob = real(link);
        let weights = tallow_models::source::weight_files(&self.path).into_iter().chain(self.projector.clone());
        link.starts_with(&self.path) || weights.chain(folder::children(&self.path)).any(|own| real(&own) == blob)
    }
}

pub(super) struct Home(PathBuf);

impl Home {
    pub fn new(home: &Path) -> Home {
        Home(home.join("models"))
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.join(hash(plain(name))).with_extension("json")
    }

    fn records(&self) -> impl Iterator<Item = (PathBuf, Record)> {
        folder::children(&self.0).into_iter().filter_map(|file| match Record::read(&file) {
            Ok(record) => Some((file, record)),
            // It was deleted after the folder was read.
            Err(Error::NotFound(_)) => None,
            Err(cause) => {
                tracing::warn!("a model is left out: {cause}");
                None
            }
        })
    }

    /// Waits for other threads and processes that change records. The lock ends when the file is dropped.
    fn lock(&self) -> Result<File> {
        let path = self.0.join(".lock");
        let open = || {
            std::fs::create_dir_all(&self.0)?;
            File::options().write(true).create(true).truncate(false).open(&path)
        };
        // One that another user made, as under sudo, can still be locked by a reader.
        let file = open().or_else(|cause| File::open(&path).map_err(|_| unwritable(&path, cause)))?;
        // Some network file systems have no locks, which is no reason to refuse every change.
        if let Err(cause) = file.lock() {
            tracing::warn!("cannot lock {}: {cause}", path.display());
        }
        Ok(file)
    }

    pub fn entries(&self) -> Vec<Entry> {
        self.records().map(|(file, record)| record.entry(&file)).collect()
    }

    pub fn pull(&self, name: &str, progress: &dyn Fn(Download)) -> Result<Entry> {
        let fetched = RefCell::new(BTreeSet::new());
        let location = pull(name, &|download| {
            fetched.borrow_mut().insert(download.file.to_owned());
            progress(download);
        })?;
        let is_snapshot = |path: &&Path| path.parent().is_some_and(|parent| parent.ends_with("snapshots"));
        let path = absolute(&location.path);
        let snapshot = path.ancestors().find(is_snapshot).unwrap_or(&path);
        self.write(Record {
            version: VERSION,
            name: name.to_owned(),
            projector: location.projector.as_deref().map(absolute),
            quant: location.quant.map(|quant| quant.to_string()),
            manifest: None,
            downloaded: fetched.take().iter().map(|file| snapshot.join(file)).collect(),
            path,
        })
    }

    pub fn copy(&self, entry: &Entry, name: &str) -> Result<Entry> {
        self.write(Record {
            version: VERSION,
            name: name.to_owned(),
            path: absolute(&entry.path),
            projector: entry.projector.as_deref().map(absolute),
            quant: entry.quant.map(|quant| quant.to_string()),
            manifest: entry.manifest.as_deref().map(absolute),
            downloaded: BTreeSet::new(),
        })
    }

    /// Forgets a name. A downloaded file goes with the last name that uses it.
    pub fn remove(&self, name: &str) -> Result<()> {
        let _lock = self.lock()?;
        let file = self.file(name);
        let downloaded = match Record::read(&file) {
            Err(Error::NotFound(_)) => {
                return Err(Error::UnknownModel(format!("model '{name}' not found. It has been deleted already.")));
            }
            record => record?.downloaded,
        };
        std::fs::remove_file(&file).map_err(|cause| unwritable(&file, cause))?;
        let mut others = Vec::from_iter(self.records());
        for link in downloaded {
            if let Some((file, heir)) = others.iter_mut().find(|(_, other)| other.uses(&link)) {
                heir.downloaded.insert(link);
                self.save(file, heir)?;
                continue;
            }
            for path in link.canonicalize().into_iter().chain([link]) {
                match std::fs::remove_file(&path) {
                    Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(unwritable(&path, cause)),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn write(&self, mut record: Record) -> Result<Entry> {
        let _lock = self.lock()?;
        // A delete of the last other name may have taken the files since they were found.
        if !record.path.exists() {
            let (name, path) = (&record.name, record.path.display());
            return Err(Error::UnknownModel(format!("cannot keep {name:?}: {path} is gone. Get the model again.")));
        }
        let file = self.file(&record.name);
        record.downloaded.extend(Record::read(&file).map(|old| old.downloaded).unwrap_or_default());
        self.save(&file, &record)?;
        Ok(record.entry(&file))
    }

    fn save(&self, file: &Path, record: &Record) -> Result<()> {
        let write = || -> io::Result<()> { crate::files::write_whole(file, [&serde_json::to_vec_pretty(record)?[..]]) };
        write().map_err(|cause| unwritable(file, cause))
    }
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

fn unwritable(path: &Path, cause: io::Error) -> Error {
    Error::Io(format!("cannot change {}: {cause}. Make room, or set TALLOW_HOME to another folder.", path.display()))
}
