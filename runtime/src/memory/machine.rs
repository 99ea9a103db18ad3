//! What Tallow finds on this machine.

use std::path::PathBuf;

use super::host;
use crate::{Options, Result};

/// What a model would get here, with the default options.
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
    /// Where Tallow keeps what it makes.
    pub home: Option<PathBuf>,
}

impl Machine {
    /// Looks. That starts the GPU's driver, if there is one.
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

    /// [`Machine::memory`] alone.
    pub fn available_memory() -> u64 {
        host::available_memory()
    }
}
