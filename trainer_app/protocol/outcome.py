"""How a rank, a node or a job ended."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from trainer_app.errors import Failed, Refused

# Why a job failed, the likeliest root first: one failure makes other ranks fail with "peer".
Cause = Literal["lost", "crash", "memory", "error", "exception", "hang", "peer", "halted"]
_ORDER = (
    "refused",
    "lost",
    "crash",
    "memory",
    "error",
    "exception",
    "hang",
    "peer",
    "stopped",
    "halted",
    "finished",
)


@dataclass
class Outcome:
    status: Literal["finished", "stopped", "failed", "refused"]
    error: str | None = None
    cause: Cause | None = None
    trace: str | None = None  # shown in place of `error`
    signal: int = 0
    value: dict[str, Any] = field(default_factory=dict)
    text: str = ""  # the closing lines

    @classmethod
    def of(cls, error: Failed) -> "Outcome":
        if isinstance(error, Ended):
            return error.outcome
        return (
            cls("refused", str(error))
            if isinstance(error, Refused)
            else cls("failed", str(error), "error")
        )

    @property
    def exit_status(self) -> int:
        if self.status == "stopped":
            return 128 + self.signal if self.signal else 0
        return {"finished": 0, "failed": 1, "refused": 2}[self.status]

    @property
    def retryable(self) -> bool:
        return self.cause in ("crash", "exception", "hang", "peer", "memory")


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    """The one that explains the others. Among equals, the first."""
    return min(outcomes, key=lambda outcome: _ORDER.index(outcome.cause or outcome.status))


class Ended(Failed):
    """Leaves the work at hand with a given outcome."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.error)
        self.outcome = outcome


def is_out_of_memory(error: BaseException) -> bool:
    """By name, since a loader worker's error arrives rebuilt, and this module does not import torch."""
    words = r"OutOfMemoryError|^MemoryError|can't allocate memory|CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    return bool(re.search(words, f"{type(error).__name__}: {error}"))
