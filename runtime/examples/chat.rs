//! Loads a model and streams its answer: `cargo run --release --example chat`.

use tallow::{Message, Model, Options, Request};

fn main() -> tallow::Result<()> {
    let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct", Options::default())?;
    for event in model.generate(Request::chat([Message::user("Why is the sky blue?")]))? {
        print!("{}", event?.text());
    }
    println!();
    Ok(())
}
