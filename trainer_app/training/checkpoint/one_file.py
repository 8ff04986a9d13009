"""Stores each checkpoint as one file, which rank 0 writes: a large one in the background."""

from contextlib import suppress
from typing import Any

import torch

from trainer_app.runs import checkpoints
from trainer_app.runs.files import sync
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.checkpoint.store import CheckpointStore, SaveRequest, holds_nan, is_large


class OneFileStore(CheckpointStore):
    """Writes ordinary Lightning checkpoints, never more than one at a time."""

    def reserve_memory(self, tensors: list[torch.Tensor]) -> None:
        if not self._has_saved and not self._in_background and is_large(tensors):
            self._in_background = self._thread.submit(self._copier.reserve, tensors)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """Writes the checkpoint, or a copy of it while training goes on."""
        left_out = self._hyperparameters.simplify(checkpoint)
        if not isinstance(storage_options, SaveRequest):
            super().save_checkpoint(checkpoint, self._follow_folder(path), storage_options)
            return
        request = storage_options
        request.add_our_entry(checkpoint)
        self._warn_of_left_out(left_out)

        self.finish_writing()
        self._rank.heartbeat.writing = True
        if not request.wait and is_large(snapshot.tensors(checkpoint)):
            copy = self._copier.copy(checkpoint)
            self._in_background = self._thread.submit(self._write, copy, request)
        elif self._device.is_accelerator:
            self._write(self._copier.copy(checkpoint), request)
        else:
            self._copier = snapshot.Copier(self._device)  # frees the reserve, which is not needed
            self._write(snapshot.map_tensors(checkpoint, lambda tensor: tensor), request)

    def _write(self, checkpoint: dict[str, Any], request: SaveRequest) -> None:
        folder = self._folder
        try:
            self._refuse_nan(checkpoint, request)
            with suppress(OSError):  # no checkpoint reaches the disk before the rows ahead of it
                sync(folder.metrics)
            checkpoints.commit(
                folder.checkpoints,
                request.step,
                lambda file: torch.save(checkpoint, file),
                best=request.is_best,
                keep=self._rank.config.checkpoint.keep,
            )
            if not self._has_saved:
                folder.mark(saved=True)
        except (OSError, RuntimeError) as error:
            raise self._cannot_save(request.step, _reason(error)) from None
        finally:
            self._rank.heartbeat.writing = False
        self._has_saved = True
        if self._may_warn_of_objects():
            last = folder.checkpoints / checkpoints.LAST
            self._warn_of_objects(torch.serialization.get_unsafe_globals_in_checkpoint(last))

    def _refuse_nan(self, checkpoint: dict[str, Any], request: SaveRequest) -> None:
        for name, weight in request.weights_to_check(checkpoint).items():
            if holds_nan(weight):
                raise self._nan_in_weights(request.step, name)


def _reason(error: Exception) -> str:
    cause: BaseException = error
    if not isinstance(error, OSError) and error.__context__:  # torch.save has wrapped it
        cause = error.__context__
    return str(getattr(cause, "strerror", cause))
