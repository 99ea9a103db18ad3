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

/// A launch, as the Candle op that runs it in place on its output.
struct Call<'a> {
    launcher: &'a Launcher,
    launch: Launch<'a>,
    /// What the emulator left in its copy of the first input. A launch on a GPU does not set it.
    emulated_first_input: OnceLock<Vec<u8>>,
}

impl Launcher {
    /// For tensors on a GPU, or else for CPU tensors through `emulator`.
    pub fn new(emulator: Option<Emulator>) -> Launcher {
        Launcher { emulator: emulator.map(Mutex::new) }
    }

    /// Whether its emulator has ended, which is how the emulator stands in for a lost GPU.
    pub fn is_lost(&self) -> bool {
        self.emulator.as_ref().is_some_and(|emulator| emulator.lock().map_or(true, |mut one| one.has_ended()))
    }

    fn launch(&self, out: &Tensor, launch: Launch) -> Result<()> {
        self.call(out, launch).map(drop)
    }

    /// Launches a kernel that writes its first input too. A GPU does that in place, but the emulator's result must be
    /// copied back.
    fn launch_with_state(&self, out: &Tensor, launch: Launch) -> Result<()> {
        let states = launch.inputs[0];
        let Some(bytes) = self.call(out, launch)? else { return Ok(()) };
        states.slice_set(&Tensor::from_raw_buffer(&bytes, states.dtype(), states.dims(), states.device())?, 0, 0)
    }

    fn call(&self, out: &Tensor, launch: Launch) -> Result<Option<Vec<u8>>> {
        if launch.inputs.iter().chain([&out]).any(|tensor| !tensor.is_contiguous()) {
            bail!("{} takes only contiguous tensors", launch.kernel);
        }
        let call = Call { launcher: self, launch, emulated_first_input: OnceLock::new() };
        out.inplace_op1(&call)?;
        Ok(call.emulated_first_input.into_inner())
    }
}

impl InplaceOp1 for Call<'_> {
    fn name(&self) -> &'static str {
        self.launch.kernel
    }

    fn cpu_fwd(&self, out: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let Some(Ok(mut emulator)) = self.launcher.emulator.as_ref().map(Mutex::lock) else {
            bail!("{} needs a GPU or the emulator", self.name())
        };
        let first_input = emulator.launch(&self.launch, out, layout)?;
        _ = self.emulated_first_input.set(first_input);
        Ok(())
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, out: &mut candle_core::CudaStorage, layout: &Layout) -> Result<()> {
        gpu::launch(&self.launch, out, layout)
    }
}
