use std::fs;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;

use super::assert_fails;
use super::sample::{Sample, long, read, string};
use crate::Error;

#[test]
fn a_foreign_file_is_called_what_it_is() {
    let gguf = Sample::gguf().write();
    let folder = Sample::folder().write();
    for (bytes, words) in [
        (&b""[..], "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "is a web page"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch checkpoint"),
        (b"tjgg\x03\0\0\0", "old GGML format"),
    ] {
        for written in [&gguf, &folder] {
            fs::write(&written.weights, bytes).unwrap();
            assert_fails(written.read(), words);
        }
    }
    assert_fails(read(&gguf.put("notes.txt", "some notes"), None), "notes.txt is not a GGUF file");
    assert_fails(read(&gguf.put("v.gguf", b"GGUF\x01\0\0\0"), None), "GGUF version 1");
    assert_fails(read(&gguf.put("v.gguf", b"GGUF\0\0\0\x03"), None), "big-endian");
    assert_fails(read(gguf.folder.path(), None), "Give a GGUF file in it");
    assert_fails(read(&Sample::folder().write().weights, None), "give the folder");
    folder.put("config.json", "<html>");
    assert_fails(folder.read(), "config.json is a web page");
}

#[test]
fn a_file_cut_anywhere_says_so() {
    for sample in [Sample::gguf(), Sample::folder()] {
        let written = sample.write();
        let bytes = sample.bytes();
        for len in (9..3000).step_by(7).chain([bytes.len() / 2, bytes.len() - 1]) {
            fs::write(&written.weights, &bytes[..len]).unwrap();
            assert_fails(written.read(), "is cut short");
        }
    }
}

#[test]
fn a_file_that_shrinks_after_it_was_opened_is_an_error() {
    let written = Sample::gguf().write();
    let definition = written.read().unwrap();
    fs::write(&written.weights, "").unwrap();
    assert_fails(definition.text.read_rows(&definition.text.graph.weights[0], 0..1, &mut Vec::new()), "is cut short");
}

#[test]
fn absurd_counts_are_refused_before_they_are_allocated() {
    let written = Sample::gguf().write();
    let start = |tensors, settings| [&b"GGUF\x03\0\0\0"[..], &long(tensors), &long(settings)].concat();
    let key = string("key");
    let list = 9u32.to_le_bytes();
    let huge = long(usize::MAX);
    let nested = [&list[..], &long(1)].concat().repeat(100_000);
    for (bytes, words) in [
        (start(1 << 60, 0), "claims 1,152,921,504,606,846,976 tensors"),
        (start(0, 1 << 40), "settings"),
        ([&start(0, 1), &huge[..]].concat(), "bytes in a string"),
        ([&start(0, 1)[..], &key, &list, &[0; 4], &huge].concat(), "items in a list"),
        ([&start(0, 1)[..], &key, &list, &nested].concat(), "nest without end"),
        ([&start(1, 0)[..], &key, &huge].concat(), "axes"),
    ] {
        assert_fails(read(&written.put("absurd.gguf", bytes), None), words);
    }
}

#[test]
fn settings_that_cannot_run_are_named() {
    for (change, words) in [
        (json!({"general.architecture": "mamba"}), "the architecture \"mamba\", which Tallow does not support"),
        (json!({"general.architecture": "clip"}), "vision projector"),
        (json!({"general.alignment": 0}), "general.alignment is 0"),
        (json!({"llama.attention.head_count": 0}), "llama.attention.head_count cannot be 0"),
        (json!({"llama.attention.head_count": -1}), "head_count is not an unsigned integer"),
        (json!({"llama.attention.head_count_kv": 3}), "4 heads cannot share 3"),
        (json!({"llama.attention.key_length": 1 << 20}), "heads of 1048576"),
        (json!({"llama.attention.layer_norm_rms_epsilon": null}), "has no llama.attention.layer_norm_rms_epsilon"),
        (json!({"llama.block_count": 1 << 10}), "blk.2.attn_norm.weight is missing"),
        (json!({"llama.block_count": 1}), "tensor \"blk.1.attn_k.weight\""),
        (json!({"llama.context_length": 0}), "context_length cannot be 0"),
        (json!({"llama.expert_count": 8}), "mixture of experts"),
        (json!({"llama.rope.dimension_count": 10}), "cannot turn 10 elements of a head of 8"),
        (json!({"llama.rope.freq_base": 0.0}), "freq_base cannot be 0"),
        (json!({"llama.rope.scaling.type": "longrope"}), "RoPE scaling of type \"longrope\""),
    ] {
        assert_fails(Sample::gguf().with(change).read(), words);
    }
    for (change, words) in [
        (json!({"model_type": "qwen2"}), "q_proj.bias is missing"),
        (json!({"attention_bias": true}), "q_proj.bias is missing"),
        (json!({"mlp_bias": true}), "gate_proj.bias is missing"),
        (json!({"tie_word_embeddings": false}), "lm_head.weight is missing"),
        (json!({"hidden_act": "gelu"}), "the activation \"gelu\""),
        (json!({"hidden_size": "32"}), "hidden_size is not an unsigned integer"),
        (json!({"vocab_size": 4}), "has shape [3, 32], but its settings call for [4, 32]"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"quantization_config": {"quant_method": "awq"}}), "quantized safetensors"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}}), "RoPE scaling of type \"dynamic\""),
        (json!({"rope_scaling": {"factor": 2.0}}), "no rope_scaling.rope_type"),
        (json!({"rope_parameters": {"rope_type": "llama3"}}), "has no rope_parameters.factor"),
    ] {
        assert_fails(Sample::folder().with(change).read(), words);
    }
}

#[test]
fn tensors_that_cannot_run_are_named() {
    let up = "blk.1.ffn_up.weight";
    for (sample, words) in [
        (Sample::gguf().without_tensor(up), "tensor blk.1.ffn_up.weight is missing"),
        (Sample::gguf().with_tensor(up, &[32, 64], 0), "has shape [32, 64], but its settings call for [64, 32]"),
        (Sample::gguf().with_tensor(up, &[64, 32], 34), "tensor type TQ1_0 (in \"blk.1.ffn_up.weight\")"),
        (Sample::gguf().with_tensor(up, &[64, 32], 999), "tensor type 999"),
        (Sample::gguf().with_tensor(up, &[64, 32], 12), "rows of 32, not whole Q4_K blocks"),
        (Sample::gguf().with_tensor("blk.0.attn_q_norm.weight", &[8], 0), "\"blk.0.attn_q_norm.weight\""),
        (Sample { tensors: Default::default(), ..Sample::gguf() }, "has no weights"),
        (Sample::folder().with_tensor("model.norm.weight", &[32], 26), "tensor type I32"),
    ] {
        assert_fails(sample.read(), words);
    }
}

#[test]
fn a_weight_that_is_not_a_number_is_not_quantized_into_one() {
    let sample = Sample::folder().with(json!({"tie_word_embeddings": false}));
    let sample = sample.with_tensor("lm_head.weight", &[3, 32], 0);
    let written = sample.write();
    let mut bytes = sample.bytes();
    let first = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    bytes[first..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
    fs::write(&written.weights, bytes).unwrap();
    let definition = written.read().unwrap();
    let weight = definition.text.graph.weights.iter().find(|weight| weight.name == "lm_head.weight").unwrap();
    assert_fails(definition.text.read_rows(weight, 0..3, &mut Vec::new()), "lm_head.weight holds NaN");
}

/// Whatever is accepted must then be readable to the last row.
#[test]
fn no_mutation_of_a_header_panics() {
    let mut random = StdRng::seed_from_u64(2);
    let gguf = Sample::gguf().write();
    let folder = Sample::folder().write();
    let config = folder.folder.path().join("config.json");
    for (written, file, header_len) in
        [(&gguf, &gguf.weights, 1600), (&folder, &folder.weights, 2100), (&folder, &config, 250)]
    {
        let sound = fs::read(file).unwrap();
        let mut refused = 0;
        let rounds = 1500 * std::env::var("TALLOW_TEST_FUZZ").map_or(1, |factor| factor.parse().unwrap());
        for _ in 0..rounds {
            let mut bytes = sound.clone();
            for _ in 0..random.random_range(1..3) {
                let at = random.random_range(0..header_len.min(bytes.len() - 8));
                match random.random_range(0..6) {
                    0 => bytes[at] ^= 1 << random.random_range(0..8),
                    1 => bytes[at] = 0,
                    2 => bytes[at..at + 8].copy_from_slice(&(u64::MAX >> random.random_range(0..64)).to_le_bytes()),
                    3 => bytes[at] = random.random_range(b'0'..=b'9'),
                    4 => drop(bytes.splice(at..at, *b"999999999")),
                    _ => drop(bytes.remove(at)),
                }
            }
            fs::write(file, bytes).unwrap();
            match written.read() {
                Ok(definition) => drop(definition.fingerprint().unwrap()),
                Err(Error::Corrupt(message) | Error::Unsupported(message)) => {
                    assert!(
                        message.contains(&*written.model.to_string_lossy()) && !message.contains('\n'),
                        "{message}"
                    );
                    refused += 1;
                }
                Err(other) => panic!("{other}"),
            }
        }
        assert!((rounds / 2..rounds).contains(&refused), "{refused} of the changes to {file:?} were refused");
        fs::write(file, sound).unwrap();
    }
}
