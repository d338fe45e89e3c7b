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
from ktray.stage.bad_words import BadWords
from ktray.stage.constraint import Constraint, Lexicon
from ktray.stage.penalties import Penalties
from ktray.stage.upload import upload


class Guide:
    """Steers one request. Steps in flight go past a stop or an error, and it leaves those alone."""

    def __init__(self, guidance: Guidance, constraint: Constraint | None, bad_words: BadWords | None = None) -> None:
        steering = guidance.steering
        self.error: str | None = None
        self._penalties = Penalties(steering, np.frombuffer(guidance.prompt, np.int32))
        self._constraint, self._bad_words, self._stop_tokens = constraint, bad_words, guidance.stop_tokens
        self._min_p, self._tokens_owed = steering.min_p, steering.min_tokens
        self._allowed = np.array(steering.allowed_tokens, np.int32)
        self._has_ended = False

    def steer(self, logits: Tensor, temperature: float) -> None:
        """Changes one row in place, without waiting for the device."""
        if self._has_ended:
            return
        self._penalties.apply(logits)
        with self._failing_alone():
            if (banned := self._banned(len(logits))) is not None:
                rule_out(logits, banned)
        if self._min_p and temperature:
            floor = logits.amax() + max(temperature * math.log(self._min_p), -1e30)
            logits.masked_fill_(logits < floor, -math.inf)

    def accept(self, token: int) -> None:
        self._has_ended |= token in self._stop_tokens
        if self._has_ended:
            return
        self._tokens_owed -= 1
        self._penalties.accept(token)
        if self._bad_words:
            self._bad_words.accept(token)
        with self._failing_alone():
            if self._constraint:
                self._constraint.accept(token)

    def _banned(self, size: int) -> np.ndarray | None:
        """A flag for each token, unless all are allowed."""
        if self._constraint and (forced := self._constraint.forced_token()) is not None:
            return _all_but(forced, size)
        banned = self._constraint.banned() if self._constraint else None
        if not (self._bad_words or len(self._allowed) or self._tokens_owed > 0):
            return banned
        banned = np.zeros(size, bool) if banned is None else banned
        if len(self._allowed):
            banned |= _all_but(self._allowed, size)
        if self._bad_words:
            self._bad_words.ban(banned)
        if banned.all():
            raise RequestError("no token can continue the answer; loosen bad_words, allowed_token_ids or the grammar")
        if self._tokens_owed > 0:
            going_on = banned.copy()
            going_on[[token for token in self._stop_tokens if 0 <= token < size]] = True
            return banned if going_on.all() else going_on
        return banned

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
            guide = Guide(guidance, self._constraint(guidance), self._bad_words(guidance))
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
        lexicon = self._lexicon_for("grammars and reasoning budgets")
        if has_budget and not lexicon.closing:
            raise RequestError("this model's tokenizer cannot spell </think>; leave the reasoning budget out")
        return Constraint(lexicon, steering, guidance.stop_tokens)

    def _bad_words(self, guidance: Guidance) -> BadWords | None:
        words = guidance.steering.bad_words
        return BadWords(self._lexicon_for("bad words").word_list(words)) if words else None

    def _lexicon_for(self, purpose: str) -> Lexicon:
        if self._lexicon is None:
            raise RequestError(f"{purpose} need a tokenizer, and {self._lack}")
        return self._lexicon


def rule_out(logits: Tensor, banned: np.ndarray) -> None:
    logits.masked_fill_(upload(banned, logits.device), -math.inf)


def _all_but(tokens: int | np.ndarray, size: int) -> np.ndarray:
    banned = np.ones(size, bool)
    banned[tokens] = False
    return banned


def _shortened(error: RequestError) -> str:
    return str(error).encode(errors="replace")[:MAX_ERROR_BYTES].decode(errors="ignore")
