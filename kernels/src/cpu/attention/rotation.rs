//! RoPE: the rotation of queries and keys by their position.

/// Rotary position embedding over the first `2 × frequencies.len()` elements of a head.
#[derive(Clone, Debug, Default)]
pub struct Rotation {
    /// Whether element `2i` is paired with `2i + 1`, rather than `i` with `i + pairs`.
    pub adjacent: bool,
    /// Radians per position of each pair.
    pub frequencies: Vec<f32>,
    /// With LongRoPE, the same for a stream that has a long window.
    pub long_frequencies: Vec<f32>,
    /// With M-RoPE, the axis of each pair.
    pub axes: Vec<u8>,
}

impl Rotation {
    /// The cosines and then the sines that move a key by this many positions.
    pub(super) fn cos_sin(&self, positions: isize) -> Vec<f32> {
        let angles = self.frequencies.iter().map(|&frequency| f64::from(frequency) * positions as f64);
        angles.clone().map(libm::cos).chain(angles.map(libm::sin)).map(|value| value as f32).collect()
    }

    /// Rotates `head` by the angles whose cosines and then sines are `cos_sin`.
    #[inline(always)]
    pub(super) fn apply(&self, head: &mut [f32], cos_sin: &[f32]) {
        let (cosines, sines) = cos_sin.split_at(cos_sin.len() / 2);
        if self.adjacent {
            for ([a, b], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(cosines.iter().zip(sines)) {
                rotate_pair(a, b, *cos, *sin);
            }
        } else {
            let (low, high) = head.split_at_mut(cosines.len());
            for ((a, b), (cos, sin)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines)) {
                rotate_pair(a, b, *cos, *sin);
            }
        }
    }
}

#[inline(always)]
fn rotate_pair(a: &mut f32, b: &mut f32, cos: f32, sin: f32) {
    let rotated_a = *a * cos - *b * sin;
    let rotated_b = *b * cos + *a * sin;
    *a = rotated_a;
    *b = rotated_b;
}
