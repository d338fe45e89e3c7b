"""Runs a stage's layers: a decode batch by replaying a capture, anything else kernel by kernel."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ktray.experts.client import ExpertClient
from ktray.messages.step import Chunk
from ktray.models.decoder import Decoder
from ktray.planner.plan import DeploymentPlan
from ktray.stage.batch import captured_steps, largest_step, make_batch
from ktray.stage.device import Device


class Runner:
    def __init__(self, plan: DeploymentPlan, decoder: Decoder, device: Device) -> None:
        self._plan, self._decoder, self._device = plan, decoder, device
        self._replays: dict[int, Callable[[], Tensor]] = {}
        shape, dtype = ((), torch.int32) if decoder.is_first else ((plan.model.hidden,), torch.float32)
        self._inputs = torch.zeros((plan.max_tokens, *shape), dtype=dtype, device=device.ops.device)
        on_gpu = self._inputs.is_cuda
        self._staged = torch.zeros_like(self._inputs, device="cpu").pin_memory() if on_gpu else self._inputs

    def warm_up(self) -> None:
        """Captures every batch size, and on a GPU takes the memory of the largest step now instead of later."""
        device, plan = self._device, self._plan
        if self._inputs.is_cuda:
            (chunk,) = largest_step(plan)
            device.attention.prepare(make_batch([chunk]), captured=False)
            self._forward(chunk.size, device.own_experts, rows=[0] * plan.max_sequences)
        for chunks in captured_steps(plan):
            size = len(chunks)
            device.attention.prepare(make_batch(chunks), captured=True)
            self._inputs[:size] = 0
            with device.exchange.step(captured=True, layers=self._decoder.layers):
                self._forward(size, device.own_experts)
                self._replays[size] = device.ops.capture(partial(self._forward, size, device.experts))

    def run(self, chunks: Sequence[Chunk], inputs: np.ndarray, rows: list[int]) -> Tensor:
        """The residual stream, or on the last stage the logits of `rows`. Valid until the next call."""
        device, tokens = self._device, len(inputs)
        replay = self._replays.get(tokens) if tokens == len(chunks) else None
        with device.exchange.step(captured=replay is not None, layers=self._decoder.layers):
            self._staged.numpy()[:tokens] = inputs
            if self._staged is not self._inputs:
                self._inputs[:tokens].copy_(self._staged[:tokens], non_blocking=True)
            device.attention.prepare(make_batch(chunks), captured=replay is not None)
            if replay is None:
                return self._forward(tokens, device.experts, rows)
            result = replay()
            return result[rows] if self._decoder.is_last and len(rows) < tokens else result

    def _forward(self, tokens: int, experts: ExpertClient, rows: list[int] | None = None) -> Tensor:
        residual = self._decoder.forward(self._inputs[:tokens], self._device.attention, experts)
        if not self._decoder.is_last:
            return residual
        if rows == []:
            return residual.new_empty(0, self._plan.model.vocab_size)
        return self._decoder.logits(residual if rows is None else residual[rows])
