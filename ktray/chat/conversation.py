"""A conversation and the parts of its answer, whichever protocol and model they are for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)  # a JSON schema


@dataclass(frozen=True)
class ToolCall:
    id: str  # some protocols have none
    name: str
    arguments: str  # a JSON object, unless the call was damaged or cut short


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""  # that a tool's result answers
    name: str = ""


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_calls: bool = True
    schema: Mapping[str, Any] | None = None  # of the answer, which is then JSON
    thinking: bool | None = None  # None leaves it to the template
    thinking_budget: int | None = None  # in tokens
    continues: bool = False  # the last message is the assistant's, and the answer goes on from its content
    template_variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of the JSON object of the call that started last."""

    text: str


# None has an empty text. Thoughts come first, and a call's arguments follow its start with nothing in between.
Part = Thought | Content | CallStart | CallArguments
