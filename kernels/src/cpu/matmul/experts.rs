//! A mixture of experts, as two grouped matmuls that read only the experts that were chosen.
//!
//! Each token makes a *pair* with each of its experts. Pairs are sorted by expert, so that an expert's inputs are
//! consecutive rows. A token's results add up from its likeliest expert on, whatever else is in the batch.

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::super::{Activation, Kernels, Team};
use super::{Group, Layout, Matrix, Product};

/// Gated feed-forward blocks. Each matrix has the rows of all `count` of them in turn, in whole strips.
/// [`Routing::choose`] tells of `biases` and `gains`.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Experts<'a> {
    pub gate: Matrix<'a>,
    pub up: Matrix<'a>,
    pub down: Matrix<'a>,
    pub activation: Activation,
    pub routing: Routing,
    pub biases: Option<&'a [f32]>,
    pub gains: Option<&'a [f32]>,
}

/// How tokens choose among experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// The experts that there are.
    pub count: usize,
    /// Those that each token takes.
    pub used: usize,
    /// Whether their shares add up to 1, rather than those of all experts.
    pub normalize: bool,
    /// Whether each share is the sigmoid of its score, rather than its part in a softmax.
    pub sigmoid: bool,
    /// Multiplies every share.
    pub scale: f32,
}

/// One of a token's experts.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Pair {
    /// Its index.
    pub expert: u32,
    /// Its part in the token's result.
    pub share: f32,
    /// Its place once pairs are sorted.
    row: u32,
}

impl Routing {
    /// Writes a token's pairs, best first, from its score for each expert. Of equal scores the first wins.
    ///
    /// An expert's bias counts in the choice and not in its share, and its gain the other way round.
    pub fn choose(&self, scores: &[f32], biases: Option<&[f32]>, gains: Option<&[f32]>, pairs: &mut [Pair]) {
        let squashed = |score: f32| if self.sigmoid { 1.0 / (1.0 + (-score).exp()) } else { score };
        for (expert, &score) in scores.iter().enumerate() {
            let (share, filled) =
                (squashed(score) + biases.map_or(0.0, |biases| biases[expert]), expert.min(pairs.len()));
            if filled < pairs.len() || share > pairs[filled - 1].share {
                let (place, last) = (pairs[..filled].partition_point(|pair| pair.share >= share), pairs.len() - 1);
                pairs.copy_within(place..filled.min(last), place + 1);
                pairs[place] = Pair { expert: expert as u32, share, row: 0 };
            }
        }
        let most = pairs[0].share;
        let weight = |score: f32| if self.sigmoid { squashed(score) } else { (score - most).exp() };
        pairs.iter_mut().for_each(|pair| pair.share = weight(scores[pair.expert as usize]));
        let total: f32 = match (self.normalize, self.sigmoid) {
            (true, _) => pairs.iter().map(|pair| pair.share).sum::<f32>().max(f32::MIN_POSITIVE),
            (false, true) => 1.0,
            (false, false) => scores.iter().copied().map(weight).sum(),
        };
        for pair in pairs {
            pair.share = pair.share / total * self.scale * gains.map_or(1.0, |gains| gains[pair.expert as usize]);
        }
    }

    /// The floats in each part of the space: prepared inputs, each pair's input or result, its inner values, the pairs,
    /// and the groups.
    fn parts(&self, [gate, up, down]: [&Layout; 3], tokens: usize) -> [usize; 5] {
        let pairs = tokens * self.used;
        let prepared = Layout::prepared_bytes([gate, up], pairs).max(Layout::prepared_bytes([down], pairs));
        [prepared.div_ceil(4), pairs * gate.cols, pairs * down.cols, 3 * pairs, 3 * self.count]
    }

    /// The floats of space that [`Kernels::experts`] needs with these layouts of gate, up and down.
    pub fn space(&self, layouts: [&Layout; 3], tokens: usize) -> usize {
        self.parts(layouts, tokens).iter().sum()
    }
}

impl Kernels {
    /// Writes each token's mixture.
    pub fn experts(
        &self,
        team: &Team,
        x: &[f32],
        scores: &[f32],
        experts: Experts,
        mut space: &mut [f32],
        out: &mut [f32],
    ) {
        let Experts { gate, up, down, activation, routing, biases, gains } = experts;
        let (width, Routing { count, used, .. }) = (gate.layout.cols, routing);
        let parts = routing.parts([gate.layout, up.layout, down.layout], x.len() / width);
        let [prepared, rows, inner, pairs, groups] =
            parts.map(|len| space.split_off_mut(..len).expect("space holds its parts"));
        let (prepared, pairs, groups): (&mut [u8], &mut [Pair], &mut [Group]) =
            (cast_slice_mut(prepared), cast_slice_mut(pairs), cast_slice_mut(groups));
        team.for_chunks(pairs, used, |token, pairs| {
            routing.choose(&scores[token * count..][..count], biases, gains, pairs)
        });

        groups.iter_mut().zip(0..).for_each(|(group, expert)| *group = Group { expert, first: 0, len: 0 });
        for pair in pairs.iter_mut() {
            let len = &mut groups[pair.expert as usize].len;
            (pair.row, *len) = (*len, *len + 1);
        }
        groups.iter_mut().fold(0, |first, group| {
            group.first = first;
            first + group.len
        });
        for (index, pair) in pairs.iter_mut().enumerate() {
            pair.row += groups[pair.expert as usize].first;
            rows[pair.row as usize * width..][..width].copy_from_slice(&x[index / used * width..][..width]);
        }
        groups.sort_unstable_by_key(|group| (group.len == 0, group.expert));
        let chosen = &groups[..groups.partition_point(|group| group.len > 0)];

        let gated = Product {
            weight: gate,
            bias: None,
            activation: Some(activation),
            up: Some(up),
            residual: None,
            out: inner,
        };
        self.grouped(team, (rows, width), prepared, [gated], (chosen, count));
        let results = Product { weight: down, bias: None, activation: None, up: None, residual: None, out: rows };
        self.grouped(team, (inner, down.layout.cols), prepared, [results], (chosen, count));
        team.for_chunks(out, width, |token, out| {
            out.fill(0.0);
            for pair in &pairs[token * used..][..used] {
                out.iter_mut()
                    .zip(&rows[pair.row as usize * width..])
                    .for_each(|(out, result)| *out += result * pair.share);
            }
        });
    }
}
