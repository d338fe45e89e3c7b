"""The working memory of routed experts on a GPU. Imports no torch."""

# Every choice of an expert has a row of results until they are summed, so a long chunk is taken in parts.
_MOST_CHOICES = 8192


def tokens_at_once(top_k: int) -> int:
    return _MOST_CHOICES // top_k


def scratch_bytes(tokens: int, hidden: int, width: int, top_k: int) -> int:
    """For a step of that many tokens, however many layers are held."""
    # Gate, up and their product; the result; and at most five integers that sort the choice.
    return 4 * min(tokens, tokens_at_once(top_k)) * top_k * (3 * width + hidden + 5)
