"""Notes each sample that training takes, as it was before it was collated and padded."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainer_app.data.loading import Microbatch
from trainer_app.data.steps import Position, Step, StepSource
from trainer_app.training.loaders import Loaders
from trainer_app.verify.digests import digest


class Tap:
    """The digests are taken where the samples are loaded, which may be a worker, and travel with the microbatch."""

    def __init__(self, loaders: Loaders) -> None:
        self.samples: list[list[str]] = []  # this rank's, in the current step
        self._tapped: StepSource | None = None
        self._training = (
            False  # others collate too. Workers are forked while it is set, and keep it
        )
        build = loaders.steps

        def steps() -> StepSource:
            if (built := build()) is not self._tapped:
                self._tap(built)
            return built

        loaders.steps = steps  # type: ignore[method-assign]

    def _tap(self, steps: StepSource) -> None:
        self._tapped, collate, epoch = steps, steps.source.collate, steps.epoch

        def marking(samples: list[Any]) -> Any:
            if not self._training:
                return collate(samples)
            marks = [digest(sample) for sample in samples]
            return collate(samples), marks

        def tapped(at: Position) -> Iterator[Step]:
            for step in epoch(at):
                self.samples = []
                yield replace(step, microbatches=self._unmarked(step.microbatches))

        steps.source.collate, steps.epoch = marking, tapped  # type: ignore[method-assign]

    def _unmarked(self, micros: Iterator[Microbatch]) -> Iterator[Microbatch]:
        while True:
            self._training = True
            micro = next(micros, None)
            self._training = False
            if micro is None:
                return
            batch, marks = micro.batch
            self.samples += [
                [str(index), mark] for index, mark in zip(micro.indices, marks, strict=False)
            ]
            yield Microbatch(batch, micro.indices)
