//! Ranks texts by their likeness to a query: `cargo run --release --example embeddings [MODEL]`.

use tallow::{Inputs, Model, Options};

const QUERY: &str = "How do I bake bread?";
const TEXTS: [&str; 3] =
    ["The train leaves at noon.", "Knead the dough and let it rise.", "Rust has no garbage collector."];

fn main() -> tallow::Result<()> {
    run(&std::env::args().nth(1).unwrap_or("sentence-transformers/all-MiniLM-L6-v2".into())).map(drop)
}

/// Returns each text's cosine to the query.
pub(crate) fn run(model: &str) -> tallow::Result<Vec<f32>> {
    let model = Model::load(model, Options::default())?;
    let inputs = Inputs::new([QUERY].into_iter().chain(TEXTS));
    let mut vectors = model.embed(inputs)?.collect::<tallow::Result<Vec<_>>>()?;
    let query = vectors.remove(0);
    // The vectors have a length of 1, so their dot product is their cosine.
    let cosine = |vector: &Vec<f32>| vector.iter().zip(&query).map(|(a, b)| a * b).sum::<f32>();
    let cosines = Vec::from_iter(vectors.iter().map(cosine));

    let mut ranked = Vec::from_iter(cosines.iter().zip(TEXTS));
    ranked.sort_by(|a, b| b.0.total_cmp(a.0));
    for (cosine, text) in ranked {
        println!("{cosine:.3} {text}");
    }
    Ok(cosines)
}
