//! A tile as the vision encoder takes it: a row of pixels for each patch, and where each patch lies.

use tallow_kernels::grid::Grid;

use super::processor::Layout;
use super::{Processor, Tile};
use crate::graph::PATCH_LOOKUPS;

/// The input of a vision encoder.
pub struct Patches {
    /// A row for each patch: its normalized red lines, then its green and its blue ones. For Qwen, the weight of each
    /// of its lookups follows.
    pub values: Vec<f32>,
    /// Their order, and their positions for RoPE.
    pub grid: Grid,
    /// For each patch, the rows that it takes of the encoder's table of positions.
    pub lookups: Vec<[u32; PATCH_LOOKUPS]>,
    /// How many tokens they become.
    pub tokens: usize,
}

/// One of the two entries of a table between which a patch lies, along one axis.
#[derive(Clone, Copy)]
struct Neighbour {
    index: usize,
    weight: f32,
}

/// Stretches `len` patches over `table_side` entries, with the first and the last aligned.
fn neighbours(patch: usize, len: usize, table_side: usize) -> [Neighbour; 2] {
    let place = (patch * (table_side - 1)) as f32 / (len - 1).max(1) as f32;
    let below = place as usize;
    let fraction = place - below as f32;
    let above = (below + 1).min(table_side - 1);
    [Neighbour { index: below, weight: 1.0 - fraction }, Neighbour { index: above, weight: fraction }]
}

impl Processor {
    /// Cuts a tile into patches. In a tile of any size, those of each token are consecutive.
    pub fn patches(&self, tile: &Tile) -> Patches {
        let height = tile.rows * self.factor;
        let width = tile.columns * self.factor;
        let square = if self.layout.takes_any_size() { self.factor } else { 1 };
        let grid = Grid { start: 0, origin: 0, rows: height / square, columns: width / square, square };

        let mut values = Vec::with_capacity(tile.pixels.len() + PATCH_LOOKUPS * grid.tokens());
        let mut lookups = Vec::new();
        for [row, column] in (0..grid.tokens()).map(|patch| grid.cell(patch)) {
            self.append_pixels(tile, row, column, &mut values);
            match self.layout {
                Layout::Idefics3 { .. } | Layout::Gemma3 { .. } => {}
                // The table is a square, which is interpolated bilinearly.
                Layout::Qwen { table_side } => {
                    let [top, bottom] = neighbours(row, height, table_side);
                    let [left, right] = neighbours(column, width, table_side);
                    let corners = [[top, left], [top, right], [bottom, left], [bottom, right]];
                    lookups.push(corners.map(|[row, column]| (row.index * table_side + column.index) as u32));
                    values.extend(corners.map(|[row, column]| row.weight * column.weight));
                }
                // The table has an entry for each column, and then one for each row.
                Layout::Gemma4 { table_len } => {
                    let last = table_len - 1;
                    lookups.push([column.min(last), table_len + row.min(last), 0, 0].map(|entry| entry as u32));
                }
            }
        }
        Patches { values, grid, lookups, tokens: tile.tokens() }
    }

    fn append_pixels(&self, tile: &Tile, row: usize, column: usize, values: &mut Vec<f32>) {
        let patch = self.patch;
        let line_len = tile.columns * self.factor * patch;
        let is_gemma4 = matches!(self.layout, Layout::Gemma4 { .. });
        for channel in 0..3 {
            let normalize = |&value: &u8| {
                let normalized = (f32::from(value) / 255.0 - self.mean[channel]) / self.deviation[channel];
                // Gemma 4's processor leaves pixels between 0 and 1, and its encoder centres them.
                if is_gemma4 { 2.0 * (normalized - 0.5) } else { normalized }
            };
            for line in row * patch..(row + 1) * patch {
                let first = 3 * (line * line_len + column * patch) + channel;
                values.extend(tile.pixels[first..].iter().step_by(3).take(patch).map(normalize));
            }
        }
    }
}
