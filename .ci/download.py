"""Download a model from the hub, and print its folder. If that fails, print the cause in one line and exit with 1.

python .ci/download.py OWNER/NAME
"""

import sys
import textwrap

import huggingface_hub


def main(name: str) -> None:
    try:
        print(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    except OSError as error:
        # huggingface_hub reports a refusal as a model that is not cached, with the refusal as its cause.
        cause = error.__cause__ or error
        print(textwrap.shorten(str(cause), 300))
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
