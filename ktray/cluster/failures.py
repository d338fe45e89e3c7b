"""Puts what went wrong in another process into one sentence."""

from collections.abc import Awaitable
from typing import TypeVar

from ray.exceptions import ActorUnavailableError, RayActorError, RayError, RayTaskError

from ktray.errors import KtrayError, UnavailableError
from ktray.exchange.mailbox import MailboxFailure

T = TypeVar("T")


class MustReload(KtrayError):
    """Replacing actors cannot mend it, so the replica ends, and Serve plans another."""


def root_cause(error: BaseException) -> BaseException:
    """What the other process raised."""
    if isinstance(error.__cause__, RayError):
        error = error.__cause__
    while isinstance(error, RayTaskError):
        error = error.cause
    return error


def explain(error: BaseException, who: str) -> str:
    """`who` is the actor or task that was called."""
    who_died = f"an actor that {who} called" if isinstance(error, RayTaskError) else who
    error = root_cause(error) if isinstance(error, RayError) else error
    if isinstance(error, (KtrayError, MailboxFailure)):
        return str(error)
    if isinstance(error, ActorUnavailableError):
        return f"{who_died} cannot be reached"
    if isinstance(error, RayActorError) and error.actor_init_failed:
        return f"{who_died} could not start: {str(error).strip().splitlines()[-1]}"
    if isinstance(error, RayActorError):
        return f"{who_died} died; if nobody killed it, look for a lack of memory in `dmesg`"
    return f"{who} failed: {type(error).__name__}: {error}"


async def answer_of(who: str, call: Awaitable[T]) -> T:
    try:
        return await call
    except RayError as error:
        raise UnavailableError(explain(error, who)) from error
