"""The task of one short run, and the trace that it leaves to be judged.

Both are plain data, so that an agent can handle them without torch.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainer_app.protocol.messages import TrainTask

GENERATOR_SUFFIX = " (a random generator)"  # ends the name of an attribute that is one
NO_DIGEST = ""  # of a sample whose content cannot be told apart from its batch's


@dataclass(frozen=True)
class VerifyTask:
    """Train for `steps` steps, and write their trace to `scratch`, a folder on node 0.

    A sharded run needs that folder on all nodes.
    """

    train: TrainTask
    scratch: str
    role: str  # "layout", which is the first run, "reference", "stopped" or "resumed"
    steps: int


@dataclass
class Cause:
    """A likely reason why two runs differ. `advice.py` lists the kinds."""

    kind: str
    where: str = ""  # the layer, attribute or data set, where one is known


@dataclass
class StepTrace:
    """What one optimizer step did.

    A gap is the relative distance of a tensor from the first run's tensor of the same name. It is
    0 where they are equal. The first run itself has no gaps.
    """

    step: int
    samples: list[list[str]]  # each sample's index and the digest of its content, sorted
    loss: float
    loss_size: float  # the mean magnitude of the microbatches' losses, which may cancel
    rates: list[float]  # the learning rate of each parameter group
    attributes: dict[str, str]  # digests of the module's other state, before the step
    overflowed: bool  # a gradient is not finite, so that a gradient scaler skipped the step
    gradients: dict[str, float] = field(default_factory=dict)  # the gaps of the gradients
    weights: dict[str, float] = field(default_factory=dict)  # the gaps of the weights' updates
    buffers: dict[str, float] = field(default_factory=dict)  # the gaps of the buffers
    unequal: list[str] = field(default_factory=list)  # weights and buffers that differ in any bit
    unit: str = "sample"  # or "batch", where `samples` lists the loader's whole batches
    # The next two are filled in only for the comparison with stock Lightning.
    batches: list[dict[str, str]] = field(default_factory=list)  # the digests of each one's parts
    frozen: dict[str, float] = field(default_factory=dict)  # the gaps of the frozen parameters


@dataclass
class Trace:
    """How a short run was laid out, and what its steps did."""

    layout: str  # the nodes and devices, in words
    split: str  # how a step is cut into microbatches, in words
    size: int | None  # the global batch size; None where the loader's batches stay whole
    world: int  # the number of ranks
    accumulation: int  # the microbatches of each rank in a step
    micro: int | None  # the size of a microbatch
    precision: str
    on_gpu: bool
    data: str  # the training set's config key
    own_order: bool  # the training set is an iterable that shards itself
    microbatches: int  # in a step, over all ranks
    is_fixed: bool  # data.microbatches_per_step has set them
    is_manual: bool  # the module uses manual optimization
    has_global_loss: bool  # the module has encode_step and loss_step
    runs_own_iter: bool  # microbatches go through the `__iter__` of a DataLoader subclass
    is_sharded: bool = False  # each rank holds a shard of the module
    size_changes: bool = False  # a later loader has brought another global batch size
    initial: dict[str, float] = field(default_factory=dict)  # the gaps of the initial weights
    steps: list[StepTrace] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)  # what the experiments on the module found

    @property
    def keeps_batches(self) -> bool:
        """Whether a step is made of the loader's own batches."""
        return self.size is None

    @property
    def keeps_microbatches(self) -> bool:
        """Whether one process must take the layout's microbatches, and not the step at once."""
        return self.is_fixed or self.keeps_batches or self.size_changes

    def write(self, path: Path) -> None:
        """Writes the trace as JSON."""
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Trace":
        """Returns the trace that `write` has left."""
        content = json.loads(path.read_text())
        content["steps"] = [StepTrace(**step) for step in content["steps"]]
        content["causes"] = [Cause(**cause) for cause in content["causes"]]
        return cls(**content)


def generator_names(attribute_names: Iterable[str]) -> list[str]:
    """Returns the names of those attributes that are random generators, without the suffix."""
    return [
        name.removesuffix(GENERATOR_SUFFIX)
        for name in attribute_names
        if name.endswith(GENERATOR_SUFFIX)
    ]
