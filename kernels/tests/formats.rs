//! The block formats against the `gguf` Python package. `tests/oracles/block_formats.py` writes the expected values.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;
use tallow_kernels::formats::{Format, quantize};

fn unhex(text: &Value) -> Vec<u8> {
    let text = text.as_str().unwrap();
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect()
}

#[test]
fn every_format_decodes_as_the_gguf_package_does() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("formats.json")).unwrap();
    for format in Format::all() {
        let case = cases.iter().find(|case| case["format"] == format.to_string()).expect("a case for each format");
        assert_eq!(case["id"], format.gguf_id(), "{format}");
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&unhex(&case["values"]));
        let mut decoded = vec![f32::NAN; expected.len()];
        format.dequantize(&unhex(&case["blocks"]), &mut decoded);
        assert_eq!(decoded, expected, "{format}");
    }
}

#[test]
fn quantizing_loses_no_more_than_the_bits_explain() {
    let mut random = StdRng::seed_from_u64(1);
    // The last blocks are zeros, as the rows that pad a vocabulary are.
    let values: Vec<f32> = (0..4096).map(|_| random.random_range(-1.0..1.0)).chain([0.0; 256]).collect();
    use Format::*;
    let bits = [(F16, 11), (BF16, 8), (Q8_0, 8), (Q6_K, 6), (Q5_K, 5), (Q5_1, 5), (Q5_0, 5), (Q4_K, 4), (Q4_0, 4)];
    for (format, bits) in bits {
        let mut bytes = Vec::new();
        let mut decoded = vec![f32::NAN; values.len()];
        quantize(format, &values, &mut bytes).unwrap();
        format.dequantize(&bytes, &mut decoded);
        let squares: f32 = values.iter().zip(&decoded).map(|(value, decoded)| (value - decoded).powi(2)).sum();
        // Rounding to even steps leaves an error of step / √12.
        let ideal = 2.0 / (1 << bits) as f32 / 12f32.sqrt();
        assert!((squares / 4096.0).sqrt() < 1.25 * ideal, "{format}: {} of {ideal}", (squares / 4096.0).sqrt());
        assert_eq!(decoded[4096..], [0.0; 256], "{format}");
    }
}
