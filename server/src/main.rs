//! The `tallow` command.

fn main() -> std::process::ExitCode {
    tallow_server::main()
}
