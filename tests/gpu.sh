#!/usr/bin/env bash
# The checks that need a real GPU, in two parts, since its machine may have no network and no Rust:
#
#   tests/gpu.sh prepare    where `cargo build --features cuda` works: packs the binaries into .gpu/
#   tests/gpu.sh            on the GPU's machine, in a copy of the repository with .gpu/ in it
#
# That machine needs the CUDA libraries of the same major version. Set CUDA_COMPUTE_CAP to its GPU's when preparing.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

if [ "${1:-}" = prepare ]; then
    built() { cargo "$@" --release --features cuda --message-format json | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'; }
    binaries=$(built test --no-run --lib --test e2e && built build --bins)
    binaries+=$'\n'$(built build --manifest-path tests/bench/candle/Cargo.toml --target-dir "${CARGO_TARGET_DIR:-target}")
    for name in tallow_kernels e2e tallow random-model candle-baseline; do
        strip -o "$work/$name" "$(grep -E "/($name|deps/$name-[0-9a-f]+)$" <<<"$binaries" | tail -n 1)"
    done
    mkdir -p .gpu
    # The binaries share most of their code, which a large dictionary finds.
    tar -C "$work" -c . | xz --lzma2=preset=3,dict=256MiB >.gpu/binaries.tar.xz
    du -h .gpu/binaries.tar.xz
    exit
fi

tar -C "$work" -xf .gpu/binaries.tar.xz
# One test asks for a GPU that is not there, so errors of the API do not count.
checked=()
if command -v compute-sanitizer >/dev/null; then
    checked=(compute-sanitizer --target-processes all --report-api-errors no --error-exitcode 1)
else
    echo "There is no compute-sanitizer, so accesses to memory go unchecked." >&2
fi
# The sanitizer starts in a shell, which would drop a variable with a hyphen in its name.
tests=("${checked[@]}" env TALLOW_TEST_CUDA=gpu "CARGO_MANIFEST_DIR=$PWD/tests" "CARGO_BIN_EXE_tallow-under-test=$work/tallow")
"${tests[@]}" "$work/tallow_kernels" --ignored cuda::tests::every_kernel
"${tests[@]}" "$work/e2e" --include-ignored --test-threads 1 cuda::

CARGO_MANIFEST_DIR=$PWD/tests "$work/random-model" "$work/model.gguf"
"$work/tallow" bench "$work/model.gguf" -p 512 -n 64 -d 0,8192 --streams 1,16 -r 3 --ops
echo "Without timing each op, and then stock candle-transformers' prefill and decode:"
"$work/tallow" bench "$work/model.gguf" -p 512 -n 128
"$work/candle-baseline" "$work/model.gguf" 512 128
