//! What `tallow bench` measures with. It is no part of the library's promise.

use std::time::Duration;

use tallow_kernels::cpu::{Kernels, Team};
use tallow_kernels::formats::Format;
use tallow_models::graph::Op;

use crate::exec::Backend;
use crate::{Device, Error, Model, Options, Result, host};

/// What a machine does in a second at best.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// Bytes read from memory.
    pub bytes: f64,
    /// Multiply-adds of 8-bit integers.
    pub integer_macs: f64,
    /// Multiply-adds of `f32`.
    pub float_macs: f64,
}

/// What an op has to do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// Bytes to read and write.
    pub bytes: f64,
    /// Multiply-adds.
    pub macs: f64,
    /// Whether they are of 8-bit integers.
    pub integer: bool,
}

/// The part of a matrix that is read for tokens which each take `share` of it, if they choose independently.
pub(crate) fn read_by(tokens: usize, share: f64) -> f64 {
    1.0 - (1.0 - share).powf(tokens as f64)
}

impl Ceilings {
    /// The least time that `work` can take.
    pub fn seconds(&self, work: Work) -> f64 {
        (work.bytes / self.bytes).max(work.macs / if work.integer { self.integer_macs } else { self.float_macs })
    }

    /// The least time of a step in which each of `streams` adds `tokens` after `depth` others.
    pub fn step_seconds(&self, model: &Model, streams: usize, tokens: usize, depth: usize) -> f64 {
        let graph = model.graph();
        let (cache, tail) = (&graph.cache, graph.first_selected());
        let work = |(index, node): (usize, &tallow_models::graph::Node)| match node.op {
            Op::MatMul { .. } | Op::ByHead { .. } | Op::Experts { .. } => {
                let ((ids, share), rows) = (node.op.matrices(), if index < tail { streams * tokens } else { streams });
                ids.iter().map(|id| &graph.weights[id.0]).fold(Work::default(), |sum, weight| Work {
                    bytes: sum.bytes + weight.format.bytes(weight.rows * weight.cols) as f64 * read_by(rows, share),
                    macs: sum.macs + (rows * weight.rows * weight.cols) as f64 * share,
                    integer: weight.format.block_len() > 1,
                })
            }
            Op::Attention { pool, .. } => {
                let (layers, rows) = (cache.layers(pool), if index < tail { tokens } else { 1 });
                let seen = |keys: usize| (streams * keys.min(layers.span.unwrap_or(usize::MAX))) as f64;
                let bytes = seen(depth + tokens) * (2 * layers.row_len()) as f64;
                Work { bytes, macs: seen(depth + tokens.div_ceil(2)) * (2 * rows * node.width) as f64, integer: false }
            }
            _ => Work::default(),
        };
        graph.nodes.iter().enumerate().map(work).map(|work| self.seconds(work)).sum()
    }
}

/// One op, timed on made-up operands.
#[derive(Clone, Debug)]
pub struct Trial {
    /// `OP=NAME`.
    pub kernel: String,
    /// The weights' format, or the layout of heads.
    pub detail: String,
    /// The median time.
    pub time: Duration,
    /// What it did in that time.
    pub work: Work,
}

/// The compute threads and kernels that some options choose.
pub struct Machine {
    team: Team,
    kernels: Kernels,
    gpu: Option<Backend>,
}

/// The heads on which attention is timed: those of an 8B Llama.
const KV_HEADS: usize = 8;
const GROUP: usize = 4;

/// The most values in one operand of a trial.
const MOST_VALUES: usize = 1 << 30;

fn unmappable(error: std::io::Error) -> Error {
    Error::OutOfMemory(format!("there is no memory for the benchmark's operands: {error}."))
}

impl Machine {
    /// Starts the threads.
    pub fn new(options: &Options) -> Result<Machine> {
        options.validate()?;
        let gpu = matches!(options.device, Device::Cuda(_)).then(|| Backend::open(options)).transpose()?;
        Ok(Machine { gpu, kernels: options.chosen_kernels()?, team: Team::new(host::threads(options)) })
    }

    /// Its compute threads.
    pub fn threads(&self) -> usize {
        self.team.threads()
    }

    /// The instruction set in use.
    pub fn isa(&self) -> &'static str {
        if self.gpu.is_some() { "cuda" } else { self.kernels.isa().name() }
    }

    /// Measures its ceilings, which takes a second or two.
    pub fn ceilings(&self) -> Result<Ceilings> {
        let Machine { team, kernels, gpu } = self;
        if let Some(gpu) = gpu {
            return gpu.ceilings().map_err(|cause| gpu.explain(cause));
        }
        let bytes = kernels.bandwidth(team).map_err(unmappable)?;
        Ok(Ceilings { bytes, integer_macs: kernels.integer_peak(team), float_macs: kernels.float_peak(team) })
    }

    /// Times each variant that `op` names: `OP` for all, or `OP=NAME`. A matmul's `shape` is tokens, outputs and
    /// inputs, and it runs in each of `formats`, or in all. Attention's is tokens, earlier tokens and a head's width.
    pub fn try_op(&self, op: &str, formats: &[String], shape: [usize; 3], report: &mut dyn FnMut(Trial)) -> Result<()> {
        if self.gpu.is_some() {
            return Err(Error::Invalid("single ops are timed only on the CPU. Add --device cpu.".into()));
        }
        let mut choices = Kernels::choices();
        choices.retain(|choice| choice.split('=').next() == Some(op));
        if choices.is_empty() {
            choices.push(op.to_owned());
        }
        let [m, n, k] = shape;
        if m == 0 || k == 0 || [(m, n), (m, k), (n, k)].iter().any(|(a, b)| a.saturating_mul(*b) > MOST_VALUES) {
            return Err(Error::Invalid(format!("the shape {m},{n},{k} is empty or too large.")));
        }
        for kernel in choices {
            let kernels = self.kernels.choose(&kernel).map_err(|error| Error::Invalid(error.to_string()))?;
            let mut report = |detail, time, work| report(Trial { kernel: kernel.clone(), detail, time, work });
            if kernel.starts_with("attention") {
                if k > tallow_kernels::cpu::attention::MAX_WIDTH || (m + n) * k * KV_HEADS > MOST_VALUES {
                    return Err(Error::Invalid(format!("attention cannot have {} keys of {k} elements.", m + n)));
                }
                let time = kernels.time_attention(&self.team, KV_HEADS, GROUP, shape).map_err(unmappable)?;
                let (bytes, macs) = ((m + n) * KV_HEADS * k * 4, m * (n + m.div_ceil(2)) * KV_HEADS * GROUP * k * 2);
                report(
                    format!("{KV_HEADS}x{GROUP} heads"),
                    time,
                    Work { bytes: bytes as f64, macs: macs as f64, integer: false },
                );
                continue;
            }
            for format in chosen_formats(formats, n, k)? {
                let (time, bytes) = kernels.time_matmul(&self.team, format, shape).map_err(unmappable)?;
                let work = Work { bytes: bytes as f64, macs: (m * n * k) as f64, integer: format.block_len() > 1 };
                report(format.to_string(), time, work);
            }
        }
        Ok(())
    }
}

fn chosen_formats(names: &[String], rows: usize, cols: usize) -> Result<Vec<Format>> {
    let fitting = || Format::all().filter(|format| rows > 0 && cols.is_multiple_of(format.block_len()));
    let named = |name: &String| {
        fitting().find(|format| format.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let all = Vec::from_iter(fitting().map(|format| format.to_string())).join(", ");
            Error::Invalid(format!("no format {name:?} has {rows} rows of {cols} values. Choose from {all}."))
        })
    };
    if names.is_empty() { Ok(fitting().collect()) } else { names.iter().map(named).collect() }
}
