"""Bounds the requests that are under way, and counts those that were served."""

from collections.abc import Iterator
from contextlib import contextmanager

from ktray.api.errors import ApiError


class Limit:
    """For one event loop. `holders` says what takes its places."""

    def __init__(self, capacity: int, holders: str) -> None:
        self.capacity, self._holders, self._taken = capacity, holders, 0

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """An idle server takes any request, since waiting could not help it."""
        if self._taken and self._taken + count > self.capacity:
            message = f"the queue is full, with {self._taken} {self._holders}; retry, or raise --max-queue"
            raise ApiError(message, code="rate_limit_exceeded", status=429)
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count


class Traffic(Limit):
    """Of one model."""

    def __init__(self, running: int, waiting: int) -> None:
        super().__init__(running + waiting, "answers running or waiting")
        # The engine gets so many of one request's choices at a time: enough to keep its batch full, and few enough
        # that other requests join its queue soon.
        self.choices_at_once = 2 * running
        self.totals = dict.fromkeys(("requests", "prompt_tokens", "cached_tokens", "completion_tokens"), 0)

    def count(self, prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> None:
        for name, more in zip(self.totals, (1, prompt_tokens, cached_tokens, completion_tokens), strict=True):
            self.totals[name] += more
