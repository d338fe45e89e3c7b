"""Real Granite behind `ktray serve`, shared by every test of this package."""

import anthropic
import ollama
import pytest

from tests.support.granite import GRANITE, granite_folder
from tests.support.server import Server

CONTEXT = 4096


@pytest.fixture(scope="package")
def server():
    granite_folder()
    with Server(GRANITE, "--context-length", CONTEXT) as server:
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=300)
        server.ollama = ollama.Client(server.url, timeout=300)
        yield server.wait_until_ready()
