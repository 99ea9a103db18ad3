//! `tallow bench`.

mod profile;
mod roofline;
mod trials;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use profile::Profile;
use serde_json::{Value, json};
use tallow::bench::{Ceilings, Machine, Work};
use tallow::{Model, Options, Task};
use trials::Test;

use super::flags::ComputeFlags;
use super::{note, print, progress};

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a transformers folder, or owner/name[:quant]
    #[arg(required_unless_present_any = ["op", "model_flag"], conflicts_with = "op")]
    model: Option<String>,
    /// The same, as llama-bench takes it
    #[arg(short = 'm', long = "model", value_name = "MODEL", conflicts_with_all = ["op", "model"])]
    model_flag: Option<String>,
    /// Prompt lengths to prefill; 0 is none
    #[arg(short = 'p', long, value_name = "N,…", value_delimiter = ',', default_value = "512")]
    n_prompt: Vec<u32>,
    /// Answer lengths to decode; 0 is none. An embedder has only prefill
    #[arg(short = 'n', long, value_name = "N,…", value_delimiter = ',', default_value = "128")]
    n_gen: Vec<u32>,
    /// Tokens that come before each test
    #[arg(short = 'd', long, value_name = "N,…", value_delimiter = ',', default_value = "0")]
    n_depth: Vec<u32>,
    /// Streams that run each test at once
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "1")]
    streams: Vec<std::num::NonZeroU16>,
    /// Compute threads [default: the performance cores available]
    #[arg(short, long, value_name = "N,…", value_delimiter = ',')]
    threads: Vec<usize>,
    /// Runs of each test, of which the median counts
    #[arg(short, long, value_name = "N", default_value = "5")]
    repetitions: std::num::NonZeroUsize,
    /// Print one JSON array
    #[arg(long)]
    json: bool,
    /// Show each op's time, GB/s and GMAC/s
    #[arg(long, conflicts_with = "op")]
    ops: bool,
    /// Draw the ops on this machine's roofline
    #[arg(long, value_name = "FILE.svg", conflicts_with = "op")]
    roofline: Option<PathBuf>,
    /// Write each test's last run as a trace that Perfetto opens
    #[arg(long, value_name = "FILE", conflicts_with = "op")]
    trace: Option<PathBuf>,
    /// Time one op with no model: matmul or attention for all its variants, or OP=NAME
    #[arg(long, value_name = "NAME", requires = "shape")]
    op: Option<String>,
    /// Tokens, outputs and inputs of a matmul; tokens, earlier tokens and head width of attention
    #[arg(long, value_name = "M,N,K", value_delimiter = ',', requires = "op")]
    shape: Vec<usize>,
    /// The weights' formats for --op matmul [default: all]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', requires = "op")]
    format: Vec<String>,
    #[command(flatten)]
    compute: ComputeFlags,
}

/// The bandwidth and compute rate of `work` done in `seconds`, and how near that is to the machine's ceiling.
fn rates(work: Work, seconds: f64, ceilings: &Ceilings) -> Value {
    json!({
        "gb_per_second": work.bytes / seconds / 1e9,
        "gmac_per_second": work.macs / seconds / 1e9,
        "share_of_ceiling": ceilings.seconds(work) / seconds,
    })
}

/// The median of sorted samples. Of an even number, it is the mean of the middle two.
fn median(sorted: &[f64]) -> f64 {
    f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
}

fn number(json: &Value) -> f64 {
    json.as_f64().unwrap_or(0.0)
}

fn text(json: &Value) -> &str {
    json.as_str().unwrap_or_default()
}

fn rates_line(name: &str, detail: &str, time: &str, rates: &Value) -> String {
    let bytes = number(&rates["gb_per_second"]);
    let macs = number(&rates["gmac_per_second"]);
    let share = 100.0 * number(&rates["share_of_ceiling"]);
    format!("  {name:<16} {detail:<24} {time} {bytes:>7.1} GB/s {macs:>7.1} GMAC/s {share:>4.0}% of ceiling\n")
}

impl Args {
    /// Prints a line of the table, unless the output is JSON.
    fn print_row(&self, line: impl std::fmt::Display) -> Result<()> {
        if self.json { Ok(()) } else { print(line) }
    }

    fn tests(&self) -> Vec<Test> {
        let mut tests = Vec::new();
        for &depth in &self.n_depth {
            for streams in &self.streams {
                for (lengths, decode) in [(&self.n_prompt, false), (&self.n_gen, true)] {
                    for &tokens in lengths.iter().filter(|&&tokens| tokens > 0) {
                        tests.push(Test {
                            tokens: tokens as usize,
                            decode,
                            depth: depth as usize,
                            streams: streams.get().into(),
                        });
                    }
                }
            }
        }
        tests
    }

    fn time_op(&self, op: &str, machine: &Machine, ceilings: &Ceilings) -> Result<Vec<Value>> {
        let shape = self.shape[..].try_into().context("--shape takes three numbers, as in 512,2048,2048")?;
        let mut results = Vec::new();
        let mut printed = Ok(());
        machine.try_op(op, &self.format, shape, &mut |trial| {
            let seconds = trial.time.as_secs_f64();
            let rates = rates(trial.work, seconds, ceilings);
            let time = format!("{:>10.1} µs", seconds * 1e6);
            printed = self.print_row(rates_line(&trial.kernel, &trial.detail, &time, &rates));
            results.push(json!({ "kernel": trial.kernel, "detail": trial.detail, "seconds": seconds, "rates": rates }));
        })?;
        printed?;
        Ok(results)
    }

    fn time_model(
        &self,
        name: &str,
        mut options: Options,
        ceilings: &Ceilings,
        profile: &Profile,
    ) -> Result<Vec<Value>> {
        let mut tests = self.tests();
        ensure!(!tests.is_empty(), "there is nothing to measure. Give -p or -n a length above 0.");
        options.window = tests.iter().map(|test| test.depth + test.tokens + 2).max();
        options.parallel = tests.iter().map(|test| test.streams).max().unwrap_or(1);
        if self.ops || self.roofline.is_some() || self.trace.is_some() {
            options.observer = Some(profile.observer(self.trace.is_some()));
        }
        let model = Model::load(name, options)?;
        if model.info().task != Task::Generate {
            tests.retain(|test| !test.decode && test.depth == 0);
            ensure!(!tests.is_empty(), "{name} only embeds or ranks, so it needs a -p above 0 and a -d of 0.");
        }
        let mut results = Vec::new();
        for test in tests {
            let speeds = test.run(&model, self.repetitions.get(), profile)?;
            let speed = median(&speeds);
            let ceiling = test.ceiling(&model, ceilings);
            let ops = profile.take(&test.to_string(), ceilings);
            let low = speeds[0];
            let high = speeds[speeds.len() - 1];
            let share = 100.0 * speed / ceiling;
            self.print_row(format_args!(
                "{:<22} {speed:>9.1} tokens/s ({low:.1} to {high:.1}) {share:>4.0}% of the ceiling of {ceiling:.0}\n",
                test.to_string()
            ))?;
            if self.ops {
                for op in &ops {
                    let milliseconds = number(&op["seconds"]) * 1e3;
                    let percent = number(&op["share"]) * 100.0;
                    let time = format!("{milliseconds:>9.2} ms {percent:>5.1}%");
                    self.print_row(rates_line(text(&op["op"]), text(&op["detail"]), &time, &op["rates"]))?;
                }
            }
            results.push(json!({
                "test": test.to_string(),
                "n_prompt": if test.decode { 0 } else { test.tokens },
                "n_gen": if test.decode { test.tokens } else { 0 },
                "n_depth": test.depth,
                "streams": test.streams,
                "tokens_per_second": speed,
                "samples": speeds,
                "ceiling_tokens_per_second": ceiling,
                "share_of_ceiling": speed / ceiling,
                "ops": ops,
            }));
        }
        Ok(results)
    }
}

pub fn run(args: Args) -> Result<()> {
    let mut reports = Vec::new();
    let profile = Profile::default();
    let mut thread_counts = Vec::from_iter(args.threads.iter().copied().map(Some));
    if thread_counts.is_empty() {
        // `None` asks for the default number of threads.
        thread_counts.push(None);
    }
    for threads in thread_counts {
        let mut options = progress::options();
        args.compute.apply(&mut options);
        options.threads = threads;
        let machine = Machine::new(&options)?;
        let ceilings = machine.ceilings()?;
        let isa = machine.isa();
        let threads = machine.threads();
        let [bytes, integer, float] =
            [ceilings.bytes, ceilings.integer_macs, ceilings.float_macs].map(|rate| rate / 1e9);
        args.print_row(format_args!(
            "{isa}, {threads} threads: {bytes:.1} GB/s, {integer:.0} int8 GMAC/s, {float:.0} f32 GMAC/s\n"
        ))?;
        let model = args.model.as_deref().or(args.model_flag.as_deref()).unwrap_or_default();
        let results = match &args.op {
            Some(op) => args.time_op(op, &machine, &ceilings)?,
            None => args.time_model(model, options, &ceilings, &profile)?,
        };
        if let Some(path) = &args.roofline {
            let name = std::path::Path::new(model).file_name().unwrap_or(model.as_ref()).display();
            write(path, &roofline::draw(&format!("{name} on {isa}, {threads} threads"), &ceilings, &results))?;
        }
        let ceilings = json!({ "gb_per_second": bytes, "int8_gmac_per_second": integer, "f32_gmac_per_second": float });
        reports.push(json!({ "isa": isa, "threads": threads, "ceilings": ceilings, "results": results }));
    }
    if let Some(path) = &args.trace {
        write(path, &profile.trace())?;
    }
    if args.json { print(format_args!("{:#}\n", json!(reports))) } else { Ok(()) }
}

fn write(path: &std::path::Path, text: &str) -> Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?;
    note(format_args!("wrote {}", path.display()));
    Ok(())
}
