#!/usr/bin/env python3
"""Write how the `gguf` package decodes random blocks of each format to kernels/tests/formats.json, and the grids of
the IQ formats to kernels/src/formats/grids.bin.

pip install gguf numpy
tests/oracles/block_formats.py
"""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np

GRIDS = "IQ1_S IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S"
FORMATS = f"F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 IQ1_M {GRIDS}"
OUT = Path(__file__).parents[2] / "kernels" / "tests" / "formats.json"


def case(name: str, random: np.random.Generator) -> dict[str, Any]:
    """Every bit is random, scales included, so negative scales and unused codes come up."""
    kind = gguf.GGMLQuantizationType[name]
    block_len, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks: list[np.ndarray] = []
    while len(blocks) < {1: 32, 32: 6, 256: 2}[block_len]:
        block = random.integers(0, 256, block_bytes, np.uint8)
        if name == "MXFP4" and len(blocks) < 2:
            block[0] = len(blocks)  # The two exponents whose scales are subnormal.
        if np.isfinite(gguf.dequantize(block, kind)).all():
            blocks.append(block)
    data = np.concatenate(blocks)
    values = gguf.dequantize(data, kind).astype("<f4")
    return {"format": name, "id": kind.value, "blocks": data.tobytes().hex(), "values": values.tobytes().hex()}


def grid(name: str) -> bytes:
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return bytes(np.searchsorted(kind.grid_map, kind.grid).astype(np.uint8).ravel())


def main() -> None:
    (OUT.parents[1] / "src" / "formats" / "grids.bin").write_bytes(b"".join(map(grid, GRIDS.split())))
    random = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        OUT.write_text(json.dumps([case(name, random) for name in FORMATS.split()], indent=1) + "\n")


if __name__ == "__main__":
    main()
