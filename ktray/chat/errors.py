"""The one failure of this layer that belongs to a request, not to the model's files."""

from typing import Literal

from ktray.errors import KtrayError


class TextError(KtrayError):
    """This model cannot work with the text or the messages that it was given."""

    def __init__(self, message: str, field: Literal["messages", "tools", "schema"] | None = None) -> None:
        super().__init__(message)
        self.field = field  # of the `Chat`
