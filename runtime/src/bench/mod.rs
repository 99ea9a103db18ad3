//! What `tallow bench` measures with. It is not part of the library's stable API.

mod roofline;

use std::time::Duration;

use tallow_kernels::cpu::attention::{MAX_WIDTH, Shape};
use tallow_kernels::cpu::{Kernels, Peaks, Team};
use tallow_kernels::formats::Format;

use crate::exec::work::AttentionLayer;
pub use crate::exec::work::{Ceilings, Work};
use crate::exec::{Backend, cache_shape};
use crate::memory::host;
use crate::{CacheType, Device, Error, Options, Result};

/// One op, timed on synthetic operands.
#[derive(Clone, Debug)]
pub struct Trial {
    /// The kernel variant, as `OP=NAME`.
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
    cache_type: CacheType,
}

/// Attention is timed on the heads of an 8B Llama: 8 KV heads, each shared by a group of 4 query heads.
const KV_HEADS: usize = 8;
const GROUP: usize = 4;

/// The most values in one operand of a trial.
const MAX_OPERAND_VALUES: usize = 1 << 30;

fn out_of_memory(error: std::io::Error) -> Error {
    Error::OutOfMemory(format!("there is no memory for the benchmark's operands: {error}."))
}

impl Machine {
    /// Starts the threads.
    pub fn new(options: &Options) -> Result<Machine> {
        options.validate()?;
        let gpu = match options.device {
            Device::Cuda(_) => Some(Backend::open(options)?),
            _ => None,
        };
        let team = Team::new(host::threads(options));
        Ok(Machine { gpu, kernels: options.chosen_kernels()?, team, cache_type: options.cache_type })
    }

    /// Its compute threads.
    pub fn threads(&self) -> usize {
        self.team.threads()
    }

    /// The instruction set in use.
    pub fn isa(&self) -> &'static str {
        if self.gpu.is_some() { "cuda" } else { self.kernels.isa().name() }
    }

    /// Measures its peak memory bandwidth and rates of multiply-adds, which takes a second or two.
    pub fn ceilings(&self) -> Result<Ceilings> {
        let Machine { team, kernels, gpu, .. } = self;
        if let Some(gpu) = gpu {
            return gpu.ceilings().map_err(|cause| gpu.explain(cause));
        }
        let Peaks { bytes, integer_macs, float_macs } = kernels.peaks(team).map_err(out_of_memory)?;
        Ok(Ceilings { bytes, integer_macs, float_macs })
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
        let largest_operand = m.saturating_mul(n).max(m.saturating_mul(k)).max(n.saturating_mul(k));
        if m == 0 || k == 0 || largest_operand > MAX_OPERAND_VALUES {
            return Err(Error::Invalid(format!("the shape {m},{n},{k} is empty or too large.")));
        }
        for kernel in choices {
            let kernels = self.kernels.choose(&kernel).map_err(|error| Error::Invalid(error.to_string()))?;
            let mut report = |detail, time, work| report(Trial { kernel: kernel.clone(), detail, time, work });
            if kernel.starts_with("attention") {
                let (time, work) = self.time_attention(kernels, shape)?;
                report(format!("{KV_HEADS}x{GROUP} heads"), time, work);
                continue;
            }
            for format in chosen_formats(formats, n, k)? {
                let (time, bytes) = kernels.time_matmul(&self.team, format, shape).map_err(out_of_memory)?;
                let work = Work { bytes: bytes as f64, macs: (m * n * k) as f64, integer: format.block_len() > 1 };
                report(format.to_string(), time, work);
            }
        }
        Ok(())
    }

    fn time_attention(&self, kernels: Kernels, [tokens, depth, width]: [usize; 3]) -> Result<(Duration, Work)> {
        let keys = tokens + depth;
        if width > MAX_WIDTH || keys * width * KV_HEADS > MAX_OPERAND_VALUES {
            return Err(Error::Invalid(format!("attention cannot have {keys} keys of {width} elements.")));
        }
        let format = cache_shape::format(self.cache_type);
        let layer = Shape { layers: 1, heads: KV_HEADS, key_width: width, value_width: width, latent: false, format };
        let time = kernels.time_attention(&self.team, layer, GROUP, tokens, depth).map_err(out_of_memory)?;
        let work = AttentionLayer { shape: layer, group: GROUP, sliding_window: None }.work(depth..keys, depth..keys);
        Ok((time, work))
    }
}

/// The formats with these names, or with no names, all whose blocks divide a row of `cols` values.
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
