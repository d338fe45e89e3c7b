"""The command, against the real HTTP application over an engine that only keeps time."""

import asyncio
import json
import random
import re
from contextlib import nullcontext
from dataclasses import asdict

import pytest
import typer
from typer.testing import CliRunner

from ktray.chat.codec import load_codec
from ktray.cli.bench import command
from ktray.cli.spawn import free_port
from ktray.errors import KtrayError, UnavailableError
from ktray.messages.generation import Output
from ktray.messages.rates import Rates
from tests.api.server import CONTEXT, VOCAB, serve
from tests.cli.test_bench_limits import STREAMING, WORK

STEP = 0.01
BRIEF = ("--prefill", "32", "--concurrency", "1,2", "--tokens", "24", "--repeats", "1")


class PacedEngine:
    """Runs two requests at once, and counts each token as a step of its own."""

    def __init__(self):
        self.requests, self._steps, self._places = [], 0, asyncio.Semaphore(2)
        self.rates = STREAMING

    async def generate(self, request):
        self.requests.append(request)
        async with self._places:
            for left in reversed(range(request.max_tokens)):
                await asyncio.sleep(STEP)
                self._steps += 1
                yield Output((random.randrange(VOCAB),), None if left else "length")

    async def stats(self):
        return {
            "decode_steps": self._steps,
            "decode_tokens": self._steps,
            "decode_stage_seconds": self._steps * 0.003,
            "decode_expert_seconds": self._steps * 0.002,
            "decode_exchange_seconds": self._steps * 0.00025,
            "decode_expert_layers": self._steps,
            "decode_experts_read": self._steps * 5,
            "decode_experts_uploaded": self._steps,
            "decode_experts_cached": self._steps * 2,
            "preemptions": 0,
            "device": "RTX 3090",
            "gpu_bytes": 3 * 2**30,
            "experts": 128,
            "experts_per_token": 8,
            "vocab_size": VOCAB,
            "context_length": CONTEXT,
            "rates": asdict(self.rates),
            "work": asdict(WORK),
        }


@pytest.fixture
def server(tmp_path):
    with serve(load_codec(tmp_path)) as server:
        paced = PacedEngine()
        server.engine.generate, server.engine.stats = paced.generate, paced.stats
        server.paced, server.url = paced, str(server.client.base_url)
        yield server


def bench(*arguments):
    app = typer.Typer()
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(command.bench)
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_json_has_a_row_per_length_and_concurrency(server):
    report = json.loads(bench(server.url, *BRIEF, "--json"))

    assert (report["model"], report["device"], report["gpu_bytes"]) == ("org/tiny", "RTX 3090", 3 * 2**30)
    assert [row["tokens"] for row in report["prefill"]] == [32]
    assert report["prefill"][0]["first_token_ms"] >= 1000 * STEP
    assert [row["concurrency"] for row in report["decode"]] == [1, 2]
    for row in report["decode"]:
        assert (row["expert_ms"], row["stage_ms"], row["experts_used"]) == pytest.approx((2, 0.75, 8))
        assert row["limit"] == {"tokens_per_second": pytest.approx(1000 / 5.8), "bound_by": "PCIe + host memory"}


def test_tables_fit_a_narrow_terminal(server, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    text = bench(server.url, *BRIEF)

    assert "org/tiny on RTX 3090, using 3.0 GiB of GPU memory" in text
    assert len(re.findall(r"8\.0 \(8\.0\) +25% +12%", text)) == 2
    assert len(re.findall(r"172\.4 +\d+% +PCIe \+ host memory", text)) == 2
    assert re.search(r"CPU and PCIe at once +12\.5", text)
    assert "…" not in text


def test_a_server_that_measured_nothing_still_gets_its_figures(server):
    server.paced.rates = Rates()

    assert bench(server.url, *BRIEF).count("not measured") == 3


def test_every_request_has_its_own_prompt_and_seed(server):
    bench(server.url, *BRIEF)

    requests = server.paced.requests
    assert len({r.prompt for r in requests}) == len({r.sampling.seed for r in requests}) == len(requests) == 8
    assert {r.sampling.temperature for r in requests} == {1}


def test_a_run_that_a_hitch_spoils_is_repeated(server):
    async def generate(request):
        if len(server.paced.requests) == 1:  # after the warm-up
            server.paced.requests.append(request)
            yield Output((1,) * request.max_tokens, "length")
        else:
            async for output in server.paced.generate(request):
                yield output

    server.engine.generate = generate

    report = json.loads(bench(server.url, *BRIEF, "--prefill", "", "--concurrency", "1", "--json"))

    assert report["decode"][0]["experts_used"] == 8
    assert len(server.paced.requests) == 3


def test_a_proxy_is_not_used_for_loopback(server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")

    assert "Prefill" in bench(server.url, "--prefill", "8", "--concurrency", "")


def test_a_model_is_served_with_the_options_that_bench_does_not_know(server, monkeypatch):
    calls = []
    monkeypatch.setattr(command, "spawned_server", lambda *call: calls.append(call) or nullcontext(server.url))

    bench("org/model", "--stages", "2", "--prefill", "8", "--concurrency", "")

    assert calls == [("org/model", ["--stages", "2"])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--prefill", "128"), "--prefill 128 needs a context of 129 tokens, the server has 128"),
        (("--prefill", "", "--tokens", "120"), "--tokens 120 needs a context of 136 tokens"),
        ((*BRIEF, "--concurrency", "3"), "did not decode 3 sequences at once"),
        (("--prefill", "8,x"), "positive whole numbers"),
        (("--stages", "2"), "does not know --stages 2"),
        (("--layers", "2"), "need --synthetic"),
        (("--expert-type", "Q2_K"), "need --synthetic"),
        (("--synthetic", "qwen3-30b"), "must be a new .gguf path"),
    ],
)
def test_what_cannot_be_measured_is_explained(server, arguments, message):
    with pytest.raises(KtrayError, match=message):
        bench(server.url, *arguments)


@pytest.mark.parametrize("tokens_first", [0, 1])
def test_the_reason_that_a_server_fails_is_passed_on(server, tokens_first):
    del server.engine.generate
    server.engine.script = [Output((1,))] * tokens_first + [UnavailableError("stage 0 died")]

    with pytest.raises(KtrayError, match="stage 0 died"):
        bench(server.url, "--prefill", "")


def test_an_unreachable_server_is_named():
    url = f"http://127.0.0.1:{free_port()}"

    with pytest.raises(KtrayError, match=f"cannot reach {url}"):
        bench(url)
