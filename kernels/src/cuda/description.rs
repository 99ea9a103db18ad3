//! The description of a step: all that varies between steps, as 32-bit words that go to the device in one upload.
//!
//! It is a row of sections, and then the page tables. A section can be padded with zeros, which kernels take as no work.
//! So batches of about one size have their sections in the same places, and one CUDA graph serves them all.

use super::Span;

/// Where a list is in a description, in words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Section {
    start: usize,
    pub(super) len: usize,
}

impl Section {
    /// Its words in an uploaded description.
    pub fn of(self, description: &Span) -> Span {
        description.words(self.start..self.start + self.len)
    }

    /// Those and all later ones.
    pub fn onwards(self, description: &Span) -> Span {
        description.part(super::WORD * self.start..description.size())
    }
}

/// A description that is being written. Its buffers serve one step after another.
#[derive(Default)]
pub struct Description {
    words: Vec<u32>,
    tables: Vec<u32>,
}

impl Description {
    /// Begins another step.
    pub fn clear(&mut self) {
        self.words.clear();
        self.tables.clear();
    }

    /// Appends a section, padded to at least `len` words.
    pub fn section(&mut self, words: impl IntoIterator<Item = usize>, len: usize) -> Section {
        let start = self.words.len();
        self.words.extend(words.into_iter().map(|word| word as u32));
        self.words.resize(self.words.len().max(start + len), 0);
        Section { start, len: self.words.len() - start }
    }

    /// Adds a page table, and returns where it starts among the tables.
    pub(super) fn table(&mut self, pages: &[u32]) -> usize {
        self.tables.extend(pages);
        self.tables.len() - pages.len()
    }

    /// Appends the page tables, and returns an empty section at their start.
    pub fn finish(&mut self) -> Section {
        let tables = self.section([], 0);
        self.words.append(&mut self.tables);
        tables
    }

    /// What is to be uploaded.
    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }
}
