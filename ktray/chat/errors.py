"""The one failure of this layer that belongs to a request, not to the model's files."""

from ktray.errors import KtrayError


class TextError(KtrayError):
    """This model cannot work with the text or the messages that it was given."""
