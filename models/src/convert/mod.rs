//! Writing a model as standard GGUF.
//!
//! The file is read back before it gets its name. If that gives another graph, GGUF has no way to say something about
//! the model, and nothing is written.

mod copy;
mod encoder_tokenizer;
mod tokenizer;
mod writer;

use std::path::{Path, PathBuf};

use rayon::ThreadPool;
use tallow_kernels::formats::Format;
use tokenizer::ModelFacts;
use writer::Item;

use crate::arch::heads::GEMMA4_GGUF_NAME;
use crate::arch::{self, bert};
use crate::blocks::{BuildRecord, GgufTensor, Name, whole_shape};
use crate::definition::{HeadFiles, SUPPRESSED_IN_GGUF};
use crate::error::{Error, Result};
use crate::graph::{Graph, Layers, Rope, Transform, Weight};
use crate::pending::PendingFile;
use crate::source::{Source, Value};
use crate::{Definition, Generation, Network, Quant};

/// The value of `general.file_type`.
fn file_type(quant: Quant) -> i128 {
    match quant {
        Quant::F32 => 0,
        Quant::F16 => 1,
        Quant::Q4_0 => 2,
        Quant::Q8_0 => 7,
        Quant::Q4_K_M => 15,
        Quant::BF16 => 32,
    }
}

/// The tensors of a network's GGUF file, in their order there.
fn items(network: &Network) -> Vec<Item<'_>> {
    recorded_items(network, &network.graph, &network.record)
}

/// The tensors that were recorded while `graph` was built over the weights of `network`.
fn recorded_items<'a>(network: &'a Network, graph: &Graph, record: &'a BuildRecord) -> Vec<Item<'a>> {
    let mut items = Vec::new();
    for parts in record.whole_tensors() {
        let weights = parts.iter().map(|part| as_written(part, graph, record)).collect();
        items.push(Item::Weight { name: &parts[0].name, shape: whole_shape(parts), network, weights });
    }
    for (name, values) in &record.constants {
        items.push(Item::Constant { name, values });
    }
    items
}

/// A weight in the layout and format that llama.cpp needs.
fn as_written(tensor: &GgufTensor, graph: &Graph, record: &BuildRecord) -> Weight {
    let weight = graph.weights[tensor.weight.0].clone();
    if record.transposed_in_gguf.contains(&tensor.weight) {
        // llama.cpp transposes this matrix as it runs, which it cannot do to quantized blocks.
        let format = if weight.format == Format::F32 { Format::F32 } else { Format::F16 };
        return Weight { rows: weight.cols, cols: weight.rows, format, transform: Transform::default(), ..weight };
    }
    // llama.cpp adds rows of these tables to floats as they are.
    if is_weight_of(tensor, bert::TOKEN_TYPES) || is_weight_of(tensor, bert::POSITIONS) {
        return Weight { format: Format::F32, ..weight };
    }
    weight
}

fn is_weight_of(tensor: &GgufTensor, module: Name) -> bool {
    tensor.name.strip_suffix(".weight") == Some(module.gguf())
}

fn settings(architecture: &str, network: &Network, quant: Quant) -> Vec<(String, Value)> {
    let mut settings = vec![
        ("general.architecture".to_owned(), Value::Text(architecture.into())),
        ("general.file_type".to_owned(), Value::Integer(file_type(quant))),
        ("general.quantization_version".to_owned(), Value::Integer(2)),
    ];
    for (key, value) in &network.record.settings {
        settings.push((format!("{architecture}.{key}"), value.clone()));
    }
    settings
}

fn sampling_settings(generation: &Generation) -> Vec<(String, Value)> {
    let Generation { temperature, top_k, top_p, min_p, repeat_penalty, .. } = *generation;
    let values = [
        ("temp", temperature.map(Value::from)),
        ("top_p", top_p.map(Value::from)),
        ("min_p", min_p.map(Value::from)),
        ("penalty_repeat", repeat_penalty.map(Value::from)),
        ("top_k", top_k.map(Value::from)),
    ];
    let mut settings = Vec::new();
    for (key, value) in values {
        if let Some(value) = value {
            settings.push((format!("general.sampling.{key}"), value));
        }
    }
    if !generation.suppressed.is_empty() {
        settings.push((SUPPRESSED_IN_GGUF.into(), generation.suppressed.iter().map(|&id| id as usize).collect()));
    }
    settings
}

/// The whole header of a model's file.
fn model_settings(source: &Source, definition: &Definition, quant: Quant) -> Result<Vec<(String, Value)>> {
    let is_bidirectional = definition.embedding.is_some_and(|embedding| embedding.bidirectional);
    let architecture = arch::converted_name(&definition.architecture, is_bidirectional);
    let mut header = settings(architecture, &definition.text, quant);
    header.push(("general.name".into(), Value::Text(definition.name.clone())));
    header.extend(sampling_settings(&definition.generation));
    let vocabulary_size = definition.text.graph.vocabulary();
    let is_embedder = definition.embedding.is_some();
    header.extend(tokenizer::settings(source, ModelFacts { architecture, vocabulary_size, is_embedder })?);
    if let Some(types) = definition.text.record.tensors.iter().find(|tensor| is_weight_of(tensor, bert::TOKEN_TYPES)) {
        header.push(("tokenizer.ggml.token_type_count".into(), types.shape[0].into()));
    }
    Ok(header)
}

/// Whether two graphs compute the same. RoPE's frequencies may differ by rounding, since GGUF has their scaling as
/// `f32`.
fn are_alike(a: &Graph, b: &Graph) -> bool {
    let is_close = |a: &[f32], b: &[f32]| a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() <= 1e-6 * a);
    let pools_are_alike = a.cache.pools.iter().zip(&b.cache.pools).all(|pools| match pools {
        (Some(a), Some(b)) => {
            let rope = Rope { frequencies: b.rope.frequencies.clone(), ..a.rope.clone() };
            is_close(&a.rope.frequencies, &b.rope.frequencies) && Layers { rope, ..a.clone() } == *b
        }
        (a, b) => a.is_none() && b.is_none(),
    });
    a.nodes == b.nodes && pools_are_alike
}

/// Converts a transformers folder to the GGUF file `out`, with its vision projector beside it, and returns the paths
/// of the files. `progress` gets a file's path, the bytes written so far, and its size.
pub fn convert(
    source: &Source,
    quant: Quant,
    out: &Path,
    pool: &ThreadPool,
    progress: &dyn Fn(&Path, u64, u64),
) -> Result<Vec<PathBuf>> {
    let Some(folder) = source.folder() else {
        let path = source.path().display();
        return Err(Error::Unsupported(format!(
            "{path} is GGUF already. Convert its transformers folder, or use llama-quantize."
        )));
    };
    let head_files = HeadFiles::read(source)?;
    if head_files.is_head_alone()? {
        let drafter = head_files.build_alone(quant)?;
        let mut header = settings(GEMMA4_GGUF_NAME, &drafter, quant);
        let vocabulary_size = drafter.graph.vocabulary();
        header.extend(tokenizer::settings(
            source,
            ModelFacts { architecture: GEMMA4_GGUF_NAME, vocabulary_size, is_embedder: false },
        )?);
        return Ok(vec![commit(writer::write(out, &header, &items(&drafter), pool, progress)?)?]);
    }
    let mut definition = Definition::read(source, Some(quant))?;
    if let Err(cause) = definition.add_head(source, Some(quant)) {
        tracing::warn!("the MTP head is left out: {cause}");
    }
    if let Some(head) = &definition.head {
        definition.text.record.settings.extend(head.record.settings.clone());
    }
    let header = model_settings(source, &definition, quant)?;
    let mut model_items = items(&definition.text);
    if let Some(head) = &definition.head {
        model_items.extend(recorded_items(&definition.text, &head.graph, &head.record));
    }
    let model_file = writer::write(out, &header, &model_items, pool, progress)?;
    let mut read_back = Definition::read(&Source::open(model_file.path())?, None)?;

    let mut projector_file = None;
    if let Some(vision) = &definition.vision {
        let path = out.with_file_name(format!("mmproj-{}", out.file_name().unwrap_or_default().display()));
        let header = settings("clip", &vision.encoder, quant);
        let file = writer::write(&path, &header, &items(&vision.encoder), pool, progress)?;
        read_back.add_projector(file.path())?;
        projector_file = Some(file);
    }

    let vision_is_alike = match (&definition.vision, &read_back.vision) {
        (Some(a), Some(b)) => are_alike(&a.encoder.graph, &b.encoder.graph) && a.processor == b.processor,
        _ => true,
    };
    if !are_alike(&definition.text.graph, &read_back.text.graph) || !vision_is_alike {
        return Err(Error::Unsupported(format!(
            "GGUF has no keys for some settings of {}, such as its sliding windows or scaling. Run it from its folder.",
            folder.display()
        )));
    }
    // The model comes last, so that it is never there without its projector.
    let mut paths = Vec::new();
    if let Some(file) = projector_file {
        paths.push(commit(file)?);
    }
    paths.push(commit(model_file)?);
    Ok(paths)
}

fn commit(file: PendingFile) -> Result<PathBuf> {
    let path = file.destination().to_owned();
    match file.commit() {
        Ok(()) => Ok(path),
        Err(cause) => Err(Error::Io { path, cause }),
    }
}
