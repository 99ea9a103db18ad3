//! Each kernel against the CPU's, on more shapes than a load has time for.
//!
//! `TALLOW_TEST_CUDA` is `gpu`, or the emulator that `kernels/cuda/host/build.sh` built.

use std::process::{Command, Stdio};
use std::sync::Arc;

use rayon::prelude::*;
use tallow_kernels::cuda::{Emulator, Gpu, Tiling, VARIANTS};
use tallow_kernels::formats::Format;
use tallow_models::graph::{Delta, Layers, Op, Pairing, Rope, Routing};

use super::builder::Builder;
use super::*;

const ORDERS: [&str; 3] = ["forward", "backward", "shuffled"];

fn pool() -> ThreadPool {
    rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap()
}

/// In the emulator, `order` is that of its threads, and `left_out` names a barrier or check.
fn checker<'a>(order: &str, left_out: Option<&str>, tiling: Tiling, threads: &'a ThreadPool) -> Checker<'a> {
    let target = std::env::var("TALLOW_TEST_CUDA").expect("TALLOW_TEST_CUDA");
    let gpu = if target == "gpu" {
        Gpu::open(0).unwrap()
    } else {
        let mut command = Command::new(target);
        command.arg(order).args(left_out).stderr(if left_out.is_some() { Stdio::null() } else { Stdio::inherit() });
        Gpu::emulated(Emulator::start(&mut command).unwrap())
    };
    Checker { connection: Connection { gpu: Arc::new(gpu), tiling, graphs: Ok(()) }, threads }
}

fn default_tiling() -> Tiling {
    VARIANTS[0].kernel.always_wide()
}

/// Rows that fill no strip, and columns that fill no chunk, nor in a float format a group.
fn ragged_matmuls() -> Vec<Problem> {
    let ragged = |format: Format| match format.block_len() {
        1 => problems::matmul(format, 64, 203),
        32 => problems::matmul(format, 135, 32 * 19),
        _ => problems::matmul(format, 32, 256 * 3),
    };
    Format::all().map(ragged).chain([problems::matmul(Format::Q4_0, 1, 32 * 75)]).collect()
}

fn attentions() -> Vec<Problem> {
    let steps = || [&[150, 5, 20][..], &[1, 1, 1], &[16, 1, 19], &[2, 0, 1], &[1, 1, 1]].map(Step::of).to_vec();
    let partly_rotated = Rope { axes: vec![2, 0, 1], ..Rope::new(Pairing::Adjacent, vec![1.0, 0.1, 0.01]) };
    let image = Step { bidirectional: true, wanted: 1, ..Step::of(&[40, 7]) };
    vec![
        problems::attention(&Layers { rope: partly_rotated, ..problems::layers(3, 40, 48, None) }, steps()),
        problems::attention(&problems::layers(1, 72, 72, Some(37)), steps()),
        problems::attention(&problems::layers(2, 32, 32, Some(150)), problems::deep_steps()),
        problems::attention(&Layers { heads: 1, ..problems::layers(17, 64, 64, None) }, steps()),
        problems::attention(&Layers { heads: 1, ..problems::layers(2, 256, 256, None) }, steps()),
        problems::attention(&Layers { heads: 1, ..problems::layers(1, 576, 512, None) }, steps()),
        problems::attention(&problems::layers(2, 32, 32, Some(24)), vec![Step::of(&[110]), image, Step::of(&[1, 1])]),
        // A graph for four tokens runs these three, so a token that only pads the batch could overwrite a key.
        problems::attention(
            &problems::layers(2, 32, 32, None),
            [&[1, 1, 1][..], &[1, 1, 1], &[2, 2]].map(Step::of).into(),
        ),
    ]
}

fn attentions_in_8_bits() -> Vec<Problem> {
    attentions().into_iter().map(|problem| problem.with_cache(CacheType::Q8_0)).collect()
}

/// A row long enough for several parts of the search for candidates, and one in which all logits tie.
fn candidates() -> [Problem; 2] {
    [(20_011, 9.0), (700, 0.0)].map(|(width, scale)| {
        let mut b = Builder::new();
        let x = b.lookup(Format::F32, width, scale);
        b.finish(format!("candidates among {width}"), &[x], vec![Step::of(&[1, 2])])
    })
}

fn other_ops() -> Vec<Problem> {
    let softmax = Routing { normalize: false, ..Routing::softmax(37, 5) };
    let sigmoid = Routing { sigmoid: true, scale: 2.5, ..Routing::softmax(3, 2) };
    let delta = Delta { key_heads: 1, heads: 2, key_width: 18, value_width: 64, tiled: true, fine: true };
    let mut all = vec![
        problems::rows(90, 18),
        problems::rows(1200, 600),
        problems::experts(Format::Q4_K, softmax, 32),
        problems::experts(Format::BF16, sigmoid, 50),
        problems::recurrent(delta),
        problems::by_head(Format::F32, 20),
        problems::by_head(Format::F16, 64),
    ];
    all.extend(candidates());
    all
}

fn assert_no_faults(problems: Vec<Problem>) {
    let faults = problems.par_iter().enumerate().filter_map(|(index, problem)| {
        checker(ORDERS[index % ORDERS.len()], None, default_tiling(), &pool()).fault_in(problem).unwrap()
    });
    assert_eq!(faults.collect::<Vec<_>>(), [""; 0]);
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn cuda_kernels_pass_the_check_that_doctor_runs() {
    assert_no_faults(problems::all());
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn cuda_attention_and_the_other_ops_match_the_cpus_on_ragged_shapes() {
    assert_no_faults(attentions().into_iter().chain(attentions_in_8_bits()).chain(other_ops()).collect());
}

/// A lone matmul of the same inputs rounds them to the same bytes, so only the order of its sums differs from the CPU's.
#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn cuda_matmuls_match_the_cpus_closely_in_every_format_on_ragged_shapes() {
    ragged_matmuls().par_iter().enumerate().for_each(|(index, problem)| {
        let threads = pool();
        let checker = checker(ORDERS[index % ORDERS.len()], None, default_tiling(), &threads);
        let expected = checker.run_on_cpu(problem).unwrap().rows;
        let got = checker.run_on_gpu(problem, &problem.steps).unwrap().rows;
        assert_eq!(got.len(), expected.len());
        // F16 and BF16 take their inputs rounded to 11 bits.
        let is_half = problem.graph.weights.iter().any(|weight| weight.format.block_bytes() == 2);
        let tolerance = if is_half { 3e-3 } else { 3e-5 };
        let width = problem.graph.outputs();
        for (at, (got, expected)) in got.into_iter().zip(expected).enumerate() {
            // The last five columns are a second matmul, whose inputs may round apart.
            let tolerance = if at % width >= width - 5 { TOLERANCE } else { tolerance };
            assert!(
                (got - expected).abs() <= tolerance * expected.abs().max(1.0),
                "{}: {got}, not {expected}",
                problem.name
            );
        }
    });
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn cuda_gives_a_token_the_same_bits_in_any_batch_and_with_any_variant() {
    const LEN: usize = 140;
    let routing = Routing::softmax(3, 2);
    let delta = Delta { key_heads: 1, heads: 2, key_width: 32, value_width: 32, tiled: false, fine: false };
    let problems = [
        problems::matmul(Format::Q6_K, 40, 256 * 5),
        problems::matmul(Format::Q4_1, 40, 32 * 27),
        problems::matmul(Format::F16, 40, 150),
        problems::attention(&problems::layers(3, 64, 64, None), Vec::new()),
        problems::attention(&problems::layers(1, 40, 136, Some(50)), Vec::new()),
        problems::attention(&problems::layers(3, 72, 40, None), Vec::new()).with_cache(CacheType::Q8_0),
        problems::experts(Format::Q8_0, routing, 32),
        problems::recurrent(delta),
        problems::rows(640, 32),
    ];
    problems.par_iter().for_each(|problem| {
        let threads = pool();
        // The first stream's outputs, when it comes in chunks of these lengths, beside so many tokens of another.
        let outputs = |tiling: Tiling, order: &str, chunks: &[usize], others: usize| {
            let steps = Vec::from_iter(chunks.iter().map(|&len| Step { wanted: LEN, ..Step::of(&[len, others]) }));
            let all = checker(order, None, tiling, &threads).run_on_gpu(problem, &steps).unwrap().rows;
            let mut rows = all.chunks(problem.graph.outputs());
            let mut own = Vec::new();
            for &len in chunks {
                own.extend(rows.by_ref().take(len).flatten().map(|value| value.to_bits()));
                rows.by_ref().take(others).for_each(drop);
            }
            own
        };
        let at_once = outputs(default_tiling(), "forward", &[LEN], 0);
        assert_eq!(at_once.len(), LEN * problem.graph.outputs());
        let chunks = [1, 1, 7, 16, 30, 69, 3, 1, 12];
        assert!(outputs(default_tiling(), "backward", &chunks, 0) == at_once, "{} in chunks", problem.name);
        assert!(outputs(default_tiling(), "shuffled", &chunks, 3) == at_once, "{} beside another", problem.name);
        if problem.graph.nodes.iter().any(|node| matches!(node.op, Op::Activate { .. }))
            && problem.name.contains("matmul")
        {
            for variant in VARIANTS {
                for tiling in [variant.kernel, variant.kernel.always_wide()] {
                    let first = outputs(tiling, "shuffled", &[40, 1], 0);
                    assert!(at_once.starts_with(&first), "{} with {}", problem.name, variant.name);
                }
            }
        }
    });
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA to name the emulator, and a long run"]
fn leaving_out_any_cuda_barrier_or_index_check_fails_a_problem() {
    let routing = Routing { normalize: false, ..Routing::softmax(37, 5) };
    let in_groups = Routing { groups: Some(tallow_models::graph::ExpertGroups { count: 5, used: 2 }), ..routing };
    let matmuls = || vec![problems::matmul(Format::F32, 135, 32 * 21 + 5), problems::matmul(Format::Q4_0, 33, 32 * 75)];
    let delta = Delta { key_heads: 1, heads: 2, key_width: 24, value_width: 32, tiled: false, fine: false };
    let files: [(&str, Vec<Problem>); _] = [
        ("matmul.cu", matmuls()),
        ("embed.cu", matmuls()),
        ("output.cuh", vec![problems::rows(150, 30)]),
        ("rows.cu", vec![problems::rows(1200, 600)]),
        ("experts.cu", [routing, in_groups].map(|routing| problems::experts(Format::Q4_0, routing, 32)).into()),
        ("common.cuh", vec![problems::experts(Format::Q4_0, routing, 32)]),
        ("attention.cu", attentions()),
        ("pages.cu", attentions()),
        ("int8_pages.cu", attentions_in_8_bits()),
        ("candidates.cu", candidates().into()),
        ("recurrent.cu", vec![problems::recurrent(delta)]),
    ];
    let mut marked = Vec::new();
    for (name, problems) in &files {
        let source = std::fs::read_to_string(format!("{}/../kernels/cuda/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        // The plain path's tests have the kernel that copies pages.
        let source = source.split("struct CopyArgs").next().unwrap();
        let is_marked =
            |line: &str| !line.starts_with('#') && ["__sync", "WITHIN"].iter().any(|mark| line.contains(mark));
        let lines = (1..).zip(source.lines()).filter(|(_, line)| is_marked(line));
        marked.extend(lines.map(|(number, _)| (format!("{name}:{number}"), problems)));
    }
    assert!(marked.len() > 30);
    let unneeded = marked.par_iter().filter(|(place, problems)| {
        let passes = |order, problem| {
            matches!(checker(order, Some(place), default_tiling(), &pool()).fault_in(problem), Ok(None))
        };
        problems.iter().all(|problem| ORDERS.iter().all(|order| passes(order, problem)))
    });
    assert_eq!(unneeded.map(|(place, _)| place.as_str()).collect::<Vec<_>>(), [""; 0], "no problem needs these");
}
