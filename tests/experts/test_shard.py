import os

import numpy as np
import psutil
import pytest

from ktray.exchange.mailbox import Mailbox, MailboxFailure
from ktray.experts.calls import ExpertCall, call_layout
from ktray.experts.relay import Relay
from ktray.experts.slices import slice_expert
from ktray.models.model import Model
from tests.support.pipeline import Pipeline
from tests.support.tiny import tiny_model


@pytest.fixture
def path():
    return tiny_model("qwen3", "gguf-quant").path


@pytest.mark.parametrize("shards", [2, 3, 4])
def test_slices_cover_each_expert_once_and_balance_over_experts(path, shards):
    experts = Model(path).experts(0)
    slices = [[slice_expert(e, i, shard, shards) for shard in range(shards)] for i, e in enumerate(experts)]
    for expert, parts in zip(experts, slices, strict=True):
        x = np.random.default_rng(0).standard_normal(256)
        whole, *partial = (e.down.to_floats() @ (e.up.to_floats() @ x) for e in (expert, *parts) if e.size)
        np.testing.assert_allclose(sum(partial), whole, atol=1e-6 * np.abs(whole).max())
    assert len({sum(parts[shard].size for parts in slices) for shard in range(shards)}) == 1


@pytest.mark.parametrize("shards", [1, 2])
def test_experts_left_on_disk_give_the_same_logits(path, shards):
    with Pipeline(path, shards=shards) as held, Pipeline(path, shards=shards, experts_from_disk=True) as mapped:
        np.testing.assert_array_equal(mapped.logits([[1, 2, 3]]), held.logits([[1, 2, 3]]))


def test_a_shard_pins_its_threads_and_leaves_the_caller_alone(path):
    allowed, earlier = os.sched_getaffinity(0), {thread.id for thread in psutil.Process().threads()}
    with Pipeline(path) as pipeline:
        pipeline.logits([[1, 2]])
        pinned = [os.sched_getaffinity(t.id) for t in psutil.Process().threads() if t.id not in earlier]
        assert set(pipeline.plan.shards[0].cpus) in pinned
    assert os.sched_getaffinity(0) == allowed


def test_a_bad_call_fails_its_mailbox_and_no_other(path):
    with Pipeline(path) as pipeline:
        call = ExpertCall(0, np.zeros((1, 256), np.float32), np.full((1, 4), 99, np.int32), np.ones((1, 4), np.float32))
        with pytest.raises(MailboxFailure, match="expert shard 0 failed"):
            pipeline.shards[0].call(call)
        assert np.isfinite(pipeline.logits([[1, 2]])[0]).all()


def test_a_relay_passes_on_the_failure_of_its_shard():
    def unreachable(call, alive):
        raise ConnectionError("its node is gone")

    mailbox = Mailbox(call_layout("expert shard 1", 1, 32, 1))
    relay = Relay(mailbox, unreachable)
    mailbox.header.post(0, 1)
    with pytest.raises(MailboxFailure, match="expert shard 1 failed: its node is gone"):
        mailbox.header.wait()
    relay.close()
