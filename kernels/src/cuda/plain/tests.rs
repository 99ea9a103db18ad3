//! Each kernel against its formula in `f64`, and attention also against the CPU's kernel.
//!
//! `TALLOW_TEST_CUDA` is `gpu`, or the emulator that `kernels/cuda/host/build.sh` built.

use std::process::{Command, Stdio};

use candle_core::{DType, Device};
use half::f16;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use super::*;
use crate::cpu::attention::{CacheFormat, Layer, PagePool, Rotation, Schedule, Shape, Slabs, slab_len};
use crate::cpu::recurrent::{self, States};
use crate::cpu::{Isa, Kernels, Team};
use crate::cuda::Emulator;
use crate::ops::{AttentionSequence, Gates, PAGE_TOKENS, RecurrentSequence};

const ORDERS: [&str; 3] = ["forward", "backward", "shuffled"];

struct Rig {
    gpu: Gpu,
    device: Device,
}

impl Rig {
    fn new(order: &str, left_out: Option<&str>) -> Rig {
        let target = std::env::var("TALLOW_TEST_CUDA").expect("TALLOW_TEST_CUDA");
        if target == "gpu" {
            let gpu = Gpu::open(0).unwrap();
            return Rig { device: gpu.device().clone(), gpu };
        }
        let mut command = Command::new(target);
        command.arg(order).args(left_out).stderr(if left_out.is_some() { Stdio::null() } else { Stdio::inherit() });
        Rig { gpu: Gpu::emulated(Emulator::start(&mut command).unwrap()), device: Device::Cpu }
    }

    fn tensor(&self, values: &[f32], width: usize) -> Result<Tensor> {
        Tensor::from_slice(values, ((), width), &self.device)
    }
}

fn noise(random: &mut StdRng, len: usize) -> Vec<f32> {
    (0..len).map(|_| random.random_range(-1.0..1.0)).collect()
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

/// NaN is expected where nothing was written.
fn close(what: &str, got: &[f32], expected: &[f64], tolerance: f64) -> Result<()> {
    let differs = |&(&got, &expected): &(&f32, &f64)| {
        !((f64::from(got) - expected).abs() <= tolerance || got.is_nan() && expected.is_nan())
    };
    let first = got.iter().zip(expected).find(differs);
    if got.len() != expected.len() || first.is_some() {
        bail!("{what}: {first:?}");
    }
    Ok(())
}

fn turned(rotation: &Rotation, head: &[f64], position: isize) -> Vec<f64> {
    let mut out = head.to_vec();
    let pairs = rotation.frequencies.len();
    for (pair, frequency) in rotation.frequencies.iter().enumerate() {
        let (a, b) = if rotation.adjacent { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
        let (sin, cos) = f64::from(frequency * position as f32).sin_cos();
        (out[a], out[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
    }
    out
}

fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

/// A ragged batch over shuffled pages, of which the streams share the first. Rows that hold no token are NaN.
struct Case {
    heads: Heads,
    group: usize,
    rotation: Rotation,
    mask: Mask,
    /// Each run's position, length, pages and whether it is bidirectional.
    runs: Vec<(usize, usize, Vec<u32>, bool)>,
    pool: Vec<f32>,
    qkv: [Vec<f32>; 3],
}

impl Case {
    fn new(seed: u64) -> Case {
        const WIDTHS: [(usize, usize); 7] =
            [(40, 48), (32, 32), (64, 64), (72, 72), (128, 128), (256, 256), (576, 512)];
        let random = &mut StdRng::seed_from_u64(seed);
        let (key_width, value_width) = WIDTHS[seed as usize % WIDTHS.len()];
        let heads = Heads { count: if key_width > 72 { 1 } else { 2 }, key_width, value_width, latent: false };
        let group = if key_width > 128 { 2 } else { [3, 1, 11, 2, 4][seed as usize % 5] };
        let pairs = *[key_width / 2, key_width / 2, 8, 0].choose(random).unwrap();
        let frequencies = (0..pairs).map(|pair| 1e4f32.powf(-(pair as f32) / pairs as f32)).collect();
        let sliding_window = (seed % 3 == 2).then(|| random.random_range(1..70));
        let mask = Mask { scale: 4.0 / (key_width as f32).sqrt(), sliding_window, cap: (seed % 4 == 3).then_some(1.5) };

        // The last run is a long one, so that a stray row falls off the batch's end.
        let shapes =
            [(random.random_range(257..330), 1), (0, random.random_range(1..9)), (random.random_range(32..70), 1)];
        let shapes = shapes.into_iter().chain([(random.random_range(32..50), random.random_range(17..31))]);
        let mut free = Vec::from_iter(0..20);
        free.shuffle(random);
        let shared = free.pop().unwrap();
        let mut pool = vec![f32::NAN; 20 * PAGE_TOKENS * heads.row_len()];
        let mut runs = Vec::new();
        for (position, len) in shapes {
            let page = |index| if index == 0 && position >= PAGE_TOKENS { shared } else { free.pop().unwrap() };
            let pages = Vec::from_iter((0..usize::div_ceil(position + len, PAGE_TOKENS)).map(page));
            for at in 0..position {
                let row = &mut pool[Case::row(&pages, at) * heads.row_len()..][..heads.row_len()];
                row.fill_with(|| f16::from_f32(random.random_range(-1.0..1.0)).to_f32());
            }
            runs.push((position, len, pages, random.random_bool(0.3)));
        }
        let tokens = runs.iter().map(|run| run.1).sum::<usize>() * heads.count;
        let qkv = [group * key_width, key_width, value_width].map(|width| noise(random, tokens * width));
        Case {
            heads,
            group,
            rotation: Rotation { adjacent: random.random(), frequencies, ..Rotation::default() },
            mask,
            runs,
            pool,
            qkv,
        }
    }

    fn row(pages: &[u32], position: usize) -> usize {
        pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
    }

    fn runs(&self) -> Vec<AttentionSequence<'_>> {
        let runs = self.runs.iter().enumerate();
        runs.map(|(slot, (position, len, pages, bidirectional))| AttentionSequence {
            lookahead: if *bidirectional { usize::MAX } else { 0 },
            ..AttentionSequence::causal(slot, *position, *len, pages)
        })
        .collect()
    }

    /// Each token's run and position.
    fn tokens(&self) -> impl Iterator<Item = (AttentionSequence<'_>, usize)> {
        self.runs()
            .into_iter()
            .flat_map(|run| (run.position..run.position + run.len).map(move |position| (run, position)))
    }

    fn stored(&self) -> Vec<f64> {
        let Heads { count, key_width, value_width, .. } = self.heads;
        let [_, k, v] = &self.qkv;
        let mut pool = wide(&self.pool);
        for (((run, position), k), v) in
            self.tokens().zip(k.chunks(count * key_width)).zip(v.chunks(count * value_width))
        {
            let row = k
                .chunks(key_width)
                .flat_map(|key| turned(&self.rotation, &wide(key), position as isize))
                .chain(wide(v));
            let to = &mut pool[Case::row(run.pages, position) * self.heads.row_len()..];
            to.iter_mut().zip(row).for_each(|(to, value)| *to = f16::from_f64(value).to_f64());
        }
        pool
    }

    fn attended(&self, pool: &[f64]) -> Vec<f64> {
        let Heads { count, key_width, value_width, .. } = self.heads;
        let mut queries = self.qkv[0].chunks(self.heads.key_width);
        let mut out = Vec::new();
        for ((run, position), head) in
            self.tokens().flat_map(|token| (0..count * self.group).map(move |head| (token, head / self.group)))
        {
            let query = turned(&self.rotation, &wide(queries.next().unwrap()), position as isize);
            let end = if run.lookahead > 0 { run.position + run.len } else { position + 1 };
            let seen = (position + 1).saturating_sub(self.mask.sliding_window.unwrap_or(usize::MAX))..end;
            let rows = Vec::from_iter(seen.map(|key| &pool[Case::row(run.pages, key) * self.heads.row_len()..]));
            let weights = Vec::from_iter(rows.iter().map(|row| {
                let score = query.iter().zip(&row[head * key_width..]).map(|(q, k)| q * k).sum::<f64>()
                    * f64::from(self.mask.scale);
                self.mask.cap.map_or(score, |cap| f64::from(cap) * (score / f64::from(cap)).tanh()).exp()
            }));
            let total = weights.iter().sum::<f64>();
            let first = count * key_width + head * value_width;
            out.extend(
                (first..first + value_width)
                    .map(|at| rows.iter().zip(&weights).map(|(row, weight)| row[at] * weight / total).sum::<f64>()),
            );
        }
        out
    }

    fn on_the_cpu(&self) -> Vec<f32> {
        let Heads { count: heads, key_width, value_width, .. } = self.heads;
        let [q, k, v] = &self.qkv;
        let shape = Shape { layers: 1, heads, key_width, value_width, latent: false, format: CacheFormat::F16 };
        let mut pages = PagePool::new(shape, self.rotation.clone());
        let mut slabs = Slabs::default();
        let mut schedule = Schedule::default();
        pages.grow(20).unwrap();
        for (page, rows) in (0..).zip(self.pool.chunks(PAGE_TOKENS * self.heads.row_len())) {
            pages.import(page, &Vec::from_iter(rows.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes())));
        }
        (0..self.runs.len()).for_each(|slot| slabs.resize(slot, slab_len(&shape, self.group, 512)));
        schedule.plan(&pages, self.group, self.mask.sliding_window, self.runs());
        let mut out = vec![0.0; q.len() / key_width * value_width];
        let Mask { scale, .. } = self.mask;
        let layer = Layer { index: 0, q, kv: Some([k, v]), scale, bias: None, wanted: None };
        Kernels::new(Isa::best()).attention(&Team::new(1), &mut pages, &mut slabs, &schedule, layer, &mut out);
        out
    }

    fn check(&self, rig: &Rig) -> Result<()> {
        let heads = self.heads;
        let tokens = self.tokens().count();
        let len = self.heads.row_len();
        let [q, k, v] = self.qkv.each_ref().map(|all| rig.tensor(all, all.len() / tokens).unwrap());
        let pool = rig.tensor(&self.pool, len)?.to_dtype(DType::F16)?;
        let rope = rope(&self.rotation.frequencies, &[], self.rotation.adjacent, &rig.device)?;
        let layer = Pages { pool: &pool, heads, rope: &rope };
        let step = Step::new(&self.runs(), heads, self.group, &rig.device)?;
        rig.gpu.store(layer, &step, &k, &v)?;
        close("store", &values(&pool)?, &self.stored(), 1.5e-3)?;

        let out = values(&rig.gpu.attend(layer, &step, &q, self.mask)?)?;
        let mut expected = wide(&values(&pool)?);
        close("attention", &out, &self.attended(&expected), 2e-3)?;
        if self.mask.cap.is_none() {
            close("attention beside the CPU's", &out, &wide(&self.on_the_cpu()), 3e-3)?;
        }

        let pages = &self.runs[0].2;
        for (from, to, tokens, shift) in [(0, 32, 32, 0), (69, 99, 20, -41)] {
            let from = Case::row(pages, from);
            let to = Case::row(pages, to);
            rig.gpu.copy_tokens(layer, TokenCopy { from, to, len: tokens, shift })?;
            expected.copy_within(from * len..(from + tokens) * len, to * len);
            for row in expected[to * len..][..tokens * len].chunks_mut(len) {
                for key in row.chunks_mut(heads.key_width).take(heads.count) {
                    key.copy_from_slice(&turned(&self.rotation, key, shift));
                }
            }
            close("copy", &values(&pool)?, &expected, if shift == 0 { 0.0 } else { 1.5e-3 })?;
        }
        Ok(())
    }
}

fn check_projector(rig: &Rig, seed: u64) -> Result<()> {
    let random = &mut StdRng::seed_from_u64(seed);
    let pools = seed.is_multiple_of(2);
    let factor = random.random_range(1..4);
    let width = random.random_range(130..200);
    let outputs = random.random_range(65..100);
    let side = 2 * factor;
    let inputs = if pools { width } else { width * factor * factor };
    let [x, weight, norm] = [side * side * width, outputs * inputs, width].map(|len| noise(random, len));
    let kernels = Kernels::new(Isa::best());
    let team = Team::new(1);
    let mut merged = vec![0.0; 4 * inputs];
    kernels.merge(&team, &x, width, crate::ops::Merge { side, factor, mean: pools }, &mut merged);
    if pools {
        kernels.rms_norm(&team, &merged.clone(), norm.len(), Some(&norm), 0.01, &mut merged);
    }
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    let expected =
        Vec::from_iter(merged.chunks(inputs).flat_map(|row| weight.chunks(inputs).map(|weights| dot(row, weights))));
    let weight = &rig.tensor(&weight, inputs)?;
    let norm = rig.tensor(&norm, width)?;
    let out = rig
        .gpu
        .project(&rig.tensor(&x, width)?, Projector { side, factor, norm: pools.then_some((&norm, 0.01)), weight })?;
    close("projector", &values(&out.unwrap())?, &expected, 1e-4)
}

/// A convolution and then the delta rule, on three streams, of which one begins and one takes snapshots. The CPU's
/// kernels are the reference.
fn check_recurrent(rig: &Rig, seed: u64) -> Result<()> {
    let random = &mut StdRng::seed_from_u64(seed);
    let shape = recurrent::tests::SHAPES[seed as usize % 3];
    let taps = 4;
    let channels = shape.input_len();
    let (x, gates) = recurrent::tests::operands(shape, 9);
    let offset = (taps - 1) * channels;
    let len = (taps - 1) * channels + shape.state_len();
    let runs = &[(2, 0, 1), (0, 1, 6), (1, 7, 2)].map(|(state, token, tokens)| RecurrentSequence {
        state: state * len,
        token,
        len: tokens,
        fresh: state == 1,
        snapshots: if tokens == 6 { [3, 5, 4].map(|snapshot| Some(snapshot * len)) } else { [None; _] },
    });
    let mut all = noise(random, 6 * len);
    let weights = noise(random, channels * taps);
    let Gates { forget, strength, rate, bias } = &gates;

    let states = &rig.tensor(&all, len)?;
    let uploaded = &RecurrentBatch::new(runs, &rig.device)?;
    let mixed = rig.gpu.convolve(&rig.tensor(&x, channels)?, &rig.tensor(&weights, taps)?, (states, 0), uploaded)?;
    let held = [forget, strength, rate, bias].map(|values| rig.tensor(values, 1).unwrap());
    let gates = Gates { forget: &held[0], strength: &held[1], rate: &held[2], bias: &held[3] };
    let out = values(&rig.gpu.delta(shape, &mixed, gates, (states, offset), uploaded)?)?;

    let kernels = Kernels::new(Isa::best());
    let team = &Team::new(1);
    let mut mixed = x.clone();
    let mut expected = out.clone();
    kernels.convolve(team, &x, &weights, taps, States { all: &mut all, offset: 0, sequences: runs }, &mut mixed);
    let gates = Gates::<&[f32]> { forget, strength, rate, bias };
    kernels.delta(team, shape, &mixed, gates, States { all: &mut all, offset, sequences: runs }, &mut expected);
    close("the delta rule", &out, &wide(&expected), 1e-5).and(close("states", &values(states)?, &wide(&all), 1e-5))
}

fn check_all(rig: &Rig, seed: u64) -> Result<()> {
    check_recurrent(rig, seed)?;
    check_projector(rig, seed)?;
    Case::new(seed).check(rig)
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn every_kernel_matches_its_reference_in_any_order_of_threads() {
    for (seed, order) in (0..21).zip(ORDERS.iter().flat_map(|order| [order; 7])) {
        let rig = Rig::new(order, None);
        check_all(&rig, seed).unwrap_or_else(|cause| panic!("seed {seed}: {cause}"));
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA to name the emulator"]
fn leaving_out_any_barrier_or_index_check_fails_that_test() {
    let mut marked = Vec::new();
    for name in ["decode.cu", "prefill.cu", "store.cu", "projector.cu"] {
        let source = std::fs::read_to_string(format!("{}/cuda/plain/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let lines =
            (1..).zip(source.lines()).filter(|(_, line)| line.contains("__syncthreads") || line.contains("WITHIN"));
        marked.extend(lines.map(|(number, _)| format!("{name}:{number}")));
    }
    assert!(marked.len() > 10);
    marked.retain(|place| {
        let rigs = ORDERS.iter().map(|order| Rig::new(order, Some(place)));
        (0..).zip(rigs).all(|(seed, rig)| check_all(&rig, seed).is_ok())
    });
    assert_eq!(marked, [""; 0], "no test needs these");
}
