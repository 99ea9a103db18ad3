//! A hash of everything that decides a model's keys and values, and of nothing else.
//!
//! Saved slots store it, so the bytes hashed for an existing model must never change: a new op takes a new tag, and a
//! new field is hashed only where it differs from what older models imply.

use sha2::{Digest, Sha256};

use crate::error::Result;
use crate::graph::{Graph, Op, Pairing};
use crate::source::Tensor;

const CHUNK_BYTES: usize = 1 << 20;

/// `stored` holds the file's tensor for each of the graph's weights, in their order.
pub(crate) fn compute<'a>(graph: &Graph, stored: impl Iterator<Item = &'a Tensor>) -> Result<[u8; 32]> {
    let mut hash = Sha256::new_with_prefix("tallow model 1");
    let cache = &graph.cache;
    let pairing = match cache.rope.pairing {
        Pairing::Adjacent => 0,
        Pairing::Halves => 1,
    };
    list(&mut hash, &[graph.nodes.len(), cache.layers, cache.heads, cache.key_width, cache.value_width, pairing]);
    list(&mut hash, &cache.rope.frequencies.iter().map(|&frequency| bits(frequency)).collect::<Vec<_>>());
    for node in &graph.nodes {
        list(&mut hash, &describe(&node.op));
        list(&mut hash, &node.op.inputs().iter().map(|input| input.0).collect::<Vec<_>>());
    }
    let mut bytes = Vec::new();
    for (weight, tensor) in graph.weights.iter().zip(stored) {
        let [from, to] = [tensor.format, weight.format].map(|format| format.gguf_id() as usize);
        list(&mut hash, &[weight.rows, weight.cols, from, to]);
        let step = CHUNK_BYTES.div_ceil(tensor.format.bytes(weight.cols));
        for row in (0..weight.rows).step_by(step) {
            bytes.clear();
            tensor.read_rows(row..weight.rows.min(row + step), &mut bytes)?;
            hash.update(&bytes);
        }
        // Otherwise the bytes just read may not be those that were loaded.
        tensor.file.check_unchanged()?;
    }
    Ok(hash.finalize().into())
}

fn describe(op: &Op) -> Vec<usize> {
    match *op {
        Op::Embed { table } => vec![0, table.0],
        Op::RmsNorm { weight, epsilon, x: _ } => vec![1, weight.0, bits(epsilon)],
        Op::MatMul { weight, bias, x: _ } => vec![2, weight.0, bias.map_or(0, |bias| bias.0 + 1)],
        Op::Attention { layer, scale, span, q: _, k: _, v: _ } => vec![3, layer, bits(scale), span.unwrap_or(0)],
        Op::SwiGlu { gate: _, up: _ } => vec![4],
        Op::Add { a: _, b: _ } => vec![5],
        Op::Select { x: _ } => vec![6],
    }
}

fn bits(number: f32) -> usize {
    number.to_bits() as usize
}

fn list(hash: &mut Sha256, numbers: &[usize]) {
    for &number in [numbers.len()].iter().chain(numbers) {
        hash.update((number as u64).to_le_bytes());
    }
}
