"""What passes between the engine and the stages."""

import operator
import pickle
from array import array
from dataclasses import dataclass

import numpy as np

from ktray.messages.extras import Extra, Report
from ktray.messages.generation import Sampling


@dataclass(frozen=True)
class TokenSource:
    """Names a token that an earlier step samples, before the engine has heard what it is."""

    step: int
    row: int  # among that step's sampled tokens


@dataclass(frozen=True)
class Chunk:
    """One sequence's part of a step."""

    tokens: tuple[int, ...] | TokenSource
    start: int  # the position of the first token
    pages: "array[int]"  # exactly those that the sequence needs up to the chunk's end
    sampling: Sampling | None  # if the next token is wanted

    @property
    def size(self) -> int:
        return 1 if isinstance(self.tokens, TokenSource) else len(self.tokens)

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass(frozen=True)
class StepPlan:
    step: int  # counts up from 0
    chunks: tuple[Chunk, ...]
    # If not all of the model's. The stage that has the next layer keeps the residual stream, and a later step with
    # the same chunks, or their first tokens, goes on from there. Only the step that ends the model samples.
    layers: range | None = None
    extras: tuple[Extra, ...] = ()  # in the order of their chunks

    @property
    def is_decode(self) -> bool:
        return self.layers is None and all(chunk.size == 1 for chunk in self.chunks)

    @property
    def scores_prompts(self) -> bool:
        return bool(self.extras) and any(extra.targets for extra in self.extras)

    def layers_among(self, layers: range) -> range:
        """Those that the step runs; there may be none."""
        run = self.layers or layers
        return range(max(run.start, layers.start), min(run.stop, layers.stop))

    def hands_over_at(self, layer: int) -> bool:
        """Whether a stage that begins with this layer gets the residual stream from the one before it."""
        return layer > 0 and (self.layers is None or layer - 1 in self.layers)

    @property
    def source_steps(self) -> list[int]:
        return sorted({chunk.tokens.step for chunk in self.chunks if isinstance(chunk.tokens, TokenSource)})

    def encode(self) -> bytes:
        """Ray passes bytes on as they are, but would serialise an object again for every stage."""
        return pickle.dumps(self)

    @staticmethod
    def decode(data: bytes) -> "StepPlan":
        return pickle.loads(data)


@dataclass(frozen=True)
class StepCost:
    seconds: float = 0.0  # from the first kernel to the last, waits for experts included
    expert_seconds: float = 0.0  # on the slowest shard
    experts_read: int = 0  # by the shards: distinct experts, summed over layers
    exchange_seconds: float = 0.0  # in passing activations to the shards and back
    experts_uploaded: int = 0  # that a GPU read from host memory in the shards' place
    experts_cached: int = 0  # that it found in its cache

    def __add__(self, other: "StepCost") -> "StepCost":
        return StepCost(*map(operator.add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "StepCost") -> "StepCost":
        return StepCost(*map(operator.sub, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class StepResult:
    tokens: tuple[int, ...]  # one for each chunk that asked
    cost: StepCost
    reports: tuple[Report, ...] = ()  # one for each of the plan's extras
    stage_seconds: tuple[float, ...] = ()  # if it sums up several stages


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens sit. All arrays are int32; a sequence's new tokens are consecutive rows."""

    query_offsets: np.ndarray  # [sequences + 1], into the step's tokens
    lengths: np.ndarray  # [sequences], the new tokens included
    page_offsets: np.ndarray  # [sequences + 1], into `pages`
    pages: np.ndarray  # for each sequence, exactly the pages that its length needs
    positions: np.ndarray  # [tokens]
    slots: np.ndarray  # [tokens], page * PAGE_SIZE + place in the page
