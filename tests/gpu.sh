#!/usr/bin/env bash
# The checks and benchmarks that need a real GPU. Its machine may have no network and no Rust, so all is built before:
#
#   tests/gpu.sh prepare PEER    Where `cargo build --features cuda` works: packs the binaries into .gpu/. PEER is
#                                llama.cpp's llama-batched-bench, linked statically with its CUDA backend.
#   tests/gpu.sh [PART…]         On the GPU's machine, in a copy of the repository with .gpu/ in it. The parts are
#                                test, sanitize, compare, sweep and profile. Together they end within 11 minutes.
#   tests/gpu.sh rehearse PEER   Both, with no GPU: on the emulator, with tiny models, and with any build of the peer.
#
# The GPU's machine needs Python 3.10 and the CUDA libraries of the same major version. Set CUDA_COMPUTE_CAP to its
# GPU's when preparing. docs/cuda.md says more.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

# The seconds after which each part is stopped.
declare -A limits=([test]=160 [sanitize]=60 [compare]=150 [sweep]=190 [profile]=40)
packed=.gpu/binaries.tar.xz
target=gpu
device=(--device cuda)
features=(--features cuda)
# The dense model is whole, and the mixture of experts has a quarter of its layers. Each file is 5 GB.
dense=(8b 36)
experts=(30b-a3b 12)
lengths=(-p 512 -n 128)

built() {
    cargo "$@" --release "${features[@]}" --message-format json | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
}

prepare() {
    local binaries staged=$work/staged
    mkdir -p "$staged" "$(dirname "$packed")"
    binaries=$(built test --no-run --lib --test e2e && built build --bins)
    pack() { strip -o "$staged/$1" "$(grep -E "$2\$" <<<"$binaries" | tail -n 1)"; }
    pack tallow /release/tallow
    pack random-model /release/random-model
    pack runtime-tests 'deps/tallow-[0-9a-f]+'
    pack kernels-tests 'deps/tallow_kernels-[0-9a-f]+'
    pack e2e-tests 'deps/e2e-[0-9a-f]+'
    # A rehearsal's peer may need the libraries beside it.
    if [ "$target" = gpu ]; then strip -o "$staged/peer" "$1"; else ln -s "$(realpath "$1")" "$staged/peer"; fi
    # The binaries share most of their code, which a large dictionary finds.
    tar -C "$staged" -c . | xz --lzma2=preset=3,dict=256MiB >"$packed"
    du -h "$packed"
}

# Runs a command of the current part, in the time that it has left. A failure is noted, and the rest goes on.
attempt() {
    local left=$((deadline - SECONDS))
    timeout $((left > 0 ? left : 1)) "$@" || failed+=("status $? from: $*")
}

part_test() {
    local variables=(env "TALLOW_TEST_CUDA=$target" "CARGO_MANIFEST_DIR=$PWD/tests" "CARGO_BIN_EXE_tallow-under-test=$work/tallow")
    # Only the emulator can be given a fault, so the tests that need one are left out.
    attempt "${variables[@]}" "$work/runtime-tests" --ignored --test-threads 1 gpu::check::tests::cuda_
    attempt "${variables[@]}" "$work/kernels-tests" --ignored --test-threads 1 cuda::plain::tests::every_kernel
    attempt "${variables[@]}" "$work/e2e-tests" --include-ignored --test-threads 1 --skip faults:: cuda:: on_cuda
}

part_sanitize() {
    if ! command -v compute-sanitizer >/dev/null; then
        echo "There is no compute-sanitizer, so a GPU's accesses to memory go unchecked." >&2
        return
    fi
    for tool in memcheck racecheck; do
        attempt env "TALLOW_TEST_CUDA=$target" compute-sanitizer --tool $tool --report-api-errors no --error-exitcode 1 \
            "$work/runtime-tests" --ignored --test-threads 1 ragged_shapes
    done
}

benchmark() {
    attempt env "TALLOW=$work/tallow" python3 -u tests/bench/gpu.py "$1" "$work/dense.gguf" "$work/experts.gguf" \
        --llama-batched-bench "$work/peer" "${lengths[@]}" --flags="${device[*]}"
}

part_compare() { benchmark compare; }

part_sweep() { benchmark sweep; }

part_profile() {
    for model in dense experts; do
        attempt "$work/tallow" bench "$work/$model.gguf" "${device[@]}" "${lengths[@]}" --streams 1,16 -r 1 --ops
    done
}

run_parts() {
    failed=()
    tar -C "$work" -xf "$packed"
    if [[ $* =~ compare|sweep|profile ]]; then
        "$work/random-model" "${dense[@]}" "$work/dense.gguf" &
        "$work/random-model" "${experts[@]}" "$work/experts.gguf"
        wait $!
    fi
    for part in "$@"; do
        printf '\n== %d:%02d %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$part"
        deadline=$((SECONDS + ${limits[$part]:?is no part}))
        "part_$part"
    done
    [ ${#failed[@]} = 0 ] || { printf 'Failed with %s\n' "${failed[@]}" >&2; exit 1; }
}

case ${1:-} in
prepare)
    prepare "${2:?give the path of llama-batched-bench}"
    ;;
rehearse)
    target=$work/emulator
    packed=$work/packed/binaries.tar.xz
    device+=(--cuda-emulator "$target")
    features=()
    dense=(tiny 2)
    experts=(tiny-moe 2)
    lengths=(-p 18 -n 2)
    limits=([test]=900 [sanitize]=900 [compare]=900 [sweep]=900 [profile]=900)
    kernels/cuda/host/build.sh "$target"
    prepare "${2:?give the path of llama-batched-bench}"
    shift 2
    if [ $# = 0 ]; then run_parts test sanitize compare sweep profile; else run_parts "$@"; fi
    ;;
"")
    run_parts test sanitize compare sweep profile
    ;;
*)
    run_parts "$@"
    ;;
esac
