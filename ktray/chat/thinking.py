"""The think block with which a reasoning model begins its answer, and how a prompt decides on it."""

from collections.abc import Mapping
from typing import Any

from ktray.chat.conversation import Chat
from ktray.chat.template import ChatTemplate

THINK_TAGS = OPEN, CLOSE = ("<think>", "</think>")
_SWITCHES = ("enable_thinking", "thinking")  # Qwen's and GLM's variable, and DeepSeek's


class Thinking:
    """One switch for all templates. What a template does with its own is found by trying.

    The prompts here have their reserved tokens marked, so a think tag in a user's text is none.
    """

    def __init__(self, template: ChatTemplate, forced: bool) -> None:
        self.open, self.close = map(template.reserved.mark, THINK_TAGS)
        question = [{"role": "user", "content": "?"}]
        usual, on, off = (template.probe(question, variables=_variables(wish)) for wish in (None, True, False))
        self._forced, self._has_switch = forced, on != off
        # R1's later templates only cut earlier reasoning out. So do those of Qwen's Instruct models, which have none.
        unprompted = CLOSE in template.source and "<|im_start|>" not in template.source
        self._native = self._has_switch or self.ends_open(on) or (unprompted and not self.ends_closed(on))
        self._by_default = self._native and not (self._has_switch and usual == off)
        self.possible = self._native or forced

    def variables(self, chat: Chat) -> Mapping[str, Any]:
        return {**_variables(self._wish(chat)), **chat.template_variables}

    def settle(self, prompt: str, chat: Chat, steered: bool) -> str:
        """Opens or closes the block where the template has not.

        An answer is `steered` by a grammar or a budget, for which the engine must know of the block beforehand.
        """
        wish = self._wish(chat)
        if wish is False:
            if self.ends_open(prompt):
                return f"{prompt}\n{self.close}\n\n"
            unstoppable = self._native and not self._has_switch and not self.ends_closed(prompt)
            return f"{prompt}{self.open}\n\n{self.close}\n\n" if unstoppable else prompt
        expected = (self._native if wish else self._by_default) and not self.ends_closed(prompt)
        if (self._forced or (steered and expected)) and not self.ends_open(prompt):
            return f"{self.without_empty_block(prompt)}{self.open}\n"
        return prompt

    def ends_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open)

    def ends_closed(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.close)

    def without_empty_block(self, prompt: str) -> str:
        """A template skips reasoning with an empty block at the end, or as GLM-4.7's does, with a lone closing tag."""
        if not self.ends_closed(prompt):
            return prompt
        before = prompt.rstrip().removesuffix(self.close)
        if self.ends_open(before):
            return before.rstrip().removesuffix(self.open)
        return prompt if before.rfind(self.open) > before.rfind(self.close) else before

    def _wish(self, chat: Chat) -> bool | None:
        named = (chat.template_variables.get(name) for name in _SWITCHES)
        return next((wish for wish in (*named, chat.thinking) if isinstance(wish, bool)), self._forced or None)


def _variables(wish: bool | None) -> dict[str, bool]:
    return {} if wish is None else dict.fromkeys(_SWITCHES, wish)
