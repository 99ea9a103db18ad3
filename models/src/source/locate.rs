//! From what the user typed to files on this machine.

use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::Overrides;
use crate::Quant;
use crate::error::{Error, Result};

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Download<'a> {
    /// Its name in the repository.
    pub file: &'a str,
    /// Bytes on disk, those of an earlier attempt included.
    pub done: u64,
    /// Bytes in the whole file.
    pub total: u64,
}

/// Where a model is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// What to give [`super::Source::open`].
    pub path: PathBuf,
    /// The vision projector that a GGUF repository has for it.
    pub projector: Option<PathBuf>,
    /// What `owner/name:quant` asked for, if the repository holds safetensors, which are quantized on load.
    pub quant: Option<Quant>,
}

/// Finds a GGUF file or transformers folder. If no such path exists, `owner/name[:quant]` is taken from the hub's
/// cache, and unless `offline`, downloaded to it first if need be. Its settings are checked before its weights are
/// downloaded, unless there are `overrides`, which may mend them.
pub fn locate(model: &str, offline: bool, overrides: &Overrides, progress: &dyn Fn(Download)) -> Result<Location> {
    let path = Path::new(model);
    match (path.metadata(), HubName::parse(model)) {
        (Ok(_), _) => Ok(Location { path: path.to_owned(), projector: None, quant: None }),
        (Err(_), Some(name)) => from_hub(&name, offline, *overrides == Overrides::default(), progress),
        (Err(cause), None) if cause.kind() == ErrorKind::NotFound => Err(Error::NotFound(format!(
            "{model} does not exist. Give a GGUF file, a transformers folder, or a hub name as owner/name[:quant]."
        ))),
        (Err(cause), None) => Err(Error::io(path, cause)),
    }
}

/// Like [`locate`], but never takes `path` for a hub name.
pub fn locate_path(path: &Path) -> Result<Location> {
    match path.metadata() {
        Ok(_) => Ok(Location { path: path.to_owned(), projector: None, quant: None }),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Err(Error::NotFound(format!(
            "{} does not exist. Give a GGUF file or a transformers folder.",
            path.display()
        ))),
        Err(cause) => Err(Error::io(path, cause)),
    }
}

/// Like [`locate`], but never takes `name` for a path.
pub fn pull(name: &str, offline: bool, progress: &dyn Fn(Download)) -> Result<Location> {
    let not_a_hub_name = || Error::NotFound(format!("{name} is not a hub name. Write hf.co/owner/name[:quant]."));
    from_hub(&HubName::parse(name).ok_or_else(not_a_hub_name)?, offline, true, progress)
}

#[cfg(feature = "hub")]
fn from_hub(name: &HubName, offline: bool, checks_first: bool, progress: &dyn Fn(Download)) -> Result<Location> {
    let mut hub = super::hub::Hub::new(|key| std::env::var_os(key))?;
    hub.offline |= offline;
    hub.checks_first = checks_first;
    hub.locate(name, progress)
}

#[cfg(not(feature = "hub"))]
fn from_hub(name: &HubName, _: bool, _: bool, _: &dyn Fn(Download)) -> Result<Location> {
    Err(Error::NotFound(format!("{name} does not exist here, and downloads need Tallow's `hub` feature.")))
}

/// Whether this has the form of a repository on the hub.
pub fn is_hub_name(name: &str) -> bool {
    HubName::parse(name).is_some()
}

/// What follows the hub's address, if a name begins with that.
pub fn after_hub(name: &str) -> Option<&str> {
    let address = name.strip_prefix("https://").unwrap_or(name);
    ["hf.co/", "huggingface.co/"].iter().find_map(|host| address.strip_prefix(host))
}

/// `owner/name[:tag]`, whose parts are safe in a path and in a URL.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct HubName<'a> {
    pub repository: &'a str,
    pub tag: Option<&'a str>,
}

impl HubName<'_> {
    pub fn parse(model: &str) -> Option<HubName<'_>> {
        let after_host = after_hub(model);
        let name = after_host.unwrap_or(model);
        let (repository, tag) = match name.split_once(':') {
            Some((repository, tag)) => (repository, Some(tag)),
            None => (name, None),
        };
        let (owner, model_name) = repository.split_once('/')?;
        let is_safe = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        if !is_safe(owner) || !is_safe(model_name) || !tag.is_none_or(is_safe) {
            return None;
        }
        // The cache's folder names use `--` for the slash, so a name that has it would be ambiguous there.
        if repository.contains("--") {
            return None;
        }
        // Without the hub's address, `models/x.gguf` is far likelier a mistyped path than a repository.
        if after_host.is_none() && model_name.ends_with(".gguf") {
            return None;
        }
        Some(HubName { repository, tag: tag.filter(|tag| *tag != "latest") })
    }
}

impl fmt::Display for HubName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.repository)?;
        self.tag.map_or(Ok(()), |tag| write!(f, ":{tag}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hub_names_are_told_from_paths() {
        let parts = |model| HubName::parse(model).map(|name| (name.repository, name.tag));
        assert_eq!(parts("a/b-1.5B:Q4_K_M"), Some(("a/b-1.5B", Some("Q4_K_M"))));
        assert_eq!(parts("hf.co/a/b.gguf:latest"), Some(("a/b.gguf", None)));
        assert_eq!(parts("https://huggingface.co/a/b"), Some(("a/b", None)));
        for path in ["", "a", "./a", "../a", "a/..", "/a/b", "a/b/c", "a/b.gguf", "a/b?x", "a--b/c", "a/b:", "a/b:../c"]
        {
            assert_eq!(parts(path), None, "{path}");
        }
    }
}
