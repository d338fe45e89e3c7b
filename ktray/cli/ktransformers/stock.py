"""The placements of the rule files that come with KTransformers, for when its checkout is gone."""

import bisect
import difflib
from pathlib import PureWindowsPath

from ktray.cli.ktransformers.outline import Outline
from ktray.cli.ktransformers.placement import Placement
from ktray.errors import KtrayError

# The first layer of each GPU after GPU 0.
_CUTS: dict[str, tuple[int, ...]] = {
    "DeepSeek-V2-Chat": (),
    "DeepSeek-V2-Chat-multi-gpu": (30,),
    "DeepSeek-V2-Chat-multi-gpu-4": (10, 20, 30),
    "DeepSeek-V2-Lite-Chat": (),
    "DeepSeek-V2-Lite-Chat-multi-gpu": (10,),
    "DeepSeek-V3-Chat": (),
    "DeepSeek-V3-Chat-amx": (),
    "DeepSeek-V3-Chat-fp8-linear-ggml-experts": (),
    "DeepSeek-V3-Chat-fp8-linear-ggml-experts-serve": (),
    "DeepSeek-V3-Chat-fp8-linear-ggml-experts-serve-amx": (),
    "DeepSeek-V3-Chat-multi-gpu": (30,),
    "DeepSeek-V3-Chat-multi-gpu-4": (15, 30, 45),
    "DeepSeek-V3-Chat-multi-gpu-8": (8, 16, 24, 32, 40, 48, 56),
    "DeepSeek-V3-Chat-multi-gpu-fp8-linear-ggml-experts": (30,),
    "DeepSeek-V3-Chat-multi-gpu-marlin": (30,),
    "DeepSeek-V3-Chat-serve": (),
    "Glm4Moe-serve": (),
    "Mixtral": (),
    "Moonlight-16B-A3B": (),
    "Moonlight-16B-A3B-serve": (),
    "Qwen2-57B-A14B-Instruct": (),
    "Qwen2-57B-A14B-Instruct-multi-gpu": (3,),
    "Qwen2-serve": (),
    "Qwen2-serve-amx": (),
    "Qwen3Moe-serve": (),
    "Qwen3Moe-serve-amx": (),
}
_GPU_EXPERTS = {"DeepSeek-V3-Chat-multi-gpu-marlin": (0, 1, 2, 3, 4, 30)}


def stock_placement(missing_file: str, model: Outline) -> Placement:
    name = PureWindowsPath(missing_file).name.removesuffix(".yaml")  # which takes either kind of slash
    if name not in _CUTS:
        close = difflib.get_close_matches(name, _CUTS, 1, cutoff=0.8)
        hint = f"did you mean the stock {close[0]}.yaml?" if close else "without one, the planner places the layers"
        raise KtrayError(f"the rule file {missing_file} does not exist; {hint}")
    layers = tuple(f"cuda:{bisect.bisect(_CUTS[name], layer)}" for layer in range(model.layers))
    experts = {layer: layers[layer] for layer in _GPU_EXPERTS.get(name, ()) if layer in model.moe_layers}
    note = "not found, so taken for the stock file; its placement is carried over, but no requantising (Marlin, AMX)"
    return Placement(layers, experts, (note,))
