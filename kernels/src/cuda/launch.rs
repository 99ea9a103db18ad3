//! One launch of a kernel, described once for the GPU and the emulator.

use super::Span;

/// Bytes in an address, which is also how a kernel's struct is aligned.
const ADDRESS: usize = 8;

/// A kernel, its grid, and its struct of arguments, which is built by appending the fields in order.
#[derive(Clone)]
#[must_use]
pub struct Launch {
    pub(super) kernel: &'static str,
    pub(super) grid: [usize; 3],
    pub(super) threads: usize,
    pub(super) shared_bytes: usize,
    /// The struct, with the device's addresses in it.
    pub(super) arguments: Vec<u8>,
    pub(super) buffers: Vec<Buffer>,
}

/// Memory that a launch uses.
#[derive(Clone)]
pub(super) struct Buffer {
    pub span: Span,
    /// Where its address is in the struct.
    pub place: usize,
    pub is_written: bool,
}

impl Launch {
    pub(super) fn new(kernel: &'static str, grid: [usize; 3], threads: usize) -> Launch {
        Launch { kernel, grid, threads, shared_bytes: 0, arguments: Vec::new(), buffers: Vec::new() }
    }

    pub(super) fn with_shared_bytes(self, shared_bytes: usize) -> Launch {
        Launch { shared_bytes, ..self }
    }

    /// Appends the address of memory that the kernel only reads, or a null pointer.
    pub(super) fn reads(self, span: impl Into<Option<Span>>) -> Launch {
        self.pointer(span.into(), false)
    }

    /// Appends the address of memory that the kernel writes, or a null pointer.
    pub(super) fn writes(self, span: impl Into<Option<Span>>) -> Launch {
        self.pointer(span.into(), true)
    }

    fn pointer(mut self, span: Option<Span>, is_written: bool) -> Launch {
        let place = self.arguments.len().next_multiple_of(ADDRESS);
        self.arguments.resize(place, 0);
        self.arguments.extend(span.as_ref().map_or(0, Span::address).to_le_bytes());
        self.buffers.extend(span.map(|span| Buffer { span, place, is_written }));
        self
    }

    /// Appends some `int` fields.
    pub(super) fn ints<const N: usize>(mut self, values: [usize; N]) -> Launch {
        self.arguments.extend(values.iter().flat_map(|&value| (value as u32).to_le_bytes()));
        self
    }

    pub(super) fn float(mut self, value: f32) -> Launch {
        self.arguments.extend(value.to_le_bytes());
        self
    }

    /// Lets `append` add the fields of an inner struct.
    pub(super) fn with(self, append: impl FnOnce(Launch) -> Launch) -> Launch {
        append(self)
    }

    /// The struct's size, with its padding.
    pub(super) fn argument_bytes(&self) -> usize {
        self.arguments.len().next_multiple_of(ADDRESS)
    }
}
