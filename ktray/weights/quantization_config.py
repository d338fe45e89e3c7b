"""Checks that config.json's `quantization_config` describes weights that ktray reads: FP8 with plain scales."""

from pathlib import Path
from typing import Any

from ktray.errors import ModelError
from ktray.weights.fp8 import BLOCK


def check_quantization(path: Path, config: dict[str, Any]) -> None:
    """How activations or the KV cache are to be rounded does not matter, since ktray keeps them more exactly."""
    # The first files of compressed-tensors use the second key.
    for key in ("quantization_config", "compression_config"):
        if config.get(key) and (objection := _objection(config[key])):
            raise ModelError(
                f"{path} has a {key} with {objection}; of quantised safetensors ktray reads only FP8 with a scale for "
                f"each matrix, row or block of {BLOCK} x {BLOCK}, so use a GGUF of this model"
            )


def _objection(quantization: Any) -> str:
    """Empty if there is none."""
    match quantization:
        case {"quant_method": "fp8"}:
            block = quantization.get("weight_block_size")
            return "" if block in (None, [BLOCK, BLOCK]) else f"weight_block_size {block}"
        case {"quant_method": "compressed-tensors", "transform_config": transforms} if transforms:
            return "a transform_config, which rotates the weights"
        case {"quant_method": "compressed-tensors", "sparsity_config": {"format": layout}} if layout != "dense":
            return f"the sparse format {layout!r}"
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            return next(filter(None, map(_objection_to_group, groups.values())), "")
        case {"quant_method": method}:
            return f"quant_method {method!r}"
    return "no quant_method"


def _objection_to_group(group: Any) -> str:
    match group.get("weights") if isinstance(group, dict) else group:
        case None:  # only activations are rounded
            return ""
        case {"type": "float", "num_bits": 8} as weights:
            strategy = weights.get("strategy")
            size = weights.get("block_structure" if strategy == "block" else "group_size")
            if (strategy, size) in (("block", [BLOCK, BLOCK]), ("group", BLOCK)) or strategy in ("tensor", "channel"):
                return ""
            return f"scales for each {strategy} of {size}"
        case {"type": kind, "num_bits": bits}:
            return f"{bits}-bit {kind} weights"
        case other:
            return f"the weights {other!r:.80}"
