//! The `tallow` command. To use models from Rust, depend on the `tallow` crate instead.

mod api;
mod cli;
mod metrics;
mod sampling;

/// Runs the command with the process's arguments. A library function so that the tests can build their own binary.
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    cli::main()
}
