"""The text of --rope-scaling, as changes to a model's settings."""

import json
import re
from typing import Any

from ktray.errors import ModelError
from ktray.models.config import LARGEST_COUNT, Config

_TRAINED = "original_max_position_embeddings"
_TUNING = ("beta_fast", "beta_slow", "truncate", "attention_factor", "attn_factor", "mscale", "mscale_all_dim")
_KEYS = ("rope_type", "factor", _TRAINED, *_TUNING, "low_freq_factor", "high_freq_factor", "rope_theta")
_LLAMA3_TRAINED = 8192  # a GGUF records only the stretched frequencies


def override_rope(config: Config, text: str, trained: int) -> None:
    """`trained` is the length that the model saw unstretched, unless the file or the text names one."""
    changes = _parse(text.strip())
    if config.get("rope_freqs") is not None:
        config.assume({"rope_type": "llama3", _TRAINED: _LLAMA3_TRAINED})
    changes.setdefault(_TRAINED, config.count(_TRAINED, trained))
    was_stretched = config.get("rope_type", "none") not in ("default", "none")
    if text.strip().lower().startswith("yarn:"):
        _refuse_llama3(config, text)
        if any(config.get(key) != value for key, value in changes.items()):
            changes["attention_factor"] = None  # it suits only the stretch that it came with
    config.override(changes | {"rope_freqs": None}, "--rope-scaling")
    if changes["rope_type"] in ("default", "none"):
        length = config.count(_TRAINED if was_stretched else "max_position_embeddings")
    else:
        factor = config.number("factor")
        length = int(factor * config.count(_TRAINED))
        if factor < 1 or length > LARGEST_COUNT:
            raise ModelError(f"--rope-scaling: the factor is {factor:g}; it must be at least 1, and is typically 4")
    config.override({"max_position_embeddings": length}, "--rope-scaling")


def _refuse_llama3(config: Config, text: str) -> None:
    if config.get("rope_type") == "llama3":
        raise ModelError(
            f"--rope-scaling {text.strip()} would replace the Llama 3 scaling that this model was trained with, which "
            f"already reaches {config.count('max_position_embeddings'):,} tokens; leave the option out, or give the "
            "new scaling as JSON"
        )


def _parse(text: str) -> dict[str, Any]:
    """The short forms keep the model's tuning of YaRN. JSON replaces it, as it would in config.json."""
    if text.lower() == "none":
        return {"rope_type": "none", "rope_gain": None}
    if match := re.fullmatch(r"yarn:(\d+(?:\.\d+)?)(?::(\d{1,9})(k?))?", text.lower()):
        trained = {_TRAINED: int(match[2]) * (1024 if match[3] else 1)} if match[2] else {}
        return {"rope_type": "yarn", "factor": float(match[1])} | trained
    try:
        given = json.loads(text)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict) or not (given.get("rope_type") or given.get("type")):
        raise ModelError(
            f"--rope-scaling cannot be {text!r}; give yarn:FACTOR, yarn:FACTOR:TRAINED_LENGTH, none, or JSON such as "
            f'{{"rope_type": "yarn", "factor": 4.0, "{_TRAINED}": 32768}}'
        )
    given = {"rope_type" if key == "type" else key: value for key, value in given.items() if value is not None}
    if unknown := given.keys() - _KEYS:
        raise ModelError(f"--rope-scaling has no key {min(unknown)!r}; its keys are {', '.join(_KEYS)}")
    return dict.fromkeys(("factor", *_TUNING, "yarn_log_multiplier", "rope_gain")) | given
