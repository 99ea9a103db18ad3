//! A tiny model as an F32 GGUF file, laid out as llama.cpp's converter would and written by Candle.

use std::collections::BTreeMap;
use std::f64::consts::TAU;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};
use serde_json::Value as Json;

use crate::fixtures::{self, Recipe, TEMPLATE};

const RENAMED: [(&str, &str); 19] = [
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate.", "ffn_gate_inp."),
    ("mlp.experts.gate_proj", "ffn_gate_exps.weight"),
    ("mlp.experts.up_proj", "ffn_up_exps.weight"),
    ("mlp.experts.down_proj", "ffn_down_exps.weight"),
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// These come first for Gemma.
const GEMMA: [(&str, &str); 3] = [
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];

const GPT2: [(&str, &str); 10] = [
    ("transformer.wte", "token_embd"),
    ("transformer.wpe", "position_embd"),
    ("transformer.ln_f", "output_norm"),
    ("transformer.h", "blk"),
    ("ln_1", "attn_norm"),
    ("ln_2", "ffn_norm"),
    ("attn.c_attn", "attn_qkv"),
    ("attn.c_proj", "attn_output"),
    ("mlp.c_fc", "ffn_up"),
    ("mlp.c_proj", "ffn_down"),
];

const SIZES: [(&str, &str); 13] = [
    ("num_experts", "expert_count"),
    ("num_local_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("num_hidden_layers", "block_count"),
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("head_dim", "attention.value_length"),
    ("sliding_window", "attention.sliding_window"),
];

/// Writes the model to `path`.
pub fn write(recipe: &Recipe, path: &Path) {
    let config = &recipe.config;
    let rope = &recipe.config["rope_parameters"];
    let (architecture, rope, first) = match config["model_type"].as_str() {
        Some(qwen @ ("qwen2" | "qwen3")) => (qwen, rope, &[][..]),
        Some("qwen3_moe") => ("qwen3moe", rope, &[][..]),
        Some("gemma3_text") => ("gemma3", &rope["full_attention"], &GEMMA[..]),
        _ => ("llama", rope, &[][..]),
    };
    let float = |json: &Json| Value::F32(json.as_f64().unwrap() as f32);
    let mut own = vec![
        ("attention.layer_norm_rms_epsilon", float(&config["rms_norm_eps"])),
        ("rope.freq_base", float(&rope["rope_theta"])),
    ];
    own.extend(SIZES.iter().filter_map(|(from, to)| Some((*to, Value::U32(config[from].as_u64()? as u32)))));
    // Candle's own llama insists on this one.
    own.extend(config["head_dim"].as_u64().map(|width| ("rope.dimension_count", Value::U32(width as u32))));
    if let Some(kind @ ("linear" | "yarn")) = rope["rope_type"].as_str() {
        own.extend([("rope.scaling.type", text(kind)), ("rope.scaling.factor", float(&rope["factor"]))]);
        let original = rope["original_max_position_embeddings"].as_u64();
        own.extend(original.map(|window| ("rope.scaling.original_context_length", Value::U32(window as u32))));
    }
    let mut settings = vec![("general.architecture".to_owned(), text(architecture))];
    settings.extend(own.into_iter().map(|(key, value)| (format!("{architecture}.{key}"), value)));
    settings.extend(tokenizer().map(|(key, value)| (format!("tokenizer.{key}"), value)));

    let mut tensors = Vec::new();
    let head_width = || config["head_dim"].as_u64().unwrap() as usize;
    for (name, (shape, values)) in recipe.tensors() {
        let mut tensor = Tensor::from_vec(values, &shape[..], &Device::Cpu).unwrap();
        if architecture == "llama" && (name.contains("q_proj") || name.contains("k_proj")) {
            tensor = interleaved(&tensor, head_width());
        }
        if architecture == "gemma3" && name.ends_with("norm.weight") {
            tensor = (tensor + 1.0).unwrap();
        }
        let name = first.iter().fold(name, |name, (from, to)| name.replace(from, to));
        if name.ends_with("gate_up_proj") {
            let names = ["gate", "up"].map(|half| renamed(name.replace("gate_up", half)));
            tensors.extend(
                names.into_iter().zip(tensor.chunk(2, 1).unwrap().iter().map(|half| half.contiguous().unwrap())),
            );
        } else {
            tensors.push((renamed(name), tensor));
        }
    }
    if rope["rope_type"] == "llama3" {
        tensors.push(("rope_freqs.weight".into(), Tensor::new(divisors(rope, head_width()), &Device::Cpu).unwrap()));
    }

    save(path, &settings, &tensors);
}

/// Writes the tiny GPT-2 to `path`. The converter transposes its `Conv1D` matrices, and leaves Q, K and V fused.
pub fn write_gpt2(recipe: &Recipe, path: &Path) {
    let size = |key: &str| recipe.config[key].as_u64().unwrap() as u32;
    let epsilon = recipe.config["layer_norm_epsilon"].as_f64().unwrap() as f32;
    let own = [
        ("general.architecture", text("gpt2")),
        ("gpt2.block_count", Value::U32(size("n_layer"))),
        ("gpt2.context_length", Value::U32(size("n_positions"))),
        ("gpt2.embedding_length", Value::U32(size("n_embd"))),
        ("gpt2.feed_forward_length", Value::U32(4 * size("n_embd"))),
        ("gpt2.attention.head_count", Value::U32(size("n_head"))),
        ("gpt2.attention.layer_norm_epsilon", Value::F32(epsilon)),
    ];
    let mut settings = Vec::from(own.map(|(key, value)| (key.to_owned(), value)));
    settings.extend(tokenizer().map(|(key, value)| (format!("tokenizer.{key}"), value)));

    let mut tensors = Vec::new();
    for (name, (shape, values)) in recipe.tensors() {
        let mut tensor = Tensor::from_vec(values, &shape[..], &Device::Cpu).unwrap();
        if name.contains(".c_") && name.ends_with(".weight") {
            tensor = tensor.t().unwrap().contiguous().unwrap();
        }
        tensors.push((GPT2.iter().fold(name, |name, (from, to)| name.replace(from, to)), tensor));
    }
    save(path, &settings, &tensors);
}

/// The settings of a GGUF file, and its tensors as floats.
pub struct Contents {
    /// By their keys.
    pub settings: BTreeMap<String, Value>,
    /// By their names.
    pub tensors: BTreeMap<String, Tensor>,
}

/// Reads a file, and writes it again as `change` leaves it.
pub fn edit(path: &Path, change: impl FnOnce(&mut Contents)) {
    let mut file = File::open(path).unwrap();
    let header = gguf_file::Content::read(&mut file).unwrap();
    let mut read = |name: &str| header.tensor(&mut file, name, &Device::Cpu)?.dequantize(&Device::Cpu);
    let tensors = header.tensor_infos.keys().map(|name| (name.clone(), read(name).unwrap())).collect();
    let mut contents = Contents { settings: header.metadata.into_iter().collect(), tensors };
    change(&mut contents);
    save(path, &Vec::from_iter(contents.settings), &Vec::from_iter(contents.tensors));
}

fn save(path: &Path, settings: &[(String, Value)], tensors: &[(String, Tensor)]) {
    let stored: Vec<_> = tensors.iter().map(|(_, tensor)| QTensor::quantize(tensor, GgmlDType::F32).unwrap()).collect();
    let tensors: Vec<_> = tensors.iter().map(|(name, _)| &name[..]).zip(&stored).collect();
    let settings: Vec<_> = settings.iter().map(|(key, value)| (&key[..], value)).collect();
    let mut file = BufWriter::new(File::create(path).unwrap());
    gguf_file::write(&mut file, &settings, &tensors).unwrap();
    file.flush().unwrap();
}

/// GGUF's name for a tensor of transformers.
pub fn renamed(name: String) -> String {
    RENAMED.iter().fold(name, |name, (from, to)| name.replace(from, to))
}

/// The rows of Q or K in the order of GGUF's llama, in which neighbours turn together.
pub fn interleaved(tensor: &Tensor, head_width: usize) -> Tensor {
    let halves = tensor.reshape((tensor.dims()[0] / head_width, 2, head_width / 2, ())).unwrap();
    halves.transpose(1, 2).unwrap().reshape(tensor.shape()).unwrap()
}

fn text(text: &str) -> Value {
    Value::String(text.into())
}

pub(crate) fn tokenizer() -> [(&'static str, Value); 9] {
    let model = &fixtures::read::<Json>("tiny/tokenizer.json")["model"];
    let mut tokens: Vec<_> = model["vocab"].as_object().unwrap().iter().collect();
    tokens.sort_by_key(|(_, id)| id.as_u64());
    let kinds = tokens.iter().map(|(token, _)| Value::I32(if token.starts_with("<|") { 3 } else { 1 }));
    let merges: Vec<[String; 2]> = serde_json::from_value(model["merges"].clone()).unwrap();
    [
        ("ggml.model", text("gpt2")),
        ("ggml.pre", text("gpt-2")),
        ("ggml.tokens", Value::Array(tokens.iter().map(|(token, _)| text(token)).collect())),
        ("ggml.token_type", Value::Array(kinds.collect())),
        ("ggml.merges", Value::Array(merges.iter().map(|pair| text(&pair.join(" "))).collect())),
        ("ggml.bos_token_id", Value::U32(1)),
        ("ggml.eos_token_id", Value::U32(2)),
        ("ggml.add_bos_token", Value::Bool(false)),
        ("chat_template", text(TEMPLATE)),
    ]
}

/// What Llama 3's scaling divides each pair's frequency by.
fn divisors(rope: &Json, head_width: usize) -> Vec<f32> {
    let keys = ["rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"];
    let [base, factor, low, high, window] = keys.map(|key| rope[key].as_f64().unwrap());
    let divisor = |pair: usize| match TAU * base.powf(2.0 * pair as f64 / head_width as f64) {
        wavelength if wavelength < window / high => 1.0,
        wavelength if wavelength > window / low => factor,
        wavelength => {
            let smooth = (window / wavelength - low) / (high - low);
            1.0 / ((1.0 - smooth) / factor + smooth)
        }
    };
    (0..head_width / 2).map(|pair| divisor(pair) as f32).collect()
}
