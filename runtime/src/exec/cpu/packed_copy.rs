//! The file that `--mmap` runs from: a model's weights as the CPU's kernels have packed them.
//!
//! ```text
//!  …  the weights, exactly as they would lie in memory
//!  8  the time that the file was given as its last change, in seconds since 1970, little-endian
//!  8  "TALLOWPK"
//!  4  version, little-endian
//! 32  the stamp of the model's files
//! ```
//!
//! The header comes last, so that the weights start on a page. A file that does not end so is written anew, and so
//! is one that has been changed since. There is no checksum, since a start must not read the whole file.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rayon::ThreadPool;
use rayon::prelude::*;
use tallow_kernels::cpu::matmul::{Layout, PIECES, STRIP};
use tallow_kernels::cpu::{Kernels, MappedFile};
use tallow_models::graph::{Graph, Weight};
use tallow_models::pending::{PendingFile, Readers};

use super::packing::Packing;
use crate::exec::ReadRows;
use crate::files::Bytes;
use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"TALLOWPK";
const VERSION: u32 = 1;

/// About so many bytes of a matrix are packed and written at a time.
const TASK_BYTES: usize = 8 << 20;

/// A packed copy that has been checked and mapped.
pub(crate) struct PackedCopy {
    pub(super) file: MappedFile,
    /// Whether memory can hold all of it.
    pub(super) fits_memory: bool,
}

/// The weights that a copy is of.
pub(in crate::exec) struct Original<'a> {
    pub graph: &'a Graph,
    pub read: &'a ReadRows<'a>,
    pub kernels: Kernels,
    /// Changes whenever the model's files or its graph do.
    pub stamp: [u8; 32],
}

impl PackedCopy {
    /// Maps the copy at `path`, and writes that first if it is missing or stale. A fault of the disk is [`Error::Io`].
    pub(in crate::exec) fn open(
        path: &Path,
        original: Original,
        fits_memory: bool,
        threads: &ThreadPool,
    ) -> Result<PackedCopy> {
        let Original { graph, read, kernels, stamp } = original;
        let trailer = [&MAGIC[..], &VERSION.to_le_bytes(), &stamp].concat();
        let packer = Packer { path, graph, read, packing: Packing::new(graph, kernels), trailer, fits_memory };
        let file = match packer.map_if_current()? {
            Some(file) => file,
            None => packer.write_and_map(threads)?,
        };
        if fits_memory {
            file.populate();
        }
        Ok(PackedCopy { file, fits_memory })
    }
}

fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

struct Packer<'a> {
    path: &'a Path,
    graph: &'a Graph,
    read: &'a ReadRows<'a>,
    packing: Packing,
    trailer: Vec<u8>,
    fits_memory: bool,
}

impl Packer<'_> {
    fn file_len(&self) -> usize {
        self.packing.total_bytes() + size_of::<u64>() + self.trailer.len()
    }

    fn disk_error(&self, cause: io::Error) -> Error {
        let size = Bytes(self.file_len() as u64);
        Error::Io(format!("cannot write the packed copy of {size} to {}: {cause}", self.path.display()))
    }

    fn map_if_current(&self) -> Result<Option<MappedFile>> {
        let open = |file: File| Ok((MappedFile::new(&file)?, file.metadata()?.modified()?));
        let Ok((file, modified)) = File::open(self.path).and_then(open) else { return Ok(None) };
        if self.fits_memory {
            file.prefer_huge_pages();
        }
        if file.len() != self.file_len() || !file.ends_with(&self.trailer) {
            return Ok(None);
        }
        if !file[self.packing.total_bytes()..].starts_with(&unix_seconds(modified).to_le_bytes()) {
            return Ok(None);
        }
        // Another build may pack otherwise. So one strip of each kind is packed again, and compared.
        let mut kinds = HashSet::new();
        for (weight, packed) in self.graph.weights.iter().zip(&self.packing.weights) {
            // A weight that is on the GPU has no rows here.
            if let Some(layout) = &packed.layout
                && weight.rows > 0
                && kinds.insert((weight.format, weight.cols))
            {
                let first_rows = Vec::from_iter(layout.strip_rows().take(1));
                let expected = self.pack(weight, layout, &first_rows)?;
                let found = layout.runs_of(0..1).map(|run| &file[packed.bytes.clone()][run]);
                if expected != found {
                    return Ok(None);
                }
            }
        }
        Ok(Some(file))
    }

    /// The runs of some consecutive strips, which are given by their rows.
    fn pack(&self, weight: &Weight, layout: &Layout, strips: &[Range<usize>]) -> Result<[Vec<u8>; PIECES]> {
        let mut runs = layout.runs_of(0..strips.len()).map(|run| vec![0; run.len()]);
        let mut stored = Vec::new();
        for (index, rows) in strips.iter().enumerate() {
            stored.clear();
            (self.read)(weight, rows.clone(), &mut stored)?;
            let mut pieces = runs.each_mut().map(|run| {
                let piece_bytes = run.len() / strips.len();
                &mut run[index * piece_bytes..][..piece_bytes]
            });
            layout.pack(&stored, &mut pieces);
        }
        Ok(runs)
    }

    fn write_and_map(&self, threads: &ThreadPool) -> Result<MappedFile> {
        let failed = |cause| self.disk_error(cause);
        let folder = self.path.parent().expect("a copy is in a folder");
        fs::create_dir_all(folder).map_err(failed)?;
        // Of workers that start together, one writes and the others wait. Without locks each would write, which does no harm.
        let lock = File::create(self.path.with_extension("lock")).map_err(failed)?;
        lock.lock().ok();
        if let Some(file) = self.map_if_current()? {
            return Ok(file);
        }
        // Whoever has the stale copy mapped keeps it.
        fs::remove_file(self.path).ok();
        let free = fs4::available_space(folder).map_err(failed)?;
        if free < self.file_len() as u64 {
            return Err(failed(io::Error::other(format!("the disk has {} free", Bytes(free)))));
        }
        tracing::info!("writing a packed copy of the weights to {}", self.path.display());
        let pending = PendingFile::create(self.path, Readers::Usual).map_err(failed)?;
        self.write(pending.file(), threads)?;
        // Writing has left small pages in the page cache. Once they are gone, the mapping reads huge ones.
        pending.file().sync_all().map_err(failed)?;
        #[cfg(target_os = "linux")]
        rustix::fs::fadvise(pending.file(), 0, None, rustix::fs::Advice::DontNeed).ok();
        pending.commit().map_err(failed)?;
        self.map_if_current()?.ok_or_else(|| failed(io::Error::other("another process has replaced it")))
    }

    /// It holds only a few strips in memory at a time.
    fn write(&self, file: &File, threads: &ThreadPool) -> Result<()> {
        let file = Mutex::new(file);
        let write_at = |offset: usize, bytes: &[u8]| {
            let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
            let written = file.seek(SeekFrom::Start(offset as u64)).and_then(|_| file.write_all(bytes));
            written.map_err(|cause| self.disk_error(cause))
        };
        for (weight, packed) in self.graph.weights.iter().zip(&self.packing.weights) {
            let Some(layout) = &packed.layout else {
                if !packed.bytes.is_empty() {
                    let mut vector = Vec::new();
                    (self.read)(weight, 0..weight.rows, &mut vector)?;
                    write_at(packed.bytes.start, &vector)?;
                }
                continue;
            };
            let strips = Vec::from_iter(layout.strip_rows());
            let task_strips = TASK_BYTES.div_ceil(STRIP * weight.format.bytes(weight.cols));
            let write_task = |(task, strips): (usize, &[Range<usize>])| {
                let first = task * task_strips;
                let mut runs =
                    layout.runs_of(first..first + strips.len()).into_iter().zip(self.pack(weight, layout, strips)?);
                runs.try_for_each(|(run, bytes)| write_at(packed.bytes.start + run.start, &bytes))
            };
            threads.install(|| strips.par_chunks(task_strips).enumerate().try_for_each(write_task))?;
        }
        // The time is in the past, so that even a change right after this one is noticed. FAT has only even seconds.
        let modified = unix_seconds(SystemTime::now()).saturating_sub(4) & !1;
        write_at(self.packing.total_bytes(), &[&modified.to_le_bytes()[..], &self.trailer].concat())?;
        let file = file.lock().unwrap_or_else(PoisonError::into_inner);
        file.set_modified(UNIX_EPOCH + Duration::from_secs(modified)).map_err(|cause| self.disk_error(cause))
    }
}
