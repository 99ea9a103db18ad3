//! `random-model SHAPE LAYERS OUT.gguf` writes a Q4_K_M file with random weights and the shape of a Qwen3, for
//! benchmarks on a machine that cannot download.

use tallow_tests::shapes::{QWEN3_8B, QWEN3_30B_A3B, Qwen3, TINY_QWEN3, TINY_QWEN3_MOE};

const USAGE: &str = "usage: random-model 8b|30b-a3b|tiny|tiny-moe LAYERS OUT.gguf";

fn main() {
    let [name, layers, path] = Vec::from_iter(std::env::args().skip(1)).try_into().expect(USAGE);
    let shape = match name.as_str() {
        "8b" => QWEN3_8B,
        "30b-a3b" => QWEN3_30B_A3B,
        "tiny" => TINY_QWEN3,
        "tiny-moe" => TINY_QWEN3_MOE,
        _ => panic!("{USAGE}"),
    };
    Qwen3 { layers: layers.parse().expect(USAGE), ..shape }.write(path.as_ref());
}
