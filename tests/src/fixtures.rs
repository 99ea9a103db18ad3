//! Tiny random models, remade from the recipes that `tests/oracles/tiny_models.py` writes.
//!
//! | Name | What it has |
//! |---|---|
//! | `qwen2-48` | 48 layers, Q, K and V biases, tied output |
//! | `qwen2-sliding` | A window of 40 in two of its three layers |
//! | `llama3` | Llama 3's RoPE scaling, one KV head, untied output |
//! | `llama-biased` | Linear RoPE scaling, and a bias on every projection |
//! | `mistral` | A window of 24, and heads wider than its width implies |
//! | `qwen3` | Norms on heads, and YaRN |
//! | `qwen3-moe` | Two of six experts for each token |
//! | `gemma3` | Five layers with a window of 24 and one without, each kind with its own RoPE |
//! | `gemma4` | Embeddings for each layer, two layers that share keys, wider heads where they see all, capped logits |
//! | `gemma4-moe` | Experts beside the feed-forward block, and keys that are values too |
//! | `qwen35`, `qwen35-moe`, `qwen3-next` | The delta rule, gated attention, and in the last two a gated shared expert |
//! | `kimi` | A finely gated delta rule, latent attention, and experts chosen by a sigmoid |
//! | `gpt-oss` | Attention sinks, and experts with biases and a clamped SwiGLU |
//! | `ministral3` | Queries that grow with their position |
//! | `gemma4-unified` | Gemma 4 under its other name, with that one's defaults |
//! | `deepseek2`, `deepseek3`, `glm-flash` | Latent attention with RoPE, and in the first two groups of experts |
//! | `phi3`, `phi4` | Fused projections. The first has a window of 24, and the second LongRoPE beyond 64 tokens |
//! | `deepseek3-fp8`, `gpt-oss-mxfp4` | Quantized safetensors, from `tests/oracles/quantized_models.py` |
//! | `gemma3-vision`, `idefics3` | An encoder and each projector, from `tests/oracles/vision.py` |
//! | `qwen3-vl`, `qwen3-vl-moe`, `qwen35-vision` | Images of any size with M-RoPE, and in the first two DeepStack, from `tests/oracles/vision_any_size.py` |
//! | `gemma4-vision`, `gemma4-vision-large` | Likewise. The first has clamped projections, and the second a standardized output and images that see both ways |
//! | `llama-1` | One layer |
//! | `gpt2` | Learned positions, and so a window of 256 |
//! | `gpt2-unusual` | The same with exact GELU, scores scaled by layer, and an untied output |
//!
//! The others have a window of 8,192. All have ChatML, and a byte-level vocabulary of 320 in which `<|im_end|>` (2)
//! ends the turn.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use safetensors::tensor::{Dtype, TensorView};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tallow::{Image, Model, Prompt};

use crate::library;

/// The names of the recipes in a folder of `tests/fixtures`.
pub fn recipes_in(folder: &str) -> Vec<String> {
    let files = path(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut names = Vec::from_iter(files.map(|file| file.file_stem().unwrap().to_str().unwrap().to_owned()));
    names.retain(|name| read::<Value>(&format!("{folder}/{name}.json")).get("shapes").is_some());
    names.sort();
    assert!(!names.is_empty(), "{folder} has no recipes");
    names
}

/// Every tiny model without an encoder. A new recipe joins the tests that use this by being in the folder.
pub fn names() -> impl Iterator<Item = &'static str> + Clone {
    static ALL: LazyLock<Vec<String>> = LazyLock::new(|| recipes_in("tiny"));
    ALL.iter().map(String::as_str).filter(|&name| vision_names().all(|seeing| seeing != name))
}

/// The tiny models whose encoder takes square tiles.
pub const SQUARE_TILE_NAMES: [&str; 2] = ["gemma3-vision", "idefics3"];

/// Those whose encoder takes an image of any size.
pub const ANY_SIZE_NAMES: [&str; 5] =
    ["qwen3-vl", "qwen3-vl-moe", "qwen35-vision", "gemma4-vision", "gemma4-vision-large"];

/// Every tiny model with an encoder.
pub fn vision_names() -> impl Iterator<Item = &'static str> {
    SQUARE_TILE_NAMES.into_iter().chain(ANY_SIZE_NAMES)
}

/// A GIF of one pixel, in base64.
pub const PIXEL: &str = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7";

/// Their chat template.
pub const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                            {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// The five likeliest tokens in one place, with their logprobs.
pub type Top = Vec<(u32, f32)>;

/// What transformers computed for one prompt.
#[derive(Default, Deserialize)]
pub struct Case {
    /// Token ids.
    pub prompt: Vec<u32>,
    /// For some indices into the prompt, what the model expected there.
    pub scored: Vec<(usize, Top)>,
    /// What it expected at each step of the greedy continuation.
    pub generated: Vec<Top>,
}

/// A tensor's shape and values.
pub type Tensor = (Vec<usize>, Vec<f32>);

/// A tiny model. A test may change it before writing it out.
#[derive(Deserialize)]
pub struct Recipe {
    /// Its `config.json`.
    pub config: Value,
    /// What transformers computed with it.
    #[serde(default)]
    pub case: Case,
    /// With LongRoPE, a case that has the short factors.
    pub short_case: Option<Case>,
    /// By tensor name, with `N` for the layer.
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// Scales what each layer adds to the residual stream.
    damping: f32,
    /// The end of a tensor's name, and a factor and an offset for its values. The first match counts.
    #[serde(default)]
    pub changes: Vec<(String, f32, f32)>,
    seeing: Option<Seeing>,
    #[serde(default)]
    codes: Vec<Codes>,
    /// Parts of its tensors' names, and what to write instead.
    #[serde(skip)]
    pub renamed: Vec<(&'static str, &'static str)>,
    /// Tensors to have in place of the random ones.
    #[serde(skip)]
    pub replaced: BTreeMap<String, Tensor>,
    /// Whether to write a tensor for each expert.
    #[serde(skip)]
    pub experts_apart: bool,
    /// Whether to write stacks of experts with a row for each input, as Qwen3-VL's published files have them.
    #[serde(skip)]
    pub experts_transposed: bool,
}

/// The tensors whose names have some ending are quantized, and their codes are random bytes.
#[derive(Deserialize)]
struct Codes {
    ending: String,
    random_bits: u8,
    set_bits: u8,
    is_fp8: bool,
}

/// What a model with an encoder has besides.
#[derive(Deserialize)]
struct Seeing {
    /// Control tokens after the usual vocabulary.
    controls: Vec<String>,
    processor: Value,
    /// The raw prompt of its case.
    text: String,
    pictures: Vec<String>,
}

/// One of `tests/fixtures/pictures`.
pub fn picture(name: &str) -> Image {
    Image::open(path(&format!("pictures/{name}.png"))).unwrap()
}

impl Recipe {
    /// One of [`names`] or [`vision_names`].
    pub fn of(name: &str) -> Recipe {
        read(&format!("tiny/{name}.json"))
    }

    fn named_shapes(&self) -> impl Iterator<Item = (String, &Vec<usize>)> {
        let layers = self.config["num_hidden_layers"].as_u64().unwrap_or(1);
        self.shapes.iter().flat_map(move |(name, shape)| {
            (0..if name.contains(".N.") { layers } else { 1 })
                .map(move |layer| (name.replace(".N.", &format!(".{layer}.")), shape))
        })
    }

    /// Its weights, by transformers' names.
    pub fn tensors(&self) -> BTreeMap<String, Tensor> {
        let tensor = |(name, shape): (String, &Vec<usize>)| {
            let scale = if name.contains("o_proj") || name.contains("down_proj") { self.damping } else { 1.0 };
            // Gemma stores its own norms less one.
            let is_gemma = self.config["model_type"].as_str().is_some_and(|kind| kind.starts_with("gemma3"));
            let offset = f32::from(is_gemma && name.ends_with("norm.weight") && !name.contains("vision"));
            let change = self.changes.iter().find(|change| name.ends_with(&change.0));
            let (scale, offset) = change.map_or((scale, offset), |change| (change.1, -change.2));
            let values = weight(&name, shape).iter().map(|value| value * scale - offset).collect();
            (self.renamed.iter().fold(name, |name, (from, to)| name.replace(from, to)), (shape.clone(), values))
        };
        self.named_shapes().map(tensor).chain(self.replaced.clone()).collect()
    }

    /// Its tensors as published models have them, with one for each expert and projection.
    fn published(&self) -> BTreeMap<String, Tensor> {
        let mut tensors = BTreeMap::new();
        for (name, (shape, values)) in self.tensors() {
            if self.experts_transposed && name.contains("experts.") {
                tensors.insert(name, transposed_stack(&shape, &values));
                continue;
            }
            let Some((layer, projections)) = name.split_once("experts.").filter(|_| self.experts_apart) else {
                tensors.insert(name, (shape, values));
                continue;
            };
            let projections = Vec::from_iter(projections.trim_end_matches("_proj").split('_'));
            let rows = shape[1] / projections.len();
            let each = projections.len();
            for (index, part) in values.chunks(rows * shape[2]).enumerate() {
                let name = format!("{layer}experts.{}.{}_proj.weight", index / each, projections[index % each]);
                tensors.insert(name, (vec![rows, shape[2]], part.to_vec()));
            }
        }
        tensors
    }

    /// A tensor's type and bytes in its file.
    fn stored(&self, name: &str, values: &[f32]) -> (Dtype, Vec<u8>) {
        let Some(codes) = self.codes.iter().find(|codes| name.ends_with(&codes.ending)) else {
            return (Dtype::F32, bytemuck::cast_slice(values).to_vec());
        };
        let noise = weight(name, &[values.len()]).into_iter().map(|value| (value * 256.0) as u32 as u8);
        let bytes = noise.map(|byte| byte & codes.random_bits | codes.set_bits).collect();
        (if codes.is_fp8 { Dtype::F8_E4M3 } else { Dtype::U8 }, bytes)
    }

    /// Gives each axis of one size another.
    pub fn resize<const N: usize>(&mut self, sizes: [(usize, usize); N]) {
        let resized = |size: &mut usize| *size = sizes.iter().find(|pair| pair.0 == *size).map_or(*size, |pair| pair.1);
        self.shapes.values_mut().flatten().for_each(resized);
    }

    /// What its case asks.
    pub fn request(&self) -> tallow::Request {
        let mut request = library::request(&self.case.prompt, self.case.generated.len());
        if let Some(Seeing { text, pictures, .. }) = &self.seeing {
            request.prompt = Prompt::Media(text.clone(), pictures.iter().map(|name| picture(name)).collect());
        }
        request
    }

    /// The largest distance from transformers' logprobs over its case's answer, and the tokens that were cached.
    pub fn distance(&self, model: &Model) -> (f32, usize) {
        let (tokens, summary) = library::answer(model, self.request());
        assert_eq!(summary.prompt_tokens, self.case.prompt.len());
        let distances = tokens.iter().zip(&self.case.generated).flat_map(|(token, expected)| {
            let logprob = |id| token.top.iter().find(|top| top.0 == id).map_or(f32::NEG_INFINITY, |top| top.1);
            expected.iter().map(move |&(id, expected)| (logprob(id) - expected).abs())
        });
        (distances.max_by(f32::total_cmp).unwrap(), summary.cached_tokens)
    }

    /// Replaces the settings and weights in `folder` with its own. The weights are F16 zeros, which take no disk.
    pub fn write_zeros(&self, folder: &Path) {
        fs::write(folder.join("config.json"), self.config.to_string()).unwrap();
        let mut header = serde_json::Map::new();
        let mut end = 0;
        for (name, shape) in self.named_shapes() {
            let start = end;
            end += 2 * shape.iter().product::<usize>();
            header.insert(name, json!({"dtype": "F16", "shape": shape, "data_offsets": [start, end]}));
        }
        let header = serde_json::to_vec(&header).unwrap();
        let path = folder.join("model.safetensors");
        fs::write(&path, [&(header.len() as u64).to_le_bytes(), &header[..]].concat()).unwrap();
        fs::File::options().write(true).open(path).unwrap().set_len((8 + header.len() + end) as u64).unwrap();
    }

    /// Writes it into `folder` as transformers would, with its weights in this many files.
    pub fn write(&self, folder: &Path, shards: usize) {
        let write = |name: &str, json: &Value| fs::write(folder.join(name), format!("{json:#}\n")).unwrap();
        write("config.json", &self.config);
        let mut tokenizer: Value = read("tiny/tokenizer.json");
        if let Some(Seeing { controls, processor, .. }) = &self.seeing {
            write("preprocessor_config.json", processor);
            let added = tokenizer["added_tokens"].as_array_mut().unwrap();
            for (id, control) in (library::VOCABULARY..).zip(controls) {
                added.push(crate::with(&added[0], json!({"id": id, "content": control})));
            }
        }
        write("tokenizer.json", &tokenizer);
        let settings = json!({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE});
        write("tokenizer_config.json", &settings);

        let tensors = self.published();
        let mut index = BTreeMap::new();
        for shard in 0..shards {
            let file = match shards {
                1 => "model.safetensors".to_owned(),
                _ => format!("model-{:05}-of-{shards:05}.safetensors", shard + 1),
            };
            let stored = tensors.iter().skip(shard).step_by(shards).map(|(name, (shape, values))| {
                index.insert(name, file.clone());
                (name, shape, self.stored(name, values))
            });
            let stored = Vec::from_iter(stored);
            let views = stored.iter().map(|&(name, shape, (dtype, ref bytes))| {
                (name, TensorView::new(dtype, shape.clone(), bytes).unwrap())
            });
            fs::write(folder.join(&file), safetensors::serialize(views, None).unwrap()).unwrap();
        }
        if shards > 1 {
            write("model.safetensors.index.json", &json!({"weight_map": index}));
        }
    }
}

fn transposed_stack(shape: &[usize], values: &[f32]) -> Tensor {
    let &[count, rows, cols] = shape else { panic!("a stack has three axes") };
    let transposed = |matrix: &[f32]| Vec::from_iter((0..rows * cols).map(|at| matrix[at % rows * cols + at / rows]));
    (vec![count, cols, rows], values.chunks(rows * cols).flat_map(transposed).collect())
}

/// The folder of a tiny model, which is called `name`. Tests share it, so none may change it.
pub fn model(name: &str) -> PathBuf {
    // The hash keeps a folder that an earlier recipe made from being used.
    let inputs = [&format!("tiny/{name}.json"), "tiny/tokenizer.json"].map(read::<Value>);
    let hash = seed(&format!("{inputs:?}{}", include_str!("fixtures.rs")));
    let parent = std::env::current_exe().unwrap().with_file_name(format!("tiny-{hash:016x}"));
    let folder = parent.join(name);
    if !folder.exists() {
        fs::create_dir_all(&parent).unwrap();
        let draft = tempfile::tempdir_in(&parent).unwrap();
        Recipe::of(name).write(draft.path(), 1);
        // Another test may have got there first.
        assert!(fs::rename(draft.path(), &folder).is_ok() || folder.exists());
    }
    folder
}

/// A file under `tests/fixtures`. The variable is read at run time, so that the tests can be carried to another machine.
pub fn path(name: &str) -> PathBuf {
    let package = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&package).join("fixtures").join(name)
}

/// A JSON file under `tests/fixtures`.
pub fn read<T: DeserializeOwned>(name: &str) -> T {
    let path = path(name);
    serde_json::from_slice(&fs::read(&path).unwrap_or_else(|cause| panic!("{}: {cause}", path.display()))).unwrap()
}

fn seed(text: &str) -> u64 {
    u64::from_le_bytes(*Sha256::digest(text).first_chunk().unwrap())
}

/// The same numbers, bit for bit, as the oracle script's function of this name.
pub fn weight(name: &str, shape: &[usize]) -> Vec<f32> {
    let seed = seed(name);
    let value = |index: usize| {
        let mut state = (index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(seed);
        for (shift, factor) in [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB)] {
            state = (state ^ (state >> shift)).wrapping_mul(factor);
        }
        let uniform = (state >> 40) as f32 / (1 << 23) as f32 - 1.0;
        match &shape[if name.contains("experts") { shape.len().saturating_sub(2) } else { 0 }..] {
            [_, cols @ ..] if !cols.is_empty() => uniform * (3.0 / cols.iter().product::<usize>() as f32).sqrt(),
            _ if name.ends_with("bias") => uniform / 8.0,
            _ => uniform / 2.0 + 1.0,
        }
    };
    (1..=shape.iter().product()).map(value).collect()
}
