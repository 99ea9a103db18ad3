//! `tallow doctor`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use tallow::{Device, Machine, Options};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, hide = true)]
    cuda_emulator: Option<PathBuf>,
}

fn huge_pages() -> String {
    if !cfg!(target_os = "linux") {
        return "not used on this system".into();
    }
    let modes = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    match modes.split(['[', ']']).nth(1) {
        Some("never") => {
            "off, which slows decoding. Write madvise to /sys/kernel/mm/transparent_hugepage/enabled".into()
        }
        Some(mode) => format!("on ({mode})"),
        None => "this system does not tell".into(),
    }
}

/// Makes a temporary file in `home`, or in its nearest ancestor that exists, so that the check creates no folder.
fn try_writing(home: &Path) -> std::io::Result<()> {
    let home = std::path::absolute(home)?;
    tempfile::tempfile_in(home.ancestors().find(|folder| folder.exists()).unwrap_or(&home)).map(drop)
}

/// What is wrong with the first GPU's kernels, in a sentence for each fault.
fn gpu_faults(cuda_emulator: Option<PathBuf>) -> Vec<String> {
    let mut options = Options::default();
    options.device = Device::Cuda(0);
    options.cuda_emulator = cuda_emulator;
    Machine::check_gpu(&options).unwrap_or_else(|error| vec![error.to_string()])
}

pub fn run(Args { cuda_emulator }: Args) -> Result<()> {
    let Machine { instruction_set, threads, memory, gpu, home, .. } = Machine::inspect()?;
    let has_gpu = gpu.is_ok() || cuda_emulator.is_some();
    let slow = if instruction_set == "scalar" { ", which is slow. The fast kernels need AVX2 or NEON" } else { "" };
    let written = match home.as_deref() {
        None => Err("there is no home folder".to_owned()),
        Some(home) => match try_writing(home) {
            Ok(()) => Ok(home.display()),
            Err(cause) => Err(format!("{} cannot be written: {cause}", home.display())),
        },
    };
    let store = match &written {
        Ok(home) => format!("{home}; {} models are on offer", super::store::catalog()?.list().len()),
        Err(cause) => cause.clone(),
    };
    for (name, found) in [
        ("version", env!("CARGO_PKG_VERSION").to_owned()),
        ("instruction set", format!("{instruction_set}{slow}")),
        ("threads", threads.to_string()),
        ("memory", format!("{} available", HumanBytes(memory))),
        ("huge pages", huge_pages()),
        ("GPU", gpu.map_or_else(|cause| format!("none: {cause}"), |free| format!("{} free", HumanBytes(free)))),
        ("store", store),
    ] {
        super::print(format_args!("{name:<17}{found}\n"))?;
    }
    let faults = if has_gpu { gpu_faults(cuda_emulator) } else { Vec::new() };
    if has_gpu && faults.is_empty() {
        super::print("GPU kernels      all agree with the CPU's\n")?;
    }
    for fault in &faults {
        super::print(format_args!("GPU kernels      {fault}\n"))?;
    }
    ensure!(faults.is_empty(), "the GPU has faults, so a model that meets one will take a slower path.");
    ensure!(written.is_ok(), "models cannot be stored. Set TALLOW_HOME to a folder that can be written.");
    Ok(())
}
