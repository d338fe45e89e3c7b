"""Work is counted in lines of Python run, which a busy machine does not change. The benchmark gives the times."""

import hashlib
import struct
import sys

import pytest

from benchmarks.page_manager import Workbench
from ktray.kvcache.keys import KeyChain


def lines_run(pool_pages, tokens):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    bench, previous = Workbench(pool_pages, clock=lambda: count), sys.gettrace()
    sys.settrace(trace)
    try:
        return bench.costs(tokens)
    finally:
        sys.settrace(previous)


def test_work_grows_no_faster_than_the_prompt():
    for short, long in zip(lines_run(4096, 3072), lines_run(4096, 30720), strict=True):
        assert 5 * short < long <= 10.1 * short


def test_work_does_not_grow_with_the_cache():
    assert lines_run(512, 3072) == lines_run(5120, 3072)


@pytest.mark.parametrize("parts", [[40], [1, 15, 24], [17, 23]])
def test_keys_are_those_that_the_format_describes(parts):
    chain, tokens = KeyChain("tenant"), iter(range(40))
    for count in parts:
        chain.extend(b"".join(struct.pack("=i", next(tokens)) for _ in range(count)))
    root = hashlib.blake2b(b"tenant", digest_size=20, person=b"ktray salt").digest()
    first = hashlib.blake2b(root + struct.pack("<16i", *range(16)), digest_size=20).digest()
    assert chain.keys == [first, hashlib.blake2b(first + struct.pack("<16i", *range(16, 32)), digest_size=20).digest()]


def test_a_named_keys_chain_is_as_the_format_describes():
    chain, page = KeyChain("tenant", "ana"), struct.pack("<16i", *range(16))
    chain.extend(page)
    salted = hashlib.blake2b(b"tenant", digest_size=20, person=b"ktray salt").digest()
    root = hashlib.blake2b(salted + b"ana", digest_size=20, person=b"ktray key name").digest()
    assert chain.keys == [hashlib.blake2b(root + page, digest_size=20).digest()]
