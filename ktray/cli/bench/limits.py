"""The most that a machine allows: a step's bytes and operations over the rates that the server measured.

Nothing is allowed for launches, exchanges, sampling or reading the KV cache. A rate that was not measured limits
nothing, so a limit errs on the high side.
"""

from collections import Counter
from dataclasses import dataclass

from ktray.cli.bench.client import Stats
from ktray.messages.rates import Rates
from ktray.ops.routing import Routing
from ktray.planner.work import Work

Time = dict[str, float]  # seconds, by what takes them


@dataclass(frozen=True)
class Limit:
    tokens_per_second: float
    bound_by: str  # what takes most of the time at that speed


@dataclass(frozen=True)
class Limits:
    """Each is None if the server has measured nothing that it depends on."""

    rates: Rates
    work: Work
    experts: int
    experts_per_token: int

    @classmethod
    def of(cls, stats: Stats) -> "Limits":
        return cls(Rates(**stats["rates"]), Work(**stats["work"]), stats["experts"], stats["experts_per_token"])

    def prefill(self, length: int) -> Limit | None:
        """For uniform routing."""
        work, starts = self.work, range(0, length, self.work.chunk_size)
        steps = []
        for start in starts:
            tokens = min(work.chunk_size, length - start)
            stage = self._stage(tokens, pairs=tokens * (start + (tokens + 1) / 2), sampled=start + tokens == length)
            experts = Routing(self.experts, self.experts_per_token).distinct_experts(tokens)
            hit_rate = work.cached_experts / max(self.experts, 1)
            # A chunk uses nearly every expert, so uploads need not wait for the router.
            steps.append(self._step(stage, tokens, experts, hit_rate, len(starts), ahead=bool(self.rates.upload)))
        return _limit(length, _in_turn(*steps))

    def decode(self, tokens: float, experts: float, hit_rate: float, batches: float) -> Limit | None:
        """A step has this many tokens and distinct experts a layer, and is one of `batches` that take turns."""
        stage = self._stage(tokens, pairs=0, sampled=tokens)
        return _limit(tokens, self._step(stage, tokens, experts, hit_rate, batches, ahead=False))

    def _step(self, stage: Time, tokens: float, experts: float, hit_rate: float, batches: float, ahead: bool) -> Time:
        """Several GPUs can each work on a batch of their own, but they share the host."""
        work = self.work
        size = work.host_layers * experts * work.host_expert_bytes
        operations = work.host_layers * tokens * self.experts_per_token * work.expert_operations
        hits = self._on_gpu(hit_rate * size, hit_rate * operations)
        missed = (1 - hit_rate) * size, (1 - hit_rate) * operations
        misses = self._from_host(*missed, gpus=1)
        alone = _at_once(_in_turn(stage, hits), misses) if ahead else _in_turn(stage, _at_once(hits, misses))
        busy = max(1, min(work.gpus, batches))
        return _at_once({cause: seconds / busy for cause, seconds in alone.items()}, self._from_host(*missed, busy))

    def _stage(self, tokens: float, pairs: float, sampled: float) -> Time:
        """All but the experts in host memory."""
        work = self.work
        run = self._on_gpu if work.gpus else self._on_cpu
        experts = Routing(self.experts, self.experts_per_token).distinct_experts(tokens)
        return _in_turn(
            run(work.layer_bytes, tokens * work.layer_operations + pairs * work.attention_operations),
            run(work.head_bytes, sampled * work.head_operations) if sampled else {},
            run(
                work.gpu_layers * experts * work.gpu_expert_bytes,
                work.gpu_layers * tokens * self.experts_per_token * work.expert_operations,
            ),
        )

    def _from_host(self, size: float, operations: float, gpus: float) -> Time:
        """Experts are shared out so that the CPU and the GPUs finish together, unless memory cannot feed both."""
        rates = self.rates
        cpu = self._on_cpu(size, operations)
        if not cpu or not rates.upload:
            return cpu
        gpu = _at_once(_time("PCIe", size / gpus, rates.upload), self._on_gpu(size / gpus, operations / gpus))
        ((gpu_cause, gpu_seconds),), ((cpu_cause, cpu_seconds),) = gpu.items(), cpu.items()
        shared = {f"{gpu_cause} + {cpu_cause}": 1 / (1 / gpu_seconds + 1 / cpu_seconds)}
        if rates.host_read_with_upload > rates.host_read:
            return _at_once(shared, _time("PCIe + host memory", size, rates.host_read_with_upload))
        return _at_once(shared, _time("host memory", size, rates.host_read))

    def _on_cpu(self, size: float, operations: float) -> Time:
        rates = self.rates
        return _at_once(
            _time("host memory", size, rates.host_read), _time("CPU arithmetic", operations, rates.host_operations)
        )

    def _on_gpu(self, size: float, operations: float) -> Time:
        rates = self.rates
        return _at_once(
            _time("GPU memory", size, rates.gpu_read), _time("GPU arithmetic", operations, rates.gpu_operations)
        )


def _time(cause: str, amount: float, rate: float) -> Time:
    return {cause: amount / rate} if amount and rate else {}


def _in_turn(*times: Time) -> Time:
    return dict(sum(map(Counter, times), Counter()))


def _at_once(*times: Time) -> Time:
    return max(times, key=lambda time: sum(time.values()))


def _limit(tokens: float, time: Time) -> Limit | None:
    return Limit(tokens / sum(time.values()), max(time, key=time.__getitem__)) if time else None
