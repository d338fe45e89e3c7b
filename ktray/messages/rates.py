"""What a replica measures of its machine at start-up."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Rates:
    """Bytes or operations a second, and 0 for what the deployment does not use."""

    host_read: float = 0.0  # a plain read by all expert threads
    host_operations: float = 0.0  # of the expert kernels, with many tokens for each expert
    upload: float = 0.0  # of experts to one GPU
    host_read_with_upload: float = 0.0  # the expert kernels and an upload together
    gpu_read: float = 0.0
    gpu_operations: float = 0.0  # of a large 16-bit matrix product


def together(measured: Sequence[Rates]) -> Rates:
    """Of parts that worked at the same time."""
    return Rates(*map(sum, zip(*map(astuple, measured), strict=True)))


def slowest(measured: Sequence[Rates]) -> Rates:
    """Each rate from the part that measured the least, of those that measured it."""
    return Rates(*(min(filter(None, rates), default=0.0) for rates in zip(*map(astuple, measured), strict=True)))
