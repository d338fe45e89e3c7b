"""Routed experts that stay on a stage's GPU, in their stored types."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ktray.errors import PlanError
from ktray.experts.client import ExpertClient, Meanwhile, NoExperts
from ktray.experts.slices import Expert
from ktray.ops.base import Matrix, Ops
from ktray.ops.cuda_experts import ExpertBank, RoutedTokens, kernels_for
from ktray.ops.nvrtc import load_all
from ktray.weights.quant import QuantType
from ktray.weights.weight import Weight


class ResidentExperts:
    """An `ExpertClient` that computes the layers it holds, and passes the rest on to `others`."""

    def __init__(self, ops: Ops, others: ExpertClient) -> None:
        self._ops, self._others = ops, others
        self._layers: dict[int, ExpertBank] = {}

    def prepare(self, types: Iterable[QuantType]) -> None:
        """Compile and load kernels before any weight is read. Otherwise `add_layer` does."""
        load_all(kernels_for(types))

    def add_layer(self, layer: int, experts: Sequence[Expert]) -> None:
        """Copies the weights to the GPU, and keeps no reference to them."""
        kinds = list(zip(*experts, strict=True))
        for name, weights in zip(Expert._fields, kinds, strict=True):
            if len(found := {f"{weight.type.name} {list(weight.shape)}" for weight in weights}) > 1:
                raise PlanError(
                    f"the {name} matrices of layer {layer}'s experts differ ({', '.join(sorted(found))}), "
                    "so they cannot stay on a GPU; leave the layer out of --gpu-expert-layers"
                )
        self.prepare(weight.type for weight in experts[0])
        gate, up, down = map(self._stack, kinds)
        self._layers[layer] = ExpertBank(gate, up, (down,))

    def alone(self) -> "ResidentExperts":
        """The same layers, with all others left out."""
        alone = ResidentExperts(self._ops, NoExperts())
        alone._layers = self._layers
        return alone

    def add_to(
        self, residual: Tensor, layer: int, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Meanwhile
    ) -> None:
        if layer not in self._layers:
            self._others.add_to(residual, layer, x, ids, weights, meanwhile)
            return
        if meanwhile:
            meanwhile()
        RoutedTokens(x, ids, weights).add_to(residual, self._layers[layer])

    def _stack(self, weights: Sequence[Weight]) -> Matrix:
        quant, (rows, columns) = weights[0].type, weights[0].shape
        data = torch.empty(len(weights), rows, quant.row_bytes(columns), dtype=torch.uint8, device=self._ops.device)
        buffer = np.empty(weights[0].nbytes, np.uint8)  # torch takes only writable arrays
        for slot, weight in zip(data, weights, strict=True):
            slot.copy_(torch.from_numpy(weight.copy_to(buffer).data))
        return Matrix(quant, data, rows, columns)
