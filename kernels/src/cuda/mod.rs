//! The kernels of `kernels/cuda`, as Candle custom ops.
//!
//! A launch is described once. On a CUDA tensor it goes to the GPU, and on a CPU tensor to the emulator.

mod emulator;
#[cfg(feature = "cuda")]
pub mod gpu;
mod ops;
mod recurrent;
mod step;
#[cfg(test)]
mod tests;

use std::sync::{Mutex, OnceLock};

use candle_core::{CpuStorage, InplaceOp1, Layout, Result, Tensor, bail};
pub use emulator::Emulator;
pub use ops::{Heads, MAX_WIDTH, Mask, Projector, Rope, SPLIT};
pub use recurrent::RecurrentBatch;
pub use step::Step;

/// What launches kernels.
pub struct Launcher {
    emulator: Option<Mutex<Emulator>>,
}

/// Everything about a launch but the buffer that it writes.
struct Launch<'a> {
    kernel: &'static str,
    grid: [usize; 3],
    threads: usize,
    shared_bytes: usize,
    inputs: &'a [&'a Tensor],
    /// Integers, and the bits of floats.
    numbers: &'a [u32],
}

/// The last is what the emulator left in the first input.
struct Call<'a>(&'a Launcher, Launch<'a>, OnceLock<Vec<u8>>);

impl Launcher {
    /// For tensors on a GPU, or else for CPU tensors through `emulator`.
    pub fn new(emulator: Option<Emulator>) -> Launcher {
        Launcher { emulator: emulator.map(Mutex::new) }
    }

    /// Whether its emulator has ended, as a GPU is lost.
    pub fn is_lost(&self) -> bool {
        self.emulator.as_ref().is_some_and(|emulator| emulator.lock().map_or(true, |mut one| one.has_ended()))
    }

    fn launch(&self, out: &Tensor, launch: Launch) -> Result<()> {
        self.call(out, launch).map(drop)
    }

    /// For a kernel that writes its first input too. A GPU does that in place.
    fn launch_with_state(&self, out: &Tensor, launch: Launch) -> Result<()> {
        let states = launch.inputs[0];
        let Some(bytes) = self.call(out, launch)? else { return Ok(()) };
        states.slice_set(&Tensor::from_raw_buffer(&bytes, states.dtype(), states.dims(), states.device())?, 0, 0)
    }

    fn call(&self, out: &Tensor, launch: Launch) -> Result<Option<Vec<u8>>> {
        if launch.inputs.iter().chain([&out]).any(|tensor| !tensor.is_contiguous()) {
            bail!("{} takes only contiguous tensors", launch.kernel);
        }
        let call = Call(self, launch, OnceLock::new());
        out.inplace_op1(&call).map(|()| call.2.into_inner())
    }
}

impl InplaceOp1 for Call<'_> {
    fn name(&self) -> &'static str {
        self.1.kernel
    }

    fn cpu_fwd(&self, out: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let Some(Ok(mut emulator)) = self.0.emulator.as_ref().map(Mutex::lock) else {
            bail!("{} needs a GPU or the emulator", self.name())
        };
        emulator.launch(&self.1, out, layout).map(|first| _ = self.2.set(first))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, out: &mut candle_core::CudaStorage, layout: &Layout) -> Result<()> {
        gpu::launch(&self.1, out, layout)
    }
}
