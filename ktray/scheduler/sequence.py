"""A request inside the engine. Its tokens are the only state that matters; the rest can be computed again."""

import math
import time
from array import array

from ktray.attention.spec import PAGE_SIZE, pages_for
from ktray.messages.extras import Extra, Guidance, Report, read_logprobs
from ktray.messages.generation import FinishReason, Logprobs, Request, Steering
from ktray.messages.pages import Commit, Held, Opening, Span
from ktray.messages.step import Chunk, TokenSource

# Pages are asked for this many tokens early, so that no step waits for the KV-cache manager.
_LOOKAHEAD = PAGE_SIZE // 2


class Sequence:
    _unscored: range  # the positions of `_unreported` that no step in flight scores

    def __init__(self, number: int, request: Request) -> None:
        self.number = number
        self.request = request
        self.tokens = [*request.prompt, *request.answered]
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None  # which ends it too
        self.is_steered = request.steering != Steering()
        self.has_extras = self.is_steered or (request.logprobs, request.prompt_logprobs) != (None, None)
        # Those that have not been passed on.
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []
        self._unreported = range(0 if request.prompt_logprobs is None else len(request.prompt) - 1)  # positions
        self.cached_tokens = 0  # of the prompt, which it never had to compute
        self.furthest = 0  # the most tokens that have had their KV
        self.since = 0.0  # when it began to wait, or to run
        self.arrived_at = self.last_token_at = time.monotonic()
        self._final_length = len(request.prompt) + request.max_tokens
        self._forget_workers()

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self._unseen)

    @property
    def has_ended(self) -> bool:
        return bool(self.finish_reason or self.error)

    @property
    def uncomputed(self) -> int:
        """The very last token is never computed, as nothing follows it."""
        return 0 if self.length == self._final_length else self.length - self.computed

    @property
    def is_ending(self) -> bool:
        """Whether its last token is being sampled, and follows others."""
        return self.length == self._final_length and self.request.max_tokens > 1

    @property
    def runnable(self) -> int:
        pages = len(self.pages) if self._span.stop is None else self._span.stop
        return min(self.uncomputed, pages * PAGE_SIZE - self.computed)

    @property
    def lacks_pages(self) -> bool:
        return self.uncomputed > 0 and self.computed == len(self.pages) * PAGE_SIZE

    @property
    def pages_needed(self) -> int:
        return pages_for(min(self.length + _LOOKAHEAD, self._final_length - 1))

    @property
    def pages_wanted(self) -> int:
        return self.pages_needed - len(self.pages)

    @property
    def may_be_awaited(self) -> bool:
        """Whether it has pages to commit that the manager may have promised to others, or must walk on from."""
        return self._committed < min(self._stored // PAGE_SIZE, self._promised)

    @property
    def _full_pages(self) -> int:
        return min(self._stored, len(self.tokens)) // PAGE_SIZE

    def next_chunk(self, size: int) -> Chunk:
        start, end = self.computed, self.computed + size
        tokens = self._unseen[-1] if self._unseen else tuple(self.tokens[start:end])
        return Chunk(tokens, start, self.pages[: pages_for(end)], self.request.sampling if end == self.length else None)

    def advance(self, chunk: Chunk, sample_as: TokenSource) -> None:
        """For when a step takes `chunk` to the end of the model."""
        self.computed = chunk.end
        if chunk.sampling:
            self._unseen.append(sample_as)
        self.last_step, self.stalled = sample_as.step, 0.0

    def guidance(self) -> Guidance:
        request = self.request
        prompt = array("i", request.prompt if request.steering.repetition_penalty != 1 else ())
        answer = array("i", self.tokens[len(request.prompt) :])
        return Guidance(self.number, request.steering, request.stop_tokens, prompt.tobytes(), answer.tobytes())

    def next_extra(self, index: int, chunk: Chunk) -> Extra | None:
        """Goes with `advance`. A position that is computed again after a preemption is not scored again."""
        request, first = self.request, self._unscored.start
        count = len(range(first, min(chunk.end, self._unscored.stop)))
        self._unscored = self._unscored[count:]
        guide = self.number if chunk.sampling and self.is_steered else None
        logprobs = request.logprobs if chunk.sampling else None
        if not count:
            return None if guide is None and logprobs is None else Extra(index, guide, logprobs)
        targets = request.prompt[first + 1 : first + 1 + count]
        return Extra(index, guide, logprobs, targets, first - chunk.start, request.prompt_logprobs or 0)

    def take_report(self, report: Report) -> None:
        """Comes before the step's token."""
        if not self.has_ended:
            self.error = report.error
            self.logprobs += read_logprobs(report.logprobs)
            self.prompt_logprobs += (scored := read_logprobs(report.prompt_logprobs))
            self._unreported = self._unreported[len(scored) :]

    def accept(self, token: int) -> None:
        """Steps that were already in flight overshoot a stop; their tokens are dropped."""
        del self._unseen[0]
        if self.has_ended:
            return
        self.tokens.append(token)
        if token in self.request.stop_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) == self._final_length:
            self.finish_reason = "length"

    def open(self) -> Opening:
        self._told, self._promised = len(self.tokens), (len(self.tokens) - 1) // PAGE_SIZE
        if self._unscored:
            self._promised = self._unscored.start // PAGE_SIZE
        most_cached = self._promised if self._unscored else None
        tokens = array("i", self.tokens).tobytes()
        return Opening(self.number, self.request.cache_salt, tokens, most_cached, self.request.key_name)

    def enter(self, span: Span) -> None:
        """Passes over what the cache has."""
        self._span = span
        if (start := span.start * PAGE_SIZE) > self.computed:
            self.cached_tokens += max(0, min(start, len(self.request.prompt)) - max(self.computed, self.furthest))
            self.computed, self._committed = start, span.start
            self.store(start)

    def store(self, end: int) -> None:
        """For when the KV of so many tokens exists."""
        self._stored, self.furthest = end, max(end, self.furthest)

    def commit(self) -> Commit | None:
        """What is new. Tokens that overshot a stop are left out."""
        pages = self._full_pages
        if pages <= self._committed:
            return None
        tokens = self.tokens[self._told : pages * PAGE_SIZE]
        self._committed, self._told = pages, self._told + len(tokens)
        return Commit(self.number, pages, array("i", tokens).tobytes())

    def rewind(self) -> Held:
        """Goes back to its tokens, as the steps in flight will never return. Its full pages are still right."""
        tokens = array("i", self.tokens[: self._full_pages * PAGE_SIZE])
        pages = tuple(self.pages[: self._full_pages])
        held = Held(self.request.cache_salt, tokens.tobytes(), pages, self.request.key_name)
        self._forget_workers()
        return held

    def _forget_workers(self) -> None:
        self.forget_pages()
        self.is_ready = not self.is_steered  # or else its guide is not open yet
        self.turn_ends = math.inf
        self.steps_in_flight = 0
        self.last_step = -1
        self.stalled = 0.0  # estimated seconds of others' prompts that were scheduled after its last step
        self._unseen: list[TokenSource] = []  # tokens being sampled, which follow `tokens`
        self._unscored = self._unreported

    def forget_pages(self) -> None:
        self.pages = array("i")
        self.computed = 0  # tokens whose KV exists, or is being made by a step in flight
        self._stored = 0  # without those
        self._span = Span(0, 0)
        # What the manager knows: tokens, full pages, and the pages that it named before they were filled.
        self._told = self._committed = self._promised = 0
