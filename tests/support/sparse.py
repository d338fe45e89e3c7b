"""The GGUF downloads that people have, at full size: true headers, and holes in place of the weights.

They take a few megabytes of disk. They can be planned but not run.
"""

import itertools
import math
from dataclasses import replace

import gguf
import numpy as np

from ktray.cli.bench.shapes import deepseek_v3, qwen3_30b
from tests.chat.files import TEMPLATE, byte_tokens

_PRE_TOKENIZERS = {"deepseek2": "deepseek-v3", "qwen3moe": "qwen2"}
_CONTROL_TOKENS = ["<s>", "</s>"]
_USER_TOKENS = ["<think>", "</think>"]


def write_sparse(folder, name):
    """`name` is a key of `DOWNLOADS`. Returns the first shard, FOLDER/NAME-00001-of-0000N.gguf."""
    shape, matrix_type, shards = DOWNLOADS[name]
    return write_split(folder / name, shape, matrix_type, shards)


def write_split(stem, shape, matrix_type, shards, content=None, tokenizer=True):
    """As `llama-gguf-split` does it: only the first shard has the settings and the vocabulary.

    `matrix_type(name)` names a matrix's type; vectors and routers are F32. `content(name, dimensions, type)`
    gives a tensor's bytes. Returns the first shard.
    """
    stem.parent.mkdir(parents=True, exist_ok=True)
    tensors = []
    for name, dimensions in shape.tensors().items():
        exact = len(dimensions) == 1 or "ffn_gate_inp" in name
        tensors.append((name, dimensions, gguf.GGMLQuantizationType["F32" if exact else matrix_type(name)]))

    paths = [stem.with_name(f"{stem.name}-{index + 1:05}-of-{shards:05}.gguf") for index in range(shards)]
    for index, path in enumerate(paths):
        writer = gguf.GGUFWriter(path, shape.architecture)
        if index == 0:
            _add_settings(writer, shape)
            if tokenizer:
                _add_vocabulary(writer, shape)
        else:
            writer.kv_data[0].clear()
        writer.add_uint16("split.no", index)
        writer.add_uint16("split.count", shards)
        writer.add_int32("split.tensors.count", len(tensors))
        own = tensors[index * len(tensors) // shards : (index + 1) * len(tensors) // shards]
        _write_shard(writer, path, own, content)
    return paths[0]


def qwen3_moe(layers, hidden, heads, kv_heads, experts, width):
    """Qwen3-30B's settings and head size, with these counts."""
    base, head = qwen3_30b(1), 128
    layer = base.layers[0] | {
        "attn_norm.weight": (hidden,),
        "attn_q.weight": (heads * head, hidden),
        "attn_k.weight": (kv_heads * head, hidden),
        "attn_v.weight": (kv_heads * head, hidden),
        "attn_output.weight": (hidden, heads * head),
        "ffn_norm.weight": (hidden,),
        "ffn_gate_inp.weight": (experts, hidden),
        "ffn_gate_exps.weight": (experts, width, hidden),
        "ffn_up_exps.weight": (experts, width, hidden),
        "ffn_down_exps.weight": (experts, hidden, width),
    }
    settings = {
        "feed_forward_length": 3 * hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "expert_count": experts,
        "expert_feed_forward_length": width,
    }
    return replace(base, hidden=hidden, settings=base.settings | settings, layers=[layer] * layers)


def with_joint_kv_b(shape):
    """A DeepSeek shape as older converters wrote it, with `attn_kv_b` for `attn_k_b` and `attn_v_b`."""
    settings, layers = dict(shape.settings), []
    for kind in ("key", "value"):
        settings[f"attention.{kind}_length"] = settings.pop(f"attention.{kind}_length_mla")
    settings["attention.head_count_kv"] = settings["attention.head_count"]
    for layer in map(dict, shape.layers):
        (heads, latent, key), (_, value, _) = layer.pop("attn_k_b.weight"), layer.pop("attn_v_b.weight")
        layers.append(layer | {"attn_kv_b.weight": (heads * (key + value), latent)})
    return replace(shape, settings=settings, layers=layers)


def ud_iq1_s(name):
    if "_exps" in name:
        return "IQ2_XXS" if "ffn_down" in name and _layer(name) < 9 else "IQ1_S"
    return _dynamic_non_expert(name)


def ud_q2_k_xl(name):
    if "_exps" in name:
        return "Q3_K" if "ffn_down" in name else "Q2_K"
    return "Q8_0" if "attn_k_b" in name or "attn_v_b" in name else _dynamic_non_expert(name)


def q4_k_m(name):
    more_bits = (".attn_v." in name or "ffn_down" in name) and _layer(name) % 2
    return "Q6_K" if more_bits or name == "output.weight" else "Q4_K"


def _dynamic_non_expert(name):
    if name == "output.weight" or "ffn_down" in name or "attn_kv" in name:
        return "Q6_K"
    return "Q5_K" if "_shexp" in name else "Q4_K"


def _layer(name):
    return int(name.split(".")[1])


# The shape, the matrices' types and the number of shards. The types are the real files'; which layers get the
# wider ones is approximate.
DOWNLOADS = {
    "R1-UD-IQ1_S": (with_joint_kv_b(deepseek_v3(None)), ud_iq1_s, 3),
    "R1-UD-Q2_K_XL": (deepseek_v3(None), ud_q2_k_xl, 6),
    "Qwen3-235B-A22B-Q4_K_M": (qwen3_moe(94, 4096, heads=64, kv_heads=4, experts=128, width=1536), q4_k_m, 3),
}


def _add_settings(writer, shape):
    writer.add_vocab_size(shape.vocab_size)
    writer.add_embedding_length(shape.hidden)
    writer.add_block_count(len(shape.layers))
    for key, value in shape.settings.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, kind)


def _add_vocabulary(writer, shape):
    """The bytes, then words of printable characters with a merge for each, then the special tokens."""
    tokens, kinds = byte_tokens(), gguf.TokenType
    ordinary = shape.vocab_size - len(_CONTROL_TOKENS) - len(_USER_TOKENS)
    spellings = itertools.chain(*(itertools.product(tokens[33:127], repeat=length) for length in (2, 3)))
    words = ["".join(spelling) for spelling in itertools.islice(spellings, ordinary - len(tokens) + 1)]
    words = [word for word in words if word not in _CONTROL_TOKENS][: ordinary - len(tokens)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[shape.architecture])
    writer.add_token_list(tokens + words + _CONTROL_TOKENS + _USER_TOKENS)
    writer.add_token_types(
        [kinds.NORMAL] * ordinary + [kinds.CONTROL] * len(_CONTROL_TOKENS) + [kinds.USER_DEFINED] * len(_USER_TOKENS)
    )
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(ordinary)
    writer.add_eos_token_id(ordinary + 1)
    writer.add_chat_template(TEMPLATE)


def _write_shard(writer, path, tensors, content):
    sizes = []
    for name, dimensions, kind in tensors:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        assert dimensions[-1] % block_size == 0, name
        sizes.append(math.prod(dimensions) // block_size * block_bytes)
        writer.add_tensor_info(name, dimensions, np.dtype(np.float32), sizes[-1], kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    offset = _aligned(path.stat().st_size)
    with path.open("r+b") as file:
        for tensor, size in zip(tensors, sizes, strict=True):
            if content:
                file.seek(offset)
                assert file.write(content(*tensor)) == size
            offset = _aligned(offset + size)
        file.truncate(offset)


def _aligned(offset):
    return offset + -offset % gguf.GGUF_DEFAULT_ALIGNMENT
