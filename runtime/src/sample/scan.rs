//! Passes over a row of logits, in blocks.
//!
//! The first pass notes each block's largest logit. Every later pass has a *floor*, and skips the blocks that do not
//! reach it, which is nearly all of them. The inner loops are plain lane-wise arithmetic, so that the compiler
//! vectorizes them for any target, and in one fixed order, so that they give the same bits on each. NaN fails every
//! comparison, and thereby counts as negative infinity.
//!
//! `kernels/cuda/candidates.cu` repeats the arithmetic of [`Row::mass`], and must change with it.

const LANES: usize = 16;
const BLOCK: usize = 8 * LANES;

/// A row of logits with the peak of each block.
pub(super) struct Row<'a> {
    logits: &'a [f32],
    peaks: &'a [f32],
    /// The largest logit.
    pub max: f32,
}

impl<'a> Row<'a> {
    pub fn new(logits: &'a [f32], peaks: &'a mut Vec<f32>) -> Self {
        peaks.clear();
        peaks.extend(logits.chunks(BLOCK).map(peak));
        Self { logits, max: peak(peaks), peaks }
    }

    /// The lowest id among the likeliest tokens.
    pub fn best(&self) -> u32 {
        self.reaching(self.max).next().map_or(0, |(token, _)| token)
    }

    /// The tokens whose logits reach `floor`, in the order of their ids.
    pub fn reaching(&self, floor: f32) -> impl Iterator<Item = (u32, f32)> {
        let blocks = (0..self.peaks.len()).filter(move |&block| self.peaks[block] >= floor);
        blocks.flat_map(move |block| self.block(block, floor))
    }

    /// The tokens of one block whose logits reach `floor`.
    pub fn block(&self, block: usize, floor: f32) -> impl Iterator<Item = (u32, f32)> {
        let start = block * BLOCK;
        let logits = self.logits[start..].iter().take(BLOCK).copied();
        (start as u32..).zip(logits).filter(move |&(_, logit)| logit >= floor)
    }

    /// The `k`-th largest logit, counting from 1, or `floor` if that is higher.
    pub fn kth_largest(&self, k: usize, floor: f32, scratch: &mut Vec<f32>) -> f32 {
        let select = |values: &mut [f32], floor| match k <= values.len() {
            true => larger(floor, *values.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1),
            false => floor,
        };
        // The k-th largest peak is a first floor, since at least k logits reach it. Not many more do if there are 2k
        // peaks or more, so with fewer blocks than that, the peaks of smaller chunks are used.
        scratch.clear();
        match self.logits.len() / k / 2 {
            BLOCK.. => scratch.extend(self.peaks),
            finer => scratch.extend(self.logits.chunks(finer.max(1)).map(peak)),
        }
        let floor = select(scratch, floor);
        scratch.clear();
        self.reaching(floor).for_each(|(_, logit)| scratch.push(logit));
        select(scratch, floor)
    }

    /// For each block, the summed weights of its logits that reach `floor`.
    pub fn masses(&self, floor: f32, inverse_temperature: f32) -> impl Iterator<Item = f32> {
        self.logits.chunks(BLOCK).zip(self.peaks).map(move |(block, &peak)| {
            if peak < floor {
                return 0.0;
            }
            let kept = |logit| {
                let weight = self.weight(logit, inverse_temperature);
                if logit >= floor { weight } else { 0.0 }
            };
            reduce(block, 0.0, kept, |a, b| a + b)
        })
    }

    /// The summed weights of all logits that reach `floor`.
    pub fn mass(&self, floor: f32, inverse_temperature: f32) -> f64 {
        self.masses(floor, inverse_temperature).map(f64::from).sum()
    }

    /// A token's probability relative to the likeliest.
    #[inline(always)]
    pub fn weight(&self, logit: f32, inverse_temperature: f32) -> f32 {
        exp2((logit - self.max) * (inverse_temperature * std::f32::consts::LOG2_E))
    }
}

#[inline(always)]
fn peak(logits: &[f32]) -> f32 {
    reduce(logits, f32::NEG_INFINITY, |logit| logit, larger)
}

/// Unlike `f32::max`, this is one instruction. It keeps `kept` when `other` is NaN.
#[inline(always)]
fn larger(kept: f32, other: f32) -> f32 {
    if other > kept { other } else { kept }
}

#[inline(always)]
fn reduce(values: &[f32], start: f32, map: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (groups, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for group in groups {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], map(group[lane]));
        }
    }
    let whole = lanes.into_iter().fold(start, &join);
    rest.iter().fold(whole, |whole, &value| join(whole, map(value)))
}

/// 2^x for x ≤ 0, to a few units in the last place, and never subnormal.
#[inline(always)]
fn exp2(x: f32) -> f32 {
    // Adding this leaves round(x) + 127, which is the exponent field of 2^round(x), in the lowest bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    // (ln 2)^n / n!.
    const TAYLOR: [f32; 7] =
        [1.0, std::f32::consts::LN_2, 0.240_226_5, 5.550_411e-2, 9.618_129e-3, 1.333_355_8e-3, 1.540_353e-4];
    let x = larger(-120.0, x);
    let rounded = x + ROUND;
    let fraction = x - (rounded - ROUND);
    // Terms are paired, because one chain of seven would leave the processor waiting on itself.
    let square = fraction * fraction;
    let pair = |n: usize| TAYLOR[n] + TAYLOR[n + 1] * fraction;
    let power = (pair(0) + pair(2) * square) + (pair(4) + TAYLOR[6] * square) * (square * square);
    power * f32::from_bits(rounded.to_bits() << 23)
}
