"""What a client sends to Anthropic's messages: blocks, and tools that may come and go within a conversation."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ktray.api.body import Fields, ModelRequest
from ktray.api.constraints import Format, Schema
from ktray.api.endpoint import to_json
from ktray.api.fields import Sampled, Stops, ToolName, checked_tools, skip_hosted, tool_choice
from ktray.api.query import Constraint
from ktray.api.routes import Json
from ktray.api.transcript import MAX_MESSAGES, Piece, Transcript, as_parts, is_unfinished, text_of
from ktray.chat.conversation import Chat, Tool, ToolCall
from ktray.settings import Effort

_TOOL_CHANGES = ("tool_addition", "tool_removal")


class _Tool(Fields):
    type: str = "custom"
    name: ToolName | None = None
    description: str = ""
    input_schema: Schema | None = None
    input_examples: list[Json] = Field([], fail_fast=True)
    defer_loading: bool = False

    def described(self) -> Tool | None:
        """Nothing for a hosted tool."""
        if not self.name or (self.type != "custom" and self.input_schema is None):
            skip_hosted(self.type)
            return None
        examples = "".join(f"\nExample input: {to_json(example)}" for example in self.input_examples)
        return Tool(self.name, self.description + examples, self.input_schema or {})


class _ChangedTool(Fields):
    """A reference by name, or a definition."""

    name: str = ""
    definition: _Tool | None = None


class _Block(Piece):
    """The fields of every type that has a meaning here."""

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field({})
    tool_use_id: str = ""
    tool_name: str | None = None  # of a reference to a tool
    tool_references: "_Blocks" = Field([])  # that a search for tools found
    tool: _ChangedTool | None = None
    content: "_Blocks" = Field([])
    source: Any = None

    @property
    def words(self) -> str | None:
        match self.source:
            case {"type": "text", "data": str(document)}:
                return document
        return text_of(self.content) if self.content else self.tool_name or super().words


def _as_blocks(value: Any) -> Any:
    """The result of one of Anthropic's own tools may be a single block."""
    return [value] if isinstance(value, dict) else as_parts(value)


_Blocks = Annotated[
    list[_Block], Field(fail_fast=True), BeforeValidator(_as_blocks, json_schema_input_type=list[Piece] | str)
]


class _OutputConfig(Fields):
    effort: Effort | None = None
    format: Format = Format()


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: _Blocks = Field([])
    # These two are a system message's.
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _OutputConfig = _OutputConfig()


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class MessagesRequest(Sampled, ModelRequest):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: _Blocks = Field([])
    tools: list[_Tool] = Field([], fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    output_config: _OutputConfig = _OutputConfig()
    output_format: Format = Format()  # the earlier name of that format
    stop_sequences: Stops = Field([])
    stream: bool = False

    def chat(self) -> Chat:
        transcript, tools, choice = Transcript(), self._tools(), self.tool_choice
        last_turn = max((index for index, message in enumerate(self.messages) if message.role == "user"), default=0)
        transcript.add("system", self.system)
        for index, message in enumerate(self.messages):
            if message.clear_at == "never" or index >= last_turn:
                _add(transcript, message, f"messages[{index}].content")
        messages = transcript.messages()
        efforts = [*(message.output_config.effort for message in reversed(self.messages)), self.output_config.effort]
        return Chat(
            messages,
            tools,
            tool_choice(tools, "required" if choice.type in ("any", "tool") else choice.type, choice.name),
            not choice.disable_parallel_tool_use,
            None,
            *self.switch_and_budget(next(filter(None, efforts), None)),
            continues=is_unfinished(messages),
            template_variables=self.chat_template_kwargs,
        )

    def output_constraint(self) -> Constraint | None:
        own = {"output_config.format": self.output_config.format.wanted, "output_format": self.output_format.wanted}
        return self.constraint(**own)

    def _tools(self) -> list[Tool]:
        """Those that the model sees now. A deferred one joins the others when the conversation names it."""
        # Anthropic's own search for tools is skipped like any hosted tool, so nothing would ever find the deferred.
        shows_all = any(tool.type.startswith("tool_search_tool") for tool in self.tools)
        known = {tool.name: tool for tool in self.tools}
        shown = {tool.name: tool for tool in self.tools if shows_all or not tool.defer_loading}
        for block in _nested(block for message in self.messages for block in message.content):
            name = block.name if block.type == "tool_use" else block.tool_name
            if block.type in _TOOL_CHANGES and block.tool:
                name = block.tool.definition.name if block.tool.definition else block.tool.name
                known |= {name: block.tool.definition} if block.tool.definition else {}
            if block.type == "tool_removal":
                shown.pop(name, None)
            elif name and name in known:
                shown[name] = known[name]
        if (chosen := self.tool_choice.name) and chosen in known:
            shown[chosen] = known[chosen]
        return checked_tools([*filter(None, (tool.described() for tool in shown.values()))])


def _nested(blocks: Iterable[_Block]) -> Iterator[_Block]:
    for block in blocks:
        yield block
        yield from _nested(block.content + block.tool_references)


def _add(transcript: Transcript, message: _Message, param: str) -> None:
    blocks = [block for block in message.content if block.type not in _TOOL_CHANGES]
    if message.role == "assistant":
        transcript.add_to_answer(
            "".join(block.text or "" for block in blocks),
            "".join(block.thinking for block in blocks),
            [ToolCall(block.id, block.name, to_json(block.input)) for block in blocks if block.type == "tool_use"],
        )
        return
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        transcript.add("tool", result.content, tool_call_id=result.tool_use_id)
    if len(results) < len(blocks) or not message.content:
        transcript.add(message.role, [block for block in blocks if block.type != "tool_result"], param)
