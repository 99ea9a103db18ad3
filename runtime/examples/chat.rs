//! Loads a model and streams its answer: `cargo run --release --example chat [MODEL]`.

use tallow::{Message, Model, Options, Request};

fn main() -> tallow::Result<()> {
    run(&std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into()))
}

pub(crate) fn run(model: &str) -> tallow::Result<()> {
    let model = Model::load(model, Options::default())?;
    let mut request = Request::chat([Message::user("Why is the sky blue?")]);
    request.max_tokens = Some(200);
    for event in model.generate(request)? {
        print!("{}", event?.text());
    }
    println!();
    Ok(())
}
