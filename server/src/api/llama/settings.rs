//! The settings that `/completion` and `/props` report.

use serde_json::{Value, json};
use tallow::{Model, Request};

/// llama-server's `generation_settings`: a request's settings, once the flags and the model have filled in the rest.
pub fn generation_settings(mut request: Request, model: &Model) -> Value {
    model.fill_in(&mut request);
    if request.ignore_eos {
        request.sampling.logit_bias.extend(model.tokenizer().ends().iter().map(|&end| (end, f32::NEG_INFINITY)));
    }
    let sampling = &request.sampling;
    let or_minus_one = |count: Option<usize>| count.and_then(|count| i64::try_from(count).ok()).unwrap_or(-1);
    let max_tokens = or_minus_one(request.max_tokens);
    let biases =
        Vec::from_iter(sampling.logit_bias.iter().map(|(token, bias)| json!({ "token": token, "bias": bias })));
    json!({
        "seed": sampling.seed.map_or(Value::from(-1), Value::from),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_last_n": or_minus_one(sampling.repeat_last_n),
        "repeat_penalty": sampling.repeat_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "typical_p": sampling.typical_p,
        "top_n_sigma": sampling.top_n_sigma,
        "xtc_probability": sampling.xtc_probability,
        "xtc_threshold": sampling.xtc_threshold,
        "dry_multiplier": sampling.dry_multiplier,
        "dry_base": sampling.dry_base,
        "dry_allowed_length": sampling.dry_allowed_length,
        "dry_penalty_last_n": or_minus_one(sampling.dry_penalty_last_n),
        "dry_sequence_breakers": sampling.dry_sequence_breakers,
        "logit_bias": biases,
        "n_keep": or_minus_one(Some(request.keep)),
        "post_sampling_probs": request.logprobs_after_sampling,
        "stop": request.stop,
        "max_tokens": max_tokens,
        "n_predict": max_tokens,
        "ignore_eos": request.ignore_eos,
        "n_probs": request.logprobs.unwrap_or(0),
    })
}
