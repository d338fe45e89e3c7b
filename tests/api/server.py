"""The real application on loopback, over an engine that follows a script."""

import asyncio
import http.client
import json
import socket
import threading
import warnings
from contextlib import closing, contextmanager

import anthropic
import ollama
import openai
import uvicorn

from ktray.api.app import create_app, drain
from ktray.api.models import ServedModel
from ktray.messages.generation import EngineLimits, Health, Output
from ktray.settings import Settings
from tests.chat.files import EOS

CONTEXT, VOCAB = 128, 300
PATIENCE = 30  # seconds; only a failing test waits this long
HANG = object()


def grouped(tokens, size, reason):
    starts = range(0, len(tokens), size)
    return [Output(tuple(tokens[at : at + size]), reason if at == starts[-1] else None) for at in starts]


class ScriptedEngine:
    """`script` holds outputs to yield, exceptions to raise, events to wait for and HANG.

    It may be a function from the request to those. `failure` fails the other methods. `state` and `families` are what
    it reports as its health and metrics.
    """

    def __init__(self, context):
        self._context, self.open = context, 0
        self.reset()

    def reset(self):
        self.script, self.failure, self.request = [Output(tuple(b"ok"), "length")], None, None
        self.requests, self.state, self.families = [], None, []
        self.hanging, self.closed = threading.Event(), threading.Event()
        # Held, so that only an explicit close, never the garbage collector, ends a generator.
        self._generators = []

    def generate(self, request):
        self.request = request
        self.requests.append(request)
        script = self.script(request) if callable(self.script) else self.script
        self._generators.append(self._follow(script, self.hanging, self.closed))
        return self._generators[-1]

    async def _follow(self, script, hanging, closed):
        self.open += 1
        try:
            for step in script:
                if step is HANG:
                    hanging.set()
                    await asyncio.Future()
                elif isinstance(step, threading.Event):
                    await asyncio.to_thread(step.wait, PATIENCE)
                elif isinstance(step, Exception):
                    raise step
                else:
                    yield step
        finally:
            self.open -= 1
            closed.set()

    async def limits(self):
        self.check()
        return EngineLimits(self._context, VOCAB)

    async def health(self):
        return self.state or (Health("failed", cause=str(self.failure)) if self.failure else Health("ok", 1))

    async def metrics(self):
        self.check()
        return self.families

    async def stats(self):
        self.check()
        return {"running": 3, "device": "cpu"}

    def check(self):
        if self.failure:
            raise self.failure


class Server:
    """`engine` and `codec` are those of the first model."""

    def __init__(self, models, app, runner, port):
        self.engines, self._app, self._runner = [model.engine for model in models], app, runner
        self.engine, self.codec = models[0].engine, models[0].codec
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        patient = {"api_key": "unused", "max_retries": 0, "timeout": PATIENCE}
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", **patient)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **patient)
        self.ollama = ollama.Client(self.url, timeout=PATIENCE)

    def says(self, text, size=1, reason="stop"):
        """Has the engine answer with this text, in outputs of so many bytes."""
        self.engine.script = grouped([*text.encode(), *[EOS] * (reason == "stop")], size, reason)

    @property
    def prompt(self):
        """The last, as text."""
        return b"".join(map(self.codec.spelling, self.engine.request.prompt)).decode()

    def complete(self, **fields):
        """The client calls this route deprecated, which says nothing about the server."""
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.client.completions.create(model="m", **fields)

    def send(self, method, path, body=None, headers=None):
        """Returns the open connection. `body` is bytes or JSON, and is labelled as `curl -d` labels it."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request(method, path, data, {"Content-Type": "application/x-www-form-urlencoded"} | (headers or {}))
        return connection

    def call(self, method, path, body=None, headers=None):
        with closing(self.send(method, path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def drain(self):
        """Returns a future, once the drain has begun."""
        self.call("GET", "/health/live")
        loop = self._runner.servers[0].get_loop()
        drained = asyncio.run_coroutine_threadsafe(drain(self._app), loop)
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(PATIENCE)
        return drained


@contextmanager
def serve(codec, settings=None, key=None, context=CONTEXT, wrap=lambda app: app, others=()):
    """`others` are further served models."""
    models = [ServedModel(ScriptedEngine(context), codec, settings or Settings(model="org/tiny")), *others]
    app = create_app(models, key)
    runner = uvicorn.Server(uvicorn.Config(wrap(app), log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(models, app, runner, listener.getsockname()[1])
        thread = threading.Thread(target=runner.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with server.client, server.anthropic:
                yield server
        finally:
            runner.should_exit = True
            thread.join(PATIENCE)
