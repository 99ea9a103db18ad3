//! What a model's own processor does: it cuts an image into square tiles, and spells their place in the prompt.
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

/// How a model sees images.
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
    /// An image gets fewer tiles rather than more tokens than this, but never none.
    pub most_tokens: usize,
}

/// One input of the encoder.
pub struct Tile {
    /// The SHA-256 of its pixels.
    pub key: [u8; 32],
    /// Red, green and blue, row by row.
    pub pixels: Vec<u8>,
}

type Size = (u32, u32);

/// `(width, height)` from a rule that gives `(longer, shorter)` from the ratio of the shorter side to the longer.
fn by_ratio((width, height): Size, rule: impl Fn(&dyn Fn(u32) -> u32) -> Size) -> Size {
    let aspect = f64::from(width) / f64::from(height);
    if width >= height {
        return rule(&|longer| (f64::from(longer) / aspect) as u32);
    }
    let (longer, shorter) = rule(&|longer| (f64::from(longer) * aspect) as u32);
    (shorter, longer)
}

impl Processor {
    /// The control token by which a chat template marks an image's place.
    pub fn marker(&self) -> &'static str {
        match self.layout {
            Layout::Idefics3 { .. } => "<image>",
            Layout::Gemma3 => "<start_of_image>",
        }
    }

    /// Whether a tile's tokens see each other both ways.
    pub fn is_bidirectional(&self) -> bool {
        matches!(self.layout, Layout::Gemma3)
    }

    /// The sizes that an image is scaled to in turn. The last is whole tiles.
    fn steps(&self, image: &Image) -> Vec<Size> {
        let Layout::Idefics3 { longest_edge } = self.layout else { return vec![(self.tile, self.tile)] };
        let within = |edge: u32| {
            let first = by_ratio(image.size, |shorter| (edge, shorter(edge).next_multiple_of(2).max(1)));
            let whole = first.0.max(first.1).next_multiple_of(self.tile);
            vec![first, by_ratio(first, |shorter| (whole, shorter(whole).max(1).next_multiple_of(self.tile)))]
        };
        let smaller = (1..longest_edge.div_ceil(self.tile)).rev().map(|tiles| tiles * self.tile);
        let fits = |steps: &Vec<Size>| (self.grid(steps).count() + 1) * self.tile_tokens <= self.most_tokens;
        std::iter::once(longest_edge)
            .chain(smaller)
            .map(within)
            .find(fits)
            .unwrap_or_else(|| within(longest_edge.min(self.tile)))
    }

    /// The row and column of each tile that comes before the one of the whole image.
    fn grid(&self, steps: &[Size]) -> impl Iterator<Item = (u32, u32)> + use<> {
        let (columns, rows) = steps.last().map_or((0, 0), |size| (size.0 / self.tile, size.1 / self.tile));
        (0..if rows * columns > 1 { rows * columns } else { 0 }).map(move |index| (index / columns, index % columns))
    }

    /// The text before each of an image's tiles, and after the last. It needs only the image's header.
    pub(crate) fn markup(&self, image: &Image) -> Vec<String> {
        const EDGE: &str = "<fake_token_around_image>";
        if let Layout::Gemma3 = self.layout {
            return vec!["\n\n<start_of_image>".into(), "<end_of_image>\n\n".into()];
        }
        let label = |(row, column): (u32, u32)| {
            format!("{}{EDGE}<row_{}_col_{}>", if row > 0 && column == 0 { "\n" } else { "" }, row + 1, column + 1)
        };
        let mut texts = Vec::from_iter(self.grid(&self.steps(image)).map(label));
        texts.extend([format!("{}{EDGE}<global-img>", if texts.is_empty() { "" } else { "\n\n" }), EDGE.into()]);
        texts
    }

    /// Decodes and scales an image.
    pub fn tiles(&self, image: &Image) -> Result<Vec<Tile>> {
        let (decoded, steps, side) = (image.pixels()?, self.steps(image), self.tile as usize);
        let whole = (decoded.dimensions(), decoded.into_raw());
        let (size, pixels) =
            steps.iter().try_fold(whole, |(from, pixels), &to| Ok::<_, Error>((to, self.scale(&pixels, from, to)?)))?;
        let cut = |pixels: &[u8], width: u32, (row, column): (u32, u32)| {
            let mut rgb = vec![[0; 3]; side * side];
            let lines = pixels.as_chunks::<4>().0.chunks(width as usize).skip(row as usize * side);
            for (to, line) in rgb.chunks_mut(side).zip(lines) {
                to.iter_mut().zip(&line[column as usize * side..]).for_each(|(to, [colour @ .., _])| *to = *colour);
            }
            Tile { key: Sha256::digest(rgb.as_flattened()).into(), pixels: rgb.into_flattened() }
        };
        let mut tiles = Vec::from_iter(self.grid(&steps).map(|place| cut(&pixels, size.0, place)));
        tiles.push(cut(&self.scale(&pixels, size, (self.tile, self.tile))?, self.tile, (0, 0)));
        Ok(tiles)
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
        let (side, patch) = (self.tile as usize, self.patch as usize);
        let mut values = Vec::with_capacity(self.patches * 3 * patch * patch);
        for (top, left) in
            (0..self.patches).map(|index| (index / (side / patch) * patch, index % (side / patch) * patch))
        {
            for (channel, row) in (0..3 * patch).map(|index| (index / patch, top + index % patch)) {
                let line = tile.pixels[3 * (row * side + left) + channel..].iter().step_by(3).take(patch);
                values.extend(
                    line.map(|&value| (f32::from(value) / 255.0 - self.mean[channel]) / self.deviation[channel]),
                );
            }
        }
        values
    }
}
