"""A run of a model's layers on one device, with the embedding if it is the first and the head if it is the last."""

from collections.abc import Callable

from torch import Tensor

from ktray.attention.base import Attention
from ktray.experts.client import ExpertClient
from ktray.models.blocks import DenseBlock, GqaBlock, MlaBlock, MoeBlock, load_vector
from ktray.models.model import Model
from ktray.ops.base import Ops
from ktray.weights.pages import loading


class Decoder:
    def __init__(self, model: Model, layers: range, ops: Ops, progress: Callable[[float], None]) -> None:
        self._spec = spec = model.spec
        self._ops, self.layers = ops, layers
        self.is_first, self.is_last = layers.start == 0, layers.stop == spec.layers
        on_gpu = ops.device.type != "cpu"
        if self.is_first:
            with loading([model.embedding()], on_gpu):
                self._embedding = ops.load(model.embedding())
        if self.is_last:
            head = model.head()
            with loading(head.values(), on_gpu):
                self._norm = load_vector(ops, head["output_norm"]) * spec.logit_scale
                self._output = self._embedding if self.is_first and spec.tied_embeddings else ops.load(head["output"])
        self._blocks = []
        for layer in layers:
            weights = model.layer(layer)
            with loading(weights.values(), on_gpu):
                attend = (MlaBlock if spec.latent_heads else GqaBlock)(spec, ops, weights)
                feed_forward = (DenseBlock if layer in spec.dense_layers else MoeBlock)(spec, ops, weights)
            self._blocks.append((attend, feed_forward))
            progress(len(self._blocks) / len(layers))

    def forward(self, inputs: Tensor, layers: range, attention: Attention, experts: ExpertClient) -> Tensor:
        """Tokens [T] before the model's first layer, else the residual stream [T, hidden], which changes in place."""
        residual = inputs if layers.start else self._ops.embed(self._embedding, inputs, self._spec.embedding_scale)
        for layer in layers:
            attend, feed_forward = self._blocks[layer - self.layers.start]
            attend(residual, attention, layer - self.layers.start)
            feed_forward(residual, experts, layer)
        return residual

    def logits(self, residual: Tensor) -> Tensor:
        return self._ops.norm_linear(residual, self._norm, self._spec.norm_eps, [self._output])
