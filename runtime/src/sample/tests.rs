use rand::{Rng, SeedableRng, rngs::StdRng};

use super::*;

/// Every filter off, so that a test turns on only what it is about.
fn plain() -> Sampling {
    Sampling { temperature: Some(1.0), top_k: Some(0), top_p: Some(1.0), seed: Some(7), ..Sampling::default() }
}

/// Mostly unlikely tokens with a few likely ones, in a row whose length is no multiple of a block.
fn random_logits(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut logits: Vec<f32> = (0..len).map(|_| rng.random::<f32>().powi(12) * 9.0 - rng.random::<f32>()).collect();
    logits[len - 1] = 8.5;
    logits
}

/// The textbook way: sort, cut by top-k, top-p and min-p in turn, and normalize.
fn textbook(logits: &[f32], temperature: f64, top_k: usize, top_p: f64, min_p: f64) -> Vec<f64> {
    let mut kept: Vec<(usize, f64)> = logits.iter().map(|&l| (f64::from(l) / temperature).exp()).enumerate().collect();
    kept.sort_by(|a, b| b.1.total_cmp(&a.1));
    kept.truncate(if top_k == 0 { logits.len() } else { top_k });
    let sum = |kept: &[(usize, f64)]| kept.iter().map(|entry| entry.1).sum::<f64>();
    let enough = (1..kept.len()).find(|&n| sum(&kept[..n]) >= top_p * sum(&kept));
    kept.truncate(enough.unwrap_or(logits.len()));
    let best = kept[0].1;
    kept.retain(|entry| entry.1 >= min_p * best);
    let mut probabilities = vec![0.0; logits.len()];
    kept.iter().for_each(|&(token, weight)| probabilities[token] = weight / sum(&kept));
    probabilities
}

#[test]
fn draws_follow_the_textbook_distribution() {
    const DRAWS: usize = 20_000;
    let history = vec![0; DRAWS];
    let cases = [
        (1.0, 0, 1.0, 0.0),
        (0.5, 3, 1.0, 0.0),
        (2.0, 40, 0.6, 0.0),
        (1.5, 0, 0.3, 0.0),
        (1.0, 0, 1.0, 0.2),
        (3.0, 0, 0.2, 0.3),
        (3.0, 0, 0.4, 0.4),
        (0.8, 5000, 0.9, 0.05),
    ];
    for (case, (temperature, top_k, top_p, min_p)) in cases.into_iter().enumerate() {
        let mut logits = random_logits(case as u64, 777);
        let expected = textbook(&logits, temperature.into(), top_k, top_p.into(), min_p.into());
        let temperature = Some(temperature);
        let top_k = Some(top_k);
        let top_p = Some(top_p);
        let min_p = Some(min_p);
        let mut sampler = Sampler::new(&Sampling { temperature, top_k, top_p, min_p, ..plain() });
        let mut counts = vec![0.0; logits.len()];
        for position in 0..DRAWS {
            counts[sampler.pick(&mut logits, Context { tokens: &history[..position], drafts: &[], prompt_len: 0 })
                as usize] += 1.0;
        }
        for (token, (count, probability)) in counts.into_iter().zip(expected).enumerate() {
            let mean = probability * DRAWS as f64;
            let allowed = if mean == 0.0 { 0.0 } else { 4.5 * mean.sqrt() + 3.0 };
            assert!((count - mean).abs() <= allowed, "case {case}: token {token} came {count} times, not {mean}");
        }
    }
}

#[test]
fn a_draw_depends_on_seed_and_position_alone() {
    let mut logits = vec![0.0; 1000];
    let history = [0; 50];
    let mut draws = |seed, backwards: bool| {
        let mut sampler = Sampler::new(&Sampling { seed, ..plain() });
        let mut tokens = [0; 50];
        for step in 0..50 {
            let position = if backwards { 49 - step } else { step };
            tokens[position] =
                sampler.pick(&mut logits, Context { tokens: &history[..position], drafts: &[], prompt_len: 0 });
        }
        tokens
    };
    assert_eq!(draws(Some(1), false), draws(Some(1), true));
    assert_ne!(draws(Some(1), false), draws(Some(2), false));
    assert_ne!(draws(None, false), draws(None, false));
}

#[test]
fn every_way_of_asking_for_the_best_token_takes_the_first_of_a_tie() {
    let mut logits = vec![1.0; 300];
    (logits[140], logits[299]) = (2.0, 2.0);
    for seed in 0..20 {
        let plain = || Sampling { seed: Some(seed), ..plain() };
        for sampling in [
            Sampling::greedy(),
            Sampling { temperature: Some(1e-40), ..plain() },
            Sampling { top_k: Some(1), ..plain() },
            Sampling { top_p: Some(0.0), ..plain() },
        ] {
            assert_eq!(
                Sampler::new(&sampling).pick(&mut logits, Context { tokens: &[], drafts: &[], prompt_len: 0 }),
                140
            );
        }
    }
}

#[test]
fn penalties_count_the_right_tokens_and_leave_no_trace() {
    let mut penalties = Penalties::new(&Sampling {
        repeat_penalty: Some(2.0),
        repeat_last_n: Some(5),
        presence_penalty: Some(0.5),
        frequency_penalty: Some(0.25),
        logit_bias: vec![(3, 2.0), (5, f32::NEG_INFINITY)],
        ..plain()
    });
    let original = [4.0, 4.0, -4.0, 4.0, 4.0, 4.0];
    let mut logits = original;
    // It makes no difference how many of the generated tokens are still drafts.
    for confirmed in 3..=6 {
        let (tokens, drafts) = [0, 1, 2, 3, 3, 4].split_at(confirmed);
        penalties.apply(&mut logits, Context { tokens, drafts, prompt_len: 3 });
        assert_eq!(logits, [4.0, 2.0, -8.0, 2.0, 1.25, f32::NEG_INFINITY]);
        penalties.restore(&mut logits);
        assert_eq!(logits, original);
    }
}

#[test]
fn a_bias_steers_the_pick_but_not_the_logits() {
    let mut logits = [3.0, 1.0, 2.0];
    let sampling = Sampling { logit_bias: vec![(0, f32::NEG_INFINITY)], ..Sampling::greedy() };
    assert_eq!(Sampler::new(&sampling).pick(&mut logits, Context { tokens: &[], drafts: &[], prompt_len: 0 }), 2);
    assert_eq!(logits, [3.0, 1.0, 2.0]);
}

#[test]
fn extreme_logits_and_settings_still_give_a_possible_token() {
    let values = [f32::NAN, f32::NEG_INFINITY, f32::MIN, -0.0, 0.0, 1.0, f32::MAX, f32::INFINITY];
    let mut rng = StdRng::seed_from_u64(0);
    for seed in 0..5000 {
        let kinds = rng.random_range(1..=values.len());
        let mut logits: Vec<f32> = (0..rng.random_range(1..200)).map(|_| values[rng.random_range(0..kinds)]).collect();
        let sampling = Sampling {
            temperature: Some([0.0, 1e-5, 1.0, f32::MAX][rng.random_range(0..4)]),
            top_k: Some([0, 2, usize::MAX][rng.random_range(0..3)]),
            top_p: Some([1e-40, 0.5, 1.0][rng.random_range(0..3)]),
            min_p: Some([0.0, 0.5, 1.0][rng.random_range(0..3)]),
            typical_p: Some([1.0, 1.0, 0.5, f32::NAN][rng.random_range(0..4)]),
            top_n_sigma: Some([0.0, 0.0, 1.0, f32::INFINITY][rng.random_range(0..4)]),
            xtc_probability: Some([0.0, 0.0, 1.0][rng.random_range(0..3)]),
            xtc_threshold: Some([-1.0, 0.1][rng.random_range(0..2)]),
            seed: Some(seed),
            ..plain()
        };
        let token = Sampler::new(&sampling).pick(&mut logits, Context { tokens: &[], drafts: &[], prompt_len: 0 });
        let possible = |logit: &f32| *logit > f32::NEG_INFINITY;
        assert_eq!(possible(&logits[token as usize]), logits.iter().any(possible), "{sampling:?} {logits:?}");
        let (logprob, top) = logprobs(&logits, token, 3);
        assert!(logprob.is_finite() && top.iter().all(|entry| entry.1.is_finite()));
    }
}

#[test]
fn logprobs_match_a_softmax_in_f64() {
    let logits = random_logits(1, 49_153);
    let log_sum = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
    let mut order: Vec<u32> = (0..logits.len() as u32).collect();
    order.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    for top_n in [0, 5, 1000, 60_000] {
        let (logprob, top) = logprobs(&logits, 17, top_n);
        assert!(top.iter().map(|entry| &entry.0).eq(order.iter().take(top_n)));
        for (token, logprob) in top.into_iter().chain([(17, logprob)]) {
            assert!((f64::from(logprob) - (f64::from(logits[token as usize]) - log_sum)).abs() < 1.2e-6);
        }
    }
}

/// What llama.cpp's samplers leave of fixed logits: see `tests/oracles/samplers.py`.
#[derive(serde::Deserialize)]
struct Oracle {
    logits: Vec<f32>,
    /// Each token's text.
    vocabulary: Vec<String>,
    cases: Vec<OracleCase>,
}

#[derive(serde::Deserialize)]
struct OracleCase {
    /// Each sampler's name and numbers, in order.
    chain: Vec<(String, Vec<f32>)>,
    history: Vec<u32>,
    breakers: Vec<String>,
    /// The tokens that are left, with their probabilities.
    kept: std::collections::BTreeMap<u32, f32>,
}

fn sampling_of(case: &OracleCase) -> Sampling {
    let mut sampling = Sampling::default();
    for (name, numbers) in &case.chain {
        let first = Some(numbers[0]);
        let (step, own) = match name.as_str() {
            "temp" => (SamplingStep::Temperature, Sampling { temperature: first, ..sampling }),
            "top_k" => (SamplingStep::TopK, Sampling { top_k: Some(numbers[0] as usize), ..sampling }),
            "top_p" => (SamplingStep::TopP, Sampling { top_p: first, ..sampling }),
            "min_p" => (SamplingStep::MinP, Sampling { min_p: first, ..sampling }),
            "typical" => (SamplingStep::TypicalP, Sampling { typical_p: first, ..sampling }),
            "top_n_sigma" => (SamplingStep::TopNSigma, Sampling { top_n_sigma: first, ..sampling }),
            "xtc" => (SamplingStep::Xtc, Sampling { xtc_probability: Some(1.0), xtc_threshold: first, ..sampling }),
            "dry" => {
                sampling.dry_multiplier = first;
                sampling.dry_base = Some(numbers[1]);
                sampling.dry_allowed_length = Some(numbers[2] as usize);
                sampling.dry_penalty_last_n = Some(numbers[3] as usize);
                (SamplingStep::Dry, sampling)
            }
            other => panic!("no sampler is called {other}"),
        };
        sampling = own;
        sampling.order.get_or_insert_default().push(step);
    }
    sampling
}

#[test]
fn each_sampler_and_each_order_keeps_what_llama_cpps_keeps() {
    let Oracle { logits, vocabulary, cases } = serde_json::from_str(include_str!("llama_cpp.json")).unwrap();
    let id_of = |letter: char| vocabulary.iter().position(|text| *text == letter.to_string()).unwrap() as u32;
    for case in cases {
        let mut sampler = Sampler::new(&sampling_of(&case));
        let texts = vocabulary.iter().map(String::as_bytes);
        sampler.set_breakers(Breakers::find(&case.breakers, texts, |tail| tail.chars().map(id_of).collect()).into());
        let ours = sampler.distribution(&logits, Context { tokens: &case.history, drafts: &[], prompt_len: 0 });
        assert_eq!(ours.len(), case.kept.len(), "{:?}", case.chain);
        for (token, probability) in ours {
            let expected = case.kept.get(&token).copied().unwrap_or(f32::NAN);
            let is_close = (probability - expected).abs() <= 1e-3 * expected;
            assert!(is_close, "{:?} gives token {token} {probability}, not {expected}", case.chain);
        }
    }
}

#[test]
fn a_chain_draws_from_its_distribution_and_xtc_acts_as_often_as_asked() {
    const DRAWS: usize = 4000;
    let mut logits = [0.5f32, 0.3, 0.15, 0.05].map(f32::ln);
    let mut sampler = Sampler::new(&Sampling { xtc_probability: Some(0.25), ..plain() });
    let history = [0; DRAWS];
    let mut shares = [0.0; 4];
    for position in 0..DRAWS {
        let token = sampler.pick(&mut logits, Context { tokens: &history[..position], drafts: &[], prompt_len: 0 });
        shares[token as usize] += 1.0 / DRAWS as f32;
    }
    // A quarter of the time, only the last two tokens are left.
    let expected = [0.75 * 0.5, 0.75 * 0.3, 0.75 * 0.15 + 0.25 * 0.75, 0.75 * 0.05 + 0.25 * 0.25];
    assert!(shares.iter().zip(expected).all(|(share, expected)| (share - expected).abs() < 0.025), "{shares:?}");
}
