"""Request fields that several protocols have, with their limits."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ktray.api.body import Fields
from ktray.api.endpoint import to_json
from ktray.api.errors import ApiError, quoted, warn_once
from ktray.api.query import TUNING_NAMES, Prompt, Query
from ktray.chat.conversation import Tool
from ktray.messages.generation import MOST_LOGPROBS

MAX_SCHEMA_BYTES = 256 << 10
MAX_TOOLS, MAX_TOOL_BYTES = 1024, 4 << 20


def _bounded(schema: dict[str, Any]) -> dict[str, Any]:
    if (size := len(to_json(schema))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema has {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}")
    return schema


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


ANY_OBJECT = {"type": "object"}
Schema = Annotated[dict[str, Any], AfterValidator(_bounded)]
ToolName = Annotated[
    str, Field(max_length=256, pattern=r"^[\w.:/-]+$")
]  # it stands unquoted between a format's markers
Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=64),
    BeforeValidator(_listed, json_schema_input_type=list[str] | str),
]
Alternatives = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
ToolChoice = Literal["auto", "none", "required"] | Tool


class Sampled(Fields):
    temperature: float | None = Field(None, ge=0, le=1_000_000)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int = Field(default_factory=lambda: secrets.randbits(64))
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] = ""

    def query(self, prompts: Sequence[Prompt], **others: Any) -> Query:
        tuning = {name: value for name in TUNING_NAMES if (value := getattr(self, name)) is not None}
        return Query(prompts, self.seed, tuning, ignore_eos=self.ignore_eos, cache_salt=self.cache_salt, **others)


def checked_tools(tools: Sequence[Tool]) -> list[Tool]:
    """Of those with one name, the last counts."""
    size = sum(len(tool.description) + len(to_json(tool.parameters)) for tool in tools)
    if len(tools) > MAX_TOOLS or size > MAX_TOOL_BYTES:
        limits = f"the limits are {MAX_TOOLS:,} and {MAX_TOOL_BYTES:,}"
        raise ApiError(f"there are {len(tools):,} tools of {size:,} bytes, and {limits}", "tools")
    return [*{tool.name: tool for tool in tools}.values()]


def tool_choice(tools: Sequence[Tool], mode: Literal["auto", "none", "required"], name: str | None) -> ToolChoice:
    if name is not None:
        if named := next((tool for tool in tools if tool.name == name), None):
            return named
        raise ApiError(f"tool_choice names {quoted(name)}, which is not among the tools", "tool_choice")
    if mode == "required" and not tools:
        raise ApiError("tool_choice requires a call, but there is no tool that the model can call", "tool_choice")
    return mode


def skip_hosted(kind: str) -> None:
    warn_once(f"tools of type {quoted(kind)} are skipped, since ktray only has those that the client describes")
