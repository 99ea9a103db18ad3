"""Runs the converters whose GGUF files people publish: llama.cpp's script, and `ollama create`."""

import subprocess
import sys
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ["bench", "clients"]]
import real_ollama

# The converter knows a vocabulary by its hash, and expects Gemma 4's and GLM's own. These are made up.
WRAPPER = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion import base, gemma, glm
base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
gemma.Gemma4Model.set_vocab = glm.Glm4MoeLiteModel.set_vocab = base.TextModel._set_vocab_gpt2
sys.argv[:2] = [sys.argv[1] + "/convert_hf_to_gguf.py"]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# Ollama too takes some families' vocabularies to be SentencePiece's. These flags of Tallow's say what it really is.
BYTE_LEVEL = ["--override-kv", "tokenizer.ggml.model=str:gpt2", "--override-kv", "tokenizer.ggml.pre=str:gpt-2"]


def llama_cpp(source: str, folder: Path, file: Path, *flags: str) -> Path:
    """`source` is llama.cpp's source folder."""
    command = [sys.executable, "-c", WRAPPER, source, str(folder), "--outtype", "f32", "--outfile", str(file), *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return file


def ollama(folder: Path) -> Path:
    home = folder / "home"
    home.mkdir()
    (home / "Modelfile").write_text(f"FROM {folder}\n")
    with real_ollama.serve(home) as server:
        real_ollama.command(server, home, "create", "model")
    blobs = sorted((home / "models" / "blobs").iterdir(), key=lambda blob: blob.stat().st_size)
    return next(blob for blob in reversed(blobs) if blob.read_bytes().startswith(b"GGUF"))
