import os

import pytest
import torch

from ktray.cluster.environment import LOOPBACK, NO_REPORTS

# Ray reads these when it is imported, which the first test module may do.
os.environ.update(NO_REPORTS | LOOPBACK)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
