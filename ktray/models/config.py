"""A model's settings under the names of config.json, whichever format they came from."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ktray.errors import ModelError
from ktray.weights.checkpoint import Checkpoint

# The keys, less the architecture, that every family applies.
GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "num_nextn_predict_layers": "nextn_predict_layers",
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "rotary_dim": "rope.dimension_count",
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "attn_factor": "rope.scaling.yarn_attn_factor",
    "rope_gain": "rope.scaling.attn_factor",
    "linear_factor": "rope.scale_linear",
}
_SYNONYMS = {"type": "rope_type", "num_local_experts": "num_experts", "n_routed_experts": "num_experts"}
# Far above any model, yet low enough that no loop or array of such a size takes long.
LARGEST_COUNT = 2**27
_LARGEST = {
    "num_hidden_layers": 1024,
    "num_experts": 8192,
    **dict.fromkeys(("head_dim", "rotary_dim", "qk_rope_head_dim", "num_attention_heads"), 2048),
}


class Config:
    """RoPE's settings are lifted to the top level. A value that is absent or null takes the default."""

    def __init__(self, checkpoint: Checkpoint, gguf_keys: Mapping[str, str], defaults: Mapping[str, Any]) -> None:
        """`gguf_keys` gives the GGUF names, less the architecture, of the settings that only this family has.

        `defaults` are for keys that a config.json leaves out. They do not replace a null.
        """
        self.is_gguf = checkpoint.is_gguf
        self._path, self._tensors = checkpoint.path, checkpoint.tensors
        metadata = checkpoint.metadata
        self._labels: dict[str, str] = {}
        self._sources: dict[str, str] = {}
        if self.is_gguf:
            prefix = metadata["general.architecture"]
            self._labels = {name: f"{prefix}.{key}" for name, key in (GGUF_KEYS | dict(gguf_keys)).items()}
            self._values = {name: _plain(metadata.get(key)) for name, key in self._labels.items()}
            embedding = checkpoint.tensors.get("token_embd.weight")
            self._labels["vocab_size"] = "token_embd.weight"
            self._values["vocab_size"] = embedding.shape[0] if embedding else None
            self._values["rope_freqs"] = checkpoint.tensors.get("rope_freqs.weight")
            self._values["tie_word_embeddings"] = "output.weight" not in checkpoint.tensors
            self._translate_gguf_rope()
        else:
            # A file has both kinds of RoPE settings when someone has added YaRN to it by hand.
            parts = ({**defaults, **metadata}, metadata.get("rope_parameters"), metadata.get("rope_scaling"))
            items = [item for part in parts if isinstance(part, dict) for item in part.items()]
            self._values = {_SYNONYMS.get(name, name): value for name, value in items if value is not None}
            self._values["rope_freqs"] = None
            if "lm_head.weight" in checkpoint.tensors:  # transformers also prefers a stored head that differs
                self._values["tie_word_embeddings"] = False

    def override(self, values: Mapping[str, Any], source: str) -> None:
        """`source` is what an error about one of these values will blame."""
        self._values |= values
        self._sources |= {name: f"{source}: {name}" for name in values}

    def assume(self, values: Mapping[str, Any]) -> None:
        """For settings that the file does not give."""
        self._values |= {name: self.get(name, value) for name, value in values.items()}

    def has_tensor(self, name: str) -> bool:
        return name in self._tensors

    def layers(self) -> int:
        """Without those that predict further tokens. A GGUF may count them, and may have lost their tensors."""
        layers = self.count("num_hidden_layers")
        if not self.is_gguf:
            return layers
        fewest = layers - self.count("num_nextn_predict_layers", 0)
        while layers > 1 and (
            self.has_tensor(f"blk.{layers - 1}.nextn.eh_proj.weight")
            or (layers > fewest and not self.has_tensor(f"blk.{layers - 1}.attn_norm.weight"))
        ):
            layers -= 1
        return layers

    def get(self, name: str, default: Any = None) -> Any:
        value = self._values.get(name)
        return default if value is None else value

    def count(self, name: str, default: int | None = None) -> int:
        """A whole number, which may be 0 only if that is the default."""
        value = self.get(name, default)
        largest = _LARGEST.get(name, LARGEST_COUNT)
        if type(value) is not int or not (0 if default == 0 else 1) <= value <= largest:
            raise self._bad_value(name, value, f"a positive whole number up to {largest}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        """A positive number, which may be 0 only if that is the default."""
        value = self.get(name, default)
        if type(value) not in (int, float) or not (1e-30 < value < 1e30 or value == default):
            raise self._bad_value(name, value, "a positive number")
        return float(value)

    def expect(self, name: str, *supported: object) -> Any:
        """The first is the default."""
        value = self.get(name, supported[0])
        if value not in supported:
            raise self._bad_value(name, value, " or ".join(map(repr, supported)))
        return value

    def _translate_gguf_rope(self) -> None:
        # To llama.cpp a factor without a type means linear scaling. The first files give it under another key.
        if self.get("rope_type") is None and (factor := self.get("factor", self.get("linear_factor"))):
            self._values |= {"rope_type": "linear", "factor": factor}
        # The converter writes two settings under one key: `attn_factor`, which multiplies YaRN's gain and is used to
        # lower it, and `attention_factor`, which replaces the gain and so is above 1.
        if self.number("attn_factor", 1.0) > 1:
            self._values["attention_factor"] = self._values.pop("attn_factor")

    def _bad_value(self, name: str, value: object, wanted: str) -> ModelError:
        found = "is missing" if value is None else f"is {value!r}"
        label = self._sources.get(name, f"{self._path}: {self._labels.get(name, name)}")
        return ModelError(f"{label} {found}; ktray needs {wanted}")


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value
