"""Chat templates, run in the Jinja sandbox of `transformers`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jinja2 import TemplateSyntaxError

from ktray.chat.errors import TextError
from ktray.errors import ModelError

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        # Imported here because it takes seconds, which a process with no template to run need not spend.
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render: Callable[..., Any] = render_jinja_template
        self._arguments: dict[str, Any] = {
            **variables,
            "chat_template": source,
            "add_generation_prompt": True,
        }
        try:
            self._render([], **self._arguments)  # with no conversation, this only compiles
        except TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template is invalid at line {error.lineno}: {error.message}; give another with "
                "--chat-template"
            ) from None

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation, up to where the assistant's answer begins."""
        try:
            (text,), _ = self._render([[dict(message) for message in messages]], **self._arguments)
        except Exception as error:  # a template is the model's own program and may fail in any way
            raise TextError(f"the chat template refused these messages: {error}") from None
        return text
