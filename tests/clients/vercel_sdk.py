"""Runs the scripts in `vercel/`. TALLOW_TEST_NODE names a copy of that folder in which `npm install` has run."""

import json
import os
import subprocess
from pathlib import Path

import pytest

needs_vercel_sdk = pytest.mark.skipif(
    "TALLOW_TEST_NODE" not in os.environ, reason="TALLOW_TEST_NODE must name a folder with the Vercel AI SDK"
)


def run(script, *args):
    """Returns the JSON that the script prints."""
    source = (Path(__file__).parent / "vercel" / script).read_text()
    line = ["node", "--input-type=module", "-", *args]
    done = subprocess.run(
        line, input=source, cwd=os.environ["TALLOW_TEST_NODE"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
