"""Batch arithmetic: how the samples of one optimizer step are split over ranks and microbatches."""

from dataclasses import dataclass

from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.phrases import count


def ceil_div(dividend: int, divisor: int) -> int:
    """Returns the quotient rounded up, without going through floats."""
    return -(-dividend // divisor)


def part(total: int, parts: int, index: int) -> range:
    """Returns one of `parts` consecutive ranges that together cover `range(total)`.

    Their lengths differ by at most one, and the longer ones come first.
    """
    length, longer_parts = divmod(total, parts)
    start = index * length + min(index, longer_parts)
    if index < longer_parts:
        length += 1
    return range(start, start + length)


@dataclass(frozen=True)
class Batch:
    """The global batch, and how it is split.

    Attributes:
        size: The samples in one optimizer step, over all ranks.
        world: The number of ranks.
        accumulation: The microbatches that each rank runs in one step.
        follows_layout: Whether `size` was derived from the number of ranks.
        fixed: The microbatches in a step over all ranks, if `data.microbatches_per_step` sets it.
    """

    size: int
    world: int
    accumulation: int
    follows_layout: bool = False
    fixed: int | None = None

    @property
    def microbatches(self) -> int:
        """The number of microbatches in a full step, over all ranks."""
        return self.fixed or self.world * self.accumulation

    @property
    def micro(self) -> int:
        """The number of samples in the largest microbatch."""
        return ceil_div(self.size, self.microbatches)

    def cut(self, samples: int, rank: int) -> list[range]:
        """Returns a rank's microbatches, as positions within a step of so many samples.

        Every rank gets as many as any other, and empty ones come last. A short step is cut into
        as few microbatches as fit, because a microbatch of one sample breaks BatchNorm.
        """
        if samples == self.size:
            num_microbatches = min(self.microbatches, samples)
        else:
            num_microbatches = ceil_div(samples, self.micro)

        # The microbatches are dealt out in turn: rank r gets slots r, r + world, and so on.
        num_slots = ceil_div(num_microbatches, self.world) * self.world
        microbatches = []
        for slot in range(rank, num_slots, self.world):
            if slot < num_microbatches:
                microbatches.append(part(samples, num_microbatches, slot))
            else:
                microbatches.append(range(0))
        return microbatches

    def describe(self) -> str:
        """Returns the split in words, such as "64 per step = 2 ranks × 4 microbatches × 8"."""
        smallest = self.size // self.microbatches
        sizes = str(self.micro)
        if smallest != self.micro:
            sizes = f"({smallest} or {self.micro})"
        ranks = count(self.world, "rank")
        if self.fixed:
            text = f"{self.size:,} per step = {count(self.fixed, 'fixed microbatch')} × {sizes}"
            text += f" · {ranks} × {self.accumulation:,}"
            return text + describe_idle_share(self.fixed, self.world)
        microbatches = count(self.accumulation, "microbatch")
        text = f"{self.size:,} per step = {ranks} × {microbatches} × {sizes}"
        if self.follows_layout:
            text += " · the global batch depends on the layout: "
            text += "set data.global_batch_size to fix it"
        return text


def describe_idle_share(microbatches: int, world: int) -> str:
    """Returns a remark for the plan if the ranks cannot all run equally many microbatches."""
    slots = ceil_div(microbatches, world) * world
    if slots == microbatches:
        return ""
    return f" · {1 - microbatches / slots:.0%} of the devices' time is idle"


def microbatch_is_auto(config: Config) -> bool:
    """Returns whether the config leaves the size of a microbatch to what fits in memory."""
    return (
        config.data.per_device_batch_size == "auto"
        and config.trainer.accumulate_grad_batches == "auto"
        and config.data.microbatches_per_step == "auto"
        and config.data.rebatch is not False
    )


def decide(
    config: Config,
    nodes: int,
    devices: int,
    *,
    saved: int | None = None,
    loader: int | None = None,
    fitted: int | None = None,
    planned_ranks: int | None = None,
) -> Batch | None:
    """Returns the batch, or None if that takes a loader's batch size and none was given.

    Args:
        config: The job's config.
        nodes: The number of nodes.
        devices: The number of devices on each node.
        saved: The global batch size of the run that is being continued.
        loader: The batch size of the user's DataLoader.
        fitted: The largest microbatch that was found to fit in memory.
        planned_ranks: The ranks that the job had before it lost any. A size that follows the
            layout follows these.
    """
    if isinstance(config.data.microbatches_per_step, int):
        microbatches = config.data.microbatches_per_step
        return _decide_fixed(config, microbatches, nodes, devices, saved, loader)
    world = nodes * devices
    size = unless_auto(config.data.global_batch_size)
    per_device = unless_auto(config.data.per_device_batch_size)
    accumulation = unless_auto(config.trainer.accumulate_grad_batches)

    if planned_ranks and planned_ranks != world and not (size or saved):
        planned = decide(config, 1, planned_ranks, loader=loader)
        saved = planned.size if planned else None
    if size is None and per_device is None:
        if config.data.datasets:
            size = saved or _fallback_size(config)
        elif loader is None:
            return None
        elif not (saved and accumulation):  # Those two would already fix the microbatch.
            per_device = loader

    size = size or saved
    follows_layout = size is None
    if size is None:
        size = world * (per_device or 1) * (accumulation or 1)

    _check_every_rank_gets_a_sample(size, nodes, devices)
    if per_device and accumulation:
        _check_sizes_agree(size, world, per_device, accumulation)
    if accumulation is None:
        max_microbatch = per_device or size
        if fitted and microbatch_is_auto(config):
            max_microbatch = min(max_microbatch, fitted)
        accumulation = ceil_div(size, world * max_microbatch)
    return Batch(size, world, accumulation, follows_layout)


def _decide_fixed(
    config: Config,
    microbatches: int,
    nodes: int,
    devices: int,
    saved: int | None,
    loader: int | None,
) -> Batch | None:
    """Does what `decide` does, for a step of so many microbatches on any layout."""
    check_microbatches(config, microbatches, nodes, devices)
    size = unless_auto(config.data.global_batch_size) or saved
    per_device = unless_auto(config.data.per_device_batch_size)
    if size is None:
        if per_device:
            size = microbatches * per_device
        elif config.data.datasets:
            size = _fallback_size(config)
        elif loader:
            size = microbatches * loader
        else:
            return None

    if microbatches > size:
        raise Refused(
            f"data.microbatches_per_step={microbatches} is more than the {size} samples "
            "of data.global_batch_size.\n"
            f"Lower it to at most {size}, or raise data.global_batch_size."
        )
    largest = ceil_div(size, microbatches)
    if per_device and per_device != largest:
        raise Refused(
            f"data.global_batch_size={size} in data.microbatches_per_step={microbatches} gives "
            f"microbatches of {largest}, but data.per_device_batch_size is {per_device}.\n"
            f"Set data.per_device_batch_size={largest} (or auto), "
            f"or data.global_batch_size={microbatches * per_device}."
        )
    world = nodes * devices
    return Batch(size, world, ceil_div(microbatches, world), fixed=microbatches)


def check_microbatches(
    config: Config, microbatches: int, nodes: int, devices: int, origin: str = ""
) -> None:
    """Refuses a layout that cannot run so many microbatches per step.

    `origin` names their number in the message, where it is not the config's.
    """
    origin = origin or f"data.microbatches_per_step={microbatches}"
    world = nodes * devices
    if microbatches < world:
        raise Refused(
            f"{origin} is fewer than the {world} ranks "
            f"({count(devices, 'device')} × {count(nodes, 'node')}).\n"
            f"Use at most {count(microbatches, 'rank')}, or set it to at least {world}, "
            "which is another run."
        )
    needed = ceil_div(microbatches, world)
    accumulation = config.trainer.accumulate_grad_batches
    if accumulation not in ("auto", needed):
        raise Refused(
            f"{origin} on {count(world, 'rank')} takes {needed} on each, "
            f"but trainer.accumulate_grad_batches is {accumulation}.\n"
            f"Set trainer.accumulate_grad_batches={needed} (or auto)."
        )


def unless_auto(value: int | str) -> int | None:
    """Returns a key's number, or None for auto."""
    if value == "auto":
        return None
    return int(value)


def _fallback_size(config: Config) -> int:
    size = config.data.fallback.global_batch_size
    if size is None:
        raise Refused(
            "the batch size is not set.\n"
            "Give data.global_batch_size, the samples in one optimizer step, "
            "or data.per_device_batch_size."
        )
    return size


def _check_every_rank_gets_a_sample(size: int, nodes: int, devices: int) -> None:
    world = nodes * devices
    if size < world:
        raise Refused(
            f"data.global_batch_size={size} is smaller than the {world} ranks "
            f"({count(devices, 'device')} × {count(nodes, 'node')}).\n"
            f"Raise it to at least {world}, or use fewer devices."
        )


def _check_sizes_agree(size: int, world: int, per_device: int, accumulation: int) -> None:
    """Refuses three settings that contradict each other, and says how each could be mended."""
    needed_accumulation = ceil_div(size, world * per_device)
    if accumulation == needed_accumulation:
        return
    fixes = [f"trainer.accumulate_grad_batches={needed_accumulation} (or auto)"]
    needed_per_device = ceil_div(size, world * accumulation)
    if ceil_div(size, world * needed_per_device) == accumulation:
        fixes.append(f"data.per_device_batch_size={needed_per_device}")
    fixes.append(f"data.global_batch_size={world * per_device * accumulation}")
    raise Refused(
        f"data.global_batch_size={size}, data.per_device_batch_size={per_device} and "
        f"trainer.accumulate_grad_batches={accumulation} disagree on {count(world, 'rank')}.\n"
        f"Set {', or '.join(fixes)}."
    )
