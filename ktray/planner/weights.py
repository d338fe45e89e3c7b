"""How large a model's weights are once loaded, from its headers."""

import math
from dataclasses import dataclass

from ktray.models.model import Model
from ktray.weights.weight import Weight


@dataclass(frozen=True)
class WeightSizes:
    embedding: int
    head: int
    tied: bool  # the head is the embedding
    layers: tuple[int, ...]  # without routed experts
    experts: tuple[int, ...]  # the routed experts of each layer
    layer_weights: int  # how many numbers all `layers` hold

    @classmethod
    def of(cls, model: Model) -> "WeightSizes":
        """Looks at every tensor, so a missing or misshapen one is found before any is read."""
        spec, routed = model.spec, set(model.spec.moe_layers())
        layers = range(spec.layers)
        weights = [model.layer(i) for i in layers]
        return cls(
            embedding=model.embedding().nbytes,
            head=sum(weight.nbytes for weight in model.head().values()),
            tied=spec.tied_embeddings,
            layers=tuple(sum(_loaded_bytes(model, *item) for item in layer.items()) for layer in weights),
            experts=tuple(sum(expert.size for expert in model.experts(i)) if i in routed else 0 for i in layers),
            layer_weights=sum(math.prod(weight.shape) for layer in weights for weight in layer.values()),
        )

    def ends(self, layers: range) -> int:
        """The embedding and the head, if a stage with these layers has them."""
        first, last = layers.start == 0, layers.stop == len(self.layers)
        return self.embedding * (first and not (last and self.tied)) + self.head * last

    def for_layers(self, layers: range) -> int:
        return self.ends(layers) + sum(self.layers[layers.start : layers.stop])


def _loaded_bytes(model: Model, role: str, weight: Weight) -> int:
    """See `MoeBlock` and `MlaBlock` for the weights that do not stay as stored."""
    heads = model.spec.latent_heads
    if role == "ffn_gate_inp":
        return 4 * weight.shape[0] * weight.shape[1]
    if role == "attn_kv_b" and heads and not weight.type.is_float:
        keys = heads.key_dim / (heads.key_dim + heads.value_dim)
        return round(2 * weight.shape[0] * weight.shape[1] * keys + weight.nbytes * (1 - keys))
    return weight.nbytes
