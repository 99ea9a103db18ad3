//! `tallow convert`.

use std::path::PathBuf;

use anyhow::Result;
use tallow::Quant;

use super::{print, progress};

#[derive(clap::Args)]
pub struct Args {
    /// A transformers folder, or owner/name[:quant]
    model: String,
    /// The GGUF file to write. A vision projector goes beside it, as mmproj-NAME
    out: PathBuf,
    /// f32, f16, bf16, q8_0, q4_0 or q4_k_m [default: q8_0]
    #[arg(long)]
    quant: Option<Quant>,
}

pub fn run(args: Args) -> Result<()> {
    let mut options = progress::options();
    let show = progress::bars("writing");
    options.quant = args.quant;
    let files = tallow::convert(&args.model, &args.out, &options, |path, done, total| {
        show(&path.to_string_lossy(), done, total)
    })?;
    for file in &files {
        print(format_args!("{}\n", file.display()))?;
    }
    Ok(())
}
