//! Which of Candle's devices runs a graph, and with which kernels.

use std::process::Command;

use candle_core::{DType, Tensor};
use tallow_kernels::cuda::{Emulator, Launcher};

use crate::exec::work::Ceilings;
use crate::{Device, Error, Options, Result};

pub(crate) struct Backend {
    pub device: candle_core::Device,
    /// Runs Tallow's own CUDA kernels. Without it, attention and recurrent layers are made of Candle's general ops.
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
        let mut launcher = None;
        if let Some(path) = &options.cuda_emulator {
            let emulator = Emulator::start(&mut Command::new(path))
                .map_err(|cause| Error::Io(format!("cannot start the emulator: {cause}.")))?;
            launcher = Some(Launcher::new(Some(emulator)));
        }
        Ok(Backend { device: candle_core::Device::Cpu, launcher })
    }

    /// Turns Candle's error into Tallow's. If the device still fails to synchronize, the error is a sticky one, and the
    /// device is lost for the whole process.
    pub fn explain(&self, cause: candle_core::Error) -> Error {
        if self.device.synchronize().is_err() || self.launcher.as_ref().is_some_and(Launcher::is_lost) {
            Error::DeviceLost(format!("the GPU is lost: {cause}. Restart Tallow, and see nvidia-smi if it recurs."))
        } else if cause.to_string().contains("OUT_OF_MEMORY") {
            Error::OutOfMemory("the GPU has too little free memory. Free some, or lower -c, -b or --kv-memory.".into())
        } else {
            super::failed(cause)
        }
    }

    /// Measures the rates of a large copy and of a large f16 matmul. The matmul's is reported for integers too.
    pub fn ceilings(&self) -> candle_core::Result<Ceilings> {
        const SIDE: usize = 8192;
        let square = Tensor::ones((SIDE, SIDE), DType::F16, &self.device)?;
        let macs = self.best_rate(SIDE.pow(3), || square.matmul(&square))?;
        // A copy reads two bytes and writes two for each element.
        let bytes = self.best_rate(4 * SIDE * SIDE, || square.copy())?;
        Ok(Ceilings { bytes, integer_macs: macs, float_macs: macs })
    }

    /// The most `units` per second that `work` reaches in ten runs.
    fn best_rate(&self, units: usize, work: impl Fn() -> candle_core::Result<Tensor>) -> candle_core::Result<f64> {
        let mut best: f64 = 0.0;
        for _ in 0..10 {
            let start = std::time::Instant::now();
            let output = work()?;
            self.device.synchronize()?;
            drop(output);
            best = best.max(units as f64 / start.elapsed().as_secs_f64());
        }
        Ok(best)
    }
}
