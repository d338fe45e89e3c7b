"""Every option of the server, once. The command line, the Serve YAML and docs/options.md all come from here."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from ktray.errors import KtrayError


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    model: str = Field(min_length=1, description="A hub id, a safetensors folder or a GGUF file.")
    model_name: str | None = Field(
        None,
        min_length=1,
        description="The name that the API reports. Default: the hub id, or the file's name.",
    )
    tokenizer: str | None = Field(
        None, min_length=1, description="A hub id, a folder, a tokenizer.json or a GGUF file. Default: the model's own."
    )
    chat_template: str | None = Field(
        None, min_length=1, description="A Jinja file, or the template itself. Default: the tokenizer's own."
    )
    rope_scaling: str | None = Field(
        None,
        min_length=1,
        description="Overrides the model's: yarn:FACTOR, yarn:FACTOR:TRAINED_LENGTH, none, or JSON as in config.json.",
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where stages run: auto, cpu or cuda.")
    stages: int | None = Field(
        None, ge=1, description="Pipeline stages. Default: one per GPU. More stages than GPUs share them."
    )
    layer_split: str | None = Field(
        None, description="How many layers each stage has, such as '30,31'. Default: in proportion to free GPU memory."
    )
    gpu_expert_layers: str | None = Field(
        None, description="Layers whose routed experts stay on their stage's GPU, such as '3-4,30'."
    )
    experts_from_disk: bool = Field(
        False, description="Leave the experts in the mapped file, so that a model larger than RAM runs, slowly."
    )
    context_length: int | None = Field(
        None,
        ge=2,
        description="The most tokens in a prompt and its answer. Default: the model's limit or the KV pool, "
        "whichever is smaller.",
    )
    kv_tokens: int | None = Field(
        None,
        ge=2,
        description="The KV pool that all requests share, rounded up to pages of 16 tokens. Default: 32768 or "
        "what fits, and at least the context length.",
    )
    chunk_size: int = Field(512, ge=1, le=65536, description="The most tokens in one step.")
    max_batch_size: int = Field(16, ge=1, le=1024, description="The most requests that run at once; others queue.")
    max_tokens: int | None = Field(
        None, ge=1, description="The default and the ceiling of a request's max_tokens. Default: the room left."
    )
    temperature: float | None = Field(None, ge=0, le=1e6, description="For requests that give none. Default: 1.")
    top_p: float | None = Field(None, ge=0, le=1, description="For requests that give none. Default: 1.")
    top_k: int | None = Field(None, ge=0, description="For requests that give none. Default: off.")
    force_think: bool = Field(False, description="Open a think block in chat prompts, unless the template has done so.")
    micro_batches: int | None = Field(
        None,
        ge=1,
        description="Parts that a decode batch is split into, to keep several stages busy. Default: as many as "
        "measured rates predict a gain from.",
    )
    expert_threads: int | None = Field(
        None,
        ge=1,
        description="Expert threads in all. Default: one per physical core, less one core per GPU and one more.",
    )
    numa_nodes: str | None = Field(
        None,
        description="The CPUs of each expert shard, such as '0-15;16-31'. Default: the machine's NUMA nodes.",
    )
    cuda_graphs: bool = Field(True, description="Run decode steps as CUDA graphs. Off is slower, and is for diagnosis.")
    cuda_registration: bool = Field(
        True,
        description="Let the GPU use mailboxes in place. When off, or when the driver refuses, activations are "
        "copied through a pinned buffer.",
    )
    shared_memory: bool = Field(
        True, description="For testing: when off, actors exchange activations by Ray calls, as between nodes."
    )

    @field_validator("numa_nodes")
    @classmethod
    def _check_numa_nodes(cls, text: str | None) -> str | None:
        if text is not None and not all(map(parse_cpu_list, text.split(";"))):
            raise ValueError("every node needs at least one CPU")
        return text

    @property
    def served_name(self) -> str:
        if self.model_name or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)", self.model):
            return self.model_name or self.model
        return self.model.rstrip("/").rpartition("/")[2].removesuffix(".gguf") or self.model


def parse_settings(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(dict(values))
    except ValidationError as error:
        raise KtrayError("; ".join(_explain(problem) for problem in error.errors())) from None


def parse_cpu_list(text: str) -> tuple[int, ...]:
    """Linux's format, such as "0-3,8"."""
    cpus: list[int] = []
    for part in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part)
        if not match:
            raise ValueError(f"{part!r} is not a CPU or a range of CPUs such as 0-15")
        cpus += range(int(match[1]), int(match[2] or match[1]) + 1)
    return tuple(dict.fromkeys(cpus))


def _explain(problem: Mapping[str, Any]) -> str:
    name = str(problem["loc"][0])
    if problem["type"] == "missing":
        return f"the option {name} is required"
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(name, Settings.model_fields, 1)
        return f"there is no option {name!r}" + (f" (did you mean {close[0]}?)" if close else "")
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return f"{name} cannot be {problem['input']!r}: {reason}"
