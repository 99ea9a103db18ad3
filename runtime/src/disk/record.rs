//! The format of each file in the cache. Numbers are little-endian.
//!
//! ```text
//!  8  "TALLOWPG"
//!  4  version
//!  4  the CRC-32 of the contents
//!  8  their length
//! 32  the key, so that a file which was copied or renamed is not taken for another
//!  …  the contents
//! ```
//!
//! A file is not flushed to the disk. One that a power cut has left incomplete fails these checks.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::SystemTime;

use super::Key;

const MAGIC: &[u8; 8] = b"TALLOWPG";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 56;
const CHECKSUM: std::ops::Range<usize> = 12..16;

/// The ending of a file that is being written, or whose writer was killed.
pub(super) const PARTIAL: &str = "partial";

fn header(key: Key, checksum: u32, len: u64) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &checksum.to_le_bytes(), &len.to_le_bytes(), &key.0].concat()
}

pub(super) fn file_len(contents: &[u8]) -> u64 {
    (HEADER_BYTES + contents.len()) as u64
}

/// Writes a file that only its owner can read, and gives it its name once it is whole.
pub(super) fn write(path: &Path, key: Key, contents: &[u8], last_used: SystemTime) -> io::Result<()> {
    let folder = path.parent().expect("a record is in a folder");
    let mut file = tempfile::Builder::new().suffix(&format!(".{PARTIAL}")).tempfile_in(folder)?;
    file.write_all(&header(key, crc32fast::hash(contents), contents.len() as u64))?;
    file.write_all(contents)?;
    file.as_file().set_modified(last_used)?;
    file.persist(path)?;
    Ok(())
}

/// Makes `contents` those of the file. A file that fails a check is [`io::ErrorKind::InvalidData`].
pub(super) fn read(path: &Path, key: Key, contents: &mut Vec<u8>) -> io::Result<()> {
    // Opening a pipe would wait for a writer.
    let metadata = path.metadata()?;
    let len = metadata.len().checked_sub(HEADER_BYTES as u64).filter(|_| metadata.is_file());
    let len = len.ok_or(io::ErrorKind::InvalidData)?;
    let mut file = File::open(path)?;
    let mut found = [0; HEADER_BYTES];
    file.read_exact(&mut found)?;
    let checksum = u32::from_le_bytes(found[CHECKSUM].try_into().expect("it has four bytes"));
    if found[..] != header(key, checksum, len) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    contents.resize(len as usize, 0);
    file.read_exact(contents)?;
    if crc32fast::hash(contents) == checksum { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}
