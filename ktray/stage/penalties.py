"""A request's logit bias and penalties, kept for the few tokens that they touch."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from ktray.messages.generation import Steering
from ktray.stage.upload import upload

_BIAS, _REPETITION, _DEDUCTION = range(3)
_PROMPT, _ANSWER = range(2)
_LARGEST = 1e30  # within float32


class Penalties:
    def __init__(self, steering: Steering, prompt: np.ndarray) -> None:
        self._presence, self._frequency = steering.presence_penalty, steering.frequency_penalty
        self._repetition = min(max(steering.repetition_penalty, 1 / _LARGEST), _LARGEST)
        self._window = steering.penalty_window
        if self._window:
            prompt = prompt[-self._window :]
        # The tokens in the window, oldest first. The first so many of them are the prompt's.
        self._recent, self._prompt_tokens_left = deque(prompt.tolist() if self._window else ()), len(prompt)
        bias = dict(steering.logit_bias)
        self._tokens = np.union1d(prompt, np.array([*bias], np.int64))  # in order
        self._counts = np.zeros((2, len(self._tokens)), np.int32)
        self._counts[_PROMPT] = np.bincount(self._tokens.searchsorted(prompt), minlength=len(self._tokens))
        self._table = np.zeros((3, len(self._tokens)), np.float32)
        self._table[_BIAS, self._tokens.searchsorted([*bias])] = np.clip([*bias.values()], -_LARGEST, _LARGEST)
        self._table[_REPETITION] = np.where(self._counts[_PROMPT], self._repetition, 1)

    def accept(self, token: int) -> None:
        if (self._repetition, self._presence, self._frequency) == (1, 0, 0):
            return
        self._count(token, _ANSWER, 1)
        if self._window:
            self._recent.append(token)
            if len(self._recent) > self._window:
                self._count(self._recent.popleft(), _PROMPT if self._prompt_tokens_left > 0 else _ANSWER, -1)
                self._prompt_tokens_left -= 1

    def apply(self, logits: Tensor) -> None:
        """To one row. Results stay finite, since only a mask may rule a token out."""
        if not len(self._tokens):
            return
        tokens, table = upload(self._tokens, logits.device), upload(self._table, logits.device)
        values = logits.gather(0, tokens) + table[_BIAS]
        values = torch.where(values > 0, values / table[_REPETITION], values * table[_REPETITION])
        logits.scatter_(0, tokens, (values - table[_DEDUCTION]).nan_to_num(-_LARGEST))

    def _count(self, token: int, source: int, change: int) -> None:
        place = int(self._tokens.searchsorted(token))
        if token not in self._tokens[place : place + 1]:
            self._tokens = np.insert(self._tokens, place, token)
            self._counts = np.insert(self._counts, place, 0, axis=1)
            self._table = np.insert(self._table, place, 0, axis=1)
        self._counts[source, place] += change
        in_prompt, in_answer = self._counts[:, place].tolist()
        deduction = self._presence + in_answer * self._frequency if in_answer else 0
        self._table[_REPETITION, place] = self._repetition if in_prompt or in_answer else 1
        self._table[_DEDUCTION, place] = min(max(deduction, -_LARGEST), _LARGEST)
