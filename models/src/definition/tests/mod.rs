mod bad_files;
pub(crate) mod sample;

use std::fmt::Debug;
use std::fs;

use serde_json::json;
use tallow_kernels::formats::Format;

use super::*;
use crate::graph::Op;
use sample::{Sample, read, value_at};

#[track_caller]
fn assert_fails(result: Result<impl Debug>, words: &str) {
    let message = result.expect_err(words).to_string();
    assert!(message.contains(words), "{words:?} is not in {message:?}");
}

/// Every other tensor, from the first or the second.
fn half(sample: &Sample, which: usize) -> Sample {
    Sample { tensors: sample.tensors.clone().into_iter().skip(which).step_by(2).collect(), ..sample.clone() }
}

#[test]
fn gguf_shards_make_one_model() {
    let whole = Sample::gguf();
    let shard = |index| half(&whole, index).with(json!({"split.no": index, "split.count": 2})).bytes();
    let written = whole.write();
    let first = written.put("s-00001-of-00002.gguf", shard(0));
    assert_fails(read(&first, None), "s-00002-of-00002.gguf is missing");
    written.put("s-00002-of-00002.gguf", shard(0));
    assert_fails(read(&first, None), "it is not shard 2 of 2");
    assert_fails(read(&written.put("s-00002-of-00002.gguf", shard(1)), None), "Give s-00001-of-00002.gguf");
    assert_fails(read(&written.put("renamed.gguf", shard(0)), None), "NAME-00001-of-00002.gguf");

    let joined = read(&first, None).unwrap();
    assert_eq!(joined.name, "s");
    assert_eq!(joined.fingerprint().unwrap(), written.read().unwrap().fingerprint().unwrap());
}

#[test]
fn safetensors_shards_make_one_model() {
    let whole = Sample::folder();
    let written = Sample::folder().write();
    fs::remove_file(&written.weights).unwrap();
    assert_fails(written.read(), "has no weights");
    let index = |second| json!({"weight_map": {"x": "1.safetensors", "y": second}}).to_string();
    written.put("1.safetensors", half(&whole, 0).bytes());
    written.put("model.safetensors.index.json", index("../2.safetensors"));
    assert_fails(written.read(), "is not a file beside it");
    written.put("model.safetensors.index.json", index("2.safetensors"));
    assert_fails(written.read(), "2.safetensors is missing");
    written.put("2.safetensors", whole.bytes());
    assert_fails(written.read(), "appears twice");
    written.put("2.safetensors", half(&whole, 1).bytes());
    assert_eq!(written.read().unwrap().fingerprint().unwrap(), whole.read().unwrap().fingerprint().unwrap());
}

#[test]
fn json_with_a_bom_and_crlf_reads_the_same() {
    let sample = Sample::folder();
    let written = Sample::folder().write();
    written.put("config.json", format!("\u{feff}{:#}", sample.settings).replace('\n', "\r\n"));
    assert_eq!(written.read().unwrap().text.graph, sample.read().unwrap().text.graph);
    assert_eq!(crate::source::read_text(&written.put("text", "\u{feff}a\r\nb\r")).unwrap(), "a\nb\r");
}

#[test]
fn sampling_defaults_come_from_either_kind_of_file() {
    let expected =
        Generation { temperature: Some(0.5), top_k: Some(20), repeat_penalty: Some(2.0), ..Default::default() };
    let keys =
        json!({"general.sampling.temp": 0.5, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 2.0});
    assert_eq!(Sample::gguf().with(keys).read().unwrap().generation, expected);
    let written = Sample::folder().write();
    written
        .put("generation_config.json", r#"{"temperature": 0.5, "top_k": 20, "repetition_penalty": 2, "top_p": null}"#);
    assert_eq!(written.read().unwrap().generation, expected);
    written.put("generation_config.json", r#"{"temperature": 0.5, "do_sample": false}"#);
    assert_eq!(written.read().unwrap().generation.temperature, Some(0.0));
}

#[test]
fn every_spelling_of_linear_scaling_gives_the_same_frequencies() {
    for sample in [
        Sample::gguf().with(json!({"llama.rope.scale_linear": 2.0})),
        Sample::gguf().with(json!({"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 2.0})),
        Sample::folder().with(json!({"rope_scaling": {"type": "linear", "factor": 2}})),
        Sample::folder().with(json!({"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 1e4}})),
    ] {
        assert_eq!(
            sample.read().unwrap().text.graph.cache.layers(crate::graph::Pool::Full).rope.frequencies,
            [0.5, 0.05, 0.005, 0.0005]
        );
    }
}

#[test]
fn only_the_tail_of_the_last_layer_works_on_selected_rows() {
    let graph = Sample::gguf().read().unwrap().text.graph;
    let first = graph.first_selected();
    assert!(matches!(graph.nodes[first - 1].op, Op::Attention { layer: 1, .. }));
    for node in graph.nodes[first..].iter().filter(|node| !matches!(node.op, Op::Select { .. })) {
        assert!(node.op.inputs().iter().all(|input| input.0 >= first), "{node:?}");
    }
}

#[test]
fn quant_defaults_to_q8_0_for_safetensors_and_to_the_files_own_for_gguf() {
    let table = |sample: Sample, quant| read(&sample.write().model, quant).unwrap().text.graph.weights[0].format;
    assert_eq!(table(Sample::folder(), None), Format::Q8_0);
    assert_eq!(table(Sample::gguf(), None), Format::F32);
    assert_eq!(table(Sample::gguf(), Some(Quant::BF16)), Format::BF16);
    assert_eq!(table(Sample::sized(false, 1, 40, 64), None), Format::F16);
}

/// The expected values are those in llama-quantize's files of SmolLM2-135M, which has 30 layers and rows of 576.
#[test]
fn q4_k_m_is_llama_cpps_mix() {
    let graph = read(&Sample::sized(true, 30, 96, 256).write().model, Some(Quant::Q4_K_M)).unwrap().text.graph;
    let format = |name: &str| graph.weights.iter().find(|weight| weight.name == name).unwrap().format;
    assert_eq!([format("token_embd.weight"), format("output_norm.weight")], [Format::Q8_0, Format::F32]);
    for layer in 0..30 {
        let expected = match [0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29].contains(&layer) {
            true => [Format::Q5_0, Format::Q8_0, Format::Q6_K],
            false => [Format::Q5_0, Format::Q5_0, Format::Q4_K],
        };
        assert_eq!(
            ["attn_q", "attn_v", "ffn_down"].map(|name| format(&format!("blk.{layer}.{name}.weight"))),
            expected
        );
    }
}

#[test]
fn rows_are_appended_in_the_weights_format() {
    let written = Sample::sized(false, 1, 64, 1024).write();
    for (quant, tolerance) in [(Quant::F32, 0.0), (Quant::F16, 0.0), (Quant::Q8_0, 0.03)] {
        let definition = read(&written.model, Some(quant)).unwrap();
        let weight = definition.text.graph.weights.iter().find(|weight| weight.rows == 1024).unwrap();
        let mut bytes = vec![7];
        let mut values = vec![0.0; 1000 * 64];
        definition.text.read_rows(weight, 5..1005, &mut bytes).unwrap();
        weight.format.dequantize(&bytes[1..], &mut values);
        assert!(values.iter().zip(5 * 64..).all(|(value, index)| (value - value_at(index)).abs() <= tolerance));
    }
}

#[test]
fn the_fingerprint_follows_the_model_and_not_its_path() {
    let of = |sample: Sample| sample.read().unwrap().fingerprint().unwrap();
    let written = Sample::gguf().write();
    let plain = of(Sample::gguf());
    assert_eq!(plain, of(Sample::gguf().with(json!({"general.name": "another"}))));

    let mut bytes = Sample::gguf().bytes();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    for other in [
        read(&written.put("tuned.gguf", bytes), None).unwrap().fingerprint().unwrap(),
        read(&written.model, Some(Quant::Q8_0)).unwrap().fingerprint().unwrap(),
        of(Sample::gguf().with(json!({"llama.rope.freq_base": 10001.0}))),
        of(Sample::gguf().with(json!({"llama.attention.sliding_window": 16}))),
        of(Sample::gguf().with(json!({"llama.attention.layer_norm_rms_epsilon": 1e-6}))),
    ] {
        assert_ne!(plain, other);
    }
}

/// Saved slots hold it, so this value is a stored format: it may never change.
#[test]
fn the_fingerprint_is_stable() {
    let fingerprint = Sample::gguf().read().unwrap().fingerprint().unwrap();
    assert_eq!(u64::from_be_bytes(*fingerprint.first_chunk().unwrap()), 3_618_468_467_038_875_930);
}

#[test]
fn weights_overwritten_since_the_load_have_no_fingerprint() {
    let written = Sample::gguf().write();
    let definition = written.read().unwrap();
    fs::write(&written.weights, Sample::sized(true, 3, 32, 64).bytes()).unwrap();
    assert_fails(definition.fingerprint(), "changed after the model was loaded");
}

#[test]
#[ignore = "needs the files in TALLOW_TEST_CONVERTED, and what tests/oracles/header wrote beside them"]
fn headers_read_as_gguf_rs_reads_them() {
    use crate::source::Value;

    let folder = std::path::PathBuf::from(std::env::var_os("TALLOW_TEST_CONVERTED").expect("TALLOW_TEST_CONVERTED"));
    let files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files = Vec::from_iter(files.filter(|file| file.extension().is_some_and(|kind| kind == "gguf")));
    assert!(files.len() > 10);
    for file in files {
        let source = Source::open(&file).unwrap();
        let listing = file.with_extension("gguf.json");
        let theirs = crate::source::Metadata::read_json(&listing).unwrap().section("settings");
        let json: serde_json::Value = crate::source::read_json(&listing).unwrap();
        let ours = source.gguf().unwrap().clone().into_settings();
        assert_eq!(ours.len(), theirs.keys().count());
        for (key, ours) in ours {
            let flags: Option<Vec<bool>> = serde_json::from_value(json["settings"][&key].clone()).ok();
            match (&ours, flags) {
                (Value::Float(ours), _) => assert_eq!(theirs.get(&key).unwrap(), Some(*ours as f32), "{key}"),
                (_, Some(flags)) => assert_eq!(ours, flags.into_iter().map(usize::from).collect(), "{key}"),
                _ => assert_eq!(Some(&ours), theirs.value(&key), "{key}"),
            }
        }
        let tensors = source.tensors().unwrap();
        let theirs = json["tensors"].as_array().unwrap();
        assert_eq!(tensors.names().count(), theirs.len());
        for theirs in theirs {
            let ours = tensors.get(theirs[0].as_str().unwrap()).unwrap();
            assert_eq!(json!([theirs[0], Vec::from_iter(ours.shape.iter().rev()), ours.pieces[0].offset]), *theirs);
        }
    }
}

/// The order is that in which llama.cpp's converter joins them.
#[test]
fn fused_projections_of_linear_attention_are_read_as_their_parts() {
    let sample = Sample::gguf().with(json!({"llama.ssm.inner_size": 2}));
    let sample = sample.with_tensor("blk.0.attn_qkv_gate.weight", &[7, 32], 0);
    let written = sample.with_tensor("blk.0.ssm_beta_alpha.weight", &[6, 32], 0).write();
    let tensors = Source::open(&written.model).unwrap().tensors().unwrap();
    for (name, rows) in [("attn_qkv", 0..5), ("attn_gate", 5..7), ("ssm_beta", 0..3), ("ssm_alpha", 3..6)] {
        let part = tensors.get(&format!("blk.0.{name}.weight")).unwrap();
        assert_eq!(part.shape, [rows.len(), 32]);
        let expected = Vec::from_iter((rows.start * 32..rows.end * 32).map(value_at));
        assert_eq!(part.values(0..expected.len()).unwrap(), expected, "{name}");
    }
}
