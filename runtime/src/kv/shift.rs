//! Cache reuse: which chunks of a slot's last sequence appear again, at earlier positions, in its next one.

use super::{common_len, is_image};

/// Where text is cut out, the tokens at the seam may come out differently. This many can be stepped over.
const SEAM: usize = 3;

/// Cached tokens that move to an earlier position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Chunk {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

/// The chunks of `old` that make up `new` from `start` on, in order in both. Each has at least `min_len` tokens, which
/// is not 0. There are none if either sequence has an image.
pub(crate) fn chunks(old: &[u32], new: &[u32], start: usize, min_len: usize) -> Vec<Chunk> {
    let mut chunks = Vec::new();
    if old.iter().chain(new).any(is_image) {
        return chunks;
    }
    let mut from = 0;
    let mut to = start;
    while let Some(chunk) = (to..=to + SEAM).find_map(|to| longest(old, new, from.max(to + 1), to, min_len)) {
        from = chunk.from + chunk.len;
        to = chunk.to + chunk.len;
        chunks.push(chunk);
    }
    chunks
}

/// The longest chunk of `old`, from `first` on, that matches `new` at `to`. The first match would not do,
/// because a removed paragraph often opens with the same words as the next.
fn longest(old: &[u32], new: &[u32], first: usize, to: usize, min_len: usize) -> Option<Chunk> {
    let wanted = new.get(to..)?;
    let mut best = None;
    let mut to_beat = min_len - 1;
    for from in first..old.len() {
        // A longer match must agree one token past the best so far, which rules most places out at once.
        let (Some(theirs), Some(ours)) = (old[from..].get(to_beat), wanted.get(to_beat)) else { break };
        let len = if theirs == ours { common_len(&old[from..], wanted) } else { 0 };
        if len > to_beat {
            best = Some(Chunk { from, to, len });
            to_beat = len;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(old: &str, new: &str, min_len: usize) -> Vec<(usize, usize, usize)> {
        let [old, new] = [old, new].map(|text| text.bytes().map(u32::from).collect::<Vec<_>>());
        let chunks = chunks(&old, &new, common_len(&old, &new), min_len);
        chunks.iter().map(|chunk| (chunk.from, chunk.to, chunk.len)).collect()
    }

    #[test]
    fn every_run_after_a_removal_is_found() {
        assert_eq!(found("xyz abcdef", "abcdef", 4), [(4, 0, 6)]);
        assert_eq!(found("AAAABBBBCCCCDDDDEEEE", "AAAACCCCEEEEnew", 4), [(8, 4, 4), (16, 8, 4)]);
    }

    #[test]
    fn a_run_shorter_than_asked_is_not_reused() {
        assert_eq!(found("xyz abc", "abc", 4), []);
        assert_eq!(found("xyz abcdef", "abcdef", usize::MAX), []);
    }

    #[test]
    fn a_removed_paragraph_that_opens_alike_is_passed_over() {
        assert_eq!(found("#the cat sat.the dog ran.", "the dog ran.", 4), [(13, 0, 12)]);
    }

    #[test]
    fn a_retokenized_seam_is_stepped_over_but_new_text_is_not() {
        assert_eq!(found("removed abcdef", "Abcdef", 4), [(9, 1, 5)]);
        assert_eq!(found("all removed abcdef", "FRESH abcdef", 4), []);
        assert_eq!(found("cat abcdef", "cot abcdef", 4), []);
    }
}
