//! Every variant, on every instruction set, against the textbook formula in `f64`.

use half::f16;

use super::super::testing::{assert_close, bits, values};
use super::*;
use crate::ops::AttentionSequence;

/// One stream's inputs, for the second of two layers.
struct Case {
    shape: Shape,
    rotation: Rotation,
    group: usize,
    sliding_window: Option<usize>,
    tokens: usize,
    q: Vec<f32>,
    k: Vec<f32>,
    v: Vec<f32>,
    bias: Option<ScoreBias<Vec<f32>>>,
}

const SCALE: f32 = 0.3;
const FORMATS: [CacheFormat; 2] = [CacheFormat::F16, CacheFormat::Int8];

impl Case {
    fn new(
        heads: usize,
        group: usize,
        widths: (usize, usize),
        pairs: usize,
        sliding_window: Option<usize>,
        tokens: usize,
    ) -> Case {
        let frequencies = (0..pairs).map(|pair| 1e4f32.powf(-(pair as f32) / pairs as f32)).collect();
        Case {
            shape: Shape {
                layers: 2,
                heads,
                key_width: widths.0,
                value_width: widths.1,
                latent: false,
                format: CacheFormat::F16,
            },
            rotation: Rotation { adjacent: group % 2 == 1, frequencies, ..Rotation::default() },
            q: values(1, tokens * heads * group * widths.0, if widths.0 > 64 { 0.3 } else { 2.0 }),
            k: values(2, tokens * heads * widths.0, 2.0),
            v: values(3, tokens * heads * widths.1, 1.0),
            bias: None,
            group,
            sliding_window,
            tokens,
        }
    }

    fn in_format(self, format: CacheFormat) -> Case {
        Case { shape: Shape { format, ..self.shape }, ..self }
    }

    /// Makes each value the end of its key.
    fn latent(self) -> Case {
        let Shape { key_width, value_width, .. } = self.shape;
        let v = self.k.chunks(key_width).flat_map(|key| &key[key_width - value_width..]).copied().collect();
        Case { shape: Shape { latent: true, ..self.shape }, v, ..self }
    }

    /// Each case, in each format that it can have.
    fn all() -> impl Iterator<Item = Case> {
        let only_f16 = [
            Case::new(1, 20, (88, 72), 8, None, 290).latent(),
            Case::new(1, 30, (576, 512), 32, None, 35).latent(),
            Case {
                bias: Some(ScoreBias::Distances(values(4, 4 * DISTANCES, 2.0))),
                ..Case::new(2, 2, (8, 8), 0, None, 400)
            },
        ];
        FORMATS.into_iter().flat_map(|format| Case::in_f16().map(|case| case.in_format(format))).chain(only_f16)
    }

    fn in_f16() -> [Case; 7] {
        [
            Case::new(2, 3, (16, 16), 8, None, 530),
            Case::new(1, 2, (24, 40), 5, Some(70), 330),
            Case::new(3, 1, (64, 64), 32, None, 70),
            Case::new(1, 50, (8, 8), 4, None, 9),
            Case::new(1, 5, (576, 512), 160, None, 40),
            Case { bias: Some(ScoreBias::Sinks(vec![4.0, 7.0])), ..Case::new(1, 2, (16, 16), 8, Some(300), 630) },
            Case::new(1, 4, (96, 80), 48, None, 50),
        ]
    }

    fn out_len(&self) -> usize {
        self.q.len() / self.shape.key_width * self.shape.value_width
    }

    /// A pool full of the greatest f16, which would show if a key that is not visible counted.
    fn pool(&self) -> PagePool {
        let mut pages = PagePool::new(self.shape, self.rotation.clone());
        pages.grow(64).unwrap();
        let in_f16 = Shape { format: CacheFormat::F16, ..self.shape };
        let greatest = f16::MAX.to_le_bytes().repeat(PAGE_TOKENS * in_f16.token_bytes() / 2);
        let mut stale = Vec::new();
        in_f16.convert(&greatest, self.shape.format, &mut stale);
        (0..64).for_each(|page| pages.import(page, &stale));
        pages
    }

    /// Two streams of these tokens, in shuffled pages, `chunk` tokens a step. Writes the second one's outputs.
    fn run(&self, kernels: Kernels, team: &Team, chunk: usize, out: &mut [f32]) -> PagePool {
        let mut pages = self.pool();
        let mut slabs = Slabs::default();
        let mut schedule = Schedule::default();
        let tables = [0, 1].map(table);
        let numbers = self.bias.clone().map(ScoreBias::into_inner).unwrap_or_default();
        let bias = self.bias.clone().map(|bias| bias.map(|_| &numbers[..]));
        (0..2).for_each(|slot| slabs.resize(slot, slab_len(&self.shape, self.group, self.tokens)));
        for position in (0..self.tokens).step_by(chunk) {
            let len = chunk.min(self.tokens - position);
            let rows = |width: usize| position * width / self.tokens..(position + len) * width / self.tokens;
            let [q, k, v] = [&self.q, &self.k, &self.v].map(|all| all[rows(all.len())].repeat(2));
            schedule.plan(
                &pages,
                self.group,
                self.sliding_window,
                (0..2).map(|slot| AttentionSequence::causal(slot, position, len, &tables[slot])),
            );
            let out = &mut out[rows(self.out_len())];
            let mut both = out.repeat(2);
            let wanted = Vec::from_iter(len..2 * len);
            let layer = Layer { index: 1, q: &q, kv: Some([&k, &v]), scale: SCALE, bias, wanted: Some(&wanted) };
            kernels.attention(team, &mut pages, &mut slabs, &schedule, layer, &mut both);
            out.copy_from_slice(&both[out.len()..]);
            kernels.attention(team, &mut pages, &mut slabs, &schedule, Layer { kv: None, ..layer }, &mut both);
            assert!(bits(out) == bits(&both[out.len()..]), "a layer that borrows its keys differs");
        }
        pages
    }

    fn rotated(&self, head: &[f32], position: usize) -> Vec<f64> {
        let (mut out, pairs): (Vec<f64>, _) =
            (head.iter().map(|&x| x.into()).collect(), self.rotation.frequencies.len());
        for (pair, frequency) in self.rotation.frequencies.iter().enumerate() {
            let (a, b) = if self.rotation.adjacent { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            let (sin, cos) = f64::from(frequency * position as f32).sin_cos();
            (out[a], out[b]) = (out[a] * cos - out[b] * sin, out[a] * sin + out[b] * cos);
        }
        out
    }

    fn expected(&self) -> Vec<f64> {
        let Shape { heads, key_width, value_width, .. } = self.shape;
        let half = |x: f64| f16::from_f64(x).to_f64();
        let keys = self.k.chunks(key_width).enumerate();
        let keys: Vec<Vec<f64>> =
            keys.map(|(index, key)| self.rotated(key, index / heads).into_iter().map(half).collect()).collect();
        let mut out = Vec::new();
        for (index, query) in self.q.chunks(key_width).enumerate() {
            let token = index / (heads * self.group);
            let head = index / self.group % heads;
            let query = self.rotated(query, token);
            let seen = (0..=token).rev().take(self.sliding_window.unwrap_or(usize::MAX)).map(|key| key * heads + head);
            let score = |key: usize| query.iter().zip(&keys[key]).map(|(q, k)| q * k).sum::<f64>() * f64::from(SCALE);
            let query_head = index % (heads * self.group);
            let bias = |key: usize| match &self.bias {
                Some(ScoreBias::Distances(tables)) => tables[query_head * 257 + 128 - (token - key / heads).min(128)],
                _ => 0.0,
            };
            let weights: Vec<(usize, f64)> = seen.map(|key| (key, (score(key) + f64::from(bias(key))).exp())).collect();
            let mut total: f64 = weights.iter().map(|(_, weight)| weight).sum();
            if let Some(ScoreBias::Sinks(sinks)) = &self.bias {
                total += f64::from(sinks[query_head]).exp();
            }
            out.extend((0..value_width).map(|element| {
                let value = |key: usize| half(self.v[key * value_width + element].into());
                weights.iter().map(|&(key, weight)| weight / total * value(key)).sum::<f64>()
            }));
        }
        out
    }
}

fn table(stream: u32) -> Vec<u32> {
    (0..20).map(|index| index * 7 % 20 * 2 + stream).collect()
}

/// The instruction sets on which a variant runs a case. Only the default is fast enough to run long ones on all.
fn instruction_sets(case: &Case, variant: &Variant<Attend>) -> Vec<Isa> {
    if variant.name != VARIANTS[0].name && case.tokens > 100 {
        return vec![Isa::best()];
    }
    // Attention uses no matrix unit.
    Isa::available().into_iter().filter(|isa| isa.matrix_unit.is_none()).collect()
}

#[test]
fn every_variant_matches_the_formula_with_the_same_bits_on_each_instruction_set() {
    for case in Case::all() {
        let expected = case.expected();
        for attention in VARIANTS {
            let mut first = None;
            for (isa, threads) in instruction_sets(&case, attention).into_iter().zip(1..) {
                let mut out = vec![f32::NAN; expected.len()];
                case.run(Kernels { attention, ..Kernels::new(isa) }, &Team::new(threads), 200, &mut out);
                assert!(bits(first.get_or_insert(out.clone())) == bits(&out), "{} on {isa}", attention.name);
            }
            let out = first.unwrap();
            let tolerance = match case.shape.format {
                // A key that lies between two halves may round either way.
                CacheFormat::F16 if attention.exact => 5e-4,
                CacheFormat::F16 => 2e-2,
                // Rounding queries and keys moves a score by 0.7% of the scores' deviation, which is up to 3 here. That
                // moves an output by about 0.01, and the worst of thousands by five times as much.
                CacheFormat::Int8 => 5e-2,
            };
            assert_close(&out, expected.iter().copied(), tolerance);
        }
    }
}

#[test]
fn an_outlier_among_a_keys_elements_leaves_the_others_their_precision() {
    // As in real models, one element of every key is large, and is not rotated. Rounded as it is, each of the others
    // would have nine levels.
    let mut case = Case::new(1, 2, (128, 32), 8, None, 60).in_format(CacheFormat::Int8);
    case.k.chunks_mut(128).for_each(|key| key[127] = 60.0);
    let mut out = vec![0.0; case.out_len()];
    case.run(Kernels::new(Isa::best()), &Team::new(1), 60, &mut out);
    assert_close(&out, case.expected(), 2e-2);
}

#[test]
fn an_8_bit_page_is_little_more_than_half_the_size() {
    for width in [64, 80, 128, 256] {
        let bytes = |format| {
            Shape { layers: 30, heads: 3, key_width: width, value_width: width, latent: false, format }.page_bytes()
        };
        assert!(bytes(CacheFormat::Int8) as f64 <= 0.56 * bytes(CacheFormat::F16) as f64, "heads of {width}");
    }
}

#[test]
fn an_8_bit_record_is_the_codes_and_then_their_scale() {
    let shape = Shape { layers: 1, heads: 1, key_width: 2, value_width: 3, latent: false, format: CacheFormat::F16 };
    let token = [95.25, 31.75, 254.0, -127.0, 2.0].map(|value| f16::from_f32(value).to_le_bytes());
    let mut record = Vec::new();
    shape.convert(token.as_flattened(), CacheFormat::Int8, &mut record);
    // The transform of (a, b, 0, …) is a + b and a − b in turn. Halves round to even.
    let key = [[127, 64].repeat(8), 1.0_f32.to_le_bytes().to_vec()].concat();
    let value = [&[127, -64_i8 as u8, 1][..], &2.0_f32.to_le_bytes()].concat();
    assert_eq!(record, [key, value].concat());
}

#[test]
fn a_scale_that_no_block_can_hold_is_imported_as_zero() {
    let shape = Shape { layers: 1, heads: 1, key_width: 16, value_width: 16, latent: false, format: CacheFormat::Int8 };
    let mut pages = PagePool::new(shape, Rotation::default());
    pages.grow(1).unwrap();
    let token = |scale: f32| [&[7; 16][..], &scale.to_le_bytes()].concat().repeat(2);
    for scale in [f32::NAN, f32::INFINITY, f32::MAX, -1.0] {
        pages.import(0, &token(scale));
        let mut exported = Vec::new();
        pages.export(0, 1, &mut exported);
        assert_eq!(exported, token(0.0), "{scale}");
    }
}

#[test]
fn a_token_gets_the_same_bits_in_any_chunk() {
    let cases = Vec::from_iter(Case::all());
    for (case, attention) in cases.iter().flat_map(|case| VARIANTS.iter().map(move |variant| (case, variant))) {
        for isa in instruction_sets(case, attention).into_iter().filter(|_| attention.exact) {
            let in_chunks = |chunk, threads| {
                let mut out = vec![f32::NAN; case.out_len()];
                case.run(Kernels { attention, ..Kernels::new(isa) }, &Team::new(threads), chunk, &mut out);
                out
            };
            let whole = in_chunks(case.tokens, 1);
            for chunk in [1, 37] {
                assert!(bits(&in_chunks(chunk, 2)) == bits(&whole), "{} on {isa}, chunks of {chunk}", attention.name);
            }
        }
    }
}

#[test]
fn copied_tokens_export_with_their_keys_turned() {
    for case in Case::all().filter(|case| case.tokens >= 45) {
        let Shape { heads, key_width, value_width, .. } = case.shape;
        let mut pages = case.run(Kernels::new(Isa::best()), &Team::new(1), 100, &mut vec![0.0; case.out_len()]);
        for shift in [0, -30] {
            // Tokens 35 to 44 go to the start of a free page, in two pieces, and on through an export.
            pages.copy((table(0)[1], 7), (60, 4), 6, shift);
            pages.copy((table(0)[1], 3), (60, 0), 4, shift);
            let mut first = Vec::new();
            let mut bytes = Vec::new();
            pages.export(60, 10, &mut first);
            pages.import(61, &first);
            pages.export(61, 10, &mut bytes);
            assert!(bytes == first, "an import changed a record");
            let mut halves = Vec::new();
            case.shape.convert(&bytes, CacheFormat::F16, &mut halves);
            let all: Vec<f32> = halves.as_chunks().0.iter().map(|&half| f16::from_le_bytes(half).to_f32()).collect();
            let value_width = if case.shape.latent { 0 } else { value_width };
            assert_eq!(all.len(), 10 * 2 * heads * (key_width + value_width));
            for (token, layer) in (35..).zip(all.chunks(heads * (key_width + value_width)).skip(1).step_by(2)) {
                let keys = case.k.chunks(key_width).skip(token * heads).take(heads);
                let keys = keys.flat_map(|key| case.rotated(key, token.strict_add_signed(shift)));
                let values = case.v[token * heads * value_width..][..heads * value_width].iter().map(|&v| f64::from(v));
                assert_close(
                    layer,
                    keys.chain(values),
                    if case.shape.format == CacheFormat::F16 { 2e-3 } else { 4e-2 },
                );
            }
        }
    }
}

#[test]
#[should_panic(expected = "a page that one of them writes")]
fn a_batch_may_not_read_a_page_that_another_run_writes() {
    let runs = [AttentionSequence::causal(0, 5, 1, &[3]), AttentionSequence::causal(1, 40, 1, &[3, 4])];
    Schedule::default().plan(&Case::in_f16()[0].pool(), 3, None, runs);
}
