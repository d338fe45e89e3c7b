import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ktray.exchange.mailbox import Mailbox, MailboxFailure
from ktray.exchange.steps import MAX_PLAN_BYTES, StepChannel, channel_layouts, result_fits
from ktray.messages.extras import MAX_ERROR_BYTES, Extra, Report
from ktray.messages.step import StepCost, StepPlan, StepResult
from ktray.settings import Settings


@pytest.fixture
def channel():
    return StepChannel([*map(Mailbox, channel_layouts(2))])


def test_an_old_plan_in_the_ring_is_not_taken_for_a_new_one(channel):
    for step, data in enumerate([bytes(range(256)) * (MAX_PLAN_BYTES // 256), b"b", b"", b"dd"]):
        assert not channel.has_plan(step)
        channel.send_plan(step, data)
        assert channel.has_plan(step)
        assert channel.receive_plan(step) == data


def test_the_result_of_the_largest_batch_fits(channel):
    (most,) = (limit.le for limit in Settings.model_fields["max_batch_size"].metadata if hasattr(limit, "le"))
    result = StepResult(tuple(range(2**31 - most, 2**31)), StepCost(1.5, 1.0, 2**40))
    channel.send_result(0, result)
    assert channel.receive_result(0) == result


@pytest.mark.parametrize(("targets", "likeliest"), [(1, 0), (1, 20), (100, 1), (700, 20)])
def test_reports_that_are_said_to_fit_do(channel, targets, likeliest):
    extra = Extra(0, 0, likeliest, (0,) * targets, 0, likeliest)
    count = next(count for count in itertools.count() if not result_fits(StepPlan(0, (), None, (extra,) * (count + 1))))
    reports = tuple(
        Report(*(np.ones((rows, 1 + 2 * likeliest), np.float32) for rows in (1, targets)), f"{i:{MAX_ERROR_BYTES}}")
        for i in range(count)
    )
    channel.send_result(0, StepResult(tuple(range(2**31 - 1024, 2**31)), StepCost(1.5, 1.0, 2**40), reports))
    assert len(channel.receive_result(0).reports) == count > 0


def test_closing_ends_a_wait(channel):
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(channel.receive_result, 0)
        channel.close()
        with pytest.raises(MailboxFailure, match="closed"):
            waiting.result()
