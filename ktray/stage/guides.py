"""The last stage's state for steered requests. It depends on nothing but a request and the tokens sampled for it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from ktray.chat.codec import load_codec
from ktray.errors import ModelError, RequestError
from ktray.messages.extras import MAX_ERROR_BYTES, Guidance
from ktray.planner.plan import DeploymentPlan
from ktray.stage.constraint import Constraint, Lexicon
from ktray.stage.penalties import Penalties
from ktray.stage.upload import upload


class Guide:
    """Steers one request. Steps in flight go past a stop or an error, and it leaves those alone."""

    def __init__(self, guidance: Guidance, constraint: Constraint | None) -> None:
        self.error: str | None = None
        self._penalties = Penalties(guidance.steering, np.frombuffer(guidance.prompt, np.int32))
        self._constraint, self._min_p, self._stop_tokens = constraint, guidance.steering.min_p, guidance.stop_tokens
        self._has_ended = False

    def steer(self, logits: Tensor, temperature: float) -> None:
        """Changes one row in place, without waiting for the device."""
        if self._has_ended:
            return
        self._penalties.apply(logits)
        with self._failing_alone():
            if self._constraint and (banned := self._constraint.banned()) is not None:
                rule_out(logits, banned)
        if self._min_p and temperature:
            floor = logits.amax() + max(temperature * math.log(self._min_p), -1e30)
            logits.masked_fill_(logits < floor, -math.inf)

    def accept(self, token: int) -> None:
        self._has_ended |= token in self._stop_tokens
        if self._has_ended:
            return
        self._penalties.accept(token)
        with self._failing_alone():
            if self._constraint:
                self._constraint.accept(token)

    @contextmanager
    def _failing_alone(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            self.error, self._has_ended = _shortened(error), True


class Guides:
    """Other threads open and close them, beside the one that runs steps."""

    def __init__(self, plan: DeploymentPlan) -> None:
        self.by_number: dict[int, Guide] = {}
        self._lexicon: Lexicon | None = None
        self._lack = "this model has none; start the server with --tokenizer"
        try:
            codec = load_codec(plan.model_path, plan.settings)
        except ModelError as error:  # which is for the router to report, as token ids can still be served
            self._lack = str(error)
            return
        if codec.vocabulary:
            self._lexicon = Lexicon(codec.vocabulary, codec.end_tokens, plan.model.vocab_size)

    def open(self, guidance: Guidance) -> str | None:
        """Returns why the request cannot be served, if so."""
        table = self.by_number  # which `forget` may replace while a grammar compiles
        try:
            guide = Guide(guidance, self._constraint(guidance))
        except RequestError as error:
            return _shortened(error)
        for token in np.frombuffer(guidance.answer, np.int32).tolist():
            guide.accept(token)
        if not guide.error:
            table[guidance.guide] = guide
        return guide.error

    def forget(self) -> None:
        """After a failure, since they may have taken tokens that the engine never got."""
        self.by_number = {}

    def close(self, guide: int) -> None:
        """Steps that still name it sample without it."""
        del self.by_number[guide]

    def _constraint(self, guidance: Guidance) -> Constraint | None:
        steering = guidance.steering
        has_budget = steering.in_reasoning and steering.reasoning_budget is not None
        if steering.grammar is None and not has_budget:
            return None
        if self._lexicon is None:
            raise RequestError(f"grammars and reasoning budgets need a tokenizer, and {self._lack}")
        if has_budget and not self._lexicon.closing:
            raise RequestError("this model's tokenizer cannot spell </think>; leave the reasoning budget out")
        return Constraint(self._lexicon, steering, guidance.stop_tokens)


def rule_out(logits: Tensor, banned: np.ndarray) -> None:
    logits.masked_fill_(upload(banned, logits.device), -math.inf)


def _shortened(error: RequestError) -> str:
    return str(error).encode(errors="replace")[:MAX_ERROR_BYTES].decode(errors="ignore")
