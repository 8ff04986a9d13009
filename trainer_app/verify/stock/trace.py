"""The task of one side of the comparison with stock Lightning, and the trace that it leaves."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainer_app.protocol.messages import TrainTask
from trainer_app.verify.trace import StepTrace

OURS = "ours"
STOCK = "stock"


@dataclass(frozen=True)
class SideTask:
    """Train on one process for `steps` steps, and write their trace to `folder`."""

    train: TrainTask
    folder: str
    side: str  # `OURS`, which runs first, or `STOCK`
    steps: int
    accumulation: int  # the batches in a step
    batch_size: int | None  # None leaves the batches as the user's loader makes them
    keeps_batches: bool  # our side does not cut the loader's samples anew
    is_fixed: bool  # our side has data.microbatches_per_step


@dataclass
class SideTrace:
    """What one side's steps did."""

    initial: dict[str, float] = field(default_factory=dict)  # the gaps of the initial weights
    steps: list[StepTrace] = field(default_factory=list)
    steps_per_epoch: int | None = None
    # The documented differences that apply, each with the first step that it can show in. That is
    # None for one that lies beyond these steps. `report.py` lists the kinds.
    known: dict[str, int | None] = field(default_factory=dict)
    adjustments: list[str] = field(default_factory=list)  # `report.py` lists the kinds

    def write(self, folder: Path, side: str) -> None:
        """Writes the trace as JSON."""
        (folder / f"{side}.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path, side: str) -> "SideTrace":
        """Returns the trace that `write` has left, or an empty one if the side took no step."""
        path = folder / f"{side}.json"
        if not path.exists():
            return cls()
        content = json.loads(path.read_text())
        content["steps"] = [StepTrace(**step) for step in content["steps"]]
        return cls(**content)
