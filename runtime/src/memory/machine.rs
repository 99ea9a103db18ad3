//! What Tallow finds on this machine.

use std::path::PathBuf;

use super::host;
use crate::{Options, Result};

/// The resources that a model would get on this machine, with the default options.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Machine {
    /// The instruction set of the CPU kernels.
    pub instruction_set: &'static str,
    /// Compute threads.
    pub threads: usize,
    /// Bytes that this process can still take, within any limit that is set on it.
    pub memory: u64,
    /// The free bytes of the first GPU, or why there is none to use.
    pub gpu: Result<u64>,
    /// The folder in which Tallow keeps its own files.
    pub home: Option<PathBuf>,
}

impl Machine {
    /// Examines this machine. That starts the GPU's driver, if there is one.
    pub fn inspect() -> Result<Machine> {
        let options = Options::default();
        Ok(Machine {
            instruction_set: options.chosen_kernels()?.isa().name(),
            threads: host::threads(&options),
            memory: host::available_memory(),
            gpu: crate::exec::free_memory(0),
            home: crate::files::home(),
        })
    }

    /// Runs each of Tallow's CUDA kernels on a small problem, and compares it with the CPU, as loading a model does for
    /// the kernels that it needs. The result has a sentence for each fault of the GPU that `options` name.
    pub fn check_gpu(options: &Options) -> Result<Vec<String>> {
        host::with_thread_pool(options, |threads| crate::exec::check_all_kernels(options, threads))
    }

    /// Measures only [`Machine::memory`], and so does not start the GPU's driver.
    pub fn available_memory() -> u64 {
        host::available_memory()
    }
}
