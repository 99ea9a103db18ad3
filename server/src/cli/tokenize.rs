//! `tallow tokenize`.

use anyhow::Result;
use tallow::Tokenizer;

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file (a vocabulary-only one will do), a transformers folder, or owner/name[:quant]
    model: String,
    /// Treat a control token's spelling as plain text
    #[arg(long)]
    no_parse_special: bool,
}

pub fn run(args: Args) -> Result<()> {
    let tokenizer = Tokenizer::load(&args.model, &super::progress::options())?;
    let ids = tokenizer.tokenize(&super::read_stdin()?, false, !args.no_parse_special);
    super::print(serde_json::to_string(&ids)? + "\n")
}
