//! llama.cpp's flags that split a model between the GPU and the CPU. As there, the CPU device ignores them.

use clap::Args;
use tallow::Options;

use super::flags::size;

#[derive(Args)]
pub struct SplitFlags {
    /// How many of the last layers run on the GPU, with the output as one: a number, all or auto (also -ngl)
    #[arg(long, alias = "n-gpu-layers", value_name = "N", value_parser = layers, overrides_with = "gpu_layers")]
    gpu_layers: Option<Layers>,
    /// Keep all experts on the CPU (also -cmoe)
    #[arg(long, overrides_with = "cpu_moe")]
    cpu_moe: bool,
    /// Keep the experts of the first N layers on the CPU (also -ncmoe)
    #[arg(long, value_name = "N", overrides_with = "n_cpu_moe")]
    n_cpu_moe: Option<usize>,
    /// Count no more than this of the GPU as free, as in 12G. With it, `plan` needs no GPU
    #[arg(long, value_name = "SIZE", value_parser = size)]
    gpu_memory: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layers {
    /// As many as fit.
    Auto,
    AtMost(usize),
}

fn layers(text: &str) -> Result<Layers, &'static str> {
    match (text, text.parse::<i64>()) {
        ("auto", _) | (_, Ok(-1)) => Ok(Layers::Auto),
        ("all", _) => Ok(Layers::AtMost(usize::MAX)),
        // llama.cpp takes any lower number to mean all.
        (_, Ok(count)) => Ok(Layers::AtMost(count.try_into().unwrap_or(usize::MAX))),
        (_, Err(_)) => Err("write a number of layers, all or auto"),
    }
}

impl SplitFlags {
    pub fn apply(&self, options: &mut Options) {
        options.gpu_layers = if let Some(Layers::AtMost(count)) = self.gpu_layers { Some(count) } else { None };
        // In llama.cpp, `--n-cpu-moe 0` moves nothing, and leaves the split to be fitted.
        options.cpu_moe_layers =
            if self.cpu_moe { Some(usize::MAX) } else { self.n_cpu_moe.filter(|&count| count > 0) };
        options.gpu_memory = self.gpu_memory;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_are_counted_as_llama_cpp_counts_them() {
        let all = Ok(Layers::AtMost(usize::MAX));
        assert_eq!(["0", "33", "all", "-2"].map(layers), [Ok(Layers::AtMost(0)), Ok(Layers::AtMost(33)), all, all]);
        assert_eq!(["auto", "-1"].map(layers), [Ok(Layers::Auto); 2]);
        assert!(layers("many").is_err());
    }
}
