//! Samples with a rule of its own, which bans the letter e: `cargo run --release --example custom_sampler [MODEL]`.

use tallow::{LogitsProcessor, Message, Model, Options, Request};

fn main() -> tallow::Result<()> {
    run(&std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into())).map(drop)
}

pub(crate) fn run(model: &str) -> tallow::Result<String> {
    let model = Model::load(model, Options::default())?;
    // Every stream of a step waits for the processor, so the slow part is done beforehand.
    let tokenizer = model.tokenizer();
    let has_e = |id: u32| tokenizer.token_bytes(id).is_some_and(|bytes| bytes.contains(&b'e') || bytes.contains(&b'E'));
    let banned =
        Vec::from_iter((0..model.info().vocabulary as u32).filter(|&id| has_e(id) && Some(id) != tokenizer.eos()));

    let mut request = Request::chat([Message::user("Tell a short story about a cat.")]);
    request.max_tokens = Some(80);
    request.sampling.seed = Some(1);
    request.logits_processor = Some(LogitsProcessor::new(move |_, logits| {
        for &id in &banned {
            logits[id as usize] = f32::NEG_INFINITY;
        }
    }));
    let story = model.generate(request)?.text()?;
    println!("{story}");
    Ok(story)
}
