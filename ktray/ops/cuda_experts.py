"""Routed experts whose weights are on the GPU. kernels/gpu/experts.cu explains pairs and places."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ktray.ops.base import Matrix
from ktray.ops.cuda_inputs import PACK, Activations, Inputs
from ktray.ops.cuda_linear import BUSY_TILES, MAX_GEMV_TOKENS, Selection, divide_up, gemm, gemv, products
from ktray.ops.cuda_types import GEMM_ROWS, LARGE_TILE, SMALL_TILE, type_kernels
from ktray.ops.expert_scratch import MOST_CHOICES
from ktray.ops.nvrtc import Kernel
from ktray.ops.routing import MAX_GPU_EXPERTS
from ktray.weights.quant import F32, QuantType

_SORT = Kernel("experts.cu", "ktray::sort_pairs", overlaps=True)
_ADD = Kernel("experts.cu", "ktray::add_results", overlaps=True)


def kernels_for(types: Iterable[QuantType]) -> list[Kernel]:
    typed = [type_kernels(quant) for quant in set(types)]
    return [_SORT, _ADD, PACK, *(kernel for each in typed for kernel in (each.gemv[1], *each.gemm.values()))]


@dataclass(frozen=True)
class ExpertBank:
    """Some experts of one shape on the GPU, each in a slot."""

    gate: Matrix  # data is [slots, width, row bytes], contiguous
    up: Matrix
    downs: tuple[Matrix, ...]  # `down` cut along its columns into consecutive pieces, each [slots, hidden, row bytes]


@dataclass(frozen=True)
class _Tokens:
    x: Activations
    choices: Tensor
    weights: Tensor


class RoutedTokens:
    """float32 [T, hidden], with each token's int32 choices of experts and their weights, both [T, top_k].

    A token chooses an expert once at most, and the choices name no more experts than a layer may have.
    """

    def __init__(self, x: Tensor, choices: Tensor, weights: Tensor) -> None:
        self._x, self._choices, self._weights = x, choices, weights
        self._parts: dict[int, list[_Tokens]] = {}

    def add_to(self, residual: Tensor, bank: ExpertBank, first: int = 0, counts: np.ndarray | None = None) -> None:
        """Adds the weighted result of every choice that falls in the bank, whose slot 0 is choice `first`.

        `counts`, the number of choices of each slot, allows tight grids. Without it the call can be captured.
        """
        tokens, top_k = self._choices.shape
        # With few tokens, few share an expert, and it is quicker to read it again than to sort them.
        tiled = tokens > MAX_GEMV_TOKENS and all(m.type.id != F32.id for m in (bank.gate, bank.up, *bank.downs))
        if counts is not None and not counts.any():
            return
        step = min(tokens, MOST_CHOICES if tiled and counts is not None else MOST_CHOICES // top_k)
        for index, part in enumerate(self._split(step)):
            rows = residual if step == tokens else residual[index * step : (index + 1) * step]
            if not tiled:
                _Pairs(part, bank, first).add_to(rows)
            elif counts is None:
                _SortedPairs(part, bank, first, None).add_to(rows)
            else:
                bounds = np.minimum(counts, part.x.tokens) if step < tokens else counts
                for start, some, their_bounds in _bounded(bank, bounds):
                    _SortedPairs(part, some, first + start, their_bounds).add_to(rows)

    def _split(self, step: int) -> list[_Tokens]:
        """The parts are kept, because they keep their packed activations."""
        if step not in self._parts:
            whole = self._x, self._choices, self._weights
            parts = [whole] if step == self._x.shape[0] else zip(*(tensor.split(step) for tensor in whole), strict=True)
            self._parts = {step: [_Tokens(Activations(x), choices, weights) for x, choices, weights in parts]}
        return self._parts[step]


def _bounded(bank: ExpertBank, counts: np.ndarray) -> Iterator[tuple[int, ExpertBank, np.ndarray]]:
    """Ranges of slots whose choices fit the scratch space: the first slot, their bank and their counts."""
    ends = counts.cumsum()
    if ends[-1] <= MOST_CHOICES:
        yield 0, bank, counts
        return
    start = done = 0
    while done < ends[-1]:
        stop = int(ends.searchsorted(done + MOST_CHOICES, "right"))
        gate, up, *downs = (replace(m, data=m.data[start:stop]) for m in (bank.gate, bank.up, *bank.downs))
        yield start, ExpertBank(gate, up, tuple(downs)), counts[start:stop]
        start, done = stop, int(ends[stop - 1])


class _Pairs:
    """Multiplies each pair by itself."""

    def __init__(self, tokens: _Tokens, bank: ExpertBank, first: int) -> None:
        self._tokens, self._bank, self._first = tokens, bank, first
        self._slots, self._top_k = bank.gate.data.shape[0], tokens.choices.shape[1]
        self._rows = tokens.choices.numel()  # of each intermediate result
        self._places: Tensor | None = None

    def add_to(self, residual: Tensor) -> None:
        tokens, bank = self._tokens, self._bank
        count, hidden = residual.shape
        both = residual.new_empty((self._rows, 2 * bank.gate.rows))
        self._multiply(tokens.x, (bank.gate, bank.up), both, column=None)
        inner, results, column = Activations(both, gated=True), residual.new_empty((self._rows, hidden)), 0
        for down in bank.downs:
            self._multiply(inner, (down,), results, column)
            column += down.columns
        grid = count, divide_up(hidden, 1024) if count < BUSY_TILES else 1
        selection = self._places, tokens.choices, tokens.weights, self._top_k, self._first, self._slots
        _ADD(grid, 256, residual, residual.stride(0), results, *selection, hidden)

    def _multiply(self, x: Activations, weights: Sequence[Matrix], y: Tensor, column: int | None) -> None:
        """`x` has a row for each token. Or it has one for each place, and the weights start at `column` of it."""
        repeats = self._top_k if column is None else 1
        selection = Selection(self._tokens.choices.data_ptr(), None, None, self._first, self._slots, repeats)
        for kernels, product in products(weights, y, 1.0, accumulate=bool(column)):
            gemv(kernels, 1, _skip(x.as_given(), 4 * (column or 0)), product, selection)


class _SortedPairs(_Pairs):
    """Multiplies the pairs of each expert together, on tensor cores. `counts` may be more than the truth."""

    def __init__(self, tokens: _Tokens, bank: ExpertBank, first: int, counts: np.ndarray | None) -> None:
        super().__init__(tokens, bank, first)
        pairs = self._rows
        if counts is None:
            experts = min(self._slots, pairs, MAX_GPU_EXPERTS)
            self._tile = SMALL_TILE if pairs <= SMALL_TILE * experts // 2 else LARGE_TILE
            self._runs = min(pairs, pairs // self._tile + experts)
        else:
            chosen = counts[counts > 0].tolist()
            small, large = (sum(-(-count // tile) for count in chosen) for tile in (SMALL_TILE, LARGE_TILE))
            # Each run decodes its expert again, but more blocks of small tiles fit a multiprocessor.
            busy = large * divide_up(2 * bank.gate.rows, GEMM_ROWS) >= BUSY_TILES
            self._tile, self._runs = (LARGE_TILE, large) if busy and 2 * small > 3 * large else (SMALL_TILE, small)
            self._rows = sum(chosen)
        new = tokens.choices.new_empty
        self._run_table, self._places, self._sources = new(3 * self._runs), new(pairs), new(self._rows)
        results = self._run_table, self._places, self._sources
        choices = tokens.choices, pairs, self._top_k, first, self._slots
        _SORT(1, 2 * MAX_GPU_EXPERTS, *results, *choices, self._tile, self._runs)

    def _multiply(self, x: Activations, weights: Sequence[Matrix], y: Tensor, column: int | None) -> None:
        selection = Selection(None, self._run_table.data_ptr(), self._sources.data_ptr() if column is None else None)
        for kernels, product in products(weights, y, 1.0, accumulate=bool(column)):
            inputs = _skip(x.packed(kernels.operands), 2 * (column or 0))
            gemm(kernels, self._tile, inputs, product, selection, self._runs)


def _skip(inputs: Inputs, size: int) -> Inputs:
    """Without the first `size` bytes of each row."""
    if size:
        inputs = Inputs.from_buffer_copy(inputs)
        inputs.data += size
    return inputs
