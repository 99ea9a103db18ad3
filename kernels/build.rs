//! With the `cuda` feature, compiles each file of kernels, and lists them all in `modules.rs`.
//!
//! A module has machine code for Ampere, Ada and Hopper, and PTX, which the driver compiles for any later GPU.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::Command;

const TARGETS: [&str; 2] = ["arch=compute_80,code=[sm_80,compute_80]", "arch=compute_90,code=sm_90"];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed=cuda");
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    let mut modules = String::new();
    // Only the batch-invariant kernels must not fuse operations. `common.cuh` says why.
    for (folder, fuse) in [("cuda", "--fmad=false"), ("cuda/plain", "--fmad=true")] {
        let files = std::fs::read_dir(folder).expect("the package has it").flatten().map(|entry| entry.path());
        for source in files.filter(|path| path.extension().is_some_and(|extension| extension == "cu")) {
            let name = source.file_stem().expect("it has an extension");
            let binary = out.join(name).with_extension("fatbin");
            let mut nvcc = Command::new("nvcc");
            nvcc.args(["--fatbin", "-std=c++17", "--threads=2", fuse]);
            nvcc.args(TARGETS.map(|target| format!("--generate-code={target}")));
            let status = nvcc.arg("-o").arg(&binary).arg(&source).status();
            assert!(status.expect("the cuda feature needs nvcc on PATH").success(), "nvcc failed on {source:?}");
            writeln!(modules, "({name:?}, include_bytes!({binary:?})),").expect("a string takes it");
        }
    }
    std::fs::write(out.join("modules.rs"), format!("&[\n{modules}]")).expect("OUT_DIR can be written");
}
