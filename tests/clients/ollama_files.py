"""Tiny models with random weights, in the forms in which Ollama's converter has written their families."""

import string
from dataclasses import dataclass, replace

import gguf
import numpy as np
from gguf import TokenType

WIDTH = 64
HEADS = 2
HEAD_WIDTH = 32
INNER_WIDTH = 96
# Ollama's window holds one token more than it says, so the prompts must fit inside it.
SLIDING_WINDOW = 512
IMAGE_SIDE = 128
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
# After this character, the Llama 3 model ends its turn.
LAST_WORD = "~"


@dataclass(frozen=True)
class Model:
    """`settings` are the keys under the architecture's name, and `tokenizer` those under `tokenizer.ggml`."""

    architecture: str
    settings: dict
    tokenizer: dict
    tensors: dict
    chat_template: str | None = None

    def with_settings(self, settings):
        """A copy with other settings. None takes a key out."""
        return replace(self, settings=self.settings | settings)

    def with_tokenizer(self, **keys):
        return replace(self, tokenizer=self.tokenizer | keys)

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.architecture)
        for prefix, keys in [(self.architecture, self.settings), ("tokenizer.ggml", self.tokenizer)]:
            for key, value in keys.items():
                if value is not None:
                    add_key(writer, f"{prefix}.{key}", value)
        if self.chat_template:
            writer.add_chat_template(self.chat_template)
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def add_key(writer, key, value):
    """A lone integer is unsigned, and those of a list are signed unless they come in an array of unsigned ones."""
    if type(value) is int:
        writer.add_uint32(key, value)
    elif isinstance(value, np.ndarray):
        writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT32)
    else:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


class Weights:
    """Seeded random tensors, by name."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.tensors = {}

    def normal(self, name, shape, spread, mean=0.0):
        self.tensors[name] = self.random.normal(mean, spread, shape).astype(np.float32)
        return self.tensors[name]

    def matrix(self, name, *shape, gain=1.0):
        """At a gain of 1, its outputs are as large as its inputs."""
        return self.normal(f"{name}.weight", shape, gain / shape[-1] ** 0.5)

    def norm(self, name, width=WIDTH, gain=1.0):
        self.normal(f"{name}.weight", width, gain / 10, mean=gain)

    def attention(self, block, head_width=HEAD_WIDTH, query_gates=False):
        """All heads share one KV head."""
        self.norm(f"{block}.attn_norm")
        self.matrix(f"{block}.attn_q", HEADS * head_width * (2 if query_gates else 1), WIDTH)
        self.matrix(f"{block}.attn_k", head_width, WIDTH)
        self.matrix(f"{block}.attn_v", head_width, WIDTH)
        self.matrix(f"{block}.attn_output", WIDTH, HEADS * head_width)

    def head_norms(self, block, head_width=HEAD_WIDTH, gain=1.0):
        self.norm(f"{block}.attn_q_norm", head_width, gain)
        self.norm(f"{block}.attn_k_norm", head_width, gain)

    def feed_forward(self, block, norm="ffn_norm"):
        self.norm(f"{block}.{norm}")
        self.matrix(f"{block}.ffn_gate", INNER_WIDTH, WIDTH)
        self.matrix(f"{block}.ffn_up", INNER_WIDTH, WIDTH)
        self.matrix(f"{block}.ffn_down", WIDTH, INNER_WIDTH)

    def embeddings(self, name, spoken, gain):
        """Only the tokens that `spoken` marks get rows long enough to be picked, so every answer is valid text."""
        rows = self.matrix(name, len(spoken), WIDTH, gain=gain)
        rows[np.logical_not(spoken)] /= 10
        return rows

    def tied_output_norm(self):
        """Its signs are mixed, or tied embeddings would have the model repeat one token."""
        self.tensors["output_norm.weight"] = self.random.choice([-8.0, 8.0], WIDTH).astype(np.float32)


def sizes(layers, context_length):
    return {
        "block_count": layers,
        "context_length": context_length,
        "embedding_length": WIDTH,
        "feed_forward_length": INNER_WIDTH,
        "attention.head_count": HEADS,
        "attention.head_count_kv": 1,
        "attention.key_length": HEAD_WIDTH,
        "attention.value_length": HEAD_WIDTH,
    }


def pairs(space):
    """Merges of a space with a letter, and of a letter with a vowel."""
    word_starts = [(space, letter) for letter in string.ascii_lowercase]
    syllables = [(letter, vowel) for letter in string.ascii_lowercase for vowel in "aeiou"]
    return word_starts + syllables


def gemma_tokens(turn_markers):
    """The first tokens have the ids that they have in Gemma, since Ollama assumes some of them."""
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>"]
    tokens += [f"<unused{index}>" for index in range(len(tokens), 105)]
    tokens += [*turn_markers, "\n", "\n\n", *BYTES, "▁", *string.ascii_lowercase]
    return tokens + [left + right for left, right in pairs("▁")]


def is_lowercase(token):
    return set(token) <= set("▁Ġ" + string.ascii_lowercase)


def gemma_tokenizer(tokens, types):
    """Tokens that `types` leaves out are normal."""
    types = dict.fromkeys(["<pad>", "<eos>", "<bos>"], TokenType.CONTROL) | types
    return {
        "model": "llama",
        "tokens": tokens,
        "token_type": [int(types.get(token, TokenType.NORMAL)) for token in tokens],
        "bos_token_id": 2,
        "eos_token_id": 1,
        "padding_token_id": 0,
        "unknown_token_id": 3,
        "add_eos_token": False,
        "add_padding_token": False,
        "add_unknown_token": False,
    }


def gemma3(layers, context_length, seed, more_tokens=()):
    """It has no norm epsilon, RoPE settings or `add_space_prefix`, and its last token has no embedding."""
    turn_markers = ["<start_of_turn>", "<end_of_turn>"]
    embedded = [*gemma_tokens(turn_markers), *more_tokens]
    tokens = [*embedded, "<image_soft_token>"]
    types = dict.fromkeys(BYTES, TokenType.BYTE) | dict.fromkeys(turn_markers, TokenType.CONTROL)
    types |= {"<unk>": TokenType.UNKNOWN, "<image_soft_token>": TokenType.USER_DEFINED}
    scores = [-float(index) for index in range(len(tokens))]
    tokenizer = gemma_tokenizer(tokens, types) | {"pre": "default", "scores": scores, "add_bos_token": True}

    weights = Weights(seed)
    weights.embeddings("token_embd", [is_lowercase(token) for token in embedded], gain=0.3)
    weights.tied_output_norm()
    for layer in range(layers):
        block = f"blk.{layer}"
        weights.attention(block)
        weights.head_norms(block)
        weights.feed_forward(block)
        # The full layers count for more, so that their RoPE settings show. Strong layers throughout would amplify
        # rounding errors.
        weights.norm(f"{block}.post_attention_norm", gain=0.3 if layer % 6 == 5 else 0.1)
        weights.norm(f"{block}.post_ffw_norm", gain=0.2)
        # So small an output makes the epsilon of the norm after it matter.
        weights.tensors[f"{block}.ffn_down.weight"] /= 300
    settings = sizes(layers, context_length) | {"attention.sliding_window": SLIDING_WINDOW}
    return Model("gemma3", settings, tokenizer, weights.tensors)


def gemma3_with_vision(seed):
    """Gemma 3 with its SigLIP encoder in the same file.

    It has one text layer, because Ollama lets an image's tokens attend to the text after them, which would show in a
    second one. Its vocabulary has Gemma's size, because Ollama assumes the ids of the tokens around an image.
    The converter types those tokens as normal.
    """
    first_unused = len(gemma_tokens(["", ""]))
    more_tokens = [f"<unused{index}>" for index in range(first_unused, 262_144)]
    more_tokens[255_999 - first_unused] = "<start_of_image>"
    more_tokens[256_000 - first_unused] = "<end_of_image>"
    model = gemma3(1, 131_072, seed, more_tokens)

    width = 32
    # As in the real encoder, there are 64 × 64 patches, and 16 of them make a token.
    patch = IMAGE_SIDE // 64
    weights = Weights(seed + 1)

    def linear(name, outputs, inputs):
        weights.matrix(name, outputs, inputs)
        weights.normal(f"{name}.bias", outputs, 0.1)

    def layer_norm(name):
        weights.norm(name, width)
        weights.normal(f"{name}.bias", width, 0.1)

    weights.normal("v.patch_embedding.weight", (width, 3, patch, patch), 0.5)
    weights.normal("v.patch_embedding.bias", width, 0.1)
    weights.normal("v.position_embedding.weight", (64 * 64, width), 0.5)
    layer_norm("v.blk.0.layer_norm1")
    for name in ["attn_q", "attn_k", "attn_v", "attn_output"]:
        linear(f"v.blk.0.{name}", width, width)
    layer_norm("v.blk.0.layer_norm2")
    linear("v.blk.0.mlp.fc1", 2 * width, width)
    linear("v.blk.0.mlp.fc2", width, 2 * width)
    layer_norm("v.post_layernorm")
    weights.norm("mm.mm_soft_emb_norm", width)
    weights.matrix("mm.mm_input_projection", width, WIDTH)
    # The answer rests on what the text layer's attention takes from the image.
    weights.norm("blk.0.post_attention_norm", gain=1.0)

    tensors = model.tensors | weights.tensors
    for name in ["token_embd.weight", "v.patch_embedding.weight", "v.position_embedding.weight"]:
        tensors[name] = tensors[name].astype(np.float16)
    settings = {
        "vision.block_count": 1,
        "vision.embedding_length": width,
        "vision.feed_forward_length": 2 * width,
        "vision.image_size": IMAGE_SIDE,
        "vision.patch_size": patch,
        "vision.num_channels": 3,
        "vision.attention.head_count": 1,
        "vision.attention.layer_norm_epsilon": 1e-6,
        "mm.tokens_per_image": 256,
    }
    return replace(model, tensors=tensors).with_settings(settings)


def gemma4(seed, experts_scale=None):
    """It has experts if their scale is given a name. It can write a capital letter only with a byte's token."""
    turn_markers = ["<|turn>", "<turn|>"]
    tokens = gemma_tokens(turn_markers)
    types = dict.fromkeys(["<unk>", *turn_markers], TokenType.CONTROL)
    tokenizer = gemma_tokenizer(tokens, types) | {
        "pre": "gemma4",
        # The converter gives each token its id as its score. To go by these would merge in the opposite order.
        "scores": [float(index) for index in range(len(tokens))],
        "merges": [f"{left} {right}" for left, right in pairs("▁")],
        "add_bos_token": False,
        "eos_token_ids": [1, 106],
    }

    weights = Weights(seed)
    capitals = [BYTES[ord(letter)] for letter in string.ascii_uppercase]
    rows = weights.embeddings("token_embd", [is_lowercase(token) or token in capitals for token in tokens], gain=0.3)
    rows[np.isin(tokens, capitals)] *= 1.3
    weights.tied_output_norm()
    full_width = 2 * HEAD_WIDTH
    # A full layer rotates only the first quarter of its pairs.
    is_rotated = np.arange(full_width // 2) < full_width // 8
    weights.tensors["rope_freqs.weight"] = np.where(is_rotated, 1.0, 1e30).astype(np.float32)
    experts = 4
    for layer, head_width in enumerate([HEAD_WIDTH, full_width]):
        block = f"blk.{layer}"
        weights.attention(block, head_width)
        # Gemma 4 does not scale its attention scores, so these norms must.
        weights.head_norms(block, head_width, gain=0.4)
        weights.feed_forward(block)
        weights.norm(f"{block}.post_attention_norm", gain=0.5)
        weights.norm(f"{block}.post_ffw_norm", gain=1.0)
        weights.norm(f"{block}.layer_output_scale", 1)
        if experts_scale:
            for name in ["post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"]:
                weights.norm(f"{block}.{name}")
            weights.matrix(f"{block}.ffn_gate_inp", experts, WIDTH)
            weights.normal(f"{block}.ffn_gate_inp.scale", WIDTH, 0.5, mean=5.0)
            weights.matrix(f"{block}.ffn_gate_exps", experts, INNER_WIDTH, WIDTH)
            weights.matrix(f"{block}.ffn_up_exps", experts, INNER_WIDTH, WIDTH)
            weights.matrix(f"{block}.ffn_down_exps", experts, WIDTH, INNER_WIDTH)
            weights.tensors[f"{block}.{experts_scale}"] = np.geomspace(0.4, 2.5, experts, dtype=np.float32)

    settings = sizes(2, 131_072) | {
        "attention.key_length": full_width,
        "attention.value_length": full_width,
        "attention.key_length_swa": HEAD_WIDTH,
        "attention.value_length_swa": HEAD_WIDTH,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": SLIDING_WINDOW,
        "attention.sliding_window_pattern": [True, False],
        "attention.shared_kv_layers": 0,
        "rope.freq_base": 1e6,
        "rope.dimension_count": full_width,
        "rope.freq_base_swa": 1e4,
        "rope.dimension_count_swa": HEAD_WIDTH,
        "final_logit_softcapping": 30.0,
        "embedding_length_per_layer_input": 0,
    }
    if experts_scale:
        # Every expert is used, so that rounding cannot change which ones are.
        settings |= {"expert_count": experts, "expert_used_count": experts, "expert_feed_forward_length": INNER_WIDTH}
    return Model("gemma4", settings, tokenizer, weights.tensors)


def byte_level_tokenizer(controls):
    """Its merges of digits and of punctuation cross borders that only some pre-tokenizers draw."""
    merges = [*pairs("Ġ"), ("3", "4"), ("1", "2"), ("(", "a"), (".", "Ċ"), ("'", "S")]
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    # The other bytes are spelled with the characters from U+0100 on.
    alphabet = [*printable, *range(0x100, 0x200 - len(printable))]
    ordinary = [*map(chr, alphabet), *(left + right for left, right in merges)]
    return {
        "model": "gpt2",
        "tokens": ordinary + controls,
        "token_type": [int(TokenType.NORMAL)] * len(ordinary) + [int(TokenType.CONTROL)] * len(controls),
        "merges": [f"{left} {right}" for left, right in merges],
    }


def untied_weights(seed, tokens):
    weights = Weights(seed)
    weights.normal("token_embd.weight", (len(tokens), WIDTH), 1.0)
    weights.norm("output_norm")
    weights.embeddings("output", [is_lowercase(token) for token in tokens], gain=2.5)
    return weights


def llama3(seed, more_controls=()):
    """It names no pre-tokenizer, and the only end token that it names is not the one that ends a turn."""
    controls = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    tokenizer = byte_level_tokenizer([*controls, *more_controls])
    tokens = tokenizer["tokens"]
    tokenizer["bos_token_id"] = tokens.index("<|begin_of_text|>")
    tokenizer["eos_token_id"] = tokens.index("<|end_of_text|>")

    weights = untied_weights(seed, tokens)
    for block in ["blk.0", "blk.1"]:
        weights.attention(block)
        weights.feed_forward(block)
    # The last word's embedding outweighs what the layers add to it, and it points at the end of the turn.
    last_word = weights.tensors["token_embd.weight"][tokens.index(LAST_WORD)]
    weights.tensors["output.weight"][tokens.index("<|eot_id|>")] = last_word / 6
    last_word *= 20

    settings = sizes(2, 8192) | {
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
        "rope.dimension_count": HEAD_WIDTH,
    }
    return Model("llama", settings, tokenizer, weights.tensors)


def qwen35(seed):
    """Only the list of KV heads tells that its second layer, of three, is the one with attention."""
    tokenizer = byte_level_tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokens = tokenizer["tokens"]
    tokenizer |= {"pre": "qwen35", "eos_token_id": tokens.index("<|im_end|>"), "add_eos_token": False}

    kv_heads = np.array([0, 1, 0])
    key_heads = 2
    value_heads = 4
    state = 64
    inner = value_heads * state
    channels = 2 * key_heads * state + inner
    weights = untied_weights(seed, tokens)
    for layer, has_attention in enumerate(kv_heads):
        block = f"blk.{layer}"
        weights.feed_forward(block, norm="post_attention_norm")
        if has_attention:
            weights.attention(block, query_gates=True)
            weights.head_norms(block)
            continue
        weights.norm(f"{block}.attn_norm")
        weights.matrix(f"{block}.attn_qkv", channels, WIDTH)
        weights.matrix(f"{block}.attn_gate", inner, WIDTH)
        weights.matrix(f"{block}.ssm_alpha", value_heads, WIDTH)
        weights.matrix(f"{block}.ssm_beta", value_heads, WIDTH)
        weights.matrix(f"{block}.ssm_conv1d", channels, 4)
        weights.normal(f"{block}.ssm_dt", value_heads, 1.0)
        weights.normal(f"{block}.ssm_a", value_heads, 0.05, mean=-0.3)
        weights.norm(f"{block}.ssm_norm", state)
        weights.matrix(f"{block}.ssm_out", WIDTH, inner)

    sections = [2, 1, 1]
    settings = sizes(len(kv_heads), 262_144) | {
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": HEAD_WIDTH // 4,
        "rope.dimension_sections": sections,
        "rope.mrope_section": sections,
        "mrope_sections": sections,
        "rope.mrope_interleaved": True,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.conv_kernel": 4,
        "ssm.v_head_reordered": True,
    }
    return Model("qwen35", settings, tokenizer, weights.tensors)
