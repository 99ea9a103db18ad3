//! A scalar model of AMX's tile instructions, as Intel's manual defines them. With it, the AMX kernel is tested on
//! every machine. It panics wherever the processor would fault.

use super::tile_registers::{TILE_REGISTERS, TileConfig, TileRegisters, TileShape, TileUnit};

pub(crate) struct AmxModel;

struct Registers {
    config: &'static TileConfig,
    shapes: [TileShape; TILE_REGISTERS],
    contents: [[[u8; 64]; 16]; TILE_REGISTERS],
}

impl TileUnit for AmxModel {
    fn configure(self, config: &'static TileConfig) -> impl TileRegisters {
        // It reads bytes at the manual's offsets, so that the struct's layout is tested too.
        let bytes = bytemuck::bytes_of(config);
        assert_eq!((bytes.len(), bytes[0]), (64, 1), "only palette 1 exists");
        let reserved = [&bytes[1..16], &bytes[32..48], &bytes[56..]].concat();
        assert!(reserved.iter().all(|&byte| byte == 0));
        let shapes = std::array::from_fn(|tile| TileShape {
            rows: bytes[48 + tile].into(),
            row_bytes: u16::from_le_bytes([bytes[16 + 2 * tile], bytes[17 + 2 * tile]]).into(),
        });
        for TileShape { rows, row_bytes } in shapes {
            assert!((1..=16).contains(&rows) && (4..=64).contains(&row_bytes) && row_bytes.is_multiple_of(4));
        }
        Registers { config, shapes, contents: [[[0; _]; _]; _] }
    }
}

impl TileRegisters for Registers {
    fn zero<const TILE: usize>(&mut self) {
        self.contents[TILE] = [[0; _]; _];
    }

    fn load<const TILE: usize>(&mut self, bytes: &[u8], stride: usize) {
        let bytes = &bytes[..self.config.span(TILE, stride)];
        let TileShape { rows, row_bytes } = self.shapes[TILE];
        self.zero::<TILE>();
        for row in 0..rows {
            self.contents[TILE][row][..row_bytes].copy_from_slice(&bytes[row * stride..][..row_bytes]);
        }
    }

    fn store<const TILE: usize>(&mut self, bytes: &mut [u8], stride: usize) {
        let bytes = &mut bytes[..self.config.span(TILE, stride)];
        let TileShape { rows, row_bytes } = self.shapes[TILE];
        for row in 0..rows {
            bytes[row * stride..][..row_bytes].copy_from_slice(&self.contents[TILE][row][..row_bytes]);
        }
    }

    fn dot<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        let [sums, a, b] = [SUMS, A, B].map(|tile| self.shapes[tile]);
        assert!(SUMS != A && SUMS != B && A != B);
        assert!(sums.rows == a.rows && sums.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
        for m in 0..sums.rows {
            for n in 0..sums.row_bytes / 4 {
                let product = |k: usize| {
                    let of_a = self.contents[A][m][k] as i8;
                    let of_b = self.contents[B][k / 4][4 * n + k % 4] as i8;
                    i32::from(of_a) * i32::from(of_b)
                };
                let gain: i32 = (0..a.row_bytes).map(product).sum();
                let word = &mut self.contents[SUMS][m].as_chunks_mut().0[n];
                *word = i32::from_le_bytes(*word).wrapping_add(gain).to_le_bytes();
            }
        }
    }
}
