"""A request inside the engine. Its tokens are the only state that matters; the rest can be computed again."""

from array import array

from ktray.attention.spec import PAGE_SIZE, pages_for
from ktray.messages.generation import FinishReason, Request
from ktray.messages.step import Chunk, TokenSource

# Pages are asked for this many tokens early, so that no step waits for the KV-cache manager.
_LOOKAHEAD = PAGE_SIZE // 2


class Sequence:
    def __init__(self, number: int, request: Request) -> None:
        self.number = number
        self.request = request
        self.tokens = list(request.prompt)
        self.finish_reason: FinishReason | None = None
        self.pages = array("i")
        self.computed = 0  # tokens whose KV exists, or is being made by a step in flight
        self.steps_in_flight = 0
        self.last_step = -1
        self.stalled = 0.0  # estimated seconds of others' prompts that were scheduled after its last step
        self._unseen: list[TokenSource] = []  # tokens being sampled, which follow `tokens`
        self._final_length = len(request.prompt) + request.max_tokens

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self._unseen)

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
        return min(self.uncomputed, len(self.pages) * PAGE_SIZE - self.computed)

    @property
    def pages_wanted(self) -> int:
        return pages_for(min(self.length + _LOOKAHEAD, self._final_length - 1)) - len(self.pages)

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

    def accept(self, token: int) -> None:
        """Steps that were already in flight overshoot a stop; their tokens are dropped."""
        del self._unseen[0]
        if self.finish_reason:
            return
        self.tokens.append(token)
        if token in self.request.stop_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) == self._final_length:
            self.finish_reason = "length"

    def forget_pages(self) -> None:
        self.pages, self.computed = array("i"), 0
