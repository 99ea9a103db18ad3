"""A tokenizer for models with random weights, which needs no download."""

import itertools
import string

import tokenizers

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TURN = 2
SIZE = 49152
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def vocabulary() -> tuple[list[str], list[tuple[str, str]]]:
    """Byte-level tokens and their merges. All but the single bytes are short words, so most answers are valid text."""
    tokens = CONTROLS + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = []
    letters = string.ascii_lowercase
    # Byte-level BPE spells a space as this character.
    stems = ["Ġ", *letters]
    while len(tokens) < SIZE:
        joined = list(itertools.product(stems, letters))[: SIZE - len(tokens)]
        stems = [stem + letter for stem, letter in joined]
        merges += joined
        tokens += stems
    return tokens, merges


def build() -> tokenizers.Tokenizer:
    tokens, merges = vocabulary()
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    return tokenizer
