//! `random-model 8b|30b-a3b LAYERS OUT.gguf` writes a Q4_K_M file with random weights and the shape of that Qwen3, for
//! benchmarks on a machine that cannot download.

use tallow_tests::shapes::{QWEN3_8B, QWEN3_30B_A3B, Qwen3};

const USAGE: &str = "usage: random-model 8b|30b-a3b LAYERS OUT.gguf";

fn main() {
    let [name, layers, path] = Vec::from_iter(std::env::args().skip(1)).try_into().expect(USAGE);
    let shape = match name.as_str() {
        "8b" => QWEN3_8B,
        "30b-a3b" => QWEN3_30B_A3B,
        _ => panic!("{USAGE}"),
    };
    Qwen3 { layers: layers.parse().expect(USAGE), ..shape }.write(path.as_ref());
}
