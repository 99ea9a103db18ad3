//! The kernel variants that [`Options::kernels`] name.

use tallow_kernels::cpu::Kernels;
use tallow_kernels::cuda::{Tiling, VARIANTS};

use crate::{Error, Options, Result};

/// The choice that runs a GPU on the plain path.
pub(crate) const CANDLE_MATMUL: &str = "matmul=candle";

fn tiling_named(choice: &str) -> Option<Tiling> {
    let name = choice.strip_prefix("matmul=")?;
    VARIANTS.iter().find(|variant| variant.name == name).map(|variant| variant.kernel)
}

impl Options {
    /// The CPU's kernels: the defaults of the instruction set in use, with the chosen variants in their place. On a
    /// GPU, they serve what stays on the CPU.
    pub(crate) fn chosen_kernels(&self) -> Result<Kernels> {
        let mut kernels = Kernels::from_env().map_err(|error| Error::Invalid(error.to_string()))?;
        for choice in &self.kernels {
            if self.is_for_gpu() && (choice == CANDLE_MATMUL || tiling_named(choice).is_some()) {
                continue;
            }
            kernels = kernels.choose(choice).map_err(|error| {
                let own = Vec::from_iter(VARIANTS.iter().map(|variant| format!("matmul={}", variant.name)));
                Error::Invalid(format!("{error} A GPU also has {} and {CANDLE_MATMUL}.", own.join(", ")))
            })?;
        }
        Ok(kernels)
    }

    /// Whether a GPU is to run Candle's matmul, in Candle's executor.
    pub(crate) fn asks_for_plain_path(&self) -> bool {
        self.kernels.iter().any(|choice| choice == CANDLE_MATMUL)
    }

    /// The variant of Tallow's own matmul on a GPU.
    pub(crate) fn gpu_tiling(&self) -> Tiling {
        self.kernels.iter().rev().find_map(|choice| tiling_named(choice)).unwrap_or(VARIANTS[0].kernel)
    }
}
