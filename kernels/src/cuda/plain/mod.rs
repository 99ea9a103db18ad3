//! The kernels of the *plain path*, which runs a model on Candle's own ops and tensors. They fill in what Candle lacks,
//! and their bits depend on the batch.

mod recurrent;
mod step;
#[cfg(test)]
mod tests;

use candle_core::{DType, Device, Result, Tensor, bail};
pub use recurrent::RecurrentBatch;
pub use step::Step;

use super::attention::{self, Heads, TokenCopy};
use super::{Gpu, Launch, Span};
use crate::ops::PAGE_TOKENS;

const THREADS: usize = 128;
/// Keys in a *split*, which is what one thread block of `decode.cu` attends to.
pub const SPLIT: usize = 256;
/// The shared memory that every GPU from sm_80 on can give a thread block.
const MOST_SHARED_BYTES: usize = 99 << 10;

/// Rows in a block of `prefill.cu`. Wide heads get fewer, to fit in shared memory.
fn tile_rows(heads: Heads) -> usize {
    if heads.key_width > 256 { 32 } else { 64 }
}

/// A layer's RoPE on `device`. [`attention::Rope::table`] explains `frequencies` and `axes`.
pub fn rope(frequencies: &[f32], axes: &[u8], adjacent: bool, device: &Device) -> Result<attention::Rope> {
    let table = attention::Rope::table(frequencies, axes).into_flattened();
    // A device cannot allocate an empty buffer.
    let held = Tensor::new(if table.is_empty() { &[0] } else { &table[..] }, device)?;
    Ok(attention::Rope { rotaries: Span::of(&held)?.words(0..table.len()), pairs: frequencies.len(), adjacent })
}

/// Which keys a query sees, and how its scores are scaled.
#[derive(Clone, Copy, Debug)]
pub struct Mask {
    /// Multiplies each product.
    pub scale: f32,
    /// The most keys that a token sees up to itself.
    pub sliding_window: Option<usize>,
    /// Scores become `cap × tanh(score / cap)`.
    pub cap: Option<f32>,
}

/// Turns a vision encoder's patches into tokens. Each `factor` × `factor` square of the `side` × `side` grid is merged
/// into one row, which is then multiplied by `weight`.
#[allow(missing_docs)]
pub struct Projector<'a> {
    pub side: usize,
    pub factor: usize,
    /// An RMS norm's weight and epsilon. With a norm, a square is averaged. Without, it is concatenated.
    pub norm: Option<(&'a Tensor, f32)>,
    /// `[output][input]`.
    pub weight: &'a Tensor,
}

/// The first `len` elements of a tensor, which must have this type.
fn checked(tensor: &Tensor, dtype: DType, len: usize) -> Result<Span> {
    if tensor.dtype() != dtype || tensor.elem_count() < len {
        bail!("a kernel needs {len} of {dtype:?}, and got {:?} of {:?}", tensor.shape(), tensor.dtype());
    }
    Ok(Span::of(tensor)?.first(len * dtype.size_in_bytes()))
}

/// One layer's pages.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Pages<'a> {
    pub pool: &'a Tensor,
    pub heads: Heads,
    pub rope: &'a attention::Rope,
}

impl Pages<'_> {
    fn first_rows(&self, rows: usize) -> Result<Span> {
        checked(self.pool, DType::F16, rows * self.heads.row_len())
    }

    /// Appends the fields that follow the page tables in each kernel's struct: the rotaries, `Heads` and `Rope`.
    fn append_to(&self, launch: Launch) -> Launch {
        self.rope.append_to(self.heads.append_to(launch.reads(self.rope.rotaries.clone())), self.heads)
    }
}

impl Gpu {
    /// Rotates the batch's keys, and writes them and its values to their pages.
    pub fn store(&self, pages: Pages, step: &Step, k: &Tensor, v: &Tensor) -> Result<()> {
        let heads = pages.heads;
        let launch = Launch::new("store", [step.tokens, heads.row_len().div_ceil(THREADS), 1], THREADS)
            .writes(pages.first_rows(step.pages * PAGE_TOKENS)?)
            .reads(checked(k, DType::F32, step.tokens * heads.count * heads.key_width)?)
            .reads(checked(v, DType::F32, step.tokens * heads.count * heads.value_width)?)
            .reads(Span::of(&step.words)?);
        self.launch(&pages.append_to(launch))
    }

    /// Copies tokens from one page to another.
    pub fn copy_tokens(&self, pages: Pages, copy: TokenCopy) -> Result<()> {
        let pool = pages.first_rows(copy.from.max(copy.to) + copy.len)?;
        self.launch(&attention::copy_tokens(&pool, pages.heads, pages.rope, copy))
    }

    /// Rotates the batch's queries, and attends to the pages, which hold the batch's own keys already.
    pub fn attend(&self, pages: Pages, step: &Step, q: &Tensor, mask: Mask) -> Result<Tensor> {
        let Heads { count, key_width, value_width, .. } = pages.heads;
        let group = step.group;
        let queries = checked(q, DType::F32, step.tokens * count * group * key_width)?;
        let pool = pages.first_rows(step.pages * PAGE_TOKENS)?;
        let words = Span::of(&step.words)?;
        let sliding_window = mask.sliding_window.unwrap_or(usize::MAX).min(i32::MAX as usize);
        // Appends `AttentionArgs`, for a kernel whose work list starts at word `work` of the step.
        let with_arguments = |launch: Launch, out: Span, work: usize| {
            let launch = launch.writes(out).reads(queries.clone()).reads(pool.clone()).reads(words.clone());
            let launch = pages.append_to(launch).ints([group, sliding_window, work]);
            launch.float(mask.scale).float(mask.cap.unwrap_or(0.0))
        };
        let out = Tensor::zeros((step.tokens, count * group * value_width), DType::F32, q.device())?;
        if !step.prefill_tiles.is_empty() {
            let columns = if value_width <= 64 { 64 } else { 128 };
            let kernel = if columns == 64 { "prefill_64" } else { "prefill_128" };
            let rows = tile_rows(pages.heads);
            // Shared memory holds the tile's queries, and one page's keys and values, in f16 with padded lines.
            let line = key_width.next_multiple_of(16) + 8;
            let shared_bytes = 2 * ((rows + PAGE_TOKENS) * line + columns * (PAGE_TOKENS + 8));
            let grid = [step.prefill_tiles.len() / 2, count, value_width.div_ceil(columns)];
            let launch = Launch::new(kernel, grid, 2 * rows).with_shared_bytes(shared_bytes);
            self.launch(&with_arguments(launch, Span::of(&out)?, step.prefill_tiles.start))?;
        }
        if !step.decode_tokens.is_empty() {
            let (kernel, heads_per_block) = match group {
                1 => ("decode_1", 1),
                2 => ("decode_2", 2),
                3 | 4 => ("decode_4", 4),
                _ => ("decode_8", 8),
            };
            let streams = step.decode_tokens.len();
            let splits = step.max_decode_keys.min(sliding_window).div_ceil(SPLIT);
            let partials = Tensor::zeros((streams * count * group * splits, 2 + value_width), DType::F32, q.device())?;
            let grid = [splits, count * group.div_ceil(heads_per_block), streams];
            // Shared memory holds each head's query and scores, and eight sums for each thread, in f32.
            let shared_bytes = 4 * (heads_per_block * (key_width + SPLIT) + 8 * THREADS);
            let launch = Launch::new(kernel, grid, THREADS).with_shared_bytes(shared_bytes);
            self.launch(&with_arguments(launch, Span::of(&partials)?, step.decode_tokens.start))?;

            let merge = Launch::new("decode_merge", [count * group, streams, 1], THREADS)
                .writes(Span::of(&out)?)
                .reads(Span::of(&partials)?)
                .reads(words.clone())
                .ints([step.decode_tokens.start, splits, value_width]);
            self.launch(&merge)?;
        }
        Ok(out)
    }

    /// Projects an encoder's rows. None if a merged row is too long for shared memory.
    pub fn project(&self, x: &Tensor, Projector { side, factor, norm, weight }: Projector) -> Result<Option<Tensor>> {
        let width = x.dim(1)?;
        let outputs = weight.dim(0)?;
        let squares = (side / factor).pow(2);
        let merged = if norm.is_some() { width } else { width * factor * factor };
        let shared_bytes = 4 * (merged + THREADS / 32);
        // Without a norm the kernel does not read its weight, so any tensor can stand in for it.
        let (scales, epsilon) = norm.unwrap_or((x, 0.0));
        if shared_bytes > MOST_SHARED_BYTES {
            return Ok(None);
        }
        let out = Tensor::zeros((squares, outputs), DType::F32, x.device())?;
        let launch = Launch::new("projector", [squares, outputs.div_ceil(64), 1], THREADS)
            .with_shared_bytes(shared_bytes)
            .writes(Span::of(&out)?)
            .reads(checked(x, DType::F32, side * side * width)?)
            .reads(checked(weight, DType::F32, outputs * merged)?)
            .reads(checked(scales, DType::F32, width)?)
            .ints([side, factor, width, outputs, norm.is_some().into()])
            .float(epsilon);
        self.launch(&launch)?;
        Ok(Some(out))
    }
}
