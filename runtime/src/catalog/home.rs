//! Pulled, created and copied models: one JSON record for each name, as `models/HASH OF THE NAME.json` in Tallow's home.
//!
//! A record points to files and holds no weights. Those from Hugging Face are in its cache, and the others are
//! [`Blobs`].
//!
//! Whoever changes records holds the lock on `models/.lock`. Readers need none, as each record is replaced whole.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tallow_models::source::{pull, read_json};

use super::blobs::{self, Blobs};
use super::entry::{Entry, Origin, hash, normalize_name, real_path};
use super::{Directives, folder, ollama};
use crate::{Download, Error, Lora, Result};

/// Version 2 added `adapters`, `directives` and `digest`. A record without directives is still written as version 1.
const VERSION: u32 = 2;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Record {
    version: u32,
    name: String,
    /// On disk, the path of a blob is relative to Tallow's home, so that the home can be moved.
    path: PathBuf,
    pub projector: Option<PathBuf>,
    pub quant: Option<String>,
    /// The manifest in an Ollama store that this is a copy of.
    pub manifest: Option<PathBuf>,
    /// The links in the Hugging Face cache to the files that a pull had to download. Only these are ever deleted, since
    /// files that were there already belong to somebody else.
    downloaded: BTreeSet<PathBuf>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adapters: Vec<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub directives: Option<Directives>,
    /// See [`Entry::digest`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
}

impl Record {
    pub fn new(name: &str, path: PathBuf) -> Record {
        Record { name: name.to_owned(), path, ..Record::default() }
    }

    /// Another name for an entry's files and directives.
    pub fn like(name: &str, entry: &Entry) -> Record {
        let has_directives = entry.directives != Directives::default() || !entry.loras.is_empty();
        Record {
            projector: entry.projector.as_deref().map(absolute),
            quant: entry.quant.map(|quant| quant.to_string()),
            manifest: entry.manifest.as_deref().map(absolute),
            adapters: entry.loras.iter().map(|lora| absolute(&lora.path)).collect(),
            directives: has_directives.then(|| entry.directives.clone()),
            ..Record::new(name, absolute(&entry.path))
        }
    }

    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        std::iter::once(&self.path).chain(&self.projector).chain(&self.adapters)
    }

    pub fn files_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        std::iter::once(&mut self.path).chain(&mut self.projector).chain(&mut self.adapters)
    }

    fn read(file: &Path, home: &Path) -> Result<Record> {
        let json: serde_json::Value = read_json(file)?;
        if json["version"].as_u64() > Some(VERSION.into()) {
            return Err(Error::Unsupported(format!("{} is from a newer Tallow. Upgrade.", file.display())));
        }
        let corrupt = |cause| Error::Corrupt(format!("{} is corrupt: {cause}. Pull the model again.", file.display()));
        let mut record = Record::deserialize(json).map_err(corrupt)?;
        for path in record.files_mut() {
            *path = home.join(&path);
        }
        Ok(record)
    }

    pub fn to_entry(&self) -> Entry {
        // A manifest's path is `STORE/manifests/HOST/OWNER/NAME/TAG`.
        if let Some(manifest) = &self.manifest
            && let Some(store) = manifest.ancestors().nth(5)
        {
            return Entry { origin: Origin::Home, ..ollama::entry(store, manifest, self.name.clone()) };
        }
        let quant = self.quant.as_ref().and_then(|quant| quant.parse().ok());
        let plain = Entry::new(self.name.clone(), self.path.clone(), self.projector.clone(), quant, Origin::Home);
        let entry = plain.clone().with_directives(self.directives.clone().unwrap_or_default());
        let entry = entry.unwrap_or_else(|cause| Entry { fault: Some(cause.to_string()), ..plain });
        let entry = entry.with_loras(self.adapters.iter().map(|path| Lora::new(path, 1.0)));
        Entry { digest: self.digest.clone().unwrap_or(entry.digest), ..entry }
    }

    /// Its entry, with the time of the `file` in which it is kept.
    fn entry_in(&self, file: &Path) -> Entry {
        let entry = self.to_entry();
        let modified = file.metadata().and_then(|file| file.modified()).unwrap_or(entry.modified);
        Entry { modified, ..entry }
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
    root: PathBuf,
    folder: PathBuf,
    pub blobs: Blobs,
}

impl Home {
    pub fn new(home: &Path) -> Home {
        let root = absolute(home);
        Home { folder: root.join("models"), blobs: Blobs::new(&root), root }
    }

    fn record_path(&self, name: &str) -> PathBuf {
        self.folder.join(hash(normalize_name(name))).with_extension("json")
    }

    /// Each record that can be read, with its path.
    fn records(&self) -> impl Iterator<Item = (PathBuf, Record)> {
        folder::children(&self.folder).into_iter().filter_map(|file| match Record::read(&file, &self.root) {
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
        self.records().map(|(file, record)| record.entry_in(&file)).collect()
    }

    /// Pulls from Hugging Face.
    pub fn pull(&self, name: &str, offline: bool, progress: &dyn Fn(Download)) -> Result<Entry> {
        let fetched = RefCell::new(BTreeSet::new());
        let location = pull(name, offline, &|download| {
            fetched.borrow_mut().insert(download.file.to_owned());
            progress(download);
        })?;
        let is_snapshot = |path: &&Path| path.parent().is_some_and(|parent| parent.ends_with("snapshots"));
        let path = absolute(&location.path);
        let snapshot = path.ancestors().find(is_snapshot).unwrap_or(&path);
        self.insert(Record {
            projector: location.projector.as_deref().map(absolute),
            quant: location.quant.map(|quant| quant.to_string()),
            downloaded: fetched.take().iter().map(|file| snapshot.join(file)).collect(),
            ..Record::new(name, path)
        })
    }

    pub fn copy(&self, entry: &Entry, name: &str) -> Result<Entry> {
        let mut record = Record::like(name, entry);
        if record.manifest.is_some() {
            // These are read from the manifest each time.
            record.adapters.clear();
            record.directives = None;
        } else if record.directives.is_some() || self.blobs.containing(&record.path).is_some() {
            record.directives.get_or_insert_default();
            record.digest = Some(entry.digest.clone());
        }
        self.insert(record)
    }

    /// Forgets a name. A downloaded file is deleted with the last name that uses it.
    pub fn remove(&self, name: &str) -> Result<()> {
        let _lock = self.lock()?;
        let file = self.record_path(name);
        let removed = match Record::read(&file, &self.root) {
            Err(Error::NotFound(_)) => {
                return Err(Error::UnknownModel(format!("model '{name}' not found. It has been deleted already.")));
            }
            record => record?,
        };
        std::fs::remove_file(&file).map_err(|cause| unwritable(&file, cause))?;
        self.remove_unused_blobs(&removed)?;
        let mut others = Vec::from_iter(self.records());
        for link in removed.downloaded {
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

    /// Deletes the blobs of a record that is not on disk, unless another record uses them.
    fn remove_unused_blobs(&self, record: &Record) -> Result<()> {
        let blobs_of = |record: &Record| Vec::from_iter(record.files().filter_map(|path| self.blobs.containing(path)));
        let mut unused = blobs_of(record);
        for file in folder::children(&self.folder) {
            match Record::read(&file, &self.root) {
                Ok(other) => unused.retain(|blob| !blobs_of(&other).contains(blob)),
                Err(Error::NotFound(_)) => {}
                // A record that cannot be read, such as a newer Tallow's, may use any of them.
                Err(_) => return Ok(()),
            }
        }
        unused.iter().try_for_each(|blob| blobs::remove(blob))
    }

    /// Adds a record. If it replaces one of the same name, it takes over that one's downloads.
    pub fn insert(&self, mut record: Record) -> Result<Entry> {
        let _lock = self.lock()?;
        let file = self.record_path(&record.name);
        let replaced = Record::read(&file, &self.root).unwrap_or_default();
        record.downloaded.extend(replaced.downloaded.iter().cloned());
        if let Err(cause) = self.keep_files(&mut record).and_then(|()| self.save(&file, &record)) {
            self.remove_unused_blobs(&record).ok();
            return Err(cause);
        }
        self.remove_unused_blobs(&replaced)?;
        self.blobs.sweep_incoming();
        Ok(record.entry_in(&file))
    }

    fn keep_files(&self, record: &mut Record) -> Result<()> {
        record.files_mut().try_for_each(|path| self.blobs.keep(path))?;
        // A delete of the last other name may have taken the files since they were found.
        if !record.path.exists() {
            let name = &record.name;
            let path = record.path.display();
            return Err(Error::UnknownModel(format!("cannot keep {name:?}: {path} is gone. Get the model again.")));
        }
        Ok(())
    }

    fn save(&self, file: &Path, record: &Record) -> Result<()> {
        let mut stored = record.clone();
        stored.version = if record.directives.is_some() { VERSION } else { 1 };
        for path in stored.files_mut().filter(|path| record.directives.is_some() && path.starts_with(&self.blobs.kept))
        {
            *path = path.strip_prefix(&self.root).unwrap_or(path).to_owned();
        }
        let write =
            || -> io::Result<()> { crate::files::write_whole(file, [&serde_json::to_vec_pretty(&stored)?[..]]) };
        write().map_err(|cause| unwritable(file, cause))
    }
}

/// Deletes the file behind a link in the Hugging Face cache, and then the link. Either may be gone already.
fn remove_download(link: &Path) -> Result<()> {
    if let Ok(blob) = link.canonicalize() {
        blobs::remove(&blob)?;
    }
    blobs::remove(link)
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

pub(super) fn unwritable(path: &Path, cause: io::Error) -> Error {
    Error::Io(format!("cannot change {}: {cause}. Make room, or set TALLOW_HOME to another folder.", path.display()))
}
