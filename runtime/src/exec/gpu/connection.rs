//! Opening the GPU that some options name, and explaining its failures.

use std::process::Command;
use std::sync::Arc;

use tallow_kernels::cuda::{Emulator, Gpu, Tiling, Value, rows};

use crate::{Device, Error, Options, Result};

/// The bytes that are free on a GPU.
pub(crate) fn free_memory(ordinal: usize) -> Result<u64> {
    tallow_kernels::cuda::free_memory(ordinal).map_err(Error::Unsupported)
}

pub(in crate::exec) fn open(options: &Options) -> Result<Gpu> {
    Ok(match (&options.cuda_emulator, options.device) {
        (Some(path), _) => Emulator::start(&mut Command::new(path))
            .map(Gpu::emulated)
            .map_err(|cause| Error::Io(format!("cannot start the emulator: {cause}.")))?,
        (None, Device::Cuda(ordinal)) => Gpu::open(ordinal).map_err(Error::Unsupported)?,
        (None, device) => return Err(Error::Invalid(format!("{device} is no GPU."))),
    })
}

/// Turns Candle's error into Tallow's.
pub(in crate::exec) fn explain(gpu: &Gpu, cause: candle_core::Error) -> Error {
    if gpu.is_lost() {
        Error::DeviceLost(format!("the GPU is lost: {cause}. Restart Tallow, and see nvidia-smi if it recurs."))
    } else if cause.to_string().contains("OUT_OF_MEMORY") {
        Error::OutOfMemory("the GPU has too little free memory. Free some, or lower -c, -b or --kv-memory.".into())
    } else {
        Error::Engine(format!("the GPU failed: {cause}"))
    }
}

/// An open GPU, and how Tallow's own kernels are to be launched on it.
#[derive(Clone)]
pub(in crate::exec) struct Connection {
    pub gpu: Arc<Gpu>,
    pub tiling: Tiling,
    /// An error says why no CUDA graph can be captured.
    pub graphs: Result<(), String>,
}

impl Connection {
    pub fn open(options: &Options) -> Result<Connection> {
        let gpu = open(options)?;
        let graphs = try_graph(&gpu).map_err(|cause| cause.to_string());
        let gpu = Arc::new(gpu.counting_in(options.gpu_counters.clone()));
        Ok(Connection { gpu, tiling: options.gpu_tiling(), graphs })
    }

    pub fn explain(&self, cause: candle_core::Error) -> Error {
        explain(&self.gpu, cause)
    }

    pub fn warn_without_graphs(&self) {
        if let Err(cause) = &self.graphs {
            tracing::warn!("a CUDA graph cannot be captured ({cause}), so kernels are launched one by one");
        }
    }
}

/// Captures a graph of one small kernel, and replays it.
fn try_graph(gpu: &Gpu) -> candle_core::Result<()> {
    let floats = gpu.allocate(2 * size_of::<f32>())?;
    let [x, out] = [0, 1].map(|at| Value { floats: floats.words(at..at + 1), prepared: None, rows: 1, width: 1 });
    let graph = gpu.capture(&[rows::scale(&x, 2.0, None, &out)])?;
    gpu.replay(&graph)?;
    gpu.synchronize()
}
