//! Writing a model as standard GGUF.
//!
//! The file is read back before it gets its name. If that gives another graph, GGUF has no way to say something about
//! the model, and nothing is written.

mod copy;
mod tokenizer;
mod writer;

use std::path::{Path, PathBuf};

use rayon::ThreadPool;
use tallow_kernels::formats::Format;
use writer::Item;

use crate::error::{Error, Result};
use crate::graph::{Graph, Transform, Weight};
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

fn items(network: &Network) -> Vec<Item<'_>> {
    let items = network.notes.tensors.iter().map(|(id, name, shape)| {
        let mut weight = network.graph.weights[id.0].clone();
        if network.notes.transposed_in_gguf.contains(id) {
            // llama.cpp transposes it as it runs, which it cannot do to blocks.
            let format = if weight.format == Format::F32 { Format::F32 } else { Format::F16 };
            weight = Weight { rows: weight.cols, cols: weight.rows, format, transform: Transform::default(), ..weight };
        }
        Item::Weight { name, shape, network, weight }
    });
    let constants = network.notes.constants.iter().map(|(name, values)| Item::Constant { name, values });
    items.chain(constants).collect()
}

fn settings(architecture: &str, network: &Network, quant: Quant) -> Vec<(String, Value)> {
    let general = [
        ("general.architecture", Value::Text(architecture.into())),
        ("general.file_type", Value::Integer(file_type(quant))),
        ("general.quantization_version", Value::Integer(2)),
    ];
    let own = network.notes.settings.iter().map(|(key, value)| (format!("{architecture}.{key}"), value.clone()));
    general.map(|(key, value)| (key.to_owned(), value)).into_iter().chain(own).collect()
}

fn sampling(generation: &Generation) -> impl Iterator<Item = (String, Value)> {
    let Generation { temperature, top_p, min_p, repeat_penalty, .. } = *generation;
    let floats = [("temp", temperature), ("top_p", top_p), ("min_p", min_p), ("penalty_repeat", repeat_penalty)];
    let floats = floats.into_iter().filter_map(|(key, value)| Some((key, Value::Float(value?.into()))));
    let all = floats.chain(generation.top_k.map(|count| ("top_k", Value::Integer(count as i128))));
    all.map(|(key, value)| (format!("general.sampling.{key}"), value))
}

fn are_alike(a: &Graph, b: &Graph) -> bool {
    let frequencies = |graph: &Graph| {
        Vec::from_iter(graph.cache.pools.iter().flatten().flat_map(|layers| layers.rope.frequencies.clone()))
    };
    let sliding_windows =
        |graph: &Graph| graph.cache.pools.each_ref().map(|layers| layers.as_ref().map(|layers| layers.sliding_window));
    a.nodes == b.nodes
        && sliding_windows(a) == sliding_windows(b)
        && frequencies(a).iter().zip(frequencies(b)).all(|(a, b)| (a - b).abs() <= 1e-6 * a)
}

/// Writes a transformers folder to `out`, and its vision projector beside it. Returns the files. `progress` gets a
/// file's path, and its bytes that are done and in all.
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
    let definition = Definition::read(source, Some(quant))?;
    if definition.embedding.is_some() {
        return Err(Error::unsupported(folder, "pooling, in a conversion", "Run the model from its folder."));
    }
    let mut own = settings(crate::arch::gguf_name(&definition.architecture), &definition.text, quant);
    own.push(("general.name".into(), Value::Text(definition.name.clone())));
    own.extend(sampling(&definition.generation).chain(tokenizer::settings(source, &definition)?));
    let mut drafts = vec![writer::write(out, &own, &items(&definition.text), pool, progress)?];
    let mut again = Definition::read(&Source::open(drafts[0].path())?, None)?;
    if let Some(vision) = &definition.vision {
        let path = out.with_file_name(format!("mmproj-{}", out.file_name().unwrap_or_default().display()));
        let draft =
            writer::write(&path, &settings("clip", &vision.encoder, quant), &items(&vision.encoder), pool, progress)?;
        again.add_projector(draft.path())?;
        drafts.push(draft);
    }
    let sees_alike = definition
        .vision
        .iter()
        .zip(&again.vision)
        .all(|(a, b)| are_alike(&a.encoder.graph, &b.encoder.graph) && a.processor == b.processor);
    if !are_alike(&definition.text.graph, &again.text.graph) || !sees_alike {
        return Err(Error::Unsupported(format!(
            "GGUF has no keys for some settings of {}, such as its sliding windows or scaling. Run it from its folder.",
            folder.display()
        )));
    }
    // The model comes last, so that it is never there without its projector.
    drafts.into_iter().rev().map(commit).collect()
}

fn commit(draft: PendingFile) -> Result<PathBuf> {
    let path = draft.destination().to_owned();
    match draft.commit() {
        Ok(()) => Ok(path),
        Err(cause) => Err(Error::Io { path, cause }),
    }
}
