import os

import pytest
import torch

from ktray.cluster.environment import LOOPBACK, NO_REPORTS

# Ray reads these when it is imported, which the first test module may do.
os.environ.update(NO_REPORTS | LOOPBACK)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps tests that share a server or a model in one worker, so that it is set up once."""
    for item in items:
        shares_ray = item.path.parent.name in ("clients", "cluster")
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name if shares_ray else item.module.__name__))
