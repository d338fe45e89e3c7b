"""Random experts, and their results by NumPy in float64."""

import numpy as np

from ktray.experts.slices import Expert
from tests.support.blocks import random_weight


def random_experts(types, count, hidden=256, width=256):
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    stacks = [
        random_weight(quant, count, *shape, seed=seed, size=shape[1] ** -0.5)
        for seed, (quant, shape) in enumerate(zip(types, shapes, strict=True))
    ]
    return [Expert(*(stack[number] for stack in stacks)) for number in range(count)]


def _transposed(weight):
    """Kept, since decoding is most of a test's time."""
    if "oracle" not in vars(weight):
        vars(weight)["oracle"] = weight.to_floats().astype(np.float64).T
    return vars(weight)["oracle"]


def assert_matches(result, experts, call, tolerance):
    x, ids, weights = call
    expected = np.zeros(x.shape)
    for number in np.unique(ids):
        tokens, choices = np.nonzero(ids == number)
        gate, up, down = map(_transposed, experts[number])
        gated = x[tokens] @ gate
        expected[tokens] += weights[tokens, choices, None] * (gated / (1 + np.exp(-gated)) * (x[tokens] @ up)) @ down
    errors = np.linalg.norm(result - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # One token's error scatters about the mean, but a misplaced row's would be near 1.
    assert errors.mean() < tolerance
    assert errors.max() < 5 * tolerance
