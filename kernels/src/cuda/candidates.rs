//! The launches of `candidates.cu`, which finds the greatest logits of each row.

use super::{Launch, Span, Value, WORD};
use crate::ops::Candidates;

/// Classes of tokens, and so threads in a block.
const CLASSES: usize = 256;
/// Logits in a part of a row.
const PART_LEN: usize = 32 * CLASSES;
/// Logits whose weights are added in floats.
const MASS_BLOCK: usize = 128;

/// The bytes that [`find`] needs for so many rows of logits. The candidates come first.
pub fn workspace_bytes(rows: usize, width: usize) -> usize {
    rows * (size_of::<Candidates>() + WORD * CLASSES * width.div_ceil(PART_LEN))
}

/// Writes the [`Candidates`] of each row to the start of `workspace`. `wants_mass` has a word for each row.
pub fn find(logits: &Value, wants_mass: &Span, workspace: &Span) -> [Launch; 2] {
    let Value { rows, width, .. } = *logits;
    let parts = width.div_ceil(PART_LEN);
    let candidates_bytes = rows * size_of::<Candidates>();
    let with_arguments = |launch: Launch| {
        launch
            .writes(workspace.first(candidates_bytes))
            .writes(workspace.part(candidates_bytes..workspace_bytes(rows, width)))
            .reads(logits.all_floats())
            .reads(wants_mass.words(0..rows))
            .ints([width, parts])
    };
    let peaks = Launch::new("candidates_peaks", [rows, parts, 1], CLASSES);
    let gather = Launch::new("candidates_gather", [rows, 1, 1], CLASSES)
        .with_shared_bytes(WORD * (CLASSES + 2 + width.div_ceil(MASS_BLOCK)));
    [peaks, gather].map(with_arguments)
}
