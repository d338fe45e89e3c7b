import gc
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest

from ktray import _native
from ktray.exchange.link import Link, link_layout
from ktray.exchange.mailbox import Mailbox, MailboxFailure

LAYOUT = replace(link_layout("the other side", "int32", (4,)), patience=1.0)


def test_the_handshake_tells_a_shared_buffer_from_a_copy():
    buffer = LAYOUT.blank()
    ours = Mailbox(LAYOUT, buffer)
    assert ours.is_shared(Mailbox(LAYOUT, buffer).answer_handshake)
    assert not ours.is_shared(Mailbox(LAYOUT, buffer.copy()).answer_handshake)


def test_a_copy_that_carries_the_nonce_does_not_pass_the_handshake():
    ours, theirs = Mailbox(LAYOUT), Mailbox(LAYOUT)

    def answer_from_a_late_copy():
        theirs.header.set_nonce(False, ours.header.nonce(False))
        return theirs.answer_handshake()

    assert not ours.is_shared(answer_from_a_late_copy)


def test_arrays_are_aligned_and_keep_a_read_only_buffer_alive():
    buffer = np.zeros(LAYOUT.blank().size + 3, np.uint8)[3:]
    buffer.flags.writeable = False
    rows, alive = Mailbox(LAYOUT, buffer).arrays["rows"], weakref.ref(buffer)
    del buffer
    gc.collect()
    rows[:] = 7
    assert rows.ctypes.data % 128 == 0
    assert alive().sum() == 28


def test_a_wait_fails_when_the_heartbeat_ceases():
    mailbox = Mailbox(LAYOUT)
    mailbox.header.post(0, 1)
    with pytest.raises(MailboxFailure, match="the other side has died or stopped"):
        mailbox.header.wait()


def test_a_wait_outlasts_its_patience_while_the_heart_beats():
    mailbox = Mailbox(replace(LAYOUT, patience=2.0))
    heartbeat = _native.Heartbeat(mailbox.header)
    mailbox.header.post(0, 1)
    threading.Timer(3, mailbox.header.complete, (0, 5)).start()
    mailbox.header.wait()
    heartbeat.stop()
    assert mailbox.header.experts_read == 5


def test_a_failure_reaches_the_waiting_side_with_its_cause():
    mailbox = Mailbox(LAYOUT)
    mailbox.header.post(0, 1)
    mailbox.header.fail("é" * 500)
    with pytest.raises(MailboxFailure, match=r"the other side failed: \?+"):
        mailbox.header.wait()


def test_a_link_keeps_every_step_in_flight():
    link = Link([Mailbox(LAYOUT) for _ in range(3)])
    for first in (0, 3, 2**32 + 5):
        for step in range(first, first + 3):
            link.send(step, np.array([step % 1000]))
        assert [link.receive(step)[0] for step in range(first, first + 3)] == [
            s % 1000 for s in range(first, first + 3)
        ]
