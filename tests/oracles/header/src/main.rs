//! Writes `FILE.json` beside each GGUF file that it is given, with the header as gguf-rs reads it.

use serde_json::json;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for file in std::env::args().skip(1) {
        let model = gguf_rs::get_gguf_container_array_size(&file, u64::MAX)?.decode()?;
        let tensors = model.tensors().iter().map(|one| json!([one.name, one.shape, model.data_offset() + one.offset]));
        let header = json!({"settings": model.metadata(), "tensors": Vec::from_iter(tensors)});
        std::fs::write(format!("{file}.json"), header.to_string())?;
    }
    Ok(())
}
