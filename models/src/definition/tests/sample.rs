//! A small llama as a GGUF file or a folder, whose every part a test can change before writing it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tallow_kernels::formats::Format;
use tempfile::TempDir;

use crate::source::Source;
use crate::{Definition, Quant, Result};

#[derive(Clone)]
pub struct Sample {
    pub is_gguf: bool,
    pub settings: Value,
    /// Shape and GGUF type id.
    pub tensors: BTreeMap<String, (Vec<usize>, u32)>,
}

impl Sample {
    pub fn gguf() -> Sample {
        Sample::sized(true, 2, 32, 64)
    }

    pub fn folder() -> Sample {
        Sample::sized(false, 2, 32, 64)
    }

    pub fn sized(is_gguf: bool, layers: usize, width: usize, inner: usize) -> Sample {
        let settings = match is_gguf {
            true => json!({
                "general.architecture": "llama", "llama.block_count": layers, "llama.context_length": 128,
                "llama.embedding_length": width, "llama.feed_forward_length": inner, "llama.attention.head_count": 4,
                "llama.attention.head_count_kv": 2, "llama.attention.layer_norm_rms_epsilon": 1e-5,
                "tokenizer.ggml.tokens": ["a", "b", "c"], "tokenizer.ggml.token_type": [1, 1, 3],
            }),
            false => json!({
                "model_type": "llama", "num_hidden_layers": layers, "max_position_embeddings": 128,
                "hidden_size": width, "intermediate_size": inner, "num_attention_heads": 4, "num_key_value_heads": 2,
                "rms_norm_eps": 1e-5, "tie_word_embeddings": true, "vocab_size": 3,
            }),
        };
        let mut tensors = BTreeMap::new();
        let mut add = |gguf: &str, folder: &str, shape: &[usize]| {
            tensors.insert(format!("{}.weight", if is_gguf { gguf } else { folder }), (shape.to_vec(), 0));
        };
        add("token_embd", "model.embed_tokens", &[3, width]);
        add("output_norm", "model.norm", &[width]);
        for layer in 0..layers {
            for (gguf, folder, shape) in [
                ("attn_norm", "input_layernorm", &[width][..]),
                ("attn_q", "self_attn.q_proj", &[width, width]),
                ("attn_k", "self_attn.k_proj", &[width / 2, width]),
                ("attn_v", "self_attn.v_proj", &[width / 2, width]),
                ("attn_output", "self_attn.o_proj", &[width, width]),
                ("ffn_norm", "post_attention_layernorm", &[width]),
                ("ffn_gate", "mlp.gate_proj", &[inner, width]),
                ("ffn_up", "mlp.up_proj", &[inner, width]),
                ("ffn_down", "mlp.down_proj", &[width, inner]),
            ] {
                add(&format!("blk.{layer}.{gguf}"), &format!("model.layers.{layer}.{folder}"), shape);
            }
        }
        Sample { is_gguf, settings, tensors }
    }

    /// Adds or replaces settings, and removes those that are null.
    pub fn with(mut self, changes: Value) -> Sample {
        let settings = self.settings.as_object_mut().unwrap();
        settings.extend(changes.as_object().unwrap().clone());
        settings.retain(|_, value| !value.is_null());
        self
    }

    pub fn with_tensor(mut self, name: &str, shape: &[usize], type_id: u32) -> Sample {
        self.tensors.insert(name.into(), (shape.to_vec(), type_id));
        self
    }

    pub fn without_tensor(mut self, name: &str) -> Sample {
        self.tensors.remove(name).unwrap();
        self
    }

    /// The GGUF file, or `model.safetensors`.
    pub fn bytes(&self) -> Vec<u8> {
        let mut header = b"GGUF\x03\0\0\0".to_vec();
        let mut index = json!({});
        let mut data = Vec::new();
        let settings = self.settings.as_object().unwrap();
        header.extend([self.tensors.len(), settings.len()].map(long).concat());
        for (key, value) in settings.iter().filter(|_| self.is_gguf) {
            let (kind, bytes) = encode(value);
            header.extend([string(key), kind.to_le_bytes().to_vec(), bytes].concat());
        }
        for (name, (shape, type_id)) in &self.tensors {
            let start = data.len();
            let count = shape.iter().product();
            header.extend([string(name), (shape.len() as u32).to_le_bytes().to_vec()].concat());
            header.extend(shape.iter().rev().flat_map(|&axis| long(axis)));
            header.extend([&type_id.to_le_bytes()[..], &long(start)].concat());
            data.extend((0..count).flat_map(|index| value_at(index).to_le_bytes()));
            data.truncate(start + Format::from_gguf_id(*type_id).unwrap_or(Format::F32).bytes(count));
            let dtype = if *type_id == 0 { "F32" } else { "I32" };
            index[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
            data.resize(data.len().next_multiple_of(if self.is_gguf { 32 } else { 1 }), 0);
        }
        header.resize(header.len().next_multiple_of(32), 0);
        [if self.is_gguf { header } else { string(&index.to_string()) }, data].concat()
    }

    pub fn write(&self) -> Written {
        let folder = TempDir::new().unwrap();
        let weights = folder.path().join(if self.is_gguf { "m.gguf" } else { "model.safetensors" });
        fs::write(&weights, self.bytes()).unwrap();
        if !self.is_gguf {
            fs::write(folder.path().join("config.json"), format!("{:#}", self.settings)).unwrap();
        }
        Written { model: if self.is_gguf { weights.clone() } else { folder.path().into() }, weights, folder }
    }

    pub fn read(&self) -> Result<Definition> {
        self.write().read()
    }
}

pub struct Written {
    pub folder: TempDir,
    pub model: PathBuf,
    pub weights: PathBuf,
}

impl Written {
    pub fn read(&self) -> Result<Definition> {
        read(&self.model, None)
    }

    /// Puts a file beside the weights.
    pub fn put(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::write(&path, bytes).unwrap();
        path
    }
}

pub fn read(path: &Path, quant: Option<Quant>) -> Result<Definition> {
    Definition::read(&Source::open(path)?, quant)
}

/// What every F32 tensor holds at this index.
pub fn value_at(index: usize) -> f32 {
    (index % 251) as f32 / 64.0 + 1.0
}

pub fn long(number: usize) -> [u8; 8] {
    (number as u64).to_le_bytes()
}

pub fn string(text: &str) -> Vec<u8> {
    [&long(text.len()), text.as_bytes()].concat()
}

fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            let start = [&encode(&items[0]).0.to_le_bytes()[..], &long(items.len())].concat();
            (9, start.into_iter().chain(items.iter().flat_map(|item| encode(item).1)).collect())
        }
        _ if value.is_f64() => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
        _ => (5, (value.as_i64().unwrap() as i32).to_le_bytes().into()),
    }
}
