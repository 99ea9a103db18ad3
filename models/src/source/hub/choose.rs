//! Which of a repository's files a name means. The same rules read the hub's listing and a cached snapshot.

use std::path::Path;

use crate::definition::preflight;
use crate::error::{Error, Result, quoted};
use crate::source::locate::HubName;
use crate::source::names::{
    COMPANIONS, DENSE_WEIGHTS, Shard, begins_model, best_projector, is_drafter, is_drafter_word,
};
use crate::source::safetensors::{INDEX, SINGLE, shard_names};
use crate::source::{Location, Metadata};

/// What a name without a tag means, best first.
const DEFAULT_TAGS: [&str; 9] = ["Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16", "FP16"];

/// A repository's files, and how to get at them.
pub(super) struct Files<'a> {
    pub names: &'a [String],
    /// Brings one into the snapshot.
    pub fetch: &'a dyn Fn(&str) -> Result<()>,
    /// Reads the first settings of a GGUF file.
    pub peek: &'a dyn Fn(&str) -> Option<Metadata>,
    /// Whether a model that cannot run is refused before its weights are fetched.
    pub checks_first: bool,
}

/// Picks the files that the model needs, and fetches them into `snapshot`.
pub(super) fn choose(name: &HubName, snapshot: &Path, files: Files) -> Result<Location> {
    let Files { names: files, fetch, peek, checks_first } = files;
    let has = |file: &str| files.iter().any(|listed| listed == file);
    let fetch_all = |wanted: &[String]| match wanted.iter().find(|file| !has(file)) {
        Some(file) => Err(Error::NotFound(format!("{name} lacks the shard {}. Use another model.", quoted(file)))),
        None => wanted.iter().try_for_each(|file| fetch(file)),
    };
    let has_safetensors = has("config.json") && (has(SINGLE) || has(INDEX));
    let mut models = gguf_models(files);
    // A drafter is taken only if the tag asks for one, or if the repository has nothing else.
    let wants_drafter = name.tag.is_some_and(|tag| tag.split(['-', '.', '_']).any(is_drafter_word));
    if !wants_drafter && (has_safetensors || !models.iter().all(|file| is_drafter(file))) {
        models.retain(|file| !is_drafter(file));
    }
    let tagged = |tag: &str| models.iter().find(|file| has_tag(file, tag));
    let gguf = match name.tag {
        Some(tag) => tagged(tag),
        None => {
            let only = models.first().filter(|_| models.len() == 1 && !has_safetensors);
            DEFAULT_TAGS.into_iter().find_map(tagged).or(only)
        }
    };
    if let Some(&first) = gguf {
        if checks_first
            && !snapshot.join(first).exists()
            && let Some(settings) = peek(first)
        {
            preflight::check_leading_settings(&settings)?;
        }
        let projector = best_projector(first, files.iter().map(String::as_str));
        if let Some(projector) = projector {
            fetch(projector)?;
        }
        let shards = match Shard::parse(first) {
            Some(shard) => {
                // A count above the number of files fails anyway, so the clamp keeps a wild one from costing memory.
                let count = shard.count.clamp(1, files.len() + 1);
                (1..=count).map(|number| shard.sibling(number)).collect()
            }
            None => vec![first.to_owned()],
        };
        fetch_all(&shards)?;
        return Ok(Location {
            path: snapshot.join(first),
            projector: projector.map(|file| snapshot.join(file)),
            quant: None,
        });
    }
    if !has_safetensors {
        return Err(nothing_matches(name, &gguf_models(files)));
    }
    let quant = name
        .tag
        .map(str::parse)
        .transpose()
        .map_err(|cause: crate::UnknownQuant| Error::Unsupported(cause.to_string()))?;
    fetch("config.json")?;
    let is_needed = |file: &&str| has(file) && (*file != "tekken.json" || !has("tokenizer.json"));
    COMPANIONS.into_iter().filter(is_needed).try_for_each(fetch)?;
    // A snapshot that has either of these has passed the check before.
    if checks_first && ![SINGLE, INDEX].iter().any(|file| snapshot.join(file).exists()) {
        preflight::check_folder(snapshot)?;
    }
    // The model's own weights come last, so a snapshot that has them is whole.
    DENSE_WEIGHTS.into_iter().filter(is_needed).try_for_each(fetch)?;
    if has(SINGLE) {
        fetch(SINGLE)?;
    } else {
        fetch(INDEX)?;
        fetch_all(&Vec::from_iter(shard_names(&snapshot.join(INDEX))?))?;
    }
    Ok(Location { path: snapshot.to_owned(), projector: None, quant })
}

/// The GGUF files that begin a model. The shortest name comes first: the plain release, and one file before shards.
fn gguf_models(files: &[String]) -> Vec<&str> {
    let mut models: Vec<_> = files.iter().map(String::as_str).filter(|file| begins_model(file)).collect();
    models.sort_by_key(|file| (file.len(), *file));
    models
}

/// Whether `tag` is a whole part of the name: `Q4_K` is not in `x-Q4_K_M.gguf`, nor `F16` in `x-BF16.gguf`.
fn has_tag(file: &str, tag: &str) -> bool {
    let file = format!("/{}/", file.to_lowercase());
    let tag = tag.to_lowercase();
    file.match_indices(&tag).any(|(at, _)| {
        file[..at].ends_with(['-', '.', '_', '/']) && file[at + tag.len()..].starts_with(['-', '.', '/'])
    })
}

fn nothing_matches(name: &HubName, models: &[&str]) -> Error {
    let repository = name.repository;
    if models.is_empty() {
        return Error::Unsupported(format!("{repository} holds no GGUF or safetensors model. Use one that does."));
    }
    let files: Vec<_> = models.iter().take(40).map(|file| quoted(file)).collect();
    Error::NotFound(format!(
        "{repository} has no {} file. Write {repository}:QUANT for one of {}.",
        name.tag.unwrap_or(DEFAULT_TAGS[0]),
        files.join(", ")
    ))
}
