"""Step plans from the engine to a stage, and their results back, without a Ray call."""

import math
import pickle
import struct
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ktray.exchange.link import Link, link_layout
from ktray.exchange.mailbox import Layout, Mailbox
from ktray.messages.extras import MAX_ERROR_BYTES
from ktray.messages.step import StepPlan, StepResult

MAX_PLAN_BYTES = 256 << 10  # the page numbers of a million tokens
_MAX_RESULT_BYTES = 128 << 10
_PLAIN_RESULT_BYTES = 8 << 10  # a token for each of the most sequences that the settings allow
_REPORT_BYTES = MAX_ERROR_BYTES + 256  # with what pickle adds, but without the log-probabilities
_HEADER = struct.Struct("qq")  # the step plus one, and the length


def channel_layouts(steps_in_flight: int) -> list[Layout]:
    """Waits have no deadline: an idle engine is silent, and it hears of a stage's death from Ray."""
    ends = ("the engine", MAX_PLAN_BYTES), ("the stage", _MAX_RESULT_BYTES)
    layouts = [
        replace(link_layout(sender, "uint8", (_HEADER.size + size,)), patience=math.inf) for sender, size in ends
    ]
    return [layout for layout in layouts for _ in range(steps_in_flight)]


def result_fits(plan: StepPlan) -> bool:
    """Whether a channel can carry the step's result, whatever that turns out to be."""
    room = _MAX_RESULT_BYTES - _PLAIN_RESULT_BYTES
    return not plan.extras or sum(_REPORT_BYTES + extra.logprob_bytes for extra in plan.extras) <= room


class StepChannel:
    def __init__(self, mailboxes: Sequence[Mailbox]) -> None:
        """One mailbox for each of `channel_layouts`, in that order."""
        ring = len(mailboxes) // 2
        self._plans, self._results = Link(mailboxes[:ring]), Link(mailboxes[ring:])

    def send_plan(self, step: int, data: bytes) -> None:
        _send(self._plans, step, data)

    def has_plan(self, step: int) -> bool:
        return _HEADER.unpack_from(self._plans.peek(step).data)[0] == step + 1

    def receive_plan(self, step: int) -> bytes:
        return _receive(self._plans, step)

    def send_result(self, step: int, result: StepResult) -> None:
        _send(self._results, step, pickle.dumps(result))

    def receive_result(self, step: int) -> StepResult:
        return pickle.loads(_receive(self._results, step))

    def close(self) -> None:
        """Ends the waits on both sides with a `MailboxFailure`."""
        self._plans.fail()
        self._results.fail()


def _send(link: Link, step: int, data: bytes) -> None:
    link.send(step, np.frombuffer(_HEADER.pack(step + 1, len(data)) + data, np.uint8))


def _receive(link: Link, step: int) -> bytes:
    message = link.receive(step).data
    _, length = _HEADER.unpack_from(message)
    return bytes(message[_HEADER.size : _HEADER.size + length])
