//! Each kernel's launch: its grid, its shared memory, and its arguments in the order of its struct.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::{Launch, Launcher, Step};
use crate::ops::PAGE_TOKENS;

pub(super) const THREADS: usize = 128;
/// Keys in a block of `decode.cu`.
pub const SPLIT: usize = 256;
/// The most elements in a head.
pub const MAX_WIDTH: usize = 576;
/// What every GPU from sm_80 on can give a block.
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

/// A layer's rotation.
pub struct Rope {
    frequencies: Tensor,
    pairs: usize,
    adjacent: bool,
}

impl Rope {
    /// `frequencies` are radians per position. Element `2i` turns with `2i + 1` if `adjacent`, and else `i` with
    /// `i + pairs`.
    pub fn new(frequencies: &[f32], adjacent: bool, device: &Device) -> Result<Rope> {
        // A device has no empty buffers.
        let held = if frequencies.is_empty() { &[0.0] } else { frequencies };
        Ok(Rope { frequencies: Tensor::new(held, device)?, pairs: frequencies.len(), adjacent })
    }
}

/// How a query weighs keys.
#[derive(Clone, Copy, Debug)]
pub struct Mask {
    /// Multiplies each product.
    pub scale: f32,
    /// The most keys that a token sees up to itself.
    pub sliding_window: Option<usize>,
    /// Scores become `cap × tanh(score / cap)`.
    pub cap: Option<f32>,
}

/// What makes an encoder's rows into tokens: each `factor` × `factor` square of a grid of `side` rows becomes one.
#[allow(missing_docs)]
pub struct Projector<'a> {
    pub side: usize,
    pub factor: usize,
    /// An RMS norm's weight and epsilon. With one, a square's mean is taken.
    pub norm: Option<(&'a Tensor, f32)>,
    /// `[output][input]`.
    pub weight: &'a Tensor,
}

/// The kernels trust their numbers, so each tensor is held to them here.
pub(super) fn check(tensor: &Tensor, dtype: DType, len: usize) -> Result<()> {
    if tensor.dtype() != dtype || tensor.elem_count() < len {
        bail!("a kernel needs {len} of {dtype:?}, and got {:?} of {:?}", tensor.shape(), tensor.dtype());
    }
    Ok(())
}

/// The structs `Heads` and `Rope`, for a pool of at least `rows`.
fn layer_numbers(pool: &Tensor, rows: usize, heads: Heads, rope: &Rope) -> Result<[u32; 5]> {
    check(pool, DType::F16, rows * heads.row_len())?;
    if !heads.are_supported() || 2 * rope.pairs > heads.key_width {
        bail!("the kernels do not take {heads:?} with {} turning pairs", rope.pairs);
    }
    Ok([heads.count, heads.key_width, heads.value_width, rope.pairs, rope.adjacent.into()].map(|number| number as u32))
}

impl Launcher {
    /// Turns the batch's keys, and writes them and its values to their pages.
    pub fn store(&self, pool: &Tensor, heads: Heads, rope: &Rope, step: &Step, k: &Tensor, v: &Tensor) -> Result<()> {
        check(k, DType::F32, step.tokens * heads.count * heads.key_width)?;
        check(v, DType::F32, step.tokens * heads.count * heads.value_width)?;
        let numbers = &layer_numbers(pool, step.pages * PAGE_TOKENS, heads, rope)?;
        let (grid, inputs) =
            ([step.tokens, heads.row_len().div_ceil(THREADS), 1], &[k, v, &step.words, &rope.frequencies]);
        self.launch(pool, Launch { kernel: "store", grid, threads: THREADS, shared_bytes: 0, inputs, numbers })
    }

    /// Copies `len` rows of a pool to another page, and turns their keys by `shift` positions.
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
        let (grid, inputs) = ([len, heads.row_len().div_ceil(THREADS), 1], &[&rope.frequencies]);
        self.launch(pool, Launch { kernel: "copy", grid, threads: THREADS, shared_bytes: 0, inputs, numbers })
    }

    /// Turns the batch's queries, and attends to the pages, which hold the batch's own keys already.
    pub fn attend(
        &self,
        pool: &Tensor,
        heads: Heads,
        rope: &Rope,
        step: &Step,
        q: &Tensor,
        mask: Mask,
    ) -> Result<Tensor> {
        let (Heads { count, key_width, value_width }, group) = (heads, step.group);
        check(q, DType::F32, step.tokens * count * group * key_width)?;
        let layer = layer_numbers(pool, step.pages * PAGE_TOKENS, heads, rope)?;
        let sliding_window = mask.sliding_window.unwrap_or(usize::MAX).min(i32::MAX as usize);
        let numbers = |work: usize| {
            let own = [
                group as u32,
                sliding_window as u32,
                work as u32,
                mask.scale.to_bits(),
                mask.cap.unwrap_or(0.0).to_bits(),
            ];
            [layer, own].concat()
        };
        let inputs = &[q, pool, &step.words, &rope.frequencies];
        let out = Tensor::zeros((step.tokens, count * group * value_width), DType::F32, q.device())?;
        if !step.tiles.is_empty() {
            let (kernel, columns) = if value_width <= 64 { ("prefill_64", 64) } else { ("prefill_128", 128) };
            let (rows, line) = (heads.tile_rows(), key_width.next_multiple_of(16) + 8);
            let shared_bytes = 2 * ((rows + PAGE_TOKENS) * line + columns * (PAGE_TOKENS + 8));
            let (grid, numbers) =
                ([step.tiles.len() / 2, count, value_width.div_ceil(columns)], &numbers(step.tiles.start));
            self.launch(&out, Launch { kernel, grid, threads: 2 * rows, shared_bytes, inputs, numbers })?;
        }
        if !step.lone.is_empty() {
            let (kernel, set) = match group {
                1 => ("decode_1", 1),
                2 => ("decode_2", 2),
                3 | 4 => ("decode_4", 4),
                _ => ("decode_8", 8),
            };
            let (streams, splits) = (step.lone.len(), step.deepest.min(sliding_window).div_ceil(SPLIT));
            let partials = Tensor::zeros((streams * count * group * splits, 2 + value_width), DType::F32, q.device())?;
            let (grid, numbers) = ([splits, count * group.div_ceil(set), streams], &numbers(step.lone.start));
            let shared_bytes = 4 * (set * (key_width + SPLIT) + 8 * THREADS);
            self.launch(&partials, Launch { kernel, grid, threads: THREADS, shared_bytes, inputs, numbers })?;

            let (grid, inputs) = ([count * group, streams, 1], &[&partials, &step.words]);
            let numbers = &[step.lone.start, splits, value_width].map(|number| number as u32);
            self.launch(
                &out,
                Launch { kernel: "decode_merge", grid, threads: THREADS, shared_bytes: 0, inputs, numbers },
            )?;
        }
        Ok(out)
    }

    /// Projects an encoder's rows. None if a merged row is too long for shared memory.
    pub fn project(&self, x: &Tensor, Projector { side, factor, norm, weight }: Projector) -> Result<Option<Tensor>> {
        let (width, outputs, squares) = (x.dim(1)?, weight.dim(0)?, (side / factor).pow(2));
        let merged = if norm.is_some() { width } else { width * factor * factor };
        let (shared_bytes, (scales, epsilon)) = (4 * (merged + THREADS / 32), norm.unwrap_or((x, 0.0)));
        if shared_bytes > MOST_SHARED_BYTES {
            return Ok(None);
        }
        [(x, side * side * width), (weight, outputs * merged), (scales, width)]
            .into_iter()
            .try_for_each(|(tensor, len)| check(tensor, DType::F32, len))?;
        let out = Tensor::zeros((squares, outputs), DType::F32, x.device())?;
        let (grid, inputs) = ([squares, outputs.div_ceil(64), 1], &[x, weight, scales]);
        let numbers = &[side, factor, width, outputs, norm.is_some().into(), epsilon.to_bits() as usize]
            .map(|number| number as u32);
        self.launch(&out, Launch { kernel: "project", grid, threads: THREADS, shared_bytes, inputs, numbers })?;
        Ok(Some(out))
    }
}
