"""A GPU sharing experts with real shards, against NumPy in float64."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from cuda.bindings import driver

from ktray.exchange.mailbox import Mailbox, MailboxFailure
from ktray.experts.calls import call_layout
from ktray.experts.gpu.exchange import GpuExchange
from ktray.experts.gpu.mailboxes import CudaMailboxes
from ktray.experts.gpu.probe import measure_gpu
from ktray.experts.shard import ExpertShard, ShardPlan
from ktray.experts.slices import Expert, SliceFile
from ktray.experts.sources import STREAM_BUFFERS, GpuShare
from ktray.messages.rates import Rates
from ktray.ops.cuda import CudaOps
from ktray.ops.routing import Routing
from ktray.weights.quant import Q4_K, Q6_K
from tests.support.devices import numa_layout, share_evenly
from tests.support.experts import assert_matches, random_experts

pytestmark = pytest.mark.gpu

EXPERTS, TOP_K, HIDDEN, TOKENS = 16, 4, 256, 80
INT8 = 0.025  # the relative error of the shards, which round two sets of activations to 8 bits


@pytest.fixture(scope="module")
def ops():
    return CudaOps()


@pytest.fixture(scope="module")
def layers():
    """Two shapes, with a dense layer between them. Three blocks of width leave one of four shards nothing."""
    kinds = {0: [Q4_K] * 3, 2: [Q4_K, Q4_K, Q6_K], 3: [Q4_K] * 3}
    made = {layer: random_experts(types, EXPERTS, HIDDEN, 768) for layer, types in kinds.items()}
    made[3].reverse()
    shifts = (0, 8, 0)  # as safetensors may be aligned
    return {layer: [Expert(*map(on_own_pages, each, shifts)) for each in experts] for layer, experts in made.items()}


def on_own_pages(weight, shift):
    """Pinning takes whole pages, and the driver refuses copies of other arrays that lie partly in them."""
    return weight.copy_to(np.empty(weight.nbytes + 8192 + shift, np.uint8)[4096 + shift : -4096])


@contextlib.contextmanager
def exchanging(ops, layers, shards=1, *, register=True, files=None, patience=10, served=True, **changes):
    cpus = [int(cpu) for cpu in numa_layout(shards).split(";")]
    layout = replace(call_layout("expert shard 0", TOKENS, HIDDEN, TOP_K), patience=patience)
    held = sum(expert.size for experts in layers.values() for expert in experts)
    running = [ExpertShard(ShardPlan(i, shards, (cpu,), True, layout, held)) for i, cpu in enumerate(cpus)]
    mailboxes = [Mailbox(layout) for _ in running]
    for shard, mailbox in zip(running, mailboxes, strict=True):
        for layer, experts in layers.items():
            shard.add_experts(layer, experts)
            shard.finish_layer(layer)
        shard.serve([mailbox] * served)
    ring = STREAM_BUFFERS * 2 * layers[2][0].size  # less than a layer, so that buffers are used again
    share = replace(GpuShare(Routing(EXPERTS, TOP_K), shards, 4, ring, len(layers) * register, 8), **changes)
    exchange = GpuExchange(ops, CudaMailboxes(mailboxes, 8, register, spin=False), layers, share, Rates(), [*cpus, -1])
    try:
        exchange.rates = exchange.attach(files or [shard.slice_file() for shard in running])
        yield exchange
    finally:
        exchange.close()
        for shard in running:
            shard.close()


class Steps:
    """Gives every layer the same random inputs, and checks each one's result."""

    def __init__(self, ops, exchange, layers, tokens, captured):
        self._exchange, self._layers, self._rng = exchange, layers, np.random.default_rng(tokens)
        self._inputs = [
            torch.zeros(tokens, width, dtype=dtype, device=ops.device)
            for width, dtype in [(HIDDEN, torch.float32), (TOP_K, torch.int32), (TOP_K, torch.float32)]
        ]
        self._results = {layer: torch.zeros_like(self._inputs[0]) for layer in layers}
        self._captured, self._run = captured, self._forward
        if captured:
            with exchange.step(True, range(4)):
                self._run = ops.capture(self._forward)

    def _forward(self):
        for layer, result in self._results.items():
            self._exchange.add_to(result, layer, *self._inputs, None)
        return result

    def take(self, among=range(EXPERTS)):
        """Returns the step's cost."""
        rng, tokens = self._rng, len(self._inputs[0])
        ids = np.array(among, np.int32)[rng.random((tokens, len(among))).argsort()[:, :TOP_K]]
        call = rng.standard_normal((tokens, HIDDEN), np.float32), ids, rng.uniform(0.1, 1, ids.shape).astype("f4")
        for tensor, array in zip(self._inputs, call, strict=True):
            tensor.copy_(torch.from_numpy(array))
        for result in self._results.values():
            result.zero_()
        before = self._exchange.cost()
        with self._exchange.step(self._captured, range(4), tokens):
            self._run()
        for layer, result in self._results.items():
            assert_matches(result.cpu().numpy(), self._layers[layer], call, INT8)
        self.distinct = len(self._layers) * len(np.unique(ids))
        return self._exchange.cost() - before


@pytest.mark.parametrize(("tokens", "captured"), [(TOKENS, False), (5, False), (8, True)])
@pytest.mark.parametrize("shards", [1, 2, 4])
def test_the_cache_the_link_and_the_shards_add_up(ops, layers, shards, tokens, captured):
    with exchanging(ops, layers, shards) as exchange:
        share_evenly(exchange)
        steps = Steps(ops, exchange, layers, tokens, captured)
        for _ in range(3):
            cost = steps.take()
            assert min(cost.experts_cached, cost.experts_uploaded, cost.experts_read) > 0
            assert shards > 2 or cost.experts_cached + cost.experts_uploaded + cost.experts_read == steps.distinct
            assert (cost.exchange_seconds > 0) == captured


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("options", [{"register": False}, {"pinned_layers": 2}], ids=str)
def test_memory_that_is_not_pinned_goes_through_buffers(ops, layers, shards, options):
    with exchanging(ops, layers, shards, **options) as exchange:
        share_evenly(exchange)
        assert not exchange.layers[3].pinned
        assert Steps(ops, exchange, layers, TOKENS, captured=False).take().experts_uploaded >= 12
        assert Steps(ops, exchange, layers, 3, captured=True).take().experts_cached > 0


def test_when_pinning_is_refused_the_layers_that_can_be_pinned_are(ops, layers):
    taken = layers[3][5].up.data.ctypes.data // 4096 * 4096 + 4096  # the driver will not register memory twice
    torch.zeros(1, device=ops.device)
    assert not driver.cuMemHostRegister(taken, 4096, 0)[0]
    try:
        with exchanging(ops, layers) as exchange:
            assert [layer.pinned for layer in exchange.layers.values()] == [True, False, False]
            assert "2 layers will be copied through buffers" in exchange.notes[0]
            share_evenly(exchange)
            assert Steps(ops, exchange, layers, TOKENS, captured=False).take().experts_uploaded >= 12
    finally:
        driver.cuMemHostUnregister(taken)


@pytest.mark.parametrize("register", [True, False])
@pytest.mark.parametrize("shards", [1, 2])
def test_the_cache_follows_routing_under_a_graph(ops, layers, shards, register):
    with exchanging(ops, layers, shards, register=register, stream_bytes=0) as exchange:
        steps = Steps(ops, exchange, layers, 2, captured=True)
        for favourites in ([12, 13, 14, 15], [1, 6, 9, 13]):
            costs = [steps.take(favourites) for _ in range(60)]
            assert costs[0].experts_read >= 9
            assert (costs[-1].experts_read, costs[-1].experts_cached) == (0, 12)


@pytest.mark.parametrize("register", [True, False])
def test_measured_rates_alone_give_right_answers(ops, layers, register):
    with exchanging(ops, layers, 2, register=register) as exchange:
        assert 1e8 < exchange.rates.upload < 1e12
        assert 1e8 < exchange.rates.host_read_with_upload < 1e12
        for tokens, captured in [(1, True), (TOKENS, False), (1, False)]:
            Steps(ops, exchange, layers, tokens, captured).take()
    gpu = measure_gpu(ops.device)
    assert 1e10 < gpu.gpu_read < 2e13
    assert 1e12 < gpu.gpu_operations < 1e16


def test_shards_out_of_reach_compute_everything(ops, layers):
    with exchanging(ops, layers, 2, files=[SliceFile("/proc/self/fd/0", "another", {})] * 2) as exchange:
        assert "out of reach" in exchange.notes[0]
        for captured in (True, False):
            steps = Steps(ops, exchange, layers, 4, captured)
            assert steps.take().experts_read == steps.distinct


@pytest.mark.parametrize("register", [True, False])
def test_a_silent_shard_does_not_leave_the_gpu_waiting(ops, layers, register):
    off = {"cached_experts": 0, "stream_bytes": 0}
    with exchanging(ops, layers, register=register, patience=0.5, served=False, **off) as exchange:
        steps = Steps(ops, exchange, layers, 1, captured=True)
        with pytest.raises(MailboxFailure, match="expert shard 0 has died or stopped"):
            steps.take()
