"""Small arrays that a step sends to the device while that is at work."""

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pageable memory may wait for the device. Torch reuses the pinned one only after it has been read."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
