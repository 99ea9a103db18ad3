//! The launches of `rows.cu`. Each writes both forms of `out`, and its inputs are floats with a row for each of `out`'s.

use super::{Launch, Span, Value, WARP, WORD};
use crate::ops::{Activation, Merge};

/// The most threads in a block of a norm.
const NORM_THREADS: usize = 256;
/// A norm with fewer blocks than this has several share each row.
const MIN_NORM_BLOCKS: usize = 128;

/// The kernels' enum `Activation`.
pub(super) fn activation_index(activation: Option<Activation>) -> usize {
    match activation {
        None => 0,
        Some(Activation::Silu) => 1,
        Some(Activation::Gelu) => 2,
        Some(Activation::Sigmoid) => 3,
        Some(Activation::ExactGelu) => 4,
        Some(Activation::ClampedSilu) => 5,
    }
}

/// An RMS norm, or with a bias a layer norm.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Norm {
    /// The columns that are normed together.
    pub len: usize,
    pub weight: Option<Span>,
    pub bias: Option<Span>,
    pub epsilon: f32,
}

/// `out` may have a prepared form only if [`Value::can_be_prepared_in_parts`] of the norm's length.
pub fn norm(x: &Value, norm: Norm, out: &Value) -> Launch {
    let Norm { len, weight, bias, epsilon } = norm;
    let in_parts = Value::can_be_prepared_in_parts(out.width, len);
    assert!(in_parts || out.prepared.is_none());
    let out = if in_parts { out } else { &out.reshaped(len) };
    let threads = len.div_ceil(4).next_multiple_of(WARP).min(NORM_THREADS);
    let parts = out.width / len;
    let shares = MIN_NORM_BLOCKS.div_ceil(out.rows * parts).min(len.div_ceil(2 * threads));
    Launch::new("rows_norm", [out.rows, parts, shares], threads)
        .with_shared_bytes(2 * WORD * threads / WARP)
        .with(|launch| out.append_to(launch))
        .reads(x.floats.words(0..out.rows * out.width))
        .reads(weight.map(|weight| weight.words(0..len)))
        .reads(bias.map(|bias| bias.words(0..len)))
        .ints([len])
        .float(epsilon)
}

/// Appends the fields of `MapArgs` that follow its output.
fn with_operands(launch: Launch, x: Span, y: Option<Span>, activation: Option<Activation>, factor: f32) -> Launch {
    launch.reads(x).reads(y).ints([activation_index(activation)]).float(factor)
}

/// As many floats of `span` as `out` has.
fn like(out: &Value, span: &Span) -> Span {
    span.words(0..out.rows * out.width)
}

/// Writes the prepared form of a value from its floats.
pub fn prepare(value: &Value) -> Launch {
    let pitch = Value::prepared_pitch(value.width);
    let launch = value.grid_for("rows_activate").writes(None).writes(value.all_prepared()).ints([value.width, pitch]);
    with_operands(launch, value.all_floats(), None, None, 1.0)
}

/// Fills `out` with zeros.
pub fn zeros(out: &Value) -> Launch {
    out.written_by("rows_zeros")
}

/// `x + y`.
pub fn add(x: &Value, y: &Span, out: &Value) -> Launch {
    with_operands(out.written_by("rows_add"), like(out, &x.floats), Some(like(out, y)), None, 1.0)
}

/// `activation(x)`, times `up` if there is one.
pub fn activate(x: &Value, activation: Activation, up: Option<&Value>, out: &Value) -> Launch {
    let up = up.map(|up| like(out, &up.floats));
    with_operands(out.written_by("rows_activate"), like(out, &x.floats), up, Some(activation), 1.0)
}

/// `x × by`, times the one float of `weight` if there is one.
pub fn scale(x: &Value, by: f32, weight: Option<Span>, out: &Value) -> Launch {
    let weight = weight.map(|weight| weight.words(0..1));
    with_operands(out.written_by("rows_scale"), like(out, &x.floats), weight, None, by)
}

/// `x × gate`, where `gate` has one column.
pub fn weigh(x: &Value, gate: &Value, out: &Value) -> Launch {
    with_operands(out.written_by("rows_weigh"), like(out, &x.floats), Some(gate.floats.words(0..out.rows)), None, 1.0)
}

/// `cap × tanh(x / cap)`.
pub fn cap(x: &Value, cap: f32, out: &Value) -> Launch {
    with_operands(out.written_by("rows_cap"), like(out, &x.floats), None, None, cap)
}

/// `x`, but no less than `min` and no more than `max`.
pub fn clamp(x: &Value, min: f32, max: f32, out: &Value) -> Launch {
    out.written_by("rows_clamp").reads(like(out, &x.floats)).float(min).float(max)
}

/// `(x − bias) × scale`, where both have a float for each column.
pub fn standardize(x: &Value, bias: &Span, scale: &Span, out: &Value) -> Launch {
    let [bias, scale] = [bias, scale].map(|vector| vector.words(0..out.width));
    out.written_by("rows_standardize").reads(like(out, &x.floats)).reads(bias).reads(scale)
}

/// The rows of `x` whose indices are in `rows`.
pub fn select(x: &Value, rows: &Span, out: &Value) -> Launch {
    assert_eq!(x.width, out.width);
    out.written_by("rows_select").reads(x.all_floats()).reads(rows.words(0..out.rows))
}

/// Cuts `x` into parts of `each` columns, and keeps the columns `kept` of every part.
pub fn slice(x: &Value, each: usize, kept: std::ops::Range<usize>, out: &Value) -> Launch {
    assert!(kept.end <= each);
    let x = x.floats.words(0..out.rows * out.width / kept.len() * each);
    out.written_by("rows_slice").reads(x).ints([each, kept.start, kept.len()])
}

/// Cuts the rows of `x` and `y` into `parts`, and puts each part of `y` after that of `x`.
pub fn join(x: &Value, y: &Value, parts: usize, out: &Value) -> Launch {
    assert!(x.rows == out.rows && y.rows == out.rows && x.width + y.width == out.width);
    out.written_by("rows_join").reads(x.all_floats()).reads(y.all_floats()).ints([x.width / parts, y.width / parts])
}

/// Merges image patches. If `out` has rows that only pad it, so does `x` have enough for them.
pub fn merge(x: &Value, Merge { side, factor, mean }: Merge, out: &Value) -> Launch {
    let patches = x.floats.words(0..out.rows * factor * factor * x.width);
    out.written_by("rows_merge").reads(patches).ints([side, factor, mean.into()])
}
