//! Streams two answers at once from async tasks, which the engine batches: `cargo run --release --example async_stream [MODEL]`.

use futures_util::StreamExt;
use tallow::{Event, Message, Model, Options, Request};

#[tokio::main]
async fn main() -> tallow::Result<()> {
    run(&std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into())).await.map(drop)
}

pub(crate) async fn run(model: &str) -> tallow::Result<[String; 2]> {
    let model = Model::load_async(model, Options::default()).await?;
    let (first, second) = tokio::try_join!(ask(&model, "Why is the sky blue?"), ask(&model, "Name three rivers."))?;
    Ok([first, second])
}

async fn ask(model: &Model, question: &str) -> tallow::Result<String> {
    let mut request = Request::chat([Message::user(question)]);
    request.max_tokens = Some(60);
    request.report_prefill = true;
    let mut stream = model.generate(request)?;
    let mut answer = String::new();
    // A stream is an iterator too, whose `next` would block. So the async one is named in full.
    while let Some(event) = StreamExt::next(&mut stream).await {
        match event? {
            Event::Prefill(prefill) => println!("{question} Read {} of {} tokens.", prefill.done, prefill.total),
            Event::Token(token) => answer += &token.text,
            Event::Done(summary) => println!("{question} {answer} ({:?})", summary.finish),
            _ => {}
        }
    }
    Ok(answer)
}
