"""The end of a step with extras: scores prompts, steers logits and samples. Nothing here waits for the device."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ktray.messages.extras import Extra, Guidance, Report
from ktray.messages.generation import Sampling, Steering
from ktray.messages.step import StepPlan
from ktray.models.decoder import Decoder
from ktray.ops.base import Ops
from ktray.planner.plan import DeploymentPlan
from ktray.stage.guides import Guide, Guides, rule_out
from ktray.stage.logprobs import LogprobQueue
from ktray.stage.upload import upload


class Sampler:
    """A step calls `score`, `sample` and, once the device has finished, `report`."""

    def __init__(self, plan: DeploymentPlan, decoder: Decoder, ops: Ops) -> None:
        self.guides = Guides(plan)
        self._decoder, self._ops, self._block = decoder, ops, plan.scored_rows
        self._vocab_size, self._hidden = plan.model.vocab_size, plan.model.hidden
        self._logprobs = LogprobQueue(plan.max_tokens, plan.model.vocab_size, ops.device)
        self._steered: dict[int, Guide] = {}  # in this step, by sampled row

    def warm_up(self) -> None:
        """Torch loads a GPU kernel at first use, which waits for the device, and picks it by size and alignment."""
        on_gpu, device = self._ops.device.type != "cpu", self._ops.device
        for size in range(self._block if on_gpu else 1, 0, -1):
            logits = torch.zeros((size, self._vocab_size), dtype=torch.float32, device=device)
            logits.new_zeros(size, self._hidden).index_select(0, self._upload([0] * size))
            bias = tuple((token, 1.0) for token in range(min(size, self._vocab_size)))
            guide = Guide(Guidance(0, Steering(bias, min_p=0.5), frozenset(), b""), None)
            rule_out(logits[-1], np.zeros(self._vocab_size, bool))
            self._sample_block(logits, [Sampling(1.0)] * size, [0] * size, {size - 1: guide}, [*range(size)])
            if on_gpu:
                torch.cuda.synchronize()
            self._logprobs.take(size, 0)

    def score(self, plan: StepPlan, residual: Tensor) -> None:
        """Applies the head to a few of the prompts' rows at a time, since all of their logits might take gigabytes."""
        starts = [0, *itertools.accumulate(chunk.size for chunk in plan.chunks)]
        rows = [starts[extra.chunk] + extra.first_row + i for extra in plan.extras for i in range(len(extra.targets))]
        targets = [token for extra in plan.extras for token in extra.targets]
        for first in range(0, len(rows), self._block):
            part = slice(first, first + self._block)
            hidden = residual.index_select(0, self._upload(rows[part]))
            self._logprobs.put(self._decoder.logits(hidden).log_softmax(1), self._upload(targets[part]))

    def sample(self, plan: StepPlan, logits: Tensor, sampling: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
        """As `Ops.sample`, but it changes `logits`."""
        extras, guides = _by_sampled_row(plan), self.guides.by_number
        numbers = {row: extra.guide for row, extra in extras.items() if extra.guide is not None}
        self._steered = {row: guide for row, number in numbers.items() if (guide := guides.get(number))}
        tokens = torch.empty(len(logits), dtype=torch.int32, device=logits.device)
        for first in range(0, len(logits), self._block):
            part, rows = slice(first, first + self._block), range(first, first + self._block)
            steered = {row - first: self._steered[row] for row in rows if row in self._steered}
            scored = [row - first for row in rows if row in extras and extras[row].logprobs is not None]
            tokens[part].copy_(self._sample_block(logits[part], sampling[part], positions[part], steered, scored))
        return tokens

    def report(self, plan: StepPlan, tokens: Sequence[int]) -> tuple[Report, ...]:
        steered, self._steered = self._steered, {}
        for row, guide in steered.items():
            guide.accept(tokens[row])
        errors = {extra.chunk: steered[row].error for row, extra in _by_sampled_row(plan).items() if row in steered}
        take = self._logprobs.take
        prompts = [take(len(extra.targets), extra.prompt_logprobs) if extra.targets else None for extra in plan.extras]
        return tuple(
            Report(None if extra.logprobs is None else take(1, extra.logprobs), prompt, errors.get(extra.chunk))
            for extra, prompt in zip(plan.extras, prompts, strict=True)
        )

    def forget(self) -> None:
        """All requests, and what a step that failed has left."""
        self.guides.forget()
        self._logprobs.clear()
        self._steered = {}

    def _sample_block(
        self,
        logits: Tensor,
        sampling: Sequence[Sampling],
        positions: Sequence[int],
        steered: Mapping[int, Guide],
        scored: list[int],
    ) -> Tensor:
        """Rows are steered one by one, so that the rest of the batch cannot change a bit of them."""
        if scored:
            rows = self._upload(scored)
            logprobs = logits.index_select(0, rows).log_softmax(1)
        for row, guide in steered.items():
            guide.steer(logits[row], sampling[row].temperature)
        tokens = self._ops.sample(logits, sampling, positions)
        if scored:
            self._logprobs.put(logprobs, tokens.gather(0, rows))
        return tokens

    def _upload(self, values: list[int]) -> Tensor:
        return upload(np.array(values, np.int64), self._ops.device)


def _by_sampled_row(plan: StepPlan) -> dict[int, Extra]:
    sampled = [index for index, chunk in enumerate(plan.chunks) if chunk.sampling]
    extras = {extra.chunk: extra for extra in plan.extras}
    return {row: extras[chunk] for row, chunk in enumerate(sampled) if chunk in extras}
