//! What a caller may choose about sampling.

use std::collections::BTreeMap;

/// How the next token is chosen.
///
/// A field that is unset comes from the model's options, else from the model's own generation config, else from the
/// default named here. Logit bias comes first, and then the steps of [`Sampling::order`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits; 0 always takes the likeliest token. Default 0.8.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens; 0 keeps all. Default 40.
    pub top_k: Option<usize>,
    /// Keeps the fewest tokens whose probabilities add up to this; 1 keeps all. Default 0.95.
    pub top_p: Option<f32>,
    /// Drops tokens less likely than this fraction of the likeliest. Default 0.
    pub min_p: Option<f32>,
    /// Divides the positive logits, and multiplies the negative ones, of recent tokens. Default 1.
    pub repeat_penalty: Option<f32>,
    /// How many tokens of the prompt and answer count as recent for `repeat_penalty`. Default 64.
    pub repeat_last_n: Option<usize>,
    /// Subtracted from the logit of each token that is already in the answer. Default 0.
    pub presence_penalty: Option<f32>,
    /// Subtracted from a token's logit for each time that it is in the answer. Default 0.
    pub frequency_penalty: Option<f32>,
    /// Token ids, and what to add to their logits. Negative infinity bans a token.
    pub logit_bias: Vec<(u32, f32)>,
    /// Makes the answer repeatable. Random by default.
    pub seed: Option<u64>,
    /// Keeps the tokens whose surprise is nearest to the entropy, until they add up to this; 1 keeps all. Default 1.
    pub typical_p: Option<f32>,
    /// Drops logits more than this many standard deviations below the largest; 0 or less keeps all. Default -1.
    pub top_n_sigma: Option<f32>,
    /// The chance that XTC drops all tokens that reach `xtc_threshold`, but for the least likely of them. Default 0.
    pub xtc_probability: Option<f32>,
    /// The probability from which XTC takes a token for a top choice. Default 0.1.
    pub xtc_threshold: Option<f32>,
    /// DRY subtracts `dry_multiplier × dry_base ^ (length - dry_allowed_length)` from the logit of a token that would
    /// extend a repetition of `length` tokens. Default 0, which is off.
    pub dry_multiplier: Option<f32>,
    /// Default 1.75.
    pub dry_base: Option<f32>,
    /// The shortest repetition that DRY penalizes. Default 2.
    pub dry_allowed_length: Option<usize>,
    /// How many of the latest tokens DRY looks at. Default 64.
    pub dry_penalty_last_n: Option<usize>,
    /// Texts across which DRY counts no repetition. By default a line break, `:`, `"` and `*`.
    pub dry_sequence_breakers: Option<Vec<String>>,
    /// The samplers that run, in order. By default all, in the order in which [`SamplingStep`] lists them.
    pub order: Option<Vec<SamplingStep>>,
}

/// One sampler in [`Sampling::order`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum SamplingStep {
    /// The repeat, presence and frequency penalties.
    Penalties,
    Dry,
    Temperature,
    TopNSigma,
    TopK,
    TypicalP,
    TopP,
    MinP,
    Xtc,
}

impl SamplingStep {
    pub(super) const DEFAULT_ORDER: [Self; 9] = [
        Self::Penalties,
        Self::Dry,
        Self::Temperature,
        Self::TopNSigma,
        Self::TopK,
        Self::TypicalP,
        Self::TopP,
        Self::MinP,
        Self::Xtc,
    ];
}

/// Each step of an order may take a pass over the vocabulary, on the thread that all streams share.
const MAX_STEPS: usize = 32;

impl Sampling {
    /// The defaults that the fields name.
    pub(crate) fn built_in() -> Self {
        Self {
            temperature: Some(0.8),
            top_k: Some(40),
            top_p: Some(0.95),
            min_p: Some(0.0),
            repeat_penalty: Some(1.0),
            repeat_last_n: Some(64),
            presence_penalty: Some(0.0),
            frequency_penalty: Some(0.0),
            logit_bias: Vec::new(),
            seed: None,
            typical_p: Some(1.0),
            top_n_sigma: Some(-1.0),
            xtc_probability: Some(0.0),
            xtc_threshold: Some(0.1),
            dry_multiplier: Some(0.0),
            dry_base: Some(1.75),
            dry_allowed_length: Some(2),
            dry_penalty_last_n: Some(64),
            dry_sequence_breakers: Some(["\n", ":", "\"", "*"].map(String::from).into()),
            order: Some(SamplingStep::DEFAULT_ORDER.into()),
        }
    }

    /// Always takes the likeliest token.
    pub fn greedy() -> Self {
        Self { temperature: Some(0.0), ..Self::default() }
    }

    /// Fills every unset field from `fallback`.
    pub(crate) fn or(self, fallback: &Self) -> Self {
        Self {
            temperature: self.temperature.or(fallback.temperature),
            top_k: self.top_k.or(fallback.top_k),
            top_p: self.top_p.or(fallback.top_p),
            min_p: self.min_p.or(fallback.min_p),
            repeat_penalty: self.repeat_penalty.or(fallback.repeat_penalty),
            repeat_last_n: self.repeat_last_n.or(fallback.repeat_last_n),
            presence_penalty: self.presence_penalty.or(fallback.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(fallback.frequency_penalty),
            logit_bias: if self.logit_bias.is_empty() { fallback.logit_bias.clone() } else { self.logit_bias },
            seed: self.seed.or(fallback.seed),
            typical_p: self.typical_p.or(fallback.typical_p),
            top_n_sigma: self.top_n_sigma.or(fallback.top_n_sigma),
            xtc_probability: self.xtc_probability.or(fallback.xtc_probability),
            xtc_threshold: self.xtc_threshold.or(fallback.xtc_threshold),
            dry_multiplier: self.dry_multiplier.or(fallback.dry_multiplier),
            dry_base: self.dry_base.or(fallback.dry_base),
            dry_allowed_length: self.dry_allowed_length.or(fallback.dry_allowed_length),
            dry_penalty_last_n: self.dry_penalty_last_n.or(fallback.dry_penalty_last_n),
            dry_sequence_breakers: self.dry_sequence_breakers.or_else(|| fallback.dry_sequence_breakers.clone()),
            order: self.order.or_else(|| fallback.order.clone()),
        }
    }

    /// Says which field, if any, is out of range for a vocabulary of `vocabulary` tokens.
    pub(crate) fn validate(&self, vocabulary: usize) -> Result<(), String> {
        let check = |name: &str, value: Option<f32>, wanted: &str, holds: fn(f32) -> bool| match value {
            Some(value) if !(value.is_finite() && holds(value)) => {
                Err(format!("{name} is {value}, but must be {wanted}."))
            }
            _ => Ok(()),
        };
        let fraction = |value| (0.0..=1.0).contains(&value);
        check("temperature", self.temperature, "a finite number, 0 or more", |value| value >= 0.0)?;
        check("top_p", self.top_p, "between 0 and 1", fraction)?;
        check("min_p", self.min_p, "between 0 and 1", fraction)?;
        check("repeat_penalty", self.repeat_penalty, "a finite number above 0 (1 turns it off)", |value| value > 0.0)?;
        check("presence_penalty", self.presence_penalty, "a finite number", |_| true)?;
        check("frequency_penalty", self.frequency_penalty, "a finite number", |_| true)?;
        if let Some(order) = self.order.as_ref().filter(|order| order.len() > MAX_STEPS) {
            return Err(format!("the order of samplers has {} steps, but the most is {MAX_STEPS}.", order.len()));
        }
        for &(token, bias) in &self.logit_bias {
            if token as usize >= vocabulary {
                return Err(format!("logit_bias names token {token}, but the vocabulary has {vocabulary} tokens."));
            }
            if bias.is_nan() {
                return Err(format!("logit_bias for token {token} is NaN, but must be a number."));
            }
        }
        Ok(())
    }

    /// Leaves one bias for each token. A request may name a token millions of times, each choice has a copy of the
    /// list, and it is applied in the step that all streams share.
    pub(crate) fn sum_biases(&mut self) {
        let mut sums = BTreeMap::<u32, f32>::new();
        for &(token, bias) in &self.logit_bias {
            *sums.entry(token).or_default() += bias;
        }
        self.logit_bias = sums.into_iter().collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_field_wins_even_when_it_is_zero() {
        let request = Sampling { temperature: Some(0.0), ..Sampling::default() };
        let flags = Sampling { temperature: Some(0.5), top_k: Some(0), ..Sampling::default() };
        let model = Sampling { top_k: Some(20), top_p: Some(0.8), logit_bias: vec![(1, 2.0)], ..Sampling::default() };
        let expected = Sampling { temperature: Some(0.0), top_k: Some(0), ..model.clone() };
        assert_eq!(request.or(&flags).or(&model), expected);
    }

    #[test]
    fn a_value_out_of_range_is_named() {
        let none = Sampling::default;
        for (sampling, words) in [
            (Sampling { temperature: Some(-1.0), ..none() }, "temperature is -1"),
            (Sampling { temperature: Some(f32::INFINITY), ..none() }, "temperature is inf"),
            (Sampling { top_p: Some(1.5), ..none() }, "top_p is 1.5"),
            (Sampling { min_p: Some(-0.5), ..none() }, "min_p is -0.5"),
            (Sampling { repeat_penalty: Some(0.0), ..none() }, "repeat_penalty is 0"),
            (Sampling { presence_penalty: Some(f32::NAN), ..none() }, "presence_penalty is NaN"),
            (Sampling { frequency_penalty: Some(f32::NAN), ..none() }, "frequency_penalty is NaN"),
            (Sampling { logit_bias: vec![(10, 1.0)], ..none() }, "token 10, but the vocabulary has 10"),
            (Sampling { logit_bias: vec![(9, f32::NAN)], ..none() }, "token 9 is NaN"),
        ] {
            let message = sampling.validate(10).unwrap_err();
            assert!(message.contains(words), "{message}");
        }
        let edges = Sampling { top_p: Some(0.0), logit_bias: vec![(9, f32::NEG_INFINITY)], ..Sampling::greedy() };
        assert_eq!(edges.validate(10), Ok(()));
    }
}
