"""Failures that a user can act on. They are shown as one message, without a traceback."""

import math


class KtrayError(Exception):
    """The message names the cause, the numbers and the way out."""


class ModelError(KtrayError):
    """The model's files are missing, damaged or of a kind that ktray does not run."""


class PlanError(KtrayError):
    """The settings do not fit the model or the hardware."""


class RequestError(KtrayError):
    """One request cannot be served, or cannot go on. Others are not affected."""


class UnavailableError(KtrayError):
    """The engine cannot serve: one of its parts has died or stopped answering."""


def format_bytes(count: float) -> str:
    power = min(4, int(math.log(max(count, 1), 1024)))
    return f"{count / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
