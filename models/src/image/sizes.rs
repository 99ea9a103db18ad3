//! The sizes that each model's own processor scales an image to.
//!
//! They are rounded step by step as transformers rounds them, since they decide the number of tokens.

/// A width and a height, in pixels.
pub(super) type Size = (u32, u32);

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

/// Idefics3 first scales the longer side to `edge`, and then stretches both sides to whole tiles.
pub(super) fn idefics3_steps(size: Size, edge: u32, tile: u32) -> Vec<Size> {
    let scaled = with_longer_side(size, edge, |shorter| shorter.next_multiple_of(2).max(1));
    let tiled_edge = scaled.0.max(scaled.1).next_multiple_of(tile);
    let tiled = with_longer_side(scaled, tiled_edge, |shorter| shorter.max(1).next_multiple_of(tile));
    vec![scaled, tiled]
}

/// How many tokens an image of any resolution may become.
#[derive(Clone, Copy)]
pub(super) struct TokenRange {
    pub min: usize,
    pub max: usize,
    /// Pixels on a side of the square that becomes one token.
    pub side: u32,
}

impl TokenRange {
    fn pixels(&self, tokens: usize) -> f64 {
        tokens as f64 * f64::from(self.side * self.side)
    }

    /// The size of so many columns and rows of tokens. Each side gets at least one. If the tokens are then too many, as
    /// they can be in a very thin image, the longer side is shortened.
    fn size_of(&self, columns_and_rows: [f64; 2]) -> Size {
        let [columns, rows] = columns_and_rows.map(|count| (count as usize).max(1));
        let shorter = columns.min(rows).min(self.max.isqrt());
        let longer = columns.max(rows).min(self.max / shorter);
        let [shorter, longer] = [shorter, longer].map(|tokens| tokens as u32 * self.side);
        if columns >= rows { (longer, shorter) } else { (shorter, longer) }
    }

    /// Qwen keeps an image's own size as nearly as the range allows. transformers calls this `smart_resize`.
    pub fn qwen(&self, (width, height): Size) -> Size {
        let sides = [width, height].map(f64::from);
        let pixels = sides[0] * sides[1];
        let side = f64::from(self.side);
        let nearest = sides.map(|length| (length / side).round_ties_even());
        let tokens = (nearest[0] * nearest[1]) as usize;
        self.size_of(if tokens > self.max {
            let shrink = (pixels / self.pixels(self.max)).sqrt();
            sides.map(|length| (length / shrink / side).floor())
        } else if tokens < self.min {
            let grow = (self.pixels(self.min) / pixels).sqrt();
            sides.map(|length| (length * grow / side).ceil())
        } else {
            nearest
        })
    }

    /// Gemma 4 scales every image, up or down, to as many tokens as the range allows.
    pub fn gemma4(&self, (width, height): Size) -> Size {
        let sides = [width, height].map(f64::from);
        let factor = (self.pixels(self.max) / (sides[0] * sides[1])).sqrt();
        self.size_of(sides.map(|length| (factor * length / f64::from(self.side)).floor()))
    }
}
