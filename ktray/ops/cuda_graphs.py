"""Records kernels as CUDA graphs that share one pool of memory."""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ktray.ops.nvrtc import overlapping


@dataclass(frozen=True)
class _Replay:
    graph: torch.cuda.CUDAGraph
    result: Tensor
    run: Callable[[], Tensor]  # keeps alive the tensors whose addresses the graph holds

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.result


class Graphs:
    """The pool is smallest when the largest graph is captured first, since later ones reuse its blocks."""

    def __init__(self, overlap: bool) -> None:
        """With `overlap`, a kernel may start, and fetch its weights, while the previous one still runs."""
        self._overlap = overlap
        self._stream = torch.cuda.Stream()
        # A pool lives only as long as one of its graphs.
        self._latest: torch.cuda.CUDAGraph | None = None

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        pool = None if self._latest is None else self._latest.pool()
        torch.cuda.synchronize()
        # Collecting another graph or pinned memory makes calls that would invalidate the capture.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.stream(self._stream), overlapping(self._overlap):
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    result = _borrow(run())
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        self._latest = graph
        return _Replay(graph, result, run)


def _borrow(tensor: Tensor) -> Tensor:
    """A view that leaves the memory to the next capture. Logits for 64 batch sizes would take 1.3 GB."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
