//! A problem for each kind of kernel. Their sizes are ragged, so that no tile, group or chunk is whole.

use std::collections::BTreeSet;

use tallow_kernels::formats::Format;
use tallow_models::graph::{
    Activation, Delta, ExpertBiases, ExpertGroups, Graph, Layers, Op, Pairing, Pool, Rope, Routing, ScoreBias,
};

use super::builder::{Builder, Problem, Step};
use crate::CacheType;

/// The problems for the kernels that a graph needs.
pub(super) fn for_graph(graph: &Graph, cache_type: CacheType) -> Vec<Problem> {
    let matrices = graph.weights.iter().zip(graph.matrix_parts()).filter(|(_, parts)| parts.is_some());
    let formats = BTreeSet::from_iter(matrices.map(|(weight, _)| weight.format));
    let mut problems = vec![rows(96, 32)];
    problems.extend(formats.into_iter().map(usual_matmul));
    problems.extend(
        graph.cache.pools.iter().flatten().map(|layers| attention(layers, deep_steps()).with_cache(cache_type)),
    );

    let ops = || graph.nodes.iter().map(|node| &node.op);
    problems.extend(ops().find_map(|op| match *op {
        Op::Experts { gate, routing, .. } => Some(experts(graph.weights[gate.0].format, routing, 40)),
        _ => None,
    }));
    problems.extend(ops().find_map(|op| if let Op::Delta { shape, .. } = *op { Some(recurrent(shape)) } else { None }));
    problems.extend(ops().any(|op| matches!(op, Op::ByHead { .. })).then(|| by_head(Format::Q8_0, 96)));
    problems.extend(ops().find_map(|op| if let Op::Merge { mean, .. } = *op { Some(merge(mean)) } else { None }));
    problems
}

/// A problem for every kernel and format.
pub(super) fn all() -> Vec<Problem> {
    let routing = Routing::softmax(6, 2);
    let delta = Delta { key_heads: 1, heads: 2, key_width: 32, value_width: 32, tiled: false, fine: false };
    let mut problems = vec![rows(96, 32), recurrent(delta)];
    problems.extend([Format::Q4_0, Format::MXFP4].map(|format| experts(format, routing, 40)));
    let groups = Some(ExpertGroups { count: 3, used: 1 });
    problems.extend([false, true].map(|sigmoid| experts(Format::Q8_0, Routing { groups, sigmoid, ..routing }, 40)));
    problems.extend([by_head(Format::Q8_0, 96), merge(false), merge(true)]);
    problems.extend(Format::all().map(usual_matmul));
    problems.extend([64, 128].map(|width| attention(&layers(2, width, width, None), deep_steps())));
    problems.push(attention(&layers(2, 128, 128, None), deep_steps()).with_cache(CacheType::Q8_0));
    problems
}

/// Attention layers whose heads rotate whole.
pub(super) fn layers(group: usize, key_width: usize, value_width: usize, sliding_window: Option<usize>) -> Layers {
    let pairs = key_width / 2;
    let frequencies = (0..pairs).map(|pair| libm::powf(1e4, -(pair as f32) / pairs as f32)).collect();
    let rope = Rope::new(Pairing::Halves, frequencies);
    Layers { count: 1, rope, sliding_window, ..Layers::new(2, group, key_width, value_width) }
}

/// Steps whose decode is deep enough that several blocks share a token's keys. One of them copies a page.
pub(super) fn deep_steps() -> Vec<Step> {
    vec![Step::of(&[530, 3]), Step::of(&[1, 9]), Step { shift: -7, ..Step::of(&[1, 2]) }, Step::of(&[2, 1])]
}

/// It has more chunks than a block has warps, as a real model's matrices do.
fn usual_matmul(format: Format) -> Problem {
    let cols = match format.block_len() {
        1 => 352,
        32 => 256 * 8 + 96,
        _ => 256 * 9,
    };
    matmul(format, 70, cols)
}

/// A gated product with a bias, a plain one in the same launch, one with a residual, and a lookup.
pub(super) fn matmul(format: Format, rows: usize, cols: usize) -> Problem {
    let mut b = Builder::new();
    let x = b.matmul_input(cols);
    let bias = b.vector(rows, -1.0..1.0);
    let gate = b.matmul(x, format, rows, Some(bias));
    let up = b.matmul(x, format, rows, None);
    let gated = b.push(Op::Activate { x: gate, activation: Activation::Silu, up: Some(up) }, rows);
    let plain = b.matmul(x, format, 33, None);
    let product = b.matmul(x, format, 33, None);
    let sum = b.push(Op::Add { a: product, b: plain }, 33);
    let looked_up = b.lookup(format, cols, 2.0);
    let prepared = b.prepared(gated);
    b.finish(format!("{format} matmul"), &[gated, sum, looked_up, prepared], Step::usual())
}

/// One layer like `kind`, with norms of its heads, and one with sinks that shares its keys.
pub(super) fn attention(kind: &Layers, steps: Vec<Step>) -> Problem {
    // The kernels are the same for more heads, so this has few.
    let layers = Layers { count: 1, heads: kind.heads.min(2), group: kind.group.min(17), ..kind.clone() };
    let Layers { heads, group, key_width, value_width, sliding_window, .. } = layers;
    let pool = if sliding_window.is_some() { Pool::Sliding } else { Pool::Full };
    let mut b = Builder::new();
    b.graph.cache.pools[pool as usize] = Some(layers);
    let [q, k, v] = [group * key_width, key_width, value_width].map(|width| b.input(heads * width));
    let normed_q = b.rms_norm(q, key_width);
    let k = b.rms_norm(k, key_width);
    let v = b.push(Op::RmsNorm { x: v, len: value_width, weight: None, epsilon: 0.01 }, heads * value_width);
    let width = heads * group * value_width;
    let scale = 2.0 / (key_width as f32).sqrt();
    let own = b.push(Op::Attention { q: normed_q, kv: Some([k, v]), pool, layer: 0, scale, bias: None }, width);
    let [own, q] = [own, q].map(|x| b.push(Op::Select { x }, b.width(x)));
    let sinks = Some(ScoreBias::Sinks(b.vector(heads * group, -1.0..3.0)));
    let shared = b.push(Op::Attention { q, kv: None, pool, layer: 0, scale, bias: sinks }, width);
    let prepared = b.prepared(shared);
    let name = format!("attention of {group} heads on keys of {key_width} and values of {value_width}");
    let name = sliding_window.map_or(name.clone(), |keys| format!("{name} in a window of {keys}"));
    b.finish(name, &[own, shared, prepared], steps)
}

/// A mixture with the routing of `kind`. Its scores are inputs, so both executors choose the same experts.
pub(super) fn experts(format: Format, kind: Routing, inner_width: usize) -> Problem {
    let groups = kind.groups.map(|_| ExpertGroups { count: 5, used: 2 });
    let count = if groups.is_some() { 40 } else { kind.count.min(40) };
    let routing = Routing { count, used: kind.used.min(8), groups, ..kind };
    let width = format.block_len().max(64);
    let mut b = Builder::new();
    let x = b.matmul_input(width);
    let scores = b.input(routing.count);
    let [gate, up] = [(); 2].map(|()| b.matrix(format, routing.count * inner_width, width));
    let down_format = if inner_width.is_multiple_of(32) { Format::Q8_0 } else { Format::F16 };
    let down = b.matrix(down_format, routing.count * width, inner_width);
    let biases = routing.sigmoid.then(|| b.vector(routing.count, -0.1..0.1));
    let gains = Some(b.vector(routing.count, 0.5..1.5));
    // gpt-oss has its experts in this format. The biases of gate and up reach beyond its activation's limit.
    let is_clamped = format == Format::MXFP4;
    let activation = if is_clamped { Activation::ClampedSilu } else { Activation::Gelu };
    let projection_biases = is_clamped.then(|| ExpertBiases {
        gate: b.vector(routing.count * inner_width, -8.0..8.0),
        up: b.vector(routing.count * inner_width, -8.0..8.0),
        down: b.vector(routing.count * width, -1.0..1.0),
    });
    let op = Op::Experts { x, scores, gate, up, down, projection_biases, activation, routing, biases, gains };
    let mut out = b.push(op, width);
    if is_clamped {
        out = b.push(Op::Scale { x: out, by: 0.05, weight: None }, width);
    }
    let prepared = b.prepared(out);
    b.finish(format!("mixture of {} {format} experts", routing.count), &[out, prepared], Step::usual())
}

/// A convolution, a delay and the delta rule, with heads like those of `kind`.
pub(super) fn recurrent(kind: Delta) -> Problem {
    const TAPS: usize = 4;
    let shape = Delta { key_heads: 1, heads: 2, ..kind };
    let channels = shape.input_len();
    let decays = shape.heads * shape.decays();
    let mut b = Builder::new();
    let delta_state = (TAPS - 1) * channels;
    let delay_state = delta_state + shape.state_len();
    b.graph.cache.state_len = delay_state + channels;
    let [x, forget, strength] = [channels, decays, shape.heads].map(|width| b.input(width));
    let weight = b.vector(channels * TAPS, -1.0..1.0);
    let x = b.push(Op::Convolve { x, weight, state: 0 }, channels);
    let rate = b.vector(shape.heads, -0.5..-0.1);
    let bias = b.vector(decays, -1.0..1.0);
    let op = Op::Delta { x, forget, strength, rate, bias, shape, state: delta_state };
    let out = b.push(op, shape.heads * shape.value_width);
    let delayed = b.push(Op::Delay { x, state: delay_state }, channels);
    b.finish(format!("delta rule on keys of {}", shape.key_width), &[out, delayed], Step::usual())
}

pub(super) fn by_head(format: Format, cols: usize) -> Problem {
    const HEADS: usize = 3;
    const ROWS: usize = 40;
    let mut b = Builder::new();
    let x = b.matmul_input(HEADS * cols);
    let weight = b.matrix(format, HEADS * ROWS, cols);
    let out = b.push(Op::ByHead { x, weight, heads: HEADS }, HEADS * ROWS);
    b.finish(format!("{format} matmul by head"), &[out], Step::usual())
}

/// The squares of a grid of 8 × 8 patches.
pub(super) fn merge(mean: bool) -> Problem {
    const WIDTH: usize = 24;
    let mut b = Builder::new();
    let x = b.input(WIDTH);
    let table = b.vector(64 * WIDTH, -1.0..1.0);
    let x = b.push(Op::AddRows { x, table }, WIDTH);
    let out = b.push(Op::Merge { x, side: 8, factor: 2, mean }, if mean { WIDTH } else { 4 * WIDTH });
    let prepared = b.prepared(out);
    let name = if mean { "pooling of patches" } else { "pixel shuffle" };
    b.finish(name.to_owned(), &[out, prepared], vec![Step { wanted: 16, ..Step::of(&[64]) }])
}

/// Every op on single rows. A norm is taken of the whole `width`, and of each `part` of it.
pub(super) fn rows(width: usize, part: usize) -> Problem {
    let mut b = Builder::new();
    let [x, y] = [(); 2].map(|()| b.input(width));
    let gate = b.input(1);
    let [weight, bias] = [(); 2].map(|()| b.vector(width, 0.5..1.5));
    let factor = Some(b.vector(1, 0.5..1.5));
    let mut values = vec![b.rms_norm(x, width), b.rms_norm(x, part)];
    let ops = [
        Op::LayerNorm { x, weight, bias, epsilon: 0.01 },
        Op::Add { a: x, b: y },
        Op::Scale { x, by: 2.0, weight: factor },
        Op::Weigh { x, gate },
        Op::Cap { x, cap: 0.7 },
        Op::Clamp { x, min: -0.3, max: 0.6 },
        Op::Standardize { x, bias, scale: weight },
        Op::Activate { x, activation: Activation::Silu, up: Some(y) },
        Op::Activate { x, activation: Activation::Gelu, up: None },
        Op::Activate { x, activation: Activation::ExactGelu, up: None },
        Op::Activate { x, activation: Activation::Sigmoid, up: None },
    ];
    values.extend(ops.map(|op| b.push(op, width)));
    let parts = width / part;
    let slice = b.push(Op::Slice { x, each: part, first: 1, len: part - 3 }, parts * (part - 3));
    values.push(b.push(Op::Join { a: slice, b: y, parts }, b.width(slice) + width));
    for index in 0..4 {
        values.push(b.prepared(values[index]));
    }
    b.finish("norms, activations and other ops on rows".to_owned(), &values, Step::usual())
}
