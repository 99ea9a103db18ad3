//! The hub's HTTP API, for one repository.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{Response, StatusCode, Uri};
use ureq::{Agent, Body};

use super::refusal::Refusal;
use crate::error::{Error, Result, quoted};
use crate::source::is_file_name;
use crate::source::transfer::{Failure, NO_TLS, agent_config, cpu_can_do_tls};

/// How long a start may wait for the hub when a cached copy would do.
const TIMEOUT_WITH_CACHED_COPY: Duration = Duration::from_secs(4);
/// How long one request may wait out a rate limit in all. The hub renews its quotas every five minutes.
const MAX_RATE_LIMIT_WAIT: Duration = Duration::from_secs(600);
const MAX_RATE_LIMIT_RETRIES: u32 = 5;
const MAX_REDIRECTS: usize = 10;
const MAX_PAGES: usize = 100;

/// The files at the head of `main`, by path. Every path stays inside a folder that it is joined to.
pub(super) struct Listing {
    pub commit: String,
    pub files: BTreeMap<String, RemoteFile>,
}

#[derive(Deserialize)]
pub(super) struct RemoteFile {
    #[serde(rename = "type")]
    kind: String,
    pub path: String,
    #[serde(default)]
    pub size: u64,
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

impl RemoteFile {
    /// The SHA-256 of a Git LFS file, or git's SHA-1 of any other. The hub masks those of a gated model.
    pub fn hash(&self) -> Option<&str> {
        match &self.lfs {
            Some(lfs) => is_hash(&lfs.oid, 64).then_some(&lfs.oid),
            None => is_hash(&self.oid, 40).then_some(&self.oid),
        }
    }

    pub fn is_lfs(&self) -> bool {
        self.lfs.is_some()
    }
}

pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    token: Option<&'a str>,
    pub repository: &'a str,
    /// Whether a cached copy would do. Then a slow listing counts as a failure, and no rate limit is waited out.
    has_cached_copy: bool,
}

impl<'a> Client<'a> {
    pub fn new(
        endpoint: &'a str,
        token: Option<&'a str>,
        repository: &'a str,
        has_cached_copy: bool,
    ) -> Result<Client<'a>> {
        if !origin(endpoint).is_some_and(|origin| origin.starts_with("http")) {
            let shown = quoted(endpoint);
            return Err(Error::Download(format!("HF_ENDPOINT is {shown}. Make it an http:// or https:// address.")));
        }
        let config = agent_config(endpoint).max_redirects(0);
        Ok(Client { agent: config.build().into(), endpoint, token, repository, has_cached_copy })
    }

    pub fn list(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let api = format!("{}/api/models/{}", self.endpoint, self.repository);
        let timeout = self.has_cached_copy.then_some(TIMEOUT_WITH_CACHED_COPY);
        let commit = self.json::<Revision>(self.get(&format!("{api}/revision/main"), 0, timeout)?)?.sha;
        if !is_hash(&commit, 40) {
            return Err(self.unexpected_answer(format_args!("{} is not a commit", quoted(&commit))));
        }
        let mut files = BTreeMap::new();
        let mut query = "recursive=true".to_owned();
        for _ in 0..MAX_PAGES {
            let response = self.get(&format!("{api}/tree/{commit}?{query}"), 0, timeout)?;
            let next = next_query(&response);
            for file in self.json::<Vec<RemoteFile>>(response)? {
                if file.kind == "file" && file.path.split('/').all(is_file_name) {
                    files.insert(file.path.clone(), file);
                }
            }
            let Some(next) = next else { return Ok(Listing { commit, files }) };
            query = next;
        }
        Err(self.unexpected_answer("its list of files has no end"))
    }

    /// Asks for a file from byte `start` on. A server may send all of it instead, with status 200.
    pub fn open(&self, commit: &str, path: &str, start: u64) -> Result<Response<Body>, Failure> {
        let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"/-._".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        };
        let path: String = path.bytes().map(escape).collect();
        self.get(&format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.repository), start, None)
    }

    pub fn refused(&self, cause: impl Display) -> Error {
        let way_out = if self.token.is_some() { "check that HF_TOKEN may read it" } else { "set HF_TOKEN" };
        Error::NotFound(format!(
            "{} is neither a path here nor a model that the hub will give: {cause}. Check the name. \
             If the model is private or gated, accept its terms and {way_out}.",
            self.repository
        ))
    }

    pub fn unreachable(&self, cause: impl Display) -> Failure {
        Failure::Transient(Error::Download(format!(
            "cannot download {} from {}: {cause}. Check the network and try again.",
            self.repository,
            self.host()
        )))
    }

    /// Gets a successful response. After a 429 it waits as long as the headers say, and asks again.
    fn get(&self, url: &str, start: u64, timeout: Option<Duration>) -> Result<Response<Body>, Failure> {
        let mut retries = 0;
        let mut waited = Duration::ZERO;
        loop {
            let response = self.follow_redirects(url, start, timeout)?;
            if matches!(response.status(), StatusCode::OK | StatusCode::PARTIAL_CONTENT) {
                return Ok(response);
            }
            let refusal = Refusal::read(response, self.token);
            if refusal.status != StatusCode::TOO_MANY_REQUESTS {
                return Err(self.explain(&refusal));
            }
            let wait = refusal.retry_after.unwrap_or(Duration::from_secs(1 << retries));
            waited = waited.saturating_add(wait);
            if self.has_cached_copy || retries == MAX_RATE_LIMIT_RETRIES || waited > MAX_RATE_LIMIT_WAIT {
                return Err(self.explain(&refusal));
            }
            tracing::warn!("waiting {} s for {}, because the hub answered {refusal}", wait.as_secs(), self.repository);
            std::thread::sleep(wait);
            retries += 1;
        }
    }

    fn explain(&self, refusal: &Refusal) -> Failure {
        let cause = format!("it answered {refusal}");
        match refusal.status.as_u16() {
            401 | 403 | 404 => Failure::Permanent(self.refused(cause)),
            429 => {
                let when = refusal.retry_after.map_or("later".to_owned(), |wait| format!("in {} s", wait.as_secs()));
                let hint = if self.token.is_some() { "" } else { ", or set HF_TOKEN for a higher limit" };
                Failure::Permanent(Error::Download(format!(
                    "cannot download {} from {}: {cause}. Try again {when}{hint}.",
                    self.repository,
                    self.host()
                )))
            }
            _ => self.unreachable(cause),
        }
    }

    /// The first response that is not a redirect. Redirects are followed here, because ureq would pass the token on to
    /// another port of the same host.
    fn follow_redirects(&self, url: &str, start: u64, timeout: Option<Duration>) -> Result<Response<Body>, Failure> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            if url.starts_with("https:") && !cpu_can_do_tls() {
                let way_out = format!("Run `hf download {}`, whose cache Tallow reads.", self.repository);
                return Err(Error::Download(format!("{NO_TLS}. {way_out}")).into());
            }
            let mut request = self.agent.get(&url).config().timeout_global(timeout).build();
            if let Some(token) = self.token.filter(|_| origin(&url) == origin(self.endpoint)) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("Range", format!("bytes={start}-"));
            }
            let response = request.call().map_err(|cause| self.unreachable(cause))?;
            match (response.status().as_u16(), header(&response, "location")) {
                (301..=308, Some(path)) if path.starts_with('/') => url = origin(&url).unwrap_or_default() + path,
                (301..=308, Some(address)) => url = address.to_owned(),
                _ => return Ok(response),
            }
        }
        Err(self.unexpected_answer("its redirects have no end").into())
    }

    fn json<T: DeserializeOwned>(&self, mut response: Response<Body>) -> Result<T> {
        let bytes = response.body_mut().read_to_vec().map_err(|cause| self.unreachable(cause))?;
        serde_json::from_slice(&bytes).map_err(|cause| self.unexpected_answer(quoted(&cause.to_string())))
    }

    fn unexpected_answer(&self, cause: impl Display) -> Error {
        let host = self.host();
        Error::Download(format!("{host} did not answer as the hub does: {cause}. Check HF_ENDPOINT and any proxy."))
    }

    /// The endpoint, without any password in it.
    fn host(&self) -> &str {
        self.endpoint.rsplit('@').next().unwrap_or(self.endpoint)
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Only the query is taken from the link to the next page: a mirror passes on links to the hub itself.
fn next_query(response: &Response<Body>) -> Option<String> {
    let link = header(response, "link")?.split(',').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('?')?.1.split_once('>')?.0.to_owned())
}

/// `scheme://host[:port]`.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    Some(format!("{}://{}", uri.scheme()?, uri.authority()?))
}

fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
