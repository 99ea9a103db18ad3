//! With the `cuda` feature, compiles each kernel to PTX, which the driver compiles for the GPU that it finds.

use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed=cuda");
    let folder = std::env::var("OUT_DIR").expect("cargo sets it");
    for name in ["decode", "prefill", "pages", "projector", "recurrent"] {
        let mut nvcc = Command::new("nvcc");
        nvcc.args(["--ptx", "-arch=compute_80", "-std=c++17", "-o", &format!("{folder}/{name}.ptx")]);
        let status = nvcc.arg(format!("cuda/{name}.cu")).status().expect("the cuda feature needs nvcc on PATH");
        assert!(status.success(), "nvcc failed on {name}.cu");
    }
}
