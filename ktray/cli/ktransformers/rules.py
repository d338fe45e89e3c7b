"""Reads a rule file. Its classes are only ever names: nothing is imported."""

import difflib
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktray.errors import KtrayError
from ktray.planner.yaml_file import read_yaml

_DEVICE = re.compile(r"(cpu|cuda|hip|musa|mps|npu|xpu)(:\d{1,3})?")
_PLACING_KWARGS = ("generate_device", "transfer_map")


@dataclass(frozen=True)
class Rule:
    name: re.Pattern[str] | None
    module_class: str | None  # the last component
    replacement: str
    device: str | None  # for generating
    transfers: dict[int, str]  # the layers at which activations move, and where to
    kwargs: dict[Any, Any]


def read_rules(path: Path) -> list[Rule]:
    entries, tree, hint = read_yaml(path, "rule file")
    if not isinstance(entries, list) or not entries:
        raise KtrayError(f"{path} must hold a list of rules, each of which begins with `- match:`")

    rules = []
    for node, entry in zip(tree.value, entries, strict=True):
        try:
            rules.append(_rule(entry))
        except ValueError as error:
            line = node.start_mark.line + 1
            raise KtrayError(f"{path}, the rule at line {line}: {error}{hint}") from None
    return rules


def _rule(entry: object) -> Rule:
    rule = _section("a rule", entry, ("match", "replace", "recursive"))
    match = _section("`match`", rule.get("match"), ("name", "class"))
    # KTransformers passes over the last two, so working files have them.
    replace = _section("`replace`", rule.get("replace"), ("class", "kwargs", "device", "recursive"))
    kwargs = _kwargs(replace.get("kwargs") or {})
    name, module_class = _text(match, "name"), _text(match, "class")
    try:
        pattern = None if name is None else re.compile(name)
    except (re.error, OverflowError) as error:
        raise ValueError(f"the name {name} is not a regular expression: {error}") from None
    return Rule(
        name=pattern,
        module_class=module_class and module_class.rpartition(".")[2],
        replacement=_text(replace, "class") or "default",
        device=_device(kwargs["generate_device"]) if "generate_device" in kwargs else None,
        transfers=_transfers(kwargs.get("transfer_map") or {}),
        kwargs=kwargs,
    )


def _section(title: str, section: object, keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(section, dict) or not section:
        raise ValueError(f"{title} needs keys such as `{next(iter(keys))}:` indented under it")
    for key in section:
        if key not in keys:
            close = difflib.get_close_matches(str(key).lower(), keys, 1)
            hint = f"did you mean `{close[0]}`?" if close else "check its indentation"
            raise ValueError(f"{title} has no key `{key}`; {hint}")
    return section


def _kwargs(kwargs: object) -> dict[Any, Any]:
    """Any operator may have keys of its own, so only a near miss of one that places is taken for a slip."""
    if not isinstance(kwargs, dict):
        raise ValueError("`kwargs` needs keys such as `generate_device:` indented under it")
    for key in kwargs:
        close = difflib.get_close_matches(str(key).lower(), _PLACING_KWARGS, 1, cutoff=0.8)
        if close and key != close[0]:
            raise ValueError(f"`kwargs` has no key `{key}`; did you mean `{close[0]}`?")
    return kwargs


def _text(section: dict[str, Any], key: str) -> str | None:
    if key in section and not isinstance(section[key], str):
        raise ValueError(f"`{key}` needs a value in quotes")
    return section.get(key)


def _device(value: object) -> str:
    device = str(value).strip().lower()
    if not _DEVICE.fullmatch(device):
        raise ValueError(f"{value!r} is not a device such as cpu or cuda:0")
    return "cuda:0" if device == "cuda" else device


def _transfers(transfer_map: object) -> dict[int, str]:
    if not isinstance(transfer_map, dict) or not all(str(layer).isdecimal() for layer in transfer_map):
        raise ValueError('`transfer_map` needs lines such as `30: "cuda:1"` indented under it')
    return {int(layer): _device(device) for layer, device in transfer_map.items()}
