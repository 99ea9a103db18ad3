//! Making a problem: a small graph, its random weights, and the steps to run it through.

use std::ops::Range;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tallow_kernels::formats::{Format, quantize};
use tallow_models::graph::{Cache, Graph, Index, Node, Op, ValueId, Weight, WeightId};

use crate::{CacheType, Result};

/// The rows of a problem's embedding tables. It is prime, so that tokens repeat at no round distance.
pub(super) const VOCABULARY: usize = 53;

/// A quantized weight is made of this many different blocks. It takes many draws to find each.
const DISTINCT_BLOCKS: usize = 24;

/// The token that a stream has at a position.
pub(super) fn token(stream: usize, position: usize) -> u32 {
    ((7 * position + 19 * stream + position / VOCABULARY) % VOCABULARY) as u32
}

#[derive(Clone)]
pub(super) struct Step {
    /// The tokens that each stream adds.
    pub lens: Vec<usize>,
    /// How many of each stream's last tokens have their outputs compared.
    pub wanted: usize,
    pub bidirectional: bool,
    /// Unless it is 0, the first stream's last page is first moved, and its keys are rotated by this many positions.
    pub shift: isize,
}

impl Step {
    pub fn of(lens: &[usize]) -> Step {
        Step { lens: lens.to_vec(), wanted: 12, bidirectional: false, shift: 0 }
    }

    /// Steps that reach the wide kernels with 64 and 32 tokens, the narrow ones with 16 and 8, and a graph's replay.
    pub fn usual() -> Vec<Step> {
        [&[67, 3][..], &[2, 19], &[9, 2], &[1, 2], &[2, 1]].map(Step::of).into()
    }
}

pub(super) struct Problem {
    /// What a fault's report calls it.
    pub name: String,
    pub graph: Graph,
    pub steps: Vec<Step>,
    pub cache_type: CacheType,
    /// The bytes of each weight. A weight's name is its index here.
    weights: Vec<Vec<u8>>,
}

impl Problem {
    pub fn with_cache(mut self, cache_type: CacheType) -> Problem {
        if cache_type != self.cache_type {
            self.name += &format!(" with a {cache_type} cache");
            self.cache_type = cache_type;
        }
        self
    }

    pub fn read(&self, weight: &Weight, rows: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let all = &self.weights[weight.name.parse::<usize>().expect("its name is its index")];
        let row_bytes = weight.format.bytes(weight.cols);
        out.extend(&all[rows.start * row_bytes..rows.end * row_bytes]);
        Ok(())
    }
}

pub(super) struct Builder {
    pub graph: Graph,
    weights: Vec<Vec<u8>>,
    random: StdRng,
}

impl Builder {
    pub fn new() -> Builder {
        let graph = Graph { nodes: Vec::new(), weights: Vec::new(), cache: Cache::default(), hidden: None, head: None };
        Builder { graph, weights: Vec::new(), random: StdRng::seed_from_u64(0) }
    }

    pub fn push(&mut self, op: Op, width: usize) -> ValueId {
        self.graph.nodes.push(Node { op, width, layer: None });
        ValueId(self.graph.nodes.len() - 1)
    }

    pub fn width(&self, value: ValueId) -> usize {
        self.graph.nodes[value.0].width
    }

    fn add_weight(&mut self, format: Format, rows: usize, cols: usize, bytes: Vec<u8>) -> WeightId {
        let name = self.weights.len().to_string();
        self.graph.weights.push(Weight { name, rows, cols, format, transform: Default::default() });
        self.weights.push(bytes);
        WeightId(self.weights.len() - 1)
    }

    /// Random floats in `range`, as one row.
    pub fn vector(&mut self, len: usize, range: Range<f32>) -> WeightId {
        let bytes = (0..len).flat_map(|_| self.random.random_range(range.clone()).to_le_bytes()).collect();
        self.add_weight(Format::F32, 1, len, bytes)
    }

    /// A matrix of random values within ±1.
    pub fn matrix(&mut self, format: Format, rows: usize, cols: usize) -> WeightId {
        let mut bytes = Vec::new();
        if format.block_len() == 1 {
            let values = Vec::from_iter((0..rows * cols).map(|_| self.random.random_range(-1.0..1.0)));
            quantize(format, &values, &mut bytes).expect("any float format can be written");
        } else {
            let blocks = Vec::from_iter((0..DISTINCT_BLOCKS).map(|_| self.block(format)));
            for _ in 0..rows * cols / format.block_len() {
                bytes.extend(blocks.choose(&mut self.random).expect("there are some"));
            }
        }
        self.add_weight(format, rows, cols, bytes)
    }

    /// Random bytes that happen to be a block of moderate values. Most formats cannot be written in any other way.
    fn block(&mut self, format: Format) -> Vec<u8> {
        let mut bytes = vec![0; format.block_bytes()];
        let mut values = vec![0.0; format.block_len()];
        loop {
            self.random.fill(&mut bytes[..]);
            format.dequantize(&bytes, &mut values);
            let spread = values.iter().fold(0.0, |most: f32, value| most.max((value - values[0]).abs()));
            if spread > 0.2 && values.iter().all(|value| value.abs() < 1.0) {
                return bytes;
            }
        }
    }

    /// Each token's row of a new table.
    pub fn lookup(&mut self, format: Format, width: usize, scale: f32) -> ValueId {
        let table = self.matrix(format, VOCABULARY, width);
        self.push(Op::Embed { table, scale, by: Index::Token }, width)
    }

    /// A random row for each token, within ±1. Both executors get it to the bit.
    pub fn input(&mut self, width: usize) -> ValueId {
        self.lookup(Format::F32, width, 1.0)
    }

    /// An input whose product with a [`Builder::matrix`] is of about the size 1.
    pub fn matmul_input(&mut self, width: usize) -> ValueId {
        self.lookup(Format::F32, width, 4.0 / (width as f32).sqrt())
    }

    pub fn matmul(&mut self, x: ValueId, format: Format, rows: usize, bias: Option<WeightId>) -> ValueId {
        let weight = self.matrix(format, rows, self.width(x));
        self.push(Op::MatMul { x, weight, bias }, rows)
    }

    pub fn rms_norm(&mut self, x: ValueId, len: usize) -> ValueId {
        let weight = Some(self.vector(len, 0.5..1.5));
        self.push(Op::RmsNorm { x, len, weight, epsilon: 0.01 }, self.width(x))
    }

    /// The product of `x` by a Q8_0 matrix, which shows whether `x` was prepared rightly. It is of about `x`'s size.
    pub fn prepared(&mut self, x: ValueId) -> ValueId {
        let width = self.width(x);
        let product = self.matmul(x, if width.is_multiple_of(32) { Format::Q8_0 } else { Format::F32 }, 5, None);
        self.push(Op::Scale { x: product, by: 1.0 / (width as f32).sqrt(), weight: None }, 5)
    }

    /// The problem whose output is these values side by side.
    pub fn finish(mut self, name: String, values: &[ValueId], steps: Vec<Step>) -> Problem {
        let join = |a, b| self.push(Op::Join { a, b, parts: 1 }, self.width(a) + self.width(b));
        let x = values.iter().copied().reduce(join).expect("a problem has an output");
        if self.graph.first_selected() == self.graph.nodes.len() {
            self.push(Op::Select { x }, self.width(x));
        }
        Problem { name, graph: self.graph, steps, cache_type: CacheType::F16, weights: self.weights }
    }
}
