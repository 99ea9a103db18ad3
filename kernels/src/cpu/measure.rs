//! What this machine can do at best, and single ops on made-up operands.

use std::hint::black_box;
use std::io;
use std::time::{Duration, Instant};

use super::attention::{Layer, PAGE_TOKENS, Pages, Rotation, Run, Schedule, Shape, Slabs, slab_len};
use super::isa::{LANES, Simd, vectorized};
use super::matmul::{Layout, Matrix, Product, STRIP};
use super::memory::{at, prefetch};
use super::{Buffer, Kernels, Team};
use crate::formats::Format;

/// More than a cache holds, as a model's weights and pages are.
const COLD_BYTES: usize = 512 << 20;

/// How long an op is repeated.
const PATIENCE: Duration = Duration::from_millis(600);

/// The median time of `op`, which gets the number of its call.
fn median_time(mut op: impl FnMut(usize)) -> Duration {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || start.elapsed() < PATIENCE {
        let start = Instant::now();
        op(times.len());
        times.push(start.elapsed());
    }
    times.sort_unstable();
    times[times.len() / 2]
}

/// Units a second, at the best of a few runs of `op`, which does `units`.
fn best_rate(units: usize, op: impl Fn()) -> f64 {
    let seconds = |_| {
        let start = Instant::now();
        op();
        start.elapsed().as_secs_f64()
    };
    units as f64 / (0..12).map(seconds).fold(f64::INFINITY, f64::min)
}

fn noise(len: usize) -> Vec<f32> {
    (0..len as u32).map(|index| (index.wrapping_mul(2_654_435_761) >> 16) as f32 / 32768.0 - 1.0).collect()
}

/// Steps of a peak loop in one task.
const ROUNDS: usize = 200_000;

/// Sums in flight: enough to hide an instruction's latency, and few enough to stay in registers.
const fn chains<S: Simd>() -> usize {
    if S::ROOMY { 12 } else { 6 }
}

impl Kernels {
    /// Bytes a second that the team reads from memory.
    pub fn bandwidth(&self, team: &Team) -> io::Result<f64> {
        const TASK: usize = 1 << 20;
        let mut buffer = Buffer::new(COLD_BYTES)?;
        team.for_chunks(&mut buffer, TASK, |_, bytes| bytes.fill(1));
        let read = |streams: usize| {
            team.run(COLD_BYTES / TASK, |task, _| {
                let buffer = &buffer[..];
                vectorized!(self.isa, |simd| {
                    let mut all = simd.splat_word(0);
                    for line in (0..TASK / streams).step_by(64) {
                        for stream in 0..streams {
                            let start = stream * (COLD_BYTES / streams - 4160) + task * TASK / streams + line;
                            prefetch(buffer.as_ptr(), start + 1024);
                            all = simd.or(all, simd.load_words(at(buffer, start)));
                        }
                    }
                    black_box(all);
                });
            });
        };
        // Processors differ in how many sequential reads at once they like best.
        Ok([1, 4, 8].map(|streams| best_rate(COLD_BYTES, || read(streams))).into_iter().fold(0.0, f64::max))
    }

    /// Multiply-adds of bytes a second, with nothing else to do.
    pub fn integer_peak(&self, team: &Team) -> f64 {
        #[inline(always)]
        fn spin<S: Simd>(simd: S) {
            let (mut sums, codes) = ([simd.splat_word(0); 12], simd.load_words(&black_box([1; 64])));
            let inputs = black_box([1; 96]);
            for _ in 0..ROUNDS / 8 {
                for inputs in black_box(&inputs).chunks_exact(chains::<S>()) {
                    for (sum, &input) in sums.iter_mut().zip(inputs) {
                        *sum = simd.dot(*sum, codes, simd.splat_word(input));
                    }
                }
            }
            black_box(sums);
        }
        let tasks = 4 * team.threads();
        best_rate(tasks * ROUNDS * 12 * 4 * LANES, || team.run(tasks, |_, _| vectorized!(self.isa, |simd| spin(simd))))
    }

    /// Multiply-adds of `f32` a second, with nothing else to do.
    pub fn float_peak(&self, team: &Team) -> f64 {
        #[inline(always)]
        fn spin<S: Simd>(simd: S) {
            let (mut sums, half) = (black_box([simd.splat(1.0); 12]), simd.splat(black_box(0.5)));
            for _ in 0..ROUNDS * 12 / chains::<S>() {
                sums[..chains::<S>()].iter_mut().for_each(
                    #[inline(always)]
                    |sum| *sum = simd.fma(*sum, half, half),
                );
            }
            black_box(sums);
        }
        let tasks = 4 * team.threads();
        best_rate(tasks * ROUNDS * 12 * LANES, || team.run(tasks, |_, _| vectorized!(self.isa, |simd| spin(simd))))
    }

    /// The time of `tokens` by a matrix of `rows` and `cols` that comes from memory, and that matrix's bytes.
    pub fn time_matmul(&self, team: &Team, format: Format, shape: [usize; 3]) -> io::Result<(Duration, usize)> {
        let [tokens, rows, cols] = shape;
        let layout = self.layout(format, rows, cols);
        let (mut one, bytes) = (Buffer::new(layout.bytes())?, layout.bytes());
        // In any format, bytes like these spell numbers that are neither tiny nor huge.
        let raw: Vec<u8> =
            noise(format.bytes(STRIP * cols)).iter().map(|value| 0x70 | value.to_bits() as u8 & 7).collect();
        layout.strips(&mut one).for_each(|mut strip| layout.pack(&raw, &mut strip));
        let copies = COLD_BYTES.div_ceil(bytes);
        let (mut data, mut space) =
            (Buffer::new(copies * bytes)?, Buffer::new(Layout::prepared_bytes([&layout], tokens))?);
        team.for_chunks(&mut data, bytes, |_, to| to.copy_from_slice(&one));
        let (x, mut out) = (noise(tokens * cols), Buffer::new(4 * tokens * rows)?);
        let time = median_time(|call| {
            let weight = Matrix { layout: &layout, data: &data[call % copies * bytes..][..bytes] };
            let out = bytemuck::cast_slice_mut(&mut out);
            self.matmul(
                team,
                &x,
                cols,
                &mut space,
                [Product { weight, bias: None, activation: None, up: None, residual: None, out }],
            );
        });
        Ok((time, bytes))
    }

    /// The time of `tokens` after `depth` others whose pages come from memory, with `heads` KV heads of `width`
    /// elements and `group` query heads for each.
    pub fn time_attention(&self, team: &Team, heads: usize, group: usize, shape: [usize; 3]) -> io::Result<Duration> {
        let [tokens, depth, width] = shape;
        let table: Vec<u32> = (0..(depth + tokens).div_ceil(PAGE_TOKENS) as u32).collect();
        let mut shape = Shape { layers: 1, heads, key_width: width, value_width: width };
        shape.layers = COLD_BYTES.div_ceil(table.len() * shape.page_bytes());
        let mut pages = Pages::new(shape, Rotation { adjacent: false, frequencies: vec![0.01; width / 2] });
        pages.grow(table.len())?;
        let halves = noise(PAGE_TOKENS * shape.layers * heads * 2 * width).into_iter().map(half::f16::from_f32);
        pages.import(0, &halves.flat_map(half::f16::to_le_bytes).collect::<Vec<_>>());
        table[1..].iter().for_each(|&page| pages.copy((0, 0), (page, 0), PAGE_TOKENS, 0));
        let (mut slabs, mut schedule) = (Slabs::default(), Schedule::default());
        slabs.resize(0, slab_len(&shape, group, depth + tokens));
        schedule.plan(
            &pages,
            group,
            None,
            [Run { slab: 0, position: depth, len: tokens, pages: &table, mutual: false }],
        );
        let (q, kv) = (noise(tokens * heads * group * width), noise(tokens * heads * width));
        let (mut out, scale) = (vec![0.0; q.len()], (width as f32).powf(-0.5));
        Ok(median_time(|call| {
            let layer = Layer { index: call % shape.layers, q: &q, kv: Some([&kv, &kv]), scale, wanted: None };
            self.attention(team, &mut pages, &mut slabs, &schedule, layer, &mut out);
        }))
    }
}
