"""As much of a model as translating a command line needs."""

from dataclasses import dataclass
from pathlib import Path

from ktray.models.model import Model
from ktray.weights.file_names import holds_tokenizer

# How the names of KTransformers' classes begin, by how a GGUF's architecture or a config's model type begins.
_CLASSES = {
    "deepseek": "DeepseekV[23]",
    "kimi": "DeepseekV3",
    "qwen2": "Qwen2Moe",
    "qwen3": "Qwen3Moe",
    "glm4": "Glm4Moe",
    "llama": "Mixtral",
    "mixtral": "Mixtral",
}


@dataclass(frozen=True)
class Outline:
    classes: str  # a pattern
    layers: int
    moe_layers: tuple[int, ...]
    sparsity: float  # experts, over those that a token chooses
    context_length: int
    has_tokenizer: bool

    @property
    def moe_module(self) -> str:
        return "block_sparse_moe" if self.classes == "Mixtral" else "mlp"


# Stands in, and is said to, where a command is only printed and its model is on another machine.
DEEPSEEK_V3 = Outline(_CLASSES["deepseek"], 61, tuple(range(3, 61)), 256 / 8, 163840, has_tokenizer=True)


def read_outline(path: Path) -> Outline:
    model = Model(path)
    spec, metadata, is_gguf = model.spec, model.checkpoint.metadata, model.checkpoint.is_gguf
    family, moe_layers = str(metadata["general.architecture" if is_gguf else "model_type"]), spec.moe_layers()
    return Outline(
        classes=next((classes for start, classes in _CLASSES.items() if family.startswith(start)), r"\w+"),
        layers=spec.layers,
        moe_layers=tuple(moe_layers),
        sparsity=spec.routing.experts / spec.routing.top_k if moe_layers else 1,
        context_length=spec.context_length,
        has_tokenizer="tokenizer.ggml.tokens" in metadata if is_gguf else holds_tokenizer(path),
    )
