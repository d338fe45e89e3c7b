"""Which layers each stage has."""

import itertools
from collections.abc import Sequence

from ktray.errors import PlanError
from ktray.planner.weights import WeightSizes


def given_split(counts: Sequence[int], layers: int) -> list[range]:
    if sum(counts) != layers:
        raise PlanError(f"--layer-split adds up to {sum(counts)} layers, but the model has {layers}")
    return _runs([0, *itertools.accumulate(counts)])


def balanced_split(sizes: WeightSizes, extras: Sequence[int], rooms: Sequence[float]) -> list[range]:
    """Runs of at least one layer that fit `rooms` if any do, and fill them as evenly as can be.

    Each layer needs its `extras` besides its weights.
    """
    layers = len(sizes.layers)
    before = [0, *itertools.accumulate(map(sum, zip(sizes.layers, extras, strict=True)))]
    # For each number of layers given out so far: bytes that overflow, unevenness, and the cuts.
    best: dict[int, tuple[float, float, list[int]]] = {0: (0, 0, [0])}
    for stage, room in enumerate(rooms, 1):
        extended = {}
        for stop in range(layers if stage == len(rooms) else stage, layers - (len(rooms) - stage) + 1):
            choices = []
            for start, (overflow, unevenness, cuts) in best.items():
                if start < stop:
                    need = before[stop] - before[start] + sizes.ends(range(start, stop))
                    choices.append((overflow + max(0, need - room), unevenness + need**2 / max(room, 1), cuts))
            overflow, unevenness, cuts = min(choices)
            extended[stop] = overflow, unevenness, [*cuts, stop]
        best = extended
    return _runs(best[layers][2])


def _runs(cuts: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in itertools.pairwise(cuts)]
