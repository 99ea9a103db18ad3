//! A slot's state as a file. Version 1, with numbers little-endian:
//!
//! ```text
//!  8  "TALLOWKV"
//!  4  version
//! 32  the model's fingerprint
//!  8  the arithmetic: start of the SHA-256 of the rounding's name, the device and the kernels chosen
//!  4  n, the number of tokens
//!  4  how many leading tokens are exact
//! 4n  token ids
//!     keys and values, as `Executor::export` lays them out
//!     then, only in a model with sliding or recurrent layers, each of up to 4 checkpoints:
//!      4  its tokens
//!      4  how many leading pages of 32 tokens its sliding layers no longer have
//!         its recurrent state, and its sliding layers' keys and values
//! 32  SHA-256 of all that comes before
//! ```

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::{History, StateLayout};
use crate::exec::PAGE_TOKENS;
use crate::plan::Bytes;
use crate::{Error, Result, host};

const MAGIC: &[u8; 8] = b"TALLOWKV";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 60;
const CHECKSUM_BYTES: usize = 32;
pub(super) const MOST_STATES: usize = 4;

/// What a file must agree with.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    model: [u8; 32],
    /// State that was rounded another way is usable, but counts as approximate.
    arithmetic: [u8; 8],
    pub token_bytes: usize,
    layout: StateLayout,
}

impl Identity {
    pub fn new(model: [u8; 32], token_bytes: usize, layout: StateLayout, arithmetic: &str) -> Identity {
        let arithmetic = Sha256::digest(arithmetic);
        Identity { model, arithmetic: std::array::from_fn(|index| arithmetic[index]), token_bytes, layout }
    }

    /// The size of the file.
    pub fn bytes_of(&self, saved: &Saved) -> u64 {
        self.file_bytes(saved.history.tokens.len())
            + saved.checkpoints.iter().map(|one| 8 + one.bytes.len() as u64).sum::<u64>()
    }

    /// The size of a file with this many tokens and no checkpoint.
    fn file_bytes(&self, tokens: usize) -> u64 {
        (HEADER_BYTES + CHECKSUM_BYTES) as u64 + tokens as u64 * (size_of::<u32>() + self.token_bytes) as u64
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
    pub lost: usize,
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

impl Saved {
    /// Replaces `path` whole or not at all.
    pub fn write(&self, path: &Path, identity: &Identity) -> Result<()> {
        let History { tokens, shifted_at } = &self.history;
        let counts = [tokens.len(), shifted_at.unwrap_or(tokens.len())].map(|count| count as u32);
        let mut head = [&MAGIC[..], &VERSION.to_le_bytes(), &identity.model, &identity.arithmetic].concat();
        head.extend(counts.iter().chain(tokens).flat_map(|number| number.to_le_bytes()));
        let counts = Vec::from_iter(
            self.checkpoints.iter().map(|one| [one.len, one.lost].map(|count| (count as u32).to_le_bytes())),
        );
        let checkpoints =
            counts.iter().zip(&self.checkpoints).flat_map(|(counts, one)| [counts.as_flattened(), &one.bytes]);
        let parts = [&head[..], &self.pages].into_iter().chain(checkpoints);
        let checksum = parts.clone().fold(Sha256::new(), Sha256::chain_update).finalize();
        crate::files::write_whole(path, parts.chain([&checksum[..]]))
            .map_err(|error| Error::Io(format!("cannot save the slot to {}: {error}.", path.display())))
    }

    /// Reads and checks a whole file. `admit` sees the number of tokens before anything is allocated for them.
    ///
    /// `former_model` gives the fingerprint that the model had before its graph was corrected, under which state is
    /// usable but approximate. That reads all the weights, so it is called only if the file has another than today's.
    pub fn read(
        path: &Path,
        identity: &Identity,
        former_model: impl FnOnce() -> Result<Option<[u8; 32]>>,
        admit: impl FnOnce(usize) -> Result<()>,
    ) -> Result<Saved> {
        let name = path.file_name().unwrap_or(path.as_os_str()).display();
        let refuse = |cause: &str| Error::Corrupt(format!("{name} {cause}. Send the prompt again, and save it anew."));
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => Error::NotFound(format!("there is no saved slot {name}.")),
            io::ErrorKind::UnexpectedEof => refuse("is cut short"),
            _ => Error::Io(format!("cannot read the saved slot {name}: {error}.")),
        };
        // Looked at before it is opened, because opening a pipe would block.
        let metadata = std::fs::metadata(path).map_err(failed)?;
        if !metadata.is_file() {
            return Err(refuse("is not a file"));
        }
        let mut file = File::open(path).map_err(failed)?;
        let mut header = [0; HEADER_BYTES];
        file.read_exact(&mut header).map_err(failed)?;
        let number = |at: usize| u32::from_le_bytes(std::array::from_fn(|index| header[at + index]));
        let (version, len, exact) = (number(8), number(52) as usize, number(56) as usize);
        let is_current_model = header[12..44] == identity.model;
        if !header.starts_with(MAGIC) {
            return Err(refuse("is not a slot that Tallow saved"));
        } else if version != VERSION {
            return Err(refuse(&format!("has format version {version}, but this Tallow reads version {VERSION}")));
        } else if !is_current_model && former_model()?.is_none_or(|former| header[12..44] != former) {
            return Err(refuse("was saved from another model, or another quantization of it"));
        } else if metadata.len() < identity.file_bytes(len)
            || !identity.layout.exists() && metadata.len() > identity.file_bytes(len)
        {
            return Err(refuse(&format!("has {} bytes, but should have {}", metadata.len(), identity.file_bytes(len))));
        }
        admit(len)?;
        let mut checksum = Sha256::new_with_prefix(header);
        let mut part = |len: usize| {
            let mut bytes = buffer(len)?;
            bytes.resize(len, 0);
            file.read_exact(&mut bytes).map_err(failed)?;
            checksum.update(&bytes);
            Ok::<_, Error>(bytes)
        };
        let (ids, pages) = (part(len * size_of::<u32>())?, part(len * identity.token_bytes)?);
        let (mut checkpoints, mut left) = (Vec::new(), metadata.len() - identity.file_bytes(len));
        while left > 0 {
            let counts = part(8)?;
            let [own, lost] = [0, 1].map(|index| u32::from_le_bytes(counts.as_chunks().0[index]) as usize);
            if checkpoints.len() == MOST_STATES
                || own > len
                || lost * PAGE_TOKENS > own
                || 8 + identity.layout.bytes(lost, own) as u64 > left
            {
                return Err(refuse("is damaged: a checkpoint does not fit it"));
            }
            let bytes = part(identity.layout.bytes(lost, own))?;
            left -= 8 + bytes.len() as u64;
            checkpoints.push(SavedState { len: own, lost, bytes });
        }
        let (checksum, mut stored) = (checksum.finalize(), [0; CHECKSUM_BYTES]);
        file.read_exact(&mut stored).map_err(failed)?;
        if checksum[..] != stored {
            return Err(refuse("is damaged: its checksum does not match"));
        }
        let exact = if is_current_model && header[44..52] == identity.arithmetic { exact } else { 0 };
        let tokens = ids.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)).collect();
        Ok(Saved { history: History { tokens, shifted_at: (exact < len).then_some(exact) }, pages, checkpoints })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDENTITY: Identity = Identity { model: [0xAA; 32], arithmetic: [0xBB; 8], token_bytes: 4, layout: NO_STATES };
    const NO_STATES: StateLayout = StateLayout { ring_pages: 0, span: 0, ring_token_bytes: 0, recurrent_bytes: 0 };

    fn saved() -> Saved {
        Saved {
            history: History { tokens: vec![7, 0x0102_0304], shifted_at: Some(1) },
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
        Saved::read(file.path(), identity, || Ok(None), |_| Ok(()))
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
    fn checkpoints_follow_the_pages() {
        let identity = &Identity {
            layout: StateLayout { ring_pages: 1, span: 1, ring_token_bytes: 2, recurrent_bytes: 4 },
            ..IDENTITY
        };
        let saved = Saved { checkpoints: vec![SavedState { len: 1, lost: 0, bytes: vec![9; 6] }], ..saved() };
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
