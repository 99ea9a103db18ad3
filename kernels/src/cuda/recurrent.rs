//! The launches of `recurrent.cu`. They write only the floats of their outputs.

use super::{Description, Launch, Section, Span, Value, WORD};
use crate::ops::{Delta, Gates, MAX_SNAPSHOTS, RecurrentSequence};

const THREADS: usize = 128;

/// Words in the description of a sequence: the struct `Run`.
pub const SEQUENCE_WORDS: usize = 6 + 2 * MAX_SNAPSHOTS;

/// Adds a batch to a description, padded to `padded_sequences`.
pub fn describe(
    sequences: impl Iterator<Item = RecurrentSequence>,
    padded_sequences: usize,
    description: &mut Description,
) -> Section {
    let words = sequences.flat_map(|RecurrentSequence { state, token, len, fresh, snapshots }| {
        let states = [state].into_iter().chain(snapshots.map(Option::unwrap_or_default));
        let halves = states.flat_map(|state| [state, (state as u64 >> 32) as usize]);
        let snapshot_count = snapshots.iter().take_while(|snapshot| snapshot.is_some()).count();
        halves.chain([token, len, fresh.into(), snapshot_count])
    });
    description.section(words, SEQUENCE_WORDS * padded_sequences)
}

/// The states as one recurrent layer sees them.
pub struct States {
    /// Every state that the sequences name.
    pub all: Span,
    /// Where the layer's part of a state starts, in floats.
    pub offset: usize,
    /// The section that [`describe`] wrote, on the device.
    pub sequences: Span,
}

impl States {
    fn sequence_count(&self) -> usize {
        self.sequences.size() / (WORD * SEQUENCE_WORDS)
    }

    /// Appends the fields that all the kernels begin with.
    fn append_to(&self, launch: Launch, x: &Value, out: &Value) -> Launch {
        assert_eq!(x.rows, out.rows);
        launch.writes(out.all_floats()).writes(self.all.clone()).reads(self.sequences.clone()).reads(x.all_floats())
    }
}

/// SiLU of a causal convolution of each channel. `weights` is `[channel][taps]`, with the newest input's last.
pub fn convolve(x: &Value, weights: &Span, states: States, out: &Value) -> Launch {
    let channels = x.width;
    let taps = weights.size() / (WORD * channels);
    let launch = Launch::new("recurrent_convolve", [channels.div_ceil(THREADS), states.sequence_count(), 1], THREADS);
    states.append_to(launch, x, out).reads(weights.clone()).ints([states.offset, channels, taps])
}

/// Gives each token the row of the token before it.
pub fn delay(x: &Value, states: States, out: &Value) -> Launch {
    let launch = Launch::new("recurrent_delay", [x.width.div_ceil(THREADS), states.sequence_count(), 1], THREADS);
    states.append_to(launch, x, out).ints([states.offset, x.width])
}

/// The gated delta rule: see [`Delta`].
pub fn delta(shape: Delta, x: &Value, gates: Gates<Span>, states: States, out: &Value) -> Launch {
    let Delta { key_heads, heads, key_width, value_width, tiled, .. } = shape;
    assert!(shape.is_supported() && x.width == shape.input_len() && out.width == heads * value_width);
    let decays = heads * shape.decays();
    Launch::new("recurrent_delta", [value_width / Delta::COLUMNS, heads, states.sequence_count()], THREADS)
        .with_shared_bytes(WORD * Delta::COLUMNS * key_width.next_multiple_of(4))
        .with(|launch| states.append_to(launch, x, out))
        .reads(gates.forget.words(0..x.rows * decays))
        .reads(gates.strength.words(0..x.rows * heads))
        .reads(gates.rate.words(0..heads))
        .reads(gates.bias.words(0..decays))
        .ints([states.offset, key_heads, key_width, tiled.into(), shape.decays()])
}
