//! Ollama's registry, and others with its protocol: `/v2/OWNER/NAME/manifests/TAG` lists a model's layers, and
//! `/v2/OWNER/NAME/blobs/DIGEST` gives one.

use std::io;
use std::path::Path;

use sha2::{Digest, Sha256};
use ureq::http::Response;
use ureq::{Agent, Body};

use super::transfer::{Checksum, Failure, NO_TLS, Remote, Transfer, agent_config, cpu_can_do_tls};
use super::{Download, RegistryName, hex};
use crate::error::{Error, Result, quoted};

const DEFAULT_ENDPOINT: &str = "https://registry.ollama.ai";
const MANIFEST_TYPE: &str = "application/vnd.docker.distribution.manifest.v2+json";
/// The limit on a manifest, and on a layer that is read into memory.
const MAX_TEXT_BYTES: u64 = 4 << 20;

/// One model in a registry.
pub struct Registry {
    agent: Agent,
    endpoint: String,
    name: RegistryName,
}

impl Registry {
    /// `TALLOW_REGISTRY` stands in for Ollama's own registry. With `insecure`, a host that the name has gets plain HTTP.
    pub fn new(name: RegistryName, insecure: bool) -> Result<Registry> {
        let mirror = std::env::var("TALLOW_REGISTRY").ok().filter(|mirror| !mirror.trim().is_empty());
        let endpoint = match (&name.host, &mirror) {
            (Some(host), _) => format!("{}://{host}", if insecure { "http" } else { "https" }),
            (None, mirror) => mirror.as_deref().unwrap_or(DEFAULT_ENDPOINT).trim().trim_end_matches('/').to_owned(),
        };
        if !endpoint.starts_with("http://") && !endpoint.starts_with("https://") {
            let shown = quoted(&endpoint);
            return Err(Error::Download(format!(
                "TALLOW_REGISTRY is {shown}. Make it an http:// or https:// address."
            )));
        }
        let mut config = agent_config(&endpoint);
        if !cpu_can_do_tls() {
            if endpoint.starts_with("https:") {
                return Err(Error::Download(format!(
                    "{NO_TLS}. Pull the model with Ollama, whose store Tallow reads."
                )));
            }
            // A redirect could lead to TLS.
            config = config.max_redirects(0);
        }
        Ok(Registry { agent: config.build().into(), endpoint, name })
    }

    /// The manifest's JSON.
    pub fn manifest(&self) -> Result<Vec<u8>> {
        self.read(&format!("manifests/{}", self.name.tag))
    }

    /// A small layer, whose SHA-256 has these hex digits.
    pub fn small_layer(&self, digits: &str) -> Result<Vec<u8>> {
        let bytes = self.read(&format!("blobs/sha256:{digits}"))?;
        if hex(&Sha256::digest(&bytes)) != digits {
            return Err(Layer { registry: self, digits }.damaged());
        }
        Ok(bytes)
    }

    /// Downloads a layer to `path`, after what that holds of it already.
    pub fn download(&self, digits: &str, size: u64, path: &Path, progress: &dyn Fn(Download)) -> Result<()> {
        let remote = &Layer { registry: self, digits };
        let name = &format!("sha256:{digits}");
        Transfer { remote, name, size, checksum: Checksum::Sha256(digits), partial_path: path, progress }.run()
    }

    fn read(&self, path: &str) -> Result<Vec<u8>> {
        let body = self.get(path, 0)?.into_body().into_with_config().limit(MAX_TEXT_BYTES);
        Ok(body.read_to_vec().map_err(|cause| self.unreachable(&cause.to_string()))?)
    }

    fn get(&self, path: &str, start: u64) -> Result<Response<Body>, Failure> {
        let name = &self.name;
        let mut request = self.agent.get(format!("{}/v2/{}/{path}", self.endpoint, name.repository));
        if path.starts_with("manifests") {
            request = request.header("Accept", MANIFEST_TYPE);
        }
        if start > 0 {
            request = request.header("Range", format!("bytes={start}-"));
        }
        let response = request.call().map_err(|cause| self.unreachable(&cause.to_string()))?;
        let host = self.host();
        match response.status().as_u16() {
            200 | 206 => Ok(response),
            404 => Err(Error::NotFound(format!("{host} has no model {name}. Check its name and tag.")).into()),
            401 | 403 => Err(Error::NotFound(format!(
                "{host} does not give {name} without a sign-in, which Tallow lacks. Check its name. If it is private, \
                 pull it with Ollama, whose store Tallow reads."
            ))
            .into()),
            _ => Err(self.unreachable(&format!("it answered {}", response.status()))),
        }
    }

    fn unreachable(&self, cause: &str) -> Failure {
        let message =
            format!("cannot download {} from {}: {cause}. Check the network and try again.", self.name, self.host());
        Failure::Transient(Error::Download(message))
    }

    /// The endpoint, without any password in it.
    fn host(&self) -> &str {
        self.endpoint.rsplit('@').next().unwrap_or(&self.endpoint)
    }
}

struct Layer<'a> {
    registry: &'a Registry,
    digits: &'a str,
}

impl Remote for Layer<'_> {
    fn open(&self, start: u64) -> Result<Response<Body>, Failure> {
        self.registry.get(&format!("blobs/sha256:{}", self.digits), start)
    }

    fn unreachable(&self, cause: &str) -> Failure {
        self.registry.unreachable(cause)
    }

    fn damaged(&self) -> Error {
        let Layer { registry, digits } = self;
        Error::Download(format!("layer {digits:.12} of {} does not match its digest. Try again.", registry.name))
    }

    fn unwritable(&self, path: &Path, cause: io::Error) -> Error {
        let path = path.display();
        Error::Download(format!("cannot write {path}: {cause}. Make room, or set TALLOW_HOME to another folder."))
    }
}
