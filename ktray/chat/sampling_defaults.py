"""The sampling that a model's makers recommend."""

import math
from collections.abc import Callable, Mapping
from typing import Any

# By the name in generation_config.json: the name under a GGUF's `general.sampling`, and the values that make sense.
_OPTIONS: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("temp", lambda value: 0 <= value <= 1e6),
    "top_k": ("top_k", lambda value: 0 <= value < 2**31 and value == int(value)),
    "top_p": ("top_p", lambda value: 0 < value <= 1),
    "min_p": ("min_p", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("penalty_repeat", lambda value: 0 < value < math.inf),
}


def configured_sampling(config: Mapping[str, Any]) -> dict[str, float]:
    valid = {
        name: config[name]
        for name, (_, allows) in _OPTIONS.items()
        if type(config.get(name)) in (int, float) and allows(config[name])
    }
    # A GGUF's 0.6 is a float32, which would show as 0.6000000238418579.
    return {name: int(value) if name == "top_k" else float(f"{value:.7g}") for name, value in valid.items()}


def gguf_sampling(metadata: Mapping[str, Any]) -> dict[str, float]:
    return configured_sampling({name: metadata.get(f"general.sampling.{key}") for name, (key, _) in _OPTIONS.items()})
