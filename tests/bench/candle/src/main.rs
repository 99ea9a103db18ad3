//! Stock candle-transformers on a llama GGUF: `candle-baseline FILE PROMPT_TOKENS GENERATED_TOKENS` prints the tokens a
//! second of prefill and of decode.

use std::time::Instant;

use candle_core::quantized::gguf_file::Content;
use candle_core::{D, Device, Tensor};
use candle_transformers::models::quantized_llama::ModelWeights;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, path, prompt, generated] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: candle-baseline FILE PROMPT_TOKENS GENERATED_TOKENS".into());
    };
    let (prompt, generated): (usize, usize) = (prompt.parse()?, generated.parse()?);
    let device = Device::cuda_if_available(0)?;
    let mut file = std::fs::File::open(path)?;
    let mut model = ModelWeights::from_gguf(Content::read(&mut file)?, &mut file, &device)?;
    let mut step = |tokens: &[u32], position| -> candle_core::Result<u32> {
        let logits = model.forward(&Tensor::new(tokens, &device)?.unsqueeze(0)?, position)?;
        logits.squeeze(0)?.argmax(D::Minus1)?.to_scalar()
    };
    step(&[1], 0)?;
    let start = Instant::now();
    let mut token = step(&Vec::from_iter((0..prompt as u32).map(|index| 100 + index * 7 % 200)), 0)?;
    let prefill = start.elapsed();
    let start = Instant::now();
    for position in prompt..prompt + generated {
        token = step(&[token], position)?;
    }
    println!("{} {}", prompt as f64 / prefill.as_secs_f64(), generated as f64 / start.elapsed().as_secs_f64());
    Ok(())
}
