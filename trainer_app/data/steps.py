"""Gives the training data to the loop as optimizer steps, from any position in any epoch.

Step k of an epoch takes the positions kG to (k+1)G of that epoch's order, whatever the number of
ranks and microbatches. So the whole state of the data is a `Position`. The sources that cut samples
into steps are in `sample_steps.py` and `stream_steps.py`, and those of whole batches in `whole/`.
An iterable's own state, which `stateful/` keeps, is a short cut to a position.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from trainer_app.data.loading import LoaderSettings, Microbatch
from trainer_app.data.stand_in import LoaderStandIn
from trainer_app.data.stateful.reader import StatefulReader
from trainer_app.distributed.group import Group
from trainer_app.plan.whole_batches import AnyBatch


@dataclass
class Step:
    """One optimizer step's data, as one rank sees it.

    Attributes:
        samples: The number of samples over all ranks. It is G, or less at the end of an epoch.
            For whole batches it may be known only once the last microbatch has been taken.
        microbatch_count: How many microbatches each rank gets, padding batches included.
        microbatches: This rank's microbatches, which are loaded on demand. Padding comes last.
        is_last: Whether the epoch ends with this step.
        taken: What `Position.taken` is after this step.
        weight: What the losses are divided by, where that is not the number of samples that they
            were computed on. For whole batches it is K.
    """

    samples: int
    microbatch_count: int
    microbatches: Iterator[Microbatch]
    is_last: bool
    taken: list[int] = field(default_factory=list)
    weight: int | None = None


@dataclass
class Position:
    """How far training has come in the data. Checkpoints store these fields by name.

    Attributes:
        step: The steps done in the whole run.
        epoch: The epoch to which the next step belongs.
        index: The steps done in this epoch.
        samples: The samples taken in the whole run, over all ranks.
        taken: For a stream that gives each rank other samples, how many each rank has taken in
            this epoch. It is empty for any other data.
    """

    step: int = 0
    epoch: int = 0
    index: int = 0
    samples: int = 0
    taken: list[int] = field(default_factory=list)

    def advance(self, step: Step) -> None:
        """Moves past a step, and on to the next epoch if the step was its epoch's last."""
        self.step += 1
        self.index += 1
        self.samples += step.samples
        self.taken = step.taken
        if step.is_last:
            self.next_epoch()

    def next_epoch(self) -> None:
        """Moves to the start of the next epoch."""
        self.epoch += 1
        self.index = 0
        self.taken = []


def limited(total: int, limit: float | None, unit: int = 1) -> int:
    """Returns what one of Lightning's `limit_*_batches` leaves of a total.

    A float is a fraction of the total, and leaves at least 1. An int counts batches of `unit`.
    """
    if limit is None:
        return total
    if isinstance(limit, float):
        return max(1, int(total * limit))
    return min(total, limit * unit)


class StepSource(ABC):
    """Gives the steps of an epoch, from a position. It takes the place of the training loader.

    The training loop calls `epoch` with its `Position`, and advances that position past each step
    that it has trained on. A step source never changes a position, and needs no state in a
    checkpoint: a new one gives the same steps from the same position. Only a step source knows
    which samples a step holds, so ask `samples_in` rather than multiply by the batch size.

    The user's code gets a `LoaderStandIn` for this object, whose length is in steps.

    Attributes:
        key: How messages name the loader.
        batch: How a step is divided into ranks and microbatches.
        settings: The loader's workers and pinning. Set them before the first call of `epoch`.
        wrap_open: A wrapper around the work of `open`, as `Source.wrap_draw` is around a draw.
        length: How many of its `unit` the current epoch has, before `drop_last` and any limit on
            its steps. It is None if that is not known.
        steps_per_epoch: The steps in the current epoch, after those. It is None if `length` is.
        is_sharded: Whether an iterable gives each rank other data.
        reader: What reads an iterable that can resume from its own state, and else None.
        why_state_is_unused: Why there is no `reader`, for an iterable that has a state.
    """

    unit = "sample"

    def __init__(
        self, key: str, users_loader: Any, batch: AnyBatch, seed: int, group: Group
    ) -> None:
        self.key = key
        self.users_loader = users_loader
        self.shown_attributes: dict[str, Any] = {}
        self.batch = batch
        self.seed = seed
        self.group = group
        self.settings = LoaderSettings(seed)
        self.wrap_open: Callable[[Callable[[], None]], object] = lambda work: work()
        self.length: int | None = None
        self.steps_per_epoch: int | None = None
        self.is_sharded = False
        self.reader: StatefulReader | None = None
        self.why_state_is_unused: str | None = None

    # What the training loop may ask

    @abstractmethod
    def epoch(self, position: Position) -> Iterator[Step]:
        """Yields the steps from a position to the end of its epoch.

        Every rank must call it and take the same steps, because the ranks may exchange data. They
        all get the same number of steps, and of microbatches in each. Use up a step's microbatches
        before taking the next step.

        The position is read when the first step is taken, and may be advanced from then on.
        `length` and `steps_per_epoch` are brought up to date at that time too. The last step
        has `is_last` set, unless an iterable ends without warning.
        If the position is at or past the epoch's end, there is no step.
        """

    @abstractmethod
    def upcoming(self, position: Position) -> Iterator[Any]:
        """Returns single samples or whole batches like the next steps', for measuring them.

        It needs no other rank. An indexed data set starts at the position's step, in the order that
        was drawn last. A stream starts at its beginning.
        """

    @abstractmethod
    def samples_in(self, steps: int) -> int:
        """Returns how many samples so many full steps take."""

    def items_taken(self, position: Position) -> int:
        """Returns how many samples or whole batches of an iterable lie before a position here."""
        return self.samples_in(position.index)

    def open(self, position: Position) -> None:  # noqa: B027 (most need no catching up)
        """Runs the user's own iterator up to a position, ahead of `epoch`.

        A resume calls it while the loader has the attributes that it had when the epoch began.
        """

    def redraw(self, epoch: int) -> None:  # noqa: B027 (without a sampler, there is nothing to do)
        """Has the user's sampler, if there is one, draw that epoch's order again.

        Every rank must call it.
        """

    @property
    def dataset_length(self) -> int | None:
        """The data set's length now, if that alone decides the length of an epoch, or else None.

        It does for an indexed data set without a sampler.
        """
        return None

    @property
    def length_may_vary(self) -> bool:
        """Whether the same data may give epochs of different lengths."""
        return False

    @property
    def order_depends_on_layout(self) -> bool:
        """Whether another number of ranks or workers would take the samples in another order."""
        return False

    # What the user's code may do with it, as with a DataLoader

    def as_trainer_attribute(self) -> Any:
        """Returns what the user's code finds as `trainer.train_dataloader`."""
        return LoaderStandIn(self)

    def as_method_result(self) -> Any:
        """Returns what the user's code gets from `train_dataloader()`."""
        return LoaderStandIn(self)

    def __len__(self) -> int:
        """Returns the steps in an epoch, or raises TypeError if they are not known."""
        if self.steps_per_epoch is None:
            raise TypeError("an iterable data set has no length")
        return self.steps_per_epoch

    def __bool__(self) -> bool:
        """Returns True, where Python would otherwise ask for a length that there may not be."""
        return True
