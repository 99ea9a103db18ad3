//! The command line: one file for each subcommand. Results go to standard output, and all else to standard error.

mod access;
mod bench;
mod cache_flags;
mod connections;
mod convert;
mod disk_cache;
mod doctor;
mod dump;
mod flags;
mod listen;
mod llama_flags;
mod logging;
mod mmap_flags;
mod ollama_env;
mod override_flags;
mod perplexity;
mod plan;
mod progress;
mod request_flags;
mod run;
mod running;
mod serve;
mod split_flags;
mod store;
mod template_flags;
mod terminal;
mod tokenize;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use cache_flags::CacheFlags;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use logging::LogFormat;
use mmap_flags::MmapFlags;
use request_flags::ToleratedFlags;
use split_flags::SplitFlags;
use terminal::{note, print, read_stdin};

/// Run and serve language models.
///
/// MODEL is a GGUF file, a transformers folder, a Hugging Face repository as owner/name[:quant], or name:tag in Ollama's
/// registry.
#[derive(Parser)]
#[command(name = "tallow", bin_name = "tallow", version, propagate_version = true, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log in more detail
    #[arg(short, long, global = true, help_heading = "Logging")]
    verbose: bool,
    /// How log lines are written
    #[arg(
        long,
        global = true,
        value_enum,
        default_value = "text",
        env = "TALLOW_LOG_FORMAT",
        value_name = "FORMAT",
        help_heading = "Logging"
    )]
    log_format: LogFormat,
    /// Add log lines to this file too
    #[arg(long, global = true, env = "TALLOW_LOG_FILE", value_name = "FILE", help_heading = "Logging")]
    log_file: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt, or chat
    Run(run::Args),
    /// Serve models over HTTP
    Serve(serve::Args),
    /// Download a model, so that the server offers it
    Pull(store::Pull),
    /// Make a model from a Modelfile
    Create(store::Create),
    /// List the models that were pulled or created, and those of an Ollama store
    #[command(visible_alias = "ls")]
    List,
    /// Describe one of those models
    Show(store::Show),
    /// Give one of them a further name
    Cp(store::Copy),
    /// Remove a model that was pulled, created or copied
    Rm(store::Name),
    /// List the models that a running server has in memory
    Ps(running::Server),
    /// Have a running server unload a model
    Stop(running::Stop),
    /// Show or clear the prefix cache on disk
    Cache(disk_cache::Args),
    /// Write a transformers model as GGUF
    Convert(convert::Args),
    /// Show the memory that serving a model would take, from its header alone
    Plan(plan::Args),
    /// Print the token ids of standard input
    Tokenize(tokenize::Args),
    /// Measure a model's perplexity on a text
    Perplexity(perplexity::Args),
    /// Measure the speed of a model or of one op, against what this machine can do
    Bench(bench::Args),
    /// Show what Tallow finds on this machine, and what stands in its way
    Doctor(doctor::Args),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    match dispatch() {
        Ok(code) => code,
        // The reader of standard output, such as `head`, has closed the pipe. That is not a failure.
        Err(error)
            if error.downcast_ref().is_some_and(|cause: &io::Error| cause.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Lets `TALLOW_CTX_SIZE` stand for `--ctx-size`, and so on.
fn with_variable(flag: clap::Arg) -> clap::Arg {
    let name = format!("TALLOW_{}", flag.get_long().unwrap_or_default().to_uppercase().replace('-', "_"));
    // Kubernetes sets TALLOW_PORT to a URL wherever a service is called tallow.
    if std::env::var(&name).is_ok_and(|value| value.starts_with("tcp://")) {
        return flag;
    }
    let flag = flag.env(&*name.leak());
    if flag.get_action().takes_values() { flag } else { flag.value_parser(clap::builder::FalseyValueParser::new()) }
}

/// Lets a command that has no use for a group of flags take them and ignore them, as every command of 0.1.0 does.
fn tolerating<Flags: clap::Args>(command: clap::Command) -> clap::Command {
    let donor = Flags::augment_args(clap::Command::new("donor"));
    let is_lacking = |flag: &&clap::Arg| command.get_arguments().all(|own| own.get_id() != flag.get_id());
    let lacking = Vec::from_iter(donor.get_arguments().filter(is_lacking).map(|flag| flag.clone().hide(true)));
    command.args(lacking)
}

fn dispatch() -> Result<ExitCode> {
    let line = llama_flags::translate(std::env::args_os());
    let line = line
        .unwrap_or_else(|cause| clap::Error::raw(clap::error::ErrorKind::UnknownArgument, format!("{cause}\n")).exit());
    let parser = Cli::command().mut_subcommands(|command| command.allow_negative_numbers(true));
    let parser = parser.mut_subcommands(tolerating::<CacheFlags>).mut_subcommands(tolerating::<SplitFlags>);
    let mut parser = parser.mut_subcommands(tolerating::<ToleratedFlags>).mut_subcommands(tolerating::<MmapFlags>);
    parser = parser.mut_subcommand("serve", |serve| serve.mut_args(with_variable));
    // These find the server by the variables that it was started with.
    for name in ["ps", "stop"] {
        for flag in ["host", "port", "api_key"] {
            parser = parser.mut_subcommand(name, |command| command.mut_arg(flag, with_variable));
        }
    }
    let matches = parser.get_matches_from(line.args);
    let cli = Cli::from_arg_matches(&matches)?;
    logging::start(cli.verbose, cli.log_format, cli.log_file.as_deref(), matches!(cli.command, Command::Serve(_)))?;
    if !line.ignored.is_empty() {
        tracing::info!("ignoring flags that have nothing to do in Tallow: {}", line.ignored.join(" "));
    }
    match cli.command {
        Command::Run(args) => return run::run(args),
        Command::Serve(args) => serve::run(args, matches.subcommand_matches("serve").unwrap_or(&matches))?,
        Command::Pull(args) => store::pull(args)?,
        Command::Create(args) => store::create(args)?,
        Command::Cp(args) => store::copy(args)?,
        Command::Ps(args) => running::list(args)?,
        Command::Stop(args) => running::stop(args)?,
        Command::List => store::list()?,
        Command::Show(args) => store::show(args)?,
        Command::Rm(args) => store::remove(args)?,
        Command::Bench(args) => bench::run(args)?,
        Command::Cache(args) => disk_cache::run(args)?,
        Command::Convert(args) => convert::run(args)?,
        Command::Plan(args) => plan::run(args)?,
        Command::Tokenize(args) => tokenize::run(args)?,
        Command::Perplexity(args) => perplexity::run(args)?,
        Command::Doctor(args) => doctor::run(args)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tallow", &mut script);
            print(String::from_utf8_lossy(&script))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// A single thread is enough, because it only moves bytes. More threads would compete with the engine for cores.
fn async_runtime() -> Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start the event loop")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_clash() {
        // Clap checks this itself only in debug builds.
        for command in Cli::command().get_subcommands() {
            let mut seen = std::collections::HashSet::from(["v".to_owned(), "verbose".to_owned()]);
            for arg in command.get_arguments() {
                let longs = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
                for name in longs.map(str::to_owned).chain(arg.get_short().map(String::from)) {
                    let flag = if name.len() == 1 { format!("-{name}") } else { format!("--{name}") };
                    assert!(!llama_flags::is_taken(&flag), "{flag} never reaches the parser");
                    assert!(seen.insert(name.clone()), "{} has two flags called {name}", command.get_name());
                }
            }
        }
    }
}
