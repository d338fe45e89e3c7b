"""Runs a stage's layers: a decode batch by replaying a capture, anything else kernel by kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ktray.attention.base import Expanding
from ktray.experts.client import ExpertClient
from ktray.messages.step import StepPlan
from ktray.models.decoder import Decoder
from ktray.planner.plan import DeploymentPlan
from ktray.stage.batch import captured_steps, largest_step, make_batch
from ktray.stage.device import Device

_Score = Callable[[Tensor], None] | None


class Runner:
    def __init__(self, plan: DeploymentPlan, decoder: Decoder, device: Device) -> None:
        self._plan, self._decoder, self._device = plan, decoder, device
        self._replays: dict[int, Callable[[], Tensor]] = {}
        shape, dtype = ((), torch.int32) if decoder.is_first else ((plan.model.hidden,), torch.float32)
        self._on_gpu = device.ops.device.type != "cpu"
        staged = torch.zeros((plan.max_tokens, *shape), dtype=dtype, pin_memory=self._on_gpu)
        self._staged, self._staged_array = staged, staged.numpy()
        # Tokens are few enough for a GPU to read in place, and it would idle while a copy was launched.
        self._inputs = staged if decoder.is_first else staged.to(device.ops.device)
        self._kept = torch.empty((plan.max_tokens, plan.model.hidden), dtype=torch.float32, device=device.ops.device)
        self._prepared: StepPlan | None = None

    def warm_up(self) -> None:
        """Captures every batch size, and on a GPU takes the memory of the largest step now instead of later."""
        device, plan, layers = self._device, self._plan, self._decoder.layers
        if self._on_gpu:
            self._run_largest_step()
            if plan.model.latent_heads and isinstance(device.attention, Expanding):
                with device.attention.absorbing_all():
                    self._run_largest_step()
        for chunks in captured_steps(plan):
            inputs = self._inputs[: len(chunks)].zero_()
            device.attention.prepare(make_batch(chunks), captured=True)
            with device.exchange.step(captured=True, layers=layers):
                self._forward(inputs, layers, device.own_experts)
                self._replays[len(chunks)] = device.ops.capture(partial(self._forward, inputs, layers, device.experts))

    def prepare(self, step: StepPlan) -> None:
        """Does ahead of `run` what needs no input. The previous step may be running, if all of it is launched."""
        if step is not self._prepared and step.layers_among(self._decoder.layers):
            self._device.attention.prepare(make_batch(step.chunks), captured=self._replay(step) is not None)
            self._prepared = step

    @contextmanager
    def run(self, step: StepPlan, inputs: np.ndarray | None, rows: list[int], score: _Score = None) -> Iterator[Tensor]:
        """Launches the step's layers, on the kept residual stream if there are no `inputs`.

        Yields the residual stream, or after the model's last layer the logits of `rows`, valid until the next step.
        The device may still be at work on them: launch what is to follow inside, and leaving waits for all of it.
        If the step scores prompts, `score` is given the residual stream after the model's last layer.
        """
        layers, replay = step.layers_among(self._decoder.layers), self._replay(step)
        self.prepare(step)
        tokens = sum(chunk.size for chunk in step.chunks)
        if inputs is not None:
            self._upload(inputs)  # first, or it would queue behind the experts that the exchange starts to copy
        with self._device.exchange.step(captured=replay is not None, layers=layers, tokens=tokens):
            if replay is None:
                values = (self._kept if inputs is None else self._inputs)[:tokens]
                output = self._forward(values, layers, self._device.experts, rows, score)
            elif self._decoder.is_last and len(rows) < tokens:
                output = _select(replay(), rows)
            else:
                output = replay()
            if layers.stop < self._decoder.layers.stop and inputs is not None:
                self._kept[:tokens].copy_(output)
            yield output

    def keep(self, residual: np.ndarray) -> None:
        """For a later step, which begins with this stage's first layer."""
        tokens = len(residual)
        self._staged_array[:tokens] = residual
        self._kept[:tokens].copy_(self._staged[:tokens])

    def _run_largest_step(self) -> None:
        (chunk,), device = largest_step(self._plan), self._device
        device.attention.prepare(make_batch([chunk]), captured=False)
        rows = [0] * self._plan.max_sequences
        self._forward(self._inputs[: chunk.size], self._decoder.layers, device.own_experts, rows)

    def _replay(self, step: StepPlan) -> Callable[[], Tensor] | None:
        """The last stage's captures give logits, and no residual stream to score."""
        is_captured = step.is_decode and not (step.scores_prompts and self._decoder.is_last)
        return self._replays.get(len(step.chunks)) if is_captured else None

    def _upload(self, inputs: np.ndarray) -> None:
        tokens = len(inputs)
        self._staged_array[:tokens] = inputs
        if self._inputs is not self._staged:
            self._inputs[:tokens].copy_(self._staged[:tokens], non_blocking=True)

    def _forward(
        self, inputs: Tensor, layers: range, experts: ExpertClient, rows: list[int] | None = None, score: _Score = None
    ) -> Tensor:
        residual = self._decoder.forward(inputs, layers, self._device.attention, experts)
        if layers.stop < self._plan.model.layers:
            return residual
        if score:
            score(residual)
        if rows == []:
            return residual.new_empty(0, self._plan.model.vocab_size)
        return self._decoder.logits(residual if rows is None else _select(residual, rows))


def _select(values: Tensor, rows: list[int]) -> Tensor:
    """Indexing by the list itself would wait for the device."""
    return values[torch.tensor(rows, dtype=torch.int64).to(values.device, non_blocking=True)]
