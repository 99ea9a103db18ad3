//! Each kernel's launch: its grid, its shared memory, and its arguments in the order of its struct.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::{Launch, Launcher, Step};
use crate::ops::PAGE_TOKENS;

pub(super) const THREADS: usize = 128;
/// Keys in a *split*, which is what one thread block of `decode.cu` attends to.
pub const SPLIT: usize = 256;
/// The most elements in a head.
pub const MAX_WIDTH: usize = 576;
/// The shared memory that every GPU from sm_80 on can give a thread block.
const MOST_SHARED_BYTES: usize = 99 << 10;

/// The KV heads of a layer. Its pool is f16: `[page × 32 tokens][every head's key, then every head's value]`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Heads {
    pub count: usize,
    pub key_width: usize,
    pub value_width: usize,
}

impl Heads {
    /// Elements in a row of the pool.
    pub fn row_len(&self) -> usize {
        self.count * (self.key_width + self.value_width)
    }

    /// Whether the kernels take heads of these widths.
    pub fn are_supported(&self) -> bool {
        [self.key_width, self.value_width]
            .iter()
            .all(|width| width.is_multiple_of(8) && (8..=MAX_WIDTH).contains(width))
    }

    /// Rows in a block of `prefill.cu`. Wide heads get fewer, to fit in shared memory.
    pub(super) fn tile_rows(&self) -> usize {
        if self.key_width > 256 { 32 } else { 64 }
    }
}

/// A layer's RoPE.
pub struct Rope {
    frequencies: Tensor,
    pairs: usize,
    adjacent: bool,
}

impl Rope {
    /// `frequencies` are radians per position. Element `2i` is paired with `2i + 1` if `adjacent`, and else `i` with
    /// `i + pairs`.
    pub fn new(frequencies: &[f32], adjacent: bool, device: &Device) -> Result<Rope> {
        // A device cannot allocate an empty buffer.
        let held = if frequencies.is_empty() { &[0.0] } else { frequencies };
        Ok(Rope { frequencies: Tensor::new(held, device)?, pairs: frequencies.len(), adjacent })
    }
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

/// Checks that a tensor has this type and at least `len` elements. The kernels do not check their buffers' sizes.
pub(super) fn check(tensor: &Tensor, dtype: DType, len: usize) -> Result<()> {
    if tensor.dtype() != dtype || tensor.elem_count() < len {
        bail!("a kernel needs {len} of {dtype:?}, and got {:?} of {:?}", tensor.shape(), tensor.dtype());
    }
    Ok(())
}

/// The fields of the kernels' structs `Heads` and `Rope`. It checks them, and that the pool has at least `rows`.
fn layer_numbers(pool: &Tensor, rows: usize, heads: Heads, rope: &Rope) -> Result<[u32; 5]> {
    check(pool, DType::F16, rows * heads.row_len())?;
    if !heads.are_supported() || 2 * rope.pairs > heads.key_width {
        bail!("the kernels do not take {heads:?} with {} turning pairs", rope.pairs);
    }
    Ok([heads.count, heads.key_width, heads.value_width, rope.pairs, rope.adjacent.into()].map(|number| number as u32))
}

impl Launcher {
    /// Rotates the batch's keys, and writes them and its values to their pages.
    pub fn store(&self, pool: &Tensor, heads: Heads, rope: &Rope, step: &Step, k: &Tensor, v: &Tensor) -> Result<()> {
        check(k, DType::F32, step.tokens * heads.count * heads.key_width)?;
        check(v, DType::F32, step.tokens * heads.count * heads.value_width)?;
        let numbers = &layer_numbers(pool, step.pages * PAGE_TOKENS, heads, rope)?;
        let grid = [step.tokens, heads.row_len().div_ceil(THREADS), 1];
        let inputs = &[k, v, &step.words, &rope.frequencies];
        self.launch(pool, Launch { kernel: "store", grid, threads: THREADS, shared_bytes: 0, inputs, numbers })
    }

    /// Copies `len` rows of a pool to another page, and rotates their keys by `shift` positions.
    pub fn copy(
        &self,
        pool: &Tensor,
        heads: Heads,
        rope: &Rope,
        [from, to, len]: [usize; 3],
        shift: isize,
    ) -> Result<()> {
        let layer = layer_numbers(pool, from.max(to) + len, heads, rope)?;
        let numbers = &[&layer[..], &[from as u32, to as u32, shift as u32]].concat();
        let grid = [len, heads.row_len().div_ceil(THREADS), 1];
        let inputs = &[&rope.frequencies];
        self.launch(pool, Launch { kernel: "copy", grid, threads: THREADS, shared_bytes: 0, inputs, numbers })
    }

    /// Rotates the batch's queries, and attends to the pages, which hold the batch's own keys already.
    pub fn attend(
        &self,
        pool: &Tensor,
        heads: Heads,
        rope: &Rope,
        step: &Step,
        q: &Tensor,
        mask: Mask,
    ) -> Result<Tensor> {
        let Heads { count, key_width, value_width } = heads;
        let group = step.group;
        check(q, DType::F32, step.tokens * count * group * key_width)?;
        let layer = layer_numbers(pool, step.pages * PAGE_TOKENS, heads, rope)?;
        let sliding_window = mask.sliding_window.unwrap_or(usize::MAX).min(i32::MAX as usize);
        // The numbers of `AttentionArgs`, for a kernel whose work list starts at word `work` of the step.
        let numbers = |work: usize| {
            let cap = mask.cap.unwrap_or(0.0);
            let own = [group as u32, sliding_window as u32, work as u32, mask.scale.to_bits(), cap.to_bits()];
            [layer, own].concat()
        };
        let inputs = &[q, pool, &step.words, &rope.frequencies];
        let out = Tensor::zeros((step.tokens, count * group * value_width), DType::F32, q.device())?;
        if !step.prefill_tiles.is_empty() {
            let columns = if value_width <= 64 { 64 } else { 128 };
            let kernel = if columns == 64 { "prefill_64" } else { "prefill_128" };
            let rows = heads.tile_rows();
            // Shared memory holds the tile's queries, and one page's keys and values, in f16 with padded lines.
            let line = key_width.next_multiple_of(16) + 8;
            let shared_bytes = 2 * ((rows + PAGE_TOKENS) * line + columns * (PAGE_TOKENS + 8));
            let grid = [step.prefill_tiles.len() / 2, count, value_width.div_ceil(columns)];
            let numbers = &numbers(step.prefill_tiles.start);
            self.launch(&out, Launch { kernel, grid, threads: 2 * rows, shared_bytes, inputs, numbers })?;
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
            let numbers = &numbers(step.decode_tokens.start);
            // Shared memory holds each head's query and scores, and eight sums for each thread, in f32.
            let shared_bytes = 4 * (heads_per_block * (key_width + SPLIT) + 8 * THREADS);
            self.launch(&partials, Launch { kernel, grid, threads: THREADS, shared_bytes, inputs, numbers })?;

            let kernel = "decode_merge";
            let grid = [count * group, streams, 1];
            let inputs = &[&partials, &step.words];
            let numbers = &[step.decode_tokens.start, splits, value_width].map(|number| number as u32);
            self.launch(&out, Launch { kernel, grid, threads: THREADS, shared_bytes: 0, inputs, numbers })?;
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
        check(x, DType::F32, side * side * width)?;
        check(weight, DType::F32, outputs * merged)?;
        check(scales, DType::F32, width)?;
        let out = Tensor::zeros((squares, outputs), DType::F32, x.device())?;
        let grid = [squares, outputs.div_ceil(64), 1];
        let inputs = &[x, weight, scales];
        let numbers = &[side, factor, width, outputs, norm.is_some().into(), epsilon.to_bits() as usize]
            .map(|number| number as u32);
        self.launch(&out, Launch { kernel: "project", grid, threads: THREADS, shared_bytes, inputs, numbers })?;
        Ok(Some(out))
    }
}
