//! Downloading one file over HTTP, from where an earlier attempt stopped, and checking its hash.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sha1::Sha1;
use sha2::{Digest, Sha256};
use ureq::config::ConfigBuilder;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::typestate::AgentScope;
use ureq::{Agent, Body};

use super::Download;
use crate::error::{Error, Result, grouped, quoted};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// A download fails after this many tries in a row that get no further than an earlier one.
const MAX_STALLED_TRIES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const CHUNK_BYTES: usize = 1 << 18;

pub(super) const NO_TLS: &str = "this CPU lacks instructions that Tallow's TLS needs (AES, and on x86 AVX2 and ADX)";

/// Why a request failed.
pub(super) enum Failure {
    /// Trying again may help.
    Transient(Error),
    Permanent(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::Permanent(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        let (Failure::Transient(error) | Failure::Permanent(error)) = failure;
        error
    }
}

/// The settings of a client for `endpoint`. One that begins with TLS never leaves it.
pub(super) fn agent_config(endpoint: &str) -> ConfigBuilder<AgentScope> {
    let tls = TlsConfig::builder()
        .provider(TlsProvider::Rustls)
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls_graviola::default_provider()));
    Agent::config_builder()
        .tls_config(tls.build())
        .https_only(endpoint.starts_with("https:"))
        .user_agent(concat!("tallow/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .timeout_resolve(Some(CONNECT_TIMEOUT))
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_per_read(Some(SILENCE_TIMEOUT))
}

/// A hash that a file must have, in hex digits.
#[derive(Clone, Copy)]
pub(super) enum Checksum<'a> {
    Sha256(&'a str),
    /// Git's SHA-1 of a blob.
    Git(&'a str),
}

/// Where a file comes from, and how its errors are worded.
pub(super) trait Remote {
    /// Asks for the file from byte `start` on. A server may send all of it instead, with status 200.
    fn open(&self, start: u64) -> Result<Response<Body>, Failure>;
    fn unreachable(&self, cause: &str) -> Failure;
    fn damaged(&self) -> Error;
    fn unwritable(&self, path: &Path, cause: io::Error) -> Error;
}

pub(super) struct Transfer<'a> {
    pub remote: &'a dyn Remote,
    /// What progress reports call the file.
    pub name: &'a str,
    pub size: u64,
    pub checksum: Checksum<'a>,
    /// The file that the bytes are written to. It is deleted if its hash turns out wrong.
    pub partial_path: &'a Path,
    pub progress: &'a dyn Fn(Download),
}

impl Transfer<'_> {
    pub fn run(&self) -> Result<()> {
        // A wrong hash may be the fault of what an earlier attempt left, so a resumed download gets a second attempt
        // from the start.
        let attempts = if self.partial_path.exists() { 2 } else { 1 };
        for _ in 0..attempts {
            self.download_rest()?;
            if self.has_right_hash().map_err(|cause| Error::io(self.partial_path, cause))? {
                return Ok(());
            }
            fs::remove_file(self.partial_path).map_err(|cause| self.remote.unwritable(self.partial_path, cause))?;
        }
        Err(self.remote.damaged())
    }

    /// Downloads what the partial file lacks, and tries again after a failure that may pass.
    fn download_rest(&self) -> Result<()> {
        let unwritable = |cause| self.remote.unwritable(self.partial_path, cause);
        self.partial_path.parent().map_or(Ok(()), fs::create_dir_all).map_err(unwritable)?;
        // Windows cannot cut a file that is open only for appending.
        let opened = File::options().write(true).create(true).truncate(false).open(self.partial_path);
        let partial = opened.map_err(unwritable)?;
        let mut furthest = 0;
        let mut stalled_tries = 0;
        loop {
            let done = partial.metadata().map_err(unwritable)?.len();
            if done >= self.size {
                return partial.sync_all().map_err(unwritable);
            }
            if done > furthest {
                furthest = done;
                stalled_tries = 0;
            }
            stalled_tries += 1;
            match self.append(&partial, done) {
                Err(Failure::Transient(_)) if stalled_tries < MAX_STALLED_TRIES => {
                    std::thread::sleep(RETRY_PAUSE * stalled_tries)
                }
                result => result?,
            }
        }
    }

    fn append(&self, mut partial: &File, mut done: u64) -> Result<(), Failure> {
        let total = self.size;
        let unwritable = |cause| self.remote.unwritable(self.partial_path, cause);
        let response = self.remote.open(done)?;
        if response.status() == 200 {
            // The server sends the whole file, and not only the rest.
            partial.set_len(0).map_err(unwritable)?;
            done = 0;
        }
        partial.seek(SeekFrom::Start(done)).map_err(unwritable)?;
        let mut body = response.into_body().into_reader().take(total - done);
        let mut chunk = vec![0; CHUNK_BYTES];
        loop {
            (self.progress)(Download { file: self.name, done, total });
            if done == total {
                return Ok(());
            }
            let Ok(read @ 1..) = body.read(&mut chunk) else {
                let name = quoted(self.name);
                let done = grouped(done);
                let total = grouped(total);
                return Err(self.remote.unreachable(&format!("{name} broke off at byte {done} of {total}")));
            };
            partial.write_all(&chunk[..read]).map_err(unwritable)?;
            done += read as u64;
        }
    }

    /// Hashes what is on disk, so that a resumed download is checked whole.
    fn has_right_hash(&self) -> io::Result<bool> {
        fn finish(mut hash: impl Digest, mut file: File) -> io::Result<String> {
            let mut chunk = vec![0; CHUNK_BYTES];
            while let read @ 1.. = file.read(&mut chunk)? {
                hash.update(&chunk[..read]);
            }
            Ok(super::hex(&hash.finalize()))
        }
        let partial = File::open(self.partial_path)?;
        Ok(match self.checksum {
            Checksum::Sha256(digits) => finish(Sha256::new(), partial)? == digits,
            Checksum::Git(digits) => finish(Sha1::new_with_prefix(format!("blob {}\0", self.size)), partial)? == digits,
        })
    }
}

/// graviola panics on a CPU without these.
#[cfg(target_arch = "x86_64")]
pub(super) fn cpu_can_do_tls() -> bool {
    use std::arch::is_x86_feature_detected as has;
    has!("aes") && has!("pclmulqdq") && has!("bmi1") && has!("adx") && has!("avx") && has!("avx2")
}

#[cfg(target_arch = "aarch64")]
pub(super) fn cpu_can_do_tls() -> bool {
    use std::arch::is_aarch64_feature_detected as has;
    has!("neon") && has!("aes") && has!("pmull") && has!("sha2")
}
