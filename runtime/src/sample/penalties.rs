//! Logit bias and penalties, which touch only the tokens that they name.

use super::dry::Dry;
use super::{Context, Sampling};

pub(super) struct Penalties {
    bias: Vec<(u32, f32)>,
    repeat: f32,
    repeat_last_n: usize,
    presence: f32,
    frequency: f32,
    pub dry: Option<Dry>,
    /// One count per token of the vocabulary, once a penalty needs them. All zero between calls.
    counts: Vec<u32>,
    /// The logits that were overwritten, oldest first.
    undo: Vec<(usize, f32)>,
}

impl Penalties {
    pub fn new(sampling: &Sampling) -> Self {
        Self {
            bias: sampling.logit_bias.clone(),
            repeat: sampling.repeat_penalty.unwrap_or_default(),
            repeat_last_n: sampling.repeat_last_n.unwrap_or_default(),
            presence: sampling.presence_penalty.unwrap_or_default(),
            frequency: sampling.frequency_penalty.unwrap_or_default(),
            dry: Dry::new(sampling),
            counts: Vec::new(),
            undo: Vec::new(),
        }
    }

    /// Whether no logit can end up higher than it was.
    pub fn only_lower(&self) -> bool {
        let biases_lower = self.bias.iter().all(|&(_, bias)| bias <= 0.0);
        let dry_lowers = self.dry.as_ref().is_none_or(|dry| dry.multiplier > 0.0);
        biases_lower && dry_lowers && self.repeat >= 1.0 && self.presence >= 0.0 && self.frequency >= 0.0
    }

    /// Whether there is a repeat, presence or frequency penalty.
    pub fn counts_tokens(&self) -> bool {
        self.repeat != 1.0 || self.presence != 0.0 || self.frequency != 0.0
    }

    pub fn apply(&mut self, logits: &mut [f32], context: Context) {
        self.add_bias(logits);
        self.penalize_counts(logits, context);
        self.penalize_repetitions(logits, context);
    }

    pub fn add_bias(&mut self, logits: &mut [f32]) {
        for &(token, bias) in &self.bias {
            if let Some(logit) = logits.get_mut(token as usize) {
                self.undo.push((token as usize, *logit));
                *logit += bias;
            }
        }
    }

    pub fn penalize_counts(&mut self, logits: &mut [f32], context: Context) {
        let Self { repeat, presence, frequency, .. } = *self;
        if repeat != 1.0 {
            let recent = context.since(context.len().saturating_sub(self.repeat_last_n));
            self.penalize(logits, recent, |logit, _| if logit > 0.0 { logit / repeat } else { logit * repeat });
        }
        if presence != 0.0 || frequency != 0.0 {
            let answer = context.since(context.prompt_len);
            self.penalize(logits, answer, |logit, count| logit - presence - frequency * count as f32);
        }
    }

    pub fn penalize_repetitions(&mut self, logits: &mut [f32], context: Context) {
        for (token, penalty) in self.dry.iter().flat_map(|dry| dry.penalties(context)) {
            if let Some(logit) = logits.get_mut(token as usize) {
                self.undo.push((token as usize, *logit));
                *logit -= penalty;
            }
        }
    }

    /// In place of [`Self::restore`], for logits that were only a copy.
    pub fn forget_changes(&mut self) {
        self.undo.clear();
    }

    /// Gives `logits` back the values that they had before [`Self::apply`].
    pub fn restore(&mut self, logits: &mut [f32]) {
        for (token, logit) in self.undo.drain(..).rev() {
            logits[token] = logit;
        }
    }

    /// Rewrites the logit of each distinct token, given how often it occurs.
    fn penalize(
        &mut self,
        logits: &mut [f32],
        tokens: impl Iterator<Item = u32> + Clone,
        rule: impl Fn(f32, u32) -> f32,
    ) {
        let vocabulary = logits.len();
        self.counts.resize(vocabulary, 0);
        let tokens = tokens.map(|token| token as usize).filter(|&token| token < vocabulary);
        for token in tokens.clone() {
            self.counts[token] += 1;
        }
        for token in tokens {
            let count = std::mem::take(&mut self.counts[token]);
            if count > 0 {
                self.undo.push((token, logits[token]));
                logits[token] = rule(logits[token], count);
            }
        }
    }
}
