"""The arithmetic of a step that is made of the user's own batches, which stay whole."""

from dataclasses import dataclass

from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.phrases import count
from trainer_app.plan.batch import (
    Batch,
    ceil_div,
    check_microbatches,
    describe_idle_share,
    unless_auto,
)


@dataclass(frozen=True)
class WholeBatches:
    """How many of the loader's batches make a step. The number of samples varies, so it has none.

    Attributes:
        microbatches: The batches in one optimizer step, over all ranks.
        world: The number of ranks.
        fixed: `microbatches` again, if `data.microbatches_per_step` has set it.
        follows_layout: Whether `microbatches` was derived from the number of ranks.
    """

    microbatches: int
    world: int
    fixed: int | None = None
    follows_layout: bool = False
    size = None
    micro = None

    @property
    def accumulation(self) -> int:
        """The most batches that a rank runs in one step."""
        return ceil_div(self.microbatches, self.world)

    def describe(self) -> str:
        """Returns the split in words, such as "4 whole batches per step · 2 ranks × 2"."""
        text = f"{count(self.microbatches, 'whole batch')} per step"
        text += f" · {count(self.world, 'rank')} × {self.accumulation:,}"
        text += describe_idle_share(self.microbatches, self.world)
        if self.follows_layout:
            text += " · the number depends on the layout: set data.microbatches_per_step to fix it"
        return text


AnyBatch = Batch | WholeBatches


def whole_batches_in(batch: AnyBatch) -> int | None:
    """Returns the loader's batches in a step, or None if its samples are cut anew."""
    if isinstance(batch, WholeBatches):
        return batch.microbatches
    return None


def stated_size_key(config: Config) -> str | None:
    """Returns the key, with its value, by which the user has asked for a number of samples."""
    for name in "global_batch_size", "per_device_batch_size":
        value = getattr(config.data, name)
        if value != "auto":
            return f"data.{name}={value}"
    return None


def decide(
    config: Config,
    nodes: int,
    devices: int,
    *,
    saved: int | None = None,
    why: str = "",
    planned_ranks: int | None = None,
) -> WholeBatches:
    """Returns the batches per step. `saved` is their number in the run that is being continued.

    `why` says in a refusal why the batches stay whole, where the config does not.
    `planned_ranks` is as for `batch.decide`.
    """
    if key := stated_size_key(config):
        raise size_is_set(key, why or "data.rebatch=false keeps the loader's batches whole")
    world = nodes * devices
    fixed = unless_auto(config.data.microbatches_per_step)
    if fixed:
        check_microbatches(config, fixed, nodes, devices)
        return WholeBatches(fixed, world, fixed)
    accumulation = unless_auto(config.trainer.accumulate_grad_batches) or 1
    if planned_ranks and planned_ranks != world:
        saved = saved or planned_ranks * accumulation
    if saved:
        origin = f"the run's {count(saved, 'batch')} per step (data.microbatches_per_step)"
        check_microbatches(config, saved, nodes, devices, origin)
        return WholeBatches(saved, world)
    return WholeBatches(world * accumulation, world, follows_layout=True)


def size_is_set(key: str, why: str) -> Refused:
    """Returns the error for a number of samples that whole batches cannot meet."""
    name = key.partition("=")[0]
    return Refused(
        f"{key} asks for a number of samples, but {why}.\n"
        f"Set {name}=auto, and give the number of batches in a step as data.microbatches_per_step."
    )
