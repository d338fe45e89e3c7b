"""BPE merges for the formats that rank tokens instead of listing pairs."""

from collections.abc import Mapping


def merges_by_rank(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Any two neighbours that spell a token may merge, the token of lowest rank first.

    These formats break ties by position, leftmost first, which a list of pairs cannot say. Preferring the longer
    left part has the same effect on runs of one character, where the ties are.
    """
    pairs = sorted(
        (rank, -cut, token)
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    )
    return [(token[:-negated], token[-negated:]) for _, negated, token in pairs]
