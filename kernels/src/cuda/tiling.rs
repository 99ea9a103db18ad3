//! How a matmul is shared out among blocks and warps. No choice here changes a bit of its result.

use super::Layout;
use crate::cpu::Variant;

/// The sizes that a variant of the matmul uses. `kernels/cuda/matmul.cu` explains the narrow and the wide kernels.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// The most warps that share a strip's chunks in a narrow kernel, up to 8.
    narrow_warps: usize,
    /// The strips in a block of a wide kernel, up to 8.
    wide_warps: usize,
    /// The most tokens in a block of a wide kernel: 32 or 64.
    wide_tokens: usize,
    /// A wide kernel is used only if it has this many blocks. With fewer, most of a GPU would idle.
    min_wide_blocks: usize,
}

const DEFAULT: Tiling = Tiling { narrow_warps: 8, wide_warps: 4, wide_tokens: 64, min_wide_blocks: 96 };

const fn variant(name: &'static str, kernel: Tiling) -> Variant<Tiling> {
    Variant { name, exact: true, kernel }
}

/// The variants of matmul. The first is the default, and each of the others differs from it in one way.
pub const VARIANTS: &[Variant<Tiling>] = &[
    variant("mma", DEFAULT),
    variant("mma-split4", Tiling { narrow_warps: 4, ..DEFAULT }),
    variant("mma-split2", Tiling { narrow_warps: 2, ..DEFAULT }),
    variant("mma-rows64", Tiling { wide_warps: 2, ..DEFAULT }),
    variant("mma-rows256", Tiling { wide_warps: 8, ..DEFAULT }),
    variant("mma-tokens32", Tiling { wide_tokens: 32, ..DEFAULT }),
    variant("mma-narrow", Tiling { min_wide_blocks: usize::MAX, ..DEFAULT }),
    variant("mma-wide", DEFAULT.always_wide()),
];

/// The most tokens in a block of a narrow kernel.
const NARROW_TOKENS: usize = 16;

/// The kernel and the block of one launch.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub kernel: &'static str,
    pub tokens: usize,
    pub strips: usize,
    pub warps: usize,
}

impl Tiling {
    /// The fewest tokens that a block can have room for.
    pub(super) const MIN_TOKENS: usize = 8;

    /// The same, but with a wide kernel for any batch that is too large for one narrow block.
    pub const fn always_wide(self) -> Tiling {
        Tiling { min_wide_blocks: 0, ..self }
    }

    /// The tile for matrices that each get about `tokens`. `matrices` is how many times those of `layouts` are used,
    /// which is more than once in a stack.
    pub(super) fn tile(&self, layouts: &[Layout], tokens: usize, matrices: usize) -> Tile {
        let wide_tokens = if tokens <= 32 { 32 } else { self.wide_tokens };
        let wide_strip_blocks: usize = layouts.iter().map(|layout| layout.strips().div_ceil(self.wide_warps)).sum();
        let wide_blocks = matrices * tokens.div_ceil(wide_tokens) * wide_strip_blocks;
        if tokens > NARROW_TOKENS && wide_blocks >= self.min_wide_blocks {
            let kernel = if wide_tokens == 32 { "matmul_wide_32" } else { "matmul_wide_64" };
            return Tile { kernel, tokens: wide_tokens, strips: self.wide_warps, warps: self.wide_warps };
        }
        // The warps go through the chunks in rounds, and as few are used as need no further round.
        let chunks = layouts.iter().map(Layout::chunks).max().unwrap_or(1);
        let warps = chunks.div_ceil(chunks.div_ceil(self.narrow_warps));
        if tokens <= Tiling::MIN_TOKENS {
            Tile { kernel: "matmul_narrow_8", tokens: Tiling::MIN_TOKENS, strips: 1, warps }
        } else {
            Tile { kernel: "matmul_narrow_16", tokens: NARROW_TOKENS, strips: 1, warps }
        }
    }
}

impl Tile {
    /// The bytes of shared memory that `narrow` and `wide` in `matmul.cu` lay out.
    pub fn shared_bytes(&self) -> usize {
        const TOTALS_BYTES: usize = 4 * 32;
        const SUMS_BYTES: usize = 4 * 36;
        const STAGED_BYTES: usize = 352;
        let sums = self.warps * SUMS_BYTES;
        let for_token = if self.tokens <= NARROW_TOKENS { TOTALS_BYTES + sums } else { 4 + sums.max(2 * STAGED_BYTES) };
        self.tokens * for_token
    }
}
