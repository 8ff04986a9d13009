"""Records what training takes in each step, in a form that does not depend on the layout."""

from collections.abc import Callable, Iterator
from typing import Any

from trainer_app.data.loading import Microbatch
from trainer_app.data.sample_steps import SampleStepSource
from trainer_app.data.steps import Position, Step, StepSource
from trainer_app.verify.digests import digest, digests_by_part
from trainer_app.verify.trace import NO_DIGEST


class SampleRecorder:
    """Notes the index and a digest of each sample, or of each batch where batches stay whole.

    Where every layout has the same microbatches, the digest is that of the finished microbatch.
    Otherwise it is taken before the sample is collated and padded, which may be in a worker. It
    then travels with the microbatch, and is taken off it before training sees it.
    """

    def __init__(self) -> None:
        self.samples: list[list[str]] = []  # this rank's in the current step: index and digest
        # Other code collates too. Workers are forked while this is set, and so keep it.
        self._is_loading_a_step = False

    def attach(self, steps: StepSource) -> None:
        """Makes the step source record its samples here."""
        record: Callable[[Microbatch], Microbatch]
        if not isinstance(steps, SampleStepSource):
            record = self._record_whole_batch
        elif steps.batch.fixed:
            record = self._record_fixed_microbatch
        elif steps.source.runs_own_iter:  # which would be handed the digests with the batch
            record = self._record_indices
        else:
            steps.source.collate = self._with_digests(steps.source.collate)
            record = self._record_samples
        epoch = steps.epoch

        def recorded_epoch(position: Position) -> Iterator[Step]:
            for step in epoch(position):
                self.samples = []
                step.microbatches = map(record, self._loading(step.microbatches))
                yield step

        steps.epoch = recorded_epoch  # type: ignore[method-assign]

    def _record_whole_batch(self, microbatch: Microbatch) -> Microbatch:
        if not microbatch.is_padding:
            name = str(list(microbatch.indices))
            self.samples.append([name, _digest_of_batch(microbatch)])
        return microbatch

    def _record_fixed_microbatch(self, microbatch: Microbatch) -> Microbatch:
        batch_digest = _digest_of_batch(microbatch)
        self.samples += [[str(index), batch_digest] for index in microbatch.indices]
        return microbatch

    def _record_indices(self, microbatch: Microbatch) -> Microbatch:
        self.samples += [[str(index), NO_DIGEST] for index in microbatch.indices]
        return microbatch

    def _record_samples(self, microbatch: Microbatch) -> Microbatch:
        batch, digests = microbatch.batch
        if len(digests) != len(microbatch.indices):
            digests = [NO_DIGEST] * len(microbatch.indices)
        for index, sample_digest in zip(microbatch.indices, digests, strict=True):
            self.samples.append([str(index), sample_digest])
        return microbatch.with_batch(batch)

    def _with_digests(self, collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def collate_with_digests(samples: Any) -> Any:
            if not self._is_loading_a_step:
                return collate(samples)
            digests = []
            if isinstance(samples, list):  # `__getitems__` may have joined them already
                digests = [digest(sample) for sample in samples]  # first, as collate may alter them
            return collate(samples), digests

        return collate_with_digests

    def _loading(self, microbatches: Iterator[Microbatch]) -> Iterator[Microbatch]:
        while True:
            self._is_loading_a_step = True
            microbatch = next(microbatches, None)
            self._is_loading_a_step = False
            if microbatch is None:
                return
            yield microbatch


def _digest_of_batch(microbatch: Microbatch) -> str:
    return digest(digests_by_part(microbatch.batch, "batch"))
