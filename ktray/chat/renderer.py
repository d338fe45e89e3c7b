"""A conversation as the text of a prompt."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ktray.chat.abilities import probe_abilities
from ktray.chat.calls.call_format import declaration
from ktray.chat.conversation import Chat, Message
from ktray.chat.errors import TextError
from ktray.chat.formats import detect_format
from ktray.chat.prompt import Start, offered_tools
from ktray.chat.template import ChatTemplate
from ktray.chat.thinking import CLOSE, OPEN, Thinking, ends_closed, ends_open, without_empty_block
from ktray.chat.turns import as_turns


class Renderer:
    def __init__(self, source: str, named_tokens: Mapping[str, str], force_think: bool) -> None:
        self.call_format = detect_format(source)
        self._template = ChatTemplate(source, {**named_tokens, **self.call_format.variables})
        self._abilities = probe_abilities(self._template, self.call_format)
        self.thinking = Thinking(self._template, force_think)

    def render(self, chat: Chat, steered: bool) -> tuple[str, Start]:
        messages = chat.messages
        if chat.continues:
            if not messages or messages[-1].role != "assistant":
                raise TextError("only a last message of the assistant's can be continued", "messages")
            if messages[-1].content:
                return self._continued(chat)
            messages = messages[:-1]
        text = self.thinking.settle(self._text(chat, messages, add_generation_prompt=True), chat, steered)
        return text, "reasoning" if ends_open(text) else "after_reasoning" if ends_closed(text) else "turn"

    def _continued(self, chat: Chat) -> tuple[str, Start]:
        """The content goes in afterwards, since templates trim it and cut reasoning out of it."""
        *earlier, last = chat.messages
        placeholder = uuid.uuid4().hex
        messages = [*earlier, replace(last, content=placeholder, tool_calls=())]
        before, found, _ = self._text(chat, messages, add_generation_prompt=False).partition(placeholder)
        if not found:
            raise TextError("the chat template does not show the message that is to be continued", "messages")
        content = last.content
        if content.lstrip().startswith(OPEN):
            before = without_empty_block(before)
            if CLOSE not in content:
                return before + content, "reasoning" if ends_open(content) else "amid_reasoning"
        return before + content, "after_reasoning" if ends_closed(content) else "content"

    def _text(self, chat: Chat, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        tools = offered_tools(chat)
        turns = as_turns(messages, tools, self.call_format, self._abilities)
        declared = [declaration(tool) for tool in tools] if self._abilities.tools else []
        return self._template.render(turns, declared, self.thinking.variables(chat), add_generation_prompt)
