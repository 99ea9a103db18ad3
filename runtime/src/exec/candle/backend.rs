//! Which of Candle's devices runs a graph, and with which kernels.

use std::process::Command;

use candle_core::{DType, Tensor};
use tallow_kernels::cuda::{Emulator, Launcher};

use crate::exec::work::Ceilings;
use crate::{Device, Error, Options, Result};

pub(crate) struct Backend {
    pub device: candle_core::Device,
    /// Without one, attention is made of Candle's general ops.
    pub launcher: Option<Launcher>,
}

#[cfg(feature = "cuda")]
use tallow_kernels::cuda::gpu;

#[cfg(not(feature = "cuda"))]
mod gpu {
    pub fn open<T>(ordinal: usize) -> Result<T, String> {
        Err(format!("cuda:{ordinal} needs a build of Tallow with --features cuda. Make one, or use --device cpu."))
    }
    pub use open as free_memory;
}

/// The bytes that are free on a GPU.
pub(crate) fn free_memory(ordinal: usize) -> Result<u64> {
    gpu::free_memory(ordinal).map_err(Error::Unsupported)
}

impl Backend {
    pub fn open(options: &Options) -> Result<Backend> {
        if let Device::Cuda(ordinal) = options.device {
            let device = gpu::open(ordinal).map_err(Error::Unsupported)?;
            return Ok(Backend { device, launcher: Some(Launcher::new(None)) });
        }
        let emulator = options.cuda_emulator.as_ref().map(|path| Emulator::start(&mut Command::new(path))).transpose();
        let emulator = emulator.map_err(|cause| Error::Io(format!("cannot start the emulator: {cause}.")))?;
        Ok(Backend { device: candle_core::Device::Cpu, launcher: emulator.map(|one| Launcher::new(Some(one))) })
    }

    /// A fault that outlasts its launch has spoilt the device for the whole process.
    pub fn explain(&self, cause: candle_core::Error) -> Error {
        if self.device.synchronize().is_err() || self.launcher.as_ref().is_some_and(Launcher::is_lost) {
            Error::DeviceLost(format!("the GPU is lost: {cause}. Restart Tallow, and see nvidia-smi if it recurs."))
        } else if cause.to_string().contains("OUT_OF_MEMORY") {
            Error::OutOfMemory("the GPU has too little free memory. Free some, or lower -c, -b or --kv-memory.".into())
        } else {
            super::failed(cause)
        }
    }

    /// The rates of a large copy and a large f16 matmul. The second stands for integers too.
    pub fn ceilings(&self) -> candle_core::Result<Ceilings> {
        const SIDE: usize = 8192;
        let square = Tensor::ones((SIDE, SIDE), DType::F16, &self.device)?;
        let best = |units: usize, work: &dyn Fn() -> candle_core::Result<Tensor>| {
            (0..10).try_fold(0.0, |best: f64, _| {
                let start = std::time::Instant::now();
                work().and_then(|_| self.device.synchronize())?;
                candle_core::Result::Ok(best.max(units as f64 / start.elapsed().as_secs_f64()))
            })
        };
        let macs = best(SIDE.pow(3), &|| square.matmul(&square))?;
        Ok(Ceilings { bytes: best(4 * SIDE * SIDE, &|| square.copy())?, integer_macs: macs, float_macs: macs })
    }
}
