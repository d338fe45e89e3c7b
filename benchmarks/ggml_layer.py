"""One token through one layer of experts in ggml, by the libraries that come with `llama-cpp-python`."""

import ctypes
import functools
import importlib.util
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from ktray.weights.weight import Weight

_F32, _I32 = 0, 26


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "init": (_P, _InitParams),
    "free": (None, _P),
    "new_tensor_3d": (_P, _P, c_int, c_int64, c_int64, c_int64),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "swiglu_split": (_P, _P, _P, _P),
    "new_graph": (_P, _P),
    "build_forward_expand": (None, _P, _P),
    "get_data": (_P, _P),
    "set_no_alloc": (None, _P, c_bool),
    "log_set": (None, _P, _P),
    "backend_cpu_init": (_P,),
    "backend_cpu_reg": (_P,),
    "backend_cpu_set_n_threads": (None, _P, c_int),
    "backend_cpu_buffer_from_ptr": (_P, _P, c_size_t),
    "backend_free": (None, _P),
    "backend_get_device": (_P, _P),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_supports_op": (c_bool, _P, _P),
    "backend_buft_get_alloc_size": (c_size_t, _P, _P),
    "backend_buft_alloc_buffer": (_P, _P, c_size_t),
    "backend_buffer_get_base": (_P, _P),
    "backend_buffer_free": (None, _P),
    "backend_tensor_alloc": (c_int, _P, _P, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _P, _P),
}
_SILENCE = ctypes.CFUNCTYPE(None, c_int, c_char_p, _P)(lambda *_: None)


@functools.cache
def _library() -> ctypes.CDLL:
    package = importlib.util.find_spec("llama_cpp")
    if package is None or package.origin is None:
        raise SystemExit("this needs llama-cpp-python, which the `peers` extra installs")
    library = ctypes.CDLL(str(Path(package.origin).parent / "lib" / "libggml-cpu.so"))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"ggml_{name}")
        function.restype, function.argtypes = result, arguments
    library.ggml_log_set(ctypes.cast(_SILENCE, _P), None)
    return library


def repacking_buffer_types() -> list[int]:
    """Where llama.cpp copies weights of some types by default, in an order that suits its kernels."""
    ggml = _library()
    backend = ggml.ggml_backend_cpu_init()
    address = ggml.ggml_backend_reg_get_proc_address(ggml.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
    found = ctypes.CFUNCTYPE(ctypes.POINTER(_P), _P)(address)(ggml.ggml_backend_get_device(backend))
    ggml.ggml_backend_free(backend)
    types: list[int] = []
    while found[len(types)]:
        types.append(found[len(types)])
    return types


class GgmlLayer:
    """`weights` are gate, up and down, each [experts, rows, columns]. Without a buffer type they are read in place."""

    def __init__(self, weights: Sequence[Weight], top_k: int, threads: int, buffer_type: int | None = None) -> None:
        ggml = self._ggml = _library()
        self._backend = ggml.ggml_backend_cpu_init()
        ggml.ggml_backend_cpu_set_n_threads(self._backend, threads)
        self._context = context = ggml.ggml_init(_InitParams(32 << 20, None, True))
        self._buffers: list[int] = []
        gate, up, down = tensors = [self._place(weight, buffer_type) for weight in weights]

        ggml.ggml_set_no_alloc(context, False)
        hidden = weights[0].shape[-1]
        x, ids = (
            ggml.ggml_new_tensor_3d(context, _F32, hidden, 1, 1),
            ggml.ggml_new_tensor_3d(context, _I32, top_k, 1, 1),
        )
        gates, ups = (ggml.ggml_mul_mat_id(context, weight, x, ids) for weight in (gate, up))
        out = ggml.ggml_mul_mat_id(context, down, ggml.ggml_swiglu_split(context, gates, ups), ids)
        self._graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(self._graph, out)
        self._x, self._ids = self._view(x, ctypes.c_float, hidden), self._view(ids, ctypes.c_int32, top_k)
        self._out = self._view(out, ctypes.c_float, top_k, hidden)

        self.is_supported = all(ggml.ggml_backend_supports_op(self._backend, node) for node in (gates, ups, out))
        if self.is_supported and buffer_type:
            for tensor, weight in zip(tensors, weights, strict=True):
                ggml.ggml_backend_tensor_set(tensor, weight.data.ctypes.data, 0, weight.data.size)

    def run(self, x: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Each chosen expert's output, [top_k, hidden], valid until the next call."""
        self._x[:], self._ids[:] = x, ids
        if status := self._ggml.ggml_backend_graph_compute(self._backend, self._graph):
            raise RuntimeError(f"ggml's graph failed with status {status}")
        return self._out

    def close(self) -> None:
        for buffer in self._buffers:
            self._ggml.ggml_backend_buffer_free(buffer)
        self._ggml.ggml_free(self._context)
        self._ggml.ggml_backend_free(self._backend)

    def _place(self, weight: Weight, buffer_type: int | None) -> int:
        ggml = self._ggml
        tensor = ggml.ggml_new_tensor_3d(self._context, weight.type.id, *reversed(weight.shape))
        if buffer_type:
            size = ggml.ggml_backend_buft_get_alloc_size(buffer_type, tensor)
            buffer = ggml.ggml_backend_buft_alloc_buffer(buffer_type, size)
        else:
            buffer = ggml.ggml_backend_cpu_buffer_from_ptr(weight.data.ctypes.data, weight.data.size)
        self._buffers.append(buffer)
        ggml.ggml_backend_tensor_alloc(buffer, tensor, ggml.ggml_backend_buffer_get_base(buffer))
        return tensor

    def _view(self, tensor: int, element: Any, *shape: int) -> np.ndarray:
        return np.ctypeslib.as_array(ctypes.cast(self._ggml.ggml_get_data(tensor), ctypes.POINTER(element)), shape)
