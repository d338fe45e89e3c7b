"""A model on disk: its description, and its weights by role with their shapes checked. Imports no torch."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from ktray.attention.spec import GqaSpec, MlaSpec
from ktray.errors import ModelError
from ktray.experts.slices import Expert
from ktray.models.config import Config
from ktray.models.families import FAMILIES
from ktray.models.family import Family
from ktray.models.names import Names
from ktray.models.rope_override import override_rope
from ktray.models.spec import ModelSpec
from ktray.models.unused_settings import refuse_unused_settings
from ktray.models.unused_tensors import unused_tensors
from ktray.weights.checkpoint import Checkpoint, open_checkpoint
from ktray.weights.padded import PaddedWeight
from ktray.weights.quant import COLUMN_MULTIPLE, QuantType
from ktray.weights.weight import Weight

Shapes = dict[str, tuple[int, ...]]

# A GGUF may hold queries, keys and values in one tensor, in this order, and their biases in another.
_FUSED = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "attn_qkv_bias": ("attn_q_bias", "attn_k_bias", "attn_v_bias")}


class Model:
    def __init__(self, path: Path, rope_scaling: str | None = None) -> None:
        """Reads headers only. `rope_scaling` is the text of that option."""
        self.checkpoint = open_checkpoint(path)
        family = _find_family(self.checkpoint)
        defaults = family.defaults.get(str(self.checkpoint.metadata.get("model_type")), {})
        config = Config(self.checkpoint, family.gguf_keys, defaults)
        if rope_scaling is not None:
            limit = config.count("max_position_embeddings")
            override_rope(config, rope_scaling, family.trained_lengths.get(limit, limit))
        self.spec = family.describe(config)
        self._names = Names(self.checkpoint, family.gguf_names if config.is_gguf else family.safetensors_names)
        _check_counts(self.spec, path)
        refuse_unused_settings(self.checkpoint, family.gguf_keys.values())
        self._refuse_unused_tensors(config.count("num_nextn_predict_layers", 0))

    def embedding(self) -> Weight:
        return self._find("token_embd", None, (self.spec.vocab_size, self.spec.hidden))

    def head(self) -> dict[str, Weight]:
        spec = self.spec
        output = self._find("token_embd" if spec.tied_embeddings else "output", None, (spec.vocab_size, spec.hidden))
        return {"output_norm": self._find("output_norm", None, (spec.hidden,)), "output": output}

    def layer(self, layer: int) -> dict[str, Weight]:
        """All but the routed experts."""
        shapes = self._attention_shapes(layer) | self._feed_forward_shapes(layer)
        weights = {role: self._find(role, layer, shape) for role, shape in shapes.items()}
        for fused, parts in _FUSED.items():
            if fused in weights:
                weights |= zip(parts, self._split_qkv(weights.pop(fused)), strict=True)
        for suffix in ("", "_shexp"):
            if f"ffn_down{suffix}" in weights:
                weights |= _with_whole_blocks(weights, suffix)
        return weights

    def types(self, layers: range) -> set[QuantType]:
        """Of what a stage with these layers may load."""
        groups = [self.head(), *map(self.layer, layers)]
        return {self.embedding().type, *(weight.type for group in groups for weight in group.values())}

    def experts(self, layer: int) -> list[Expert]:
        width, hidden = self.spec.expert_width, self.spec.hidden
        down = self._per_expert("ffn_down_exps", layer, (hidden, width))
        if self._has("ffn_gate_up_exps", layer):
            fused = self._per_expert("ffn_gate_up_exps", layer, (2 * width, hidden))
            gate, up = [both[:width] for both in fused], [both[width:] for both in fused]
        else:
            gate, up = (self._per_expert(role, layer, (width, hidden)) for role in ("ffn_gate_exps", "ffn_up_exps"))
        return [Expert(*parts) for parts in zip(gate, up, down, strict=True)]

    def _refuse_unused_tensors(self, prediction_layers: int) -> None:
        """Many models borrow a family's name and add to it. Without their additions they would talk nonsense."""
        layers = range(self.spec.layers)
        used = {self._names.of(role, None) for role in ("token_embd", "output_norm", "output")}
        used |= {self._names.of(role, layer) for layer in layers for role in self._roles(layer)}
        if unused := unused_tensors(self.checkpoint, used, len(layers), prediction_layers):
            self.types(layers)  # a tensor that is missing or of an unknown type says more, so it is reported first
            for layer in self.spec.moe_layers():
                self.experts(layer)
            others = f" (and {len(unused) - 1:,} more)" if unused[1:] else ""
            raise ModelError(
                f"{self.checkpoint.path} has a tensor {unused[0]}{others}, which ktray cannot apply; the model would "
                "answer wrongly without it, so use another file of this model"
            )

    def _roles(self, layer: int) -> Iterator[str]:
        yield from self._attention_shapes(layer) | self._feed_forward_shapes(layer)
        if self.spec.latent_heads:  # either layout may come with the other, which holds the same values
            yield from ("attn_kv_b", "attn_k_b", "attn_v_b")
        if layer not in self.spec.dense_layers:
            yield "ffn_down_exps"
            yield from (
                ["ffn_gate_up_exps"] if self._has("ffn_gate_up_exps", layer) else ["ffn_gate_exps", "ffn_up_exps"]
            )

    def _split_qkv(self, fused: Weight) -> tuple[Weight, ...]:
        attention = self.spec.attention
        assert isinstance(attention, GqaSpec)
        keys_start = attention.heads * attention.head_dim
        values_start = keys_start + attention.kv_heads * attention.head_dim
        bounds = itertools.pairwise((0, keys_start, values_start, fused.shape[0]))
        return tuple(
            fused.columns(start, stop) if len(fused.shape) == 1 else fused[start:stop] for start, stop in bounds
        )

    def _attention_shapes(self, layer: int) -> Shapes:
        spec, hidden = self.spec, self.spec.hidden
        shapes: Shapes = {"attn_norm": (hidden,)}
        match spec.attention, spec.latent_heads:
            case GqaSpec(heads, kv_heads, dim), _:
                shapes |= {"attn_q": (heads * dim, hidden), "attn_output": (hidden, heads * dim)}
                shapes |= dict.fromkeys(("attn_k", "attn_v"), (kv_heads * dim, hidden))
                if spec.qkv_bias:
                    shapes |= {f"attn_{part}_bias": shapes[f"attn_{part}"][:1] for part in "qkv"}
                if spec.qk_norm:
                    shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (dim,))
                for fused, parts in _FUSED.items():
                    if parts[0] in shapes and self._has(fused, layer):
                        query, key, value = map(shapes.pop, parts)
                        shapes[fused] = (query[0] + key[0] + value[0], *query[1:])
            case MlaSpec(heads, rank, rope_dim), sizes if sizes:
                queries, low = heads * (sizes.key_dim + rope_dim), sizes.query_rank
                if low:
                    shapes |= {"attn_q_a": (low, hidden), "attn_q_a_norm": (low,), "attn_q_b": (queries, low)}
                else:
                    shapes["attn_q"] = (queries, hidden)
                shapes |= {"attn_kv_a_mqa": (rank + rope_dim, hidden), "attn_kv_a_norm": (rank,)}
                # Some files with all three hold these two in a flat layout, which llama.cpp does not read either.
                if self._dimensions("attn_k_b", layer) == 3:
                    shapes |= {
                        "attn_k_b": (heads, rank, sizes.key_dim),
                        "attn_v_b": (heads, sizes.value_dim, rank),
                    }
                else:
                    shapes["attn_kv_b"] = (heads * (sizes.key_dim + sizes.value_dim), rank)
                shapes["attn_output"] = (hidden, heads * sizes.value_dim)
        return shapes

    def _feed_forward_shapes(self, layer: int) -> Shapes:
        spec, hidden = self.spec, self.spec.hidden
        shapes: Shapes = {"ffn_norm": (hidden,)}
        suffix, width = "", spec.dense_width
        if layer not in spec.dense_layers:
            suffix, width = "_shexp", spec.shared_width
            shapes["ffn_gate_inp"] = (spec.routing.experts, hidden)
            if spec.routing.sigmoid:
                shapes["exp_probs_b"] = (spec.routing.experts,)
            if spec.shared_gate:
                is_vector = self._dimensions("ffn_gate_inp_shexp", layer) == 1
                shapes["ffn_gate_inp_shexp"] = (hidden,) if is_vector else (1, hidden)
        if width:
            shapes |= dict.fromkeys((f"ffn_gate{suffix}", f"ffn_up{suffix}"), (width, hidden))
            shapes[f"ffn_down{suffix}"] = (hidden, width)
        return shapes

    def _per_expert(self, role: str, layer: int, shape: tuple[int, int]) -> list[Weight]:
        name, count = self._names.of(role, layer), self.spec.routing.experts
        if "{}" not in name:
            stacked = self._tensor(name, (count, *shape))
            return [stacked[expert] for expert in range(count)]
        weights = [self._tensor(name.format(expert), shape) for expert in range(count)]
        if len({weight.type for weight in weights}) > 1:
            raise ModelError(f"{self.checkpoint.path}: the tensors {name.format('*')} differ in type")
        return weights

    def _has(self, role: str, layer: int) -> bool:
        return self._names.of(role, layer) in self.checkpoint.tensors

    def _dimensions(self, role: str, layer: int) -> int:
        """0 if there is no such tensor."""
        weight = self.checkpoint.tensors.get(self._names.of(role, layer))
        return len(weight.shape) if weight else 0

    def _find(self, role: str, layer: int | None, shape: tuple[int, ...]) -> Weight:
        return self._tensor(self._names.of(role, layer), shape, is_padded=role in ("ffn_down", "ffn_down_shexp"))

    def _tensor(self, name: str, shape: tuple[int, ...], is_padded: bool = False) -> Weight:
        """With `is_padded`, its rows need not be whole blocks, since `_with_whole_blocks` will make them so."""
        path, weight = self.checkpoint.path, self.checkpoint.tensors.get(name)
        if weight is None:
            raise ModelError(f"{path} has no tensor {name}")
        if weight.shape != shape:
            raise ModelError(f"{path}: tensor {name} has shape {weight.shape}, but the model's settings imply {shape}")
        multiple = COLUMN_MULTIPLE if is_padded else max(COLUMN_MULTIPLE, weight.type.block_size)
        if len(shape) > 1 and shape[-1] % multiple:
            raise ModelError(
                f"{path}: tensor {name} has {shape[-1]} columns; as {weight.type.name} ktray needs a multiple of "
                f"{multiple}"
            )
        return weight


def _with_whole_blocks(weights: dict[str, Weight], suffix: str) -> dict[str, Weight]:
    """An MLP's matrices, with neurons of zeros added if it needs them, which leaves its result exactly as it was.

    Only FP8 can need them: GLM-4.5-Air's first layer is 85.5 of its blocks wide.
    """
    gate, up, down = (f"ffn_{part}{suffix}" for part in ("gate", "up", "down"))
    hidden, width = weights[down].shape
    if not (missing := -width % weights[down].type.block_size):
        return {}
    inputs = {role: PaddedWeight(weights[role], width + missing, hidden) for role in (gate, up)}
    return {**inputs, down: PaddedWeight(weights[down], hidden, width + missing)}


def _find_family(checkpoint: Checkpoint) -> Family:
    if checkpoint.is_gguf:
        key, known = "general.architecture", {family.gguf_architecture: family for family in FAMILIES}
    else:
        key, known = "model_type", {name: family for family in FAMILIES for name in family.model_types}
    name = str(checkpoint.metadata.get(key))
    if name not in known:
        raise ModelError(f"{checkpoint.path} has {key} {name!r}; ktray runs {', '.join(sorted(known))}")
    return known[name]


def _check_counts(spec: ModelSpec, path: Path) -> None:
    """What no tensor's shape would reveal."""
    routing = spec.routing
    group_size, remainder = divmod(routing.experts, routing.groups)
    if remainder or routing.top_groups > routing.groups or routing.top_k > routing.top_groups * group_size:
        raise ModelError(
            f"{path}: cannot choose {routing.top_k} of {routing.experts} experts "
            f"from {routing.top_groups} of {routing.groups} equal groups"
        )
    match spec.attention:
        case GqaSpec(heads, kv_heads) if heads % kv_heads:
            raise ModelError(f"{path}: {heads} query heads cannot share {kv_heads} KV heads")
        case GqaSpec(head_dim=size, rope=rope) if 2 * len(rope.frequencies) > size:
            raise ModelError(f"{path}: RoPE cannot rotate {2 * len(rope.frequencies)} channels of a head of {size}")
        case GqaSpec(head_dim=size) | MlaSpec(rope_dim=size) if size % 16:
            raise ModelError(f"{path}: attention heads have size {size}; ktray needs a multiple of 16")
