"""What the codes of the IQ types stand for. The CPU kernels ask for a type's codebook when they first meet it."""

import gguf
import numpy as np
from gguf import quants

_FOLDED = 512


def packed_codebook(type_id: int) -> bytes:
    """In the layout of `Codebook`, in kernels/cpu/kernels.h."""
    name = gguf.GGMLQuantizationType(type_id).name
    if name.startswith("IQ4"):
        return bytes(2 * _FOLDED) + np.array(quants.IQ4_NL.kvalues, np.int8).tobytes()

    source = getattr(quants, name)
    source.init_grid()
    # The top bit of a code is its sign.
    levels = np.zeros((2, 8), np.int8)
    levels[:, : len(source.grid_map)] = np.outer([1, -1], source.grid_map)

    codes = np.searchsorted(source.grid_map, source.grid).astype(np.uint8).reshape(source.grid_shape[0], -1, 4)
    if codes.shape[1] == 2:
        points, free_bit = codes[:, 0] | codes[:, 1] << 4, 2
    else:
        points, free_bit = codes[:, 0], 4
    folded = np.resize(points[:, :2] | points[:, 2:] << free_bit, (_FOLDED, 2))
    return folded.tobytes() + levels.tobytes() + points.tobytes()
