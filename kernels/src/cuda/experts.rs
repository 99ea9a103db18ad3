//! A mixture of experts that stays on the device: routing, two grouped matmuls, and the weighted sum.

use super::matmul::{Matrix, Product, with_products};
use super::{Launch, Layout, Span, Tiling, Value, WARP, WORD};
use crate::ops::{Activation, ExpertBiases, Routing};

/// Tokens in a block of the routing kernel.
const ROUTED_TOKENS: usize = 4;
/// Words in a `Job`.
const JOB_WORDS: usize = 3;

/// Gated feed-forward blocks. Each matrix is a stack with a part for each expert. [`Routing::choose`] explains `biases`
/// and `gains`.
#[allow(missing_docs)]
pub struct Experts {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    pub projection_biases: Option<ExpertBiases<Span>>,
    pub activation: Activation,
    pub routing: Routing,
    pub biases: Option<Span>,
    pub gains: Option<Span>,
}

/// What a mixture works on.
#[allow(missing_docs)]
pub struct Operands {
    pub x: Value,
    pub scores: Value,
    /// One word: how many of the rows are tokens, and not padding.
    pub tokens: Span,
    /// One word of the device's counts of arrivals.
    pub arrivals: Span,
    pub workspace: Span,
}

/// The most jobs of `tokens_in_job` that so many choices can make. Each expert that is chosen has one that is not full.
fn max_jobs(routing: Routing, choices: usize, tokens_in_job: usize) -> usize {
    choices.min(routing.count + choices / tokens_in_job)
}

/// The bytes in each part of the workspace: each choice's expert and weight, their order, the jobs, each choice's values
/// between the matmuls in both forms, and its results.
fn part_sizes(routing: Routing, down: Layout, tokens: usize) -> [usize; 7] {
    let choices = tokens * routing.used;
    let list = WORD * choices;
    let jobs = WORD * JOB_WORDS * max_jobs(routing, choices, Tiling::MIN_TOKENS);
    let prepared = choices * Value::prepared_pitch(down.cols);
    [list, list, list, jobs, list * down.cols, prepared, list * down.rows].map(|bytes| bytes.next_multiple_of(64))
}

/// The bytes of workspace that so many tokens need.
pub fn workspace_bytes(routing: Routing, down: Layout, tokens: usize) -> usize {
    part_sizes(routing, down, tokens).iter().sum()
}

/// Writes each token's mixture to `out`.
pub fn mix(tiling: Tiling, experts: Experts, operands: Operands, out: &Value) -> [Launch; 4] {
    let Experts { gate, up, down, projection_biases, activation, routing, biases, gains } = experts;
    let Operands { x, scores, tokens, arrivals, workspace } = operands;
    let Routing { count, used, normalize, sigmoid, scale, groups } = routing;
    let choices = x.rows * used;
    let mut end = 0;
    let [chosen, weights, order, jobs, inner, prepared, results] =
        part_sizes(routing, down.layout, x.rows).map(|size| {
            end += size;
            workspace.part(end - size..end)
        });

    // Both matmuls follow one list of jobs, and so must have as many tokens in a block.
    let tokens_for_expert = choices.div_ceil(count);
    let inner_tile = tiling.always_wide().tile(&[gate.layout], tokens_for_expert, count);
    let down_tile = tiling.always_wide().tile(&[down.layout], tokens_for_expert, count);
    let job_count = max_jobs(routing, choices, inner_tile.tokens);
    let jobs = jobs.words(0..JOB_WORDS * job_count);
    let [chosen, weights, order] = [chosen, weights, order].map(|list| list.words(0..choices));

    let route = Launch::new("experts_route", [x.rows.div_ceil(ROUTED_TOKENS), 1, 1], WARP * ROUTED_TOKENS)
        .with_shared_bytes(WORD * (1 + 2 * count))
        .writes(chosen)
        .writes(weights.clone())
        .writes(order.clone())
        .writes(jobs.clone())
        .writes(arrivals.words(0..1))
        .reads(scores.floats.words(0..x.rows * count))
        .reads(biases.map(|biases| biases.words(0..count)))
        .reads(gains.map(|gains| gains.words(0..count)))
        .reads(tokens.words(0..1))
        .ints([count, used, normalize.into(), sigmoid.into()])
        .float(scale)
        .ints(groups.map_or([1, 1], |groups| [groups.count, groups.used]))
        .ints([job_count, inner_tile.tokens]);

    let Layout { format, cols: inner_width, .. } = down.layout;
    let prepared = Value::needs_preparing(format, inner_width).then_some(prepared);
    let inner = Value { floats: inner, prepared, rows: choices, width: inner_width };
    let results = Value { floats: results, prepared: None, rows: choices, width: out.width };
    let grouped = |tile, x: &Value, product: Product| {
        let launch = with_products(tile, job_count, 1, x, &[product]);
        launch.reads(jobs.clone()).reads(order.clone()).ints([0, choices / x.rows])
    };
    let mut gated = Product { activation: Some(activation), up: Some(up), ..Product::new(gate, inner.clone()) };
    let mut outward = Product::new(down, results.clone());
    if let Some(biases) = projection_biases {
        gated.bias = Some(biases.gate);
        gated.up_bias = Some(biases.up);
        outward.bias = Some(biases.down);
    }
    [
        route,
        grouped(inner_tile, &x, gated),
        grouped(down_tile, &inner, outward),
        out.written_by("experts_combine").reads(results.all_floats()).reads(weights).ints([used]),
    ]
}
