"""A model's settings under the names of config.json, whichever format they came from."""

import math
from collections.abc import Mapping
from typing import Any

from ktray.errors import ModelError
from ktray.weights.checkpoint import Checkpoint

_GGUF_KEYS = {
    "num_hidden_layers": "block_count",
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
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
_SYNONYMS = {"type": "rope_type", "num_local_experts": "num_experts", "n_routed_experts": "num_experts"}


class Config:
    """RoPE's settings are lifted to the top level. A value that is absent or null takes the default."""

    def __init__(self, checkpoint: Checkpoint, gguf_keys: Mapping[str, str]) -> None:
        """`gguf_keys` gives the GGUF names, less the architecture, of the settings that only this family has."""
        self.is_gguf = checkpoint.is_gguf
        self._path = checkpoint.path
        metadata = checkpoint.metadata
        self._labels: dict[str, str] = {}
        self._sources: dict[str, str] = {}
        if self.is_gguf:
            prefix = metadata["general.architecture"]
            self._labels = {name: f"{prefix}.{key}" for name, key in (_GGUF_KEYS | dict(gguf_keys)).items()}
            self._values = {name: metadata.get(key) for name, key in self._labels.items()}
            embedding = checkpoint.tensors.get("token_embd.weight")
            self._labels["vocab_size"] = "token_embd.weight"
            self._values["vocab_size"] = embedding.shape[0] if embedding else None
            self._values["tie_word_embeddings"] = "output.weight" not in checkpoint.tensors
        else:
            rope = metadata.get("rope_scaling") or metadata.get("rope_parameters")
            merged = metadata | (rope if isinstance(rope, dict) else {})
            self._values = {_SYNONYMS.get(name, name): value for name, value in merged.items() if value is not None}

    def override(self, values: Mapping[str, Any], source: str) -> None:
        """`source` is what an error about one of these values will blame."""
        self._values |= values
        self._sources |= {name: f"{source}: {name}" for name in values}

    def get(self, name: str, default: Any = None) -> Any:
        value = self._values.get(name)
        return default if value is None else value

    def count(self, name: str, default: int | None = None) -> int:
        """A whole number, which may be 0 only if that is the default."""
        value = self.get(name, default)
        if type(value) is not int or not (0 if default == 0 else 1) <= value < 2**31:
            raise self._bad_value(name, value, "a positive whole number")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        """A positive number, which may be 0 only if that is the default."""
        value = self.get(name, default)
        if type(value) not in (int, float) or not (0 < value < math.inf or value == default):
            raise self._bad_value(name, value, "a positive number")
        return float(value)

    def expect(self, name: str, *supported: object) -> Any:
        """The first is the default."""
        value = self.get(name, supported[0])
        if value not in supported:
            raise self._bad_value(name, value, " or ".join(map(repr, supported)))
        return value

    def _bad_value(self, name: str, value: object, wanted: str) -> ModelError:
        found = "is missing" if value is None else f"is {value!r}"
        label = self._sources.get(name, f"{self._path}: {self._labels.get(name, name)}")
        return ModelError(f"{label} {found}; ktray needs {wanted}")
