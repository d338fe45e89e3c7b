"""Rotary position embeddings from a model's settings, plain or stretched by YaRN."""

import math

import numpy as np

from ktray.attention.spec import Rope
from ktray.errors import ModelError
from ktray.models.config import Config

_LARGEST_HEAD = 4096


def yarn_gain(config: Config, strength: float) -> float:
    """How much YaRN sharpens attention to make up for the longer context."""
    return 1 + 0.1 * strength * math.log(max(_stretch(config), 1))


def read_rope(config: Config, dim: int, interleaved: bool, magnitude: float | None = None) -> Rope:
    config.expect("partial_rotary_factor", 1)
    if dim % 2 or dim > _LARGEST_HEAD:
        raise ModelError(f"RoPE cannot rotate heads of size {dim}")
    theta = config.number("rope_theta", 10000.0)
    pairs = np.arange(dim // 2)
    frequencies = theta ** (-2 * pairs / dim)
    if (stretch := _stretch(config)) != 1:
        trained = config.count("original_max_position_embeddings", config.count("max_position_embeddings"))

        def pair_with(turns: float) -> float:
            """The pair that makes this many turns over the trained context."""
            return dim / 2 * math.log(trained / (2 * math.pi * turns)) / max(math.log(theta), 1e-9)

        # Fast pairs stay as trained, slow ones are stretched in full, and those between are blended.
        first = max(math.floor(pair_with(config.number("beta_fast", 32.0))), 0)
        last = min(math.ceil(pair_with(config.number("beta_slow", 1.0))), dim - 1)
        stretched = np.clip((pairs - first) / max(last - first, 1e-3), 0, 1)
        frequencies *= 1 - stretched + stretched / stretch
    magnitude = config.number("attention_factor", yarn_gain(config, 1) if magnitude is None else magnitude)
    return Rope(tuple(frequencies.tolist()), interleaved, magnitude)


def _stretch(config: Config) -> float:
    is_yarn = config.expect("rope_type", "default", "none", "yarn") == "yarn"
    return config.number("factor") if is_yarn else 1.0
