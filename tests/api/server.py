"""The real application on loopback, over an engine that follows a script."""

import asyncio
import http.client
import json
import socket
import threading
import warnings
from contextlib import closing, contextmanager

import openai
import uvicorn

from ktray.api.app import create_app
from ktray.messages.generation import EngineLimits, Output

CONTEXT, VOCAB = 128, 300
PATIENCE = 30  # seconds; only a failing test waits this long
HANG = object()


class ScriptedEngine:
    """`script` holds outputs to yield, exceptions to raise, and HANG. `failure` fails the other methods."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.script, self.failure, self.request = [Output(tuple(b"ok"), "length")], None, None
        self.hanging, self.closed = threading.Event(), threading.Event()
        # Held, so that only an explicit close, never the garbage collector, ends a generator.
        self._generators = []

    def generate(self, request):
        self.request = request
        self._generators.append(self._follow(self.script, self.hanging, self.closed))
        return self._generators[-1]

    async def _follow(self, script, hanging, closed):
        try:
            for step in script:
                if step is HANG:
                    hanging.set()
                    await asyncio.Future()
                if isinstance(step, Exception):
                    raise step
                yield step
        finally:
            closed.set()

    async def limits(self):
        await self.check_health()
        return EngineLimits(CONTEXT, VOCAB)

    async def check_health(self):
        if self.failure:
            raise self.failure

    async def stats(self):
        await self.check_health()
        return {"running": 3, "device": "cpu"}


class Server:
    def __init__(self, engine, codec, port):
        self.engine, self.codec, self._port = engine, codec, port
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0, timeout=PATIENCE
        )

    def complete(self, **fields):
        """The client calls this route deprecated, which says nothing about the server."""
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.client.completions.create(model="m", **fields)

    def send(self, method, path, body=None):
        """Returns the open connection. `body` is bytes or JSON, and is labelled as `curl -d` labels it."""
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request(method, path, data, {"Content-Type": "application/x-www-form-urlencoded"})
        return connection

    def call(self, method, path, body=None):
        with closing(self.send(method, path, body)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)


@contextmanager
def serve(codec, defaults=None):
    engine = ScriptedEngine()
    runner = uvicorn.Server(uvicorn.Config(create_app(engine, codec, "org/tiny", defaults), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(engine, codec, listener.getsockname()[1])
        thread = threading.Thread(target=runner.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with server.client:
                yield server
        finally:
            runner.should_exit = True
            thread.join(PATIENCE)
