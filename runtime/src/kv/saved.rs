//! A slot's state as a file, with numbers little-endian. An f16 cache is written as version 1, which every release reads.
//!
//! ```text
//!  8  "TALLOWKV"
//!  4  version
//! 32  the model's fingerprint; with LongRoPE's long frequencies, the SHA-256 of that and "long rope"
//!  8  the arithmetic: start of the SHA-256 of the rounding's name, the device and the kernels chosen
//!  4  n, the number of tokens
//!  4  how many leading tokens are exact
//!  4  only from version 2 on: the cache type, 0 for f16 and 1 for q8_0
//! 4n  token ids
//!     keys and values, as `KvStorage::export` lays them out
//!     then, only in a model with sliding or recurrent layers, each of up to 4 checkpoints:
//!      4  its tokens
//!      4  how many leading pages of 32 tokens its sliding layers no longer have
//!         its recurrent state, and its sliding layers' keys and values
//! 32  SHA-256 of all that comes before
//! ```

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::{History, Salt};
use crate::exec::cache_shape::Conversion;
use crate::exec::{PAGE_TOKENS, Pool, StateLayout};
use crate::files::Bytes;
use crate::memory::host;
use crate::{CacheType, Error, Result};

const MAGIC: &[u8; 8] = b"TALLOWKV";
const LATEST_VERSION: u32 = 2;
const CHECKSUM_BYTES: usize = 32;
pub(super) const MAX_CHECKPOINTS: usize = 4;

/// Each cache type, at the index that stands for it in a file.
const CACHE_TYPES: [CacheType; 2] = [CacheType::F16, CacheType::Q8_0];

/// What a model's state takes in one cache type.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// The keys and values of one token, in the layers that see everything.
    pub token_bytes: usize,
    pub layout: StateLayout,
}

/// What a file must agree with.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    model: [u8; 32],
    /// State that was rounded another way is usable, but counts as approximate.
    arithmetic: [u8; 8],
    /// So does state of another cache type.
    cache_type: CacheType,
    /// For each of [`CACHE_TYPES`].
    sizes: [Sizes; CACHE_TYPES.len()],
}

fn index_of(cache_type: CacheType) -> usize {
    CACHE_TYPES.iter().position(|&own| own == cache_type).expect("every cache type has a number")
}

impl Identity {
    pub fn new(
        model: [u8; 32],
        arithmetic: &str,
        cache_type: CacheType,
        sizes: impl Fn(CacheType) -> Sizes,
    ) -> Identity {
        let digest = Sha256::digest(arithmetic);
        let arithmetic = std::array::from_fn(|index| digest[index]);
        Identity { model, arithmetic, cache_type, sizes: CACHE_TYPES.map(sizes) }
    }

    /// What a file has for the model, which tells the two sets of LongRoPE's frequencies apart.
    fn model_in_file(&self, long_rope: bool) -> [u8; 32] {
        if long_rope {
            Sha256::new_with_prefix(self.model).chain_update("long rope").finalize().into()
        } else {
            self.model
        }
    }

    /// The sizes in the model's own cache type.
    pub fn sizes(&self) -> Sizes {
        self.sizes[index_of(self.cache_type)]
    }
}

/// A slot's tokens, and their keys and values.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Saved {
    pub history: History,
    pub pages: Vec<u8>,
    pub checkpoints: Vec<SavedState>,
}

/// A checkpoint after the first `len` of those tokens.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SavedState {
    pub len: usize,
    pub overwritten_pages: usize,
    pub bytes: Vec<u8>,
}

/// Room for a slot's state, which may be large.
pub(super) fn buffer(bytes: usize) -> Result<Vec<u8>> {
    let mut buffer = Vec::new();
    if bytes as u64 > host::available_memory() || buffer.try_reserve_exact(bytes).is_err() {
        let size = Bytes(bytes as u64);
        return Err(Error::OutOfMemory(format!(
            "a copy of the slot takes {size}, which is not free. Try again later."
        )));
    }
    Ok(buffer)
}

/// A file that has been read and checked.
#[derive(Debug, PartialEq)]
pub(crate) struct Opened {
    pub saved: Saved,
    /// The type of its keys and values, which may not be the model's.
    pub cache_type: CacheType,
    pub file_bytes: u64,
}

impl Saved {
    /// Replaces `path` whole or not at all, and returns its size.
    pub fn write(&self, path: &Path, identity: &Identity) -> Result<u64> {
        let History { tokens, shifted_at, salt } = &self.history;
        let model = identity.model_in_file(salt.long_rope);
        let version: u32 = if identity.cache_type == CacheType::F16 { 1 } else { 2 };
        let mut numbers = vec![tokens.len() as u32, shifted_at.unwrap_or(tokens.len()) as u32];
        if version >= 2 {
            numbers.push(index_of(identity.cache_type) as u32);
        }
        let mut head = [&MAGIC[..], &version.to_le_bytes(), &model, &identity.arithmetic].concat();
        head.extend(numbers.iter().chain(tokens).flat_map(|number| number.to_le_bytes()));
        let counts = Vec::from_iter(
            self.checkpoints
                .iter()
                .map(|one| [one.len, one.overwritten_pages].map(|count| (count as u32).to_le_bytes())),
        );
        let checkpoints =
            counts.iter().zip(&self.checkpoints).flat_map(|(counts, one)| [counts.as_flattened(), &one.bytes]);
        let parts = [&head[..], &self.pages].into_iter().chain(checkpoints);
        let checksum = parts.clone().fold(Sha256::new(), Sha256::chain_update).finalize();
        let parts = parts.chain([&checksum[..]]);
        crate::files::write_whole(path, parts.clone())
            .map_err(|error| Error::Io(format!("cannot save the slot to {}: {error}.", path.display())))?;
        Ok(parts.map(|part| part.len() as u64).sum())
    }

    /// Reads and checks a whole file. `admit` sees the number of tokens before anything is allocated for them.
    ///
    /// `former_models` gives the other fingerprints that the model has had, under which state is usable but
    /// approximate. That reads all the weights, so it is called only if the file has another than today's.
    pub fn read(
        path: &Path,
        identity: &Identity,
        former_models: impl FnOnce() -> Result<Vec<[u8; 32]>>,
        admit: impl FnOnce(usize) -> Result<()>,
    ) -> Result<Opened> {
        let mut file = Reader::open(path)?;
        let header = file.header()?;
        let long_rope = header.model == identity.model_in_file(true);
        let is_current_model = header.model == identity.model_in_file(long_rope);
        if !is_current_model && !former_models()?.contains(&header.model) {
            return Err(refusal(path, "was saved from another model, or another quantization of it"));
        }
        let Sizes { token_bytes, layout } = identity.sizes[index_of(header.cache_type)];
        let len = header.tokens;
        let least_bytes = file.position + len as u64 * (size_of::<u32>() + token_bytes) as u64 + CHECKSUM_BYTES as u64;
        if file.len < least_bytes || !layout.exists() && file.len > least_bytes {
            return Err(refusal(path, &format!("has {} bytes, but should have {least_bytes}", file.len)));
        }
        admit(len)?;
        let ids = file.bytes(len * size_of::<u32>())?;
        let pages = file.bytes(len * token_bytes)?;
        let checkpoints = file.checkpoints(layout, len)?;
        file.verify_checksum()?;

        let is_rounded_alike = header.arithmetic == identity.arithmetic && header.cache_type == identity.cache_type;
        let exact = if is_current_model && is_rounded_alike { header.exact_tokens } else { 0 };
        let tokens = ids.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)).collect();
        let salt = Salt { long_rope, ..Salt::default() };
        let history = History { tokens, shifted_at: (exact < len).then_some(exact), salt };
        Ok(Opened { saved: Saved { history, pages, checkpoints }, cache_type: header.cache_type, file_bytes: file.len })
    }

    /// Rewrites its keys and values in another cache type. A checkpoint's first `recurrent_bytes` stay as they are.
    pub fn convert(&mut self, conversion: Conversion, recurrent_bytes: usize) -> Result<()> {
        let converted = |pool: Pool, kept: &[u8], tokens: &[u8]| {
            let mut out = buffer(kept.len() + conversion.converted_bytes(pool, tokens))?;
            out.extend_from_slice(kept);
            conversion.append(pool, tokens, &mut out);
            Ok::<_, Error>(out)
        };
        self.pages = converted(Pool::Full, &[], &self.pages)?;
        for checkpoint in &mut self.checkpoints {
            let (recurrent, ring) = checkpoint.bytes.split_at(recurrent_bytes);
            checkpoint.bytes = converted(Pool::Sliding, recurrent, ring)?;
        }
        Ok(())
    }
}

/// What a file says before its token ids.
struct Header {
    model: [u8; 32],
    arithmetic: [u8; 8],
    tokens: usize,
    exact_tokens: usize,
    cache_type: CacheType,
}

/// Reads a file from start to end, and hashes what it reads.
struct Reader<'a> {
    path: &'a Path,
    file: File,
    len: u64,
    position: u64,
    checksum: Sha256,
}

fn file_name(path: &Path) -> impl Display {
    path.file_name().unwrap_or(path.as_os_str()).display()
}

fn refusal(path: &Path, cause: &str) -> Error {
    Error::Corrupt(format!("{} {cause}. Send the prompt again, and save it anew.", file_name(path)))
}

fn read_failure(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound => Error::NotFound(format!("there is no saved slot {}.", file_name(path))),
        io::ErrorKind::UnexpectedEof => refusal(path, "is cut short"),
        _ => Error::Io(format!("cannot read the saved slot {}: {error}.", file_name(path))),
    }
}

impl Reader<'_> {
    fn open(path: &Path) -> Result<Reader<'_>> {
        // Looked at before it is opened, because opening a pipe would block.
        let metadata = std::fs::metadata(path).map_err(|error| read_failure(path, error))?;
        if !metadata.is_file() {
            return Err(refusal(path, "is not a file"));
        }
        let file = File::open(path).map_err(|error| read_failure(path, error))?;
        Ok(Reader { path, file, len: metadata.len(), position: 0, checksum: Sha256::new() })
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.file.read_exact(bytes).map_err(|error| read_failure(self.path, error))?;
        self.checksum.update(&*bytes);
        self.position += bytes.len() as u64;
        Ok(())
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    fn number(&mut self) -> Result<usize> {
        Ok(u32::from_le_bytes(self.array()?) as usize)
    }

    fn bytes(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = buffer(len)?;
        bytes.resize(len, 0);
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    /// The bytes that are left before the checksum.
    fn left(&self) -> u64 {
        self.len.saturating_sub(self.position + CHECKSUM_BYTES as u64)
    }

    fn header(&mut self) -> Result<Header> {
        if self.array()? != *MAGIC {
            return Err(refusal(self.path, "is not a slot that Tallow saved"));
        }
        let version = self.number()? as u32;
        if !(1..=LATEST_VERSION).contains(&version) {
            let cause = format!("has format version {version}, but this Tallow reads versions 1 to {LATEST_VERSION}");
            return Err(refusal(self.path, &cause));
        }
        let model = self.array()?;
        let arithmetic = self.array()?;
        let tokens = self.number()?;
        let exact_tokens = self.number()?;
        let type_number = if version >= 2 { self.number()? } else { 0 };
        let Some(&cache_type) = CACHE_TYPES.get(type_number) else {
            return Err(refusal(self.path, "has a cache type that this Tallow does not know"));
        };
        Ok(Header { model, arithmetic, tokens, exact_tokens, cache_type })
    }

    fn checkpoints(&mut self, layout: StateLayout, tokens: usize) -> Result<Vec<SavedState>> {
        let mut checkpoints = Vec::new();
        while self.left() > 0 {
            let len = self.number()?;
            let overwritten_pages = self.number()?;
            let fits = len <= tokens
                && overwritten_pages * PAGE_TOKENS <= len
                && layout.exported_bytes(overwritten_pages, len) as u64 <= self.left();
            if !fits || checkpoints.len() == MAX_CHECKPOINTS {
                return Err(refusal(self.path, "is damaged: a checkpoint does not fit it"));
            }
            checkpoints.push(SavedState {
                len,
                overwritten_pages,
                bytes: self.bytes(layout.exported_bytes(overwritten_pages, len))?,
            });
        }
        Ok(checkpoints)
    }

    fn verify_checksum(&mut self) -> Result<()> {
        let computed = self.checksum.clone().finalize();
        if computed[..] != self.array::<CHECKSUM_BYTES>()? {
            return Err(refusal(self.path, "is damaged: its checksum does not match"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDENTITY: Identity = Identity {
        model: [0xAA; 32],
        arithmetic: [0xBB; 8],
        cache_type: CacheType::F16,
        sizes: [Sizes { token_bytes: 4, layout: NO_STATES }; 2],
    };
    const NO_STATES: StateLayout =
        StateLayout { ring_pages: 0, sliding_window: 0, ring_token_bytes: 0, recurrent_bytes: 0 };

    fn saved() -> Saved {
        Saved {
            history: History { tokens: vec![7, 0x0102_0304], shifted_at: Some(1), ..History::default() },
            pages: (1..=8).collect(),
            checkpoints: Vec::new(),
        }
    }

    /// Spelled out from the module's table. The checksum is `sha256sum`'s.
    fn version_1() -> Vec<u8> {
        let checksum = "78af102ac121c25f6d509c62cf184d7192f170b1c0abb5761e171f4bf1f2ad72";
        let checksum: Vec<u8> = (0..32).map(|at| u8::from_str_radix(&checksum[2 * at..][..2], 16).unwrap()).collect();
        let numbers = [2, 0, 0, 0, 1, 0, 0, 0, 7, 0, 0, 0, 4, 3, 2, 1];
        [&b"TALLOWKV\x01\0\0\0"[..], &[0xAA; 32], &[0xBB; 8], &numbers, &[1, 2, 3, 4, 5, 6, 7, 8], &checksum].concat()
    }

    fn read(bytes: &[u8], identity: &Identity) -> Result<Saved> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Saved::read(file.path(), identity, || Ok(Vec::new()), |_| Ok(())).map(|opened| opened.saved)
    }

    #[test]
    fn version_1_keeps_its_layout() {
        let folder = tempfile::tempdir().unwrap();
        saved().write(&folder.path().join("slot"), &IDENTITY).unwrap();
        assert_eq!(std::fs::read(folder.path().join("slot")).unwrap(), version_1());
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
        assert_eq!(read(&version_1(), &IDENTITY), Ok(saved()));
    }

    #[test]
    fn version_2_adds_the_cache_type_to_the_header() {
        let identity = &Identity { cache_type: CacheType::Q8_0, ..IDENTITY };
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(saved().write(file.path(), identity), Ok(112));
        let bytes = std::fs::read(file.path()).unwrap();
        let old = version_1();
        assert_eq!(bytes[..80], [b"TALLOWKV\x02\0\0\0", &old[12..60], &[1, 0, 0, 0], &old[60..76]].concat());
        assert_eq!(read(&bytes, identity), Ok(saved()));
        assert_eq!(read(&bytes, &IDENTITY).unwrap().history.shifted_at, Some(0));
        refuses_any_change(&bytes, identity);
    }

    #[test]
    fn checkpoints_follow_the_pages() {
        let layout = StateLayout { ring_pages: 1, sliding_window: 1, ring_token_bytes: 2, recurrent_bytes: 4 };
        let identity = &Identity { sizes: [Sizes { token_bytes: 4, layout }; 2], ..IDENTITY };
        let saved =
            Saved { checkpoints: vec![SavedState { len: 1, overwritten_pages: 0, bytes: vec![9; 6] }], ..saved() };
        let file = tempfile::NamedTempFile::new().unwrap();
        saved.write(file.path(), identity).unwrap();
        let bytes = std::fs::read(file.path()).unwrap();
        assert_eq!(bytes[..bytes.len() - 32], [&version_1()[..76], &[1, 0, 0, 0, 0, 0, 0, 0], &[9; 6]].concat());
        assert_eq!(read(&bytes, identity), Ok(saved));
        refuses_any_change(&bytes, identity);
    }

    #[test]
    fn any_changed_byte_or_length_is_refused() {
        refuses_any_change(&version_1(), &IDENTITY);
    }

    fn refuses_any_change(sound: &[u8], identity: &Identity) {
        for at in 0..sound.len() {
            let mut changed = sound.to_vec();
            changed[at] ^= 0x80;
            for bytes in [&changed[..], &sound[..at], &[sound, &sound[at..]].concat()] {
                assert!(matches!(read(bytes, identity), Err(Error::Corrupt(_))), "at {at}");
            }
        }
    }

    #[test]
    fn another_models_file_is_refused_and_another_devices_is_approximate() {
        let error = read(&version_1(), &Identity { model: [0; 32], ..IDENTITY }).unwrap_err();
        assert!(error.to_string().contains("another model"), "{error}");
        let saved = read(&version_1(), &Identity { arithmetic: [0; 8], ..IDENTITY }).unwrap();
        assert_eq!(saved.history.shifted_at, Some(0));
    }
}
