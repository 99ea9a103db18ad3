//! `tallow perplexity`, by llama-perplexity's method: cut the text into whole windows, run each from an empty cache,
//! and score its second half, where every token has half a window of context.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use tallow::{Event, Model, Request, Token};

use super::flags::LoadFlags;

const DEFAULT_WINDOW: usize = 512;

#[derive(clap::Args)]
#[command(mut_arg("ctx_size", |arg| arg.help(format!("Tokens in each chunk [default: {DEFAULT_WINDOW}]"))))]
pub struct Args {
    /// A GGUF file, a transformers folder, or owner/name[:quant]
    model: String,
    /// The text, at least two chunks long
    #[arg(short, long, value_name = "TEXT")]
    file: PathBuf,
    /// Stop after this many chunks
    #[arg(long, value_name = "N")]
    chunks: Option<NonZeroUsize>,
    #[command(flatten)]
    load: LoadFlags,
}

pub fn run(args: Args) -> Result<()> {
    let text = tallow::read_text(&args.file)?;
    let mut options = args.load.options();
    let window = *options.window.get_or_insert(DEFAULT_WINDOW);
    ensure!(window >= 4, "chunks of {window} tokens leave too little to score. Use -c 4 or more.");
    let model = Model::load(&args.model, options)?;

    // llama.cpp drops a file's last line break.
    let tokens = model.tokenizer().tokenize(text.strip_suffix('\n').unwrap_or(&text), true, false);
    ensure!(
        tokens.len() >= 2 * window,
        "{} has {} tokens, but two chunks of {window} need {}. Use a longer text or a smaller -c.",
        args.file.display(),
        tokens.len(),
        2 * window
    );
    let bos = model.tokenizer().tokenize("", true, false);
    let chunks = tokens.chunks_exact(window).take(args.chunks.map_or(usize::MAX, NonZeroUsize::get));
    let count = chunks.len();
    let mut losses = Losses::default();
    for (index, chunk) in chunks.enumerate() {
        let mut request = Request::tokens([&bos, &chunk[bos.len()..]].concat());
        request.score_from = Some(window / 2 + 1);
        request.max_tokens = Some(0);
        request.cache_prompt = false;
        request.buffered = true;
        for event in model.generate(request)? {
            if let Event::Scored(Token { logprob: Some(logprob), .. }) = event? {
                losses.add(-f64::from(logprob));
            }
        }
        tracing::info!("chunk {} of {count}: {:.4} so far", index + 1, losses.perplexity());
    }
    let error = losses.standard_error();
    let perplexity = losses.perplexity();
    super::print(format_args!("chunks: {count}\nstandard error: {error:.5}\nperplexity: {perplexity:.4}\n"))
}

/// Running sums of negative logprobs.
#[derive(Default)]
struct Losses {
    count: f64,
    sum: f64,
    squares: f64,
}

impl Losses {
    fn add(&mut self, loss: f64) {
        self.count += 1.0;
        self.sum += loss;
        self.squares += loss * loss;
    }

    fn perplexity(&self) -> f64 {
        (self.sum / self.count).exp()
    }

    fn standard_error(&self) -> f64 {
        let variance = self.squares / self.count - (self.sum / self.count).powi(2);
        (variance.max(0.0) / (self.count - 1.0).max(1.0)).sqrt() * self.perplexity()
    }
}
