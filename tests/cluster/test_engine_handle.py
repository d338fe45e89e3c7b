"""The router's client for the engine, over a stand-in for Serve's handle."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.exceptions import RayActorError

from ktray.cluster import engine_deployment
from ktray.cluster.engine_deployment import EngineHandle
from ktray.errors import UnavailableError
from ktray.messages.generation import EngineLimits, Output, Request

ANSWER = [Output((1,)), Output((2,), "length")]


class Handle:
    """Like Serve's, it holds calls for as long as there is no replica."""

    def __init__(self):
        self.replica, self.prefilled = asyncio.Event(), asyncio.Event()
        self.replica.set()
        self.prefilled.set()
        self.context, self.error, self.asked, self.cancelled = 100, None, 0, 0
        self.limits = SimpleNamespace(remote=lambda: asyncio.ensure_future(self._limits()))

    def options(self, **_):
        return self

    def remote(self, request):
        self._outputs = iter(ANSWER)
        return self

    def cancel(self):
        self.cancelled += 1

    async def __anext__(self):
        await self.replica.wait()
        await self.prefilled.wait()
        if self.error:
            raise self.error
        if output := next(self._outputs, None):
            return output
        raise StopAsyncIteration

    async def _limits(self):
        self.asked += 1
        await self.replica.wait()
        return EngineLimits(self.context, 10)


async def answer(engine):
    await engine.limits()
    return [output async for output in engine.generate(Request((1,), 2))]


def test_limits_are_asked_for_once_and_again_after_a_failure():
    async def scenario():
        engine = EngineHandle(handle := Handle())
        assert [await answer(engine), await answer(engine)] == [ANSWER] * 2
        assert (handle.asked, handle.cancelled) == (1, 0)
        handle.error, handle.context = RayActorError(), 50
        with pytest.raises(UnavailableError, match="the engine died"):
            await answer(engine)
        assert (await engine.limits()).context_length == 50

    asyncio.run(scenario())


def test_a_request_outwaits_a_long_prompt_but_not_an_absent_engine(monkeypatch):
    monkeypatch.setattr(engine_deployment, "_DOUBT_SECONDS", 0)

    async def scenario():
        engine = EngineHandle(handle := Handle())
        handle.prefilled.clear()
        request = asyncio.ensure_future(answer(engine))
        while handle.asked < 2:
            await asyncio.sleep(0)
        handle.prefilled.set()
        assert await request == ANSWER

        monkeypatch.setattr(engine_deployment, "_ADMISSION_SECONDS", 0)
        handle.replica.clear()
        with pytest.raises(UnavailableError, match="loading the model"):
            await answer(engine)
        assert handle.cancelled == 1

    asyncio.run(scenario())
