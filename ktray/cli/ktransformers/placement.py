"""Where a rule file puts each layer and its experts, and the options that say the same."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ktray.cli.ktransformers.outline import Outline
from ktray.cli.ktransformers.rules import Rule
from ktray.settings import format_ranges

_UNMATCHED = "cuda:0"


@dataclass(frozen=True)
class Placement:
    layers: tuple[str, ...]  # the device of each
    experts: dict[int, str]  # by layer, for those that are not on the CPU
    notes: tuple[str, ...] = ()


def apply_rules(rules: Sequence[Rule], model: Outline) -> Placement:
    layers = []
    for layer in range(model.layers):
        rule = _first(rules, f"model.layers.{layer}.self_attn", rf"{model.classes}(Sdpa|Flash)?Attention2?")
        layers.append((rule and rule.device) or _UNMATCHED)

    experts = {}
    for layer in model.moe_layers:
        rule = _first(rules, f"model.layers.{layer}.{model.moe_module}.experts", "ModuleList")
        is_offloading = rule is not None and "KTransformersExperts" in rule.replacement  # it defaults to the CPU
        device = (rule and rule.device) or ("cpu" if is_offloading else _UNMATCHED)
        if device != "cpu":
            experts[layer] = device

    whole = _first(rules, "model", f"{model.classes}Model")
    notes = [*_check_transfers(layers, whole.transfers if whole else {}), *_not_carried_over(rules)]
    return Placement(tuple(layers), experts, tuple(notes))


def placement_options(placement: Placement) -> tuple[dict[str, Any], list[str]]:
    """Fields of `Settings`, and notes on where they differ from the placement."""
    layers, experts, notes = placement.layers, placement.experts, list(placement.notes)
    if others := sorted(device for device in {*layers, *experts.values()} if not device.startswith("cuda:")):
        return {}, [*notes, f"its placement on {', '.join(others)} is not carried over; the planner places every layer"]

    counts = dict(sorted(Counter(int(device.partition(":")[2]) for device in layers).items()))
    options: dict[str, Any] = {"layer_split": _joined(counts.values())} if len(counts) > 1 else {"stages": 1}
    if len(counts) == 1:
        notes.append("it uses one GPU, so ktray does too; without a rule file, the layers are spread over all GPUs")
    if list(counts) != list(range(len(counts))):
        notes.append(f"ktray takes the first GPUs that it sees; set CUDA_VISIBLE_DEVICES={_joined(counts)} for these")
    if list(layers) != [f"cuda:{gpu}" for gpu, count in counts.items() for _ in range(count)]:
        notes.append("each GPU keeps its number of layers, but as one run, and in the order of the GPUs")
    if experts:
        options["gpu_expert_layers"] = format_ranges(experts)
    if apart := [layer for layer, device in experts.items() if device != layers[layer]]:
        notes.append(
            f"the experts of layers {format_ranges(apart)} go to their own layer's GPU, not to the one it names"
        )
    return options, notes


def _first(rules: Sequence[Rule], module: str, class_pattern: str) -> Rule | None:
    for rule in rules:
        is_instance = rule.module_class is None or re.fullmatch(f"Module|{class_pattern}", rule.module_class)
        if is_instance and (rule.name is None or rule.name.search(module)):
            return rule
    return None


def _check_transfers(layers: Sequence[str], transfers: dict[int, str]) -> Iterable[str]:
    device = layers[0]
    for layer, wanted in enumerate(layers):
        device = transfers.get(layer, device)
        if device != wanted:
            yield f"transfer_map has layer {layer} on {device}, and its self_attn rule on {wanted}; the rule wins"
            return


def _not_carried_over(rules: Sequence[Rule]) -> Iterable[str]:
    if any("Marlin" in str(rule.kwargs.get("generate_op")) for rule in rules):
        yield "Marlin's requantising is not carried over; weights stay in the type that they are stored in"
    if backends := {str(rule.kwargs["backend"]) for rule in rules if "backend" in rule.kwargs} - {"llamafile"}:
        yield f"the back end {', '.join(sorted(backends))} is not carried over; ktray picks its kernels for the CPU"
    if own := {
        rule.replacement for rule in rules if rule.replacement.split(".")[0] not in ("default", "ktransformers")
    }:
        yield f"{', '.join(sorted(own))} is not carried over; ktray runs no code that a rule file names"


def _joined(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))
