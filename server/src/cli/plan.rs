//! `tallow plan`.

use anyhow::Result;
use indicatif::HumanBytes;
use serde_json::Value;
use tallow::{Device, Plan};

use super::flags::{LoadFlags, StreamFlags};

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a transformers folder, or owner/name[:quant]
    model: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    streams: StreamFlags,
}

pub fn run(args: Args) -> Result<()> {
    let mut options = args.load.options();
    args.streams.apply(&mut options);
    // The question is then about a GPU, even in a build that can run none.
    if options.gpu_memory.is_some() && options.device == Device::Cpu {
        options.device = Device::Cuda(0);
    }
    let plan = Plan::of(&args.model, &options)?;
    let mut figures = vec![
        ("window", plan.window as u64),
        ("parallel", plan.parallel as u64),
        ("batch_size", plan.batch_size as u64),
        ("threads", plan.threads as u64),
        ("nodes", plan.nodes as u64),
        ("weights_bytes", plan.weights_bytes),
        ("arena_shared_bytes", plan.arena_shared_bytes),
        ("arena_per_stream_bytes", plan.arena_per_stream_bytes),
        ("arena_bytes", plan.arena_bytes),
        ("page_tokens", plan.page_tokens as u64),
        ("page_bytes", plan.page_bytes),
        ("kv_bytes_per_stream", plan.kv_bytes_per_stream),
        ("kv_bytes", plan.kv_bytes),
        ("state_bytes", plan.state_bytes),
        ("states", plan.states as u64),
        ("total_bytes", plan.total_bytes),
    ];
    if plan.mapped_bytes > 0 {
        figures.push(("mapped_bytes", plan.mapped_bytes));
    }
    if let Device::Cuda(_) = plan.device {
        figures.extend([
            ("layers", plan.layers as u64),
            ("gpu_layers", plan.gpu_layers as u64),
            ("cpu_moe_layers", plan.cpu_moe_layers as u64),
            ("host_bytes", plan.host_bytes),
        ]);
    }
    if args.json {
        return super::print(format_args!("{:#}\n", Value::from_iter(figures)));
    }
    for (name, value) in figures {
        let readable = if name.contains("bytes") { format!("  {}", HumanBytes(value)) } else { String::new() };
        super::print(format_args!("{name:<24}{value:>14}{readable}\n"))?;
    }
    Ok(())
}
