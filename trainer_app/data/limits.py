"""Refuses a batch whose samples or indices would fill the memory before the first step."""

from contextlib import suppress

from trainer_app.data.source import Source
from trainer_app.errors import Refused
from trainer_app.plan.batch import Batch, ceil_div

MOST_SAMPLES = 10_000_000
MOST_MICROBATCHES = 1_000_000


def known_length(source: Source) -> int | None:
    """The length of an iterable data set, if it states one."""
    with suppress(TypeError, NotImplementedError):
        return len(source.dataset)
    return None


def _taken(size: int, length: int | None) -> int:
    if length is None:
        return size
    return min(size, length)


def _too_many(source: Source, what: str, key: str, samples: int, length: int | None) -> Refused:
    fix = f"Lower {key}."
    if length is None:
        fix = f"Lower {key}, or give the data set a __len__ if it is smaller than that."
    return Refused(
        f"{what} would hold {samples:,} samples of {source.key}, and the limit is {MOST_SAMPLES:,}.\n{fix}"
    )


def check_step(source: Source, batch: Batch, length: int | None) -> None:
    """A step is no larger than its data set, where `length` is known."""
    samples = _taken(batch.size, length)
    if samples > MOST_SAMPLES:
        raise _too_many(source, "a step", "data.global_batch_size", samples, length)
    microbatches = ceil_div(samples, batch.world * batch.micro)
    if microbatches > MOST_MICROBATCHES:
        raise Refused(
            f"a step would take {microbatches:,} microbatches on each rank, and the limit is {MOST_MICROBATCHES:,}.\n"
            "Lower trainer.accumulate_grad_batches or data.global_batch_size, or raise data.per_device_batch_size."
        )


def check_evaluation_batch(source: Source, size: int, length: int | None) -> None:
    samples = _taken(size, length)
    if samples > MOST_SAMPLES:
        raise _too_many(source, "a batch", "data.eval_batch_size", samples, length)
