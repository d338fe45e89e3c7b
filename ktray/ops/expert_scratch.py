"""The working memory of routed experts on a GPU. Imports no torch."""

# Every choice of an expert has a row of results until they are summed, so many choices are taken in parts.
MOST_CHOICES = 8192


def scratch_bytes(tokens: int, hidden: int, width: int, top_k: int) -> int:
    """For a step of that many tokens, however many layers and banks it has."""
    choices = tokens * top_k
    # Float32 gate and up, their product in 16 bits and the float32 result; and the integers that sort them.
    return min(choices, MOST_CHOICES) * (10 * width + 4 * hidden + 16) + 4 * choices + 2 * tokens * hidden
