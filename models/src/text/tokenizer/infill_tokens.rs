//! The tokens of fill-in-the-middle. A GGUF header may name them; otherwise their spellings tell.

use super::vocabulary::Entry;

#[derive(Clone, Copy, Default)]
pub struct InfillTokens {
    pub prefix: Option<u32>,
    pub suffix: Option<u32>,
    pub middle: Option<u32>,
    pub padding: Option<u32>,
    /// Comes before the name of a repository.
    pub repository: Option<u32>,
    /// Comes before the name of a file.
    pub file: Option<u32>,
}

impl InfillTokens {
    /// Finds those that are not known yet.
    pub(super) fn find_by_spelling(&mut self, entries: &[Entry]) {
        for (id, entry) in (0..).zip(entries) {
            let token = match entry.spelling {
                "<|fim_prefix|>"
                | "<fim-prefix>"
                | "<fim_prefix>"
                | "<｜fim▁begin｜>"
                | "<PRE>"
                | "▁<PRE>"
                | "<|code_prefix|>" => &mut self.prefix,
                "<|fim_suffix|>" | "<fim-suffix>" | "<fim_suffix>" | "<｜fim▁hole｜>" | "<SUF>" | "▁<SUF>"
                | "<|code_suffix|>" => &mut self.suffix,
                "<|fim_middle|>" | "<fim-middle>" | "<fim_middle>" | "<｜fim▁end｜>" | "<MID>" | "▁<MID>"
                | "<|code_middle|>" => &mut self.middle,
                // Code Llama ends an infill with `<EOT>`.
                "<|fim_pad|>" | "<fim-pad>" | "<fim_pad>" | "<PAD>" | "▁<EOT>" => &mut self.padding,
                "<|fim_repo|>" | "<|repo_name|>" | "<fim-repo>" | "<REPO>" | "<reponame>" => &mut self.repository,
                "<|file_sep|>" => &mut self.file,
                _ => continue,
            };
            token.get_or_insert(id);
        }
    }
}
