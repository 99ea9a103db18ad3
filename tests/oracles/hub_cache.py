#!/usr/bin/env python3
"""Check that Tallow and huggingface_hub each use what the other downloaded.

pip install huggingface_hub
tests/oracles/hub_cache.py TALLOW
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = [
    "1_Pooling/config.json",
    "config.json",
    "model.safetensors",
    "modules.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def blobs(cache: str) -> dict[str, int]:
    """Each downloaded file's inode, which a second download would change."""
    return {blob.name: blob.stat().st_ino for blob in Path(cache).glob("models--*/blobs/*")}


def plan(tallow: str, cache: str, offline: bool) -> None:
    env = os.environ | {"HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": str(int(offline))}
    subprocess.run([tallow, "plan", MODEL], env=env, check=True, stdout=subprocess.DEVNULL)


def main(tallow: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        plan(tallow, cache, offline=False)
        ours = blobs(cache)
        huggingface_hub.hf_hub_download(MODEL, "model.safetensors", cache_dir=cache, local_files_only=True)
        huggingface_hub.snapshot_download(MODEL, allow_patterns=FILES, cache_dir=cache)
        assert ours and blobs(cache) == ours, "huggingface_hub downloaded again"
        assert not huggingface_hub.scan_cache_dir(cache).warnings
    with tempfile.TemporaryDirectory() as cache:
        huggingface_hub.snapshot_download(MODEL, allow_patterns=FILES, cache_dir=cache)
        theirs = blobs(cache)
        plan(tallow, cache, offline=True)
        plan(tallow, cache, offline=False)
        assert blobs(cache) == theirs and theirs.keys() == ours.keys(), "Tallow downloaded again"
    print("Tallow and huggingface_hub share their cache")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
