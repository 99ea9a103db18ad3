//! What an op is, on any device: the types and sizes that graphs, executors and kernels share.

use bytemuck::{Pod, Zeroable};

use crate::grid::Grid;

/// Tokens in a page of the KV cache.
pub const PAGE_TOKENS: usize = 32;

/// The most matmuls of one input that are fused into a stage, such as those of the query, key and value.
pub const MAX_FUSED_MATMULS: usize = 3;

/// The most inputs that an output of a causal convolution sees.
pub const MAX_TAPS: usize = 16;

/// How the KV cache stores its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheFormat {
    /// Half-precision floats.
    F16,
    /// Signed bytes, with one scale for each key and one for each value.
    Int8,
}

impl CacheFormat {
    /// An imported scale of the 8-bit format, or 0 if no vector within the range of `f16` could have it.
    pub(crate) fn usable_scale(scale: f32) -> f32 {
        const LARGEST: f32 = 1e6;
        if (0.0..=LARGEST).contains(&scale) { scale } else { 0.0 }
    }
}

/// An activation function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x × sigmoid(x)`.
    Silu,
    /// GELU in its tanh form, which is `x × sigmoid(√(8/π) × (x + 0.044715 x³))`.
    Gelu,
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `x × Φ(x)`, within 4 × 10⁻⁶.
    ExactGelu,
    /// gpt-oss's clamped SwiGLU: `y × sigmoid(1.702 y)` for `y = min(x, 7)`. The value that it gates is clamped to ±7,
    /// and then raised by 1.
    ClampedSilu,
}

impl Activation {
    /// The limit of [`Activation::ClampedSilu`].
    pub const CLAMP_LIMIT: f32 = 7.0;
    /// The slope of its sigmoid.
    pub const CLAMP_SLOPE: f32 = 1.702;
}

/// A bias for each projection of a mixture's experts. Each has the values of all experts in turn.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct ExpertBiases<T> {
    pub gate: T,
    pub up: T,
    pub down: T,
}

impl<T> ExpertBiases<T> {
    /// The same biases in another form.
    pub fn map<U>(self, convert: impl Fn(T) -> U) -> ExpertBiases<U> {
        ExpertBiases { gate: convert(self.gate), up: convert(self.up), down: convert(self.down) }
    }
}

/// The consecutive tokens that one stream adds to a batch, as attention sees them.
#[derive(Clone, Copy)]
pub struct AttentionSequence<'a> {
    /// The stream's slot, which says where its partial results go.
    pub slot: usize,
    /// The position of its first token.
    pub position: usize,
    /// How many tokens it has.
    pub len: usize,
    /// Its page table. Pages that lie wholly behind a sliding window are never looked at.
    pub pages: &'a [u32],
    /// How many of the sequence's later tokens a token sees. It is 0 in causal attention.
    pub lookahead: usize,
    /// Whether RoPE takes the frequencies that LongRoPE has for long windows.
    pub long_rope: bool,
    /// How its queries grow with their position, if they do.
    pub temperature: Option<Temperature>,
    /// The stream's images, if RoPE places their tokens on a grid.
    pub grids: &'a [Grid],
}

impl<'a> AttentionSequence<'a> {
    /// Text whose tokens see only themselves and those before.
    pub fn causal(slot: usize, position: usize, len: usize, pages: &'a [u32]) -> AttentionSequence<'a> {
        AttentionSequence { slot, position, len, pages, lookahead: 0, long_rope: false, temperature: None, grids: &[] }
    }

    /// The position after the last key that the token at `position` sees.
    pub fn horizon(&self, position: usize) -> usize {
        (position + 1).saturating_add(self.lookahead).min(self.position + self.len)
    }

    /// What multiplies the query of the token at `position`.
    pub fn query_gain(&self, position: usize) -> f32 {
        let Some(Temperature { beta, period }) = self.temperature else { return 1.0 };
        1.0 + beta * libm::logf((1 + position / period) as f32)
    }
}

/// Llama 4's attention temperature, which multiplies a query by `1 + beta × ln(1 + ⌊position / period⌋)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Temperature {
    pub beta: f32,
    pub period: usize,
}

/// Learned numbers that enter attention's softmax beside the products of queries and keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScoreBias<T> {
    /// Attention sinks: for each query head, the score of one more key, whose value is zero.
    Sinks(T),
    /// Relative position bias: for each query head, [`DISTANCES`] numbers, of which one is added to each score. The
    /// key's position less the query's picks it.
    Distances(T),
}

/// A relative position bias is the same for all keys that are at least this far from the query, on one side.
pub const MAX_DISTANCE: usize = 128;

/// The distances that have a bias of their own, from `−MAX_DISTANCE` to `MAX_DISTANCE`.
pub const DISTANCES: usize = 2 * MAX_DISTANCE + 1;

impl<T> ScoreBias<T> {
    /// The same bias in another form.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> ScoreBias<U> {
        match self {
            ScoreBias::Sinks(numbers) => ScoreBias::Sinks(convert(numbers)),
            ScoreBias::Distances(numbers) => ScoreBias::Distances(convert(numbers)),
        }
    }

    /// Its numbers, of whichever kind.
    pub fn into_inner(self) -> T {
        let (ScoreBias::Sinks(numbers) | ScoreBias::Distances(numbers)) = self;
        numbers
    }
}

/// The consecutive tokens that one stream adds to a batch, as a recurrent layer sees them.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentSequence {
    /// Where the stream's state starts among those of all streams, in floats.
    pub state: usize,
    /// The index of its first token in the batch.
    pub token: usize,
    /// How many tokens it has.
    pub len: usize,
    /// Whether it begins its stream, so that the state counts as zeros.
    pub fresh: bool,
    /// Other states, which are to get what the stream's is after its first token, after its second, and so on. With
    /// them, speculative decoding can go back to any of those tokens.
    pub snapshots: [Option<usize>; MAX_SNAPSHOTS],
}

/// After how many of a sequence's first tokens its state can be saved.
pub const MAX_SNAPSHOTS: usize = 3;

impl RecurrentSequence {
    /// The state, if any, that gets a copy of the stream's after the sequence's token with this index.
    pub fn snapshot_after(&self, token: usize) -> Option<usize> {
        self.snapshots.get(token).copied().flatten()
    }

    /// Every state that it writes.
    pub fn written_states(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        self.snapshots.into_iter().flatten().chain([self.state])
    }
}

/// How a vision encoder's patches become tokens: each square of `factor` × `factor` gives one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Merge {
    /// The columns of the patches' grid. If it equals `factor`, the patches of each square are consecutive.
    pub side: usize,
    /// Patches on a side of a square.
    pub factor: usize,
    /// Whether a token is the mean of its patches, and not all of them end to end (a pixel shuffle).
    pub mean: bool,
}

/// How tokens choose among the experts of a mixture.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// How many experts there are.
    pub count: usize,
    /// How many of them each token takes.
    pub used: usize,
    /// Whether the weights of the chosen experts add up to 1, rather than those of all experts.
    pub normalize: bool,
    /// Whether each weight is the sigmoid of its score, rather than its part in a softmax.
    pub sigmoid: bool,
    /// Multiplies every weight.
    pub scale: f32,
    /// If set, a token takes its experts from only some groups of them.
    pub groups: Option<ExpertGroups>,
}

/// DeepSeek's groups of consecutive experts, of which a token keeps the best. A group's score is its best expert's. With
/// sigmoid routing it is the sum of its best two, with their biases.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertGroups {
    /// How many there are. It divides the number of experts, and is at most [`ExpertGroups::MAX`].
    pub count: usize,
    /// How many of them a token keeps.
    pub used: usize,
}

impl ExpertGroups {
    /// The most groups that the kernels take.
    pub const MAX: usize = 32;
}

/// One of the experts that a token has chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct ExpertChoice {
    /// The expert's index.
    pub expert: u32,
    /// What its output is multiplied by in the token's result.
    pub weight: f32,
}

impl Routing {
    /// A softmax over the experts that are chosen.
    pub const fn softmax(count: usize, used: usize) -> Routing {
        Routing { count, used, normalize: true, sigmoid: false, scale: 1.0, groups: None }
    }

    /// Writes a token's choices, best first, from its score for each expert. Of equal scores the first wins.
    ///
    /// An expert's bias counts in the choice and not in its weight. Its gain multiplies only the weight.
    pub fn choose(&self, scores: &[f32], biases: Option<&[f32]>, gains: Option<&[f32]>, choices: &mut [ExpertChoice]) {
        self.rank(scores, biases, choices);
        let best_score = choices[0].weight;
        let unnormalized = |score: f32| if self.sigmoid { sigmoid(score) } else { libm::expf(score - best_score) };
        for choice in choices.iter_mut() {
            choice.weight = unnormalized(scores[choice.expert as usize]);
        }
        let total: f32 = if self.normalize {
            choices.iter().map(|choice| choice.weight).sum::<f32>().max(f32::MIN_POSITIVE)
        } else if self.sigmoid {
            1.0
        } else {
            scores.iter().copied().map(unnormalized).sum()
        };
        for choice in choices {
            let gain = gains.map_or(1.0, |gains| gains[choice.expert as usize]);
            choice.weight = choice.weight / total * self.scale * gain;
        }
    }

    /// Fills `best` with the top experts by an insertion sort, and leaves each one's biased score as its weight.
    fn rank(&self, scores: &[f32], biases: Option<&[f32]>, best: &mut [ExpertChoice]) {
        let biased = |expert: usize| {
            let score = if self.sigmoid { sigmoid(scores[expert]) } else { scores[expert] };
            score + biases.map_or(0.0, |biases| biases[expert])
        };
        let group_len = self.count / self.groups.map_or(1, |groups| groups.count);
        let kept_groups = self.groups.map_or(1, |groups| self.best_groups(groups, biased));
        let eligible = (0..self.count).filter(|expert| kept_groups >> (expert / group_len) & 1 == 1);
        let last = best.len() - 1;
        for (seen, expert) in eligible.enumerate() {
            let biased = biased(expert);
            let filled = seen.min(best.len());
            if filled < best.len() || biased > best[last].weight {
                let place = best[..filled].partition_point(|choice| choice.weight >= biased);
                best.copy_within(place..filled.min(last), place + 1);
                best[place] = ExpertChoice { expert: expert as u32, weight: biased };
            }
        }
    }

    /// A bit for each group that a token keeps. Of equal scores the first wins.
    fn best_groups(&self, groups: ExpertGroups, biased: impl Fn(usize) -> f32) -> u32 {
        let group_len = self.count / groups.count;
        let mut group_scores = [0.0; ExpertGroups::MAX];
        for (group, group_score) in group_scores[..groups.count].iter_mut().enumerate() {
            let mut first = f32::MIN;
            let mut second = f32::MIN;
            for score in (group * group_len..(group + 1) * group_len).map(&biased) {
                second = second.max(first.min(score));
                first = first.max(score);
            }
            *group_score = if self.sigmoid { first + second } else { first };
        }
        let mut kept = 0_u32;
        for _ in 0..groups.used {
            let left = (0..groups.count).filter(|group| kept >> group & 1 == 0);
            let best = left.min_by(|&a, &b| group_scores[b].total_cmp(&group_scores[a]));
            kept |= best.map_or(0, |group| 1 << group);
        }
        kept
    }
}

pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-x))
}

/// The sizes of a layer of the gated delta rule. With `q` and `k` scaled to length 1, and `q` further by
/// `1 / √key_width`, each head does
///
/// ```text
/// S = decay × S        decay = exp(rate × softplus(forget + bias)), for the head or for each element of its key
/// S = S + k ⊗ sigmoid(strength) × (v − kᵀS)
/// out = qᵀS
/// ```
///
/// A token's input is every key head's `q`, every key head's `k`, and then every head's `v`. On every device, and in a
/// saved slot, a state is `[head][32 elements of a value at a time][element of a key][32]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Delta {
    pub key_heads: usize,
    pub heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// Whether head `h` uses key head `h % key_heads`. Otherwise consecutive heads share a key head.
    pub tiled: bool,
    /// Whether each element of a key has its own decay.
    pub fine: bool,
}

/// The inputs of [`Delta`]'s gates. `forget` and `strength` have a row for each token.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Gates<T> {
    /// Sets how fast the state decays.
    pub forget: T,
    /// Sets how strongly the token is written to the state. Its sigmoid is the delta rule's β.
    pub strength: T,
    /// A negative factor of the decay's exponent, for each head.
    pub rate: T,
    /// Added to `forget`. It is as long as a row of `forget`.
    pub bias: T,
}

impl Delta {
    /// Elements of a value in a block of the state.
    pub const COLUMNS: usize = 32;

    /// Whether the kernels take these sizes.
    pub fn is_supported(&self) -> bool {
        self.value_width.is_multiple_of(Self::COLUMNS)
            && self.key_width <= 256
            && self.heads.is_multiple_of(self.key_heads)
    }

    /// Floats in a state.
    pub fn state_len(&self) -> usize {
        self.heads * self.key_width * self.value_width
    }

    /// Floats in a token's input.
    pub fn input_len(&self) -> usize {
        2 * self.key_heads * self.key_width + self.heads * self.value_width
    }

    /// Decays for each head.
    pub fn decays(&self) -> usize {
        if self.fine { self.key_width } else { 1 }
    }

    /// The key head of a head.
    pub fn key_head(&self, head: usize) -> usize {
        if self.tiled { head % self.key_heads } else { head / (self.heads / self.key_heads) }
    }
}

/// The greatest logits of a row, which a device sends in place of the row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Candidates {
    /// The sum of `exp(logit − the greatest logit)` over the whole row, if that was asked for.
    pub mass: f64,
    /// Every logit that reaches this is listed, and no other.
    pub floor: f32,
    count: u32,
    tokens: [u32; Candidates::CAPACITY],
    logits: [f32; Candidates::CAPACITY],
}

impl Candidates {
    /// The most that can be listed.
    pub const CAPACITY: usize = 256;

    /// A row has at least this many, unless it is shorter.
    pub const FEWEST: usize = 128;

    /// Each token and its logit, in no order. None if too many tie to be listed, or if a logit is not finite.
    pub fn listed(&self) -> Option<impl Iterator<Item = (u32, f32)> + Clone> {
        let tokens = self.tokens.get(..self.count as usize)?;
        Some(tokens.iter().copied().zip(self.logits.iter().copied()))
    }
}
