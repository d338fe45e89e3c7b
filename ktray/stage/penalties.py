"""A request's logit bias and penalties, kept for the few tokens that they touch."""

import numpy as np
import torch
from torch import Tensor

from ktray.messages.generation import Steering
from ktray.stage.upload import upload

_BIAS, _REPETITION, _DEDUCTION = range(3)
_LARGEST = 1e30  # within float32


class Penalties:
    def __init__(self, steering: Steering, prompt: np.ndarray) -> None:
        self._presence, self._frequency = steering.presence_penalty, steering.frequency_penalty
        self._repetition = min(max(steering.repetition_penalty, 1 / _LARGEST), _LARGEST)
        self._counts: dict[int, int] = {}  # in the answer
        bias = dict(steering.logit_bias)
        self._tokens = np.union1d(prompt, np.array([*bias], np.int64))  # in order
        self._table = np.zeros((3, len(self._tokens)), np.float32)
        self._table[_BIAS, self._tokens.searchsorted([*bias])] = np.clip([*bias.values()], -_LARGEST, _LARGEST)
        self._table[_REPETITION] = np.where(np.isin(self._tokens, prompt), self._repetition, 1)

    def accept(self, token: int) -> None:
        if (self._repetition, self._presence, self._frequency) == (1, 0, 0):
            return
        place = int(self._tokens.searchsorted(token))
        if token not in self._tokens[place : place + 1]:
            self._tokens, self._table = np.insert(self._tokens, place, token), np.insert(self._table, place, 0, axis=1)
        count = self._counts[token] = self._counts.get(token, 0) + 1
        self._table[_REPETITION, place] = self._repetition
        self._table[_DEDUCTION, place] = min(max(self._presence + count * self._frequency, -_LARGEST), _LARGEST)

    def apply(self, logits: Tensor) -> None:
        """To one row. Results stay finite, since only a mask may rule a token out."""
        if not len(self._tokens):
            return
        tokens, table = upload(self._tokens, logits.device), upload(self._table, logits.device)
        values = logits.gather(0, tokens) + table[_BIAS]
        values = torch.where(values > 0, values / table[_REPETITION], values * table[_REPETITION])
        logits.scatter_(0, tokens, (values - table[_DEDUCTION]).nan_to_num(-_LARGEST))
