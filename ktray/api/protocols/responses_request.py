"""What a client sends to OpenAI's responses: items, and tools of several kinds."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ktray.api.body import Fields, ModelRequest
from ktray.api.constraints import Format, Schema
from ktray.api.endpoint import to_json
from ktray.api.errors import ApiError, quoted, unsupported, warn_once
from ktray.api.fields import Alternatives, Sampled, ToolName, checked_tools, skip_hosted, tool_choice
from ktray.api.protocols.chat import as_choice
from ktray.api.routes import Json
from ktray.api.transcript import MAX_MESSAGES, Piece, Pieces, Transcript, Verbosity, as_parts, text_of
from ktray.api.unbuilt import STATELESS
from ktray.chat.conversation import Chat, Tool, ToolCall

_ITEM_TYPES = {
    *("message", "agent_message", "reasoning", "additional_tools", "tool_search_output"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
}
_CIPHERTEXT = re.compile(r"gAAAAA[\w=-]+")  # a Fernet token, which only OpenAI could read
# Models know only functions, so a custom tool becomes one with a single argument.
_FREEFORM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class Offered:
    """A tool as the client knows it, and as the model does."""

    name: str
    namespace: str
    is_custom: bool
    tool: Tool


def _flat_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class _Grammar(Fields):
    syntax: str = ""
    definition: str = ""


class _Tool(Fields):
    type: str
    name: ToolName | None = None
    description: str = ""
    parameters: Schema = Field({})
    format: _Grammar = _Grammar()
    tools: "list[_Tool]" = Field([], fail_fast=True)  # of a namespace

    def offered(self, namespace: str = "") -> Iterator[Offered]:
        if self.type not in ("function", "custom", "namespace"):
            skip_hosted(self.type)
        elif self.name is None:
            raise ApiError(f"a tool of type {self.type} needs a name", "tools")
        elif self.type == "namespace":
            for member in self.tools:
                yield from member.offered(self.name)
        else:
            is_custom, name = self.type == "custom", _flat_name(namespace, self.name)
            tool = (
                Tool(name, self._freeform_description(), _FREEFORM)
                if is_custom
                else Tool(name, self.description, self.parameters)
            )
            yield Offered(self.name, namespace, is_custom, tool)

    def _freeform_description(self) -> str:
        syntax, definition = self.format.syntax, self.format.definition
        grammar = f" It must follow this {syntax} grammar:\n{definition}" if definition else ""
        return f"{self.description}\n\nPass the tool's whole raw text as the argument `input`.{grammar}".lstrip()


class _Part(Piece):
    encrypted_content: str | None = None

    @property
    def words(self) -> str | None:
        """Codex puts an agent's task under this name, but with any other server than OpenAI's it is plain text."""
        if self.encrypted_content is None or _CIPHERTEXT.fullmatch(self.encrypted_content):
            return super().words
        return self.encrypted_content


class _Item(Fields):
    """The fields of every type that has a meaning here."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    author: str = ""  # of a message between agents
    content: Annotated[
        list[_Part], Field(fail_fast=True), BeforeValidator(as_parts, json_schema_input_type=list[_Part] | str)
    ] = Field([])
    summary: Pieces = Field([])
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = None
    input: str = ""
    output: Pieces = Field([])
    tools: list[_Tool] = Field([], fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _only_known_fields(cls, value: Any) -> Any:
        """Those of hosted tools use the same names for other things."""
        is_other = isinstance(value, dict) and isinstance(kind := value.get("type"), str) and kind not in _ITEM_TYPES
        return {"type": kind} if is_other else value

    def add_to(self, transcript: Transcript, param: str) -> None:
        match self.type:
            case "message" if self.role == "assistant":
                transcript.add_to_answer(text_of(self.content))
            case "message":
                transcript.add(self.role, self.content, param)
            case "agent_message":
                heading = [Piece(text=f"Message from {self.author}:")] if self.author else []
                transcript.add("user", [*heading, *self.content], param)
            case "reasoning":
                transcript.add_to_answer(reasoning=text_of(self.content or self.summary))
            case "function_call" | "custom_tool_call":
                given = {"input": self.input} if self.type == "custom_tool_call" else self.arguments or {}
                arguments = given if isinstance(given, str) else to_json(given)
                transcript.add_to_answer(
                    calls=[ToolCall(self.call_id, _flat_name(self.namespace, self.name), arguments)]
                )
            case "function_call_output" | "custom_tool_call_output":
                transcript.add("tool", self.output, tool_call_id=self.call_id)
            case "item_reference":
                raise unsupported("item_reference", STATELESS)
            case "compaction_trigger":
                raise unsupported("compaction_trigger", "ask for a summary in a message")
            case _ if not self.tools:
                warn_once(f"input items of type {quoted(self.type)} are skipped")


def _as_items(value: Any) -> Any:
    return [{"content": value}] if isinstance(value, str) else value


class _Named(Fields):
    type: str
    name: str | None = None
    namespace: str = ""

    @property
    def flat_name(self) -> str | None:
        return self.name and _flat_name(self.namespace, self.name)


class _ToolChoice(_Named):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Named] = Field([], fail_fast=True)


class _Text(Fields):
    format: Format = Format()
    verbosity: Verbosity = "medium"


class ResponsesRequest(Sampled, ModelRequest):
    input: Annotated[
        list[_Item],
        Field(max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=list[_Item] | str),
    ]
    instructions: str = ""
    tools: list[_Tool] = Field([], fail_fast=True)
    tool_choice: Annotated[
        _ToolChoice,
        BeforeValidator(as_choice, json_schema_input_type=_ToolChoice | Literal["auto", "none", "required"]),
    ] = _ToolChoice(type="auto", tools=[])
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    max_output_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    metadata: dict[str, str] = Field({})
    include: list[str] = Field([], fail_fast=True)
    top_logprobs: Alternatives = 0
    prompt: Any = None  # a stored template

    @property
    def logprobs(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or "message.output_text.logprobs" in self.include else None

    def offered(self) -> dict[str, Offered]:
        """By the name that the model sees. Items may bring further tools."""
        tools: Sequence[_Tool] = [*self.tools, *(tool for item in self.input for tool in item.tools)]
        return {each.tool.name: each for tool in tools for each in tool.offered()}

    def chat(self, offered: dict[str, Offered]) -> Chat:
        if self.prompt:
            raise unsupported("prompt", STATELESS)
        transcript, choice = Transcript(), self.tool_choice
        transcript.add("system", [Piece(text=self.instructions)])
        for index, item in enumerate(self.input):
            item.add_to(transcript, f"input[{index}].content")
        tools = checked_tools([each.tool for each in offered.values()])
        mode: Literal["auto", "none", "required"]
        if choice.type == "allowed_tools":
            names = {each.flat_name for each in choice.tools}
            tools, mode = [tool for tool in tools if tool.name in names], choice.mode
        else:
            mode = "required" if choice.type in ("function", "custom") else choice.type
        return Chat(
            transcript.messages(self.text.verbosity),
            tools,
            tool_choice(tools, mode, choice.flat_name),
            self.parallel_tool_calls,
            None,
            *self.switch_and_budget(self.reasoning.effort),
            template_variables=self.chat_template_kwargs,
        )

    def settings(self) -> Json:
        """What a response repeats of its request. Tools are left out, as every heartbeat would carry them."""
        choice = self.tool_choice
        mode = choice.mode if choice.type == "allowed_tools" else choice.type
        return {
            "tools": [],
            "tool_choice": {"type": choice.type, "name": choice.name} if choice.name else mode,
            **self.model_dump(include={"parallel_tool_calls", "temperature", "top_p", "max_output_tokens", "metadata"}),
        }
