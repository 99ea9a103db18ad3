//! Q4_K_M files with random weights and the shapes of Qwen3 models. Speed and memory depend on the shapes alone.
//!
//! They are written as they are made, since the largest would not fit in memory.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use candle_core::quantized::gguf_file::Value;
use half::f16;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

const ALIGNMENT: usize = 32;

/// The sizes of a Qwen3, or of a Qwen3-MoE if it has experts.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Qwen3 {
    pub layers: usize,
    pub width: usize,
    /// That of the feed-forward block, or of each expert.
    pub inner_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_width: usize,
    pub experts: usize,
    pub used_experts: usize,
    pub vocabulary: usize,
}

/// Qwen3-8B.
pub const QWEN3_8B: Qwen3 = Qwen3 {
    layers: 36,
    width: 4096,
    inner_width: 12288,
    heads: 32,
    kv_heads: 8,
    head_width: 128,
    experts: 0,
    used_experts: 0,
    vocabulary: 151_936,
};

/// Qwen3-30B-A3B.
pub const QWEN3_30B_A3B: Qwen3 =
    Qwen3 { layers: 48, width: 2048, inner_width: 768, kv_heads: 4, experts: 128, used_experts: 8, ..QWEN3_8B };

/// The smallest whose matrices are all whole blocks of a K-quant.
pub const TINY_QWEN3: Qwen3 = Qwen3 {
    layers: 4,
    width: 256,
    inner_width: 256,
    heads: 4,
    kv_heads: 2,
    head_width: 64,
    vocabulary: 320,
    ..QWEN3_8B
};

/// The same with experts.
pub const TINY_QWEN3_MOE: Qwen3 = Qwen3 { experts: 6, used_experts: 2, ..TINY_QWEN3 };

/// A tensor's format. Each stands for its GGUF type id.
#[derive(Clone, Copy)]
enum Kind {
    F32 = 0,
    Q4K = 12,
    Q6K = 14,
}

struct Tensor {
    name: String,
    /// Columns first, as in GGUF.
    shape: Vec<usize>,
    kind: Kind,
}

impl Tensor {
    fn row_bytes(&self) -> usize {
        let cols = self.shape[0];
        match self.kind {
            Kind::F32 => 4 * cols,
            Kind::Q4K => cols / 256 * 144,
            Kind::Q6K => cols / 256 * 210,
        }
    }

    fn rows(&self) -> usize {
        self.shape[1..].iter().product()
    }

    fn padded_bytes(&self) -> usize {
        (self.rows() * self.row_bytes()).next_multiple_of(ALIGNMENT)
    }

    /// A row whose weights are centred on zero, and keep a product at about the size of its input.
    fn random_row(&self, random: &mut StdRng, row: &mut [u8]) {
        let size = (self.shape[0] as f32).sqrt().recip();
        let half = |value: f32| f16::from_f32(value * size).to_le_bytes();
        random.fill(row);
        match self.kind {
            Kind::F32 => {
                let range = if self.shape.len() == 1 { 0.9..1.1 } else { -2.0 * size..2.0 * size };
                row.as_chunks_mut().0.fill_with(|| random.random_range(range.clone()).to_le_bytes());
            }
            Kind::Q4K => {
                for block in row.chunks_exact_mut(144) {
                    block[..4].copy_from_slice([half(4e-3), half(3e-2)].as_flattened());
                }
            }
            Kind::Q6K => row.chunks_exact_mut(210).for_each(|block| block[208..].copy_from_slice(&half(7e-4))),
        }
    }
}

fn append_text(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

/// Appends a value, and returns its GGUF type id.
fn append_value(out: &mut Vec<u8>, value: &Value) -> u32 {
    match value {
        Value::U32(number) => out.extend(number.to_le_bytes()),
        Value::I32(number) => out.extend(number.to_le_bytes()),
        Value::F32(number) => out.extend(number.to_le_bytes()),
        Value::Bool(truth) => out.push(u8::from(*truth)),
        Value::String(text) => append_text(out, text),
        Value::Array(items) => {
            out.extend(append_value(&mut Vec::new(), &items[0]).to_le_bytes());
            out.extend((items.len() as u64).to_le_bytes());
            items.iter().for_each(|item| _ = append_value(out, item));
        }
        other => panic!("no setting is like {other:?}"),
    }
    match value {
        Value::U32(_) => 4,
        Value::I32(_) => 5,
        Value::F32(_) => 6,
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        _ => 9,
    }
}

impl Qwen3 {
    /// Each tensor in the format that llama-quantize chooses for it.
    fn tensors(&self) -> Vec<Tensor> {
        let Qwen3 { layers, width, inner_width, head_width, experts, vocabulary, .. } = *self;
        let tensor =
            |name: &str, shape: &[usize], kind| Tensor { name: format!("{name}.weight"), shape: shape.into(), kind };
        let mut tensors = vec![
            tensor("token_embd", &[width, vocabulary], Kind::Q4K),
            tensor("output_norm", &[width], Kind::F32),
            tensor("output", &[width, vocabulary], Kind::Q6K),
        ];
        for layer in 0..layers {
            // Q4_K_M spends more bits on the first and last eighth of the layers, and on every third between them.
            let has_more_bits = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
            let sensitive = if has_more_bits { Kind::Q6K } else { Kind::Q4K };
            let mut add =
                |name: &str, shape: &[usize], kind| tensors.push(tensor(&format!("blk.{layer}.{name}"), shape, kind));
            add("attn_norm", &[width], Kind::F32);
            add("attn_q", &[width, self.heads * head_width], Kind::Q4K);
            add("attn_k", &[width, self.kv_heads * head_width], Kind::Q4K);
            add("attn_v", &[width, self.kv_heads * head_width], sensitive);
            add("attn_q_norm", &[head_width], Kind::F32);
            add("attn_k_norm", &[head_width], Kind::F32);
            add("attn_output", &[self.heads * head_width, width], Kind::Q4K);
            add("ffn_norm", &[width], Kind::F32);
            if experts == 0 {
                add("ffn_gate", &[width, inner_width], Kind::Q4K);
                add("ffn_up", &[width, inner_width], Kind::Q4K);
                add("ffn_down", &[inner_width, width], sensitive);
            } else {
                add("ffn_gate_inp", &[width, experts], Kind::F32);
                add("ffn_gate_exps", &[width, inner_width, experts], Kind::Q4K);
                add("ffn_up_exps", &[width, inner_width, experts], Kind::Q4K);
                add("ffn_down_exps", &[inner_width, width, experts], sensitive);
            }
        }
        tensors
    }

    fn settings(&self) -> Vec<(String, Value)> {
        let architecture = if self.experts == 0 { "qwen3" } else { "qwen3moe" };
        let mut sizes = vec![
            ("block_count", self.layers),
            ("context_length", 40960),
            ("embedding_length", self.width),
            ("feed_forward_length", self.inner_width),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_width),
            ("attention.value_length", self.head_width),
        ];
        if self.experts > 0 {
            sizes.extend([("expert_count", self.experts), ("expert_used_count", self.used_experts)]);
            sizes.push(("expert_feed_forward_length", self.inner_width));
        }
        let floats = [("attention.layer_norm_rms_epsilon", Value::F32(1e-6)), ("rope.freq_base", Value::F32(1e6))];
        let own = sizes.into_iter().map(|(key, size)| (key, Value::U32(size as u32))).chain(floats);
        let mut settings = vec![("general.architecture".to_owned(), Value::String(architecture.into()))];
        settings.extend(own.map(|(key, value)| (format!("{architecture}.{key}"), value)));

        // The tiny models' tokenizer, with ordinary tokens added that no text makes.
        for (key, mut value) in crate::gguf::tokenizer() {
            match (key, &mut value) {
                ("ggml.tokens", Value::Array(tokens)) => {
                    tokens.extend((tokens.len()..self.vocabulary).map(|id| Value::String(format!("token{id}"))));
                }
                ("ggml.token_type", Value::Array(kinds)) => kinds.resize(self.vocabulary, Value::I32(1)),
                _ => {}
            }
            settings.push((format!("tokenizer.{key}"), value));
        }
        settings
    }

    fn header(&self) -> Vec<u8> {
        let settings = self.settings();
        let tensors = self.tensors();
        let mut out = [&b"GGUF"[..], &3u32.to_le_bytes()].concat();
        out.extend([tensors.len(), settings.len()].iter().flat_map(|&count| (count as u64).to_le_bytes()));
        for (key, value) in &settings {
            append_text(&mut out, key);
            let mut bytes = Vec::new();
            out.extend(append_value(&mut bytes, value).to_le_bytes());
            out.extend(bytes);
        }
        let mut offset = 0;
        for tensor in &tensors {
            append_text(&mut out, &tensor.name);
            out.extend((tensor.shape.len() as u32).to_le_bytes());
            out.extend(tensor.shape.iter().flat_map(|&size| (size as u64).to_le_bytes()));
            out.extend((tensor.kind as u32).to_le_bytes());
            out.extend((offset as u64).to_le_bytes());
            offset += tensor.padded_bytes();
        }
        out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
        out
    }

    /// Writes the file.
    pub fn write(&self, path: &Path) {
        let mut file = BufWriter::with_capacity(1 << 20, File::create(path).unwrap());
        file.write_all(&self.header()).unwrap();
        let random = &mut StdRng::seed_from_u64(0);
        for tensor in self.tensors() {
            let mut row = vec![0; tensor.row_bytes()];
            for _ in 0..tensor.rows() {
                tensor.random_row(random, &mut row);
                file.write_all(&row).unwrap();
            }
            file.write_all(&vec![0; tensor.padded_bytes() - tensor.rows() * row.len()]).unwrap();
        }
        file.flush().unwrap();
    }

    /// Writes a file whose weights are a hole, which takes no room on disk. It serves for planning.
    pub fn write_sparse(&self, path: &Path) {
        let header = self.header();
        let mut file = File::create(path).unwrap();
        file.write_all(&header).unwrap();
        let weights: usize = self.tensors().iter().map(Tensor::padded_bytes).sum();
        file.set_len((header.len() + weights) as u64).unwrap();
    }
}
