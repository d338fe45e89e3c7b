"""Moves the file pages under weights into memory and out of it. Weights that are in no file are left alone."""

import contextlib
import mmap
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ktray.errors import ModelError
from ktray.weights.mapped import MappedFile
from ktray.weights.weight import Weight

_READ_BYTES = 8 << 20


@contextlib.contextmanager
def loading(weights: Collection[Weight], copies_all: bool) -> Iterator[None]:
    """Reads them in before the block, and after it drops the pages of those that it has copied."""
    read_in(weights)
    yield
    drop_pages(weight for weight in weights if copies_all or not weight.usable_in_place)


def read_in(weights: Iterable[Weight]) -> None:
    """Reads in file order and in large pieces, then maps the pages, so that nothing waits for the disk later.

    Page faults alone ask a disk for 128 KiB at a time, and end the process with SIGBUS if it fails.
    """
    scratch = np.empty(_READ_BYTES, np.uint8).data
    for file, spans in _spans(weights).items():
        try:
            with file.path.open("rb", buffering=0) as reader:
                os.posix_fadvise(reader.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
                for start, end in spans:
                    reader.seek(start)
                    while (left := end - reader.tell()) > 0:
                        if not reader.readinto(scratch[:left]):
                            raise ModelError(f"{file.path} has become shorter since ktray opened it")
                    np.asarray(file)[start : end : mmap.PAGESIZE].max()
        except OSError as error:
            raise ModelError(f"cannot read {file.path}: {error.strerror}") from None


def drop_pages(weights: Iterable[Weight]) -> None:
    """Gives back the memory that reading took, once the weights are copied. Pages that another process maps stay."""
    for file, spans in _spans(weights).items():
        with contextlib.suppress(OSError), file.path.open("rb", buffering=0) as reader:
            for start, end in spans:
                file.release_pages(start, end)
                os.posix_fadvise(reader.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)


def _spans(weights: Iterable[Weight]) -> dict[MappedFile, list[tuple[int, int]]]:
    """For each file, ascending byte ranges that begin on a page, with neighbours joined."""
    bounds = defaultdict(list)
    for view in (view for weight in weights for view in weight.stored()):
        if view.size and (file := MappedFile.under(view)) is not None:
            start, end = (address - file.address for address in byte_bounds(view))
            bounds[file].append((start - start % mmap.PAGESIZE, end))
    joined: dict[MappedFile, list[tuple[int, int]]] = {}
    for file, ranges in bounds.items():
        spans = joined[file] = []
        for start, end in sorted(ranges):
            if spans and start < spans[-1][1] + mmap.PAGESIZE:
                start, earlier_end = spans.pop()
                end = max(end, earlier_end)
            spans.append((start, end))
    return joined
