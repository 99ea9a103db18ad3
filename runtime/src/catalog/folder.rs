//! The models in a folder: its GGUF files, its transformers folders, and the GGUF files one level down.

use std::path::{Path, PathBuf};

use tallow_models::source::{begins_model, model_name, projector_beside};

use super::entry::{Entry, Origin};

/// What a folder holds, sorted by name. Hidden files are left out, and a folder that cannot be read is empty.
pub(super) fn children(folder: &Path) -> Vec<PathBuf> {
    let Ok(listing) = folder.read_dir() else { return Vec::new() };
    let mut children = Vec::from_iter(listing.flatten());
    children.retain(|child| !child.file_name().as_encoded_bytes().starts_with(b"."));
    children.sort_by_key(|child| child.file_name());
    children.into_iter().map(|child| child.path()).collect()
}

pub(super) fn entries(folder: &Path) -> Vec<Entry> {
    let is_gguf_model = |path: &PathBuf| path.to_str().is_some_and(begins_model) && path.is_file();
    let mut entries = Vec::new();
    for child in children(folder) {
        if is_gguf_model(&child) || child.join("config.json").is_file() {
            entries.push(Entry::new(model_name(&child), child, None, None, Origin::Folder));
            continue;
        }
        let files = Vec::from_iter(children(&child).into_iter().filter(is_gguf_model));
        for file in &files {
            // A subfolder's only model is named after the subfolder.
            let name = model_name(if files.len() == 1 { &child } else { file });
            entries.push(Entry::new(name, file.clone(), projector_beside(file), None, Origin::Folder));
        }
    }
    entries
}
