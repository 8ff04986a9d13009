"""Refuses a batch whose samples or indices would fill the memory before the first step."""

from trainer_app.data.source import Source
from trainer_app.errors import Refused
from trainer_app.plan.batch import Batch, ceil_div

MOST_SAMPLES = 10_000_000
MOST_MICROBATCHES = 1_000_000


def check_step(source: Source, batch: Batch, length: int | None) -> None:
    """Refuses a training step with too many samples, or with too many microbatches on a rank.

    `length` is that of the data set, if it is known. A step is never larger than its data set.
    """
    samples = _samples_in_batch(batch.size, length)
    if samples > MOST_SAMPLES:
        raise _too_many_samples(source, "a step", "data.global_batch_size", samples, length)
    microbatches = ceil_div(samples, batch.world * batch.micro)
    if microbatches > MOST_MICROBATCHES:
        raise Refused(
            f"a step would take {microbatches:,} microbatches on each rank, "
            f"and the limit is {MOST_MICROBATCHES:,}.\n"
            "Lower trainer.accumulate_grad_batches or data.global_batch_size, "
            "or raise data.per_device_batch_size."
        )


def check_evaluation_batch(source: Source, size: int, length: int | None) -> None:
    """Refuses an evaluation batch with too many samples. See `check_step` for `length`."""
    samples = _samples_in_batch(size, length)
    if samples > MOST_SAMPLES:
        raise _too_many_samples(source, "a batch", "data.eval_batch_size", samples, length)


def _samples_in_batch(batch_size: int, length: int | None) -> int:
    if length is None:
        return batch_size
    return min(batch_size, length)


def _too_many_samples(
    source: Source, subject: str, key: str, samples: int, length: int | None
) -> Refused:
    fix = f"Lower {key}."
    if length is None:
        fix = f"Lower {key}, or give the data set a __len__ if it is smaller than that."
    return Refused(
        f"{subject} would hold {samples:,} samples of {source.key}, "
        f"and the limit is {MOST_SAMPLES:,}.\n{fix}"
    )
