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

from ktray.api.app import create_app
from ktray.messages.generation import EngineLimits, Output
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

    It may be a function from the request to those. `failure` fails the other methods.
    """

    def __init__(self, context):
        self._context, self.open = context, 0
        self.reset()

    def reset(self):
        self.script, self.failure, self.request = [Output(tuple(b"ok"), "length")], None, None
        self.requests = []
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
        await self.check_health()
        return EngineLimits(self._context, VOCAB)

    async def check_health(self):
        if self.failure:
            raise self.failure

    async def stats(self):
        await self.check_health()
        return {"running": 3, "device": "cpu"}


class Server:
    def __init__(self, engine, codec, port):
        self.engine, self.codec, self.port, self.url = engine, codec, port, f"http://127.0.0.1:{port}"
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


@contextmanager
def serve(codec, settings=None, key=None, context=CONTEXT, wrap=lambda app: app):
    engine = ScriptedEngine(context)
    app = create_app(engine, codec, settings or Settings(model="org/tiny"), key)
    runner = uvicorn.Server(uvicorn.Config(wrap(app), log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(engine, codec, listener.getsockname()[1])
        thread = threading.Thread(target=runner.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with server.client, server.anthropic:
                yield server
        finally:
            runner.should_exit = True
            thread.join(PATIENCE)
