//! Some bytes of a device's memory.

use std::ops::Range;

use candle_core::{CpuStorage, InplaceOp1, Layout, Result, Storage, Tensor, bail};

/// A range of a Candle tensor's storage, which it keeps alive. Under the emulator that storage is on the CPU.
#[derive(Clone)]
pub struct Span {
    pub(super) tensor: Tensor,
    /// The address of the storage. It tells two apart, and on a GPU it is what kernels get.
    base: u64,
    bytes: Range<usize>,
}

fn bytes_of(storage: &CpuStorage) -> Result<&[u8]> {
    Ok(match storage {
        CpuStorage::U8(values) => values,
        CpuStorage::U32(values) => bytemuck::cast_slice(values),
        CpuStorage::F16(values) => bytemuck::cast_slice(values),
        CpuStorage::F32(values) => bytemuck::cast_slice(values),
        _ => bail!("no kernel takes this type"),
    })
}

impl Span {
    /// All of a tensor's elements.
    pub fn of(tensor: &Tensor) -> Result<Span> {
        let (storage, layout) = tensor.storage_and_layout();
        let Some((start, end)) = layout.contiguous_offsets() else { bail!("kernels take only contiguous tensors") };
        let base = match &*storage {
            Storage::Cpu(storage) => bytes_of(storage)?.as_ptr() as u64,
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => super::driver::address(storage)?,
            _ => bail!("kernels do not run on this device"),
        };
        let size = tensor.dtype().size_in_bytes();
        Ok(Span { tensor: tensor.clone(), base, bytes: start * size..end * size })
    }

    /// How many bytes it has.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Some of its bytes.
    ///
    /// # Panics
    /// If it does not have them. Kernels check no sizes, so each launch cuts its spans to what it will touch.
    pub fn part(&self, bytes: Range<usize>) -> Span {
        assert!(bytes.start <= bytes.end && bytes.end <= self.size(), "{} bytes lack {bytes:?}", self.size());
        Span { bytes: self.bytes.start + bytes.start..self.bytes.start + bytes.end, ..self.clone() }
    }

    /// Its first `len` bytes.
    pub fn first(&self, len: usize) -> Span {
        self.part(0..len)
    }

    /// Some of its 32-bit words.
    pub fn words(&self, words: Range<usize>) -> Span {
        self.part(super::WORD * words.start..super::WORD * words.end)
    }

    pub(super) fn address(&self) -> u64 {
        self.base + self.bytes.start as u64
    }

    pub(super) fn overlaps(&self, other: &Span) -> bool {
        self.base == other.base && self.bytes.start < other.bytes.end && other.bytes.start < self.bytes.end
    }

    /// Lends the bytes of an emulated device.
    pub(super) fn read_emulated<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let (storage, _) = self.tensor.storage_and_layout();
        let Storage::Cpu(storage) = &*storage else { bail!("the emulator takes only tensors on the CPU") };
        Ok(read(&bytes_of(storage)?[self.bytes.clone()]))
    }

    /// Overwrites the bytes of an emulated device.
    pub(super) fn write_emulated(&self, bytes: &[u8]) -> Result<()> {
        self.tensor.inplace_op1(&Overwrite { range: self.bytes.clone(), bytes })
    }
}

/// Candle lends a tensor's storage for writing only to an op.
struct Overwrite<'a> {
    range: Range<usize>,
    bytes: &'a [u8],
}

impl InplaceOp1 for Overwrite<'_> {
    fn name(&self) -> &'static str {
        "overwrite"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        let all: &mut [u8] = match storage {
            CpuStorage::U8(values) => values,
            CpuStorage::F16(values) => bytemuck::cast_slice_mut(values),
            CpuStorage::F32(values) => bytemuck::cast_slice_mut(values),
            _ => bail!("no kernel writes this type"),
        };
        all[self.range.clone()].copy_from_slice(self.bytes);
        Ok(())
    }
}
