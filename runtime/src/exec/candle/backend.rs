//! Which of Candle's devices runs a graph, and with which kernels.

use candle_core::{DType, Tensor};
use tallow_kernels::cuda::Gpu;

use crate::exec::gpu::connection;
use crate::exec::work::Ceilings;
use crate::{Device, Error, Options, Result};

pub(crate) struct Backend {
    pub device: candle_core::Device,
    /// Runs the plain path's CUDA kernels. Without it, attention and recurrent layers are made of Candle's general ops.
    pub gpu: Option<Gpu>,
}

impl Backend {
    pub fn open(options: &Options) -> Result<Backend> {
        if !matches!(options.device, Device::Cuda(_)) && options.cuda_emulator.is_none() {
            return Ok(Backend { device: candle_core::Device::Cpu, gpu: None });
        }
        let gpu = connection::open(options)?;
        Ok(Backend { device: gpu.device().clone(), gpu: Some(gpu) })
    }

    /// Turns Candle's error into Tallow's.
    pub fn explain(&self, cause: candle_core::Error) -> Error {
        match &self.gpu {
            Some(gpu) => connection::explain(gpu, cause),
            None => Error::Engine(format!("Candle failed: {cause}")),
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
