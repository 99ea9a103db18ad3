//! The simplest variant: weights stay as the file has them, and activations are not rounded.
//!
//! It is slow. It shows what rounding the activations costs a model, and is the one to copy for a new variant.

use super::super::Isa;
use super::{CHUNK, Input, Kernel, PIECES, Prepared, STRIP, Strip, StripMut};
use crate::formats::Format;

pub(super) fn bind(_: Isa, format: Format, cols: usize) -> Option<Box<dyn Kernel>> {
    Some(Box::new(Plain { format, cols }))
}

struct Plain {
    format: Format,
    cols: usize,
}

impl Kernel for Plain {
    fn pieces(&self) -> [usize; PIECES] {
        [STRIP * self.format.bytes(self.cols), 0, 0, 0, 0]
    }

    fn pack(&self, rows: &[u8], [strip, ..]: &mut StripMut) {
        strip[..rows.len()].copy_from_slice(rows);
    }

    fn row(&self, [strip, ..]: &Strip, row: usize, out: &mut [f32]) {
        let bytes = self.format.bytes(self.cols);
        self.format.dequantize(&strip[row * bytes..][..bytes], out);
    }

    fn input(&self, _: usize) -> Input {
        Input::Floats
    }

    fn multiply(&self, [strip, ..]: &Strip, x: Prepared, out: &mut [[f32; STRIP]], scratch: &mut [f32]) {
        for (row, bytes) in strip.chunks(self.format.bytes(self.cols)).enumerate() {
            for (chunk, bytes) in bytes.chunks(self.format.bytes(CHUNK)).enumerate() {
                let weights = &mut scratch[..CHUNK.min(self.cols - chunk * CHUNK)];
                self.format.dequantize(bytes, weights);
                for (token, out) in out.iter_mut().enumerate() {
                    out[row] += weights.iter().zip(x.floats(chunk, token)).map(|(w, x)| w * x).sum::<f32>();
                }
            }
        }
    }
}
