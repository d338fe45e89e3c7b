"""The failures of this layer that belong to a request, not to the model's files."""

from typing import Literal

from ktray.errors import KtrayError


class TextError(KtrayError):
    """This model cannot work with the text or the messages that it was given."""

    def __init__(self, message: str, field: Literal["messages", "tools", "schema"] | None = None) -> None:
        super().__init__(message)
        self.field = field  # of the `Chat`


class PromptTooLongError(TextError):
    """Unless the count is `exact`, counting stopped early and the prompt has at least that many tokens."""

    def __init__(self, tokens: int, limit: int, exact: bool) -> None:
        super().__init__(f"the prompt has {'' if exact else 'at least '}{tokens:,} tokens, and the limit is {limit:,}")
        self.tokens, self.limit, self.exact = tokens, limit, exact
