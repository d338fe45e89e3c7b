"""Finds, by timing, the share of a decode step's misses that the GPU should pull. Imports no torch.

The answer stands for the server's life, and other programs come and go while it is measured. So the shares take
turns, in several sweeps, and no single timing decides anything.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

_STEP = 1 / 9
_SHARES = (0.0, *(np.arange(1.5, 9) * _STEP).tolist())  # which pull none to all of eight experts
_SWEEPS = 5
_WORTHWHILE = 0.97  # of the time without pulls
_WORSE, _HOPELESS = 1.1, 2  # of a sweep's best so far; it ends after two such timings in a row, or after one


def best_share(seconds: Callable[[float], float], finely: bool) -> float:
    """`seconds` times one run with that share. Finer steps make a difference only with many misses."""
    times = _median_times(seconds, _SHARES)
    if times.min() >= _WORTHWHILE * times[0]:
        return 0
    best = _SHARES[times.argmin()]
    if not finely:
        return best
    near = best - _STEP / 3, best, best + _STEP / 3
    return near[_median_times(seconds, near).argmin()]


def _median_times(seconds: Callable[[float], float], shares: Sequence[float]) -> np.ndarray:
    return np.median([_sweep(seconds, shares) for _ in range(_SWEEPS)], axis=0)


def _sweep(seconds: Callable[[float], float], shares: Sequence[float]) -> list[float]:
    """Stops early, since a large share takes seconds on a slow link."""
    times: list[float] = []
    for share in shares:
        times.append(seconds(share))
        if min(times[-2:]) > _WORSE * min(times) or times[-1] > _HOPELESS * min(times):
            break
    return times + [math.inf] * (len(shares) - len(times))
