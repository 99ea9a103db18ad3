//! The image processor. It scales an image, cuts it into tiles, and gives the text that surrounds them in the prompt.

use fast_image_resize::images::{Image as Canvas, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use sha2::{Digest, Sha256};

use super::Image;
use super::sizes::{self, Size, TokenRange};
use crate::error::{Error, Result};
use crate::graph::Pool;

/// Stands in a prompt for each of a tile's tokens.
pub const TILE_TOKEN: u32 = u32::MAX;

/// The most tokens that an image of any size becomes, whatever is asked for. It is the most that Qwen was trained on.
const MAX_TOKENS: usize = 16_384;

pub(crate) type Filter = FilterType;

/// How an image becomes tiles. `tile` is the pixels on a side of a square one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Layout {
    /// A grid of tiles whose longer side has `longest_edge` pixels, and then the whole image as one more.
    Idefics3 { tile: u32, longest_edge: u32 },
    /// The whole image as one square tile.
    Gemma3 { tile: u32 },
    /// One tile of about the image's own size. The encoder has a square table of positions.
    Qwen { table_side: usize },
    /// One tile with the image's aspect ratio. The encoder has a table of so many positions for each axis.
    Gemma4 { table_len: usize },
}

impl Layout {
    pub fn takes_any_size(self) -> bool {
        matches!(self, Layout::Qwen { .. } | Layout::Gemma4 { .. })
    }
}

/// In which layers of the language model a tile's tokens attend to each other in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Bidirectional {
    Nowhere,
    InSlidingLayers,
    Everywhere,
}

impl Bidirectional {
    /// Whether they do in the layers of this pool.
    pub fn is_in(self, pool: Pool) -> bool {
        match self {
            Bidirectional::Nowhere => false,
            Bidirectional::InSlidingLayers => pool == Pool::Sliding,
            Bidirectional::Everywhere => true,
        }
    }
}

/// How a model's images are scaled, cut into tiles and normalized.
#[derive(Clone, Debug, PartialEq)]
pub struct Processor {
    pub(crate) layout: Layout,
    /// Pixels on a side of a patch, which is a row of the encoder's input.
    pub(crate) patch: usize,
    /// Patches on a side of the square that becomes one token.
    pub(crate) factor: usize,
    pub(crate) filter: Filter,
    pub(crate) mean: [f32; 3],
    pub(crate) deviation: [f32; 3],
    /// The fewest tokens for one image, where a tile has any size.
    pub(crate) min_tokens: usize,
    /// The most tokens for one image. It is scaled down to stay within them, but always gets one tile.
    pub(crate) max_tokens: usize,
    /// Where a tile's tokens see all of each other.
    pub bidirectional: Bidirectional,
}

/// One input of the encoder.
pub struct Tile {
    /// The SHA-256 of its pixels, after its shape if tiles have any size.
    pub key: [u8; 32],
    /// Red, green and blue, line by line.
    pub pixels: Vec<u8>,
    /// Its height in tokens.
    pub rows: usize,
    /// Its width in tokens.
    pub columns: usize,
}

impl Tile {
    /// How many tokens it becomes.
    pub fn tokens(&self) -> usize {
        self.rows * self.columns
    }
}

/// What stands in a prompt for one image.
pub(crate) struct Markup {
    /// The text before each of its tiles, and after the last.
    pub texts: Vec<String>,
    /// The tokens of each tile.
    pub tile_tokens: usize,
}

/// A tile's place in the grid.
#[derive(Clone, Copy)]
struct Cell {
    row: usize,
    column: usize,
}

impl Processor {
    /// The control tokens by which a chat template marks an image's place.
    pub fn marker(&self) -> &'static str {
        match self.layout {
            Layout::Idefics3 { .. } => "<image>",
            Layout::Gemma3 { .. } => "<start_of_image>",
            Layout::Qwen { .. } => "<|vision_start|><|image_pad|><|vision_end|>",
            Layout::Gemma4 { .. } => "<|image|>",
        }
    }

    /// Whether the language model gives a tile's tokens their rows and columns as positions (M-RoPE).
    pub fn places_tokens_on_a_grid(&self) -> bool {
        matches!(self.layout, Layout::Qwen { .. })
    }

    /// Replaces the model's own limits on the tokens of an image. Where the two conflict, one that is given wins over
    /// the model's own, and `max` over `min`.
    pub fn limit_tokens(&mut self, min: Option<usize>, max: Option<usize>) {
        self.max_tokens = max.unwrap_or(self.max_tokens.max(min.unwrap_or(0)));
        if self.layout.takes_any_size() {
            self.max_tokens = self.max_tokens.clamp(1, MAX_TOKENS);
            self.min_tokens = min.unwrap_or(self.min_tokens).clamp(1, self.max_tokens);
        }
    }

    /// The most tokens that a tile becomes.
    pub fn max_tile_tokens(&self) -> usize {
        match self.layout {
            Layout::Idefics3 { tile, .. } | Layout::Gemma3 { tile } => self.tokens_in((tile, tile)),
            Layout::Qwen { .. } | Layout::Gemma4 { .. } => self.max_tokens,
        }
    }

    /// The most patches in a tile.
    pub fn max_patches(&self) -> usize {
        self.max_tile_tokens() * self.factor * self.factor
    }

    /// Pixels on a side of the square that becomes one token.
    pub(super) fn token_side(&self) -> usize {
        self.patch * self.factor
    }

    fn tokens_in(&self, (width, height): Size) -> usize {
        (width as usize / self.token_side()) * (height as usize / self.token_side())
    }

    /// The size of each of an image's tiles.
    fn tile_size(&self, image: &Image) -> Size {
        let range = TokenRange { min: self.min_tokens, max: self.max_tokens, side: self.token_side() as u32 };
        match self.layout {
            Layout::Idefics3 { tile, .. } | Layout::Gemma3 { tile } => (tile, tile),
            Layout::Qwen { .. } => range.qwen(image.size),
            Layout::Gemma4 { .. } => range.gemma4(image.size),
        }
    }

    /// The sizes that an image is scaled to in turn. The last is a whole number of tiles on each side.
    fn resize_steps(&self, image: &Image) -> Vec<Size> {
        let Layout::Idefics3 { tile, longest_edge } = self.layout else { return vec![self.tile_size(image)] };
        // The longer side loses one tile at a time, until the image's tokens are few enough.
        let shorter_edges = (1..longest_edge.div_ceil(tile)).rev().map(|tiles| tiles * tile);
        for edge in std::iter::once(longest_edge).chain(shorter_edges) {
            let steps = sizes::idefics3_steps(image.size, edge, tile);
            let tiles = grid(&steps, (tile, tile)).count() + 1;
            if tiles * self.max_tile_tokens() <= self.max_tokens {
                return steps;
            }
        }
        sizes::idefics3_steps(image.size, longest_edge.min(tile), tile)
    }

    /// It needs only the image's header.
    pub(crate) fn markup(&self, image: &Image) -> Markup {
        let around = |before: &str, after: &str| vec![before.to_owned(), after.to_owned()];
        let texts = match self.layout {
            Layout::Idefics3 { .. } => self.idefics3_texts(image),
            Layout::Gemma3 { .. } => around("\n\n<start_of_image>", "<end_of_image>\n\n"),
            Layout::Qwen { .. } => around("<|vision_start|>", "<|vision_end|>"),
            Layout::Gemma4 { .. } => around("<|image>", "<image|>"),
        };
        Markup { texts, tile_tokens: self.tokens_in(self.tile_size(image)) }
    }

    fn idefics3_texts(&self, image: &Image) -> Vec<String> {
        const EDGE: &str = "<fake_token_around_image>";
        let mut texts = Vec::new();
        for Cell { row, column } in grid(&self.resize_steps(image), self.tile_size(image)) {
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
        let tile_size = self.tile_size(image);
        let mut size = decoded.dimensions();
        let mut pixels = decoded.into_raw();
        for &next_size in &steps {
            pixels = self.scale(&pixels, size, next_size)?;
            size = next_size;
        }
        let mut tiles =
            Vec::from_iter(grid(&steps, tile_size).map(|cell| self.cut_tile(&pixels, size.0, tile_size, cell)));
        let whole_image = self.scale(&pixels, size, tile_size)?;
        tiles.push(self.cut_tile(&whole_image, tile_size.0, tile_size, Cell { row: 0, column: 0 }));
        Ok(tiles)
    }

    /// Copies one tile out of RGBA pixels with lines of `line_len`, and drops the alpha channel.
    fn cut_tile(&self, pixels: &[u8], line_len: u32, size: Size, cell: Cell) -> Tile {
        let width = size.0 as usize;
        let height = size.1 as usize;
        let mut rgb = vec![[0; 3]; width * height];
        let image_lines = pixels.as_chunks::<4>().0.chunks(line_len as usize).skip(cell.row * height);
        for (tile_line, image_line) in rgb.chunks_mut(width).zip(image_lines) {
            for (to, [colour @ .., _alpha]) in tile_line.iter_mut().zip(&image_line[cell.column * width..]) {
                *to = *colour;
            }
        }
        let mut hash = Sha256::new();
        // A blank tile has the same pixels whichever side is the longer.
        if self.layout.takes_any_size() {
            hash.update(size.0.to_le_bytes());
        }
        Tile {
            key: hash.chain_update(rgb.as_flattened()).finalize().into(),
            pixels: rgb.into_flattened(),
            rows: height / self.token_side(),
            columns: width / self.token_side(),
        }
    }

    fn scale(&self, pixels: &[u8], from: Size, to: Size) -> Result<Vec<u8>> {
        let failed = |cause: &dyn std::fmt::Display| Error::Image(format!("the image cannot be scaled: {cause}."));
        let source = ImageRef::new(from.0, from.1, pixels, PixelType::U8x4).map_err(|cause| failed(&cause))?;
        let mut target = Canvas::new(to.0, to.1, PixelType::U8x4);
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(self.filter)).use_alpha(false);
        Resizer::new().resize(&source, &mut target, &options).map_err(|cause| failed(&cause))?;
        Ok(target.into_vec())
    }
}

/// The tiles that come before the one of the whole image, row by row. An image that is only one tile has none.
fn grid(steps: &[Size], tile: Size) -> impl Iterator<Item = Cell> + use<> {
    let (width, height) = steps.last().copied().unwrap_or_default();
    let columns = (width / tile.0) as usize;
    let rows = (height / tile.1) as usize;
    let cells = if rows * columns > 1 { rows * columns } else { 0 };
    (0..cells).map(move |index| Cell { row: index / columns, column: index % columns })
}
