//! A hash of everything that decides a model's keys and values, and of nothing else.
//!
//! Saved slots store it, so the bytes hashed for an existing model must never change: a new op takes a new tag, and a
//! new field is hashed only where it differs from what older models imply. Where a model's graph has to be
//! corrected, [`Definition::former_fingerprints`](super::Definition::former_fingerprints) keeps its old hash.

use sha2::{Digest, Sha256};

use super::{Network, Vision};
use crate::error::Result;
use crate::graph::{Delta, Graph, Index, Layers, Map, Op, Routing, ScoreBias, Transform, WeightId};
use crate::image::Bidirectional;

const CHUNK_VALUES: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Fingerprints {
    /// Of the language model alone.
    pub text: [u8; 32],
    /// Of that and its vision encoder, if it has one.
    pub whole: [u8; 32],
}

/// What stands for a weight's values in a hash.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Weights {
    Bytes,
    /// Their place in their file, and that file's size and dates. Nothing has to be read for these.
    Files,
}

/// `graph` is a graph over the weights of `text`.
pub(super) fn compute(
    graph: &Graph,
    text: &Network,
    vision: Option<&Vision>,
    weights: Weights,
) -> Result<Fingerprints> {
    let mut hash = Sha256::new_with_prefix("tallow model 1");
    hash_network(&mut hash, graph, text, weights)?;
    let text = hash.clone().finalize().into();
    if let Some(Vision { encoder, processor }) = vision {
        hash_network(&mut hash, &encoder.graph, encoder, weights)?;
        // A tile's own hash covers everything that is done to an image before it is normalized.
        hash_list(&mut hash, &processor.mean.map(bits));
        hash_list(&mut hash, &processor.deviation.map(bits));
        // The axes of M-RoPE change nothing for text, so they count only beside an encoder.
        for layers in [graph, &encoder.graph].iter().flat_map(|graph| graph.cache.pools.iter().flatten()) {
            hash.update(&layers.rope.axes);
        }
        if processor.bidirectional == Bidirectional::InSlidingLayers {
            hash.update("bidirectional in sliding layers");
        }
    }
    Ok(Fingerprints { text, whole: hash.finalize().into() })
}

fn hash_network(hash: &mut Sha256, graph: &Graph, network: &Network, weights: Weights) -> Result<()> {
    let cache = &graph.cache;
    hash_list(hash, &[graph.nodes.len(), cache.state_len]);
    for layers in cache.pools.iter().flatten() {
        hash_layers(hash, layers);
    }
    for node in &graph.nodes {
        hash_list(hash, &describe(&node.op));
        hash_list(hash, &node.op.inputs().iter().map(|input| input.0).collect::<Vec<_>>());
    }
    let mut bytes = Vec::new();
    for weight in &graph.weights {
        let tensor = network.stored(weight);
        let values = tensor.shape.iter().product();
        let stored_format = tensor.format.gguf_id() as usize;
        let format = weight.format.gguf_id() as usize;
        let Transform { rows, cols, transposed, first_col, alternate_rows, map } = &weight.transform;
        let map = match *map {
            Map::Same => [0, 0],
            Map::PlusOne => [1, 0],
            Map::Times(factor) => [2, bits(factor)],
            Map::NegativeExp => [3, 0],
        };
        hash_list(hash, &[weight.rows, weight.cols, stored_format, format, transposed.unwrap_or(0), map[0], map[1]]);
        hash_list(hash, rows.as_deref().unwrap_or_default());
        hash_list(hash, cols.as_deref().unwrap_or_default());
        if *first_col > 0 {
            hash_list(hash, &[*first_col]);
        }
        if let Some(first) = *alternate_rows {
            hash_list(hash, &[0, first]);
        }
        if weights == Weights::Files {
            for piece in &tensor.pieces {
                hash.update(format!("{} {}", piece.offset, piece.file.stamp()));
            }
            continue;
        }
        for start in (0..values).step_by(CHUNK_VALUES) {
            bytes.clear();
            tensor.read(start..values.min(start + CHUNK_VALUES), &mut bytes)?;
            hash.update(&bytes);
        }
        // If a file has changed, the bytes just read may not be those that were loaded.
        for piece in &tensor.pieces {
            piece.file.check_unchanged()?;
        }
    }
    Ok(())
}

fn hash_layers(hash: &mut Sha256, layers: &Layers) {
    let Layers {
        count,
        heads,
        group,
        key_width,
        value_width,
        latent,
        ref rope,
        sliding_window,
        window_is_symmetric,
        temperature,
    } = *layers;
    let hash_floats =
        |hash: &mut Sha256, floats: &[f32]| hash_list(hash, &Vec::from_iter(floats.iter().copied().map(bits)));
    hash_list(hash, &[count, heads, group, key_width, value_width, sliding_window.unwrap_or(0), rope.pairing as usize]);
    hash_floats(hash, &rope.frequencies);
    if let Some(long) = &rope.long {
        hash.update("long rope");
        hash_floats(hash, &long.frequencies);
    }
    if latent {
        hash.update("latent");
    }
    if window_is_symmetric {
        hash.update("symmetric window");
    }
    if let Some(temperature) = temperature {
        hash.update("temperature");
        hash_list(hash, &[bits(temperature.beta), temperature.period]);
    }
}

/// An op's tag and then its parameters. The patterns name every field, so that a new field cannot go unhashed by
/// mistake.
fn describe(op: &Op) -> Vec<usize> {
    let id = |weight: Option<WeightId>| weight.map_or(0, |weight| weight.0 + 1);
    match *op {
        Op::Embed { table, scale, by } => {
            let tag = match by {
                Index::Token => 0,
                Index::Position => 100,
                Index::Segment => 200,
                Index::Patch(lookup) => 300 + lookup,
            };
            vec![tag, table.0, bits(scale)]
        }
        Op::ImagePart { part } => vec![23, part],
        Op::RmsNorm { len, weight, epsilon, x: _ } => vec![1, len, id(weight), bits(epsilon)],
        Op::MatMul { weight, bias, x: _ } => vec![2, weight.0, id(bias)],
        Op::Attention { pool, layer, scale, bias, q: _, kv: _ } => {
            let bias = match bias {
                None => &[][..],
                Some(ScoreBias::Sinks(sinks)) => &[0, sinks.0],
                Some(ScoreBias::Distances(tables)) => &[1, tables.0],
            };
            [&[3, pool as usize, layer, bits(scale)], bias].concat()
        }
        Op::Activate { activation, x: _, up: _ } => vec![4, activation as usize],
        Op::Add { a: _, b: _ } => vec![5],
        Op::Select { x: _ } => vec![6],
        Op::Experts { gate, up, down, projection_biases, activation, routing, biases, gains, x: _, scores: _ } => {
            let Routing { count, used, normalize, sigmoid, scale, groups } = routing;
            let routing = [count, used, normalize.into(), sigmoid.into(), bits(scale), id(biases), id(gains)];
            let mut numbers = [&[11, gate.0, up.0, down.0, activation as usize], &routing[..]].concat();
            if let Some(biases) = projection_biases {
                numbers.extend([biases.gate.0, biases.up.0, biases.down.0]);
            }
            if let Some(groups) = groups {
                numbers.extend([groups.count, groups.used]);
            }
            numbers
        }
        Op::ByHead { weight, heads, x: _ } => vec![12, weight.0, heads],
        Op::Convolve { weight, state, x: _ } => vec![13, weight.0, state],
        Op::Delta { rate, bias, shape, state, x: _, forget: _, strength: _ } => {
            let Delta { key_heads, heads, key_width, value_width, tiled, fine } = shape;
            vec![14, rate.0, bias.0, state, key_heads, heads, key_width, value_width, tiled.into(), fine.into()]
        }
        Op::Scale { by, weight, x: _ } => vec![15, bits(by), id(weight)],
        Op::Weigh { x: _, gate: _ } => vec![16],
        Op::Cap { cap, x: _ } => vec![17, bits(cap)],
        Op::Slice { each, first, len, x: _ } => vec![18, each, first, len],
        Op::Join { parts, a: _, b: _ } => vec![19, parts],
        Op::AdapterGain { adapter, x: _ } => vec![20, adapter],
        Op::Clamp { min, max, x: _ } => vec![21, bits(min), bits(max)],
        Op::Standardize { bias, scale, x: _ } => vec![22, bias.0, scale.0],
        Op::Delay { state, x: _ } => vec![24, state],
        Op::Input => vec![7],
        Op::LayerNorm { weight, bias, epsilon, x: _ } => vec![8, weight.0, bias.0, bits(epsilon)],
        Op::AddRows { table, x: _ } => vec![9, table.0],
        Op::Merge { side, factor, mean, x: _ } => vec![10, side, factor, mean.into()],
    }
}

fn bits(number: f32) -> usize {
    number.to_bits() as usize
}

/// Hashes a list's length and then its numbers, each as a little-endian `u64`.
fn hash_list(hash: &mut Sha256, numbers: &[usize]) {
    hash.update((numbers.len() as u64).to_le_bytes());
    for &number in numbers {
        hash.update((number as u64).to_le_bytes());
    }
}
