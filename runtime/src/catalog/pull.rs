//! Pulling a model from an Ollama registry. Its small layers go into its record, and the large ones become blobs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use tallow_models::source::{Registry, RegistryName, Source};

use super::blobs::Blobs;
use super::entry::{Entry, hash};
use super::home::{Home, Record, unwritable};
use super::manifest::{Layer, Manifest};
use crate::{Download, Error, Result};

pub(super) struct Pull<'a> {
    pub home: &'a Home,
    /// An Ollama store. What it has need not be downloaded.
    pub ollama: Option<&'a Path>,
    pub insecure: bool,
    pub progress: &'a dyn Fn(Download),
}

impl Pull<'_> {
    /// Keeps the model under `name`, which is how the user wrote `parsed`.
    pub fn run(&self, name: &str, parsed: RegistryName) -> Result<Entry> {
        let cannot_run = |cause: Error| Error::Unsupported(format!("Tallow cannot run {name}: {cause}"));
        let registry = Registry::new(parsed, self.insecure)?;
        let json = registry.manifest()?;
        let manifest: Manifest = serde_json::from_slice(&json).map_err(|cause| {
            Error::Download(format!(
                "the manifest of {name} cannot be read: {cause}. Check the registry and any proxy."
            ))
        })?;
        let model = manifest.model().map_err(cannot_run)?;
        let read = |layer: &Layer| {
            let bytes = registry.small_layer(layer.digest()?.digits())?;
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        let config = manifest.config(&read)?;
        if !config.model_family.is_empty() {
            tallow_models::check_architecture(&config.model_family).map_err(|cause| cannot_run(cause.into()))?;
        }
        let directives = manifest.directives(config, &read)?;
        directives.preset().map_err(cannot_run)?;

        let fetch = |layer| self.fetch(&registry, layer);
        let weights = fetch(model)?;
        if let Err(cause) = Source::open(&weights) {
            self.home.blobs.discard_incoming(&weights);
            return Err(cannot_run(cause.into()));
        }
        let mut record = Record::new(name, weights);
        record.projector = manifest.layers("projector").next().map(fetch).transpose()?;
        record.adapters = manifest.layers("adapter").map(fetch).collect::<Result<_>>()?;
        record.directives = Some(directives);
        record.digest = Some(hash(json));
        self.home.insert(record)
    }

    fn fetch(&self, registry: &Registry, layer: &Layer) -> Result<PathBuf> {
        let blobs = &self.home.blobs;
        let digest = layer.digest()?;
        let name = digest.file_name();
        if let Some(path) = blobs.find(&digest) {
            return Ok(path);
        }
        let _lock = BlobLock::wait_for(blobs, &name)?;
        let in_ollama = self.ollama.map(|store| store.join("blobs").join(&name));
        if let Some(blob) = in_ollama.filter(|blob| blob.exists())
            && let Err(cause) = blobs.adopt(&blob)
        {
            tracing::warn!("downloading a layer that Ollama's store has, because {cause}");
        }
        // That, or whoever held the lock, may have done the work.
        if let Some(path) = blobs.find(&digest) {
            return Ok(path);
        }
        let partial = blobs.incoming_path(&format!("{name}.partial"))?;
        registry.download(digest.digits(), layer.size, &partial, self.progress)?;
        let path = blobs.incoming_path(&name)?;
        fs::rename(partial, &path).map_err(|cause| unwritable(&path, cause))?;
        Ok(path)
    }
}

/// Keeps two pulls, in any processes, from writing one partial file. The lock ends when the file is closed.
struct BlobLock {
    _file: File,
}

impl BlobLock {
    fn wait_for(blobs: &Blobs, name: &str) -> Result<BlobLock> {
        let path = blobs.incoming_path(&format!("{name}.lock"))?;
        let file = File::create(&path).map_err(|cause| unwritable(&path, cause))?;
        // Some network file systems have no locks. The digest is checked all the same.
        file.lock().ok();
        Ok(BlobLock { _file: file })
    }
}
