"""Rotary position embeddings from a model's settings: plain, or stretched evenly, by YaRN or as in Llama 3."""

import math

import numpy as np

from ktray.attention.spec import Rope
from ktray.errors import ModelError
from ktray.models.config import LARGEST_COUNT, Config

_TRAINED = "original_max_position_embeddings"
_MOST_CHANNELS = 2048


def yarn_gain(config: Config, strength: float) -> float:
    """How much YaRN sharpens attention to make up for the longer context."""
    return 1 + 0.1 * strength * math.log(max(config.number("factor"), 1)) if _kind(config) == "yarn" else 1.0


def context_limit(config: Config) -> int:
    """Qwen's instructions add YaRN to config.json, and leave the limit there as it was."""
    stretched = config.number("factor") * config.count(_TRAINED, 0) if _kind(config) == "yarn" else 0
    return max(config.count("max_position_embeddings"), min(int(stretched), LARGEST_COUNT))


def read_rope(config: Config, dim: int, interleaved: bool) -> Rope:
    """For the first `dim` channels of a head."""
    if dim % 2 or not 0 < dim <= _MOST_CHANNELS:
        raise ModelError(f"RoPE cannot rotate {dim} channels of a head")
    theta = config.number("rope_theta", 10000.0)
    frequencies = theta ** (-2 * np.arange(dim // 2) / dim)
    if (kind := _kind(config)) not in ("default", "none"):
        # Fast pairs stay as trained, slow ones are stretched in full, and those between are blended.
        ramp = _yarn(config, dim, theta) if kind == "yarn" else _llama3(config, frequencies) if kind == "llama3" else 1
        stretched = np.clip(ramp, 0, 1)
        frequencies *= 1 - stretched + stretched / config.number("factor")
    if weight := config.get("rope_freqs"):  # how a GGUF records Llama 3's stretch
        if weight.shape != frequencies.shape:
            raise ModelError(f"tensor rope_freqs.weight has shape {weight.shape}, but RoPE has {dim // 2} pairs")
        divisors = weight.to_floats()
        divisors = np.where(divisors == 0, 1, divisors)  # planning from the hub sees only zeros behind the header
        if not (divisors > 0).all():
            raise ModelError("tensor rope_freqs.weight is damaged: its values must be positive")
        frequencies /= divisors
    magnitude = _yarn_magnitude(config) if kind == "yarn" else 1.0
    return Rope(tuple(frequencies.tolist()), interleaved, magnitude * config.number("rope_gain", 1.0))


def _kind(config: Config) -> str:
    return str(config.expect("rope_type", "default", "none", "linear", "yarn", "llama3"))


def _yarn(config: Config, dim: int, theta: float) -> np.ndarray:
    trained = config.count(_TRAINED, config.count("max_position_embeddings"))

    def pair_with(turns: float) -> float:
        """The pair that makes this many turns over the trained context."""
        return dim / 2 * (math.log(trained) - math.log(2 * math.pi * turns)) / max(math.log(theta), 1e-9)

    first, last = pair_with(config.number("beta_fast", 32.0)), pair_with(config.number("beta_slow", 1.0))
    if config.expect("truncate", True, False):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return (np.arange(dim // 2) - first) / max(last - first, 1e-3)


def _yarn_magnitude(config: Config) -> float:
    """The factor on the rotated channels of queries and keys."""
    rotated, everywhere = config.number("mscale", 0), config.number("mscale_all_dim", 0)
    gain = (
        yarn_gain(config, rotated) / yarn_gain(config, everywhere) if rotated and everywhere else yarn_gain(config, 1)
    )
    # `attn_factor` is from YaRN's own code. vLLM applies it and transformers does not know it.
    return config.number("attention_factor", gain * config.number("attn_factor", 1.0))


def _llama3(config: Config, frequencies: np.ndarray) -> np.ndarray:
    turns = config.count(_TRAINED) * frequencies / (2 * math.pi)
    few, many = config.number("low_freq_factor", 1.0), config.number("high_freq_factor", 4.0)
    return (many - turns) / max(many - few, 1e-3)
