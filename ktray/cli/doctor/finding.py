"""The result of one check."""

from dataclasses import dataclass
from typing import Literal

# A warning costs speed or room. With an error, `ktray serve` does not start.
Status = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    topic: str
    found: str
    status: Status = "ok"
    remedy: str | None = None
