import pytest

from ktray.api.models import ServedModel
from ktray.chat.codec import load_codec
from ktray.settings import Settings
from tests.api.samples import AGENT_CONTEXT, AGENT_TEMPLATE
from tests.api.server import ScriptedEngine, serve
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


@pytest.fixture(scope="package")
def agent_codec(tmp_path_factory):
    return load_codec(write_folder(tmp_path_factory.mktemp("agent"), chat_template=AGENT_TEMPLATE))


@pytest.fixture(scope="package")
def shared_agent(agent_codec):
    with serve(agent_codec, context=AGENT_CONTEXT) as server:
        yield server


@pytest.fixture
def agent(shared_agent):
    """A server whose model reasons and calls tools."""
    shared_agent.engine.reset()
    return shared_agent


@pytest.fixture(scope="package")
def shared_pair(shared_server, agent_codec):
    small = {"max_batch_size": 1, "max_queue": 1}
    agent = ServedModel(ScriptedEngine(AGENT_CONTEXT), agent_codec, Settings(model="org/agent", max_tokens=7, **small))
    with serve(shared_server.codec, Settings(model="org/tiny", **small), others=[agent]) as server:
        yield server


@pytest.fixture
def pair(shared_pair):
    """Serves the models of `server` and `agent`, as org/tiny and org/agent, each with two places."""
    for engine in shared_pair.engines:
        engine.reset()
    return shared_pair


@pytest.fixture
def bare_server(tmp_path):
    """A server that has had no request yet, for a model without a tokenizer."""
    with serve(load_codec(tmp_path)) as server:
        yield server
