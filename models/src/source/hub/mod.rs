//! Models from the Hugging Face hub, kept in the cache that its own tools use.

mod cache;
mod choose;
mod client;
mod download;
#[cfg(test)]
mod mock;
mod refusal;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::path::PathBuf;

use super::locate::HubName;
use super::{Download, Location, read_text};
use crate::error::{Error, Result};
use cache::Cache;
use choose::{Files, choose};
use client::Client;

/// Where the hub and its cache are, as the environment says.
pub(super) struct Hub {
    endpoint: String,
    token: Option<String>,
    cache: PathBuf,
    pub offline: bool,
    /// Whether a model that cannot run is refused before its weights are downloaded.
    pub checks_first: bool,
}

impl Hub {
    /// `env` gives an environment variable's value. An empty value counts as unset.
    pub fn new(env: impl Fn(&str) -> Option<OsString>) -> Result<Hub> {
        let text = |key| Some(env(key)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty());
        let path = |key| {
            let path = PathBuf::from(env(key).filter(|path| !path.is_empty())?);
            // No shell expands the tilde in a unit file or an env file.
            if let Ok(rest) = path.strip_prefix("~")
                && let Some(home) = std::env::home_dir()
            {
                return Some(home.join(rest));
            }
            Some(path)
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or(caches.map(|caches| caches.join("huggingface")));
        let in_home = |name| Some(home.as_ref()?.join(name));
        let stored_token = || {
            let file = path("HF_TOKEN_PATH").or(in_home("token"))?;
            Some(read_text(&file).ok()?.trim().to_owned())
        };
        let no_home = || Error::Download("there is no home folder to keep downloads in. Set HF_HOME.".into());
        Ok(Hub {
            checks_first: true,
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            token: text("HF_TOKEN").or_else(stored_token).filter(|token| !token.is_empty()),
            cache: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or(in_home("hub")).ok_or_else(no_home)?,
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|on| matches!(&*on.to_lowercase(), "1" | "on" | "yes" | "true")),
        })
    }

    /// The newest version of a model or, when the hub does not give it, the cached one.
    pub fn locate(&self, name: &HubName, progress: &dyn Fn(Download)) -> Result<Location> {
        let cache = Cache::new(&self.cache, name.repository);
        let cached = cache.snapshots().into_iter().find_map(|snapshot| {
            let files =
                Files { names: &cache::files_in(&snapshot), fetch: &|_| Ok(()), peek: &|_| None, checks_first: true };
            choose(name, &snapshot, files).ok()
        });
        if self.offline {
            return cached.ok_or_else(|| {
                let cache = self.cache.display();
                Error::NotFound(format!(
                    "{name} is not in {cache}, and --offline or HF_HUB_OFFLINE is set. Unset it to download."
                ))
            });
        }
        match (self.download(name, &cache, cached.is_some(), progress), cached) {
            (Err(cause), Some(cached)) => {
                tracing::warn!("using the cached copy of {name}, because {cause}");
                Ok(cached)
            }
            (result, _) => result,
        }
    }

    fn download(&self, name: &HubName, cache: &Cache, cached: bool, progress: &dyn Fn(Download)) -> Result<Location> {
        let client = Client::new(&self.endpoint, self.token.as_deref(), name.repository, cached)?;
        let listing = client.list()?;
        let names: Vec<_> = listing.files.keys().cloned().collect();
        let fetch = |file: &str| download::fetch(&client, cache, &listing.commit, &listing.files[file], progress);
        let peek = |file: &str| download::peek(&client, &listing.commit, &listing.files[file]);
        let location = choose(
            name,
            &cache.snapshot(&listing.commit),
            Files { names: &names, fetch: &fetch, peek: &peek, checks_first: self.checks_first },
        )?;
        cache.set_main(&listing.commit)?;
        Ok(location)
    }
}
