"""Brings a step's log-probabilities to the host, as the tables that a `Report` holds."""

import numpy as np
import torch
from torch import Tensor

from ktray.messages.generation import MOST_LOGPROBS

_LOWEST = -9999.0  # JSON has no infinity


class LogprobQueue:
    """Rows are taken in the order in which they were put, once the device has finished."""

    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self._likeliest = min(MOST_LOGPROBS, vocab_size)
        self._table = torch.empty((rows, 1 + 2 * self._likeliest), dtype=torch.float32, pin_memory=device.type != "cpu")
        self._put = self._taken = 0

    def put(self, logprobs: Tensor, tokens: Tensor) -> None:
        """[rows, vocabulary], and each row's own token. Ids are exact in float32, so one copy carries everything."""
        values, ids = logprobs.topk(self._likeliest)
        pairs = torch.stack([ids.float(), values], dim=2).flatten(1)
        rows = torch.cat([logprobs.gather(1, tokens.long()[:, None]), pairs], dim=1)
        self._table[self._put : self._put + len(rows)].copy_(rows, non_blocking=True)
        self._put += len(rows)

    def take(self, rows: int, likeliest: int) -> np.ndarray:
        table = self._table.numpy()[self._taken : self._taken + rows, : 1 + 2 * likeliest]
        self._taken += rows
        if self._taken == self._put:
            self.clear()
        return np.fmax(table, np.float32(_LOWEST))  # also in place of NaN

    def clear(self) -> None:
        self._put = self._taken = 0
