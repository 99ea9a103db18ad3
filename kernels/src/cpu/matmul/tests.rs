//! Every variant, in every format and on every instruction set, against sums in `f64`.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::super::testing::{assert_close, bits, on_every_isa, values};
use super::*;
use crate::ops::Routing;

/// Weights as a file has them, and their values.
struct Weights {
    format: Format,
    rows: usize,
    cols: usize,
    raw: Vec<u8>,
    values: Vec<f32>,
}

impl Weights {
    /// Random bytes, so that every code and scale occurs, in blocks whose values are of a moderate size.
    fn random(format: Format, rows: usize, cols: usize, seed: u64) -> Weights {
        let mut rng = StdRng::seed_from_u64(seed);
        Weights::of(format, rows, cols, |block| rng.fill(block))
    }

    fn of(format: Format, rows: usize, cols: usize, mut fill: impl FnMut(&mut [u8])) -> Weights {
        let mut raw = vec![0; format.bytes(rows * cols)];
        let mut values = vec![0.0; rows * cols];
        for (raw, values) in raw.chunks_mut(format.block_bytes()).zip(values.chunks_mut(format.block_len())) {
            let moderate = |values: &[f32]| {
                values.iter().all(|value| value.abs() < 4.0) && values.iter().any(|value| value.abs() > 0.01)
            };
            while !moderate(values) {
                fill(raw);
                format.dequantize(raw, values);
            }
        }
        Weights { format, rows, cols, raw, values }
    }

    fn pack(&self, kernels: Kernels) -> (Layout, Vec<u8>) {
        self.pack_stack(kernels, 1)
    }

    fn pack_stack(&self, kernels: Kernels, parts: usize) -> (Layout, Vec<u8>) {
        let layout = kernels.stacked_layout(self.format, parts, self.rows / parts, self.cols);
        let mut data = vec![0; layout.bytes()];
        let row_bytes = self.format.bytes(self.cols);
        for (rows, mut strip) in layout.strips(&mut data) {
            layout.pack(&self.raw[rows.start * row_bytes..rows.end * row_bytes], &mut strip);
        }
        (layout, data)
    }

    fn multiply(&self, kernels: Kernels, team: &Team, x: &[f32], out: &mut [f32]) {
        let (layout, data) = self.pack(kernels);
        let mut space = vec![0u32; Layout::prepared_bytes([&layout], x.len() / self.cols) / 4];
        let weight = Matrix { layout: &layout, data: &data };
        let product = Product::new(weight, out);
        kernels.matmul(team, x, self.cols, bytemuck::cast_slice_mut(&mut space), [product]);
    }

    fn expected(&self, x: &[f32]) -> Vec<f64> {
        let dot = |x: &[f32], row: &[f32]| x.iter().zip(row).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
        x.chunks(self.cols).flat_map(|x| self.values.chunks(self.cols).map(move |row| dot(x, row))).collect()
    }
}

/// Activations that rounding to 8 bits leaves as they are: in each 32, multiples of a 127th of the greatest.
fn on_the_grid(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut x = vec![0.0; len];
    for group in x.chunks_mut(32) {
        let step = rng.random_range(0.0001..0.001);
        group.fill_with(|| step * rng.random_range(-127..=127) as f32);
        group[rng.random_range(0..group.len())] = step * if rng.random() { 127.0 } else { -127.0 };
    }
    x
}

/// A whole chunk and a part of one, where the format allows.
fn cols(format: Format) -> usize {
    333usize.next_multiple_of(format.block_len())
}

fn each_case(mut check: impl FnMut(&'static Variant<Bind>, Format)) {
    for variant in VARIANTS {
        for format in Format::all() {
            println!("{} {format}", variant.name);
            check(variant, format);
        }
    }
}

#[test]
fn every_variant_matches_sums_in_f64() {
    each_case(|matmul, format| {
        let weights = Weights::random(format, 53, cols(format), 1);
        for tokens in [1, 11, 23, 35] {
            let x = on_the_grid(2, tokens * weights.cols);
            for isa in Isa::available() {
                let mut out = vec![f32::NAN; tokens * weights.rows];
                weights.multiply(Kernels { matmul, ..Kernels::new(isa) }, &Team::new(2), &x, &mut out);
                assert_close(&out, weights.expected(&x), if matmul.exact { 2e-5 } else { 2e-2 });
            }
        }
    });
}

#[test]
fn a_token_gets_the_same_bits_in_any_batch() {
    each_case(|matmul, format| {
        let weights = Weights::random(format, 40, cols(format), 3);
        let x = values(4, 37 * weights.cols, 2.0);
        for isa in Isa::available().into_iter().filter(|_| matmul.exact) {
            let in_batches = |tokens: usize, threads| {
                let mut out = vec![f32::NAN; 37 * weights.rows];
                let team = Team::new(threads);
                for (x, out) in x.chunks(tokens * weights.cols).zip(out.chunks_mut(tokens * weights.rows)) {
                    weights.multiply(Kernels { matmul, ..Kernels::new(isa) }, &team, x, out);
                }
                out
            };
            let alone = in_batches(1, 1);
            for tokens in [3, 7, 9, 16, 37] {
                assert!(bits(&in_batches(tokens, 2)) == bits(&alone), "{isa}, batches of {tokens}");
            }
        }
    });
}

#[test]
fn instruction_sets_agree_where_sixteen_bit_sums_are_fullest() {
    for format in Format::all().filter(|format| format.block_len() > 1) {
        let mut rng = StdRng::seed_from_u64(5);
        // Nearly all bytes alike, which makes whole groups of the least or the greatest code.
        let weights = Weights::of(format, 64, cols(format), |block| {
            let common = [0, 0xff, 0x7f, 0x80][rng.random_range(0..4)];
            block.fill_with(|| if rng.random_ratio(1, 24) { rng.random() } else { common });
        });
        for tokens in [4, 18] {
            let pairs = [[0.01, 0.01], [-0.01, -0.01], [0.01, -0.01], [-0.01, 0.01]].iter().cycle().take(tokens);
            let x: Vec<f32> = pairs.flat_map(|pair| pair.repeat(weights.cols / 2)).collect();
            let out = on_every_isa(tokens * 64, |kernels, team, out| weights.multiply(kernels, team, &x, out));
            assert_close(&out, weights.expected(&x), 2e-5);
        }
    }
}

#[test]
fn rounding_activations_errs_by_half_a_step_at_most() {
    let mut identity = Vec::new();
    let ones: Vec<f32> = (0..64 * 64).map(|index| if index / 64 == index % 64 { 127.0 } else { 0.0 }).collect();
    crate::formats::quantize(Format::Q8_0, &ones, &mut identity).unwrap();
    let weights = Weights { format: Format::Q8_0, rows: 64, cols: 64, raw: identity, values: ones };
    let mut x = values(6, 64 * 600, 1.0 / 127.0);
    x[..32].fill(0.0);
    x[32..64].fill(1e-40);
    let out = on_every_isa(x.len(), |kernels, team, out| weights.multiply(kernels, team, &x, out));
    assert_close(&out, weights.expected(&x), 0.501 / 127.0);
}

#[test]
fn packed_rows_decode_as_the_file_s_do() {
    each_case(|matmul, format| {
        let weights = Weights::random(format, 37, cols(format), 7);
        let tokens: Vec<u32> = (0..37).collect();
        let out = on_every_isa(weights.values.len(), |kernels, team, out| {
            let (layout, data) = weights.pack(Kernels { matmul, ..kernels });
            kernels.embed(team, Matrix { layout: &layout, data: &data }, &tokens, out);
        });
        assert!(bits(&out) == bits(&weights.values));
    });
}

#[test]
fn fused_products_of_mixed_formats_match_their_parts() {
    let rows = 45;
    let cols = 256;
    let tokens = 5;
    let all = [Format::Q4_K, Format::Q6_K, Format::F16].map(|format| Weights::random(format, rows, cols, 8));
    let x = on_the_grid(9, tokens * cols);
    let bias = values(10, rows, 1.0);
    let residual = values(11, tokens * rows, 1.0);
    let out = on_every_isa(2 * tokens * rows, |kernels, team, out| {
        let packed = all.each_ref().map(|weights| weights.pack(kernels));
        let [gate, up, other] = packed.each_ref().map(|(layout, data)| Matrix { layout, data });
        let mut space = vec![0u32; Layout::prepared_bytes(packed.iter().map(|packed| &packed.0), tokens) / 4];
        let (first, second) = out.split_at_mut(tokens * rows);
        let products = [
            Product {
                weight: gate,
                bias: None,
                activation: Some(Activation::Silu),
                up: Some(up),
                up_bias: None,
                residual: None,
                out: first,
            },
            Product {
                weight: other,
                bias: Some(&bias),
                activation: None,
                up: None,
                up_bias: None,
                residual: Some(&residual),
                out: second,
            },
        ];
        kernels.matmul(team, &x, cols, bytemuck::cast_slice_mut(&mut space), products);
    });
    let [gate, up, other] = all.each_ref().map(|weights| weights.expected(&x));
    let first = gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up);
    let second = other.iter().enumerate().map(|(index, sum)| sum + f64::from(bias[index % rows] + residual[index]));
    assert_close(&out, first.chain(second), 2e-5);
}

#[test]
fn a_mixture_matches_its_formula_and_gives_a_token_the_same_bits_alone() {
    let count = 5;
    let tokens = 45;
    for (format, width, inner, normalize, tolerance) in [
        (Format::F32, 64, 32, false, 1e-4),
        (Format::Q8_0, 64, 32, true, 3e-2),
        (Format::Q4_0, 64, 32, true, 3e-2),
        // Neither size is a whole number of strips.
        (Format::F32, 40, 20, false, 1e-4),
    ] {
        let weights = [(inner, width, 1), (inner, width, 2), (width, inner, 3)]
            .map(|(rows, cols, seed)| Weights::random(format, count * rows, cols, seed));
        let x = values(4, tokens * width, 0.05);
        let scores = values(5, tokens * count, 2.0);
        let routing = Routing { normalize, ..Routing::softmax(count, 2) };
        let mix = |kernels: Kernels, team: &Team, batch: usize, out: &mut [f32]| {
            let packed = weights.each_ref().map(|weights| weights.pack_stack(kernels, count));
            let [gate, up, down] = packed.each_ref().map(|(layout, data)| Matrix { layout, data });
            let mut space =
                vec![f32::NAN; Experts::workspace_len(routing, [gate.layout, up.layout, down.layout], batch)];
            for ((x, scores), out) in
                x.chunks(batch * width).zip(scores.chunks(batch * count)).zip(out.chunks_mut(batch * width))
            {
                kernels.experts(
                    team,
                    x,
                    scores,
                    Experts {
                        gate,
                        up,
                        down,
                        projection_biases: None,
                        activation: Activation::Silu,
                        routing,
                        biases: None,
                        gains: None,
                        on_disk: None,
                    },
                    &mut space,
                    out,
                );
            }
        };
        let [together, alone] =
            [tokens, 1].map(|batch| on_every_isa(x.len(), |kernels, team, out| mix(kernels, team, batch, out)));
        assert!(bits(&together) == bits(&alone), "{format}");

        let expected = x.chunks(width).zip(scores.chunks(count)).flat_map(|(x, scores)| {
            let mut order = Vec::from_iter(0..count);
            let [gates, ups] = [0, 1].map(|which| weights[which].expected(x));
            order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            let total: f64 =
                order[..if normalize { 2 } else { count }].iter().map(|&one| f64::from(scores[one]).exp()).sum();
            let results = [order[0], order[1]].map(|expert| {
                let gated = (expert * inner..(expert + 1) * inner)
                    .map(|at| (gates[at] / (1.0 + (-gates[at]).exp()) * ups[at]) as f32);
                let all = weights[2].expected(&Vec::from_iter(gated));
                Vec::from_iter(
                    all[expert * width..][..width].iter().map(|value| value * f64::from(scores[expert]).exp() / total),
                )
            });
            (0..width).map(move |at| results[0][at] + results[1][at])
        });
        assert_close(&together, expected, tolerance);
    }
}
