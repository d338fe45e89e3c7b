"""Runs in the hub client's process, which should not have to import torch for it."""

from ktray.weights.checkpoint import open_checkpoint
from ktray.weights.locate import locate_headers


def outline(model):
    """Where its headers were, and each tensor's shape and last value."""
    with locate_headers(model) as path:
        tensors = open_checkpoint(path).tensors
    return path, {name: (weight.shape, float(weight[-1].to_floats()[-1])) for name, weight in tensors.items()}
