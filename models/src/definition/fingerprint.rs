//! A hash of everything that decides a model's keys and values, and of nothing else.
//!
//! Saved slots store it, so the bytes hashed for an existing model must never change: a new op takes a new tag, and a
//! new field is hashed only where it differs from what older models imply.

use sha2::{Digest, Sha256};

use super::Network;
use crate::error::Result;
use crate::graph::{Op, Pairing, Transform};

const CHUNK_VALUES: usize = 1 << 20;

pub(crate) fn compute<'a>(networks: impl Iterator<Item = &'a Network>) -> Result<[u8; 32]> {
    let mut hash = Sha256::new_with_prefix("tallow model 1");
    for network in networks {
        add(&mut hash, network)?;
    }
    Ok(hash.finalize().into())
}

fn add(hash: &mut Sha256, network: &Network) -> Result<()> {
    let (graph, cache) = (&network.graph, &network.graph.cache);
    list(hash, &[graph.nodes.len(), cache.layers, cache.heads, cache.key_width, cache.value_width]);
    for rope in cache.rope_of.iter().map(|&index| &cache.ropes[index]) {
        let frequencies = rope.frequencies.iter().map(|&frequency| bits(frequency));
        list(hash, &Vec::from_iter(frequencies.chain([(rope.pairing == Pairing::Halves).into()])));
    }
    for node in &graph.nodes {
        list(hash, &describe(&node.op));
        list(hash, &node.op.inputs().iter().map(|input| input.0).collect::<Vec<_>>());
    }
    let mut bytes = Vec::new();
    for weight in &graph.weights {
        let (tensor, values) = (network.stored(weight), weight.rows * weight.cols);
        let [from, to] = [tensor.format, weight.format].map(|format| format.gguf_id() as usize);
        let transform = match weight.transform {
            Transform::None => &[0][..],
            Transform::PlusOne => &[1],
            Transform::Transpose => &[2],
            Transform::Scale { by, to } => &[3, bits(by), to.map_or(0, |(head, pairing)| 2 * head + pairing as usize)],
        };
        list(hash, &[&[weight.rows, weight.cols, from, to], transform].concat());
        for start in (0..values).step_by(CHUNK_VALUES) {
            bytes.clear();
            tensor.read(start..values.min(start + CHUNK_VALUES), &mut bytes)?;
            hash.update(&bytes);
        }
        // Otherwise the bytes just read may not be those that were loaded.
        tensor.pieces.iter().try_for_each(|(file, _)| file.check_unchanged())?;
    }
    Ok(())
}

fn describe(op: &Op) -> Vec<usize> {
    match *op {
        Op::Embed { table, scale } => vec![0, table.0, bits(scale)],
        Op::RmsNorm { weight, epsilon, x: _ } => vec![1, weight.0, bits(epsilon)],
        Op::MatMul { weight, bias, x: _ } => vec![2, weight.0, bias.map_or(0, |bias| bias.0 + 1)],
        Op::Attention { layer, scale, span, q: _, k: _, v: _ } => vec![3, layer, bits(scale), span.unwrap_or(0)],
        Op::Activate { activation, x: _, up: _ } => vec![4, activation as usize],
        Op::Add { a: _, b: _ } => vec![5],
        Op::Select { x: _ } => vec![6],
        Op::Experts { gate, up, down, activation, routing, x: _, scores: _ } => {
            vec![11, gate.0, up.0, down.0, activation as usize, routing.count, routing.used, routing.normalize.into()]
        }
        Op::Input => vec![7],
        Op::LayerNorm { weight, bias, epsilon, x: _ } => vec![8, weight.0, bias.0, bits(epsilon)],
        Op::AddRows { table, x: _ } => vec![9, table.0],
        Op::Merge { side, factor, mean, x: _ } => vec![10, side, factor, mean.into()],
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
