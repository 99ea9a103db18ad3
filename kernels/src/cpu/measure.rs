//! Microbenchmarks: the machine's roofline ceilings, and the times of single ops on synthetic operands.

use std::hint::black_box;
use std::io;
use std::time::{Duration, Instant};

use super::attention::{CacheFormat, Layer, PagePool, Rotation, Schedule, Shape, Slabs, slab_len};
use super::isa::{LANES, Simd, vectorized};
use super::matmul::{Layout, Matrix, Product, STRIP};
use super::memory::{at, prefetch};
use super::{Buffer, Kernels, Team};
use crate::formats::Format;
use crate::ops::{AttentionSequence, PAGE_TOKENS};

/// Bytes that a benchmark cycles through. They outgrow the caches, as a model's weights and KV pages do.
const COLD_BYTES: usize = 512 << 20;

/// Bytes that one task of the bandwidth test reads.
const READ_TASK: usize = 1 << 20;

/// How long an op is repeated.
const TIME_PER_OP: Duration = Duration::from_millis(600);

/// The median time of `op`, which gets the number of its call.
fn median_time(mut op: impl FnMut(usize)) -> Duration {
    let start = Instant::now();
    let mut times = Vec::new();
    while times.len() < 3 || start.elapsed() < TIME_PER_OP {
        let start = Instant::now();
        op(times.len());
        times.push(start.elapsed());
    }
    times.sort_unstable();
    times[times.len() / 2]
}

/// How often each ceiling is measured.
const MEASUREMENTS: usize = 12;

/// Units a second, in one run of `op`, which does `units`.
fn rate(units: usize, op: impl FnOnce()) -> f64 {
    let start = Instant::now();
    op();
    units as f64 / start.elapsed().as_secs_f64()
}

/// The best rate that each of `probes` gives. They take turns, so that each is spread over the whole measurement. A
/// neighbour, or two threads that the system has put on one core, can halve every run in a tenth of a second.
fn best_rates<const N: usize>(probes: [&dyn Fn() -> f64; N]) -> [f64; N] {
    let mut best = [0.0_f64; N];
    for _ in 0..MEASUREMENTS {
        for (best, probe) in best.iter_mut().zip(probes) {
            *best = best.max(probe());
        }
    }
    best
}

/// The most that a team can do in a second, of each kind of work alone.
#[derive(Clone, Copy, Debug)]
pub struct Peaks {
    /// Bytes read from memory.
    pub bytes: f64,
    /// Multiply-adds of bytes.
    pub integer_macs: f64,
    /// Multiply-adds of `f32`.
    pub float_macs: f64,
}

fn noise(len: usize) -> Vec<f32> {
    (0..len as u32).map(|index| (index.wrapping_mul(2_654_435_761) >> 16) as f32 / 32768.0 - 1.0).collect()
}

/// Steps of a peak loop in one task.
const ROUNDS: usize = 200_000;

/// Sums in flight: enough to hide an instruction's latency, and few enough to stay in registers.
const fn chains<S: Simd>() -> usize {
    if S::MANY_REGISTERS { 12 } else { 6 }
}

impl Kernels {
    /// Measures the team's peaks, which takes a second or two.
    pub fn peaks(&self, team: &Team) -> io::Result<Peaks> {
        let mut cold = Buffer::new(COLD_BYTES)?;
        team.for_chunks(&mut cold, READ_TASK, |_, bytes| bytes.fill(1));
        // Processors differ in how many sequential reads at once they like best.
        let bandwidth =
            || [1, 4, 8].map(|streams| self.read_rate(team, &cold, streams)).into_iter().fold(0.0, f64::max);
        let [bytes, integer_macs, float_macs] =
            best_rates([&bandwidth, &|| self.integer_rate(team), &|| self.float_rate(team)]);
        Ok(Peaks { bytes, integer_macs, float_macs })
    }

    /// Bytes a second that the team reads from `cold`, each thread in this many sequential runs at once.
    fn read_rate(&self, team: &Team, cold: &[u8], streams: usize) -> f64 {
        let read = |task: usize, _| {
            vectorized!(self.isa, |simd| {
                let mut all = simd.splat_word(0);
                for line in (0..READ_TASK / streams).step_by(64) {
                    for stream in 0..streams {
                        let start = stream * (COLD_BYTES / streams - 4160) + task * READ_TASK / streams + line;
                        prefetch(cold.as_ptr(), start + 1024);
                        all = simd.or(all, simd.load_words(at(cold, start)));
                    }
                }
                black_box(all);
            });
        };
        rate(COLD_BYTES, || team.run(COLD_BYTES / READ_TASK, read))
    }

    /// Multiply-adds of bytes a second, in a loop that does nothing else.
    fn integer_rate(&self, team: &Team) -> f64 {
        #[inline(always)]
        fn spin<S: Simd>(simd: S) {
            // Inputs are loaded, so that no product can be hoisted out of the loop. With AVX-512, a load for each
            // product would halve the rate, so there each input meets several vectors of codes.
            let vectors = if S::MANY_REGISTERS { 4 } else { 1 };
            let mut codes = [simd.splat_word(0); 4];
            for codes in &mut codes {
                *codes = simd.load_words(&black_box([1; 64]));
            }
            let mut sums = [simd.splat_word(0); 12];
            let inputs = black_box([1; 96]);
            for _ in 0..ROUNDS / 8 / vectors {
                for inputs in black_box(&inputs).chunks_exact(chains::<S>() / vectors) {
                    for (chain, sum) in sums[..chains::<S>()].iter_mut().enumerate() {
                        *sum = simd.dot(*sum, codes[chain % vectors], simd.splat_word(inputs[chain / vectors]));
                    }
                }
            }
            black_box(sums);
        }
        let tasks = 4 * team.threads();
        rate(tasks * ROUNDS * 12 * 4 * LANES, || team.run(tasks, |_, _| vectorized!(self.isa, |simd| spin(simd))))
    }

    /// Multiply-adds of `f32` a second, in a loop that does nothing else.
    fn float_rate(&self, team: &Team) -> f64 {
        #[inline(always)]
        fn spin<S: Simd>(simd: S) {
            let mut sums = black_box([simd.splat(1.0); 12]);
            let half = simd.splat(black_box(0.5));
            for _ in 0..ROUNDS * 12 / chains::<S>() {
                sums[..chains::<S>()].iter_mut().for_each(
                    #[inline(always)]
                    |sum| *sum = simd.fma(*sum, half, half),
                );
            }
            black_box(sums);
        }
        let tasks = 4 * team.threads();
        rate(tasks * ROUNDS * 12 * LANES, || team.run(tasks, |_, _| vectorized!(self.isa, |simd| spin(simd))))
    }

    /// Times a matmul of shape `[tokens, rows, cols]`, whose weights are not in the cache. It also returns their bytes.
    pub fn time_matmul(&self, team: &Team, format: Format, shape: [usize; 3]) -> io::Result<(Duration, usize)> {
        let [tokens, rows, cols] = shape;
        let layout = self.layout(format, rows, cols);
        let bytes = layout.bytes();
        let mut one = Buffer::new(bytes)?;
        // In any format, bytes like these decode to numbers that are neither tiny nor huge.
        let raw: Vec<u8> =
            noise(format.bytes(STRIP * cols)).iter().map(|value| 0x70 | value.to_bits() as u8 & 7).collect();
        layout.strips(&mut one).for_each(|(_, mut strip)| layout.pack(&raw, &mut strip));
        let copies = COLD_BYTES.div_ceil(bytes);
        let mut data = Buffer::new(copies * bytes)?;
        let mut workspace = Buffer::new(Layout::prepared_bytes([&layout], tokens))?;
        team.for_chunks(&mut data, bytes, |_, to| to.copy_from_slice(&one));
        let x = noise(tokens * cols);
        let mut out = Buffer::new(4 * tokens * rows)?;
        let time = median_time(|call| {
            let weight = Matrix { layout: &layout, data: &data[call % copies * bytes..][..bytes] };
            let out = bytemuck::cast_slice_mut(&mut out);
            self.matmul(team, &x, cols, &mut workspace, [Product::new(weight, out)]);
        });
        Ok((time, bytes))
    }

    /// Times the attention of `tokens` after `depth` earlier ones, whose pages are not in the cache. `layer` has the KV
    /// heads of one layer, and each has `group` query heads.
    pub fn time_attention(
        &self,
        team: &Team,
        layer: Shape,
        group: usize,
        tokens: usize,
        depth: usize,
    ) -> io::Result<Duration> {
        let Shape { heads, key_width: width, .. } = layer;
        let table: Vec<u32> = (0..(depth + tokens).div_ceil(PAGE_TOKENS) as u32).collect();
        let shape = Shape { layers: COLD_BYTES.div_ceil(table.len() * layer.page_bytes()), ..layer };
        let mut pages = PagePool::new(shape, Rotation { frequencies: vec![0.01; width / 2], ..Rotation::default() });
        pages.grow(table.len())?;
        let halves = noise(PAGE_TOKENS * shape.layers * heads * 2 * width).into_iter().map(half::f16::from_f32);
        let halves = Vec::from_iter(halves.flat_map(half::f16::to_le_bytes));
        let mut page = Vec::new();
        Shape { format: CacheFormat::F16, ..shape }.convert(&halves, shape.format, &mut page);
        pages.import(0, &page);
        table[1..].iter().for_each(|&page| pages.copy((0, 0), (page, 0), PAGE_TOKENS, 0));
        let mut slabs = Slabs::default();
        slabs.resize(0, slab_len(&shape, group, depth + tokens));
        let sequence = AttentionSequence::causal(0, depth, tokens, &table);
        let mut schedule = Schedule::default();
        schedule.plan(&pages, group, None, [sequence]);
        let q = noise(tokens * heads * group * width);
        let kv = noise(tokens * heads * width);
        let mut out = vec![0.0; q.len()];
        let scale = 1.0 / (width as f32).sqrt();
        Ok(median_time(|call| {
            let layer =
                Layer { index: call % shape.layers, q: &q, kv: Some([&kv, &kv]), scale, bias: None, wanted: None };
            self.attention(team, &mut pages, &mut slabs, &schedule, layer, &mut out);
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_slow_spell_lowers_no_peak() {
        // The machine runs at half speed for two thirds of the measurement, starting at any time.
        for start in 0..=MEASUREMENTS {
            let clock = Cell::new(0);
            let probe = |peak: f64| {
                let now = clock.replace(clock.get() + 1);
                if (start..start + 2 * MEASUREMENTS).contains(&now) { peak / 2.0 } else { peak }
            };
            assert_eq!(best_rates([&|| probe(20.0), &|| probe(700.0), &|| probe(180.0)]), [20.0, 700.0, 180.0]);
        }
    }
}
