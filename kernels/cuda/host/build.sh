#!/usr/bin/env bash
# Builds the emulator with every kernel in it: build.sh OUT. It needs GCC 12, and no CUDA toolkit.
set -euo pipefail
out=$(realpath -m "$1")
cd "$(dirname "$0")/.."
mkdir -p "$(dirname "$out")"
"${CXX:-g++}" -std=c++20 -O2 -g1 -march=native -ffp-contract=off -fno-strict-aliasing -Wall -Wextra -Werror \
    -fsanitize=address,alignment -fno-sanitize-recover=all -o "$out" -x c++ *.cu plain/*.cu host/emulator.cpp
