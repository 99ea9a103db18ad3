//! Where log lines go, and which.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::{BoxMakeWriter, MakeWriterExt};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn start(verbose: bool, format: LogFormat, file: Option<&Path>, serving: bool) -> Result<()> {
    let default = match (verbose, serving) {
        (true, _) => "warn,tallow=debug",
        (_, true) => "warn,tallow=info",
        _ => "warn,tallow=info,tallow::loads=warn",
    };
    let writer = match file {
        Some(path) => {
            let opened = File::options().append(true).create(true).open(path);
            let opened = opened.with_context(|| format!("cannot write the log to {}", path.display()))?;
            BoxMakeWriter::new(Arc::new(opened).and(io::stderr))
        }
        None => BoxMakeWriter::new(io::stderr),
    };
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("TALLOW_LOG").unwrap_or_else(|_| EnvFilter::new(default)))
        .with_writer(writer)
        .with_ansi(file.is_none() && io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_target(false)
        // Otherwise a closed standard error would be reported on standard error, which panics.
        .log_internal_errors(false);
    match format {
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
        LogFormat::Text if serving => log.init(),
        LogFormat::Text => log.without_time().init(),
    }
    Ok(())
}
