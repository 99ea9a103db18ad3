//! Large buffers, mapped files, and sharing one among a run's tasks.

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use memmap2::{Mmap, MmapMut};

const HUGE_PAGE: usize = 2 << 20;

/// Zeroed bytes on transparent huge pages where the system has them. They take memory only once written.
pub struct Buffer {
    map: MmapMut,
    start: usize,
    len: usize,
}

impl Buffer {
    /// Maps `len` bytes.
    pub fn new(len: usize) -> io::Result<Buffer> {
        let map = MmapMut::map_anon(len.checked_add(HUGE_PAGE).ok_or(io::ErrorKind::OutOfMemory)?)?;
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        // This fails where Linux has no huge pages. That is no error, since small pages work too.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, len);
        Ok(Buffer { map, start, len })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.start..][..self.len]
    }
}

/// A file's bytes, which the system reads as they are used, and shares between processes.
pub struct MappedFile(Mmap);

impl MappedFile {
    /// Maps one of Tallow's own files, which is only ever replaced and never written again. If another program cut it short,
    /// reading it would end the process. So no file of the user's may be mapped.
    pub fn new(file: &File) -> io::Result<MappedFile> {
        // SAFETY: the mapping is read-only, and Tallow changes no such file once it has its name.
        let map = unsafe { Mmap::map(file) }?;
        Ok(MappedFile(map))
    }

    /// Asks for huge pages, if the file system has those. It holds only for what is not in the page cache yet, and makes each
    /// fault read 2 MB. So it suits a file that will be read whole, and must come before the first use.
    pub fn prefer_huge_pages(&self) {
        // An older kernel lacks this, which costs only time.
        #[cfg(target_os = "linux")]
        self.0.advise(memmap2::Advice::HugePage).ok();
    }

    /// Reads and maps all of it now, which is quicker than a fault at a time.
    pub fn populate(&self) {
        #[cfg(target_os = "linux")]
        self.0.advise(memmap2::Advice::PopulateRead).ok();
    }

    /// Has the system start to read `part` of it, and returns at once.
    pub fn read_ahead(&self, part: &[u8]) {
        // Linux reads no more for one call than the device's readahead, which is at least this by default.
        const MAX_CALL_BYTES: usize = 128 << 10;
        for chunk in part.chunks(MAX_CALL_BYTES) {
            let _offset = chunk.as_ptr().addr() - self.0.as_ptr().addr();
            #[cfg(unix)]
            self.0.advise_range(memmap2::Advice::WillNeed, _offset, chunk.len()).ok();
        }
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// A slice of which each task writes its own parts.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out `&mut [T]`, which may go to any thread.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Disjoint { start: items.as_mut_ptr(), len: items.len(), borrow: PhantomData }
    }

    /// Where the slice starts, for prefetching.
    pub fn as_ptr(&self) -> *const T {
        self.start
    }

    /// # Safety
    /// No other part in use may overlap this one.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn part(&self, at: usize, len: usize) -> &mut [T] {
        assert!(at <= self.len && len <= self.len - at);
        // SAFETY: the part is in bounds, as just checked, and the caller promises that no other overlaps it.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(at), len) }
    }
}

/// The `N` items from `index` on.
#[inline(always)]
pub(crate) fn at<T, const N: usize>(items: &[T], index: usize) -> &[T; N] {
    items[index..index + N].try_into().expect("the length is N")
}

/// The `N` items from `index` on.
#[inline(always)]
pub(crate) fn at_mut<T, const N: usize>(items: &mut [T], index: usize) -> &mut [T; N] {
    (&mut items[index..index + N]).try_into().expect("the length is N")
}

/// Asks for every cache line of `len` items from `index` on, which need not exist.
#[inline(always)]
pub(crate) fn prefetch_items<T>(items: *const T, index: usize, len: usize) {
    for line in (0..len * size_of::<T>()).step_by(64) {
        prefetch(items.wrapping_add(index), line);
    }
}

/// Asks for the cache line `offset` bytes from `base`, which need not be mapped.
#[inline(always)]
pub(crate) fn prefetch<T>(base: *const T, offset: usize) {
    let address = base.cast::<i8>().wrapping_add(offset);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address)
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
    };
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
