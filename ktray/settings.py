"""Every option of the server, once. The command line, the Serve YAML and docs/options.md all come from here."""

import difflib
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from ktray.errors import KtrayError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(:.+)?", re.IGNORECASE)
HUB_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)
TOKEN_COUNTS = (
    "context_length",
    "kv_tokens",
    "chunk_size",
    "max_tokens",
    "reasoning_budget",
)  # which may be written as 32k
ENDPOINT_OPTIONS = ("api_key_file", "cors_origins", "log_requests", "drain_timeout")  # the same for all of its models
_DEFAULT_DISK_BYTES = 64 << 30
_SAMPLING = "For requests that give none. Default: the model's own, else {}."

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class CacheSize(NamedTuple):
    """Bytes on each GPU, or else a share of the experts."""

    bytes: int | None = None
    share: float = 0.0


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    model: str = Field(min_length=1, description="A GGUF file, a model's folder, org/repo or org/repo:QUANT.")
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
    nodes: int | None = Field(
        None, ge=1, le=64, description="The Ray nodes that one replica spans. Default: the fewest that it fits."
    )
    replicas: int = Field(1, ge=1, le=256, description="Copies of the model behind the router.")
    max_replicas: int | None = Field(
        None, ge=1, le=256, description="Add replicas up to this number while requests queue. Default: add none."
    )
    layer_split: str | None = Field(
        None, description="How many layers each stage has, such as '30,31'. Default: in proportion to free GPU memory."
    )
    gpu_expert_layers: str | None = Field(
        None, description="Layers whose routed experts stay on their stage's GPU, such as '3-4,30'."
    )
    gpu_expert_cache: str | None = Field(
        None,
        description="GPU memory for recently used experts: a size for each GPU such as 8GiB, a share of the experts "
        "such as 25%, or 0 for none. Default: what the plan leaves free.",
    )
    expert_streaming: bool = Field(
        True,
        description="Let GPUs read experts from host memory where measured rates predict a gain. Off is slower, and "
        "is for diagnosis.",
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
    kv_dtype: Literal["float16", "fp8"] = Field(
        "float16", description="How KV is stored: float16, or fp8, which takes little over half of the memory."
    )
    prefix_cache: bool = Field(True, description="Keep the KV of earlier requests, and reuse it for the same prefix.")
    cache_ram: str | None = Field(
        None,
        description="Host memory for the prefix cache, such as 32GiB, or 0 for none. Default: four KV pools, or a "
        "quarter of the free memory that the plan leaves if that is less.",
    )
    cache_dir: str | None = Field(
        None,
        min_length=1,
        description="A folder that keeps the prefix cache across restarts. Default: none, or with --cache-disk, "
        "~/.cache/ktray/prefixes.",
    )
    cache_disk: str | None = Field(
        None, description="The most that this folder may hold, such as 200GiB, or 0 to leave it alone. Default: 64GiB."
    )
    chunk_size: int | None = Field(
        None,
        ge=1,
        le=65536,
        description="The most tokens in one step. Default: 512, or with a GPU up to 4096, as its memory allows.",
    )
    max_stall: float = Field(
        0.5, gt=0, le=3600, description="The seconds for which others' prompts may hold up a running stream."
    )
    max_batch_size: int = Field(16, ge=1, le=1024, description="The most requests that run at once; others queue.")
    max_queue: int = Field(256, ge=0, description="The most requests that wait beyond those. Others get a 429.")
    max_tokens: int | None = Field(
        None, ge=1, description="The default and the ceiling of a request's max_tokens. Default: the room left."
    )
    temperature: float | None = Field(None, ge=0, le=1e6, description=_SAMPLING.format(1))
    top_p: float | None = Field(None, ge=0, le=1, description=_SAMPLING.format(1))
    top_k: int | None = Field(None, ge=0, description=_SAMPLING.format("off"))
    min_p: float | None = Field(None, ge=0, le=1, description=_SAMPLING.format(0))
    repetition_penalty: float | None = Field(None, ge=0.01, le=100, description=_SAMPLING.format(1))
    presence_penalty: float | None = Field(None, ge=-2, le=2, description="For requests that give none. Default: 0.")
    frequency_penalty: float | None = Field(None, ge=-2, le=2, description="For requests that give none. Default: 0.")
    reasoning_effort: Effort | None = Field(
        None,
        description="For requests that say nothing of reasoning: none, minimal, low, medium or high. Default: as the "
        "template has it.",
    )
    reasoning_budget: int | None = Field(
        None, ge=0, description="The default and the ceiling of a request's tokens of reasoning. Default: no limit."
    )
    force_think: bool = Field(False, description="Open a think block in chat prompts, unless the template has done so.")
    api_key_file: str | None = Field(
        None,
        min_length=1,
        description="A file with the key that clients must send, or with a line `NAME: KEY` for each client. Default: "
        "KTRAY_API_KEY, or none.",
    )
    cors_origins: str | None = Field(
        None,
        description="The origins whose pages may call the API, such as 'https://a.example,https://b.example', or *.",
    )
    log_requests: bool = Field(True, description="Log one line for each request, with its id and without its text.")
    cluster_wait: float = Field(
        180,
        ge=0,
        le=86400,
        description="The seconds that a replica waits for nodes or resources; at most 30 if ktray started Ray.",
    )
    hang_timeout: float = Field(
        10, ge=2, le=3600, description="The seconds of silence after which an actor is replaced."
    )
    step_timeout: float = Field(600, ge=1, le=86400, description="The seconds after which a step counts as hung.")
    max_restarts: int = Field(
        8, ge=0, description="Recoveries in a row, with no request finished between, before a replica gives up."
    )
    drain_timeout: float = Field(
        120, ge=0, le=86400, description="The seconds that running requests get to finish at a shutdown or redeploy."
    )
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
        description="The NUMA nodes to use, such as 0,1, or the CPUs of each expert shard, such as '0-15;16-31'. "
        "Default: all nodes.",
    )
    cuda_graphs: bool = Field(True, description="Run decode steps as CUDA graphs. Off is slower, and is for diagnosis.")
    cuda_registration: bool = Field(
        True,
        description="Let the GPU read mailboxes and experts in place. When off, or when the driver refuses, they are "
        "copied through pinned buffers.",
    )
    shared_memory: bool = Field(
        True, description="For testing: when off, actors exchange activations by Ray calls, as between nodes."
    )

    @field_validator(*TOKEN_COUNTS, mode="before")
    @classmethod
    def _read_thousands(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("it must be a number of tokens")
        match = re.fullmatch(r"\s*(\d{1,9})\s*[kK]\s*", str(value))
        return int(match[1]) * 1024 if match else value

    @field_validator("layer_split", "gpu_expert_layers", "rope_scaling", "device", "cors_origins", mode="before")
    @classmethod
    def _as_text(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML invites lists and mappings where the command line has text."""
        if info.field_name == "rope_scaling":
            return json.dumps(value, default=str) if isinstance(value, dict) else value
        return (
            ",".join(map(str, value)) if isinstance(value, list) else str(value).lower() if value is not None else None
        )

    @field_validator("numa_nodes", "layer_split", "gpu_expert_layers")
    @classmethod
    def _check_lists(cls, text: str | None, info: ValidationInfo) -> str | None:
        if text is None:
            return None
        if info.field_name == "gpu_expert_layers":
            parse_ranges(text, "layer")
        elif info.field_name == "layer_split":
            if (stages := info.data.get("stages")) not in (None, len(parse_counts(text))):
                raise ValueError(f"it must have one number for each of the {stages} stages")
        elif not all(map(parse_cpu_list, text.split(";"))):
            raise ValueError("every node needs at least one CPU")
        return text

    @field_validator("max_replicas")
    @classmethod
    def _check_max_replicas(cls, most: int | None, info: ValidationInfo) -> int | None:
        if most is not None and most < (least := info.data.get("replicas", 1)):
            raise ValueError(f"it must be at least replicas, which is {least}")
        return most

    @field_validator("gpu_expert_cache")
    @classmethod
    def _check_cache(cls, text: str | None) -> str | None:
        if text is not None:
            _parse_cache(text)
        return text

    @field_validator("cache_ram", "cache_disk")
    @classmethod
    def _check_size(cls, text: str | None) -> str | None:
        _optional_size(text)
        return text

    @field_validator("cors_origins")
    @classmethod
    def _check_origins(cls, text: str | None) -> str | None:
        if not all(re.fullmatch(r"\*|[\w+.-]+://[^/\s*]+", origin) for origin in _origins(text)):
            raise ValueError("an origin is a scheme, a host and perhaps a port, such as http://localhost:3000")
        return text

    @property
    def allowed_origins(self) -> list[str]:
        return _origins(self.cors_origins)

    @property
    def cache_ram_bytes(self) -> int | None:
        return _optional_size(self.cache_ram) if self.prefix_cache else 0

    @property
    def cache_disk_bytes(self) -> int:
        """0 if there is no disk tier."""
        size = _optional_size(self.cache_disk) if self.prefix_cache else 0
        return _DEFAULT_DISK_BYTES * bool(self.cache_dir) if size is None else size

    @property
    def cache_size(self) -> CacheSize | None:
        return None if self.gpu_expert_cache is None else _parse_cache(self.gpu_expert_cache)

    @property
    def stage_count(self) -> int | None:
        return len(parse_counts(self.layer_split)) if self.layer_split else self.stages

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def served_name(self) -> str:
        if self.model_name or HUB_ID.fullmatch(self.model) or HUB_HOST.match(self.model):
            return self.model_name or self.model
        return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", self.model.rstrip("/").rpartition("/")[2]) or self.model


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Keys may be spelt as on the command line, and null means the default."""
    given = _respelt(values)
    if "api_key" in given:
        raise KtrayError("api_key cannot be among the args, which Serve logs; use api_key_file, or KTRAY_API_KEY")
    try:
        return Settings.model_validate(
            {k: v for k, v in given.items() if v is not None or k not in Settings.model_fields}
        )
    except ValidationError as error:
        raise KtrayError(explain_problems(error, "option", [*Settings.model_fields])) from None


def parse_models(values: Mapping[str, Any]) -> list[Settings]:
    """The options of one model, or a list of those under `models`, for which the other keys are defaults."""
    shared = _respelt(values)
    if (listed := shared.pop("models", None)) is None:
        return [parse_settings(shared)]
    if not (isinstance(listed, list) and listed and all(isinstance(each, Mapping) for each in listed)):
        raise KtrayError("models must be a list with the options of each model, such as [{model: org/repo}]")
    if "model" in shared:
        raise KtrayError("give either model or models")
    models = []
    for number, own in enumerate(map(_respelt, listed), 1):
        try:
            if misplaced := [name for name in ENDPOINT_OPTIONS if name in own]:
                raise KtrayError(f"{misplaced[0]} holds for the whole endpoint, so give it beside models")
            models.append(parse_settings(shared | own))
        except KtrayError as error:
            raise KtrayError(f"entry {number} of models: {error}") from None
    check_names(models)
    return models


def check_names(models: Sequence[Settings]) -> None:
    names = [settings.served_name for settings in models]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise KtrayError(f"two models are named {repeated[0]!r}; give each its own model_name")


def _respelt(values: Mapping[str, Any]) -> dict[str, Any]:
    given = {str(key).lstrip("-").replace("-", "_"): value for key, value in values.items()}
    if len(given) < len(values):
        raise KtrayError("an option is given twice, in two spellings")
    return given


def as_options(changes: Mapping[str, Any]) -> list[str]:
    """For a message. None means that the option is to be left out."""
    names = {f"--{name.replace('_', '-')}": value for name, value in changes.items()}
    return [f"no {name}" if v is None else name if v is True else f"{name} {v}" for name, v in names.items()]


def parse_size(text: Any) -> int:
    """Memory is sold in binary units, so GB means GiB."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([MGT])(?:I?B)?", str(text).strip().upper())
    if not match:
        raise ValueError("it must be a size with a unit, such as 24 GiB")
    return int(float(match[1]) * 1024 ** (2 + "MGT".index(match[2])))


def _origins(text: str | None) -> list[str]:
    return [origin.strip().rstrip("/") for origin in text.split(",")] if text else []


def _optional_size(text: str | None) -> int | None:
    return None if text is None else 0 if text.strip() == "0" else parse_size(text)


def _parse_cache(text: str) -> CacheSize:
    if (match := re.fullmatch(r"\s*(?:0|(\d{1,3}(?:\.\d+)?)\s*%)\s*", text)) and float(match[1] or 0) <= 100:
        return CacheSize(share=float(match[1] or 0) / 100)
    try:
        return CacheSize(bytes=parse_size(text))
    except ValueError:
        raise ValueError("it must be a size such as 8GiB, a share up to 100%, or 0") from None


def parse_counts(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*[1-9]\d{0,4}\s*(,\s*[1-9]\d{0,4}\s*)*", text):
        raise ValueError("it must be positive numbers with commas between them, such as 30,31")
    return tuple(map(int, text.split(",")))


def parse_cpu_list(text: str) -> tuple[int, ...]:
    return parse_ranges(text, "CPU")


def parse_ranges(text: str, noun: str) -> tuple[int, ...]:
    """Linux's format for lists of CPUs, such as "0-3,8"."""
    numbers: list[int] = []
    for part in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{part!r} is not a {noun} or a range of {noun}s such as 0-15")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return tuple(dict.fromkeys(numbers))


def format_ranges(numbers: Iterable[int]) -> str:
    groups = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def explain_problems(error: ValidationError, noun: str, known: Sequence[str]) -> str:
    return "; ".join(_explain(problem, noun, known) for problem in error.errors())


def _explain(problem: Mapping[str, Any], noun: str, known: Sequence[str]) -> str:
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"the {noun} {name} is required"
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(str(problem["loc"][-1]).lower(), known, 1)
        return f"there is no {noun} {name!r}" + (f" (did you mean {close[0]}?)" if close else "")
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return f"{name} cannot be {problem['input']!r}: {reason}"
