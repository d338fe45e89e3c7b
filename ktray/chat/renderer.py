"""A conversation as the text of a prompt, with its reserved tokens marked."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ktray.chat.abilities import probe_abilities
from ktray.chat.calls.call_format import declaration
from ktray.chat.conversation import Chat, Message
from ktray.chat.errors import TextError
from ktray.chat.formats import detect_format
from ktray.chat.prompt import Start, offered_tools
from ktray.chat.reserved_tokens import without_surrogates
from ktray.chat.template import ChatTemplate
from ktray.chat.thinking import THINK_TAGS, Thinking
from ktray.chat.tokenizer import Tokenizer
from ktray.chat.turns import as_turns


class Renderer:
    def __init__(self, source: str, named_tokens: Mapping[str, str], tokenizer: Tokenizer, force_think: bool) -> None:
        self.call_format = detect_format(source)
        self._template = ChatTemplate(source, {**named_tokens, **self.call_format.variables}, tokenizer)
        self.reserved = self._template.reserved
        self._abilities = probe_abilities(self._template, self.call_format)
        self.thinking = Thinking(self._template, force_think)
        hidden = {token.content for token in tokenizer.added_tokens.values() if token.special}
        self._shown_markers = set(self.call_format.markers) - hidden

    def render(self, chat: Chat, steered: bool) -> tuple[str, Start]:
        chat = self._with_marks(chat)
        messages, thinking = chat.messages, self.thinking
        if chat.continues:
            if not messages or messages[-1].role != "assistant":
                raise TextError("only a last message of the assistant's can be continued", "messages")
            if messages[-1].content:
                return self._continued(chat)
            messages = messages[:-1]
        text = thinking.settle(self._text(chat, messages, add_generation_prompt=True), chat, steered)
        if thinking.ends_open(text):
            return text, "reasoning"
        return text, "after_reasoning" if thinking.ends_closed(text) else "turn"

    def _with_marks(self, chat: Chat) -> Chat:
        """The tags that an answer shows as text become tokens again when it is sent back. No other text has marks."""
        try:
            chat = without_surrogates(chat)
        except RecursionError:
            raise TextError("the tools or the template's variables are nested too deeply", "messages") from None
        mark, markers = self.reserved.mark, self._shown_markers
        messages = [
            replace(each, content=mark(each.content, {*markers, *THINK_TAGS}), reasoning=mark(each.reasoning, markers))
            if each.role == "assistant"
            else each
            for each in chat.messages
        ]
        return replace(chat, messages=messages)

    def _continued(self, chat: Chat) -> tuple[str, Start]:
        """The content goes in afterwards, since templates trim it and cut reasoning out of it."""
        *earlier, last = chat.messages
        placeholder = uuid.uuid4().hex
        messages = [*earlier, replace(last, content=placeholder, tool_calls=())]
        before, found, _ = self._text(chat, messages, add_generation_prompt=False).partition(placeholder)
        if not found:
            raise TextError("the chat template does not show the message that is to be continued", "messages")
        content, thinking = last.content, self.thinking
        if content.lstrip().startswith(thinking.open):
            before = thinking.without_empty_block(before)
            if thinking.close not in content:
                return before + content, "reasoning" if thinking.ends_open(content) else "amid_reasoning"
        return before + content, "after_reasoning" if thinking.ends_closed(content) else "content"

    def _text(self, chat: Chat, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        tools = offered_tools(chat)
        turns = as_turns(messages, tools, self.call_format, self._abilities, self.reserved.mark)
        declared = [declaration(tool) for tool in tools] if self._abilities.tools else []
        return self._template.render(turns, declared, self.thinking.variables(chat), add_generation_prompt)
