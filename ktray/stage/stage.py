"""A pipeline stage: takes a step's input from wherever it is, runs its layers, and passes the result on."""

import itertools
import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ktray.exchange.link import Link
from ktray.exchange.mailbox import Mailbox
from ktray.messages.step import StepCost, StepPlan, StepResult, TokenSource
from ktray.models.decoder import Decoder
from ktray.planner.plan import DeploymentPlan
from ktray.stage.device import open_device, with_experts
from ktray.stage.page_store import PageStore
from ktray.stage.runner import Runner
from ktray.stage.sampler import Sampler


class Stage:
    """Links are set after construction, between stages that share memory. A lone stage is linked to itself."""

    def __init__(
        self, plan: DeploymentPlan, index: int, mailboxes: list[Mailbox], progress: Callable[[float], None]
    ) -> None:
        """`mailboxes` has one for each expert shard. They need not be served until the first step."""
        model, layers = plan.open_model(), plan.stages[index].layers
        self.device = open_device(plan, index, model, mailboxes)
        held = [layer for layer in plan.gpu_expert_layers if layer in layers]
        share = 0.5 if held else 0  # of the progress
        if held:
            self.device = with_experts(self.device, model, held, lambda done: progress(share * done))
        self._decoder = Decoder(model, layers, self.device.ops, lambda done: progress(share + (1 - share) * done))
        self.runner = Runner(plan, self._decoder, self.device)
        self.runner.warm_up()
        if self._decoder.is_last:
            self.sampler = Sampler(plan, self._decoder, self.device.ops)
            self.sampler.warm_up()
        self.pages = PageStore(self.device.attention, layers, plan.host_slots, plan.page_bytes)
        shape, dtype = ((), torch.int32) if self._decoder.is_last else ((plan.model.hidden,), torch.float32)
        self._on_gpu = plan.stages[index].gpu is not None
        self._fetched = torch.zeros((plan.max_sequences, *shape), dtype=dtype, pin_memory=self._on_gpu)
        self.link_in: Link | None = None
        self.link_out: Link | None = None

    def step(
        self,
        plan: StepPlan,
        residual: np.ndarray | None,
        sampled: Mapping[int, StepResult],
        upcoming: Callable[[], StepPlan | None],
    ) -> tuple[StepResult, np.ndarray | None]:
        """Takes and returns the residual stream, unless it goes through a link, as that of a decode step may.

        A first stage without a link finds the results that `plan` refers to in `sampled`. `upcoming` gives the next
        step's plan if it has arrived, so that it is prepared while the device works on this one.
        """
        layers, is_last = plan.layers_among(self._decoder.layers), self._decoder.is_last
        if not layers:
            if residual is not None:
                self.runner.keep(residual)
            return StepResult((), StepCost()), None

        self.runner.prepare(plan)
        ends = itertools.accumulate(chunk.size for chunk in plan.chunks)
        rows = [end - 1 for end, chunk in zip(ends, plan.chunks, strict=True) if chunk.sampling]
        before = self.device.exchange.cost()
        inputs = self._inputs(plan, residual, sampled) if layers.start == 0 or plan.is_decode else residual
        score = partial(self.sampler.score, plan) if is_last and plan.scores_prompts else None

        start = time.perf_counter()
        with self.runner.run(plan, inputs, rows, score) as output:
            fetched = self._fetch(plan, output)
            if following := upcoming():
                self.runner.prepare(following)
        seconds = time.perf_counter() - start

        if self.link_out and len(fetched):
            self.link_out.send(plan.step, fetched)
        cost = StepCost(seconds) + self.device.exchange.cost() - before
        if is_last:
            tokens = tuple(fetched.tolist())
            return StepResult(tokens, cost, self.sampler.report(plan, tokens) if plan.extras else ()), None
        passes_on = plan.hands_over_at(self._decoder.layers.stop) and not (self.link_out and plan.is_decode)
        return StepResult((), cost), output.to("cpu", copy=True).numpy() if passes_on else None

    def settle(self) -> None:
        """After a step was cut short. Keeps weights and KV, and raises if the device is of no more use."""
        if self._on_gpu:
            torch.cuda.synchronize()
        if self._decoder.is_last:
            self.sampler.forget()

    def close(self) -> None:
        self.device.exchange.close()
        if self.link_out:
            self.link_out.close()

    def _inputs(self, plan: StepPlan, residual: np.ndarray | None, sampled: Mapping[int, StepResult]) -> np.ndarray:
        if self._decoder.is_first:
            return self._tokens(plan, sampled)
        if residual is not None:
            return residual
        assert self.link_in
        return self.link_in.receive(plan.step)[: len(plan.chunks)]

    def _tokens(self, plan: StepPlan, sampled: Mapping[int, StepResult]) -> np.ndarray:
        tokens: list[int] = []
        for chunk in plan.chunks:
            if isinstance(source := chunk.tokens, TokenSource):
                rows = self.link_in.receive(source.step) if self.link_in else sampled[source.step].tokens
                tokens.append(rows[source.row])
            else:
                tokens += source
        return np.array(tokens, np.int32)

    def _fetch(self, plan: StepPlan, output: Tensor) -> np.ndarray:
        """Starts to copy the step's sampled tokens to the host, or the residual stream that a link is to carry."""
        if self._decoder.is_last:
            sampling = [chunk.sampling for chunk in plan.chunks if chunk.sampling]
            positions = [chunk.end for chunk in plan.chunks if chunk.sampling]
            sample = partial(self.sampler.sample, plan) if plan.extras else self.device.ops.sample
            values = sample(output, sampling, positions) if sampling else None
        else:
            values = output if self.link_out and plan.is_decode else None
        if values is None:
            return np.empty(0)
        return self._fetched[: len(values)].copy_(values, non_blocking=True).numpy()
