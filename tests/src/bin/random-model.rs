//! `random-model OUT.gguf` writes a Q8_0 llama of 0.5B random weights, with the heads of an 8B one, for benchmarks on a
//! machine that cannot download.

use candle_core::quantized::GgmlDType;
use tallow_tests::fixtures::Recipe;

fn main() {
    let mut recipe = Recipe::of("llama3");
    let path = std::env::args_os().nth(1).expect("usage: random-model OUT.gguf");
    recipe.resize([(128, 4096), (96, 8192), (32, 1024)]);
    let sizes = serde_json::json!({
        "hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 4, "num_attention_heads": 32,
        "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 16384,
        "rope_parameters": { "rope_theta": 500000.0 },
    });
    recipe.config = tallow_tests::with(&recipe.config, sizes);
    tallow_tests::gguf::write_as(&recipe, path.as_ref(), GgmlDType::Q8_0);
}
