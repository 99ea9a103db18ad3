//! What the end-to-end tests share: the binary under test, a client for it, and models to run.

pub mod command;
pub mod fixtures;
pub mod gguf;
pub mod heads;
pub mod hub;
pub mod library;
pub mod retrieval;
pub mod server;
pub mod shapes;

use serde_json::{Map, Value};

/// The small chat model on the hub. A test that downloads it, or any other, is marked `#[ignore = "needs …"]`.
pub const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// [`SMOL`], or the folder that `TALLOW_TEST_SMOLLM2` names. That may hold rounded weights, so it serves the tests of
/// a real tokenizer, template and answer, and not those of logprobs. Nor does it settle near ties the same way: llama.cpp
/// names the capital of Japan from it by a wide margin, but that of France only just.
pub fn smol_or_copy() -> String {
    std::env::var("TALLOW_TEST_SMOLLM2").unwrap_or_else(|_| SMOL.to_owned())
}

/// A JSON object with the fields of `extra` put in.
pub fn with(object: &Value, extra: Value) -> Value {
    let mut fields = object.as_object().unwrap().clone();
    fields.extend(serde_json::from_value::<Map<_, _>>(extra).unwrap());
    Value::Object(fields)
}

/// The items of a JSON array.
#[track_caller]
pub fn items(array: &Value) -> &[Value] {
    array.as_array().unwrap_or_else(|| panic!("{array} is no array"))
}

/// The strings that `values` have at a JSON pointer, end to end.
pub fn joined(values: &[Value], pointer: &str) -> String {
    values.iter().filter_map(|value| value.pointer(pointer)?.as_str()).collect()
}
