//! The image processor. It cuts an image into square tiles, and gives the text that surrounds them in the prompt.
//!
//! The sizes are rounded step by step as transformers rounds them, since they decide the number of tiles.

use fast_image_resize::images::{Image as Canvas, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use sha2::{Digest, Sha256};

use super::Image;
use crate::error::{Error, Result};

/// Stands in a prompt for each of a tile's tokens.
pub const TILE_TOKEN: u32 = u32::MAX;

pub(crate) type Filter = FilterType;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Layout {
    /// A grid of tiles whose longer side has this many pixels, and then the whole image as one more.
    Idefics3 { longest_edge: u32 },
    /// The whole image as one tile.
    Gemma3,
}

/// How a model's images are scaled, cut into tiles and normalized.
#[derive(Clone, Debug, PartialEq)]
pub struct Processor {
    pub(crate) layout: Layout,
    /// Pixels on a side of a tile.
    pub(crate) tile: u32,
    /// Pixels on a side of a patch, which is a row of the encoder's input.
    pub(crate) patch: u32,
    pub(crate) filter: Filter,
    pub(crate) mean: [f32; 3],
    pub(crate) deviation: [f32; 3],
    /// Patches in a tile.
    pub patches: usize,
    /// Tokens that a tile becomes.
    pub tile_tokens: usize,
    /// The most tokens for one image. An image is scaled down to fewer tiles to stay within it, but always gets one.
    pub most_tokens: usize,
}

/// One input of the encoder.
pub struct Tile {
    /// The SHA-256 of its pixels.
    pub key: [u8; 32],
    /// Red, green and blue, row by row.
    pub pixels: Vec<u8>,
}

/// A width and a height, in pixels.
type Size = (u32, u32);

/// A tile's place in the grid.
#[derive(Clone, Copy)]
struct Cell {
    row: usize,
    column: usize,
}

/// A size with the same aspect ratio whose longer side is `longer`. The shorter side is rounded down to whole pixels,
/// and then passed through `adjust`.
fn with_longer_side((width, height): Size, longer: u32, adjust: impl Fn(u32) -> u32) -> Size {
    let aspect = f64::from(width) / f64::from(height);
    if width >= height {
        (longer, adjust((f64::from(longer) / aspect) as u32))
    } else {
        (adjust((f64::from(longer) * aspect) as u32), longer)
    }
}

impl Processor {
    /// The control token by which a chat template marks an image's place.
    pub fn marker(&self) -> &'static str {
        match self.layout {
            Layout::Idefics3 { .. } => "<image>",
            Layout::Gemma3 => "<start_of_image>",
        }
    }

    /// Whether a tile's tokens attend to each other in both directions.
    pub fn is_bidirectional(&self) -> bool {
        matches!(self.layout, Layout::Gemma3)
    }

    /// The sizes that an image is scaled to in turn. The last is a whole number of tiles on each side.
    fn resize_steps(&self, image: &Image) -> Vec<Size> {
        let Layout::Idefics3 { longest_edge } = self.layout else { return vec![(self.tile, self.tile)] };
        // The longer side loses one tile at a time, until the image's tokens are few enough.
        let shorter_edges = (1..longest_edge.div_ceil(self.tile)).rev().map(|tiles| tiles * self.tile);
        for edge in std::iter::once(longest_edge).chain(shorter_edges) {
            let steps = self.idefics3_steps(image, edge);
            let tiles = self.grid(&steps).count() + 1;
            if tiles * self.tile_tokens <= self.most_tokens {
                return steps;
            }
        }
        self.idefics3_steps(image, longest_edge.min(self.tile))
    }

    /// Idefics3 first scales the longer side to `edge`, and then stretches both sides to whole tiles.
    fn idefics3_steps(&self, image: &Image, edge: u32) -> Vec<Size> {
        let scaled = with_longer_side(image.size, edge, |shorter| shorter.next_multiple_of(2).max(1));
        let tiled_edge = scaled.0.max(scaled.1).next_multiple_of(self.tile);
        let tiled = with_longer_side(scaled, tiled_edge, |shorter| shorter.max(1).next_multiple_of(self.tile));
        vec![scaled, tiled]
    }

    /// The tiles that come before the one of the whole image, row by row. An image that is only one tile has none.
    fn grid(&self, steps: &[Size]) -> impl Iterator<Item = Cell> + use<> {
        let (width, height) = steps.last().copied().unwrap_or_default();
        let columns = (width / self.tile) as usize;
        let rows = (height / self.tile) as usize;
        let cells = if rows * columns > 1 { rows * columns } else { 0 };
        (0..cells).map(move |index| Cell { row: index / columns, column: index % columns })
    }

    /// The text before each of an image's tiles, and after the last. It needs only the image's header.
    pub(crate) fn markup(&self, image: &Image) -> Vec<String> {
        const EDGE: &str = "<fake_token_around_image>";
        if let Layout::Gemma3 = self.layout {
            return vec!["\n\n<start_of_image>".into(), "<end_of_image>\n\n".into()];
        }
        let mut texts = Vec::new();
        for Cell { row, column } in self.grid(&self.resize_steps(image)) {
            let line_break = if row > 0 && column == 0 { "\n" } else { "" };
            texts.push(format!("{line_break}{EDGE}<row_{}_col_{}>", row + 1, column + 1));
        }
        let blank_line = if texts.is_empty() { "" } else { "\n\n" };
        texts.push(format!("{blank_line}{EDGE}<global-img>"));
        texts.push(EDGE.into());
        texts
    }

    /// Decodes and scales an image, and cuts it into tiles. The last tile shows the whole image.
    pub fn tiles(&self, image: &Image) -> Result<Vec<Tile>> {
        let decoded = image.pixels()?;
        let steps = self.resize_steps(image);
        let mut size = decoded.dimensions();
        let mut pixels = decoded.into_raw();
        for &next_size in &steps {
            pixels = self.scale(&pixels, size, next_size)?;
            size = next_size;
        }
        let mut tiles = Vec::from_iter(self.grid(&steps).map(|cell| self.cut_tile(&pixels, size.0, cell)));
        let whole_image = self.scale(&pixels, size, (self.tile, self.tile))?;
        tiles.push(self.cut_tile(&whole_image, self.tile, Cell { row: 0, column: 0 }));
        Ok(tiles)
    }

    /// Copies one tile out of RGBA pixels with rows of `width`, and drops the alpha channel.
    fn cut_tile(&self, pixels: &[u8], width: u32, cell: Cell) -> Tile {
        let side = self.tile as usize;
        let mut rgb = vec![[0; 3]; side * side];
        let image_lines = pixels.as_chunks::<4>().0.chunks(width as usize).skip(cell.row * side);
        for (tile_line, image_line) in rgb.chunks_mut(side).zip(image_lines) {
            for (to, [colour @ .., _alpha]) in tile_line.iter_mut().zip(&image_line[cell.column * side..]) {
                *to = *colour;
            }
        }
        Tile { key: Sha256::digest(rgb.as_flattened()).into(), pixels: rgb.into_flattened() }
    }

    fn scale(&self, pixels: &[u8], from: Size, to: Size) -> Result<Vec<u8>> {
        let failed = |cause: &dyn std::fmt::Display| Error::Image(format!("the image cannot be scaled: {cause}."));
        let source = ImageRef::new(from.0, from.1, pixels, PixelType::U8x4).map_err(|cause| failed(&cause))?;
        let mut target = Canvas::new(to.0, to.1, PixelType::U8x4);
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(self.filter)).use_alpha(false);
        Resizer::new().resize(&source, &mut target, &options).map_err(|cause| failed(&cause))?;
        Ok(target.into_vec())
    }

    /// The encoder's input: for each patch, its normalized red rows, then its green and its blue ones.
    pub fn input(&self, tile: &Tile) -> Vec<f32> {
        let side = self.tile as usize;
        let patch = self.patch as usize;
        let patches_per_row = side / patch;
        let mut values = Vec::with_capacity(self.patches * 3 * patch * patch);
        for index in 0..self.patches {
            let top = index / patches_per_row * patch;
            let left = index % patches_per_row * patch;
            for channel in 0..3 {
                let normalize = |&value: &u8| (f32::from(value) / 255.0 - self.mean[channel]) / self.deviation[channel];
                for row in top..top + patch {
                    let first = 3 * (row * side + left) + channel;
                    values.extend(tile.pixels[first..].iter().step_by(3).take(patch).map(normalize));
                }
            }
        }
        values
    }
}
