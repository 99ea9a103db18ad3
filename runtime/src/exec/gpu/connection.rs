//! Opening the GPU that some options name, and explaining its failures.

use std::process::Command;

use tallow_kernels::cuda::{Emulator, Gpu};

use crate::{Device, Error, Options, Result};

/// The bytes that are free on a GPU.
pub(crate) fn free_memory(ordinal: usize) -> Result<u64> {
    tallow_kernels::cuda::free_memory(ordinal).map_err(Error::Unsupported)
}

pub(in crate::exec) fn open(options: &Options) -> Result<Gpu> {
    let gpu = match (&options.cuda_emulator, options.device) {
        (Some(path), _) => Emulator::start(&mut Command::new(path))
            .map(Gpu::emulated)
            .map_err(|cause| Error::Io(format!("cannot start the emulator: {cause}.")))?,
        (None, Device::Cuda(ordinal)) => Gpu::open(ordinal).map_err(Error::Unsupported)?,
        (None, device) => return Err(Error::Invalid(format!("{device} is no GPU."))),
    };
    Ok(gpu)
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
