"""A stage's loop, with plans that come through its channel and by calls."""

import contextlib
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest

from ktray.exchange.mailbox import Mailbox, MailboxFailure
from ktray.exchange.steps import StepChannel, channel_layouts
from ktray.messages.generation import Request, Sampling
from ktray.messages.step import Chunk, StepPlan, TokenSource
from ktray.stage.loop import StepLoop
from tests.support.devices import CPU_AND_GPU
from tests.support.oracle import assert_greedy, tolerance
from tests.support.pipeline import Pipeline
from tests.support.tiny import tiny_model

FORM = "safetensors"
PROMPT = (5, 6, 7)
RING = 3


def plan_of(step):
    tokens, start = (TokenSource(step - 1, 0), len(PROMPT) + step - 1) if step else (PROMPT, 0)
    return StepPlan(step, (Chunk(tokens, start, array("i", [0]), Sampling()),))


@contextlib.contextmanager
def running(pipeline):
    channel = StepChannel([*map(Mailbox, channel_layouts(RING))])
    loop = StepLoop(pipeline.stages[0], channel)
    with ThreadPoolExecutor(1 + RING) as threads:
        try:
            yield loop, channel, threads, threads.submit(loop.run)
        finally:
            channel.close()


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_steps_run_in_order_however_and_whenever_they_arrive(device):
    model, tokens = tiny_model("qwen3", FORM), []
    with Pipeline(model.path, device) as pipeline, running(pipeline) as (loop, channel, threads, _):
        for first in range(0, 4 * RING, RING):
            steps, calls = range(first, first + RING), {}
            for step in reversed(steps):
                if step % 2:
                    calls[step] = threads.submit(loop.call, plan_of(step), None, [])
                else:
                    channel.send_plan(step, plan_of(step).encode())
            for step in steps:
                tokens += (calls[step].result()[0] if step in calls else channel.receive_result(step)).tokens
    assert_greedy(model, Request(PROMPT, 4 * RING), tokens, tolerance(device, FORM))


def test_a_failed_step_ends_the_loop_with_its_cause():
    with Pipeline(tiny_model("qwen3", FORM).path) as pipeline, running(pipeline) as (_, channel, _, outcome):
        pipeline.mailboxes[0][0].header.fail("out of luck")
        channel.send_plan(0, plan_of(0).encode())
        with pytest.raises(MailboxFailure, match="expert shard 0 failed: out of luck"):
            outcome.result()
