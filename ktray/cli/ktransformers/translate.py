"""Turns KTransformers' flags into a `ktray serve` command, with a note on whatever does not carry over."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ktray.cli.ktransformers.arguments import Flags, is_off, parse_flags, truth
from ktray.cli.ktransformers.flags import CARRIED, EXPLAINED, WITHOUT_COUNTERPART
from ktray.cli.ktransformers.outline import DEEPSEEK_V3, Outline, read_outline
from ktray.cli.ktransformers.placement import apply_rules, placement_options
from ktray.cli.ktransformers.rules import read_rules
from ktray.cli.ktransformers.stock import stock_placement
from ktray.cli.listener import Listener
from ktray.errors import KtrayError
from ktray.settings import Settings, parse_settings
from ktray.weights.locate import locate_headers

_HOST, _PORT = "127.0.0.1", "10002"
# Tokens per expert in a step. With few, prefill spends its time on reading and unpacking the experts.
_FEW_TOKENS, _ENOUGH_TOKENS = 16, 64


@dataclass(frozen=True)
class Translation:
    settings: Settings
    listener: Listener
    api_key: str | None = field(repr=False)
    verbose: bool
    notes: tuple[str, ...]

    def command(self) -> str:
        """For a POSIX shell. It is printed, so a variable stands in for the key."""
        words = ["ktray", "serve", self.settings.model]
        given = {name: value for name, value in self.listener.http_options().items() if value}
        for name, value in (given | self.settings.model_dump(exclude_unset=True, exclude={"model"})).items():
            option = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{option}" if value else f"--no-{option}")
            else:
                words += [f"--{option}", str(value)]
        return shlex.join(words + ["--verbose"] * self.verbose) + ' --api-key "$KTRAY_API_KEY"' * bool(self.api_key)


def translate(arguments: Sequence[str], dry_run: bool) -> Translation:
    """Reads the model's headers. A dry run downloads nothing, and does without a model that is not here."""
    flags = parse_flags(arguments)
    options, notes = _cache_options(flags) | _direct_options(flags), list(_ignored(flags))
    host, port = _value(flags, "host") or _HOST, _value(flags, "port") or _PORT
    if not port.isdecimal() or not 1 <= int(port) <= 65535:
        raise KtrayError(f"--port cannot be {port!r}: it must be a number from 1 to 65535")
    if "host" not in flags:
        notes.append(f"listening on {_HOST} only; add --host 0.0.0.0 to serve other machines, as KTransformers did")

    if dry_run and not os.path.exists(os.path.expanduser(options["model"])):
        model = DEEPSEEK_V3
        notes.append(f"{options['model']} is not here, so this is for a GGUF with DeepSeek-V3's 61 layers")
    else:
        with locate_headers(options["model"]) as headers:
            model = read_outline(headers)

    if model_path := _value(flags, "model_path"):
        if model.has_tokenizer:
            notes.append("--model_path is not needed: the weights come with their config and tokenizer")
        else:
            options.setdefault("tokenizer", model_path)
    if rule_file := _value(flags, "optimize_config_path"):
        notes += _import_rules(rule_file, model, options)
    if "length" in flags:
        notes += _clamp_length(model, options)
    notes += _advise_on_chunks(model, options)
    verbose = (_value(flags, "log_level") or "").lower() == "debug" or truth("verbose", flags.get("verbose", "no"))
    files = (_value(flags, name) for name in ("ssl_certfile", "ssl_keyfile"))
    listener = Listener(host, int(port), *(Path(file) if file else None for file in files))
    return Translation(parse_settings(options), listener, _value(flags, "api_key"), verbose, tuple(notes))


def _value(flags: Flags, name: str) -> str | None:
    if name in flags and not flags[name]:
        raise KtrayError(f"--{name} needs a value")
    return flags.get(name)


def _is_ignored(name: str, value: str | None) -> bool:
    # `--device cpu` is also ktray's own option, and what its errors advise.
    return name in EXPLAINED and (name, value) != ("device", "cpu")


def _direct_options(flags: Flags) -> dict[str, Any]:
    if "gguf_path" not in flags:
        raise KtrayError("--gguf_path is required: a GGUF file, any of its shards, or a folder of weights")
    options = {}
    for name, value in flags.items():
        option = CARRIED.get(name, name)
        if option not in Settings.model_fields or _is_ignored(name, value):
            continue
        given = truth(name, value) if Settings.model_fields[option].annotation is bool else _value(flags, name)
        try:  # one at a time, so that an error can name the flag
            options[option] = getattr(parse_settings({"model": "any", option: given}), option)
        except KtrayError as error:
            raise KtrayError(f"--{name}: {error}") from None
    return options


def _cache_options(flags: Flags) -> dict[str, Any]:
    options = {"kv_dtype": "fp8"} if truth("cache_8bit", flags.get("cache_8bit", "no")) else {}
    if size := _value(flags, "cpu_memory_size_GB"):
        if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", size):
            raise KtrayError(f"--cpu_memory_size_GB cannot be {size!r}: it must be a number of gigabytes")
        options["cache_ram"] = f"{size}GiB" if float(size) else "0"
    return options


def _ignored(flags: Flags) -> Iterable[str]:
    for name, value in flags.items():
        if _is_ignored(name, value) and not is_off(value):
            yield f"--{name} is ignored: {EXPLAINED[name]}"
    if others := [f"--{name}" for name in flags if name in WITHOUT_COUNTERPART]:
        yield f"ignored, since ktray has no such option: {', '.join(others)}"


def _import_rules(rule_file: str, model: Outline, options: dict[str, Any]) -> list[str]:
    """Adds to `options`, where they leave the placement open."""
    path = Path(os.path.expanduser(rule_file))
    placement = apply_rules(read_rules(path), model) if os.path.exists(path) else stock_placement(rule_file, model)
    placed, notes = placement_options(placement)
    if options.keys() & {"stages", "layer_split"}:
        placed = {name: value for name, value in placed.items() if name == "gpu_expert_layers"}
        notes = [*placement.notes, "its split of the layers gives way to the one on the command line"]
    options.update(placed | options)
    return [f"{path.name}: {note}" for note in notes]


def _clamp_length(model: Outline, options: dict[str, Any]) -> list[str]:
    """KTransformers ignored --length, so commands that worked may ask for more than there is."""
    limits = {"--cache_lens": options.get("kv_tokens")}
    if "rope_scaling" not in options:
        limits["the model's limit"] = model.context_length
    limit, reason = min(((limit, reason) for reason, limit in limits.items() if limit), default=(None, None))
    if limit is None or options["context_length"] <= limit:
        return []
    asked, options["context_length"] = options["context_length"], limit
    return [f"--length {asked} is more than {reason}; using {limit}"]


def _advise_on_chunks(model: Outline, options: dict[str, Any]) -> Iterable[str]:
    chunk = options.get("chunk_size")
    if chunk and model.moe_layers and chunk <= _FEW_TOKENS * model.sparsity:
        yield (
            f"--chunk_size {chunk} reads each expert for only {chunk / model.sparsity:.2g} tokens; "
            f"{round(_ENOUGH_TOKENS * model.sparsity)} would prefill long prompts much faster, for more GPU memory"
        )
