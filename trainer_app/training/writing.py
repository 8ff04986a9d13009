"""Writes checkpoints on rank 0: a large one in the background, and never more than one at a time."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from trainer_app.errors import Failed
from trainer_app.protocol.rank import Rank
from trainer_app.runs import checkpoints
from trainer_app.runs.files import shown, sync
from trainer_app.runs.folder import RunFolder
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.reading import OURS

_LARGE = 32 * 2**20  # below this, waiting costs less than a checkpoint lost to a kill


def _is_large(state: list[torch.Tensor]) -> bool:
    return sum(tensor.numel() * tensor.element_size() for tensor in state) >= _LARGE


@dataclass(frozen=True)
class Request:
    """The `storage_options` of our own saves. `complete` adds our entry, once every hook has had the checkpoint."""

    step: int
    best: bool
    wait: bool
    parameters: list[str]
    complete: Callable[[dict[str, Any]], None]


class Writer(TorchCheckpointIO):
    def __init__(self, rank: Rank, folder: RunFolder) -> None:
        super().__init__()
        self.rank, self.folder = rank, folder
        self._copier = snapshot.Copier()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._first = True
        self._told_of_objects = False

    def what_is_kept(self) -> str:
        """A sentence for a failure's message, on what the run can go on from."""
        found = checkpoints.candidates(self.folder.checkpoints)
        if not found:
            return "No checkpoint has been saved yet."
        step = checkpoints.step_of(found[0])
        return (
            "The last checkpoint is untouched."
            if step is None
            else f"The last checkpoint, of step {step:,}, is untouched."
        )

    def _followed(self, path: Any) -> Any:
        """Where a file of the user's own ModelCheckpoint belongs, if it is in the run folder and that has moved."""
        named, folder = Path(os.path.realpath(path)), Path(os.path.realpath(self.folder.path))
        if self.folder.is_in_place() or not named.is_relative_to(folder):
            return path
        return self.folder.location() / named.relative_to(folder)

    def remove_checkpoint(self, path: Any) -> None:
        super().remove_checkpoint(self._followed(path))

    def reserve(self, state: list[torch.Tensor]) -> None:
        """Gets the memory for the first copy in the background."""
        if self._first and not self._writing and _is_large(state):
            self._writing = self._thread.submit(self._copier.reserve, state)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        left_out = snapshot.simplify(checkpoint)
        if not isinstance(request := storage_options, Request):  # the user's own ModelCheckpoint
            return super().save_checkpoint(checkpoint, self._followed(path), storage_options)
        request.complete(checkpoint)
        if left_out and self._first:
            self.rank.warn(
                f"checkpoints leave out the hyperparameters that are not plain data: {', '.join(left_out)}.\n"
                "Resuming does not need them. Pass them to load_from_checkpoint."
            )
        self.finish()
        self.rank.heartbeat.writing = True
        if request.wait or not _is_large(snapshot.tensors(checkpoint)):
            if self.rank.place.gpu is not None:
                return self._write(self._copier.copy(checkpoint), request)
            self._copier = snapshot.Copier()  # what it has reserved is not needed
            return self._write(snapshot.rebuilt(checkpoint, lambda tensor: tensor), request)
        self._writing = self._thread.submit(self._write, self._copier.copy(checkpoint), request)
        return None

    def _write(self, checkpoint: dict[str, Any], request: Request) -> None:
        folder, keep = self.folder, self.rank.config.checkpoint.keep
        try:
            self._refuse_nan(checkpoint, request)
            with suppress(
                OSError
            ):  # no checkpoint reaches the disk before the rows that lead up to it
                sync(folder.metrics)
            checkpoints.commit(
                folder.checkpoints,
                request.step,
                lambda f: torch.save(checkpoint, f),
                best=request.best,
                keep=keep,
            )
            if self._first:
                folder.mark(saved=True)
        except (OSError, RuntimeError) as error:
            cause = (
                error if isinstance(error, OSError) else error.__context__ or error
            )  # torch.save wraps it
            fix = (
                folder.displacement()
                or "Free some space or make the folder writable, and start again."
            )
            raise Failed(
                f"cannot save the checkpoint of step {request.step} in {shown(folder.checkpoints)}: "
                f"{getattr(cause, 'strerror', cause)}.\n{self.what_is_kept()} {fix}"
            ) from None
        finally:
            self.rank.heartbeat.writing = False
        self._first = False
        self._tell_of_objects()

    def _refuse_nan(self, checkpoint: dict[str, Any], request: Request) -> None:
        live = checkpoint[OURS]["live"].get("overwritten", {}).get("weights", {})
        weights = checkpoint.get("state_dict", {}) | live
        for name in request.parameters:
            if name in weights and weights[name].sum().isnan() and weights[name].isnan().any():
                raise Failed(
                    f"the weights hold NaN after step {request.step} ({name}): a gradient was not finite.\n"
                    f"{self.what_is_kept()} Find the operation with debug=anomaly."
                )

    def _tell_of_objects(self) -> None:
        """Warns at the first checkpoint that cannot be opened without unpickling Python objects."""
        if self._told_of_objects or self.rank.config.trust_checkpoint:
            return
        if objects := torch.serialization.get_unsafe_globals_in_checkpoint(
            self.folder.checkpoints / checkpoints.LAST
        ):
            self._told_of_objects = True
            self.rank.warn(
                f"the checkpoint holds Python objects ({', '.join(objects)}).\n"
                "A restart or a requeue of this job will load them. Any later command needs trust_checkpoint=true."
            )

    def finish(self, wait: bool = True) -> None:
        """Raises what the write in the background raised."""
        if self._writing and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()
