"""A model as data, whatever its family and file format. Imports no torch."""

from dataclasses import dataclass

from ktray.attention.spec import AttentionSpec
from ktray.ops.routing import Routing


@dataclass(frozen=True)
class LatentHeads:
    """The sizes around latent attention that its cache does not depend on."""

    query_rank: int  # 0 if queries are projected in one step
    key_dim: int  # the part of a key that is not rotated
    value_dim: int


@dataclass(frozen=True)
class ModelSpec:
    layers: int
    hidden: int
    vocab_size: int
    context_length: int
    norm_eps: float
    tied_embeddings: bool
    attention: AttentionSpec
    routing: Routing
    expert_width: int
    qkv_bias: bool = False
    qk_norm: bool = False
    latent_heads: LatentHeads | None = None
    dense_layers: range = range(0)
    dense_width: int = 0
    shared_width: int = 0  # of the shared experts together
    shared_gate: bool = False  # their result is scaled by the sigmoid of a router of their own
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    def moe_layers(self, layers: range | None = None) -> list[int]:
        return [i for i in (range(self.layers) if layers is None else layers) if i not in self.dense_layers]
