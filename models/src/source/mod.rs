//! A model's files: finding them, and reading their headers.

mod adapter;
mod experts;
mod file;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod inner_encoder;
mod locate;
mod metadata;
mod names;
mod overrides;
mod piece;
pub(crate) mod quantized;
pub(crate) mod quirks;
#[cfg(feature = "hub")]
mod registry;
mod registry_name;
pub(crate) mod safetensors;
mod spellings;
mod tensors;
#[cfg(feature = "hub")]
mod transfer;

use std::path::{Component, Path, PathBuf};

pub use adapter::{Adapter, scale_in_weights};
pub use file::{read_json, read_text};
pub(crate) use inner_encoder::InnerEncoder;
pub use locate::{Download, Location, after_hub, is_hub_name, locate, locate_path, pull};
pub(crate) use metadata::{FromValue, Metadata, Value};
pub use names::{begins_model, model_files, model_name, projector_beside, weight_files};
pub use overrides::{Overrides, RopeOverrides, Setting};
pub(crate) use piece::{Encoding, Piece};
#[cfg(feature = "hub")]
pub use registry::Registry;
pub use registry_name::RegistryName;
pub(crate) use tensors::{Tensor, Tensors};

use crate::error::{Error, Result};

/// A GGUF file (the first, if it has shards) or a transformers folder.
#[derive(Debug)]
pub struct Source {
    path: PathBuf,
    header: Option<gguf::Header>,
    /// Those for a GGUF file are in its header already.
    pub(crate) overrides: Overrides,
    /// The settings as the file has them, if [`quirks`] has changed some that decide the graph.
    pub(crate) unrepaired: Option<Metadata>,
}

impl Source {
    /// Reads a GGUF file's header, or checks that a folder is a model's. The weights need not be there.
    pub fn open(path: &Path) -> Result<Source> {
        Source::open_with(path, &Overrides::default())
    }

    /// Like [`Source::open`], with some settings replaced.
    pub fn open_with(path: &Path, overrides: &Overrides) -> Result<Source> {
        let mut unrepaired = None;
        let header = if path.is_dir() {
            check_folder(path)?;
            None
        } else {
            let mut header = gguf::Header::read(path)?;
            header.check_first()?;
            let tensor_facts = header.tensor_facts();
            let settings = &mut header.metadata;
            if quirks::gemma3::is_ollamas(settings) && *overrides == Overrides::default() {
                unrepaired = Some(settings.without_tokenizer());
            }
            overrides.fill_in_template(settings);
            quirks::repair_settings(settings, tensor_facts);
            overrides.apply_to_gguf(settings);
            Some(header)
        };
        Ok(Source { path: path.to_owned(), header, overrides: overrides.clone(), unrepaired })
    }

    /// The file or folder, as it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The header's settings, if this is a GGUF file.
    pub(crate) fn gguf(&self) -> Option<&Metadata> {
        self.header.as_ref().map(|header| &header.metadata)
    }

    /// Whether this is the GGUF file of a vision encoder and its projector.
    pub fn is_projector(&self) -> bool {
        self.gguf().is_some_and(|header| matches!(header.get("general.architecture"), Ok(Some("clip"))))
    }

    /// The folder, if this is a transformers model.
    pub fn folder(&self) -> Option<&Path> {
        self.header.is_none().then_some(&self.path)
    }

    /// The file's name without shard number and extension, or the folder's name; `owner/name` in a hub cache.
    pub fn name(&self) -> String {
        // A file's link is not followed: in a hub cache it leads to a hash.
        let Some(folder) = self.folder() else { return model_name(&self.path) };
        let folder = folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
        let names = Vec::from_iter(folder.iter().map(|name| name.to_string_lossy()));
        // In a hub cache, a model's folder is `models--OWNER--NAME/snapshots/COMMIT`.
        if let [.., repository, snapshots, _commit] = &names[..]
            && snapshots == "snapshots"
            && let Some(repository) = repository.strip_prefix("models--")
        {
            return repository.replacen("--", "/", 1);
        }
        names.last().map(|name| name.to_string()).unwrap_or_default()
    }

    /// Reads the header of every shard, and checks that each tensor is whole.
    pub(crate) fn tensors(&self) -> Result<Tensors> {
        match &self.header {
            Some(header) => {
                let tensors = header.tensors()?.renamed(|name| quirks::tensor_name(&header.metadata, name));
                Ok(tensors.unfused(&header.metadata))
            }
            None => safetensors::tensors(&self.path),
        }
    }
}

fn check_folder(folder: &Path) -> Result<()> {
    if ["config.json", "tokenizer.json", "tekken.json"].iter().any(|name| folder.join(name).exists()) {
        return Ok(());
    }
    let paths = folder.read_dir().map_err(|cause| Error::io(folder, cause))?.flatten().map(|entry| entry.path());
    let way_out = match paths.filter(|path| path.extension().is_some_and(|extension| extension == "gguf")).min() {
        Some(file) => format!("Give a GGUF file in it, such as {}.", file.display()),
        None => "Give a GGUF file, a transformers folder or a hub name.".to_owned(),
    };
    Err(Error::NotFound(format!("{} is not a model: it has no config.json. {way_out}", folder.display())))
}

fn check_shard_exists(shard: &Path) -> Result<()> {
    if shard.exists() {
        return Ok(());
    }
    Err(Error::NotFound(format!("shard {} is missing. Download it to the same folder as the others.", shard.display())))
}

/// Whether joining `name` to a folder stays directly inside that folder, on any system.
fn is_file_name(name: &str) -> bool {
    let plain = !name.contains(|c: char| c.is_control() || matches!(c, '/' | '\\' | ':'));
    plain && matches!(Path::new(name).components().next(), Some(Component::Normal(_)))
}

/// A digest's hex digits.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
