"""The real model with experts that tests use, as published and quantised, with `transformers` as its oracle."""

import functools
import json
import tempfile
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
import safetensors

from tests.support import convert, llama

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]

TEXT = '''\
The ferry to the outer islands leaves at ten past six, weather permitting, and in February the weather
seldom permits. Marit had learned to bring a book. She sat in the harbour office with her boots against the
radiator while the clerk, who was also the postmaster and on Sundays the organist, sorted parcels into piles.

"Is it going to clear?" she asked.

"By noon," he said, without looking up. "Or by Thursday."

Tides are caused mainly by the Moon, whose pull is a little stronger on the near side of the Earth than on
the far side. The oceans are stretched into two bulges, and a coast passes through both of them in about 24
hours and 50 minutes. When the Sun and the Moon are in line, at new moon and at full moon, their effects add
up and the range between high and low water is greatest. These are called spring tides, although they have
nothing to do with the season.

To estimate the depth between two entries of a tide table, sailors use the rule of twelfths:

```python
from dataclasses import dataclass

TWELFTHS = [1, 2, 3, 3, 2, 1]


@dataclass
class Tide:
    low: float  # metres
    high: float

    def height(self, hours: int) -> float:
        """Return the height a whole number of hours after low water."""
        if not 0 <= hours <= len(TWELFTHS):
            raise ValueError(f"hours must be between 0 and 6, got {hours}")
        return self.low + (self.high - self.low) * sum(TWELFTHS[:hours]) / 12
```

With a low water of 0.8 m and a high water of 4.4 m, the range is 3.6 m, so after two hours the sea has
risen by 0.9 m and stands at 1.7 m.

The harbour keeps its bookings in a small database. This query lists the busiest routes of the year:

```sql
SELECT route, COUNT(*) AS crossings, SUM(passengers) AS total
FROM sailings
WHERE cancelled = FALSE
GROUP BY route
ORDER BY total DESC
LIMIT 5;
```

Fish soup for four, as served on board:

1. Soften one onion, two carrots and a leek in butter over a low heat.
2. Add a litre of stock and three diced potatoes, and simmer for fifteen minutes.
3. Stir in the cream, then add the cod and cook until it flakes. Do not let it boil.
4. Season with salt, white pepper and plenty of dill.

Dear Mr. Okafor,

Thank you for your letter of 12 March. We are sorry that your bicycle travelled on to the next island without
you. It will be returned on Friday, and we have refunded your fare in full. A notice for visitors now hangs by
the gangway in three languages: Please take all your belongings with you. Bitte nehmen Sie Ihr Gepäck mit.
Merci de ne rien oublier à bord.

At a quarter to twelve the fog lifted, all at once, like a cloth pulled off a table. Marit closed her book.
'''


def _hub_file(name, file):
    """Uses the network only if the Hugging Face cache lacks it."""
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, file), str):
        return Path(cached)
    if huggingface_hub.is_offline_mode():
        pytest.skip(f"{name} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set")
    return Path(huggingface_hub.hf_hub_download(name, file))


@functools.cache
def hub_folder(name):
    first, *_ = (_hub_file(name, file) for file in _FILES)  # one by one, since a mirror may lack the listing
    return first.parent


def granite_folder():
    return hub_folder(GRANITE)


def granite_file(file):
    return _hub_file(GRANITE, file)


def granite_gguf(mix):
    """Made once per machine, which takes llama.cpp and a few minutes."""
    path = Path.home() / ".cache" / "ktray-tests" / f"granite-3.1-1b-a400m-instruct-{mix}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            whole, quantised = Path(scratch, "bf16.gguf"), Path(scratch, "quantised.gguf")
            convert.write_gguf(whole, *_checkpoint(granite_folder()), lambda *_: "BF16", _add_tokenizer)
            llama.quantize(whole, quantised, mix)
            quantised.replace(path)
    return path


def reference_model(path):
    """In float32, on the weights of the folder or GGUF file. Takes about 8 GB."""
    if Path(path).is_dir():
        config, tensors = _checkpoint(Path(path))
    else:
        config = _read_json(granite_file("config.json"))
        tensors = {name: np.full(shape, np.nan, np.float32) for name, shape in _shapes(config).items()}
        convert.load_gguf_into(path, config, tensors)
    return convert.transformers_model(config, tensors)


def _shapes(config):
    """Of the published checkpoint's tensors, so that a GGUF can be checked without it."""
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    kv = config["num_key_value_heads"] * convert.head_dim(config)
    layer = {f"self_attn.{part}_proj": (kv if part in "kv" else hidden, hidden) for part in "qkvo"}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {
        "block_sparse_moe.router.layer": (experts, hidden),
        "block_sparse_moe.input_linear": (experts, 2 * width, hidden),
        "block_sparse_moe.output_linear": (experts, hidden, width),
    }
    shapes = {f"layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def _checkpoint(folder):
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name).float().numpy() for name in names}
    return _read_json(folder / "config.json"), tensors


def _add_tokenizer(writer):
    config, settings, tokenizer = (
        _read_json(granite_folder() / f"{name}.json") for name in ("config", "tokenizer_config", "tokenizer")
    )
    entries = {number: (text, gguf.TokenType.NORMAL) for text, number in tokenizer["model"]["vocab"].items()}
    for token in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        entries[token["id"]] = token["content"], kind
    texts, kinds = zip(*(entries[number] for number in range(config["vocab_size"])), strict=True)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_unk_token_id(texts.index(settings["unk_token"]))
    writer.add_add_bos_token(settings["add_bos_token"])
    writer.add_chat_template(settings["chat_template"])


def _read_json(path):
    return json.loads(path.read_bytes())
