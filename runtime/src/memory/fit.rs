//! Choosing how much of a model goes to the GPU.

use tallow_models::graph::{Graph, Op};

use crate::exec::{Placement, Split};
use crate::{Device, Error, Options, Result};

/// Where no window is asked for, a model goes to the CPU in part rather than have a shorter one than this.
pub(super) const MIN_FITTED_WINDOW: usize = 8192;

/// Where a split is asked for and no window is, the split is refused rather than run with a shorter one than this.
pub(super) const MIN_WINDOW_OF_ASKED_SPLIT: usize = 4096;

/// The placements that are open to a model.
pub(super) struct Placements<'a> {
    pub graph: &'a Graph,
    pub options: &'a Options,
}

impl Placements<'_> {
    /// The layers, with the output as the last.
    fn all_layers(&self) -> usize {
        self.graph.layers() + 1
    }

    /// The layers up to the last that has experts.
    fn moe_layers(&self) -> usize {
        let with_experts = self.graph.nodes.iter().filter(|node| matches!(node.op, Op::Experts { .. }));
        with_experts.filter_map(|node| node.layer).max().map_or(0, |last| last + 1)
    }

    /// Each placement has one spelling, since saved slots compare them.
    fn of(&self, split: Split) -> Placement {
        if split.cpu_layers >= self.all_layers() {
            return Placement::Cpu;
        }
        let moe_layers = split.cpu_moe_layers.min(self.moe_layers());
        let cpu_moe_layers = if moe_layers > split.cpu_layers { moe_layers } else { 0 };
        Placement::Gpu(Split { cpu_moe_layers, cpu_tables: split.cpu_tables && split.cpu_layers == 0, ..split })
    }

    /// Whether the options say how to split.
    pub fn is_asked(&self) -> bool {
        self.options.gpu_layers.is_some() || self.options.cpu_moe_layers.is_some()
    }

    /// The placement that the options lead to. `fits` tells whether the GPU has room for one. If the split that they
    /// ask for does not fit, it is returned all the same.
    pub fn choose(&self, fits: impl Fn(Placement) -> bool) -> Result<Placement> {
        match self.options.device {
            Device::Cpu => return Ok(Placement::Cpu),
            Device::CandleCpu => return Ok(Placement::Candle),
            Device::Cuda(_) => {}
        }
        let asked = Split {
            cpu_layers: self.options.gpu_layers.map_or(0, |layers| self.all_layers().saturating_sub(layers)),
            cpu_moe_layers: self.options.cpu_moe_layers.unwrap_or(0),
            cpu_tables: false,
        };
        if self.options.asks_for_plain_path() {
            let refusal = "Candle's matmul takes only a whole model. Leave out --kernel, or -ngl and --cpu-moe.";
            let is_whole = self.of(asked) == Placement::Gpu(Split::NONE);
            return if is_whole { Ok(Placement::Candle) } else { Err(Error::Invalid(refusal.into())) };
        }
        Ok(if !self.is_asked() {
            self.best(fits)
        } else if fits(self.of(asked)) {
            self.of(asked)
        } else {
            // llama.cpp always keeps the tables on the CPU, so its flags never count them.
            self.of(Split { cpu_tables: true, ..asked })
        })
    }

    /// The fastest that fits. Tables leave the GPU first, since a token reads one row of them. Then go the experts, of
    /// which it reads a few, and only then whole layers.
    pub fn best(&self, fits: impl Fn(Placement) -> bool) -> Placement {
        let without_tables = Split { cpu_tables: true, ..Split::NONE };
        let without_experts = Split { cpu_moe_layers: self.moe_layers(), ..without_tables };
        let mut splits = vec![Split::NONE];
        splits.extend((0..=self.moe_layers()).map(|cpu_moe_layers| Split { cpu_moe_layers, ..without_tables }));
        splits.extend((1..self.all_layers()).map(|cpu_layers| Split { cpu_layers, ..without_experts }));
        if fits(self.of(Split::NONE)) {
            return self.of(Split::NONE);
        }
        let too_large = splits.partition_point(|&split| !fits(self.of(split)));
        splits.get(too_large).map_or(Placement::Cpu, |&split| self.of(split))
    }

    /// What `-ngl` and `--n-cpu-moe` would be for a placement.
    pub fn flags(&self, placement: Placement) -> SplitFlags {
        match placement {
            Placement::Gpu(Split { cpu_layers, cpu_moe_layers, .. }) => {
                SplitFlags { gpu_layers: self.all_layers() - cpu_layers, cpu_moe_layers }
            }
            Placement::Candle if self.options.is_for_gpu() => {
                SplitFlags { gpu_layers: self.all_layers(), cpu_moe_layers: 0 }
            }
            _ => SplitFlags { gpu_layers: 0, cpu_moe_layers: 0 },
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct SplitFlags {
    pub gpu_layers: usize,
    pub cpu_moe_layers: usize,
}

impl std::fmt::Display for SplitFlags {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "-ngl {}", self.gpu_layers)?;
        if self.cpu_moe_layers > 0 { write!(f, " --n-cpu-moe {}", self.cpu_moe_layers) } else { Ok(()) }
    }
}
