import pytest

from ktray.chat.codec import load_codec
from tests.api.server import serve
from tests.chat.files import write_folder


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    with serve(load_codec(write_folder(tmp_path_factory.mktemp("model")))) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Its tokenizer has one token per byte."""
    shared_server.engine.reset()
    return shared_server


@pytest.fixture
def bare_server(tmp_path):
    """A server that has had no request yet, for a model without a tokenizer."""
    with serve(load_codec(tmp_path)) as server:
        yield server
