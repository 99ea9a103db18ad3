//! The models in a folder: its GGUF files, its transformers folders, and the GGUF files one level down.

use std::path::{Path, PathBuf};

use tallow_models::source::{begins_model, model_name, projector_beside};

use super::entry::{Entry, Origin};

/// What a folder holds, in order. Hidden files are left out, and a folder that cannot be read is empty.
pub(super) fn children(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(paths.filter(|child| !child.file_name().as_encoded_bytes().starts_with(b".")));
    paths.sort_by_key(|child| child.file_name());
    paths.into_iter().map(|child| child.path()).collect()
}

pub(super) fn entries(folder: &Path) -> Vec<Entry> {
    let is_model = |path: &PathBuf| path.to_str().is_some_and(begins_model) && path.is_file();
    let entry = |named: &Path, path, projector| Entry::new(model_name(named), path, projector, None, Origin::Folder);
    let mut entries = Vec::new();
    for child in children(folder) {
        if is_model(&child) || child.join("config.json").is_file() {
            entries.push(entry(&child, child.clone(), None));
            continue;
        }
        let files = Vec::from_iter(children(&child).into_iter().filter(is_model));
        for file in &files {
            entries.push(entry(if files.len() == 1 { &child } else { file }, file.clone(), projector_beside(file)));
        }
    }
    entries
}
