import functools

import pytest

from ktray.models.model import Model
from ktray.planner.planner import Planner
from tests.planner.machines import Machine
from tests.support.sparse import write_sparse
from tests.support.tiny import tiny_model


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.fixture(scope="package")
def planner_of(tmp_path_factory):
    """For "tiny" or a full-size download. Measuring a large model takes a while, so tests set its `cluster`."""

    @functools.cache
    def planner(name):
        if name == "tiny":
            return Planner(Model(tiny_model("deepseek_v3", "gguf-quant").path))
        return Planner(Model(write_sparse(tmp_path_factory.mktemp("model"), name)))

    return planner
