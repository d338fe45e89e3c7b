"""A conversation made ready for the engine, with what is needed to read its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ktray.chat.conversation import Chat, Tool

# Where an answer begins. A continued message puts it in the midst of reasoning or of content.
Start = Literal["turn", "reasoning", "amid_reasoning", "after_reasoning", "content"]


@dataclass(frozen=True)
class ChatPrompt:
    tokens: Sequence[int]
    grammar: str | None = None  # for llguidance, of what follows any reasoning
    start: Start = "turn"
    tools: Sequence[Tool] = ()  # that the answer may call
    parallel_calls: bool = True
    is_json: bool = False  # unless it calls a tool
    continued_text: str = ""  # the content of the message that the answer continues

    @property
    def in_reasoning(self) -> bool:
        return self.start in ("reasoning", "amid_reasoning")


def offered_tools(chat: Chat) -> Sequence[Tool]:
    """Those that the prompt shows and the answer is searched for."""
    match chat.tool_choice:
        case "none":  # a model that sees tools and is denied their syntax writes a garbled call, not an answer
            return ()
        case Tool() as chosen if all(tool.name != chosen.name for tool in chat.tools):
            return (*chat.tools, chosen)
    return chat.tools
