//! Pulled and copied models: one JSON record for each name, as `models/HASH OF THE NAME.json` in Tallow's home.
//!
//! A record points to files and holds no weights. Pulled files are in the Hugging Face cache.
//!
//! Whoever changes records holds the lock on `models/.lock`. Readers need none, as each record is replaced whole.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tallow_models::source::{pull, read_json};

use super::entry::{Entry, Origin, hash, normalize_name, real_path};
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
    /// The links in the Hugging Face cache to the files that a pull had to download. Only these are ever deleted, since
    /// files that were there already belong to somebody else.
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

    /// `file` is where the record is kept.
    fn into_entry(self, file: &Path) -> Entry {
        let quant = self.quant.and_then(|quant| quant.parse().ok());
        // A manifest's path is `STORE/manifests/HOST/OWNER/NAME/TAG`.
        let store = self.manifest.as_deref().and_then(|manifest| manifest.ancestors().nth(5));
        let entry = match (store, &self.manifest) {
            (Some(store), Some(manifest)) => ollama::entry(store, manifest, self.name),
            _ => Entry::new(self.name, self.path, self.projector, quant, Origin::Home),
        };
        let modified = file.metadata().and_then(|file| file.modified()).unwrap_or(entry.modified);
        Entry { origin: Origin::Home, modified, ..entry }
    }

    /// Whether its model needs the file behind `link`. The Hugging Face cache has a link to a file for each commit that
    /// contains it, so links are compared by their targets.
    fn uses(&self, link: &Path) -> bool {
        let blob = real_path(link);
        let weights = tallow_models::source::weight_files(&self.path).into_iter().chain(self.projector.clone());
        link.starts_with(&self.path) || weights.chain(folder::children(&self.path)).any(|own| real_path(&own) == blob)
    }
}

/// The records in Tallow's home.
pub(super) struct Home {
    folder: PathBuf,
}

impl Home {
    pub fn new(home: &Path) -> Home {
        Home { folder: home.join("models") }
    }

    fn record_path(&self, name: &str) -> PathBuf {
        self.folder.join(hash(normalize_name(name))).with_extension("json")
    }

    /// Each record that can be read, with its path.
    fn records(&self) -> impl Iterator<Item = (PathBuf, Record)> {
        folder::children(&self.folder).into_iter().filter_map(|file| match Record::read(&file) {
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
        let path = self.folder.join(".lock");
        let open = || {
            std::fs::create_dir_all(&self.folder)?;
            File::options().write(true).create(true).truncate(false).open(&path)
        };
        // A lock file that another user made, as under sudo, may not be writable. Read access is enough to lock it.
        let file = open().or_else(|cause| File::open(&path).map_err(|_| unwritable(&path, cause)))?;
        // Some network file systems have no locks, which is no reason to refuse every change.
        if let Err(cause) = file.lock() {
            tracing::warn!("cannot lock {}: {cause}", path.display());
        }
        Ok(file)
    }

    pub fn entries(&self) -> Vec<Entry> {
        self.records().map(|(file, record)| record.into_entry(&file)).collect()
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
        self.insert(Record {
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
        self.insert(Record {
            version: VERSION,
            name: name.to_owned(),
            path: absolute(&entry.path),
            projector: entry.projector.as_deref().map(absolute),
            quant: entry.quant.map(|quant| quant.to_string()),
            manifest: entry.manifest.as_deref().map(absolute),
            downloaded: BTreeSet::new(),
        })
    }

    /// Forgets a name. A downloaded file is deleted with the last name that uses it.
    pub fn remove(&self, name: &str) -> Result<()> {
        let _lock = self.lock()?;
        let file = self.record_path(name);
        let downloaded = match Record::read(&file) {
            Err(Error::NotFound(_)) => {
                return Err(Error::UnknownModel(format!("model '{name}' not found. It has been deleted already.")));
            }
            record => record?.downloaded,
        };
        std::fs::remove_file(&file).map_err(|cause| unwritable(&file, cause))?;
        let mut others = Vec::from_iter(self.records());
        for link in downloaded {
            match others.iter_mut().find(|(_, other)| other.uses(&link)) {
                // Another name still needs the file, so it takes over the duty to delete it.
                Some((file, new_owner)) => {
                    new_owner.downloaded.insert(link);
                    self.save(file, new_owner)?;
                }
                None => remove_download(&link)?,
            }
        }
        Ok(())
    }

    /// Adds a record. If it replaces one of the same name, it takes over that one's downloads.
    fn insert(&self, mut record: Record) -> Result<Entry> {
        let _lock = self.lock()?;
        // A delete of the last other name may have taken the files since they were found.
        if !record.path.exists() {
            let name = &record.name;
            let path = record.path.display();
            return Err(Error::UnknownModel(format!("cannot keep {name:?}: {path} is gone. Get the model again.")));
        }
        let file = self.record_path(&record.name);
        if let Ok(replaced) = Record::read(&file) {
            record.downloaded.extend(replaced.downloaded);
        }
        self.save(&file, &record)?;
        Ok(record.into_entry(&file))
    }

    fn save(&self, file: &Path, record: &Record) -> Result<()> {
        let write = || -> io::Result<()> { crate::files::write_whole(file, [&serde_json::to_vec_pretty(record)?[..]]) };
        write().map_err(|cause| unwritable(file, cause))
    }
}

/// Deletes the file behind a link in the Hugging Face cache, and then the link. Either may be gone already.
fn remove_download(link: &Path) -> Result<()> {
    if let Ok(blob) = link.canonicalize() {
        remove_if_present(&blob)?;
    }
    remove_if_present(link)
}

fn remove_if_present(path: &Path) -> Result<()> {
    match std::fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(unwritable(path, cause)),
        _ => Ok(()),
    }
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

fn unwritable(path: &Path, cause: io::Error) -> Error {
    Error::Io(format!("cannot change {}: {cause}. Make room, or set TALLOW_HOME to another folder.", path.display()))
}
