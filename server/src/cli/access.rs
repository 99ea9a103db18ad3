//! The flags that say who may use the server.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::ollama_env;
use crate::api::Guard;

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
pub struct AccessFlags {
    /// Ask every request for one of these keys, separated by commas; may be repeated
    #[arg(long, value_name = "KEY", value_delimiter = ',', hide_env_values = true)]
    api_key: Vec<String>,
    /// A file with one key on each line, and comments after "# "; may be repeated
    #[arg(long, value_name = "FILE")]
    api_key_file: Vec<PathBuf>,
    /// A further name by which a server on loopback may be called; * stands for any text; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// A further origin whose pages may call the server, as in https://*.example.com; may be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
}

impl AccessFlags {
    /// An empty key or key file is an error, because such a mistake would otherwise leave the server open.
    pub fn keys(&self) -> Result<Vec<String>> {
        let mut keys = Vec::from_iter(self.api_key.iter().map(|key| key.trim().to_owned()));
        ensure!(!keys.iter().any(String::is_empty), "--api-key is empty. Give a key, or leave the flag out.");
        for file in &self.api_key_file {
            let text = tallow::read_text(file)?;
            let before = keys.len();
            let is_key = |line: &&str| !line.is_empty() && line.split_whitespace().next() != Some("#");
            keys.extend(text.lines().map(str::trim).filter(is_key).map(str::to_owned));
            if keys[before..].iter().any(|key| key.starts_with('#')) {
                tracing::warn!(
                    "a key in {} begins with #. If that is a comment, put a space after the #",
                    file.display()
                );
            }
            ensure!(keys.len() > before, "{} holds no key. Write one on each line.", file.display());
        }
        Ok(keys)
    }

    pub fn guard(&self, keys: &[String], address: IpAddr) -> Guard {
        let on_loopback = address.to_canonical().is_loopback();
        if !on_loopback && keys.is_empty() {
            tracing::warn!(
                "the server is open to the network with no --api-key: whoever reaches it can use it, and pull or \
                 delete models"
            );
        }
        let ollamas_origins = self.allow_origin.is_empty().then(ollama_env::origins).flatten();
        Guard::new(keys, on_loopback, &self.allow_host, ollamas_origins.as_ref().unwrap_or(&self.allow_origin))
    }
}
