//! Where log lines go, and which.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn start(verbose: bool, format: LogFormat, serving: bool) {
    let default = match (verbose, serving) {
        (true, _) => "warn,tallow=debug",
        (_, true) => "warn,tallow=info",
        _ => "warn,tallow=info,tallow::loads=warn",
    };
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("TALLOW_LOG").unwrap_or_else(|_| EnvFilter::new(default)))
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_target(false)
        // Otherwise a closed standard error would be reported on standard error, which panics.
        .log_internal_errors(false);
    match format {
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
        LogFormat::Text if serving => log.init(),
        LogFormat::Text => log.without_time().init(),
    }
}
