//! Creating a model from another, or from files, with the directives of a Modelfile.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tallow_models::source::{Source, begins_model, is_hub_name, model_files};

use super::blobs::{Blobs, Digest, Upload};
use super::entry::{Entry, Origin, hash};
use super::home::Record;
use super::{Catalog, Directives, Modelfile, folder, may_be_ollamas};
use crate::{Download, Error, Quant, Result};

/// Blobs, by the relative paths that their files had.
pub type Files = BTreeMap<String, Digest>;

/// What `/api/create` asks for.
#[derive(Debug, Default)]
pub struct Creation {
    /// The model to start from. It is pulled if the catalog lacks it.
    pub from: Option<String>,
    /// Or else GGUF files, or a transformers folder.
    pub files: Files,
    /// GGUF adapters, or a PEFT folder. They replace those of `from`.
    pub adapters: Files,
    /// What the weights are quantized to on load.
    pub quant: Option<Quant>,
    /// What is not set here comes from `from`.
    pub directives: Directives,
}

/// A model's GGUF file or folder, and its projector.
#[derive(Default)]
struct Weights {
    model: Option<PathBuf>,
    projector: Option<PathBuf>,
}

fn is_safetensors(files: &Files) -> bool {
    files.keys().any(|name| name.ends_with(".safetensors"))
}

fn find_weights(blobs: &Blobs, files: &Files) -> Result<Weights> {
    if is_safetensors(files) {
        return Ok(Weights { model: Some(blobs.folder_of(files)?), projector: None });
    }
    // Shards find each other by their names.
    let has_shards = files.keys().any(|name| name.ends_with(".gguf") && name.contains("-00001-of-"));
    let folder = has_shards.then(|| blobs.folder_of(files)).transpose()?;
    let mut weights = Weights::default();
    for (name, digest) in files {
        let is_later_shard = name.contains("-of-") && !begins_model(name);
        // Ollama's command sends the JSON files that lie beside GGUF files too.
        if is_later_shard || name.ends_with(".json") || name.ends_with(".jinja") {
            continue;
        }
        let path = match &folder {
            Some(folder) => folder.join(name),
            None => blobs.require(digest)?,
        };
        let source = Source::open(&path).map_err(|cause| Error::Invalid(format!("{name:.80}: {cause}")))?;
        let place = if source.is_projector() { &mut weights.projector } else { &mut weights.model };
        if place.replace(path).is_some() {
            return Err(Error::Invalid(format!(
                "{name:.80} is one GGUF file too many. Give one model, and its projector."
            )));
        }
    }
    Ok(weights)
}

/// Copies in a file with its shards, or what a model needs of a folder.
fn import(blobs: &Blobs, path: &Path, files: &mut Files) -> Result<()> {
    let root = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
    let mut sources = model_files(path);
    if path.is_dir() {
        let is_wanted = |file: &PathBuf| file.extension().is_some_and(|kind| kind == "json" || kind == "gguf");
        sources.extend(folder::children(path).into_iter().filter(is_wanted));
        sources.retain(|file| file.exists());
    }
    for source in sources {
        let name = source.strip_prefix(root).unwrap_or(&source).to_string_lossy().replace('\\', "/");
        let digest = blobs.import(&source)?;
        if files.get(&name).is_some_and(|earlier| *earlier != digest) {
            if let Some(path) = blobs.find(&digest) {
                blobs.discard_incoming(&path);
            }
            return Err(Error::Invalid(format!(
                "two of the Modelfile's files are called {name}. Rename one, or use GGUF."
            )));
        }
        files.insert(name, digest);
    }
    Ok(())
}

/// A path in a Modelfile is relative to its folder, or with `~` to the user's.
fn resolve(path: &str, folder: &Path) -> PathBuf {
    match (Path::new(path).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    }
}

#[doc(hidden)]
impl Catalog {
    pub fn has_blob(&self, digest: &Digest) -> Result<bool> {
        Ok(self.sources.home()?.blobs.find(digest).is_some())
    }

    pub fn begin_blob(&self, digest: Digest) -> Result<Upload> {
        self.sources.home()?.blobs.begin(digest)
    }

    /// Keeps a new model under `name`, in place of any that was created, pulled or copied under it.
    pub fn create(&self, name: &str, creation: Creation, progress: &dyn Fn(Download)) -> Result<Entry> {
        let home = self.sources.home()?;
        self.sources.check_new_name(name)?;
        let Creation { from, files, adapters, quant, directives } = creation;
        let directives = directives.with_plain_line_breaks();
        directives.check()?;

        let Weights { model, projector } = find_weights(&home.blobs, &files)?;
        let mut record = match (model, from) {
            (Some(path), _) => Record::new(name, path),
            (None, Some(parent)) => self.record_like(name, &parent, progress)?,
            (None, None) => {
                return Err(Error::Invalid("there is no model to create from. Give `from` or `files`.".into()));
            }
        };
        record.projector = projector.or(record.projector);
        record.quant = quant.map(|quant| quant.to_string()).or(record.quant);
        if is_safetensors(&adapters) {
            record.adapters = vec![home.blobs.folder_of(&adapters)?];
        } else if !adapters.is_empty() {
            record.adapters = adapters.values().map(|digest| home.blobs.require(digest)).collect::<Result<_>>()?;
        }
        record.directives = Some(directives.inheriting(&record.directives.unwrap_or_default()));
        let file_names = Vec::from_iter(record.files().map(|path| path.file_name()));
        record.digest =
            Some(hash(format!("{file_names:?} {:?} {:?} {:?}", record.quant, record.directives, record.digest)));

        if let Err(cause) = self.info(&record.to_entry()) {
            for folder in record.files().filter(|path| path.is_dir()) {
                home.blobs.discard_incoming(folder);
            }
            return Err(cause);
        }
        let entry = home.insert(record)?;
        // Blobs that went into a folder are not needed on their own.
        self.discard_blobs(files.values().chain(adapters.values()));
        Ok(entry)
    }

    /// The record of a model with the files and directives of `parent`.
    fn record_like(&self, name: &str, parent: &str, progress: &dyn Fn(Download)) -> Result<Record> {
        let parent = match self.find(parent) {
            Err(Error::UnknownModel(_)) => self.pull(parent, progress)?,
            found => found?,
        };
        parent.check_runnable()?;
        if parent.origin == Origin::Given && parent.loras.iter().any(|lora| lora.scale != 1.0) {
            return Err(Error::Invalid(format!(
                "{:?} has a scaled adapter, which a Modelfile cannot have.",
                parent.name
            )));
        }
        let mut record = Record::like(name, &parent);
        record.digest = Some(parent.digest.clone());
        // The new model is to outlive Ollama's store.
        if record.manifest.take().is_some() {
            let blobs = &self.sources.home()?.blobs;
            for path in record.files_mut() {
                *path = blobs.require(&blobs.adopt(path)?)?;
            }
        }
        Ok(record)
    }

    fn discard_blobs<'a>(&self, digests: impl Iterator<Item = &'a Digest>) {
        let Ok(home) = self.sources.home() else { return };
        for path in digests.filter_map(|digest| home.blobs.find(digest)) {
            home.blobs.discard_incoming(&path);
        }
    }

    /// Like [`Catalog::create`], for a Modelfile whose paths are relative to `folder`. Their files are copied.
    pub fn create_from(
        &self,
        name: &str,
        modelfile: Modelfile,
        folder: &Path,
        quant: Option<Quant>,
        progress: &dyn Fn(Download),
    ) -> Result<Entry> {
        let blobs = &self.sources.home()?.blobs;
        self.sources.check_new_name(name)?;
        modelfile.directives.check()?;
        let mut files = Files::new();
        let mut adapters = Files::new();
        let import_and_create = || {
            let mut from = None;
            for source in modelfile.from {
                let path = resolve(&source, folder);
                let is_name = || self.find(&source).is_ok() || is_hub_name(&source) || may_be_ollamas(&source, folder);
                let is_in_a_folder = source.split_once('/').is_some_and(|(first, _)| folder.join(first).is_dir());
                if !path.exists() && !is_in_a_folder && is_name() {
                    from = Some(source);
                } else {
                    import(blobs, &path, &mut files)?;
                }
            }
            for source in &modelfile.adapters {
                import(blobs, &resolve(source, folder), &mut adapters)?;
            }
            let directives = modelfile.directives;
            self.create(
                name,
                Creation { from, files: files.clone(), adapters: adapters.clone(), quant, directives },
                progress,
            )
        };
        import_and_create().inspect_err(|_| self.discard_blobs(files.values().chain(adapters.values())))
    }
}
