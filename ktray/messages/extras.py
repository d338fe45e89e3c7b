"""What passes between the engine and the last stage for requests that want more than a plainly sampled token."""

from dataclasses import dataclass

import numpy as np

from ktray.messages.generation import MOST_LOGPROBS, Logprobs, Steering

LOGPROB_COLUMNS = 1 + 2 * MOST_LOGPROBS
MAX_ERROR_BYTES = 256


@dataclass(frozen=True)
class Guidance:
    """Reaches the last stage before any step names the request. The rest follows from the sampled tokens."""

    guide: int  # the request's number
    steering: Steering
    stop_tokens: frozenset[int]
    prompt: bytes  # int32; empty unless repetition is penalised
    answer: bytes = b""  # int32; what was sampled before a failure


@dataclass(frozen=True)
class Extra:
    """For one chunk, in the step that takes it to the model's end."""

    chunk: int  # its place in the step
    # For the token that it samples, if any.
    guide: int | None = None
    logprobs: int | None = None
    # The prompt's tokens to score. The first is the one that follows the chunk's row `first_row`.
    targets: tuple[int, ...] = ()
    first_row: int = 0
    prompt_logprobs: int = 0

    @property
    def logprob_bytes(self) -> int:
        """In its report."""
        sampled = 0 if self.logprobs is None else 1 + 2 * self.logprobs
        return 4 * (sampled + len(self.targets) * (1 + 2 * self.prompt_logprobs))


@dataclass(frozen=True)
class Report:
    """Answers an `Extra`. A table's row is a float32 log-probability, and then pairs of a token and its own."""

    logprobs: np.ndarray | None = None
    prompt_logprobs: np.ndarray | None = None
    error: str | None = None  # the request cannot go on, and its token means nothing


def read_logprobs(table: np.ndarray | None) -> list[Logprobs]:
    rows = [] if table is None else table.tolist()
    return [Logprobs(row[0], tuple(zip(map(int, row[1::2]), row[2::2], strict=True))) for row in rows]
