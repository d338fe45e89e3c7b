"""Request fields that several protocols have, with their limits."""

import secrets
import sys
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ktray.api.constraints import Constrained
from ktray.api.endpoint import to_json
from ktray.api.errors import ApiError, quoted, warn_once
from ktray.api.query import TUNING_NAMES, Constraint, Prompt, Query
from ktray.api.reasoning import Reasoned
from ktray.api.unbuilt import refuse_unbuilt
from ktray.chat.conversation import Tool
from ktray.messages.generation import MOST_LOGPROBS

MAX_TOOLS, MAX_TOOL_BYTES = 1024, 4 << 20
_USUAL_REPEAT_WINDOW = 64  # of llama.cpp and Ollama, whose field `repeat_penalty` is


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _by_token(value: Any) -> Any:
    """llama.cpp also takes pairs, and false for a token that must not come."""
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = {str(token): bias for token, bias in value}
    return {token: -100 if bias is False else bias for token, bias in value.items()} if type(value) is dict else value


ToolName = Annotated[
    str, Field(max_length=256, pattern=r"^[\w.:/-]+$")
]  # it stands unquoted between a format's markers
_Phrase = Annotated[str, Field(max_length=256)]
Stops = Annotated[list[_Phrase], Field(max_length=64), BeforeValidator(_listed, json_schema_input_type=list[str] | str)]
_Biases = Annotated[
    dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=4096),
    BeforeValidator(_by_token),
]
Alternatives = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
ToolChoice = Literal["auto", "none", "required"] | Tool


class Sampled(Constrained, Reasoned):
    """The fields that every protocol takes."""

    temperature: float | None = Field(None, ge=0, le=1_000_000)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_last_n: int | None = Field(None, ge=-1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: _Biases = Field({})
    bad_words: list[_Phrase] = Field([], max_length=256, fail_fast=True)
    allowed_token_ids: list[int] = Field([], max_length=16_384, fail_fast=True)
    seed: int = -1
    max_tokens: int | None = Field(None, ge=-1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    max_new_tokens: int | None = Field(None, ge=-1)
    n_predict: int | None = Field(None, ge=-2)
    min_tokens: int = Field(0, ge=0)
    min_new_tokens: int = Field(0, ge=0)
    stop: Stops = Field([])
    stop_token_ids: list[int] = Field([], max_length=256, fail_fast=True)
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unbuilt(cls, value: Any) -> Any:
        if isinstance(value, dict):
            refuse_unbuilt(value, cls.model_fields)
        return value

    def query(
        self,
        prompts: Sequence[Prompt],
        constraint: Constraint | None,
        max_tokens: int | None = None,
        stops: Sequence[str] = (),
        **others: Any,
    ) -> Query:
        """`max_tokens` and `stops` are from the protocol's own fields, and `others` are further ones of `Query`."""
        tuning = {name: value for name in TUNING_NAMES if (value := getattr(self, name)) is not None}
        window = self.repeat_last_n
        if self.repetition_penalty is not None:
            window = window or None  # Clients that send this field, such as SillyTavern, mean all tokens by 0.
        elif self.repeat_penalty is not None:
            tuning["repetition_penalty"] = self.repeat_penalty
            window = _USUAL_REPEAT_WINDOW if window is None else window
        return Query(
            prompts,
            secrets.randbits(64) if self.seed == -1 else self.seed,
            tuning,
            penalty_window=None if window == -1 else window,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            max_tokens=self._token_limit(max_tokens),
            stops=[*stops, *self.stop],
            stop_tokens=self.stop_token_ids,
            keeps_stop=self.include_stop_str_in_output or self.no_stop_trim,
            shows_reasoning=self.shows_reasoning,
            min_tokens=self._fewest_tokens,
            bad_words=[word.strip() or word for word in self.bad_words if word],
            allowed_tokens=self.allowed_token_ids,
            constraint=constraint,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            **others,
        )

    @property
    def _fewest_tokens(self) -> int:
        return max(self.min_tokens, self.min_new_tokens)

    def _token_limit(self, own: int | None) -> int | None:
        """The first that is a limit counts. A negative one asks for all the room, whatever the protocol's default."""
        fields = (own, self.n_predict, self.max_completion_tokens, self.max_tokens, self.max_new_tokens)
        given = [limit for limit in fields if limit is not None]
        limit = next((limit for limit in given if limit >= 0), sys.maxsize if given else None)
        if limit is not None and self._fewest_tokens > limit:
            raise ApiError(f"min_tokens is {self._fewest_tokens}, but the answer may have only {limit}", "min_tokens")
        return limit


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
