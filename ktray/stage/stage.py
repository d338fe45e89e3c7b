"""A pipeline stage: takes a step's input from wherever it is, runs its layers, and passes the result on."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ktray.exchange.link import Link
from ktray.exchange.mailbox import Mailbox
from ktray.messages.step import Chunk, StepCost, StepPlan, StepResult, TokenSource
from ktray.models.decoder import Decoder
from ktray.planner.plan import DeploymentPlan
from ktray.stage.device import open_device, with_experts
from ktray.stage.runner import Runner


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
        self.link_in: Link | None = None
        self.link_out: Link | None = None

    def step(
        self, plan: StepPlan, residual: np.ndarray | None, sampled: Mapping[int, StepResult]
    ) -> tuple[StepResult, np.ndarray | None]:
        """Takes and returns the residual stream, unless it goes through a link, as that of a decode step may.

        A first stage without a link finds the results that `plan` refers to in `sampled`.
        """
        if self._decoder.is_first:
            inputs = self._tokens(plan, sampled)
        elif residual is not None:
            inputs = residual
        else:
            assert self.link_in
            inputs = self.link_in.receive(plan.step)[: len(plan.chunks)]

        start, before = time.perf_counter(), self.device.exchange.cost()
        outputs = self._compute(plan.chunks, inputs)
        cost = StepCost(time.perf_counter() - start) + self.device.exchange.cost() - before

        is_last = self._decoder.is_last
        result = StepResult(tuple(outputs.tolist()) if is_last else (), cost)
        if self.link_out and (is_last or plan.is_decode):
            self.link_out.send(plan.step, outputs)
            return result, None
        return result, None if is_last else outputs

    def close(self) -> None:
        self.device.exchange.close()
        if self.link_out:
            self.link_out.close()

    def _tokens(self, plan: StepPlan, sampled: Mapping[int, StepResult]) -> np.ndarray:
        tokens: list[int] = []
        for chunk in plan.chunks:
            if isinstance(source := chunk.tokens, TokenSource):
                rows = self.link_in.receive(source.step) if self.link_in else sampled[source.step].tokens
                tokens.append(rows[source.row])
            else:
                tokens += source
        return np.array(tokens, np.int32)

    def _compute(self, chunks: Sequence[Chunk], inputs: np.ndarray) -> np.ndarray:
        """Sampled tokens on the last stage, else the residual stream."""
        ends = itertools.accumulate(chunk.size for chunk in chunks)
        output = self.runner.run(chunks, inputs, [end - 1 for end, c in zip(ends, chunks, strict=True) if c.sampling])
        if not self._decoder.is_last:
            return output.to("cpu", copy=True).numpy()
        sampling = [chunk.sampling for chunk in chunks if chunk.sampling]
        positions = [chunk.end for chunk in chunks if chunk.sampling]
        return self.device.ops.sample(output, sampling, positions).cpu().numpy() if sampling else np.empty(0, np.int32)
