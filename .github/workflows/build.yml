# Tests on all three systems, and attaches their binaries to the release of a tag. This workflow has never run.
name: build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          # An older Linux gives a binary that starts on more systems.
          - { runner: ubuntu-22.04, name: linux-x86_64, binary: tallow }
          - { runner: ubuntu-22.04-arm, name: linux-aarch64, binary: tallow }
          - { runner: macos-15, name: macos-aarch64, binary: tallow }
          - { runner: windows-2025, name: windows-x86_64, binary: tallow.exe }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      # Fixtures are compared to the byte, so Windows must not change their line ends.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy
      - run: cargo clippy --locked --release --all-targets -- -D warnings
      - run: cargo test --locked --release
      - run: cargo build --locked --release
      - name: Pack the binary
        run: >
          tar -czf tallow-${{ matrix.name }}.tar.gz README.md LICENSE-APACHE LICENSE-MIT
          -C target/release ${{ matrix.binary }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: tallow-${{ matrix.name }}.tar.gz

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - run: sha256sum tallow-*.tar.gz >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes tallow-*.tar.gz SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
