"""Serves a stage's mailbox on behalf of a shard on another node, so that the stage sees no difference."""

import threading
from collections.abc import Callable

from ktray.errors import UnavailableError
from ktray.exchange.mailbox import Mailbox
from ktray.experts.calls import ExpertAnswer, ExpertCall

# Makes the call. While that lasts, it calls its second argument whenever it has seen the shard alive, which may raise.
RemoteShard = Callable[[ExpertCall, Callable[[], None]], ExpertAnswer]


class Relay:
    def __init__(self, mailbox: Mailbox, shard: RemoteShard) -> None:
        self._mailbox, self._shard = mailbox, shard
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _seen_alive(self) -> None:
        if self._closed.is_set():
            raise UnavailableError("its relay was closed")
        self._mailbox.header.beat()

    def _run(self) -> None:
        header, arrays = self._mailbox.header, self._mailbox.arrays
        while not self._closed.is_set():
            if not header.wait_for_request(0.25):
                continue
            tokens = header.tokens
            call = ExpertCall(header.layer, *(arrays[name][:tokens] for name in ("x", "ids", "weights")))
            try:
                answer = self._shard(call, self._seen_alive)
            except Exception as error:  # whatever it is, the stage must hear of it instead of waiting
                header.fail(str(error) or type(error).__name__)
                return
            arrays["out"][:tokens] = answer.out
            header.complete(answer.busy_nanoseconds, answer.experts_read)
