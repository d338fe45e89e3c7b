"""Seeded requests that schemathesis derives from /openapi.json, valid and not."""

import subprocess
import sys

import pytest

from ktray.messages.generation import Logprobs, Output
from tests.api.samples import TURN


def obliging(request):
    def scores(tokens, wanted):
        return () if wanted is None else (Logprobs(-1.0, ((0, -1.0),) * wanted),) * len(tokens)

    tokens = tuple(TURN.encode()[: request.max_tokens])
    return [
        Output(
            tokens, "length", 0, scores(tokens, request.logprobs), scores(request.prompt[1:], request.prompt_logprobs)
        )
    ]


def fuzz(url, folder, examples, phases):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", "--seed=1", "--workers=1"]
    command += [f"--max-examples={examples}", f"--phases={phases}", "--checks=not_a_server_error"]
    command += ["--request-timeout=120", "--suppress-health-check=all", "--generation-database=none", "--no-color"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(result.stdout[-6000:], result.stderr[-2000:])
    assert result.returncode == 0


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("examples", "phases"), [(10, "fuzzing"), pytest.param(100, "coverage,fuzzing", marks=pytest.mark.slow)]
)
def test_no_request_gives_a_server_error_or_hangs(agent, tmp_path, examples, phases):
    agent.engine.script = obliging
    fuzz(agent.url, tmp_path, examples, phases)
    assert agent.engine.requests
