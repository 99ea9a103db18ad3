//! Writing a file so that it appears whole or not at all, and so that a killed process leaves nothing for good.
//!
//! On Linux the file has no name until it is whole (`O_TMPFILE`), so the system frees it however the process ends.
//! Where the system or the file system lacks that, it has a hidden name, and its writer holds a lock on it. A lock ends
//! with its process, so the next writer in that folder can tell which of those files are abandoned, and deletes them.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

const HIDDEN_PREFIX: &str = ".tallow-partial-";

/// Who may read a file.
#[derive(Clone, Copy, Debug)]
pub enum Readers {
    /// Its owner alone.
    Owner,
    /// Whoever the umask allows.
    Usual,
}

/// A file that is being written. Dropping it before [`PendingFile::commit`] deletes it.
#[derive(Debug)]
pub struct PendingFile {
    file: File,
    name: Name,
    destination: PathBuf,
}

#[derive(Debug)]
enum Name {
    /// The file is in no folder, and this is its descriptor's entry in `/proc`.
    #[cfg(target_os = "linux")]
    Descriptor(PathBuf),
    Hidden(TempPath),
}

impl PendingFile {
    /// Starts an empty file that is to become `destination`.
    pub fn create(destination: &Path, readers: Readers) -> io::Result<PendingFile> {
        remove_abandoned(folder_of(destination));
        #[cfg(target_os = "linux")]
        if let Ok(unnamed) = PendingFile::unnamed(destination, readers) {
            return Ok(unnamed);
        }
        PendingFile::hidden(destination, readers)
    }

    #[cfg(target_os = "linux")]
    fn unnamed(destination: &Path, readers: Readers) -> io::Result<PendingFile> {
        use std::os::fd::AsRawFd;
        use std::os::unix::fs::OpenOptionsExt;

        let flags = rustix::fs::OFlags::TMPFILE.bits() as i32;
        let file = open_options(readers).custom_flags(flags).open(folder_of(destination))?;
        let descriptor = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        // Without /proc, the file could never be given a name.
        descriptor.metadata()?;
        Ok(PendingFile::locked(file, Name::Descriptor(descriptor), destination))
    }

    fn hidden(destination: &Path, readers: Readers) -> io::Result<PendingFile> {
        let create = |path: &Path| open_options(readers).create_new(true).open(path);
        let (file, path) = with_hidden_name(destination, create)?.into_parts();
        Ok(PendingFile::locked(file, Name::Hidden(path), destination))
    }

    fn locked(file: File, name: Name, destination: &Path) -> PendingFile {
        // Windows' locks would keep the writer from reading the file back. Where locking fails, it fails for
        // `remove_abandoned` too, which then deletes nothing.
        if cfg!(unix) {
            file.lock().ok();
        }
        PendingFile { file, name, destination: destination.to_owned() }
    }

    /// The file to write to.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The name that it is to get.
    pub fn destination(&self) -> &Path {
        &self.destination
    }

    /// A path by which this process can read back what it has written.
    pub fn path(&self) -> &Path {
        match &self.name {
            #[cfg(target_os = "linux")]
            Name::Descriptor(path) => path,
            Name::Hidden(path) => path,
        }
    }

    /// Flushes the file to the disk and gives it its name, in place of any file that had that.
    pub fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        #[allow(clippy::infallible_destructuring_match, reason = "Linux has a second arm")]
        let hidden = match self.name {
            // A link cannot replace a file, so it gets a hidden name on the way.
            #[cfg(target_os = "linux")]
            Name::Descriptor(descriptor) => {
                use rustix::fs::{AtFlags, CWD, linkat};

                let link = |path: &Path| Ok(linkat(CWD, &descriptor, CWD, path, AtFlags::SYMLINK_FOLLOW)?);
                with_hidden_name(&self.destination, link)?.into_temp_path()
            }
            Name::Hidden(path) => path,
        };
        Ok(hidden.persist(&self.destination)?)
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn open_options(readers: Readers) -> OpenOptions {
    let mut options = File::options();
    options.write(true);
    if let Readers::Owner = readers {
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    options
}

/// Has `create` make a file under an unused hidden name beside `destination`.
fn with_hidden_name<T>(destination: &Path, create: impl FnMut(&Path) -> io::Result<T>) -> io::Result<NamedTempFile<T>> {
    tempfile::Builder::new().prefix(HIDDEN_PREFIX).make_in(folder_of(destination), create)
}

/// Deletes the hidden files whose writers have died. A failure is no reason not to write another file.
fn remove_abandoned(folder: &Path) {
    if !cfg!(unix) {
        return;
    }
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if !entry.file_name().as_encoded_bytes().starts_with(HIDDEN_PREFIX.as_bytes()) {
            continue;
        }
        // An empty file may be so new that its writer has yet to lock it.
        let has_content = entry.metadata().is_ok_and(|found| found.is_file() && found.len() > 0);
        if has_content && File::options().write(true).open(entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
            fs::remove_file(entry.path()).ok();
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_file_replaces_the_old_one_only_when_it_is_committed() {
        for create in [PendingFile::create, PendingFile::hidden] {
            let folder = tempfile::tempdir().unwrap();
            let destination = folder.path().join("file");
            fs::write(&destination, "old").unwrap();
            drop(create(&destination, Readers::Owner).unwrap());

            let pending = create(&destination, Readers::Owner).unwrap();
            pending.file().write_all(b"new").unwrap();
            assert_eq!(fs::read(pending.path()).unwrap(), b"new");
            assert_eq!(fs::read(&destination).unwrap(), b"old");
            pending.commit().unwrap();
            assert_eq!(fs::read(&destination).unwrap(), b"new");
            assert_eq!(destination.metadata().unwrap().permissions().mode() & 0o077, 0);
            assert_eq!(folder.path().read_dir().unwrap().count(), 1);
        }
    }

    #[test]
    fn the_next_writer_deletes_what_a_dead_one_left_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let abandoned = folder.path().join(format!("{HIDDEN_PREFIX}dead"));
        let foreign = folder.path().join(".tmp123456");
        fs::write(&abandoned, "half").unwrap();
        fs::write(&foreign, "another program's").unwrap();
        let running = PendingFile::hidden(&folder.path().join("running"), Readers::Usual).unwrap();
        running.file().write_all(b"half").unwrap();

        PendingFile::create(&folder.path().join("next"), Readers::Usual).unwrap();
        assert!(!abandoned.exists());
        assert!(foreign.exists());
        running.commit().unwrap();
    }
}
