//! The `tallow` command again: Cargo rebuilds only a package's own binaries before it runs that package's tests.

fn main() -> std::process::ExitCode {
    tallow_server::main()
}
