"""Batch arithmetic: G samples a step, on W ranks, in A microbatches of at most B."""

from dataclasses import dataclass

from trainer_app.config.schema import Config
from trainer_app.errors import Refused


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def part(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive ranges that differ in length by at most one, the longer first."""
    size, longer = divmod(total, parts)
    start = index * size + min(index, longer)
    return range(start, start + size + (index < longer))


@dataclass(frozen=True)
class Batch:
    size: int  # G
    world: int  # W
    accumulation: int  # A
    follows_layout: bool = False  # G was derived from W

    @property
    def micro(self) -> int:
        """The largest microbatch."""
        return ceil_div(self.size, self.world * self.accumulation)

    def cut(self, samples: int, rank: int) -> list[range]:
        """A rank's microbatches, as positions within a step of so many samples.

        Every rank gets as many as any other; empty ones come last. A short step is cut into as few as fit, because
        a microbatch of one sample breaks BatchNorm.
        """
        full = samples == self.size
        pieces = (
            min(self.world * self.accumulation, samples) if full else ceil_div(samples, self.micro)
        )
        slots = range(rank, ceil_div(pieces, self.world) * self.world, self.world)
        return [part(samples, pieces, slot) if slot < pieces else range(0) for slot in slots]

    def describe(self) -> str:
        pieces = self.world * self.accumulation
        least = self.size // pieces
        sizes = f"{self.micro}" if least == self.micro else f"({least} or {self.micro})"
        text = f"{self.size:,} per step = {count(self.world, 'rank')} × {count(self.accumulation, 'microbatch')}"
        note = " · the global batch depends on the layout: set data.global_batch_size to fix it"
        return f"{text} × {sizes}{note if self.follows_layout else ''}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + (
        "" if number == 1 else "es" if noun.endswith(("ch", "ss")) else "s"
    )


def fits_itself(config: Config) -> bool:
    """Whether the split is left to memory."""
    return (
        config.data.per_device_batch_size == "auto"
        and config.trainer.accumulate_grad_batches == "auto"
    )


def decide(
    config: Config,
    nodes: int,
    devices: int,
    *,
    saved: int | None = None,
    loader: int | None = None,
    fitted: int | None = None,
) -> Batch | None:
    """The batch, or None where it takes a loader's batch size and none was given.

    `saved` is the G of the run being continued, `loader` the batch size of the user's own loader, and `fitted` the
    largest microbatch that memory was found to allow.
    """
    world = nodes * devices
    size, most, times = (
        None if value == "auto" else int(value)
        for value in (
            config.data.global_batch_size,
            config.data.per_device_batch_size,
            config.trainer.accumulate_grad_batches,
        )
    )
    if size is None and most is None and config.data.datasets:
        size = saved or config.data.fallback.global_batch_size
        if size is None:
            raise Refused(
                "the batch size is not set.\n"
                "Give data.global_batch_size, the samples in one optimizer step, or data.per_device_batch_size."
            )
    elif size is None and most is None:
        if loader is None:
            return None
        most = None if saved and times else loader
    follows_layout = size is None and saved is None
    size = size or saved or world * (most or 1) * (times or 1)
    if size < world:
        raise Refused(
            f"data.global_batch_size={size} is smaller than the {world} ranks "
            f"({count(devices, 'device')} × {count(nodes, 'node')}).\n"
            f"Raise it to at least {world}, or use fewer devices."
        )
    if most and times and times != (needed := ceil_div(size, world * most)):
        agreeing = ceil_div(size, world * times)
        other = (
            f", or data.per_device_batch_size={agreeing}"
            if ceil_div(size, world * agreeing) == times
            else ""
        )
        raise Refused(
            f"data.global_batch_size={size}, data.per_device_batch_size={most} and "
            f"trainer.accumulate_grad_batches={times} disagree on {count(world, 'rank')}.\n"
            f"Set trainer.accumulate_grad_batches={needed} (or auto){other}, "
            f"or data.global_batch_size={world * most * times}."
        )
    limit = min(most or size, fitted or size) if fits_itself(config) else most or size
    return Batch(size, world, times or ceil_div(size, world * limit), follows_layout)
