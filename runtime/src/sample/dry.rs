//! DRY ("don't repeat yourself"): a penalty on each token that would extend a repetition, which grows exponentially with
//! the length of that repetition.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Context, Sampling};

/// llama.cpp cuts a breaker to this many bytes.
const MAX_BREAKER_BYTES: usize = 40;
/// Each breaker takes a pass over the vocabulary, so any further ones are left out.
const MAX_BREAKERS: usize = 64;

/// The sequences of tokens across which no repetition is counted.
#[derive(Default)]
pub struct Breakers {
    /// For each token in which a breaker begins, the tokens that complete it. A token that holds it whole has none.
    tails: HashMap<u32, Vec<Vec<u32>>>,
}

impl Breakers {
    /// Finds every way to spell `texts`. `vocabulary` gives each token's bytes in order of id.
    pub fn find<'a>(
        texts: &[String],
        vocabulary: impl Iterator<Item = &'a [u8]> + Clone,
        tokenize: impl Fn(&str) -> Vec<u32>,
    ) -> Breakers {
        let mut breakers = Breakers::default();
        for text in texts.iter().filter(|text| !text.is_empty()).take(MAX_BREAKERS) {
            let text = &text[..text.floor_char_boundary(MAX_BREAKER_BYTES)];
            let splits = text.char_indices().skip(1).map(|(at, _)| (&text.as_bytes()[..at], tokenize(&text[at..])));
            let splits = Vec::from_iter(splits);
            for (token, bytes) in (0..).zip(vocabulary.clone()) {
                if bytes.windows(text.len()).any(|window| window == text.as_bytes()) {
                    breakers.tails.entry(token).or_default().push(Vec::new());
                    continue;
                }
                for (_, tail) in splits.iter().filter(|(head, _)| bytes.ends_with(head)) {
                    breakers.tails.entry(token).or_default().push(tail.clone());
                }
            }
        }
        breakers
    }

    fn tails_after(&self, token: u32) -> impl Iterator<Item = &Vec<u32>> {
        self.tails.get(&token).into_iter().flatten()
    }

    /// How many tokens have come since the last breaker ended. `latest` has the newest token first.
    fn tokens_since(&self, latest: &[u32]) -> usize {
        for (age, &token) in latest.iter().enumerate() {
            let later = latest[..age].iter().rev();
            let completed = self.tails_after(token).filter(|tail| later.clone().take(tail.len()).eq(tail.iter()));
            if let Some(longest) = completed.map(Vec::len).max() {
                return age - longest;
            }
        }
        latest.len()
    }
}

pub(super) struct Dry {
    pub multiplier: f32,
    base: f32,
    allowed_length: usize,
    last_n: usize,
    pub breakers: Arc<Breakers>,
}

impl Dry {
    /// None if the settings turn it off.
    pub fn new(sampling: &Sampling) -> Option<Dry> {
        let dry = Dry {
            multiplier: sampling.dry_multiplier?,
            base: sampling.dry_base?,
            allowed_length: sampling.dry_allowed_length?,
            last_n: sampling.dry_penalty_last_n?,
            breakers: Arc::default(),
        };
        (dry.multiplier != 0.0 && dry.base >= 1.0 && dry.last_n > 0).then_some(dry)
    }

    /// Each token that would extend a repetition, with what to subtract from its logit.
    pub fn penalties(&self, context: Context) -> impl Iterator<Item = (u32, f32)> {
        let mut latest = Vec::from_iter(context.since(context.len().saturating_sub(self.last_n)));
        latest.reverse();
        let since_breaker = self.breakers.tokens_since(&latest);
        let mut longest = HashMap::<u32, usize>::new();
        for (age, len) in common_prefix_lens(&latest).into_iter().enumerate().skip(1) {
            let len = len.min(since_breaker);
            let follower = latest[age - 1];
            if len >= self.allowed_length && !self.breakers.tails_after(follower).any(Vec::is_empty) {
                let known = longest.entry(follower).or_default();
                *known = len.max(*known);
            }
        }
        longest.into_iter().map(|(token, len)| {
            let growth = libm::powf(self.base, (len - self.allowed_length) as f32);
            (token, self.multiplier * growth.min(f32::MAX))
        })
    }
}

/// For each start after the first, how many of the tokens from there on equal the first ones. This is the Z algorithm,
/// which takes linear time.
fn common_prefix_lens(tokens: &[u32]) -> Vec<usize> {
    let mut lens = vec![0; tokens.len()];
    // The match that reaches furthest so far.
    let mut matched = 0..0;
    for start in 1..tokens.len() {
        let mut len = if start < matched.end { lens[start - matched.start].min(matched.end - start) } else { 0 };
        while tokens.get(start + len) == Some(&tokens[len]) {
            len += 1;
        }
        lens[start] = len;
        if start + len > matched.end {
            matched = start..start + len;
        }
    }
    lens
}
