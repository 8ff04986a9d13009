"""What a short run leaves to be judged. It is plain data, so that an agent can read it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainer_app.protocol.messages import TrainTask

RANDOM = " (a random generator)"  # ends the name of an attribute that is one


@dataclass(frozen=True)
class VerifyTask:
    """Train for `steps` steps, and write their trace to `scratch`, a folder on node 0."""

    train: TrainTask
    scratch: str
    role: str  # "layout", which is the first run, "reference", "stopped" or "resumed"
    steps: int


@dataclass
class Cause:
    kind: str
    where: str = ""  # the layer, attribute or data set, where one is known


@dataclass
class StepTrace:
    """A gap is a relative distance from the first run's tensor of that name. It is 0 where they are equal."""

    step: int
    samples: list[list[str]]  # each one's index and the digest of its content, sorted
    loss: float
    loss_size: float  # the mean magnitude of the microbatches' losses, which may cancel
    rates: list[float]
    attributes: dict[str, str]  # digests of the module's own state, before the step
    overflowed: bool  # so that a loss scaler skipped it
    gradients: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    buffers: dict[str, float] = field(default_factory=dict)
    unequal: list[str] = field(
        default_factory=list
    )  # the weights and buffers that differ in any bit


@dataclass
class Trace:
    layout: str
    split: str
    size: int  # G
    world: int
    accumulation: int
    micro: int
    precision: str
    on_gpu: bool
    data: str  # the training set's key
    own_order: bool  # it is an iterable that shards itself
    initial: dict[str, float] = field(default_factory=dict)  # the gaps before the first step
    steps: list[StepTrace] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)  # that experiments on the module found

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Trace":
        content = json.loads(path.read_text())
        steps, causes = (
            [StepTrace(**step) for step in content["steps"]],
            [Cause(**c) for c in content["causes"]],
        )
        return cls(**content | {"steps": steps, "causes": causes})
