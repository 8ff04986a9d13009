"""Records each sample that training takes, as it was before it was collated and padded."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainer_app.data.loading import Microbatch
from trainer_app.data.steps import Position, Step, StepSource
from trainer_app.verify.digests import digest


class SampleRecorder:
    """Takes a digest of each sample where it is loaded, which may be in a worker.

    The digests travel with the microbatch, and are taken off it before training sees it.
    """

    def __init__(self) -> None:
        self.samples: list[list[str]] = []  # this rank's in the current step: index and digest
        # Other code collates too. Workers are forked while this is set, and so keep it.
        self._is_loading_a_step = False

    def attach(self, steps: StepSource) -> None:
        """Makes the step source record its samples here."""
        collate = steps.source.collate
        epoch = steps.epoch

        def collate_with_digests(samples: list[Any]) -> Any:
            if not self._is_loading_a_step:
                return collate(samples)
            digests = [digest(sample) for sample in samples]  # first, as collate may alter them
            return collate(samples), digests

        def recorded_epoch(position: Position) -> Iterator[Step]:
            for step in epoch(position):
                self.samples = []
                yield replace(step, microbatches=self._without_digests(step.microbatches))

        steps.source.collate = collate_with_digests
        steps.epoch = recorded_epoch  # type: ignore[method-assign]

    def _without_digests(self, microbatches: Iterator[Microbatch]) -> Iterator[Microbatch]:
        while True:
            self._is_loading_a_step = True
            microbatch = next(microbatches, None)
            self._is_loading_a_step = False
            if microbatch is None:
                return
            batch, digests = microbatch.batch
            for index, sample_digest in zip(microbatch.indices, digests, strict=False):
                self.samples.append([str(index), sample_digest])
            yield Microbatch(batch, microbatch.indices)
