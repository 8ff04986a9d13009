"""How a rank, a node or a job ended."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from trainer_app.errors import Failed, Refused
from trainer_app.plan.lost_nodes import LostNode
from trainer_app.protocol.messages import EvaluateResult, Result, RunSummary, TrainResult

Status = Literal["finished", "stopped", "failed", "refused"]
Cause = Literal["lost", "crash", "memory", "error", "exception", "hang", "peer", "halted"]

# The likeliest root of a job's end comes first: one failure makes other ranks fail with "peer".
_ROOT_CAUSE_ORDER = (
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
    """How some work ended, what it produced, and what the user is told about it."""

    status: Status
    error: str | None = None
    cause: Cause | None = None  # set when the status is "failed"
    trace: str | None = None  # shown in place of `error`
    signal: int = 0
    result: Result | None = None
    text: str = ""  # the closing lines
    run_dir: str | None = None  # the job's folder, once it has one
    lost: tuple[LostNode, ...] = ()  # the nodes whose loss has ended it, where they are known

    @classmethod
    def of(cls, error: "Failed | Ended") -> "Outcome":
        """Returns the outcome that an exception of ours stands for."""
        if isinstance(error, Ended):
            return error.outcome
        if isinstance(error, Refused):
            return cls("refused", str(error))
        return cls("failed", str(error), "error")

    @property
    def exit_status(self) -> int:
        """The status that the process exits with. A stop by a signal follows the shell's rule."""
        if self.status == "stopped" and self.signal:
            return 128 + self.signal
        return {"finished": 0, "stopped": 0, "failed": 1, "refused": 2}[self.status]

    @property
    def retryable(self) -> bool:
        """Whether starting the ranks again might help."""
        return self.cause in ("crash", "exception", "hang", "peer", "memory")

    @property
    def was_killed(self) -> bool:
        """Whether a rank died of SIGKILL, which is how the kernel says that memory has run out."""
        return self.cause == "crash" and "SIGKILL" in (self.error or "")

    @property
    def metrics(self) -> Mapping[str, float | None]:
        """The metrics in the result, if it has any."""
        if isinstance(self.result, TrainResult | EvaluateResult | RunSummary):
            return self.result.metrics
        return {}


class Ended(Exception):
    """Leaves the work at hand with an outcome, which need not be a failure."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.error)
        self.outcome = outcome


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    """Returns the outcome that explains the others. Among equals, it is the first."""
    return min(
        outcomes, key=lambda outcome: _ROOT_CAUSE_ORDER.index(outcome.cause or outcome.status)
    )
