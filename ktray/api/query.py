"""The one request that every protocol translates to, and the server's defaults for what it leaves open."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ktray.chat.conversation import Chat
from ktray.settings import Settings

Prompt = Chat | str | Sequence[int]

# The switch and the budget that each effort stands for.
EFFORTS: dict[str | None, tuple[bool | None, int | None]] = {
    None: (None, None),
    "none": (False, None),
    "minimal": (True, 256),
    "low": (True, 2048),
    "medium": (True, 8192),
    **dict.fromkeys(("high", "xhigh", "max"), (True, None)),
}


@dataclass(frozen=True)
class Tuning:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


TUNING_NAMES = {field.name for field in fields(Tuning)}


@dataclass(frozen=True)
class Constraint:
    """What the answer must be. A grammar, which is for llguidance, takes the place of the schema's usual one."""

    field: str  # of the request, for errors
    schema: Mapping[str, Any] | None = None
    grammar: str | None = None


@dataclass(frozen=True)
class Query:
    prompts: Sequence[Prompt]
    seed: int
    tuning: Mapping[str, Any] = field(default_factory=dict)  # the fields of `Tuning` that it gives
    penalty_window: int | None = None  # in tokens; None is all of them, and 0 switches the penalties off
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    choices: int = 1  # for each prompt
    max_tokens: int | None = None
    usual_max_tokens: int | None = None  # the protocol's default, if the server has none; None: all the room left
    stops: Sequence[str] = ()
    stop_tokens: Sequence[int] = ()  # besides the model's end tokens
    keeps_stop: bool = False  # the answer includes the stop string or token that ends it
    shows_reasoning: bool = True
    min_tokens: int = 0
    bad_words: Sequence[str] = ()
    allowed_tokens: Sequence[int] = ()
    constraint: Constraint | None = None
    add_bos: bool = True  # to a text prompt, if the model wants one
    ignore_eos: bool = False
    cache_salt: str = ""
    logprobs: int | None = None
    prompt_logprobs: int | None = None


@dataclass(frozen=True)
class Defaults:
    tuning: Tuning = Tuning()
    max_tokens: int | None = None  # these two are also ceilings
    reasoning_budget: int | None = None
    reasoning_effort: str | None = None

    @classmethod
    def of(cls, settings: Settings, model: Mapping[str, Any]) -> "Defaults":
        """`model` has what its own files recommend."""
        tuning = Tuning(**{**model, **settings.model_dump(include=TUNING_NAMES, exclude_none=True)})
        return cls(tuning, settings.max_tokens, settings.reasoning_budget, settings.reasoning_effort)

    def token_limit(self, query: Query, room: int) -> int:
        wanted = (query.max_tokens, self.max_tokens, query.usual_max_tokens, room)
        return min(next(limit for limit in wanted if limit is not None), self.max_tokens or room, room)

    def with_thinking(self, chat: Chat) -> Chat:
        switch, budget = chat.thinking, chat.thinking_budget
        if switch is None and self.reasoning_effort:
            switch, usual_budget = EFFORTS[self.reasoning_effort]
            budget = usual_budget if budget is None else budget
        budgets = [each for each in (budget, self.reasoning_budget) if each is not None]
        return replace(chat, thinking=switch, thinking_budget=min(budgets, default=None))
