//! Samples rollouts as reinforcement learning does, and scores each again: `cargo run --release --example rollouts [MODEL]`.
//!
//! The rollouts are decoded together, a token at a time, and each is scored alone in one prefill. Their logprobs are the
//! same to the bit, so the ratio of the two policies is exactly 1 until the weights change.

use tallow::{Event, Message, Model, Options, Request, Stream};

const ROLLOUTS: usize = 4;

fn main() -> tallow::Result<()> {
    run(&std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into()))
}

#[derive(Debug, Default, PartialEq)]
struct Rollout {
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
}

pub(crate) fn run(model: &str) -> tallow::Result<()> {
    let model = Model::load(model, Options::default())?;
    let mut request = Request::chat([Message::user("Write a line about the sea.")]);
    request.sampling.temperature = Some(1.0);
    request.sampling.seed = Some(1);
    request.max_tokens = Some(32);
    request.logprobs = Some(0);

    for stream in model.generate_choices(request, ROLLOUTS)? {
        let prompt = stream.prompt().to_vec();
        let sampled = read(stream)?;
        let scored = score(&model, &prompt, &sampled.tokens)?;
        assert_eq!(sampled, scored);
        let total: f32 = sampled.logprobs.iter().sum();
        println!("{total:>9.3} both times: {:?}", model.tokenizer().detokenize(&sampled.tokens)?);
    }
    Ok(())
}

fn score(model: &Model, prompt: &[u32], answer: &[u32]) -> tallow::Result<Rollout> {
    let mut request = Request::tokens([prompt, answer].concat());
    request.score_from = Some(prompt.len());
    request.max_tokens = Some(0);
    // The cache would change no bit. It is off to show that all is computed again.
    request.cache_prompt = false;
    read(model.generate(request)?)
}

fn read(stream: Stream) -> tallow::Result<Rollout> {
    let mut rollout = Rollout::default();
    for event in stream {
        if let Event::Token(token) | Event::Scored(token) = event? {
            rollout.tokens.push(token.id);
            rollout.logprobs.extend(token.logprob);
        }
    }
    Ok(rollout)
}
