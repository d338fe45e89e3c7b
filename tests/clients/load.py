"""A light HTTP client for loading a server from the cores that it runs on, and a watch on how the server bears it."""

import asyncio
import contextlib
import json
import time
from dataclasses import dataclass, field

import aiohttp

MIB = 1 << 20
_STEADY = {"prompt": "Once", "max_tokens": 100_000, "ignore_eos": True, "stream": True, "return_token_ids": True}


@dataclass
class Watch:
    """The longest times, in seconds, and the router's memory, in bytes."""

    health: float = 0.0
    pause: float = 0.0  # of a stream that runs all along
    memory_before: int = 0
    memory_peak: int = 0
    statuses: set[int] = field(default_factory=set)  # of /health

    @property
    def growth(self):
        return self.memory_peak - self.memory_before


def own_memory(process):
    """Without its libraries, and without Ray's object store, whose size is fixed."""
    memory = process.memory_info()
    return memory.rss - memory.shared


async def post(session, path, body):
    """The status, the body and the seconds that it took."""
    began, data = time.monotonic(), body if isinstance(body, bytes) else json.dumps(body).encode()
    async with session.post(path, data=data) as response:
        return response.status, await response.read(), time.monotonic() - began


def run_watched(server, name, scenario):
    """Awaits `scenario(session)` beside a stream and a probe of /health. Returns its result and the `Watch`."""
    (router,) = server.processes(":Router")
    watch = Watch(memory_before=own_memory(router))

    async def probe(session):
        while True:
            began = time.monotonic()
            async with session.get("/health") as response:
                await response.read()
            watch.health = max(watch.health, time.monotonic() - began)
            watch.statuses.add(response.status)
            await asyncio.sleep(0.1)

    async def measure():
        while True:
            watch.memory_peak = max(watch.memory_peak, own_memory(router))
            await asyncio.sleep(0.02)

    async def follow(stream):
        last = time.monotonic()
        async for line in stream.content:
            if b'"token_ids":[' in line and b'"token_ids":[]' not in line:  # a heartbeat has none
                watch.pause, last = max(watch.pause, time.monotonic() - last), time.monotonic()
        raise AssertionError("the steady stream ended")

    async def main():
        options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with (
            aiohttp.ClientSession(server.url, **options) as session,
            session.post("/v1/completions", json=_STEADY) as stream,
        ):
            await stream.content.readline()
            watchers = [asyncio.create_task(job) for job in (probe(session), measure(), follow(stream))]
            try:
                result = await scenario(session)
                await asyncio.sleep(3)  # for what is left to clear up, and for a probe that is under way
                return result
            finally:
                for task in watchers:
                    task.cancel()
                    with contextlib.suppress(asyncio.CancelledError):
                        await task

    result = asyncio.run(main())
    print(
        f"\n{name}: the router's memory went from {watch.memory_before // MIB} to at most {watch.memory_peak // MIB} "
        f"MiB; /health took at most {watch.health:.2f} s; another stream paused for at most {watch.pause:.2f} s"
    )
    server.wait_until_idle()
    return result, watch
